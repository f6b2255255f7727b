"""The multilayer perceptron. `logits` can be traced by autograd; `forward` and `backward` are faster, in place."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from estimator.errors import ConfigError, check_number, is_count
from estimator.model.context import Context
from estimator.optimizers.base import aligned
from estimator.tabular.layers import numpy_for, sigmoid

ActivationName = Literal["relu", "tanh", "sigmoid"]
Variables = Mapping[str, Any]


class _Activation(NamedTuple):
    formula: Callable[[Any], Any]
    in_place: Callable[[np.ndarray, np.ndarray], None]  # Overwrites its input, and writes the derivative.


def _relu(x: np.ndarray, slope: np.ndarray) -> None:
    x *= np.greater(x, 0, out=slope)  # `maximum` with a scalar is four times slower than this product.


def _tanh(x: np.ndarray, slope: np.ndarray) -> None:
    np.subtract(1, np.square(np.tanh(x, out=x), out=slope), out=slope)


def _sigmoid(x: np.ndarray, slope: np.ndarray) -> None:
    np.copyto(x, sigmoid(x))
    np.multiply(x, np.subtract(1, x, out=slope), out=slope)


_ACTIVATIONS = {
    "relu": _Activation(lambda x: x * (x > 0), _relu),  # Not `maximum`, whose slope autograd takes to be a half at 0.
    "tanh": _Activation(lambda x: numpy_for(x).tanh(x), _tanh),
    "sigmoid": _Activation(sigmoid, _sigmoid),
}


class _Buffers(NamedTuple):
    """One layer's reusable buffers, each of shape [examples, units]."""

    output: np.ndarray
    slope: np.ndarray  # The derivative of the output with respect to the pre-activation, dropout included.
    scratch: np.ndarray  # The dropout mask on the way forward, and the gradient on the way back.


class Network:
    """Hidden layers, each followed by the activation and by dropout, and then a layer of logits."""

    def __init__(self, hidden_units: Sequence[int], activation_fn: ActivationName, dropout: float | None) -> None:
        if not isinstance(hidden_units, Sequence | np.ndarray) or not all(map(is_count, hidden_units)):
            raise ConfigError(
                f"hidden_units must list each layer's width, such as [128, 64], not {hidden_units!r}.",
                argument="hidden_units",
            )
        if activation_fn not in _ACTIVATIONS:
            raise ConfigError(
                f"activation_fn must be one of {', '.join(_ACTIVATIONS)}, not {activation_fn!r}.",
                argument="activation_fn",
            )
        if dropout is not None:
            check_number("dropout", dropout, below=1)
        self.hidden_units = [int(units) for units in hidden_units]
        # A name pickles; a lambda does not.
        self._activation_fn = activation_fn
        self._dropout = float(dropout or 0)
        scopes = [*(f"dnn/hiddenlayer_{index}" for index in range(len(hidden_units))), "dnn/logits"]
        self.layers = [(f"{scope}/weights", f"{scope}/biases") for scope in scopes]
        self._buffers: list[_Buffers] = []
        self._gradients: dict[str, np.ndarray] = {}

    def build(self, inputs: int, logits: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns Glorot-uniform weights and zero biases."""
        variables = {}
        shapes = itertools.pairwise([inputs, *self.hidden_units, logits])
        for (weights, biases), shape in zip(self.layers, shapes, strict=True):
            limit = math.sqrt(6 / sum(shape))
            variables[weights] = rng.uniform(-limit, limit, shape).astype(np.float32)
            variables[biases] = np.zeros(shape[1], np.float32)
        return variables

    def release(self) -> None:
        """Frees the buffers. Call it before training variables of other shapes."""
        self._buffers = []
        self._gradients = {}

    def logits(self, variables: Variables, x: Any, context: Context) -> Any:
        *hidden, last = self.layers
        for weights, biases in hidden:
            x = _ACTIVATIONS[self._activation_fn].formula(x @ variables[weights] + variables[biases])
            if self._dropout and context.training:
                x = x * self._draw_mask(context, np.empty(x.shape, np.float32))
        return x @ variables[last[0]] + variables[last[1]]

    def forward(self, variables: Variables, x: np.ndarray, context: Context) -> np.ndarray:
        """Returns what `logits` does, in a buffer that the next call overwrites, and keeps what `backward` needs."""
        self._reserve(variables, len(x))
        for (weights, biases), (output, slope, mask) in zip(self.layers, self._buffers, strict=True):
            x = np.matmul(x, variables[weights], out=output)
            x += variables[biases]
            if output is not self._buffers[-1].output:
                _ACTIVATIONS[self._activation_fn].in_place(x, slope)
                if self._dropout and context.training:
                    x *= self._draw_mask(context, mask)
                    slope *= mask
        return x

    def backward(self, variables: Variables, x: np.ndarray, delta: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        """Backpropagates `delta`, the gradient of the last `forward`'s logits.

        Returns the gradients of the variables and of the first layer's pre-activation. The next call overwrites both.
        """
        for index in reversed(range(len(self.layers))):
            weights, biases = self.layers[index]
            below = self._buffers[index - 1] if index else None
            np.matmul((below.output if below else x).T, delta, out=self._gradients[weights])
            np.add.reduce(delta, axis=0, out=self._gradients[biases])
            if below:
                delta = np.matmul(delta, variables[weights].T, out=below.scratch)
                delta *= below.slope
        return dict(self._gradients), delta

    def _draw_mask(self, context: Context, out: np.ndarray) -> np.ndarray:
        context.rng.random(dtype=np.float32, out=out)
        np.greater_equal(out, self._dropout, out=out)
        out *= 1 / (1 - self._dropout)
        return out

    def _reserve(self, variables: Variables, rows: int) -> None:
        if not self._gradients:
            self._gradients = {name: aligned(variables[name]) for layer in self.layers for name in layer}
        if not self._buffers or len(self._buffers[0].output) != rows:
            shapes = [np.empty((rows, len(variables[biases])), np.float32) for _, biases in self.layers]
            self._buffers = [_Buffers(*(aligned(like) for _ in _Buffers._fields)) for like in shapes]
