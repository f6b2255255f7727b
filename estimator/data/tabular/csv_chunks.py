"""Holds a few megabytes of a CSV file dictionary-encoded, so that each distinct cell is checked and converted once.

All columns share one dictionary. The number of calls to pyarrow thus does not grow with the width of the table.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.data.files import BadRows
from estimator.data.tabular.columns import ColumnRequest, locate
from estimator.data.tabular.csv_cells import CellCleaner, mask
from estimator.data.tabular.csv_text import CsvFile
from estimator.data.tabular.totals import Chunks, without_totals

_RETRY_CHUNKS = 16  # Where most cells differ, encoding costs more than it saves, and is tried only this often.


class Cell(NamedTuple):
    """One cell, for a message. `row` counts as `CsvFile.location_of` does."""

    file: CsvFile
    row: int
    column: str
    text: str

    def describe(self, problem: str) -> str:
        return f"{self.file.location_of(self.row)}: column {self.column!r} holds {self.text!r}, {problem}"


class Chunk:
    """Some rows of a file.

    Attributes:
        row_numbers: Each row's number in the file.
        raw: The cells as they stand in the file: each distinct one, or all of them if `encode` is false.
        text: The same, trimmed and with null for missing ones.
        codes: For each column and row, the index of its cell in `raw`, `text` and `forms`.
    """

    def __init__(
        self, file: CsvFile, row_numbers: np.ndarray, columns: dict[str, pa.Array], cleaner: CellCleaner, encode: bool
    ) -> None:
        self.file = file
        self.row_numbers = row_numbers
        self.names = list(columns)
        self._cleaner = cleaner
        self.raw, codes = _entries(list(columns.values()), encode)
        self.text = cleaner.text(self.raw)
        for name in cleaner.suffixed:  # A label is cleaned in its own way, so it cannot share its entries.
            labels, label_codes = _entries([columns[name]], encode)
            codes = codes.astype(np.uint32)
            codes[self.names.index(name)] = label_codes[0].astype(np.uint32) + len(self.raw)
            self.raw = pa.concat_arrays([self.raw, labels])
            self.text = pa.concat_arrays([self.text, cleaner.text(labels, suffixed=True)])
        self.codes = codes.astype(np.min_scalar_type(len(self.raw)), copy=False)

    @functools.cached_property
    def forms(self) -> np.ndarray:
        return self._cleaner.forms(self.text)

    @property
    def nbytes(self) -> int:
        cleaned = 0 if self.text is self.raw else self.text.nbytes
        return self.codes.nbytes + self.row_numbers.nbytes + self.forms.nbytes + self.raw.nbytes + cleaned

    def cell(self, column: int, row: int) -> Cell:
        text = self.raw[int(self.codes[column, row])].as_py().strip()[:60]
        return Cell(self.file, int(self.row_numbers[row]), self.names[column], text)


def read_chunks(
    files: Sequence[CsvFile], request: ColumnRequest, bad_rows: BadRows | None, cleaner: CellCleaner
) -> Iterator[Chunk]:
    """Yields the wanted columns of the rows that are neither blank nor totals. Malformed rows go to `bad_rows`."""
    wanted = request.wanted
    encode = True
    for file in files:
        places = locate(request.names, file.header, file.path)
        again = functools.partial(_filled_rows, file, None)
        rows = without_totals(_filled_rows(file, bad_rows, len(wanted)), again, file.location_of, warn=bool(bad_rows))
        for number, (row_numbers, batch) in enumerate(rows):
            if len(batch):
                cells = batch.columns
                encode |= number % _RETRY_CHUNKS == 0
                chunk = Chunk(file, row_numbers, {name: cells[places[name]] for name in wanted}, cleaner, encode)
                encode = 2 * len(chunk.raw) < chunk.codes.size
                yield chunk


def _filled_rows(file: CsvFile, bad_rows: BadRows | None, columns_used: int = 0) -> Chunks:
    start = 0
    for batch in file.cells(bad_rows, columns_used):
        filled = np.flatnonzero(~_blank_rows(batch))
        if len(filled):
            yield start + filled, batch if len(filled) == len(batch) else batch.take(filled)
        start += len(batch)


def _blank_rows(batch: pa.RecordBatch) -> np.ndarray:
    blank = np.ones(len(batch), bool)
    for index in range(batch.num_columns):
        blank &= mask(pc.equal(pc.utf8_trim_whitespace(batch.column(index)), ""))
        if not blank.any():
            break
    return blank


def _entries(columns: list[pa.Array], encode: bool) -> tuple[pa.Array, np.ndarray]:
    if not encode:
        cells = pa.concat_arrays(columns)
        return cells, np.arange(len(cells), dtype=np.uint32).reshape(len(columns), -1)
    encoded = pa.chunked_array(columns).dictionary_encode().chunks  # Each holds the whole dictionary.
    dictionary = encoded[0].dictionary
    codes = np.empty((len(columns), len(columns[0])), np.min_scalar_type(len(dictionary)))
    for place, column in enumerate(encoded):
        codes[place] = column.indices.to_numpy()
    return dictionary, codes
