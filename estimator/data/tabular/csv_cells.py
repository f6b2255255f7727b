"""Says what a cell of a CSV file holds, and reads the number in it. Every function takes a whole array of cells.

Regular expressions define a number, but they are slow, so cells in plain notation take a shorter way. The shortest
is for arrays that pyarrow can read as floats, whose values tell most of what there is to know.
"""

import contextlib
import enum
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.data.tabular.columns import ColumnRequest, ColumnType

_MISSING = ("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?")
# These may be real values of a text column.
_MISSING_NUMBER = ("na", "n/a", "n.a.", "nan", "-nan", "null", "none", "-", "--", "\u2013", "\u2014", ".")
_INFINITIES = ("inf", "infinity")  # The only numbers that begin with a letter.
_LONGEST_WORD = max(len(word.encode()) for word in (*_MISSING_NUMBER, *_INFINITIES))
_IS_LETTER = np.array([bytes([byte]).isalpha() for byte in range(256)])

_SIGN = "[-+\u2212]?"
_SPACERS = " '\u00a0\u202f\u2019"
_PLAIN = b"0123456789+-eE"
_PROBED_CELLS = 32
_OTHER_MARK = {".": ",", ",": "."}


def _digits(decimal: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_OTHER_MARK[decimal]}{_SPACERS}]\d{{3}})+"
    return rf"(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


_NUMBER = {decimal: rf"^{_SIGN}(?:{_digits(decimal)}|(?i:inf|infinity))$" for decimal in ".,"}
_DECORATED = rf"^[-+(]?[$€£¥]?\s?-?(?:{_digits('.')}|{_digits(',')})[\s\x{{a0}}]?[$€£¥%)-]?$"
_UNIT = r"[\s\x{a0}]?[$€£¥%]\s?"


class Form(enum.IntFlag):
    """How a cell is written. A word has none of these flags."""

    MISSING = enum.auto()
    NUMERIC = enum.auto()  # It looks like a number, though it may be none that we read, such as "5-".
    VALID_WITH_POINT = enum.auto()  # Without its unit, it is a number if the decimal mark is a point.
    VALID_WITH_COMMA = enum.auto()
    HAS_POINT = enum.auto()
    HAS_COMMA = enum.auto()
    SCIENTIFIC = enum.auto()  # It has an exponent, or is infinite.
    PADDED = enum.auto()  # A whole number with leading zeros, like 007.
    EXCEEDS_FLOAT64 = enum.auto()  # A whole number that this type cannot be trusted to hold.
    EXCEEDS_INT64 = enum.auto()
    PERCENT = enum.auto()
    DOLLAR = enum.auto()
    EURO = enum.auto()
    POUND = enum.auto()
    YEN = enum.auto()
    SPACED = enum.auto()  # Spaces or apostrophes set off its thousands.


WHOLE = Form.NUMERIC | Form.VALID_WITH_POINT | Form.VALID_WITH_COMMA
FRACTION = Form.NUMERIC | Form.VALID_WITH_POINT | Form.HAS_POINT
VALID_WITH = {".": Form.VALID_WITH_POINT, ",": Form.VALID_WITH_COMMA}
HAS = {".": Form.HAS_POINT, ",": Form.HAS_COMMA}
UNITS = {"%": Form.PERCENT, "$": Form.DOLLAR, "€": Form.EURO, "£": Form.POUND, "¥": Form.YEN}
ANY_UNIT = sum(UNITS.values())
NOT_PLAIN = Form.HAS_COMMA | Form.SPACED | ANY_UNIT
_MARKS = {"[.]": Form.HAS_POINT, ",": Form.HAS_COMMA, "[eEiI]": Form.SCIENTIFIC, f"[{_SPACERS}]": Form.SPACED}


