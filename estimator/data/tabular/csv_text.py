"""Finds the header of a CSV file and cuts the rest into cells of text.

pyarrow reads the rows. The standard library, which is slower but knows line numbers, reads the first few and finds
the line that an error or a replay is about.
"""

import contextlib
import csv
import functools
import io
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from estimator import storage
from estimator.data.files import COMPRESSIONS, BadRows
from estimator.data.tabular.columns import ColumnRequest, key, locate, no_such_column, numbered
from estimator.data.tabular.csv_cells import is_ascii
from estimator.data.tabular.limits import check_columns
from estimator.errors import DataError, listed

MAX_ROW_BYTES = 4 << 20
_BLOCK_BYTES = 256 << 10  # pyarrow reads 32 blocks ahead, so this decides the memory that it takes.
_COLUMN_BYTES = 8 << 10  # A block costs time for each column, so a wide table gets larger ones.
_CHUNK_BYTES = 4 << 20  # The shuffle of a table on disk depends on this, so changing it would break resuming.
_WIDE_COLUMNS = 1024  # From here on the shuffle's blocks are at their smallest anyway, so chunks may grow too.
_WIDE_COLUMN_BYTES = 16 << 10
_HEADER_LINES = 100
_HEADER_CHARACTERS = 2 * MAX_ROW_BYTES
_DELIMITERS = ",;\t|"
_TOO_LONG = f"a row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB. Is a quote left open?"

_log = logging.getLogger(__name__)


class _Row(NamedTuple):
    """A candidate for the header: the lines from `start` up to `end`, split by one of the possible delimiters."""

    start: int
    end: int
    cells: list[str]
    delimiter: str


