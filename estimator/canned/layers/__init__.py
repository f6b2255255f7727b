"""Arithmetic that runs on plain arrays and on autograd's traced ones alike."""

from typing import Any

import numpy as np


def numpy_for(value: Any) -> Any:
    """Returns the NumPy that can compute with `value`. Only a traced value costs the import of autograd."""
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
