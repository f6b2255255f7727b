"""Records: examples that are given one by one, each as a mapping from the names of its features to their values."""

import contextlib
import math
import numbers
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from estimator.data.containers import as_objects, is_missing
from estimator.data.dataset import InputFn, as_input_fn

NUMBER_TYPES = frozenset({int, float, bool, np.int64, np.float64})

_PLAIN_TYPES = NUMBER_TYPES | {str, type(None)}


class Record(Mapping[str, Any]):
    """The features of a batch of one example, whose `cells` are each a number, a text or None.

    NumPy takes longer to start on an array than Python takes to deal with a value, so a reader that can use the cells
    does. For any other, this is a dict of columns, each made when it is asked for.
    """

    def __init__(self, cells: dict[str, Any], arrays: Mapping[str, Any] | None = None) -> None:
        self.cells = cells
        self._arrays = arrays or {}

    def __getitem__(self, name: str) -> Any:
        return _column([self.cells[name]], stack=False) if name in self.cells else self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self.cells or name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter([*self.cells, *self._arrays])

    def __len__(self) -> int:
        return len(self.cells) + len(self._arrays)

    def __or__(self, arrays: Mapping[str, Any]) -> "Record":
        cells = {name: cell for name, cell in self.cells.items() if name not in arrays}
        return Record(cells, {**self._arrays, **arrays})


class OneRecord:
    """The input_fn of a single record. Who knows it can take the `columns`, and so spare setting up a Dataset."""

    def __init__(self, record: dict[str, Any]) -> None:
        self._records = [record]

    def __call__(self) -> Any:
        return as_input_fn(self._records, None, None, batch_size=None, training=False)()

    def columns(self) -> Mapping[str, Any]:
        if _is_plain(self._records[0]):
            return Record(dict(self._records[0]))
        columns: Mapping[str, Any] = unpack_records({"x": as_objects(self._records)}, stack=False)
        return columns


class _Columns(dict[str, Any]):
    """The columns of some records. A model that was trained on a list of records finds them under "x" as it did."""

    def __init__(self, columns: Mapping[str, Any], records: np.ndarray) -> None:
        super().__init__(columns)
        self._records = records

    def __missing__(self, name: str) -> np.ndarray:
        if name != "x":
            raise KeyError(name)
        return self._records


def input_to_predict(x: Any, input_fn: InputFn | None, batch_size: int | None) -> InputFn:
    """Like `as_input_fn`, but `x` may also be one record."""
    x = [x] if is_record(x) else x
    if input_fn is None and batch_size is None and type(x) is list and len(x) == 1 and type(x[0]) is dict:
        return OneRecord(x[0])
    return as_input_fn(x, None, input_fn, batch_size=batch_size, training=False)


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
    if not stack and len(records) == len(features) == 1 and _is_plain(records[0]):
        return Record(dict(records[0]))
    names = dict.fromkeys(name for record in records for name in record)
    columns = {str(name): _column([record.get(name) for record in records], stack) for name in names}
    return _Columns({name: value for name, value in features.items() if name != "x"} | columns, records)


def _is_plain(record: Mapping[Any, Any]) -> bool:
    return set(map(type, record)) == {str} and _PLAIN_TYPES.issuperset(map(type, record.values()))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__") or getattr(value, "shape", None) == ()


def _column(cells: list[Any], stack: bool) -> np.ndarray:
    types = set(map(type, cells))  # The usual columns need no look at each cell.
    if types == {str}:
        return as_objects(cells)
    if types <= {int, bool} or (types == {float} and not math.isnan(sum(cells))):
        return np.array(cells)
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
