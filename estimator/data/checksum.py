"""Checksums of an input's content, by which a run notices that its data has changed.

Checkpoints store them, so the same data must give the same checksum in every process and every release. Each column
has a running CRC-32C, which makes the result independent of the order of the columns and of how the rows are batched.

Data with a large memory map has two, as "SAMPLE/WHOLE". The first is quick, and is all that version 0.1 stored.
So compare checksums with `is_same`, and make one from others with `derive`.
"""

import dataclasses
import datetime
import enum
import hashlib
import numbers
import pathlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from fastcrc import crc32

from estimator.data import memory_maps
from estimator.data.batches import SparseTensor, row_lengths
from estimator.data.containers import frame_columns, is_data_frame

_WINDOW_BYTES = 1 << 20
_WINDOW_OBJECTS = 4096
_WINDOW_ITEMS = 256
_LARGE_MAP_BYTES = 1 << 30
_SAMPLED_WINDOWS = 64
_ALL = slice(None)
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_PRINTABLE = (numbers.Number, datetime.date, datetime.time, datetime.timedelta, enum.Enum, pathlib.PurePath, uuid.UUID)


def checksum_of(batches: Iterable[Any], rows: slice = _ALL) -> str:
    """Returns the checksum of these rows of each batch. Of an object of an unknown kind, only the type counts.

    Batches that hold a large memory map may be read twice, so an iterator must not yield any.
    """

    def read(columns: _Columns) -> str:
        for batch in batches:
            columns.add("", batch, rows)
        return columns.hexdigest()

    return _checksum(read)


def checksum_of_many(items: Sequence[Any]) -> str:
    """As `checksum_of`, but faster for many small items that are in memory, as it takes them column by column."""

    def read(columns: _Columns) -> str:
        for start in range(0, len(items), _WINDOW_ITEMS):
            columns.add_each("", items[start : start + _WINDOW_ITEMS])
        return columns.hexdigest()

    return _checksum(read)


def is_same(stored: str | None, now: str | None) -> bool:
    return (stored or "").rpartition("/")[2] in (now or "").split("/")


def derive(combine: Callable[[list[Any]], str], checksums: Iterable[str | None]) -> str:
    """Returns the checksum that `combine` makes of others."""
    versions: list[Any] = [each.split("/") if each else [None] for each in checksums]
    return "/".join(dict.fromkeys(combine([each[index] for each in versions]) for index in (0, -1)))


def _checksum(read: Callable[["_Columns"], str]) -> str:
    columns = _Columns(samples_maps=True)
    quick = read(columns)
    if not columns.sampled:
        return quick
    whole = memory_maps.remembered(quick, columns.sampled, lambda: read(_Columns(samples_maps=False)))
    return f"{quick}/{whole}"


