"""The layers of canned models, and activations that work on both plain arrays and autograd's traced ones."""

from typing import Any

import numpy as np


def numpy_for(value: Any) -> Any:
    """Returns `numpy` for a plain array and `autograd.numpy`, imported only then, for a traced one."""
    if isinstance(value, np.ndarray):
        return np
    import autograd.numpy

    return autograd.numpy


def softplus(x: Any) -> Any:
    return numpy_for(x).logaddexp(0, x)


def sigmoid(x: Any) -> Any:
    return numpy_for(x).exp(-softplus(-x))


def log_softmax(x: Any) -> Any:
    xp = numpy_for(x)
    shifted = x - xp.max(x, axis=1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))
