"""Remaps the rows and columns of a matrix from one vocabulary to another."""

import codecs
import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from estimator import storage
from estimator.errors import ConfigError, DataError, check_count
from estimator.run.readers import open_reader
from estimator.storage import PathArg


def generate_vocab_remapping(
    new_vocab_file: PathArg,
    old_vocab_file: PathArg,
    new_vocab_offset: int,
    num_new_vocab: int,
    old_vocab_size: int = -1,
    name: str | None = None,
) -> tuple[np.ndarray, int]:
    """Returns the old line number, or -1, of `num_new_vocab` new lines from the offset on, and how many were found.

    Lines count from 0. Only the first `old_vocab_size` old lines are searched; -1 means all. `name` labels errors.
    """
    label = name or "generate_vocab_remapping"
    check_count(f"{label}: new_vocab_offset", new_vocab_offset, least=0)
    check_count(f"{label}: num_new_vocab", num_new_vocab, least=0)
    check_count(f"{label}: old_vocab_size", old_vocab_size, least=-1)
    new = read_vocabulary(label, new_vocab_file, new_vocab_offset + num_new_vocab, distinct=False)
    remapping = places_in(read_vocabulary(label, old_vocab_file, old_vocab_size), new[new_vocab_offset:])
    return remapping, int(np.count_nonzero(remapping >= 0))


def load_and_remap_matrix(
    ckpt_path: PathArg,
    old_tensor_name: str,
    row_remapping: Any,
    col_remapping: Any,
    initializing_values: Any,
    num_rows: int,
    num_cols: int,
    max_rows_in_memory: int = -1,
    name: str | None = None,
) -> np.ndarray:
    """Returns the float32 matrix whose cell (i, j) is `old[row_remapping[i], col_remapping[j]]`.

    Cells with a negative row or column take `initializing_values`, in row-major order. An empty `col_remapping` keeps
    the columns. The old matrix is streamed, never more than a positive `max_rows_in_memory` rows at once, and its
    checksum is verified. `name` labels errors.
    """
    label = name or "load_and_remap_matrix"
    check_count(f"{label}: num_rows", num_rows, least=0)
    check_count(f"{label}: num_cols", num_cols)
    check_count(f"{label}: max_rows_in_memory", max_rows_in_memory, least=-1)
    source = open_reader(ckpt_path, verify=False, averaged=True)
    shape, dtype = source.tensors[old_name := source.require(old_tensor_name)]
    if len(shape) != 2 or dtype != "float32":
        raise ConfigError(
            f"{label}: {old_name!r} must be a float32 matrix, but is {dtype} with shape {shape}. "
            "A warm start with a VocabInfo remaps any variable."
        )
    rows = _checked_remapping(label, "row", row_remapping, num_rows, shape[0])
    if col_remapping is None or not np.size(col_remapping):
        if num_cols != shape[1]:
            raise ConfigError(f"{label}: num_cols is {num_cols}, but {old_name!r} has {shape[1]}. Give col_remapping.")
        col_remapping = np.arange(num_cols)
    columns = _checked_remapping(label, "col", col_remapping, num_cols, shape[1])
    matrix = _initialized(label, rows < 0, columns < 0, initializing_values)

    block_rows = max(1, storage.CHUNK_BYTES // max(1, 4 * shape[1]))
    block_rows = min(block_rows, max_rows_in_memory) if max_rows_in_memory > 0 else block_rows
    targets = np.argsort(rows)
    wanted = rows[targets]
    for (row_span, column_span), block in source.blocks(old_name, block_rows):
        in_block = np.flatnonzero((columns >= column_span.start) & (columns < column_span.stop))
        whole_rows = np.array_equal(columns - column_span.start, np.arange(block.shape[1]))
        first, last = wanted.searchsorted([row_span.start, row_span.stop])
        for start in range(first, last, block_rows):  # More than once only if old rows are used again and again.
            span = slice(start, min(start + block_rows, last))
            old_rows = wanted[span] - row_span.start
            if whole_rows:
                matrix[targets[span]] = block.take(old_rows, axis=0)
            else:
                matrix[np.ix_(targets[span], in_block)] = block[np.ix_(old_rows, columns[in_block] - column_span.start)]
    return matrix


def read_vocabulary(label: str, path: PathArg, size: int, *, distinct: bool = True) -> list[bytes]:
    """Returns the first `size` lines of a file, or with -1 all. A vocabulary that is `distinct` cannot be empty."""
    try:
        content = bytes(storage.view(storage.resolve(path))).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise DataError(f"{label}: cannot read the vocabulary {path}: {error.strerror}.") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and b"\0" in content:
        raise DataError(f"{label}: the vocabulary {path} is UTF-16. Save it as UTF-8.")
    lines = [line.rstrip(b"\r") for line in content.removesuffix(b"\n").split(b"\n")] if content else []
    if size > len(lines):
        raise DataError(f"{label}: {size} lines are needed of the vocabulary {path}, which has {len(lines)}.")
    tokens = lines if size < 0 else lines[:size]
    if b"" in tokens:
        raise DataError(f"{label}: line {tokens.index(b'') + 1} of the vocabulary {path} is blank. Remove it.")
    if distinct and not tokens:
        raise DataError(f"{label}: the vocabulary {path} is empty, or its size is given as 0.")
    if distinct and len(set(tokens)) < len(tokens):
        repeated = collections.Counter(tokens).most_common(1)[0][0].decode(errors="replace")
        raise DataError(f"{label}: the vocabulary {path} holds {repeated!r} more than once. Keep one.")
    return tokens


def places_in(old: Sequence[Hashable], new: Sequence[Hashable]) -> np.ndarray:
    """Returns the index in `old` of each item of `new`, or -1."""
    places = dict(zip(old, itertools.count()))
    return np.fromiter(map(places.get, new, itertools.repeat(-1)), np.int64, len(new))


def _checked_remapping(label: str, axis: str, remapping: Any, count: int, old_count: int) -> np.ndarray:
    places = np.asarray(remapping)
    if places.shape != (count,) or (count and places.dtype.kind not in "iu"):
        raise ConfigError(
            f"{label}: {axis}_remapping must list num_{axis}s={count} whole numbers, "
            f"but is {places.dtype} with shape {places.shape}."
        )
    if count and places.max() >= old_count:
        raise ConfigError(f"{label}: {axis}_remapping holds {places.max()}, but the old matrix has only {old_count}.")
    return places.astype(np.int64, copy=False)


def _initialized(label: str, new_rows: np.ndarray, new_columns: np.ndarray, initializing_values: Any) -> np.ndarray:
    """Returns a matrix in which only the cells without an old value are set."""
    values = np.asarray([] if initializing_values is None else initializing_values, np.float32).ravel()
    matrix = np.empty((len(new_rows), len(new_columns)), np.float32)
    needed = matrix.size - np.count_nonzero(~new_rows) * np.count_nonzero(~new_columns)
    if len(values) != needed:
        raise ConfigError(
            f"{label}: {needed} cells have no old value, but there are {len(values)} initializing_values."
        )
    if not new_columns.any():
        matrix[new_rows] = values.reshape(-1, len(new_columns))
        return matrix
    block_rows = max(1, storage.CHUNK_BYTES // len(new_columns))
    used = 0
    for start in range(0, len(matrix), block_rows):  # A mask of all cells would be a quarter of the matrix again.
        mask = new_rows[start : start + block_rows, None] | new_columns
        count = int(np.count_nonzero(mask))
        matrix[start : start + block_rows][mask] = values[used : used + count]
        used += count
    return matrix