class CellCleaner:
    """Trims cells, and turns those that mean "missing" into nulls."""

    def __init__(self, request: ColumnRequest, na_values: Sequence[str] | None, label_suffix: str) -> None:
        self.suffixed = request.labels if label_suffix else []
        self._suffix = label_suffix
        self._missing = pa.array(["", *(_MISSING if na_values is None else map(str, na_values))])
        self._longest_missing = _lengths(self._missing).max()
        self._missing_number = pa.array(_MISSING_NUMBER if na_values is None else [], pa.string())

    def text(self, cells: pa.Array, *, suffixed: bool = False) -> pa.Array:
        """Returns the cells without the spaces round them, and null for missing ones."""
        if _characters(cells).view(np.int8).min(initial=127) <= ord(" "):  # What is not ASCII is negative.
            if pc.starts_with(cells, ' "').true_count:  # To pyarrow, a quote after a space is part of the cell.
                cells = pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
            cells = pc.utf8_trim_whitespace(cells)
        if suffixed:
            shortened = pc.utf8_slice_codeunits(cells, 0, -len(self._suffix))
            cells = pc.if_else(pc.ends_with(cells, self._suffix), shortened, cells)
        short = np.flatnonzero(_lengths(cells) <= self._longest_missing)
        missing = short[mask(pc.is_in(cells.take(short), self._missing))]
        if not len(missing):
            return cells
        valid = np.ones(cells.offset + len(cells), bool)
        valid[cells.offset + missing] = False
        buffers = [pa.py_buffer(np.packbits(valid, bitorder="little")), *cells.buffers()[1:]]
        return pa.Array.from_buffers(cells.type, len(cells), buffers, offset=cells.offset)

    def forms(self, text: pa.Array, floats: np.ndarray | None = None) -> np.ndarray:
        """Returns the Form of each cell that `text` has cleaned, as it counts in a column of numbers.

        The result is the same without `floats`, which `as_floats` gives, but takes longer.
        """
        if floats is not None:
            forms = _float_forms(text, floats)
            unusual = np.flatnonzero(forms == 0)
            if len(unusual):
                forms[unusual] = self.forms(text.take(unusual))
            return forms
        missing = mask(text.is_null())
        forms = _flag(missing, Form.MISSING)
        short = np.flatnonzero(~missing & (_lengths(text) <= _LONGEST_WORD))
        lower = pc.ascii_lower(text.take(short))
        may_be_number = ~missing & ~_IS_LETTER.take(first_bytes(text))
        may_be_number[short] |= mask(pc.is_in(lower, pa.array(_INFINITIES)))
        if may_be_number.any():
            forms[may_be_number] = _forms(text if may_be_number.all() else text.filter(may_be_number))
        forms[short[mask(pc.is_in(lower, self._missing_number))]] = Form.MISSING
        return forms


def as_floats(text: pa.Array) -> np.ndarray | None:
    """Returns the cells as floats, with NaN for null, if all are finite and in plain notation with a decimal point."""
    try:
        text[:_PROBED_CELLS].cast(pa.float64())  # A cast goes on after a failure, and each failure is slow.
        floats = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return floats if np.count_nonzero(np.isfinite(floats)) == len(text) - text.null_count > 0 else None


