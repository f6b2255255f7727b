"""Converts the columns of pandas, NumPy, Arrow, polars and SciPy to arrays, and imports none of those but NumPy.

A run recognises its input by these arrays, and a user's model computes with them, so their values and types cannot
change between releases. What else a container knows of a column is a `Hint` in the metadata of the array's dtype,
which survives slicing and shuffling, and which only column inference reads.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from estimator.errors import DataError

Hint = Literal[
    "category",  # Numbers, or text that may spell them, that are declared to be categories.
    "vector",  # Lists that are declared to have one length.
    "nan_text",  # Text in which NumPy has spelled NaN as "nan".
]
_MISSING_TEXT: dict[str, Any] = {"S": b"", "O": "", "U": "", "T": ""}  # By the kind of dtype.
_MAX_PADDED_CHARACTERS = 1 << 24


class DenseRows:
    """A SciPy sparse matrix, of which only the rows that are asked for become dense."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix.tocsr()
        self.nbytes = matrix.shape[0] * matrix.shape[1] * matrix.dtype.itemsize

    def __len__(self) -> int:
        return self._matrix.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._matrix[rows].toarray()

    def tocoo(self) -> Any:
        """Gives checksums the stored entries."""
        return self._matrix.tocoo()


def with_hint(array: np.ndarray, hint: Hint) -> np.ndarray:
    return array.view(np.dtype(array.dtype.str, metadata={hint: True}))


def has_hint(array: np.ndarray, hint: Hint) -> bool:
    return hint in (array.dtype.metadata or ())


def zone_of(array: np.ndarray) -> str | None:
    """Returns the zone of times that came from Arrow or polars, whose values are in UTC."""
    return dict(array.dtype.metadata or {}).get("zone")


def is_data_frame(value: Any) -> bool:
    """Tells whether `value` is a DataFrame of pandas or polars, or an Arrow table or record batch."""
    return _is_arrow_table(value) or (hasattr(value, "to_numpy") and hasattr(value, "columns"))


def is_loader(value: Any) -> bool:
    """Tells whether `value` is a DataLoader. Whoever has made one has imported torch."""
    return isinstance(value, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ()))


def frame_columns(frame: Any) -> dict[str, np.ndarray]:
    names = frame.column_names if _is_arrow_table(frame) else list(frame.columns)
    if repeated := sorted(name for name, count in Counter(map(str, names)).items() if count > 1):
        raise DataError(f"The DataFrame has more than one column named {repeated[0]!r}. Rename or drop one.")
    return {str(name): to_array(frame[name]) for name in names}


def to_array(column: Any) -> np.ndarray:
    """Returns a column as an array, in which `is_missing` finds every value that the container holds to be missing."""
    if isinstance(column, np.ma.MaskedArray):
        return _from_masked(column)
    if _is_arrow_table(column):
        return np.column_stack(list(frame_columns(column).values()))
    if hasattr(column, "null_count") and hasattr(column, "type"):
        return _from_arrow(column)
    if hasattr(column, "to_numpy"):
        return _from_series(column)
    if isinstance(column, list) and _is_ragged(column):
        return as_objects(column)
    if not isinstance(column, list | tuple):
        return np.asarray(column)
    is_padded = _is_mostly_padding(column)
    array = as_objects(list(map(str, column))) if is_padded else np.asarray(column)
    has_nan = (is_padded or array.dtype.kind == "U") and any(item != item for item in column)
    return with_hint(array, "nan_text") if has_nan else array


def _is_mostly_padding(items: Sequence[Any]) -> bool:
    """Tells whether a few long cells would make NumPy's text, in which all are as wide as the longest, huge."""
    types = set(map(type, items))
    if str not in types or not types <= {str, int, float}:
        return False
    lengths = [len(item) for item in items if type(item) is str]
    return len(items) * max(lengths) > max(_MAX_PADDED_CHARACTERS, 10 * sum(lengths))


def as_objects(items: Sequence[Any]) -> np.ndarray:
    """Returns a vector with one item in each place, even if the items are lists."""
    return np.fromiter(items, object, len(items))


def is_sequence(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def is_missing(value: Any) -> bool:
    """Tells whether a cell is None, NaN, NaT, pandas' NA, masked or empty text."""
    if isinstance(value, str | bytes):
        return not value
    if isinstance(value, np.ndarray):
        return value is np.ma.masked
    differs = value != value
    return value is None or not isinstance(differs, bool | np.bool_) or bool(differs)  # NA != NA is NA.


def _with_zone(array: np.ndarray, zone: str | None) -> np.ndarray:
    return array.view(np.dtype(array.dtype.str, metadata={"zone": zone})) if zone else array


def _is_ragged(cells: list[Any]) -> bool:
    """Tells whether these are lists of unequal length, or lists with some missing."""
    lengths = {len(cell) if is_sequence(cell) else None for cell in cells}
    return len(lengths) > 1 and all(is_sequence(cell) or is_missing(cell) for cell in cells)


def _is_arrow_table(value: Any) -> bool:
    return hasattr(value, "column_names") and hasattr(value, "schema")


def _from_series(series: Any) -> np.ndarray:
    """As from the table readers, pandas' missing numbers are NaN and its missing text is empty."""
    values = np.asarray(series.to_numpy())
    if values.dtype == object and hasattr(series, "isna") and (missing := np.asarray(series.isna())).any():
        if all(isinstance(value, int | float | np.number | np.bool_) for value in values[~missing]):
            values = np.where(missing, np.nan, values).astype(np.float64)
        else:
            values = np.where(missing, "", values)
    dtype = getattr(series, "dtype", "")
    declared = str(dtype)
    if declared.startswith(("category", "dictionary")):
        is_truth = str(getattr(getattr(dtype, "categories", None), "dtype", declared)).count("bool")
        return values if is_truth else with_hint(values, "category")
    if declared.startswith("fixed_size_list"):
        return with_hint(values, "vector")
    return _with_zone(values, getattr(dtype, "time_zone", None))


def _from_arrow(column: Any) -> np.ndarray:
    import pyarrow as pa

    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if isinstance(column, pa.FixedSizeListArray):
        return with_hint(column.to_numpy(zero_copy_only=False), "vector")
    if not isinstance(column, pa.DictionaryArray):
        return _with_zone(column.to_numpy(zero_copy_only=False), getattr(column.type, "tz", None))
    values = _from_arrow(column.dictionary_decode())
    return values if pa.types.is_boolean(column.type.value_type) else with_hint(values, "category")


def _from_masked(array: Any) -> np.ndarray:
    if names := array.dtype.names:
        fields = [_from_masked(array[name]) for name in names]
        types = [(name, each.dtype, each.shape[array.ndim :]) for name, each in zip(names, fields, strict=True)]
        return np.asarray(np.rec.fromarrays(fields, types))
    if not np.ma.is_masked(array):
        return np.asarray(array)
    kind = array.dtype.kind
    blank = array.dtype.type("NaT") if kind in "mM" else _MISSING_TEXT.get(kind, np.nan)
    return np.where(array.mask, blank, array.data)
