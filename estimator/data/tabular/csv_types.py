"""Infers the type of each CSV column, and the decimal mark, from a count of the ways in which its cells are written."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.data.cells import MOST_WORDS, WordsAreMissing, are_repeated, is_word
from estimator.data.files import are_common
from estimator.data.tabular.columns import ColumnRequest, ColumnType, key
from estimator.data.tabular.csv_cells import ANY_UNIT, HAS, NOT_PLAIN, UNITS, VALID_WITH, Form
from estimator.data.tabular.csv_chunks import Cell, Chunk, ColumnGroup
from estimator.errors import DataError, listed

TEXT_TYPES = ("string", "verbatim")
_EITHER_MARK = Form.VALID_WITH_POINT | Form.VALID_WITH_COMMA

_log = logging.getLogger(__name__)


class Conversion(NamedTuple):
    """How a column is read: as which type, and with which of `UNITS` in every cell."""

    kind: ColumnType
    unit: str = ""
    takes_truth_values: bool = False  # Whether TRUE and FALSE are 1 and 0, as in a column that is to be numbers.
    missing_words: tuple[str, ...] = ()

    def accepts(self, forms: np.ndarray, decimal: str) -> np.ndarray:
        return forms & int(ANY_UNIT | VALID_WITH[decimal]) == int(UNITS.get(self.unit, 0) | VALID_WITH[decimal])


class _Column:
    """The Forms that the cells of one column have shown so far."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.examples: dict[int, Cell] = {}
        self.headings = 0  # How often its own heading recurs, as it does in files that were joined end to end.
        self.strays: Counter[str] = Counter()  # The cells that are nothing like a number, until there are too many.
        self.values: set[str] = set()  # Likewise all cells that are not missing, in the chunks that have strays.

    def note_words(self, group: ColumnGroup, place: int) -> None:
        """Adds to `strays` and `values`, as long as they are few."""
        if len(self.strays) > MOST_WORDS:  # The values include the strays.
            return
        codes, counts = (each.to_numpy() for each in pa.array(group.codes(place)).value_counts().flatten())
        forms = group.forms[codes]
        for form, count, cell in zip(forms.tolist(), counts.tolist(), group.text.take(codes).to_pylist(), strict=True):
            if not form:
                self.strays[cell] += count
            if form != Form.MISSING and len(self.values) <= MOST_WORDS:
                self.values.add(cell)
            if len(self.strays) > MOST_WORDS:
                return

    def count(self, flags: int) -> int:
        """Returns the number of cells that have any of these flags."""
        return sum(count for form, count in self.counts.items() if form & int(flags))

    def first(self, test: Callable[[int], object]) -> Cell | None:
        return min((cell for form, cell in self.examples.items() if test(form)), key=lambda c: c.row, default=None)

    @property
    def filled(self) -> int:
        return self.counts.total() - self.counts[Form.MISSING]

    @property
    def is_mostly_words(self) -> bool:
        return self.counts[0] > self.count(Form.NUMERIC)

    @property
    def unit(self) -> str:
        """The unit that most of its numbers carry, if any."""
        if not self.count(ANY_UNIT):
            return ""
        return next((sign for sign, flag in UNITS.items() if 2 * self.count(flag) > self.count(Form.NUMERIC)), "")

    @property
    def has_repeated_strays(self) -> bool:
        return are_repeated(self.strays) and not self.headings

    @property
    def _has_repeated_codes(self) -> bool:
        """Whether codes such as 2A recur among whole numbers."""
        is_whole = not self.count(NOT_PLAIN | Form.HAS_POINT)
        return (
            is_whole and self.has_repeated_strays and any(each.isalnum() and not is_word(each) for each in self.strays)
        )

    def is_unreadable(self, marks: int) -> Callable[[int], bool]:
        """Returns a test for the Forms that are no number in the column's unit with any of these decimal marks."""
        unit = UNITS.get(self.unit, 0)
        marks = int(marks)
        return lambda form: form != Form.MISSING and not (form & marks and form & ANY_UNIT == unit)

    def common_words(self, marks: int) -> int:
        """Returns the number of unreadable cells if they are no mistakes, and else 0."""
        words = sum(map(self.counts.__getitem__, filter(self.is_unreadable(marks), self.counts))) - self.headings
        return words if are_common(words, self.filled) or self._has_repeated_codes else 0

    def inferred_type(self, decimal: str, *, has_gaps: bool) -> ColumnType:
        """Returns the type that its numbers need."""
        valid = int(VALID_WITH[decimal])
        fraction = int(HAS[decimal] | Form.SCIENTIFIC)
        if self.unit or not self.filled or any(form & valid and form & fraction for form in self._plain_forms()):
            return "float64"
        # Identifiers stay text where a number would lose digits.
        if self.count(Form.PADDED | (Form.EXCEEDS_FLOAT64 if has_gaps else Form.EXCEEDS_INT64)):
            return "string"
        return "float64" if has_gaps else "int64"

    def decimal_evidence(self) -> dict[str, Cell]:
        """Returns a cell that is valid only with ".", one only with ",", and one whose value depends on "either"."""
        found: dict[str, Cell] = {}
        unreadable = self.is_unreadable(_EITHER_MARK)
        for form, cell in self.examples.items():
            if unreadable(form):
                continue
            marks = [mark for mark, flag in VALID_WITH.items() if form & int(flag)]
            if len(marks) == 1:
                found.setdefault(marks[0], cell)
            elif cell.file.delimiter == ";":
                if form & (Form.HAS_COMMA | Form.HAS_POINT):
                    found.setdefault("either", cell)
            elif marks and form & int(Form.HAS_COMMA) and self.unit not in ("$", "£", "¥"):  # $1,234 is plain enough.
                found.setdefault("either", cell)
        return found

    def _plain_forms(self) -> Iterable[int]:
        return (form for form in self.counts if not form & ANY_UNIT)