def _float_forms(cells: pa.Array, floats: np.ndarray) -> np.ndarray:
    """Returns the Form of cells that `as_floats` has read, and 0 for those with an exponent or many whole digits."""
    characters = _characters(cells)
    offsets = _offsets(cells)
    forms = np.full(len(cells), FRACTION, np.uint16)

    def unsigned(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lengths of these cells without their signs, and whether they then begin with a zero."""
        starts = offsets.take(places)
        starts += characters.take(starts, mode="clip") < ord(".")
        return offsets.take(places + 1) - starts, characters.take(starts, mode="clip") == ord("0")

    three_decimals = np.flatnonzero(characters.take(offsets[1:] - 4, mode="clip") == ord("."))
    lengths, leading_zero = unsigned(three_decimals)
    forms[three_decimals] |= _flag(~leading_zero & (lengths >= 5) & (lengths <= 7), Form.VALID_WITH_COMMA)

    whole = np.flatnonzero(floats == np.trunc(floats))
    if len(whole) and (characters == ord(".")).any():
        whole = whole[~mask(pc.match_substring(cells.take(whole), "."))]
    lengths, leading_zero = unsigned(whole)
    forms[whole] = _flag(lengths <= 15, WHOLE) | _flag(leading_zero & (lengths > 1) & (lengths <= 15), Form.PADDED)

    letters = np.flatnonzero(characters > ord("9")).astype(offsets.dtype)
    letters = letters[(letters >= offsets[0]) & (letters < offsets[-1])]
    forms[offsets.searchsorted(letters, "right") - 1] = 0
    if cells.null_count:
        forms[np.isnan(floats)] = Form.MISSING
    return forms


def _forms(cells: pa.Array) -> np.ndarray:
    forms = _plain_forms(cells)
    others = forms == 0
    if others.any():
        forms[others] = _other_forms(cells.filter(others))
    return forms


def _plain_forms(cells: pa.Array) -> np.ndarray:
    """Returns the Form of the cells that are digits with at most a sign and one mark, and 0 for the others."""
    if "\u2212".encode() in _bytes_of(cells):
        cells = pc.replace_substring(cells, "\u2212", "-")
    unsigned = pc.ascii_ltrim(cells, "+-")
    lengths = pc.binary_length(unsigned).fill_null(0).to_numpy()
    one_sign = pc.binary_length(cells).fill_null(0).to_numpy() <= lengths + 1
    leading_zero = mask(pc.starts_with(unsigned, "0"))
    core = pc.ascii_trim(unsigned, "0123456789")

    whole = one_sign & (lengths > 0) & mask(pc.equal(core, ""))
    forms = _flag(whole, WHOLE)
    forms |= _flag(whole & leading_zero & (lengths > 1), Form.PADDED)
    long = whole & (lengths > 15)
    if long.any():
        digits = pc.utf8_lpad(unsigned.filter(long), 20, "0")  # Of equal length, they compare as numbers do.
        for limit, flag in ((2**53, Form.EXCEEDS_FLOAT64), (2**63, Form.EXCEEDS_INT64)):
            forms[long] |= _flag(mask(pc.greater_equal(digits, f"{limit:020}")), flag)

    for mark, other in _OTHER_MARK.items():
        marked = one_sign & (lengths > 1) & mask(pc.equal(core, mark))
        forms |= _flag(marked, Form.NUMERIC | VALID_WITH[mark] | HAS[mark])
        short = marked & ~leading_zero & (lengths >= 5) & (lengths <= 7)
        if short.any():  # Like 1.234, it may be either.
            places = pc.find_substring(unsigned.filter(short), mark).to_numpy()
            forms[short] |= _flag(places == lengths[short] - 4, VALID_WITH[other])
    return forms


def _other_forms(cells: pa.Array) -> np.ndarray:
    forms = _number_forms(cells)
    decorated = (forms == 0) & _matches(cells, _DECORATED)
    if decorated.any():
        amounts = cells.filter(decorated)
        units = sum(_flag(mask(pc.match_substring(amounts, sign)), flag) for sign, flag in UNITS.items())
        bare = _number_forms(_without_unit(amounts))
        forms[decorated] = np.where((units != 0) & (bare != 0), bare | units, int(Form.NUMERIC))
    return forms


def _number_forms(cells: pa.Array) -> np.ndarray:
    forms = _flag(_matches(cells, _NUMBER["."]), Form.NUMERIC | Form.VALID_WITH_POINT)
    forms |= _flag(_matches(cells, _NUMBER[","]), Form.NUMERIC | Form.VALID_WITH_COMMA)
    valid = forms != 0
    if valid.any():
        numbers = cells.filter(valid)
        for pattern, flag in _MARKS.items():
            forms[valid] |= _flag(_matches(numbers, pattern), flag)
    return forms


def _without_unit(amounts: pa.Array) -> pa.Array:
    """Turns "$5" into "5", and an accountant's "($5)" into "-5"."""
    bare = pc.replace_substring_regex(amounts, _UNIT, "", max_replacements=1)
    return pc.replace_substring_regex(bare, r"^\((.*)\)$", r"-\1")


def parse(cells: pa.Array, kind: ColumnType, decimal: str, unit: str) -> pa.Array:
    """Converts cells whose Form is valid with this mark and unit. One that does not fit `kind` becomes null."""
    if unit:
        cells = _without_unit(cells)
    if unit == "%":  # Moving the decimal mark gives the nearest float, which dividing by 100 does not.
        parts = pc.extract_regex(cells, r"(?P<digits>[^eE]*)(?:[eE]\+?(?P<exponent>.*))?")
        exponents = pc.replace_substring_regex(parts.field("exponent"), "^$", "0").cast("float64")
        exponents = pc.subtract(exponents, 2).cast("int32", safe=False).cast("string")
        cells = pc.binary_join_element_wise(parts.field("digits"), exponents, "e")
    if (numbers := parse_plain(cells, kind, decimal)) is not None:
        return numbers
    cells = pc.replace_substring_regex(cells, f"^[+]|[{_OTHER_MARK[decimal]}{_SPACERS}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, decimal, "."), "\u2212", "-")
    if kind != "int64":
        return cells.cast(kind)
    cells = pc.replace_substring_regex(cells, r"\.0*$", "")
    wide = _null_where(cells, pc.invert(pc.match_substring_regex(cells, r"^-?\d{1,19}$"))).cast(pa.decimal128(19))
    too_large = pc.greater(pc.abs(wide), pa.scalar(2**63 - 1).cast(wide.type))
    return _null_where(wide, too_large).cast(kind)


def parse_plain(cells: pa.Array, kind: ColumnType, decimal: str) -> pa.Array | None:
    """Returns the cells as numbers if all are null or in plain notation, such as -1.5e3."""
    with contextlib.suppress(pa.ArrowInvalid):
        if _is_plain(cells, decimal):
            return (cells if decimal == "." else pc.replace_substring(cells, decimal, ".")).cast(kind)
    return None


def _is_plain(cells: pa.Array, marks: str) -> bool:
    """Whether the cells hold only digits, signs, exponents and `marks`. A shared buffer may give a false no."""
    return not _bytes_of(cells).translate(None, _PLAIN + marks.encode())


def is_ascii(cells: pa.Array) -> bool:
    return bool(_characters(cells).max(initial=0) < 128)


def first_bytes(cells: pa.Array) -> np.ndarray:
    """Returns the first byte of each cell, and 0 for an empty one."""
    characters = _characters(cells)
    if not len(characters):
        return np.zeros(len(cells), np.uint8)
    first = characters.take(_offsets(cells)[:-1], mode="clip")
    first[_lengths(cells) == 0] = 0
    return first


def _bytes_of(cells: pa.Array) -> bytes:
    return _characters(cells).tobytes()


def _characters(cells: pa.Array) -> np.ndarray:
    """Returns the bytes into which `_offsets` point."""
    return np.frombuffer(cells.buffers()[2] or b"", np.uint8)


def _offsets(cells: pa.Array) -> np.ndarray:
    return np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)


def _lengths(cells: pa.Array) -> np.ndarray:
    return np.diff(_offsets(cells))


def _flag(where: np.ndarray, form: Form) -> np.ndarray:
    return where * np.uint16(form)


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return mask(pc.match_substring_regex(cells, pattern))


def _null_where(cells: pa.Array, where: pa.Array) -> pa.Array:
    return pc.if_else(where, pa.scalar(None, cells.type), cells) if where.true_count else cells


def mask(flags: pa.Array) -> np.ndarray:
    """Returns the flags as a NumPy array, with False for null."""
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)
