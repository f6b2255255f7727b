"""Reads Parquet files and converts their columns to the few types that a batch can hold."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from estimator import storage
from estimator.data.files import BadRows
from estimator.data.tabular.columns import ColumnRequest, locate
from estimator.data.tabular.kept_rows import KeptRows
from estimator.errors import DataError
from estimator.storage.url import BLOCK_BYTES

_CHUNK_ROWS = 8192


def header(path: Path) -> list[str]:
    with _opened(path) as file:
        return [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]  # From pandas.


def read(files: Sequence[Path], request: ColumnRequest, bad_rows: BadRows, kept: KeptRows) -> Iterator[pa.Table]:
    types = _common_types(files, request)
    for path in files:
        start = 0
        for chunk in chunks(path, request.wanted):
            columns = {name: _convert(chunk[name], types[name], name, path) for name in request.wanted}
            bad = np.zeros(len(chunk), bool)
            for name in request.labels:
                where = pc.is_null(chunk[name], nan_is_null=True).to_numpy() & ~bad
                if where.any():
                    bad_rows.found(int(where.sum()), functools.partial(_no_label, path, start + where.argmax(), name))
                    bad |= where
            table = pa.table(columns).filter(~bad)
            for name, kind in types.items():
                if kind == pa.int64() and table[name].null_count:
                    raise DataError(f"{path}: column {name!r} has missing values. Give it the type float64.")
            kept.add(path, start + np.flatnonzero(~bad), "{} row {}".format)
            yield table
            start += len(chunk)


def _no_label(path: Path, row: int, name: str) -> str:
    return f"{path}, row {row + 1}: the label {name!r} is missing."


def _common_types(files: Sequence[Path], request: ColumnRequest) -> dict[str, pa.DataType]:
    """Returns one type for each column, good for every row of every file."""
    types: dict[str, pa.DataType] = {}
    for path in files:
        with _opened(path) as file:
            schema = file.schema_arrow
        places = locate(request.names, schema.names, path)
        for name in request.wanted:
            kind = _batch_type(schema.types[places[name]], request.type_of(name), name, path)
            before = types.setdefault(name, kind)
            if before == pa.null() or {before, kind} <= {pa.int64(), pa.float32(), pa.float64()}:
                types[name] = kind if before in (kind, pa.null()) else pa.float64()
            elif kind not in (before, pa.null()):
                raise DataError(f"Column {name!r} is {kind} in {path}, but {before} in earlier files. Set its type.")

    integers = [name for name, kind in types.items() if kind == pa.int64() and not request.type_of(name)]
    missing, largest = set(), dict.fromkeys(integers, 0)
    for chunk in (chunk for path in files if integers for chunk in chunks(path, integers)):
        for name in integers:
            if chunk[name].null_count and name not in request.labels:
                missing.add(name)
            if chunk[name].null_count < len(chunk):
                extremes = pc.min_max(_decoded(chunk[name])).as_py().values()
                largest[name] = max(largest[name], *(abs(int(value)) for value in extremes))
    for name in integers:  # Identifiers become text where a number would lose digits.
        if largest[name] >= (2**53 if name in missing else 2**63):
            types[name] = pa.string()
        elif name in missing:
            types[name] = pa.float64()
    return {name: pa.float64() if kind == pa.null() else kind for name, kind in types.items()}


def _batch_type(kind: pa.DataType, forced: str | None, name: str, path: Path) -> pa.DataType:
    is_a = pa.types
    if is_a.is_dictionary(kind):
        return _batch_type(kind.value_type, forced, name, path)
    is_list = is_a.is_list(kind) or is_a.is_large_list(kind) or is_a.is_fixed_size_list(kind)
    if is_list and not is_a.is_nested(kind.value_type):
        return pa.list_(_batch_type(kind.value_type, forced, name, path))
    if is_a.is_nested(kind):
        raise DataError(f"{path}: column {name!r} is a {kind}, which cannot be a feature. Choose others with columns.")
    if forced:
        return pa.type_for_alias("string" if forced == "verbatim" else forced)
    if is_a.is_integer(kind) or is_a.is_boolean(kind) or (is_a.is_decimal(kind) and kind.scale == 0):
        return pa.int64()
    if is_a.is_float64(kind) or is_a.is_decimal(kind):
        return pa.float64()
    if is_a.is_floating(kind):
        return pa.float32()
    if is_a.is_binary(kind) or is_a.is_large_binary(kind) or is_a.is_fixed_size_binary(kind):
        return pa.binary()
    return kind if is_a.is_null(kind) else pa.string()


def _decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _convert(column: pa.ChunkedArray, kind: pa.DataType, name: str, path: Path) -> pa.ChunkedArray:
    try:
        return _decoded(column).cast(kind, safe=not pa.types.is_floating(kind))
    except pa.ArrowException as error:
        raise DataError(f"{path}: column {name!r} cannot be read as {kind}: {error}") from error


def chunks(path: Path, names: list[str]) -> Iterator[pa.Table]:
    with _opened(path) as file:
        stored = file.schema_arrow.names
        spelling = {name: stored[place] for name, place in locate(names, stored, path).items()}
        for batch in file.iter_batches(_CHUNK_ROWS, columns=list(dict.fromkeys(spelling.values()))):
            yield pa.table({name: batch[spelling[name]] for name in names})


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    remote = storage.is_url(path)
    buffer_size = BLOCK_BYTES if remote else 1 << 16  # Per column. In an object store, each refill is a request.
    try:
        with (
            path.open("rb") if remote else contextlib.nullcontext(path) as source,
            pq.ParquetFile(source, buffer_size=buffer_size, pre_buffer=False, page_checksum_verification=True) as file,
        ):
            yield file
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path} as Parquet: {error}") from error
