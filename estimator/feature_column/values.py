"""Reads a batch's features as numbers, text or whole numbers, whatever dtype the input gives them."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator.data import SparseTensor
from estimator.errors import DataError, listed

NUMERIC = "biuf"


class Ragged(NamedTuple):
    """Any number of values for each example: `values[i]` belongs to example `rows[i]`. Rows never decrease."""

    rows: np.ndarray
    values: np.ndarray

    def where(self, keep: np.ndarray) -> "Ragged":
        return self if keep.all() else Ragged(self.rows[keep], self.values[keep])


class Values:
    """The features of one batch.

    Args:
        size: The number of examples.
        text_keys: The features that held text in training.
    """

    def __init__(self, features: Mapping[str, Any], size: int, text_keys: Collection[str] = ()) -> None:
        self.features, self.size, self.text_keys = features, size, text_keys

    def __getitem__(self, key: str) -> np.ndarray | SparseTensor:
        value = feature(self.features, key)
        if len(value) != self.size:
            raise DataError(f"Feature {key!r} has {len(value)} rows in a batch of {self.size}.")
        return value

    def numbers(self, key: str, width: int) -> np.ndarray:
        """Returns a matrix, which may share memory with the input, with NaN for missing values."""
        array = self[key]
        if isinstance(array, SparseTensor):
            raise DataError(f"Feature {key!r} has rows of unequal length, so it needs a categorical column.")
        if (found := math.prod(array.shape[1:])) != width:
            raise DataError(
                f"Feature {key!r} has {found} values an example, but the model reads {width}. "
                "Correct the input, or the shape of its numeric_column."
            )
        return _as_numbers(key, array).reshape(self.size, width)

    def tokens(self, key: str, *, text: bool, keep_missing: bool = False) -> Ragged:
        """Returns str objects or int64. In dense input, "" and -1 stand for a missing value."""
        value = self[key]
        if isinstance(value, SparseTensor):
            rows, flat, keep_missing = value.indices[:, 0], value.values, True
        else:
            rows, flat = np.arange(self.size).repeat(math.prod(value.shape[1:])), value.ravel()
        tokens = Ragged(rows, _as_text(key, flat) if text else _as_integers(key, flat))
        return tokens if keep_missing else tokens.where(tokens.values != ("" if text else -1))


def feature(features: Mapping[str, Any], key: str) -> np.ndarray | SparseTensor:
    if key not in features:
        raise DataError(f"The model reads the feature {key!r}, but the input has only {listed(features)}.")
    value = features[key]
    return value if isinstance(value, SparseTensor) else np.atleast_1d(value)


def flat_values(value: np.ndarray | SparseTensor) -> np.ndarray:
    return value.values if isinstance(value, SparseTensor) else value.ravel()


def is_text(value: np.ndarray | SparseTensor) -> bool:
    flat = flat_values(value)
    return flat.dtype.kind in "SUT" or (flat.dtype == object and any(isinstance(item, str | bytes) for item in flat))


def _is_missing(value: Any) -> bool:
    return value is None or value != value or value in ("", b"")


def _as_numbers(key: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in NUMERIC:
        return array
    try:
        return np.array([math.nan if _is_missing(item) else float(item) for item in array.ravel().tolist()])
    except (TypeError, ValueError) as error:
        raise DataError(f"Feature {key!r} must be an array of numbers ({error}).") from None


def _as_text(key: str, flat: np.ndarray) -> np.ndarray:
    return np.array([item if type(item) is str else _to_str(key, item) for item in flat.tolist()], object)


def _to_str(key: str, value: Any) -> str:
    """A reader turns a column of codes into numbers when no word is among them, so 12 and 12.0 are "12"."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, list | tuple | np.ndarray):
        raise DataError(f"Feature {key!r} holds lists. Give rows of unequal length as a SparseTensor.")
    if _is_missing(value):
        return ""
    return str(int(value) if isinstance(value, float | np.floating) and value.is_integer() else value)


def _as_integers(key: str, flat: np.ndarray) -> np.ndarray:
    if flat.dtype.kind in "biu":
        return flat.astype(np.int64, copy=False)
    try:
        return np.array([int(token or -1) for token in _as_text(key, flat)], np.int64)
    except DataError:
        raise
    except (ValueError, OverflowError) as error:
        raise DataError(f"Feature {key!r} must hold whole numbers ({error}).") from None
