"""Infers the types of CSV columns and converts their cells.

The files are read twice. The first pass sees every cell before it settles each column's type and the decimal mark,
so neither can change halfway. The second converts. Regular expressions say what a number is, but they are slow, so
both passes first try pyarrow's cast on cells that have nothing in them but digits, signs and one kind of mark.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.data.files import BadRows
from estimator.data.tabular.columns import ColumnRequest, ColumnType, locate
from estimator.data.tabular.csv_text import CsvFile
from estimator.data.tabular.kept_rows import KeptRows
from estimator.errors import DataError

_MISSING = ("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?")
# These may be real values of a text column.
_MISSING_NUMBER = ("na", "n/a", "n.a.", "nan", "-nan", "null", "none", "-", "--", "\u2013", "\u2014", ".")

_SIGN = "[-+\u2212]?"
_SPACERS = " '\u00a0\u202f\u2019"
_PLAIN = b"0123456789+-eE"
_OTHER_MARK = {".": ",", ",": "."}


def _digits(decimal: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_OTHER_MARK[decimal]}{_SPACERS}]\d{{3}})+"
    return rf"(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


_NUMBER = {decimal: rf"^{_SIGN}(?:{_digits(decimal)}|(?i:inf|infinity))$" for decimal in ".,"}
# Amounts and percentages count as numbers here, so that they are reported instead of becoming categories.
_DECORATED = rf"^[-+(]?[$€£¥]?\s?-?(?:{_digits('.')}|{_digits(',')})[\s\x{{a0}}]?[$€£¥%)-]?$"


@dataclasses.dataclass
class _Chunk:
    """Some rows of a file. `row_numbers` counts them as `CsvFile.location_of` does."""

    file: CsvFile
    row_numbers: np.ndarray
    columns: dict[str, pa.Array]

    def describe(self, name: str, where: np.ndarray, problem: str) -> str:
        row = int(where.argmax())
        cell = self.columns[name][row].as_py().strip()[:60]
        return f"{self.file.location_of(int(self.row_numbers[row]))}: column {name!r} holds {cell!r}, {problem}"


class CellCleaner:
    """Trims cells, and turns those that mean "missing" into nulls."""

    def __init__(self, request: ColumnRequest, na_values: Sequence[str] | None, label_suffix: str) -> None:
        self._labels, self._label_suffix = request.labels, label_suffix
        self._missing = pa.array(["", *(_MISSING if na_values is None else map(str, na_values))])
        self._missing_number = pa.array(_MISSING_NUMBER if na_values is None else [], pa.string())
        spellings = self._missing.to_pylist() + self._missing_number.to_pylist()
        self._longest_plain = max(len(each) for each in spellings if _is_plain(pa.array([each]), ".,"))
        self._any_missing = pa.array(spellings)

    def text(self, name: str, cells: pa.Array) -> pa.Array:
        """Returns the cells without the spaces round them, and null for missing ones."""
        if _any(pc.starts_with(cells, ' "')):  # To pyarrow, a quote that follows a space is part of the cell.
            cells = pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
        cells = pc.utf8_trim_whitespace(cells)
        if self._label_suffix and name in self._labels:
            shortened = pc.utf8_slice_codeunits(cells, 0, -len(self._label_suffix))
            cells = pc.if_else(pc.ends_with(cells, self._label_suffix), shortened, cells)
        return _null_where(cells, pc.is_in(cells, self._missing))

    def number(self, name: str, cells: pa.Array) -> pa.Array:
        if _is_plain(cells, ".,") and not (self._label_suffix and name in self._labels):
            may_be_missing = _any(pc.less_equal(pc.binary_length(cells), self._longest_plain))
            return _null_where(cells, pc.is_in(cells, self._any_missing)) if may_be_missing else cells
        cells = self.text(name, cells)
        return _null_where(cells, pc.is_in(pc.ascii_lower(cells), self._missing_number))


@dataclasses.dataclass
class _ColumnStats:
    """What the cells of one column have shown so far."""

    numbers: int = 0
    words: int = 0
    missing: bool = False
    fractions: set[str] = dataclasses.field(default_factory=set)  # The decimal marks that make a cell a fraction.
    padded: bool = False  # Whether a number has leading zeros, like 007.
    largest: int = 0  # The largest whole number of more than 15 digits.
    # Example rows that are valid only with the decimal mark "." or ",", or ambiguous between the two ("either").
    marks: dict[str, tuple[_Chunk, np.ndarray]] = dataclasses.field(default_factory=dict)

    def add(self, chunk: _Chunk, name: str, cells: pa.Array) -> None:
        self.missing |= cells.null_count > 0
        unsigned = pc.utf8_ltrim(cells, "+-\u2212")
        whole = _mask(pc.ascii_is_decimal(unsigned))
        digits = unsigned.filter(whole)
        lengths = pc.binary_length(digits).to_numpy()
        self.padded |= bool((_mask(pc.starts_with(digits, "0")) & (lengths > 1)).any())
        self.largest = max([self.largest, *(int(cell[:20]) for cell in digits.filter(lengths > 15).to_pylist())])
        if len(digits) + cells.null_count == len(cells) or self._has_known_format(cells):
            numbers = _mask(cells.is_valid())
        else:
            point, comma = (_mask(pc.match_substring_regex(cells, _NUMBER[mark])) for mark in ".,")
            numbers = point | comma | _mask(pc.match_substring_regex(cells, _DECORATED))
            for mark, valid in ((".", point), (",", comma)):
                if mark not in self.fractions and _any(pc.match_substring_regex(cells.filter(valid), f"[{mark}eEiI]")):
                    self.fractions.add(mark)
            either = point & comma & _mask(pc.match_substring(cells, ","))
            if chunk.file.delimiter == ";":
                either |= point & comma & _mask(pc.match_substring(cells, "."))
            for mark, where in ((".", point & ~comma), (",", comma & ~point), ("either", either)):
                if mark not in self.marks and where.any():
                    self.marks[mark] = _Chunk(chunk.file, chunk.row_numbers, {name: chunk.columns[name]}), where
        self.numbers += int(numbers.sum())
        self.words += len(cells) - cells.null_count - int(numbers.sum())

    def _has_known_format(self, cells: pa.Array) -> bool:
        """Whether all are numbers with a decimal mark that the column has shown already."""
        return any(_cast_plain(cells, "float64", mark) is not None for mark in self.fractions & self.marks.keys())

    @property
    def is_text(self) -> bool:
        return self.words > self.numbers

    def inferred_type(self, decimal: str) -> ColumnType:
        if self.is_text:
            return "string"
        if decimal in self.fractions or not self.numbers:
            return "float64"
        # Identifiers stay text where a number would lose digits.
        if self.padded or self.largest >= (2**53 if self.missing else 2**63):
            return "string"
        return "float64" if self.missing else "int64"


def read(
    files: Sequence[CsvFile],
    request: ColumnRequest,
    bad_rows: BadRows,
    kept: KeptRows,
    decimal: str | None,
    cleaner: CellCleaner,
) -> Iterator[pa.Table]:
    forced = {name: request.type_of(name) for name in request.wanted}
    stats = {name: _ColumnStats() for name, kind in forced.items() if kind not in ("string", "verbatim")}
    for chunk in _chunks(files, request, None) if stats else ():
        for name, column in stats.items():
            column.add(chunk, name, cleaner.number(name, chunk.columns[name]))
            column.missing &= name not in request.labels  # Rows without a label are not kept.
    decimal = decimal or _decimal_mark({name: each for name, each in stats.items() if not each.is_text})
    types = {name: kind or stats[name].inferred_type(decimal) for name, kind in forced.items()}

    for chunk in _chunks(files, request, bad_rows):
        columns, bad = {}, np.zeros(len(chunk.row_numbers), bool)
        for name, kind in types.items():
            cells, problems = chunk.columns[name], []
            if kind in ("string", "verbatim"):
                cells = columns[name] = cells if kind == "verbatim" else cleaner.text(name, cells)
            else:
                cells = cleaner.number(name, cells)
                columns[name] = _parse(cells, kind, decimal)
                unread = _mask(columns[name].is_null()) & (_mask(cells.is_valid()) | (kind == "int64"))
                problems.append((unread, _not_a_number(name, forced[name], decimal)))
            if name in request.labels:
                problems.insert(0, (_mask(cells.is_null()), "so the row has no label."))
            for where, problem in problems:
                if (where := where & ~bad).any():
                    bad_rows.found(int(where.sum()), functools.partial(chunk.describe, name, where, problem))
                    bad |= where
        kept.add(chunk.file.path, chunk.row_numbers[~bad], chunk.file.origin_of)
        yield pa.table(columns).filter(~bad) if bad.any() else pa.table(columns)


def _chunks(files: Sequence[CsvFile], request: ColumnRequest, bad_rows: BadRows | None) -> Iterator[_Chunk]:
    for file in files:
        places, start = locate(request.names, file.header, file.path), 0
        for batch in file.cells(bad_rows):
            blank = np.ones(len(batch), bool)
            for cells in batch.columns:
                blank &= _mask(pc.equal(pc.utf8_trim_whitespace(cells), ""))
                if not blank.any():
                    break
            filled = batch.filter(~blank) if blank.any() else batch
            yield _Chunk(file, start + np.flatnonzero(~blank), {name: filled[places[name]] for name in request.wanted})
            start += len(batch)


def _decimal_mark(stats: dict[str, _ColumnStats]) -> str:
    def example(mark: str, problem: str) -> str:
        name, (chunk, where) = next((name, each.marks[mark]) for name, each in stats.items() if mark in each.marks)
        return chunk.describe(name, where, problem)

    seen = {mark for column in stats.values() for mark in column.marks}
    if seen == {"either"}:
        raise DataError(example("either", 'where the mark may set off decimals or thousands. Set decimal: "." or ",".'))
    # With both marks in use, the cells that have a comma are reported as any other invalid cell is.
    return "," if "," in seen and "." not in seen else "."


def _not_a_number(name: str, forced: ColumnType | None, decimal: str) -> str:
    if forced == "int64":
        return "which is not a whole number. To allow fractions and missing values, give it the type float64."
    return (
        f"which is not a number with the decimal mark {decimal!r}. Correct it, list it in na_values if it means "
        f"missing, or read the column as text with types: {{{name}: string}}."
    )


def _parse(cells: pa.Array, kind: ColumnType, decimal: str) -> pa.Array:
    """Returns the cells as numbers, and null for those that are not numbers."""
    if (numbers := _cast_plain(cells, kind, decimal)) is not None:
        return numbers
    cells = _null_where(cells, pc.invert(pc.match_substring_regex(cells, _NUMBER[decimal])))
    cells = pc.replace_substring_regex(cells, f"^[+]|[{_OTHER_MARK[decimal]}{_SPACERS}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, decimal, "."), "\u2212", "-")
    if kind != "int64":
        return cells.cast(kind)
    cells = pc.replace_substring_regex(cells, r"\.0*$", "")
    wide = _null_where(cells, pc.invert(pc.match_substring_regex(cells, r"^-?\d{1,19}$"))).cast(pa.decimal128(19))
    too_large = pc.greater(pc.abs(wide), pa.scalar(2**63 - 1).cast(wide.type))
    return _null_where(wide, too_large).cast(kind)


def _cast_plain(cells: pa.Array, kind: ColumnType, decimal: str) -> pa.Array | None:
    """Returns the cells as numbers if all are in plain notation, such as -1.5e3."""
    with contextlib.suppress(pa.ArrowInvalid):
        if _is_plain(cells, decimal):
            return (cells if decimal == "." else pc.replace_substring(cells, decimal, ".")).cast(kind)
    return None


def _is_plain(cells: pa.Array, marks: str) -> bool:
    """Whether the cells hold only digits, signs, exponents and `marks`. A shared buffer may give a false no."""
    text = cells.buffers()[2]
    return text is None or not text.to_pybytes().translate(None, _PLAIN + marks.encode())


def _null_where(cells: pa.Array, where: pa.Array) -> pa.Array:
    return pc.if_else(where, pa.scalar(None, cells.type), cells) if _any(where) else cells


def _any(flags: pa.Array) -> bool:
    return flags.true_count > 0


def _mask(flags: pa.Array) -> np.ndarray:
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)
