"""Records: examples that are given one by one, each as a mapping from the names of its features to their values."""

import contextlib
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from estimator.data.containers import as_objects, is_missing


class _Columns(dict[str, Any]):
    """The columns of some records. A model that was trained on a list of records finds them under "x" as it did."""

    def __init__(self, columns: Mapping[str, Any], records: np.ndarray) -> None:
        super().__init__(columns)
        self._records = records

    def __missing__(self, name: str) -> np.ndarray:
        if name != "x":
            raise KeyError(name)
        return self._records


def is_record(x: Any) -> bool:
    """Tells one record from a dict of columns, which holds no scalar."""
    return isinstance(x, Mapping) and any(map(_is_scalar, x.values()))


def is_labelled_series(x: Any) -> bool:
    """Tells whether `x` is a pandas Series that may be a row of a DataFrame."""
    return getattr(x, "ndim", None) == 1 and hasattr(x, "iloc") and all(isinstance(name, str) for name in x.index)


def series_as_input(series: Any, features: Collection[str]) -> Any:
    """Returns a row as a list of one record, and a column as it is. `features` are those the model is known to read."""
    if features:
        is_row = any(name in series.index for name in features)
    else:
        is_row = len({isinstance(value, str) for value in series if not is_missing(value)}) > 1
    return [dict(series)] if is_row else series


def unpack_records(features: Mapping[str, Any], *, stack: bool) -> Any:
    """Gives each field of the records in `features["x"]` its own feature. Any other features are returned as they are.

    A field that only some records have is missing in the others. With `stack`, lists of one length become a matrix.
    """
    records: Any = features.get("x")
    is_objects = isinstance(records, np.ndarray) and records.dtype == object and records.ndim == 1
    if not (is_objects and len(records) and all(isinstance(record, Mapping) for record in records)):
        return features
    names = dict.fromkeys(name for record in records for name in record)
    columns = {str(name): _column([record.get(name) for record in records], stack) for name in names}
    return _Columns({name: value for name, value in features.items() if name != "x"} | columns, records)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__") or getattr(value, "shape", None) == ()


def _column(cells: list[Any], stack: bool) -> np.ndarray:
    present = [cell for cell in cells if not is_missing(cell)]
    if present and all(isinstance(cell, numbers.Real | np.bool_) for cell in present):
        if len(present) == len(cells):
            return np.array(cells)
        if all(abs(cell) < 2**53 for cell in present):  # A longer code would lose digits as a float.
            return np.array([np.nan if is_missing(cell) else cell for cell in cells], np.float64)
    if stack and not any(map(_is_scalar, cells)):
        with contextlib.suppress(ValueError):
            return np.array(cells)
    return as_objects(["" if is_missing(cell) else cell for cell in cells])
