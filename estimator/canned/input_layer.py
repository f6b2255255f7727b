"""The input layer: from a batch's named features to the one float32 matrix that the network reads."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.canned.wording import listed
from estimator.data import SparseTensor
from estimator.errors import ConfigError, DataError
from estimator.gradients import is_finite

_NUMERIC = "biuf"

_log = logging.getLogger(__name__)


class NumericInputLayer:
    """Puts numeric features side by side, sorted by name, with mean 0 and deviation 1 on the training data.

    Args:
        names: The features to use. None is every numeric one but `excluded`.
    """

    def __init__(self, names: Sequence[str] | None, excluded: str | None) -> None:
        is_list = isinstance(names, Sequence) and not isinstance(names, str)
        if names is not None and not (is_list and names and all(isinstance(name, str) for name in names)):
            raise ConfigError(f"feature_columns must list names of numeric features, or be None, not {names!r}.")
        self._chosen, self._excluded = names and sorted(set(names)), excluded
        self.reset()

    def reset(self) -> None:
        self._widths: dict[str, int] = {}
        self._count, self._mean, self._variance = 0, np.zeros(()), np.zeros(())
        self._scaling: dict[np.dtype, tuple[np.ndarray, np.ndarray]] = {}

    def observe(self, features: Mapping[str, Any]) -> None:
        """Adds a batch of training data to the statistics."""
        if not self._widths:
            names = self._chosen or self._numeric_names(features)
            self._widths = {name: math.prod(_column(features, name).shape[1:]) for name in names}
        matrix = self._gather(features).astype(np.float64)
        self._check_finite(matrix)
        if not len(matrix):
            return
        # Merging means and variances, unlike sums of squares, stays exact for values that are far from zero.
        self._count += len(matrix)
        share, shift = len(matrix) / self._count, matrix.mean(axis=0) - self._mean
        self._mean = self._mean + share * shift
        self._variance = (1 - share) * (self._variance + share * shift**2) + share * matrix.var(axis=0)

    def __call__(self, features: Mapping[str, Any]) -> np.ndarray:
        matrix = self._gather(features)
        dtype = np.promote_types(matrix.dtype, np.float32)  # Wide numbers lose their mean before their precision.
        mean, factor = self._scaling.get(dtype) or self._scaling_for(dtype)
        scaled = matrix - mean
        scaled *= factor
        scaled = scaled.astype(np.float32, copy=False)
        self._check_finite(scaled)
        return scaled

    def state_dict(self) -> dict[str, Any]:
        return {"widths": list(self._widths.items()), "mean": self._mean, "variance": self._variance}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        widths = dict(state["widths"])
        if self._chosen and self._chosen != list(widths):
            raise ConfigError(
                f"feature_columns is {listed(self._chosen)}, but the saved model reads {listed(widths)}. "
                "To train on other features, use a new model_dir."
            )
        self._widths, self._mean, self._variance, self._scaling = widths, state["mean"], state["variance"], {}

    def _numeric_names(self, features: Mapping[str, Any]) -> list[str]:
        candidates = sorted(features.keys() - {self._excluded}, key=str)
        others = [name for name in candidates if not _is_numeric(features[name])]
        if len(others) == len(candidates):
            raise DataError(f"The model needs a numeric feature, and there is none among {listed(features)}.")
        if others:
            _log.warning("These features do not hold only numbers, so the model leaves them out: %s.", listed(others))
        return [name for name in candidates if name not in others]

    def _scaling_for(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        deviation = np.sqrt(self._variance)
        constant = deviation <= 1e-12 * np.abs(self._mean)  # All that is left of it is rounding.
        self._scaling[dtype] = self._mean.astype(dtype), (1 / np.where(constant, 1, deviation)).astype(dtype)
        return self._scaling[dtype]

    def _gather(self, features: Mapping[str, Any]) -> np.ndarray:
        """Returns the features as a matrix, which may be the caller's own memory."""
        if len(self._widths) > 1:
            try:  # A table's many plain columns are joined in one call, and checked afterwards as a whole.
                table = np.array([features[name] for name in self._widths])
                if table.ndim == 2 and table.dtype.kind in _NUMERIC and len(table) == sum(self._widths.values()):
                    return table.T
            except (KeyError, ValueError):
                pass  # The slower way below takes any shapes, or names the fault.
        blocks: list[np.ndarray] = []
        for name, width in self._widths.items():
            column = _column(features, name)
            if (found := math.prod(column.shape[1:])) != width:
                raise DataError(f"Feature {name!r} has {found} values an example, but had {width} in training.")
            if blocks and len(column) != len(blocks[0]):
                raise DataError(f"Feature {name!r} has {len(column)} rows in a batch of {len(blocks[0])}.")
            blocks.append(column.reshape(len(column), width))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)

    def _check_finite(self, matrix: np.ndarray) -> None:
        if not is_finite(matrix.ravel("K")):
            names = [name for name, width in self._widths.items() for _ in range(width)]
            name = names[np.isfinite(matrix).all(axis=0).argmin()]
            raise DataError(
                f"Feature {name!r} has a missing or infinite value. Fill it in, drop its row, "
                "or train without that feature by naming the others in feature_columns."
            )


def _is_numeric(value: Any) -> bool:
    return not isinstance(value, SparseTensor) and np.ndim(value) > 0 and np.asarray(value).dtype.kind in _NUMERIC


def _column(features: Mapping[str, Any], name: str) -> np.ndarray:
    if name not in features:
        raise DataError(f"The model reads the feature {name!r}, but the input has only {listed(features)}.")
    if not _is_numeric(value := features[name]):
        found = getattr(value, "dtype", type(value).__name__)
        raise DataError(
            f"Feature {name!r} must be an array of numbers, not of {found}. Look for text among its values."
        )
    return np.asarray(value)