class _Columns:
    def __init__(self, *, samples_maps: bool) -> None:
        self.sampled: list[np.ndarray] = []
        self._samples_maps = samples_maps
        self._crcs: dict[str, int] = {}
        self._layouts: dict[str, object] = {}

    def hexdigest(self) -> str:
        return hashlib.blake2b(ascii(sorted(self._crcs.items())).encode(), digest_size=8).hexdigest()

    def add(self, name: str, value: Any, rows: slice = _ALL) -> None:
        if isinstance(value, np.ndarray):
            array = np.atleast_1d(np.asarray(value))
            for window in self._windows(array[rows]):
                self._add_array(name, window)
        elif type(value) in _SCALARS or (type(value) is list and _SCALARS.issuperset(map(type, value))):
            self._update(name, ascii(value).encode() + b"\n")
        elif isinstance(value, Mapping):
            for key, item in value.items():
                self.add(f"{name}/{key}", item, rows)
        elif isinstance(value, tuple | list):
            for index, item in enumerate(value):
                self.add(f"{name}/{index}", item, rows)
        elif isinstance(value, SparseTensor):
            selected = range(len(value))[rows]
            for start in range(0, len(selected), _WINDOW_OBJECTS):
                part = selected[start : start + _WINDOW_OBJECTS]
                sparse = value[part.start : part.stop : part.step]
                self.add(f"{name}:row_lengths", row_lengths(sparse))
                self.add(f"{name}:indices", sparse.indices[:, 1:])
                self.add(name, sparse.values)
        else:
            self.add(name, plain(value))

    def add_each(self, name: str, values: Sequence[Any]) -> None:
        """Does what `add` would for each value, but with one update for a column of scalars."""
        kinds = set(map(type, values))
        if kinds <= _SCALARS:
            self._update(name, "\n".join(map(ascii, values)).encode() + b"\n")
        elif kinds == {tuple} and len(set(map(len, values))) == 1:
            for index in range(len(values[0])):
                self.add_each(f"{name}/{index}", [value[index] for value in values])
        elif kinds == {dict} and len(set(map(tuple, values))) == 1:
            for key in values[0]:
                self.add_each(f"{name}/{key}", [value[key] for value in values])
        else:
            for value in values:
                self.add(name, value)

    def _windows(self, array: np.ndarray) -> Iterator[np.ndarray]:
        """Yields all the rows in small views or, of a map that is sampled, some from the first row to the last."""
        size = _WINDOW_OBJECTS * 8 if array.dtype.hasobject else _WINDOW_BYTES
        step = max(1, size * len(array) // max(array.nbytes, 1))
        starts: Iterable[int] = range(0, len(array), step)
        if self._samples_maps and array.nbytes > _LARGE_MAP_BYTES and memory_maps.is_mapped(array):
            self.sampled.append(array)
            starts = sorted({(len(array) - step) * i // (_SAMPLED_WINDOWS - 1) for i in range(_SAMPLED_WINDOWS)})
            yield np.full((1,) * array.ndim, len(array))
        for start in starts:
            yield array[start : start + step]

    def _add_array(self, name: str, array: np.ndarray) -> None:
        """Adds values in a form that does not depend on the defaults of a platform or of a version of pandas."""
        kind = array.dtype.kind
        if array.dtype.names:
            self.add(name, {field: array[field] for field in array.dtype.names})
        elif kind in "OSUT":
            self._note_layout(name, ("text", array.shape[1:]))
            self._add_objects(name, array.ravel().tolist())
        elif kind in "mM":
            microseconds = array.astype(f"{kind}8[us]")
            self.add(name, microseconds.view(np.int64))
            self.add(f"{name}:nanoseconds", (array - microseconds).astype("m8[ns]").view(np.int64))
        else:
            if kind in "iu" and array.itemsize > 1:
                array = array.astype(np.int64, copy=False)
            elif kind == "f":
                array = array.astype(np.float64) if array.itemsize > 8 else array  # A long double has padding.
                missing = np.isnan(array)
                if missing.any():  # NaN has many bit patterns.
                    array = np.where(missing, array.dtype.type("nan"), array)
            array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
            self._note_layout(name, (array.dtype.str, array.shape[1:]))
            self._update(name, array.reshape(-1).view(np.uint8).data)

    def _add_objects(self, name: str, items: list[Any]) -> None:
        try:
            data = "".join(items).encode(errors="surrogatepass")
        except TypeError:
            items = [item if isinstance(item, str | bytes) else _as_text(item) for item in items]
            data = b"".join(item if isinstance(item, bytes) else item.encode(errors="surrogatepass") for item in items)
        self._update(name, data)
        self._update(f"{name}:lengths", np.fromiter(map(len, items), "<i8", len(items)).tobytes())

    def _note_layout(self, name: str, layout: object) -> None:
        if self._layouts.get(name) != layout:
            self._layouts[name] = layout
            self._update(f"{name}:layout", repr(layout).encode())

    def _update(self, name: str, data: bytes | memoryview) -> None:
        self._crcs[name] = crc32.iscsi(data, self._crcs.get(name, 0))


def _as_text(item: Any) -> str:
    """Returns text that stands for one cell of an object array."""
    item = item.item() if isinstance(item, np.generic) else item
    return f"\0{item!a}" if type(item) in _SCALARS else f"\0{checksum_of([item])}"


def plain(value: Any) -> Any:
    """Converts another library's object to arrays, containers and scalars."""
    if hasattr(value, "detach"):  # A torch tensor, which may be of a type or on a device that NumPy lacks.
        if value.is_sparse or value.is_sparse_csr:
            value = value.detach().to_sparse_coo().coalesce()
            return value.indices(), value.values()
        try:
            return value.numpy(force=True)
        except TypeError:
            return value.float().numpy(force=True)
    if is_data_frame(value):
        return frame_columns(value)
    if hasattr(value, "tocoo"):  # A SciPy sparse matrix.
        value = value.tocoo()
        return value.row, value.col, value.data
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    if isinstance(value, (str, *_PRINTABLE)):
        return "".join(str(value))
    if isinstance(value, set | frozenset):
        return sorted(map(_as_text, value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return type(value).__name__
