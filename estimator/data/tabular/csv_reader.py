"""Reads CSV files into typed tables, in two passes.

The first sees every cell before it settles each column's type and the decimal mark, so neither can change halfway.
The second converts. It reads the files again only if they were too large to keep.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.data.files import BadRows
from estimator.data.tabular.columns import ColumnRequest, ColumnType
from estimator.data.tabular.csv_cells import CellCleaner, Form, mask, parse, parse_plain
from estimator.data.tabular.csv_chunks import Chunk, read_chunks
from estimator.data.tabular.csv_text import CsvFile
from estimator.data.tabular.csv_types import TEXT_TYPES, Conversion, TypeDetector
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
    """Yields the good rows, a chunk at a time. Up to half of `max_memory_mb` goes to sparing a second reading."""
    detector = TypeDetector(request)
    chunks = read_chunks(files, request, bad_rows, cleaner)
    if detector.is_needed:
        held = _shown_to(chunks, detector, max_memory_mb * 2**19)
        chunks = read_chunks(files, request, None, cleaner) if held is None else held
    conversions, decimal = detector.settle(decimal)
    for chunk in chunks:
        entries = _convert(chunk, conversions, decimal)
        bad = np.zeros(len(chunk.row_numbers), bool)
        for place, (name, conversion) in enumerate(conversions.items()):
            problems = [(entries[conversion].missing, "so the row has no label.")] if name in request.labels else []
            if (unreadable := entries[conversion].unreadable) is not None:
                problems.append((unreadable, _not_a_number(name, conversion, detector.forced[name], decimal)))
            for flags, problem in problems:
                where = flags[chunk.codes[place]] & ~bad
                if where.any():
                    cell = chunk.cell(place, int(where.argmax()))
                    bad_rows.found(int(where.sum()), functools.partial(cell.describe, problem))
                    bad |= where
        kept.add(chunk.file.path, chunk.row_numbers[~bad], chunk.file.origin_of)
        codes = chunk.codes[:, ~bad] if bad.any() else chunk.codes
        columns = [entries[conversion].take(each) for conversion, each in zip(conversions.values(), codes, strict=True)]
        yield pa.table(columns, chunk.names)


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
    """A chunk's distinct cells as text."""

    unreadable = None

    def __init__(self, cells: pa.Array) -> None:
        self._cells = cells
        self.missing = mask(cells.is_null())

    def take(self, codes: np.ndarray) -> pa.Array:
        cells = self._cells.take(codes)
        if cells.null_count:
            return cells
        # Without the needless bitmap: a table's size decides how it is shuffled on disk, and so how a run resumes.
        return pa.Array.from_buffers(cells.type, len(cells), [None, *cells.buffers()[1:]])


class _Numbers:
    """A chunk's distinct cells as numbers. Only those that occur in `codes` are converted.

    Attributes:
        unreadable: The cells that make their row a bad one, or None if there are none.
    """

    def __init__(self, chunk: Chunk, codes: np.ndarray, conversion: Conversion, decimal: str) -> None:
        kind = conversion.kind
        unit = conversion.unit
        used = np.zeros(len(chunk.text), bool)
        used[codes] = True
        if not unit and (numbers := parse_plain(chunk.text.filter(used), kind, decimal)) is not None:
            valid = used.copy()
            self.missing = mask(chunk.text.is_null())
        else:
            valid = used & conversion.accepts(chunk.forms, decimal)
            self.missing = chunk.forms == int(Form.MISSING)
            numbers = parse(chunk.text.filter(valid), kind, decimal, unit)
        if conversion.missing_words:
            self.missing = self.missing | mask(pc.is_in(chunk.text, pa.array(conversion.missing_words)))
        self._values = np.zeros(len(used), kind)
        self._values[valid] = numbers.fill_null(0).to_numpy()
        valid[valid] = mask(numbers.is_valid())
        if conversion.takes_truth_values and (words := used & (chunk.forms == 0)).any():
            truths = pc.index_in(pc.ascii_lower(chunk.text.filter(words)), pa.array(["false", "true"]))
            self._values[words] = truths.fill_null(0).to_numpy()
            valid[words] = mask(truths.is_valid())

        unreadable = used & ~valid & (~self.missing | (kind == "int64"))
        self.unreadable = unreadable if unreadable.any() else None
        self._has_gaps = (used & self.missing).any()

    def take(self, codes: np.ndarray) -> pa.Array:
        gaps = self.missing.take(codes) if self._has_gaps else None
        return pa.array(self._values.take(codes), mask=gaps)


def _convert(chunk: Chunk, conversions: Mapping[str, Conversion], decimal: str) -> dict[Conversion, _Text | _Numbers]:
    """Converts the chunk's distinct cells once for each way in which its columns are read."""
    places = defaultdict(list)
    for place, conversion in enumerate(conversions.values()):
        places[conversion].append(place)
    converted: dict[Conversion, _Text | _Numbers] = {}
    for conversion, columns in places.items():
        if conversion.kind in TEXT_TYPES:
            converted[conversion] = _Text(chunk.raw if conversion.kind == "verbatim" else chunk.text)
        else:
            converted[conversion] = _Numbers(chunk, chunk.codes[columns], conversion, decimal)
    return converted


def _not_a_number(name: str, conversion: Conversion, forced: ColumnType | None, decimal: str) -> str:
    if forced == "int64":
        return "which is not a whole number. To allow fractions and missing values, give it the type float64."
    unit = f" and, like the rest of the column, a {conversion.unit!r}" if conversion.unit else ""
    as_text = "" if forced else f" To read the column as text, set types: {{{name}: string}}."
    return (
        f"which is not a number with the decimal mark {decimal!r}{unit}. Correct it, or list it in na_values if it "
        f"means missing.{as_text}"
    )
