"""Measures an .xlsx workbook before calamine loads it.

calamine takes memory for every cell of a sheet's extent, filled or not, and ends the process if there is none. The
extent that a sheet declares is no guide, as it counts cells that are only formatted.
"""

import re
import zipfile
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

from estimator.errors import DataError

_MAX_UNPACKED_BYTES = 4 << 30
_MAX_SPARSE_CELLS = 5_000_000
_MAX_CELLS_PER_VALUE = 20
_BLOCK_BYTES = 1 << 20
_WORKBOOK = "xl/workbook.xml"
_FILLED_CELL = re.compile(rb"""\sr=["']([A-Z]+)(\d+)["'][^<>]*(?<!/)>\s*<(?!/)""")


class WorkbookLimits:
    """Passes any other kind of file. An .xls sheet is small by its format."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._path = path
        self._parts: dict[str, zipfile.ZipInfo] = {}
        if not zipfile.is_zipfile(file):
            return
        self._archive = zipfile.ZipFile(file)
        if (size := sum(part.file_size for part in self._archive.infolist())) > _MAX_UNPACKED_BYTES:
            raise DataError(
                f"{path} unpacks to {size / 2**30:.1f} GiB, and the limit is {_MAX_UNPACKED_BYTES >> 30} GiB. "
                "Save the sheet as CSV."
            )
        parts = {part.filename.lower(): part for part in self._archive.infolist()}
        if _WORKBOOK in parts:
            links = ElementTree.fromstring(self._archive.read(parts["xl/_rels/workbook.xml.rels"]))
            targets = {link.get("Id"): link.attrib["Target"].lower().lstrip("/").removeprefix("xl/") for link in links}
            for sheet in ElementTree.fromstring(self._archive.read(parts[_WORKBOOK])).iterfind(".//{*}sheet"):
                for name, value in sheet.items():
                    if name.endswith("}id") and (part := parts.get(f"xl/{targets.get(value)}")):
                        self._parts[sheet.attrib["name"]] = part

    def check_extent(self, sheet: str) -> None:
        """Refuses a sheet that is both vast and nearly empty, as one with a stray cell is."""
        if sheet not in self._parts:
            return
        filled = 0
        height = 0
        columns = {b"A"}
        with self._archive.open(self._parts[sheet]) as xml:
            rest = b""
            while block := xml.read(_BLOCK_BYTES):
                cells = _FILLED_CELL.findall(rest + block)
                rest = block[-256:]  # A cell may straddle two blocks. To count a few twice does no harm.
                filled += len(cells)
                columns.update(column for column, _ in cells)
                height = max([height, *(int(row) for _, row in cells)])
        last = max(columns, key=_column_number)
        if height * _column_number(last) > max(_MAX_SPARSE_CELLS, _MAX_CELLS_PER_VALUE * filled):
            raise DataError(
                f"{self._path}, sheet {sheet!r} reaches to column {last.decode()} and row {height:,}, but only about "
                f"{filled:,} cells are filled. The limit for so empty a sheet is {_MAX_SPARSE_CELLS:,} cells. "
                "Delete the stray cells beyond the table, or save it as CSV."
            )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
