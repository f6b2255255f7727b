"""What `numeric_embeddings=True` puts before a network, after RealMLP (Holzmüller et al., 2024).

Each number reaches the first layer in three forms:

- standardised and unbounded, as in any network, so that a linear trend carries on into the tails and beyond them;
- robustly scaled and smoothly clipped, so that outliers do not squeeze the other values together;
- as a periodic embedding of the second form: a trained mix of cosines, with trained frequencies and phases.

Every input of the first layer also has a trained scale, with which the network can mute a useless column.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from estimator.model.context import Context
from estimator.tabular.columns.base import DenseColumn, NumericColumn, is_list
from estimator.tabular.columns.values import Values
from estimator.tabular.layers import numpy_for
from estimator.tabular.layers.network import Network, Variables
from estimator.tabular.layers.towers import Axes, DeepTower, Features, InitialValues, Labels
from estimator.tabular.preprocessing.features import Columns
from estimator.tabular.preprocessing.numeric import NumericBlock, Scaling
from estimator.tabular.preprocessing.robust_scaling import clip_smoothly

CLIPPED_NUMBERS = "clipped_numbers"
FREQUENCIES, PHASES, MIXES = (f"dnn/numeric_embeddings/{name}" for name in ("frequencies", "phases", "mixes"))
INPUT_SCALES = "dnn/input_scales"

# For each number.
_COSINES = 8
_DIMENSION = 3
_INITIAL_FREQUENCY = 0.3  # The standard deviation, in cycles for each interquartile range.
_SCALE_GAIN = 10  # A scale is `1 + gain * variable`: it learns faster than a weight, and weight decay draws it to 1.

ADDED_INPUTS = 1 + _DIMENSION  # For each number.


class NumericEmbeddingTower(DeepTower):
    """A DeepTower whose input layer goes on with all the clipped numbers, and then with each one's embedding."""

    def __init__(self, columns: Sequence[DenseColumn], scaling: Scaling, network: Network, robust: Scaling) -> None:
        super().__init__(columns, scaling, network)
        numeric = [column for column in columns if isinstance(column, NumericColumn)]
        self._scaled_robustly = NumericBlock(numeric, robust)
        self._labels = [(column.name, index) for column in numeric for index in range(column.width)]
        self._first_weights = network.layers[0][0]
        self._input_width += ADDED_INPUTS * len(self._labels)

    def encode(self, values: Values) -> dict[str, Any]:
        return super().encode(values) | {CLIPPED_NUMBERS: clip_smoothly(self._scaled_robustly(values))}

    def build(self, units: int, rng: np.random.Generator) -> InitialValues:
        count = len(self._labels)
        limit = 1 / math.sqrt(_COSINES)
        own = {
            FREQUENCIES: rng.normal(0, _INITIAL_FREQUENCY, (count, _COSINES)),
            PHASES: rng.uniform(-math.pi, math.pi, (count, _COSINES)),
            MIXES: rng.uniform(-limit, limit, (count, _DIMENSION, _COSINES)),
            INPUT_SCALES: np.zeros((self._input_width, 1)),
        }
        return super().build(units, rng) | {name: each.astype(np.float32) for name, each in own.items() if each.size}

    def logits(self, variables: Variables, features: Features, context: Context) -> Any:
        return super().logits(self._with_scales(variables), features, context)

    def forward(self, variables: Variables, features: Features, context: Context) -> np.ndarray:
        scaled = self._with_scales(variables)
        self._last_variables = scaled
        blocks = self._blocks(scaled, features)
        if self._labels:
            self._angles = _angles(variables, features)
            self._cosines = np.cos(self._angles)
            blocks += [features[CLIPPED_NUMBERS], _embedded(variables, self._cosines)]
        self._last_inputs = np.concatenate(blocks, axis=1)
        return self._network.forward(scaled, self._last_inputs, context)

    def backward(self, variables: Variables, features: Features, delta: np.ndarray) -> dict[str, Any]:
        gradients = super().backward(self._last_variables, features, delta)
        of_scaled = gradients[self._first_weights]
        gradients[INPUT_SCALES] = (
            _SCALE_GAIN * np.einsum("ij,ij->i", of_scaled, variables[self._first_weights])[:, None]
        )
        of_scaled *= 1 + _SCALE_GAIN * variables[INPUT_SCALES]
        return gradients

    def axes(self, outputs: Labels) -> Axes:
        numbers = self._labels
        own: Axes = {FREQUENCIES: (numbers, None), PHASES: (numbers, None), MIXES: (numbers, None, None)}
        return super().axes(outputs) | own | {INPUT_SCALES: (self._input_labels(), None)}

    def _input_labels(self) -> list[Hashable]:
        clipped = [(*label, "clipped") for label in self._labels]
        embedded = [(*label, part) for label in self._labels for part in range(_DIMENSION)]
        return [*super()._input_labels(), *clipped, *embedded]

    def _with_scales(self, variables: Variables) -> Variables:
        """Scaling the first layer's rows equals scaling its inputs, and the way back needs no gradient of those."""
        scaled = variables[self._first_weights] * (1 + _SCALE_GAIN * variables[INPUT_SCALES])
        return {**variables, self._first_weights: scaled}

    def _inputs(self, variables: Variables, features: Features) -> Any:
        blocks = self._blocks(variables, features)
        xp = numpy_for(variables[INPUT_SCALES])
        if self._labels:
            blocks += [features[CLIPPED_NUMBERS], _embedded(variables, xp.cos(_angles(variables, features)))]
        return xp.concatenate(blocks, axis=1)

    def _input_gradients(self, variables: Variables, features: Features, delta: np.ndarray) -> dict[str, Any]:
        gradients = super()._input_gradients(variables, features, delta)
        if not (count := len(self._labels)):
            return gradients
        of_embedded = (variables[self._first_weights][-count * _DIMENSION :] @ delta.T).reshape(count, _DIMENSION, -1)
        gradients[MIXES] = of_embedded @ self._cosines.swapaxes(1, 2)
        of_angles = -variables[MIXES].swapaxes(1, 2) @ of_embedded
        of_angles *= np.sin(self._angles, out=self._angles)
        gradients[FREQUENCIES] = (of_angles @ _turns(features).swapaxes(1, 2))[..., 0]
        gradients[PHASES] = of_angles.sum(axis=2)
        return gradients


def deep_tower(columns: Sequence[DenseColumn], scaling: Scaling, network: Network, robust: Scaling | None) -> DeepTower:
    """`robust` is None without `numeric_embeddings`."""
    if robust is None:
        return DeepTower(columns, scaling, network)
    return NumericEmbeddingTower(columns, scaling, network, robust)


def standardized(columns: Columns | None) -> Columns | None:
    """Returns a network's `feature_columns` with every numeric one standardised."""
    if columns is None or not is_list(columns):
        return columns
    return [dataclasses.replace(c, standardize=True) if isinstance(c, NumericColumn) else c for c in columns]


def _turns(features: Features) -> np.ndarray:
    """Returns the angles at a frequency of 1, of shape [numbers, 1, examples]. Examples come last, to run fast."""
    return np.multiply(features[CLIPPED_NUMBERS].T, math.tau, order="C")[:, None]


def _angles(variables: Variables, features: Features) -> Any:
    """Returns the shape [numbers, cosines, examples]."""
    angles = variables[FREQUENCIES][:, :, None] * _turns(features)
    angles += variables[PHASES][:, :, None]
    return angles


def _embedded(variables: Variables, cosines: Any) -> Any:
    """Returns the shape [examples, numbers * dimension]."""
    return (variables[MIXES] @ cosines).reshape(-1, cosines.shape[2]).T
