"""Finds Parquet files, and reads each with the partition columns that its folders name, as in `town=Oslo/`."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from estimator import storage
from estimator.data.files import BadRows, Patterns, find_files, pattern_list
from estimator.data.tabular import limits
from estimator.data.tabular.columns import key, locate
from estimator.errors import DataError
from estimator.storage.url import BLOCK_BYTES

_CHUNK_ROWS = 8192
_PROBED_ROWS = 256
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = r"-?(0|[1-9]\d{0,17})"  # With leading zeros or more digits it is an identifier, and stays text.
_PARTITION_TYPES = {
    _INTEGER: pa.int64(),
    rf"{_INTEGER}(\.\d+)?([eE][-+]?\d+)?": pa.float64(),
    "(?i)true|false": pa.bool_(),
}


class ParquetFile:
    """One file. `partitions` holds the columns that it takes from its folders, each with its one value."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.partitions: dict[str, pa.Scalar] = {}
        with self._opened() as file:
            self.stored = file.schema_arrow
        limits.check_columns(len(self.stored), path)

    @property
    def schema(self) -> pa.Schema:
        partitions = ((name, value.type) for name, value in self.partitions.items())
        return pa.schema([*self.stored, *partitions], self.stored.metadata)

    def chunks(self, names: list[str], bad_rows: BadRows) -> Iterator[tuple[np.ndarray, pa.Table]]:
        header = self.schema.names
        start = 0
        spelling = {name: header[place] for name, place in locate(names, header, self.path).items()}
        stored = [name for name in dict.fromkeys(spelling.values()) if name not in self.partitions]
        with self._opened() as file:
            for batch in file.iter_batches(self._chunk_rows(file, stored), columns=stored):
                columns = {name: pa.repeat(value, len(batch)) for name, value in self.partitions.items()}
                columns |= {name: batch[name] for name in stored}
                yield start + np.arange(len(batch)), pa.table({name: columns[spelling[name]] for name in names})
                start += len(batch)

    def location_of(self, number: int) -> str:
        return f"{self.path}, row {number + 1}"

    def origin_of(self, name: str, number: int) -> str:
        return f"{name} row {number}"

    def _chunk_rows(self, file: pq.ParquetFile, names: list[str]) -> int:
        """Returns how many rows to read at once, which is fewer if they are long. Refuses those that are too long."""
        leaves = [file.schema.column(place).path for place in range(file.metadata.num_columns)]
        wanted = set(names)
        places = [place for place, leaf in enumerate(leaves) if {leaf, leaf.partition(".")[0]} & wanted]
        longest = 1
        repeated = 0
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            columns = list(map(group.column, places))
            size = sum(column.total_uncompressed_size for column in columns)
            longest = max(longest, size // max(group.num_rows, 1))
            repeated += sum(self._repeated_bytes(file, number, column) for column in columns)
        if repeated > limits.MAX_REPEATED_BYTES * max(file.metadata.num_rows, _CHUNK_ROWS):
            raise DataError(
                f"{self.path} repeats long cells that unpack to {repeated >> 20:,} MiB, more than the limit of "
                f"{limits.MAX_REPEATED_BYTES >> 10} KiB for each row. List the long column in exclude."
            )
        if longest > limits.MAX_RECORD_BYTES:
            raise DataError(
                f"{self.path} has rows of {longest >> 20:,} MiB, longer than the limit of "
                f"{limits.MAX_RECORD_BYTES >> 20} MiB. List the long column in exclude."
            )
        return min(_CHUNK_ROWS, limits.MAX_RECORD_BYTES // longest)

    def _repeated_bytes(self, file: pq.ParquetFile, group: int, column: pq.ColumnChunkMetaData) -> int:
        """Returns how much a column of text grows as it is unpacked, if its dictionary has a long entry."""
        size: int = column.total_uncompressed_size
        names = [column.path_in_schema]
        if size <= limits.MAX_REPEATED_BYTES or column.physical_type != "BYTE_ARRAY" or not column.has_dictionary_page:
            return 0
        unpacked = 0
        with self._opened(metadata=file.metadata, read_dictionary=names) as coded:
            for batch in coded.iter_batches(_PROBED_ROWS, row_groups=[group], columns=names):
                if not isinstance(cells := batch[0], pa.DictionaryArray):
                    break
                lengths = pc.binary_length(cells.dictionary)
                if (pc.max(lengths).as_py() or 0) <= limits.MAX_REPEATED_BYTES:
                    break
                unpacked += pc.sum(lengths.take(cells.indices), min_count=0).as_py()
        return max(unpacked - size, 0)

    @contextlib.contextmanager
    def _opened(self, **options: Any) -> Iterator[pq.ParquetFile]:
        remote = storage.is_url(self.path)
        size = BLOCK_BYTES if remote else 1 << 16  # Per column. In an object store, each refill is a request.
        options |= {"buffer_size": size, "pre_buffer": False, "page_checksum_verification": True}
        try:
            with (
                self.path.open("rb") if remote else contextlib.nullcontext(self.path) as source,
                pq.ParquetFile(source, **options) as file,
            ):
                yield file
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"Cannot read {self.path} as Parquet: {error}") from error


def find(path: Patterns, named: Sequence[str]) -> list[ParquetFile]:
    """Returns the files of these folders and patterns.

    As in Spark, the `name=value` folders below what `path` has in common are columns. One higher up, such as that of
    a run called `lr=0.1`, is a column only if it is among the `named`.
    """
    patterns = list(map(storage.resolve, pattern_list(path)))
    files = [ParquetFile(file) for pattern in patterns for file in _data_files(pattern)]
    levels = zip(*map(_parts, [*patterns, *(file.path for file in files)]), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    asked = set(map(key, named))
    values = []
    for file in files:
        folders = enumerate(part.partition("=") for part in _parts(file.path)[:-1])
        pairs = [(level, unquote(name), unquote(value)) for level, (name, sign, value) in folders if name and sign]
        stored = set(map(key, file.stored.names))
        wanted = {name: value for level, name, value in pairs if level >= depth or key(name) in asked}
        values.append({name: value for name, value in wanted.items() if key(name) not in stored})
    for name in dict.fromkeys(name for each in values for name in each):
        texts = [each.get(name, _NULL) for each in values]
        column = _typed([None if text == _NULL else text for text in texts], _was_text(name, files[0].stored))
        for file, each, value in zip(files, values, column, strict=True):
            if name in each:
                file.partitions[name] = value
    return files


def _data_files(pattern: Path) -> list[Path]:
    """Passes over what writers leave beside the data, such as `_SUCCESS`, `.crc` files and `_temporary/`."""
    if not pattern.is_dir():
        files = find_files(pattern)
        return [file for file in files if file.suffix or not file.name.startswith("_")] or files
    if (pattern / "_delta_log").is_dir():
        raise DataError(f"{pattern} is a Delta table, whose files also hold deleted rows. Save it as plain Parquet.")
    depth = len(_parts(pattern))
    files = [
        file
        for file in storage.matching(pattern / "**" / "*")
        if not any(part.startswith(("_", ".")) and "=" not in part for part in _parts(file)[depth:])
    ]
    if not files:
        raise DataError(f"The folder {pattern} holds no Parquet file.")
    return files


def _parts(path: Path) -> list[str]:
    return str(path).replace(os.sep, "/").rstrip("/").split("/")


def _typed(texts: list[str | None], is_text: bool) -> pa.Array:
    column = pa.array(texts, pa.string())
    if is_text:
        return column
    for pattern, kind in _PARTITION_TYPES.items():
        if all(re.fullmatch(pattern, text, re.ASCII) for text in texts if text is not None):
            return column.cast(kind)
    return column


def _was_text(name: str, schema: pa.Schema) -> bool:
    """A folder's name has no type, but pandas notes in each file the type that the column had."""
    columns = (schema.pandas_metadata or {}).get("columns", ())
    return any(
        each["name"] == name and (each["pandas_type"] == "unicode" or each["numpy_type"] == "str") for each in columns
    )
