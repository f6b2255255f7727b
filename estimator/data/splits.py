"""Divides rows into training and validation rows, or into folds, with no seed.

Each `*_positions` function gives every row a position from 0 up to 1, and a split takes the rows between two bounds.
Rows that must stay together share a position, so no bound can part them.
"""

import hashlib
from typing import Any

import numpy as np

from estimator.data import dates
from estimator.data.cells import plain_code
from estimator.errors import ConfigError, DataError

LEAST_DATED = 0.8  # The share of rows that must have a date, for folds by time.

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def even_positions(count: int) -> np.ndarray:
    """Spreads any fraction evenly, even over a sorted table. A row keeps its position when the table grows."""
    return np.arange(count) * _GOLDEN_RATIO % 1


def group_positions(groups: np.ndarray, *, merge_spellings: bool = True) -> np.ndarray:
    """Places each row by a hash of its group, which thus has one position in every file and order of rows.

    7, 7.0 and "7" are one group, as a column's type may differ between files. So are all missing values.
    With `merge_spellings`, "007" belongs to it too.
    """
    values = groups.tolist()
    positions = {
        value: _hashed(plain_code(value) if merge_spellings and isinstance(value, str) else value)
        for value in set(values)
        if value == value
    }
    return np.fromiter((positions.get(value, 0.0) for value in values), np.float64, len(values))


def time_positions(times: np.ndarray) -> np.ndarray:
    """Places each row by the share of rows that are earlier. `times` holds numbers or datetime64 values."""
    if missing := np.count_nonzero(times != times):
        raise DataError(f"{missing:,} of {len(times):,} rows have no time. Fill them in, or remove them.")
    return np.searchsorted(np.sort(times), times) / len(times)


def parse_times(column: np.ndarray, name: str) -> np.ndarray:
    """Returns numbers as they are, and dates as a row each of what they mean day first and month first.

    A column may be parsed in parts. Join those, and give them to `settle_times`.
    """
    if column.dtype.kind in "iufmM":
        return column
    places: dict[str, int] = {}
    codes = [places.setdefault(text, len(places)) for text in dates.as_text(column)]
    moments = np.array([dates.parse(text) for text in places], "M8[us]").reshape(-1, 2)
    if wrong := [text for text, is_none in zip(places, np.isnat(moments).all(1), strict=True) if text and is_none]:
        raise DataError(
            f"split_time {name!r} must hold numbers or dates, such as 2024-12-31, but has {wrong[0]!r:.60}."
        )
    return moments[codes]


def settle_times(parsed: np.ndarray, name: str) -> np.ndarray:
    """Returns one time for each row. Whether the day or the month comes first is never guessed, if it matters."""
    if parsed.ndim == 1:
        return parsed
    fitting = [each for each in parsed.T if (np.isnat(each) == np.isnat(parsed).all(1)).all()]
    if not fitting or not np.array_equal(*(np.searchsorted(np.sort(each), each) for each in (fitting[0], fitting[-1]))):
        raise DataError(
            f"The dates in split_time {name!r} do not settle whether the day or the month comes first. "
            "Write them with the year first, as in 2024-12-31."
        )
    return fitting[0]


def rows_within(positions: np.ndarray, split: tuple[float, float]) -> np.ndarray:
    return np.flatnonzero((split[0] <= positions) & (positions < split[1]))


def check_split(split: tuple[float, float]) -> None:
    if np.shape(split) != (2,) or not 0 <= split[0] < split[1] <= 1:
        raise ConfigError(
            f"split must be a start and a stop between 0 and 1, such as (0, 0.8), not {split!r}.", argument="split"
        )


def _hashed(value: Any) -> float:
    if value is None or value in ("", b""):
        return 0.0
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    digest = hashlib.blake2b(value if isinstance(value, bytes) else str(value).encode(), digest_size=6).digest()
    return int.from_bytes(digest, "little") / 2**48
