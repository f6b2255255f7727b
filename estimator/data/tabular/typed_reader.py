"""Converts the columns of Parquet and JSON Lines files to the few types that a batch can hold."""

import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.data.cells import WordsAreMissing
from estimator.data.files import BadRows
from estimator.data.tabular.columns import ColumnRequest, locate
from estimator.data.tabular.kept_rows import KeptRows
from estimator.data.tabular.totals import without_totals
from estimator.errors import DataError

_UNITS_PER_SECOND = {"s": 1e0, "ms": 1e3, "us": 1e6, "ns": 1e9}

_log = logging.getLogger(__name__)


class TypedFile(Protocol):
    """A file whose columns have types of their own. Its rows have ascending numbers, which may leave gaps."""

    path: Path

    @property
    def schema(self) -> pa.Schema: ...

    def chunks(self, names: list[str], bad_rows: BadRows) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Yields the numbers of some rows, and these columns of them."""

    def location_of(self, number: int) -> str:
        """Names a row for a message."""

    def origin_of(self, name: str, number: int) -> str:
        """Names a row for a replay, given the file's name as it is to be shown."""


def header(file: TypedFile) -> list[str]:
    return [name for name in file.schema.names if not name.startswith("__index_level_")]  # From pandas.


def read(files: Sequence[TypedFile], request: ColumnRequest, bad_rows: BadRows, kept: KeptRows) -> Iterator[pa.Table]:
    types = _common_types(files, request)
    for file in files:
        path = file.path
        chunks = file.chunks(request.wanted, bad_rows)
        if request.labels:  # Other reads must line up, whichever columns each takes.
            again = functools.partial(file.chunks, request.wanted, BadRows(skip=True))
            chunks = without_totals(chunks, again, file.location_of, warn=True)
        for numbers, chunk in chunks:
            columns = {name: _convert(chunk[name], types[name], name, path) for name in request.wanted}
            bad = np.zeros(len(chunk), bool)
            for name in request.labels:
                where = pc.is_null(chunk[name], nan_is_null=True).to_numpy() & ~bad
                if where.any():
                    bad_rows.found(int(where.sum()), functools.partial(_no_label, file, numbers[where][0], name))
                    bad |= where
            table = pa.table(columns).filter(~bad)
            for name, kind in types.items():
                if kind == pa.int64() and table[name].null_count:
                    raise DataError(f"{path}: column {name!r} has missing values. Give it the type float64.")
            kept.add(path, numbers[~bad], file.origin_of)
            yield table


def _no_label(file: TypedFile, row: int, name: str) -> str:
    return f"{file.location_of(row)}: the label {name!r} is missing."


def _common_types(files: Sequence[TypedFile], request: ColumnRequest) -> dict[str, pa.DataType]:
    """Returns one type for each column, good for every row of every file."""
    types: dict[str, pa.DataType] = {}
    for file in files:
        path = file.path
        schema = file.schema
        places = locate(request.names, schema.names, path)
        for name in request.wanted:
            stored = schema.field(places[name]).type
            kind = _batch_type(stored, request.type_of(name), name, path)
            if pa.types.is_duration(stored) and not (name in types or request.type_of(name)):
                message = (
                    "%s: column %r holds durations, which are read as text. For seconds, set types: {%r: float64}."
                )
                _log.warning(message, path, name, name)
            before = types.setdefault(name, kind)
            if before == pa.null() or {before, kind} <= {pa.int64(), pa.float32(), pa.float64()}:
                types[name] = kind if before in (kind, pa.null()) else pa.float64()
            elif kind not in (before, pa.null()):
                raise DataError(f"Column {name!r} is {kind} in {path}, but {before} in earlier files. Set its type.")

    integers = [name for name, kind in types.items() if kind == pa.int64() and not request.type_of(name)]
    missing = set()
    largest = dict.fromkeys(integers, 0)
    for chunk in (chunk for file in files if integers for _, chunk in file.chunks(integers, BadRows(skip=True))):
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
        raise DataError(f"{path}: column {name!r} is a {kind}, which cannot be a feature. List it in exclude.")
    if isinstance(forced, WordsAreMissing) and kind in (pa.string(), pa.large_string()):
        return pa.string()  # The model reads the numbers out of it.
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
        column = _decoded(column)
        is_list = pa.types.is_list(kind)
        source, target = (getattr(each, "value_type", each) for each in (column.type, kind))
        if pa.types.is_decimal(source) and pa.types.is_floating(target):  # A direct cast may miss the nearest float.
            column = column.cast(pa.list_(pa.string()) if is_list else pa.string())
        if pa.types.is_duration(column.type) and pa.types.is_floating(kind):
            counts = column.cast(pa.int64()).cast(pa.float64(), safe=False)
            column = pc.divide(counts, _UNITS_PER_SECOND[column.type.unit])
        return column.cast(kind, safe=not pa.types.is_floating(kind))
    except pa.ArrowException as error:
        raise DataError(f"{path}: column {name!r} cannot be read as {kind}: {error}") from error