class CsvFile:
    """A file whose layout is known: `header` names its columns, and its rows start after `lines_before` lines."""

    def __init__(
        self,
        path: Path,
        wanted: Sequence[str],
        names: Sequence[str] | None,
        delimiter: str | None,
        encoding: str,
        skip_rows: int,
    ) -> None:
        self.path = path
        self._encoding = encoding
        self._version_read = self._version()
        with self._lines() as lines:
            head = list(_head(itertools.islice(lines, skip_rows, skip_rows + _HEADER_LINES)))
            rows = [row for mark in delimiter or _DELIMITERS for row in _filled_rows(head, mark)]
        # Candidates for the header: the earliest row first, and for one row the delimiter that gives most cells.
        rows.sort(key=lambda row: (row.start, -len(row.cells)))
        if not rows:
            raise DataError(f"{path} is empty.")
        first = _without_titles(rows)[0]
        check_columns(len(first.cells), path)

        if names is None:
            _, end, self._headings, self.delimiter = self._find_header(rows, wanted)
            self.header = numbered(self._headings)
        else:
            fitting = (row for row in rows if row.start <= first.start and len(row.cells) == len(names))
            start, end, cells, self.delimiter = next(fitting, first)
            self.header = self._headings = list(names)
            if list(map(key, cells)) != list(map(key, names)):
                end = start
        self.lines_before = skip_rows + end

    def _find_header(self, rows: list[_Row], wanted: Sequence[str]) -> _Row:
        keys = {key(name) for name in wanted}
        rows = _without_titles(rows)
        best = rows[0]
        present: set[str] = set()
        for row in rows:
            found = keys.intersection(map(key, numbered(row.cells)))
            if len(found) > len(present):
                best = row
                present = found
            if present == keys:
                break
        if missing := [name for name in wanted if key(name) not in present]:
            advice = " For a file with no header, set names; for another separator, delimiter."
            raise DataError(no_such_column(missing[0], best.cells, self.path) + ("" if present else advice))
        return best

    def report_repeated_headings(self, request: ColumnRequest) -> None:
        """Says which new names repeated headings got. A repeated label is an error: its twin would be a feature."""
        renamed = {name: heading for name, heading in zip(self.header, self._headings, strict=True) if name != heading}
        for label in request.labels:
            if (heading := self._headings[locate([label], self.header, self.path)[label]]) in renamed.values():
                count = self._headings.count(heading)
                raise DataError(f"{self.path} has {count} columns named {label!r}. Rename all but the label.")
        if renamed:
            _log.warning("%s repeats headings, so the later columns are named %s.", self.path, listed(renamed))

    def cells(self, bad_rows: BadRows | None, columns_used: int = 0) -> Iterator[pa.RecordBatch]:
        """Yields the rows that have as many cells as the header. Others go to `bad_rows`, unless they are blank."""
        with self._lines() as lines:
            if not any(line.strip() for line in itertools.islice(lines, self.lines_before, None)):
                return
        done = 0
        size = _BLOCK_BYTES
        chunk_bytes = _CHUNK_BYTES
        if columns_used >= _WIDE_COLUMNS:
            chunk_bytes = min(columns_used * _WIDE_COLUMN_BYTES, 16 * _CHUNK_BYTES)
        while size < min(len(self.header) * _COLUMN_BYTES, _CHUNK_BYTES // 2):
            size *= 2
        with self._as_data_error():
            try:
                for batch in _joined(self._blocks(size, bad_rows, check_utf8=False), chunk_bytes // size):
                    _check_utf8(batch)
                    yield batch
                    done += len(batch)
            except pa.ArrowInvalid:  # A row must fit a block. Any other fault will come up again.
                for batch in self._blocks(MAX_ROW_BYTES, bad_rows, check_utf8=True):
                    if done < len(batch):
                        yield batch[done:]
                    done = max(0, done - len(batch))

    def _blocks(self, size: int, bad_rows: BadRows | None, *, check_utf8: bool) -> Iterator[pa.RecordBatch]:
        malformed = 0
        open_quote = False

        def skip(row: Any) -> str:
            nonlocal malformed, open_quote
            if row.text.replace(self.delimiter, "").replace('"', "").strip("\x1a").strip():
                malformed += 1
            open_quote |= "\n" in row.text
            return "skip"

        names = [str(index) for index in range(len(self.header))]
        read = pyarrow.csv.ReadOptions(
            column_names=names, skip_rows=self.lines_before, encoding=self._encoding, block_size=size, use_threads=False
        )
        parse = pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=skip)
        convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=check_utf8)
        # Not a Python file: pyarrow reads ahead in a thread, which must not need Python while the process exits.
        with storage.local_name(self.path) as name, self._bytes(name) as stream:
            for batch in pyarrow.csv.open_csv(stream, read, parse, convert):
                open_quote |= len(batch) > 0 and b"\n" in batch.column(len(names) - 1)[-1].as_buffer().to_pybytes()
                yield batch
        if open_quote and bad_rows:  # pyarrow lets a quote that is never closed swallow the rest of the file.
            self._check_quotes()
        if malformed and bad_rows:
            bad_rows.found(malformed, self._describe_malformed)

    def location_of(self, number: int) -> str:
        """Returns the file and line of a row, counted from 0 as `cells` yields them."""
        with contextlib.suppress(csv.Error, StopIteration):
            lines = (line for line, cells in self._rows() if len(cells) == len(self.header))
            return f"{self.path}, line {next(itertools.islice(lines, number, None))}"
        return f"{self.path}, row {number + 1}"

    def origin_of(self, name: str, number: int) -> str | None:
        """Returns `name:line` for a row, counted as in `location_of`. The first call reads the file again."""
        return f"{name}:{self._start_lines[number]}" if number < len(self._start_lines) else None

    @functools.cached_property
    def _start_lines(self) -> np.ndarray:
        """The line on which each row starts. Empty if the file is no longer the one that was read."""
        try:
            lines = np.fromiter((line for line, cells in self._rows() if len(cells) == len(self.header)), np.int64)
            return lines if self._version() == self._version_read else lines[:0]
        except (csv.Error, DataError):
            return np.empty(0, np.int64)

    def _version(self) -> tuple[int, int | None]:
        with self._as_data_error():
            status = self.path.stat()
        return status.st_size, getattr(status, "st_mtime_ns", None)  # A URL has only a size.

    def _describe_malformed(self) -> str:
        width = len(self.header)
        place = str(self.path)
        count = "another number of"
        with contextlib.suppress(csv.Error, StopIteration):
            line, cells = next(row for row in self._rows() if len(row[1]) != width and "".join(row[1]).strip())
            place = f"{self.path}, line {line}"
            count = str(len(cells))
        return (
            f"{place}: a row has {count} cells, but there are {width} column names. A cell that holds "
            f"{self.delimiter!r} needs quotes. If the header or the separator is wrong, set skip_rows or delimiter."
        )

    def _check_quotes(self) -> None:
        start = self.lines_before
        with self._lines() as lines:
            reader = csv.reader(itertools.islice(lines, start, None), delimiter=self.delimiter, strict=True)
            try:
                for _ in reader:
                    start = self.lines_before + reader.line_num
            except csv.Error as error:
                raise DataError(f"{self.path}, line {start + 1}: a quote is not closed properly ({error}).") from None

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        with self._lines() as lines:
            reader = csv.reader(itertools.islice(lines, self.lines_before, None), delimiter=self.delimiter)
            start = 0
            for cells in reader:
                yield self.lines_before + start + 1, cells
                start = reader.line_num

    def _bytes(self, source: Any) -> Any:
        return pa.input_stream(source, COMPRESSIONS.get(self.path.suffix))

    @contextlib.contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        def lines(text: io.TextIOWrapper) -> Iterator[str]:
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES), "")):
                if len(line) == MAX_ROW_BYTES:
                    raise DataError(f"{self.path}, line {number + 1}: {_TOO_LONG}")
                yield line if number else line.removeprefix("\ufeff")

        with (
            self._as_data_error(),
            _allowing_long_cells(),
            self.path.open("rb") as file,
            io.TextIOWrapper(self._bytes(file), self._encoding, newline="") as text,
        ):
            yield lines(text)

    @contextlib.contextmanager
    def _as_data_error(self) -> Iterator[None]:
        try:
            yield
        except (UnicodeError, OSError, pa.ArrowException) as error:
            if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
                raise DataError(
                    f"{self.path} is not {self._encoding} text. Set encoding to the one it was saved in, such as "
                    "cp1252 or utf-16. A compressed file needs a name that ends in .gz, .bz2 or .zst."
                ) from error
            raise DataError(f"Cannot read {self.path}: {_TOO_LONG if 'straddl' in str(error) else error}") from error


