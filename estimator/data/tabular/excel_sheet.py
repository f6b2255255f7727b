"""Presents a sheet of a workbook as a CSV file, so that both get the same header, types and checks."""

import csv
import datetime
import io
import itertools
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pyarrow as pa

from estimator.data.tabular.csv_text import CsvFile
from estimator.data.tabular.excel_limits import WorkbookLimits
from estimator.errors import DataError, did_you_mean, how_to_install, listed


class ExcelSheet(CsvFile):
    """One sheet, held in memory as text. Its rows are numbered from 1, as Excel shows them.

    Attributes:
        has_fractions: Whether a numeric cell was written with the decimal mark, which then needs no inferring.
    """

    def __init__(
        self,
        path: Path,
        wanted: Sequence[str],
        names: Sequence[str] | None,
        sheet: str | None,
        skip_rows: int,
        decimal: str,
    ) -> None:
        self._sheet, rows = _load(path, sheet)
        rows = rows[skip_rows:]
        margin = min((next((i for i, cell in enumerate(row) if cell != ""), len(row)) for row in rows), default=0)
        self.has_fractions = any(type(cell) is float and not cell.is_integer() for row in rows for cell in row)
        text = io.StringIO(newline="")
        csv.writer(text).writerows([_as_text(cell, decimal) for cell in row[margin:]] for row in rows)
        self._content = text.getvalue().encode()
        super().__init__(path, wanted, names, ",", "utf-8", 0)
        with self._lines() as lines:  # A cell may span lines, so these are not the rows' numbers yet.
            self._first_row = skip_rows + 1 + sum(1 for _ in csv.reader(itertools.islice(lines, self.lines_before)))

    def location_of(self, number: int) -> str:
        return f"{self.path}, sheet {self._sheet!r}, row {self._first_row + number}"

    def origin_of(self, name: str, number: int) -> str:
        return f"{name}:{self._first_row + number}"

    def _bytes(self, source: Any) -> Any:
        copy = pa.allocate_buffer(len(self._content))  # pyarrow's own, which its threads can free without Python.
        pa.FixedSizeBufferWriter(copy).write(self._content)
        return pa.BufferReader(copy)

    def _describe_malformed(self) -> str:
        return (
            f"{self.path}, sheet {self._sheet!r}: names has {len(self.header)} entries, but needs one for each column."
        )


def _load(path: Path, sheet: str | None) -> tuple[str, list[list[Any]]]:
    """Returns the name and the cells of this sheet, or else of the only visible one that is not empty."""
    try:
        import python_calamine as calamine
    except ModuleNotFoundError as error:
        raise DataError(f"Reading {path} needs python-calamine. {how_to_install('excel')}") from error

    try:
        with path.open("rb") as file:
            limits = WorkbookLimits(file, path)
            file.seek(0)
            book = calamine.CalamineWorkbook.from_filelike(file)
            if sheet is None:
                shown = (each for each in book.sheets_metadata if each.visible == calamine.SheetVisibleEnum.Visible)
                names = [each.name for each in shown if each.typ == calamine.SheetTypeEnum.WorkSheet]
            elif sheet in book.sheet_names:
                names = [sheet]
            else:
                advice = f"{did_you_mean(sheet, book.sheet_names)}Its sheets are {listed(book.sheet_names)}."
                raise DataError(f"{path} has no sheet {sheet!r}. {advice}")
            for name in names:
                limits.check_extent(name)
            filled = [each for each in map(book.get_sheet_by_name, names) if each.height]
            if len(filled) > 1:
                raise DataError(
                    f"{path} has the sheets {listed([each.name for each in filled])}. Choose one with sheet."
                )
            if not filled:
                raise DataError(f"{path} is empty.")
            return filled[0].name, filled[0].to_python(skip_empty_area=False)
    except (OSError, KeyError, ParseError, zipfile.BadZipFile, zlib.error, calamine.CalamineError) as error:
        raise DataError(f"Cannot read {path} as an Excel workbook: {error}") from error


def _as_text(cell: Any, decimal: str) -> str:
    """Writes a number with all its digits, whatever its format shows, and a date in ISO 8601."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else repr(cell).replace(".", decimal)
    return str(cell)