class TypeDetector:
    """Sees every chunk of a table, and then settles how to read each column."""

    def __init__(self, request: ColumnRequest) -> None:
        self._labels = request.labels
        self.forced = {name: request.type_of(name) for name in request.wanted}
        self._columns = {name: _Column() for name, kind in self.forced.items() if kind not in TEXT_TYPES}

    @property
    def is_needed(self) -> bool:
        return bool(self._columns)

    def add(self, chunk: Chunk) -> None:
        for group in chunk.groups:
            columns = {place: self._columns[name] for place, name in enumerate(group.names) if name in self._columns}
            if not columns:
                continue
            for place, form, count, first_row in _count_forms(group):
                if column := columns.get(place):
                    column.counts[form] += count
                    if form not in column.examples:
                        column.examples[form] = group.cell(place, first_row)
                    if not form:
                        column.note_words(group, place)
            _count_headings(group, columns)

    def settle(self, decimal: str | None) -> tuple[dict[str, Conversion], str]:
        """Returns how to read each column, and the decimal mark."""
        conversions = {name: Conversion(kind or "string", "", bool(kind)) for name, kind in self.forced.items()}
        gaps = {name: self._take_missing_words(name, each) for name, each in self._columns.items()}
        numeric = {name: each for name, each in self._columns.items() if not each.is_mostly_words}
        mark = decimal or _decimal_mark(each for name, each in numeric.items() if self._may_be_numbers(name, each))
        marks = _EITHER_MARK if decimal else VALID_WITH[mark]  # To disagree with the user's own mark is a mistake.
        for name, column in numeric.items():
            has_gaps = column.counts[Form.MISSING] > 0 and name not in self._labels  # Such rows are not kept.
            kind = self.forced[name] or column.inferred_type(mark, has_gaps=has_gaps)
            if kind != "string" and not self.forced[name] and (words := column.common_words(marks)):
                _report_text(name, column, words, marks)
                kind = "string"
            if kind == "string":
                conversions[name] = Conversion(kind)
            else:
                conversions[name] = Conversion(kind, column.unit, bool(self.forced[name]), gaps[name])
        _report_units(conversions)
        return conversions, mark

    def _take_missing_words(self, name: str, column: _Column) -> tuple[str, ...]:
        """Returns the words that stand for a missing number, and from now on counts them as missing."""
        forced = self.forced[name]
        if isinstance(forced, WordsAreMissing):
            are_missing = 0 < len(column.strays) <= MOST_WORDS and not column.headings
        elif forced == "int64" or not column.has_repeated_strays or not column.count(Form.NUMERIC):
            are_missing = False
        elif forced:
            are_missing = not column.is_mostly_words
        elif column.is_mostly_words and len(column.values) <= MOST_WORDS:  # Categories, as in "enriched" and 100%.
            are_missing = False
        else:  # Plain numbers with many words may be categories, as in 1, 2 and "more". The model decides.
            telling = NOT_PLAIN | (Form.HAS_POINT if name in self._labels else 0)
            are_missing = bool(column.count(telling)) or not column.common_words(_EITHER_MARK)
        if not (are_missing and all(map(is_word, column.strays))):
            return ()
        message = "%s: column %r holds %s among its numbers, read as missing."
        _log.warning(message, column.examples.pop(0).file.path, name, listed(column.strays))
        column.counts[Form.MISSING] += column.counts.pop(0)
        return tuple(column.strays)

    def _may_be_numbers(self, name: str, column: _Column) -> bool:
        return bool(self.forced[name] or column.count(Form.PADDED)) or not column.common_words(_EITHER_MARK)


