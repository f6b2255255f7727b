"""Reads a batch's features as numbers, text or whole numbers, whatever dtype the input gives them."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.data.batches import SparseTensor, ragged_indices, row_lengths
from estimator.data.cells import MOST_WORDS, are_repeated, is_word, plain_code, truth_value
from estimator.data.containers import as_objects, has_hint, is_missing, is_sequence, to_array, with_hint
from estimator.data.records import NUMBER_TYPES, Record
from estimator.errors import DataError, listed

NUMERIC = "biuf"

_NUMBER_OR_NONE = NUMBER_TYPES | {type(None)}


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
        gap_keys: The numeric features in which a word is a missing value even if it does not recur.

    Attributes:
        cells: The values of a Record, by feature. Any other batch has none.
    """

    def __init__(
        self, features: Mapping[str, Any], size: int, text_keys: Collection[str] = (), gap_keys: Collection[str] = ()
    ) -> None:
        self.features = features
        self.size = size
        self.text_keys = text_keys
        self.gap_keys = gap_keys
        self.cells = features.cells if type(features) is Record else {}

    def __getitem__(self, key: str) -> np.ndarray | SparseTensor:
        value = feature(self.features, key)
        if len(value) != self.size:
            raise DataError(f"Feature {key!r} has {len(value)} rows in a batch of {self.size}.")
        return value

    def numbers(self, key: str, width: int) -> np.ndarray:
        """Returns a matrix, which may share memory with the input, with NaN for missing values."""
        array = self[key]
        if isinstance(array, SparseTensor):
            return _as_vectors(key, array, width)
        if (found := math.prod(array.shape[1:])) != width:
            raise DataError(
                f"Feature {key!r} has {found} values an example, but the model reads {width}. "
                "Correct the input, or the shape of its numeric_column."
            )
        return _as_numbers(key, array, has_gaps=key in self.gap_keys).reshape(self.size, width)

    def table(self, keys: Sequence[str]) -> np.ndarray:
        """Returns `numbers` for features of width 1, side by side. There may be hundreds, so it joins them first."""
        if self.cells:
            cells = list(map(self.cells.get, keys, itertools.repeat("")))
            types = set(map(type, cells))
            if types <= _NUMBER_OR_NONE and types != {bool}:  # Bools alone would make a narrower type.
                return np.array([cells], np.float64)
        with contextlib.suppress(KeyError, TypeError, ValueError):  # The way below takes any shape, or names the fault.
            table = np.array([self.features[key] for key in keys])
            if table.shape[1:] == (self.size,):
                if table.dtype.kind not in NUMERIC:  # The same layout makes BLAS round alike for any container.
                    table = np.array([self.numbers(key, 1)[:, 0] for key in keys])
                return table.T
        return np.concatenate([self.numbers(key, 1) for key in keys], axis=1)

    def tokens(self, key: str, *, text: bool, keep_missing: bool = False) -> Ragged:
        """Returns str objects or int64. In dense input, "" and -1 stand for a missing value."""
        value = self[key]
        if isinstance(value, SparseTensor):
            rows = value.indices[:, 0]
            flat = value.values
            keep_missing = True
        else:
            rows = np.arange(self.size).repeat(math.prod(value.shape[1:]))
            flat = value.ravel()
        tokens = Ragged(rows, _as_text(key, flat) if text else _as_integers(key, flat))
        missing = "" if text else -1
        return tokens if keep_missing else tokens.where(tokens.values != missing)


def feature(features: Mapping[str, Any], key: str) -> np.ndarray | SparseTensor:
    if key not in features:
        raise DataError(f"The model reads the feature {key!r}, but the input has only {listed(features)}.")
    value = features[key]
    if isinstance(value, SparseTensor):
        return value
    array = value if type(value) is np.ndarray and value.ndim else np.atleast_1d(to_array(value))
    return _from_lists(key, array) if holds_lists(array) else array


def holds_lists(value: Any) -> bool:
    """Tells whether the first cell that is not missing is a list, as in a DataFrame's column of tags or vectors."""
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        for cell in value:
            if not is_missing(cell):
                return is_sequence(cell)
    return False


def flat_values(value: np.ndarray | SparseTensor) -> np.ndarray:
    return value.values if isinstance(value, SparseTensor) else value.ravel()


