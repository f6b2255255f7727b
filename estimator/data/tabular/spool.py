"""Keeps a table where its rows can be read in any order: in memory if it is small, else in a temporary Arrow file."""

import itertools
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.data.batches import Batch, SparseTensor, ragged_indices
from estimator.data.sources import ArraySource, Rows
from estimator.data.tabular.columns import ColumnRequest
from estimator.data.tabular.encoded_text import Dictionaries, as_strings, decoded_bytes
from estimator.data.tabular.packed_rows import Packing
from estimator.errors import DataError

_BLOCK_BYTES = 64 << 10
_MIN_BLOCK_ROWS = 16
_WINDOW_BLOCKS = 256


def to_source(tables: Iterator[pa.Table], request: ColumnRequest, max_memory_mb: float, path: Path) -> Rows:
    if not request.features:
        raise DataError(f"{path} has no column besides the label. If it should, set delimiter.")
    held = []
    size = 0
    for table in tables:
        if len(table):
            held.append(table)
            size += decoded_bytes(table)
            if size > max_memory_mb * 2**20:
                rows = sum(map(len, held))
                return SpooledSource(itertools.chain(_draining(held), tables), request, rows, size)
    if not held:
        raise DataError(f"{path} has no usable rows.")
    return ArraySource(*_to_batch(_joined(held), request))


class SpooledSource:
    """A table on disk, in blocks of equal length. The file has no name, so not even a kill leaves it behind."""

    def __init__(self, tables: Iterable[pa.Table], request: ColumnRequest, sample_rows: int, sample_bytes: int) -> None:
        block_rows = max(_MIN_BLOCK_ROWS, min(_BLOCK_BYTES, sample_bytes // 64) * sample_rows // sample_bytes)
        self.block_rows: int | None = block_rows
        self.window_rows = block_rows * _WINDOW_BLOCKS
        self._block_rows = block_rows
        self._request = request
        self._lock = threading.Lock()
        self._length = 0
        self._widths: dict[str, int] = {}
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            self._write(file, iter(tables))
        except OSError as error:
            raise DataError(
                f"Cannot keep the table in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with more room."
            ) from error
        # Read, not mapped: mapped pages would count as the process's memory.
        self._reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))

    def __len__(self) -> int:
        return self._length

    def read(self, rows: np.ndarray) -> Batch:
        numbers, places = np.unique(rows // self._block_rows, return_inverse=True)
        with self._lock:
            blocks = [self._reader.get_batch(int(number)) for number in numbers]
        table = pa.Table.from_batches(blocks).take(places * self._block_rows + rows % self._block_rows)
        columns = dict(self._packing.unpack(table))
        for name, column in zip(self._packing.loose, table.columns, strict=False):
            columns[name] = _to_numpy(column, self._widths.get(name))
        return _to_batch(columns, self._request)

    def _write(self, file: Any, tables: Iterator[pa.Table]) -> None:
        first = next(tables)
        self._packing = Packing(first.schema)
        rest = self._packing.pack(first[:1])[:0]
        stream = pa.BufferedOutputStream(pa.PythonFile(file, "w"), 1 << 20)  # Or each column of a block is a call.
        with pa.ipc.new_file(stream, rest.schema) as writer:
            for table in itertools.chain([first], tables):
                if not len(table):
                    continue
                self._length += len(table)
                self._widths = {name: max(size, self._widths.get(name, 0)) for name, size in _widths(table).items()}
                table = pa.concat_tables([rest, self._packing.pack(table)])
                whole = len(table) - len(table) % self._block_rows
                if whole:  # Only the first block has rows of two tables, so the others need no copying.
                    for part in (table[: self._block_rows], table[self._block_rows : whole]):
                        if len(part):
                            writer.write_table(part.combine_chunks(), max_chunksize=self._block_rows)
                rest = table[whole:].combine_chunks()
            writer.write_table(rest)
        stream.detach()
        file.flush()


def _draining(tables: list[pa.Table]) -> Iterator[pa.Table]:
    while tables:
        yield tables.pop(0)


def _widths(table: pa.Table) -> dict[str, int]:
    """Returns the longest row of each list column."""
    lists = itertools.compress(table.column_names, map(pa.types.is_list, table.schema.types))
    return {name: _width(table[name]) for name in lists}


def _width(lists: pa.ChunkedArray) -> int:
    return pc.max(pc.list_value_length(lists)).as_py() or 0


def _joined(tables: list[pa.Table]) -> dict[str, Any]:
    """Returns the columns of all tables, end to end. Some of the tables may have a column's text encoded."""
    strings = Dictionaries(as_strings)
    columns = {}
    for name, *parts in zip(tables[0].column_names, *(table.columns for table in tables), strict=True):
        chunks = [cells for part in parts for cells in part.chunks]
        if any(isinstance(cells, pa.DictionaryArray) for cells in chunks):
            columns[name] = _joined_text(chunks, strings)
        else:
            column = pa.chunked_array(chunks, parts[0].type)
            columns[name] = _to_numpy(column, _width(column) if pa.types.is_list(column.type) else None)
    return columns


def _joined_text(chunks: list[pa.Array], strings: Dictionaries) -> np.ndarray:
    text = np.empty(sum(map(len, chunks)), object)
    start = 0
    for cells in chunks:
        part = text[start : start + len(cells)]
        if isinstance(cells, pa.DictionaryArray):
            strings.values_of(cells, out=part)
        else:
            part[:] = as_strings(cells)
        start += len(cells)
    return text


def _to_batch(columns: dict[str, Any], request: ColumnRequest) -> Batch:
    features = {name: columns[name] for name in request.features or ()}
    if request.label is None or isinstance(request.label, str):
        return features, None if request.label is None else columns[request.label]
    if lists := [name for name in request.labels if isinstance(columns[name], SparseTensor)]:
        raise DataError(f"The column {lists[0]!r} holds lists, so it cannot be one of several labels.")
    return features, np.stack([columns[name] for name in request.labels], axis=1)


def _to_numpy(column: pa.ChunkedArray, width: int | None = None) -> Any:
    if width is not None:
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        return SparseTensor(ragged_indices(lengths), _to_numpy(pc.list_flatten(column)), [len(column), width])
    if column.null_count and column.type in (pa.string(), pa.binary()):
        column = column.fill_null(pa.scalar("", column.type))
    if column.type == pa.string() and len(column):  # Equal cells share one str, which saves time and memory.
        encoded = column.dictionary_encode().combine_chunks()
        return encoded.dictionary.to_numpy(zero_copy_only=False).take(encoded.indices.to_numpy())
    return np.require(column.to_numpy(), requirements="W")