def _count_forms(group: ColumnGroup) -> Iterator[tuple[int, int, int, int]]:
    """Yields a column's place, a Form that it has, in how many rows, and the first of them. The Forms ascend."""
    if group.forms.min() == group.forms.max():
        yield from ((place, int(group.forms[0]), len(group.row_numbers), 0) for place in range(len(group.names)))
        return
    forms = group.spread(group.forms)
    lowest = forms.min(axis=1)
    highest = forms.max(axis=1)
    changes = group.forms[1:][group.forms[1:] != group.forms[:-1]]
    for form in sorted({int(group.forms[0]), *pa.array(changes).unique().to_pylist()}):
        places = np.flatnonzero((lowest <= form) & (form <= highest))
        for place, has_it in zip(places.tolist(), forms[places] == form, strict=True):
            if count := np.count_nonzero(has_it):
                yield place, form, int(count), int(has_it.argmax())


def _count_headings(group: ColumnGroup, columns: Mapping[int, _Column]) -> None:
    if group.floats is not None:
        return
    words = group.text.filter(group.forms == 0)
    headings = words.filter(pc.is_in(words, pa.array(group.file.header))).unique().to_pylist()
    recurring = {key(heading): heading for heading in headings}
    for place, column in columns.items():
        if recurring and (heading := recurring.get(key(group.names[place]))):
            column.headings += pc.equal(group.text.take(group.codes(place)), heading).true_count


def _decimal_mark(columns: Iterable[_Column]) -> str:
    seen: dict[str, Cell] = {}
    for column in columns:
        seen = column.decimal_evidence() | seen
    if seen.keys() == {"either"}:
        problem = 'where the mark may set off decimals or thousands. Set decimal: "." or ",".'
        raise DataError(seen["either"].describe(problem))
    # With both marks in use, the cells that have a comma count as words.
    return "," if "," in seen and "." not in seen else "."


def _report_text(name: str, column: _Column, words: int, marks: int) -> None:
    example = column.first(column.is_unreadable(marks))
    assert example is not None
    message = (
        "%s: %s of the %s values in column %r are not numbers, such as %r, so it is read as text. "
        "To read it as numbers, set types: {%r: float64}."
    )
    _log.warning(message, example.file.path, f"{words:,}", f"{column.filled:,}", name, example.text, name)


def _report_units(conversions: Mapping[str, Conversion]) -> None:
    if names := [name for name, conversion in conversions.items() if conversion.unit == "%"]:
        _log.warning("The percentages in %s are read as fractions: 40%% is 0.4.", listed(names))
