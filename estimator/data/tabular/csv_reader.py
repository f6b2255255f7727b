"""Reads CSV files into typed tables, in two passes.

The first sees every cell before it settles each column's type and the decimal mark, so neither can change halfway.
The second converts. It reads the files again only if they were too large to keep.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.data.files import BadRows
from estimator.data.tabular.columns import ColumnRequest, ColumnType
from estimator.data.tabular.csv_cells import WHOLE, CellCleaner, Form, mask, parse, parse_plain
from estimator.data.tabular.csv_chunks import Chunk, ColumnGroup, read_chunks
from estimator.data.tabular.csv_text import CsvFile
from estimator.data.tabular.csv_types import TEXT_TYPES, Conversion, TypeDetector
from estimator.data.tabular.encoded_text import without_needless_bitmap
from estimator.data.tabular.kept_rows import KeptRows


def read(
    files: Sequence[CsvFile],
    request: ColumnRequest,
    bad_rows: BadRows,
    kept: KeptRows,
    decimal: str | None,
    cleaner: CellCleaner,
    max_memory_mb: float = 0,
) -> Iterator[pa.Table]:
    """Yields the good rows, a chunk at a time, with text that repeats still dictionary-encoded.

    Up to half of `max_memory_mb` goes to sparing a second reading.
    """
    detector = TypeDetector(request)
    chunks = read_chunks(files, request, bad_rows, cleaner)
    if detector.is_needed:
        held = _shown_to(chunks, detector, max_memory_mb * 2**19)
        chunks = read_chunks(files, request, None, cleaner) if held is None else held
    conversions, decimal = detector.settle(decimal)
    labels = set(request.labels)
    for chunk in chunks:
        converted = {name: each for group in chunk.groups for name, each in _convert(group, conversions, decimal)}
        bad = np.zeros(len(chunk.row_numbers), bool)
        for name, conversion in conversions.items():
            group, place, entries, _ = converted[name]
            problems = [(entries.missing, "so the row has no label.")] if name in labels else []
            if entries.unreadable is not None:
                problems.append((entries.unreadable, _not_a_number(name, conversion, detector.forced[name], decimal)))
            for flags, problem in problems:
                where = group.spread(flags, [place])[0] & ~bad
                if where.any():
                    cell = group.cell(place, int(where.argmax()))
                    bad_rows.found(int(where.sum()), functools.partial(cell.describe, problem))
                    bad |= where
        kept.add(chunk.file.path, chunk.row_numbers[~bad], chunk.file.origin_of)
        columns = [converted[name].cells for name in conversions]
        if bad.any():
            good = pa.array(np.flatnonzero(~bad))
            columns = [without_needless_bitmap(column.take(good)) for column in columns]
        yield pa.table(columns, list(conversions))


def _shown_to(chunks: Iterable[Chunk], detector: TypeDetector, max_bytes: float) -> Iterator[Chunk] | None:
    """Shows every chunk to the detector. Returns them again, each freed once it is used, unless they are too large."""
    held: deque[Chunk] = deque()
    size = 0
    for chunk in chunks:
        detector.add(chunk)
        held.append(chunk)
        size += chunk.nbytes
        if size > max_bytes:
            held.clear()
    return None if size > max_bytes else (held.popleft() for _ in range(len(held)))


class _Text:
    """A group's entries as text."""

    unreadable = None

    def __init__(self, group: ColumnGroup, cells: pa.Array) -> None:
        self._group = group
        self._cells = cells
        self.missing = mask(cells.is_null())

    def columns(self, places: list[int]) -> list[pa.Array]:
        if not self._group.is_encoded:
            return [without_needless_bitmap(self._cells.take(self._group.codes(place))) for place in places]
        codes = self._group.codes(places)
        cells = pa.DictionaryArray.from_arrays(pa.array(codes.ravel()), self._cells, safe=False)
        return _cut(cells, len(places))


