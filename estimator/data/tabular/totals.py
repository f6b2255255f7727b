"""Leaves out the row of totals that ends many a table which was made for people to read."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator.errors import DataError

Chunks = Iterator[tuple[np.ndarray, pa.Table | pa.RecordBatch]]  # The numbers of some rows, and those rows.

TAIL_ROWS = 10  # Of a table, in which totals are looked for.

_NAME = re.compile(r"(?i)\s*(grand total|totals?|sum)\b[:\s]*")
_SUM = re.compile(r"(?i)\s*((grand |sub-?)?totals?|sum)[:\s]*")
_STATISTIC = re.compile(r"(?i)\s*(average|mean|median|count|min(imum)?|max(imum)?)[:\s]*")
_FEWEST_ROWS = 5  # Above a total that has no such name.
_ROUNDING = 1e-3

_log = logging.getLogger(__name__)


def without_totals(chunks: Chunks, read: Callable[[], Chunks], locate: Callable[[int], str], *, warn: bool) -> Chunks:
    """Yields the `chunks` of one file. Only if its end may be a total does it `read` the file again, to add it up."""
    if (last := next(chunks, None)) is None:
        return
    for chunk in chunks:
        yield last
        last = chunk
    numbers, table = last
    tail = _as_text(table[-TAIL_ROWS:])
    values = _as_numbers(tail)
    places = _last_rows(tail, values)
    rows = numbers[places - len(tail)]
    verdicts = [_is_total(tail[place], values[:, place], values[:, : places[0]], rows, read) for place in places]
    if any(verdicts):
        last = numbers[~np.isin(numbers, rows)], table.filter(~np.isin(numbers, rows))
        for row in rows if warn else ():
            _log.warning("%s holds totals, and is left out.", locate(row))
    elif None in verdicts:
        raise DataError(
            f"{locate(rows[verdicts.index(None)])} looks like a total, but is not the sum of the rows above. "
            "Delete it or, if it is data, move it up."
        )
    yield last


def _last_rows(tail: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the place of the last row with a number, or those of a total and of the totals and means below it."""
    places = np.flatnonzero(values.any(axis=(0, 2)))  # Footnotes may follow.
    chosen = places[-1:]
    for place in places[::-1]:
        if any(map(_SUM.fullmatch, tail[place])):
            chosen = places[places >= place]
        elif not any(map(_STATISTIC.fullmatch, tail[place])):
            break
    return chosen


def _is_total(
    cells: np.ndarray, values: np.ndarray, above: np.ndarray, last_rows: np.ndarray, read: Callable[[], Chunks]
) -> bool | None:
    """A total is named so and has some column's sum, or else has those of most. None is for one in name only."""
    name = next((place for place, cell in enumerate(cells) if _NAME.match(cell)), None)
    most = max(2, values.any(axis=0).sum() // 2 + 1)
    stands_out = abs(values) > abs(above).max(axis=1, initial=1)
    if name is None and stands_out.any(axis=0).sum() < most:
        return False

    sums = np.zeros_like(values)
    rows = -len(last_rows)
    namesakes = -1
    for numbers, table in read():
        text = _as_text(table)
        sums = sums + _as_numbers(text)[:, ~np.isin(numbers, last_rows)].sum(axis=1)
        rows += len(table)
        if name is not None:
            namesakes += text[:, name].tolist().count(cells[name])
        elif (abs(sums) < 2 * abs(values)).any(axis=0).sum() < most:
            return False
    matches = (np.isclose(sums, values, rtol=_ROUNDING, atol=0) & (values != 0)).any(axis=0).sum()
    if name is None or namesakes or rows < 2:  # A word that recurs is a category like any other.
        return bool(rows >= _FEWEST_ROWS and matches >= most)
    is_heading = _NAME.fullmatch(cells[name]) and not any(cells[:name])
    return None if is_heading and not matches else bool(matches)


def _as_text(table: pa.Table | pa.RecordBatch) -> np.ndarray:
    """Returns a matrix of the cells, with "" for those that are missing or have no spelling, such as lists."""
    text = np.full(table.shape, "", object)
    for place, column in enumerate(table.columns):
        with contextlib.suppress(pa.ArrowException):
            text[:, place] = column.cast(pa.string()).fill_null("").to_numpy(zero_copy_only=False)
    return text


def _as_numbers(text: np.ndarray) -> np.ndarray:
    """Returns the matrix as read with a decimal point, and with a decimal comma. What is no number is 0."""
    cells = pa.array(text.ravel(), pa.string())
    readings = []
    for thousands in ",.":
        bare = pc.replace_substring(pc.replace_substring_regex(cells, rf"[{thousands}'\p{{Sc}}\p{{Z}}]", ""), ",", ".")
        is_number = pc.match_substring_regex(bare, r"^-?\d*\.?\d+([eE][-+]?\d\d?)?$")
        readings.append(pc.if_else(is_number, bare, "0").cast(pa.float64()).to_numpy())
    return np.reshape(readings, (2, *text.shape))
