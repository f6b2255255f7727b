"""Holds a few megabytes of a CSV file, as groups of columns whose cells are checked and converted together.

The number of calls to pyarrow thus hardly grows with the width of the table. Columns whose cells repeat share a
dictionary, so that each distinct cell is looked at once. The grouping decides only the speed, never the result.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.data.files import BadRows
from estimator.data.tabular.columns import ColumnRequest, locate
from estimator.data.tabular.csv_cells import NOT_PLAIN, CellCleaner, Form, as_floats, first_bytes, mask
from estimator.data.tabular.csv_text import CsvFile
from estimator.data.tabular.totals import Chunks, without_totals

_SAMPLE_ROWS = 512
_SAMPLE_EVERY = 16  # Chunks.
_MOSTLY_DISTINCT = 0.9  # Of a sample. From here on, a dictionary costs more than it saves.


class Cell(NamedTuple):
    """One cell, for a message. `row` counts as `CsvFile.location_of` does."""

    file: CsvFile
    row: int
    column: str
    text: str

    def describe(self, problem: str) -> str:
        return f"{self.file.location_of(self.row)}: column {self.column!r} holds {self.text!r}, {problem}"


class ColumnGroup:
    """Some columns of some rows of a file.

    Attributes:
        raw: The entries: each distinct cell as it stands in the file or, unless `is_encoded`, all cells by column.
        text: The same, trimmed and with null for missing ones.
    """

    def __init__(
        self, file: CsvFile, row_numbers: np.ndarray, columns: dict[str, pa.Array], cleaner: CellCleaner, encode: bool
    ) -> None:
        self.file = file
        self.row_numbers = row_numbers
        self.names = list(columns)
        self.is_encoded = encode
        self._cleaner = cleaner
        self._shape = (len(columns), len(row_numbers))
        if encode:
            self.raw, self._codes = _encoded(list(columns.values()))
        else:
            self.raw = pa.concat_arrays(list(columns.values()))
        self.text = cleaner.text(self.raw, suffixed=self.names[0] in cleaner.suffixed)

    @functools.cached_property
    def floats(self) -> np.ndarray | None:
        return as_floats(self.text)

    @functools.cached_property
    def forms(self) -> np.ndarray:
        return self._cleaner.forms(self.text, self.floats)

    @property
    def nbytes(self) -> int:
        arrays = [self.forms, self.floats, self._codes if self.is_encoded else None]
        buffers = {each.address: each.size for each in (*self.raw.buffers(), *self.text.buffers()) if each}
        return sum(buffers.values()) + sum(each.nbytes for each in arrays if each is not None)

    def codes(self, columns: int | list[int] | slice) -> np.ndarray:
        """Returns, for each row of these columns, the index of its entry."""
        if self.is_encoded:
            return self._codes[columns]
        width, height = self._shape
        return np.add.outer(np.arange(width)[columns] * height, np.arange(height))

    def spread(self, values: np.ndarray, columns: list[int] | slice = slice(None)) -> np.ndarray:
        """Turns a value for each entry into one for each of these columns and each row."""
        if not self.is_encoded:
            return values.reshape(self._shape)[columns]
        codes = self._codes[columns]
        cells = pc.take(pa.array(values), pa.array(codes.ravel()), boundscheck=False)  # NumPy would widen the codes.
        return cells.to_numpy(zero_copy_only=False).reshape(codes.shape)

    def cell(self, column: int, row: int) -> Cell:
        entry = self._codes[column, row] if self.is_encoded else column * len(self.row_numbers) + row
        text = self.raw[int(entry)].as_py().strip()[:60]
        return Cell(self.file, int(self.row_numbers[row]), self.names[column], text)


class Chunk(NamedTuple):
    """Some rows of a file, with the number that each has there."""

    file: CsvFile
    row_numbers: np.ndarray
    groups: list[ColumnGroup]

    @property
    def nbytes(self) -> int:
        return self.row_numbers.nbytes + sum(group.nbytes for group in self.groups)


class _Likeness(NamedTuple):
    """What the columns of a group have in common."""

    is_suffixed: bool
    repeats: bool
    is_plain: bool
    has_fractions: bool


def read_chunks(
    files: Sequence[CsvFile], request: ColumnRequest, bad_rows: BadRows | None, cleaner: CellCleaner
) -> Iterator[Chunk]:
    """Yields the wanted columns of the rows that are neither blank nor totals. Malformed rows go to `bad_rows`."""
    wanted = request.wanted
    count = 0
    for file in files:
        places = locate(request.names, file.header, file.path)
        again = functools.partial(_filled_rows, file, None)
        rows = without_totals(_filled_rows(file, bad_rows, len(wanted)), again, file.location_of, warn=bool(bad_rows))
        for row_numbers, batch in rows:
            if not len(batch):
                continue
            cells = batch.columns
            if count % _SAMPLE_EVERY == 0:
                sample = {name: cells[places[name]].slice(0, _SAMPLE_ROWS) for name in wanted}
                alike = _alike(ColumnGroup(file, row_numbers[:_SAMPLE_ROWS], sample, cleaner, True), cleaner)
            count += 1
            groups = [
                ColumnGroup(file, row_numbers, {name: cells[places[name]] for name in names}, cleaner, like.repeats)
                for like, names in alike.items()
            ]
            yield Chunk(file, row_numbers, groups)


def _alike(sample: ColumnGroup, cleaner: CellCleaner) -> dict[_Likeness, list[str]]:
    """Sorts the columns into groups, by their first rows."""
    codes = np.sort(sample.codes(slice(None)))
    forms = sample.spread(sample.forms)
    distinct = 1 + np.count_nonzero(np.diff(codes), axis=1)
    filled = np.count_nonzero(forms != int(Form.MISSING), axis=1)
    plain = ((forms & int(Form.VALID_WITH_POINT | Form.MISSING) != 0) & (forms & int(NOT_PLAIN) == 0)).all(axis=1)
    fractions = (forms & int(Form.HAS_POINT)).any(axis=1)
    repeats = (distinct < _MOSTLY_DISTINCT * filled) | (2 * filled < codes.shape[1])
    groups = defaultdict(list)
    for name, *traits in zip(sample.names, repeats.tolist(), plain.tolist(), (plain & fractions).tolist(), strict=True):
        groups[_Likeness(name in cleaner.suffixed, *traits)].append(name)
    return groups


def _filled_rows(file: CsvFile, bad_rows: BadRows | None, columns_used: int = 0) -> Chunks:
    start = 0
    for batch in file.cells(bad_rows, columns_used):
        filled = np.flatnonzero(~_blank_rows(batch))
        if len(filled):
            yield start + filled, batch if len(filled) == len(batch) else batch.take(filled)
        start += len(batch)


def _blank_rows(batch: pa.RecordBatch) -> np.ndarray:
    blank = first_bytes(batch.column(0)).view(np.int8) <= ord(" ")  # What is not ASCII is negative.
    for index in range(batch.num_columns):
        rows = np.flatnonzero(blank)
        if not len(rows):
            break
        blank[rows] = mask(pc.equal(pc.utf8_trim_whitespace(batch.column(index).take(rows)), ""))
    return blank


def _encoded(columns: list[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    encoded = pa.chunked_array(columns).dictionary_encode().chunks  # Each holds the whole dictionary.
    dictionary = encoded[0].dictionary
    codes = np.empty((len(columns), len(columns[0])), np.min_scalar_type(len(dictionary)))
    for place, column in enumerate(encoded):
        codes[place] = column.indices.to_numpy()
    return dictionary, codes