def is_text(value: np.ndarray | SparseTensor) -> bool:
    flat = flat_values(value)
    return flat.dtype.kind in "SUT" or (flat.dtype == object and any(isinstance(item, str | bytes) for item in flat))


def _from_lists(key: str, cells: np.ndarray) -> SparseTensor:
    """Returns lists as `read_parquet` does. A missing list is empty, and a missing item is NaN or ""."""
    rows = list(map(_as_list, cells))
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    parts = [np.asarray(row) if isinstance(row, np.ndarray) else _as_row(row) for row in rows if len(row)]
    if any(part.ndim > 1 or holds_lists(part) for part in parts):
        raise DataError(f"Feature {key!r} holds lists of lists. Flatten them, or give the feature as one array.")
    if any(part.dtype.kind not in NUMERIC for part in parts):
        parts = [part.astype(object) for part in parts]
    flat = np.concatenate(parts) if parts else as_objects([])
    flat = with_hint(flat, "vector") if has_hint(cells, "vector") else flat
    return SparseTensor(ragged_indices(lengths), flat, [len(rows), lengths.max()])


def _as_list(cell: Any) -> Any:
    if is_sequence(cell):
        return cell
    return () if is_missing(cell) else [cell]


def _as_row(items: Any) -> np.ndarray:
    if all(item is None or isinstance(item, int | float | np.number) for item in items):
        return np.array(items, float if None in items else None)
    return as_objects(items)


def _as_vectors(key: str, lists: SparseTensor, width: int) -> np.ndarray:
    lengths = row_lengths(lists)
    other = lengths[(lengths != 0) & (lengths != width)]
    if len(other):
        raise DataError(
            f"Feature {key!r} has a row of {other[0]} values, but the model reads {width}. Correct the input, or the "
            "shape of its numeric_column. A feature with rows of unequal length needs a categorical column."
        )
    numbers = _as_numbers(key, lists.values)
    matrix = np.full((len(lists), width), np.nan, np.result_type(numbers.dtype, np.float32))
    matrix[lengths > 0] = numbers[np.lexsort(lists.indices.T[::-1])].reshape(-1, width)
    return matrix


def _as_numbers(key: str, array: np.ndarray, *, has_gaps: bool = False) -> np.ndarray:
    if array.dtype.kind in NUMERIC:
        return array
    try:
        cells = array.ravel().tolist()
        counts = Counter(cells)
        words = Counter({cell: count for cell, count in counts.items() if cell != "" and is_word(cell)})
        is_minority = 2 * words.total() <= len(cells)
        are_missing = len(words) <= MOST_WORDS if has_gaps else is_minority and are_repeated(words)
        numbers = {cell: math.nan if are_missing and cell in words else _to_float(cell) for cell in counts}
        return np.fromiter(map(numbers.__getitem__, cells), np.float64, len(cells))
    except (TypeError, ValueError) as error:
        raise DataError(
            f"Feature {key!r} must be an array of numbers ({error}). For a missing one, give None or NaN."
        ) from None


def _to_float(value: Any) -> float:
    if is_missing(value):
        return math.nan
    truth = truth_value(value)
    return float(value) if truth is None else truth


def _as_text(key: str, flat: np.ndarray) -> np.ndarray:
    return np.array([item if type(item) is str else _to_str(key, item) for item in flat.tolist()], object)


def _to_str(key: str, value: Any) -> str:
    """A reader turns a column of codes into numbers when no word is among them, so 12 and 12.0 are "12"."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if is_sequence(value):
        raise DataError(f"Feature {key!r} holds both lists and single values. Make every cell a list.")
    if is_missing(value):
        return ""
    return str(int(value) if isinstance(value, float | np.floating) and value.is_integer() else value)


def _to_int(token: str) -> int:
    """A table reader or a server gives bools as text."""
    try:
        return int(plain_code(token) or -1)
    except ValueError:
        if (truth := truth_value(token)) is None:
            raise
        return int(truth)


def _as_integers(key: str, flat: np.ndarray) -> np.ndarray:
    if flat.dtype.kind in "biu":
        return flat.astype(np.int64, copy=False)
    try:
        return np.array(list(map(_to_int, _as_text(key, flat))), np.int64)
    except DataError:
        raise
    except (ValueError, OverflowError) as error:
        raise DataError(f"Feature {key!r} must hold whole numbers ({error}).") from None