class _Numbers:
    """A group's entries as numbers. Only those that occur in the columns at `places` have to be converted.

    Attributes:
        unreadable: The entries that make their row a bad one, or None if there are none.
    """

    def __init__(self, group: ColumnGroup, places: list[int], conversion: Conversion, decimal: str) -> None:
        self._group = group
        self.unreadable: np.ndarray | None = None
        if group.floats is not None and _floats_will_do(group, conversion, decimal):
            self._values = group.floats.astype(conversion.kind, copy=False)
            self.missing = mask(group.text.is_null())
        else:
            self._parse(places, conversion, decimal)

    def columns(self, places: list[int]) -> list[pa.Array]:
        chosen = slice(None) if len(places) == len(self._group.names) else places
        values = self._group.spread(self._values, chosen)
        if not self.missing.any():
            return _cut(pa.array(values.ravel()), len(places))
        gaps = self._group.spread(self.missing, chosen)
        return [pa.array(each, mask=where if where.any() else None) for each, where in zip(values, gaps, strict=True)]

    def _parse(self, places: list[int], conversion: Conversion, decimal: str) -> None:
        group = self._group
        kind = conversion.kind
        unit = conversion.unit
        used = np.full(len(group.text), len(places) == len(group.names))
        if not used[0]:
            used[group.codes(places)] = True
        if not unit and (numbers := parse_plain(group.text.filter(used), kind, decimal)) is not None:
            valid = used.copy()
            self.missing = mask(group.text.is_null())
        else:
            valid = used & conversion.accepts(group.forms, decimal)
            self.missing = group.forms == int(Form.MISSING)
            numbers = parse(group.text.filter(valid), kind, decimal, unit)
        if conversion.missing_words:
            self.missing = self.missing | mask(pc.is_in(group.text, pa.array(conversion.missing_words)))
        self.missing &= used
        self._values = np.zeros(len(used), kind)
        self._values[valid] = numbers.fill_null(0).to_numpy()
        valid[valid] = mask(numbers.is_valid())
        if conversion.takes_truth_values and (words := used & (group.forms == 0)).any():
            truths = pc.index_in(pc.ascii_lower(group.text.filter(words)), pa.array(["false", "true"]))
            self._values[words] = truths.fill_null(0).to_numpy()
            valid[words] = mask(truths.is_valid())

        unreadable = used & ~valid & (~self.missing | (kind == "int64"))
        self.unreadable = unreadable if unreadable.any() else None


def _floats_will_do(group: ColumnGroup, conversion: Conversion, decimal: str) -> bool:
    """Whether the floats that told the entries' Forms are the numbers that parsing them again would give."""
    if conversion.unit or decimal != ".":
        return False
    return conversion.kind == "float64" or (conversion.kind == "int64" and bool((group.forms == int(WHOLE)).all()))


def _cut(cells: pa.Array, count: int) -> list[pa.Array]:
    length = len(cells) // count
    return [cells.slice(start, length) for start in range(0, len(cells), length)]


class _Converted(NamedTuple):
    """One column of a chunk, and where it came from."""

    group: ColumnGroup
    place: int
    entries: _Text | _Numbers
    cells: pa.Array


def _convert(
    group: ColumnGroup, conversions: Mapping[str, Conversion], decimal: str
) -> Iterator[tuple[str, _Converted]]:
    """Converts the group's entries once for each way in which its columns are read."""
    by_conversion = defaultdict(list)
    for place, name in enumerate(group.names):
        by_conversion[conversions[name]].append(place)
    for conversion, places in by_conversion.items():
        entries: _Text | _Numbers
        if conversion.kind in TEXT_TYPES:
            entries = _Text(group, group.raw if conversion.kind == "verbatim" else group.text)
        else:
            entries = _Numbers(group, places, conversion, decimal)
        for place, cells in zip(places, entries.columns(places), strict=True):
            yield group.names[place], _Converted(group, place, entries, cells)


def _not_a_number(name: str, conversion: Conversion, forced: ColumnType | None, decimal: str) -> str:
    if forced == "int64":
        return "which is not a whole number. To allow fractions and missing values, give it the type float64."
    unit = f" and, like the rest of the column, a {conversion.unit!r}" if conversion.unit else ""
    as_text = "" if forced else f" To read the column as text, set types: {{{name}: string}}."
    return (
        f"which is not a number with the decimal mark {decimal!r}{unit}. Correct it, or list it in na_values if it "
        f"means missing.{as_text}"
    )