@contextlib.contextmanager
def _allowing_long_cells() -> Iterator[None]:
    """The standard library refuses a cell of over 128 KiB, which pyarrow reads. Its limit is global, so is put back."""
    limit = csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _joined(blocks: Iterator[pa.RecordBatch], count: int) -> Iterator[pa.RecordBatch]:
    while some := list(itertools.islice(blocks, count)):
        yield from pa.Table.from_batches(some).combine_chunks().to_batches()


def _check_utf8(batch: pa.RecordBatch) -> None:
    """Raises ArrowInvalid. pyarrow checks cell by cell, which a column of ASCII can do without."""
    for column in batch.columns:
        if not is_ascii(column):
            column.validate(full=True)


def _head(lines: Iterator[str]) -> Iterator[str]:
    size = 0
    for line in lines:
        yield line
        size += len(line)
        if size > _HEADER_CHARACTERS:
            return


def _filled_rows(lines: list[str], delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    start = 0
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if "".join(cells).strip(_DELIMITERS + ' "\r\n'):
                yield _Row(start, reader.line_num, list(map(str.strip, cells)), delimiter)
            start = reader.line_num


def _without_titles(rows: list[_Row]) -> list[_Row]:
    """Drops the lines above a table: those that the table's delimiter leaves with a single filled cell."""
    by_delimiter: dict[str, list[int]] = {}
    for start, _, cells, delimiter in rows:
        if sum(map(bool, cells)) > 1:
            by_delimiter.setdefault(delimiter, []).append(start)
    starts = max(by_delimiter.values(), key=len, default=[])
    is_table = 2 * len(starts) >= len({row.start for row in rows}) - 2
    return [row for row in rows if row.start >= starts[0]] if starts and is_table else rows
