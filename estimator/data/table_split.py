"""Recognises the rows of one split in another, however the table has been edited in between.

A sample holds the hashes of some rows that were on a split's side only. In another split, those of them that are
missing from the other side may be on its own: all of them if rows have changed sides, and few if that is by chance.
"""

import base64
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.data.batches import Batch, SparseTensor
from estimator.data.copies import mixed
from estimator.data.sources import Rows, Split

_SAMPLE_ROWS = 512
_FALSE_ALARM = 1e-6  # The chance, at most, that a table which is drawn anew passes for a leak.


class TableSplit(Split):
    """The rows of a table that a reader's `split` takes.

    Attributes:
        positions: Returns each row's position, as in `splits`.
        cleared: The runs that are known not to have trained on these rows.
    """

    def __init__(self, table: Rows, rows: np.ndarray, fraction: float, positions: Callable[[], np.ndarray]) -> None:
        super().__init__(table, rows, fraction)
        self.positions = positions
        self.cleared: set[str] = set()

    @functools.cached_property
    def sample(self) -> dict[str, Any]:
        """JSON data. Its `chance` is that of a new row to equal one given row of the sample."""
        columns = sorted(self._columns())
        hashes = self._hashes(columns)
        values, counts = np.unique(hashes, return_counts=True)
        is_own = ~np.isin(values, np.delete(hashes, self.rows))
        # Rows that occur equally often are equally likely. Good and Turing estimate how likely from those that occur
        # once more, whose number is taken at its upper bound.
        usual = np.bincount(counts[is_own], minlength=1).argmax()
        once_more = (math.sqrt(np.sum(counts == usual + 1)) + 1.5) ** 2
        chosen = values[is_own & (counts == usual)][:_SAMPLE_ROWS]
        return {
            "columns": columns,
            "hashes": base64.b64encode(chosen.astype("<u8").tobytes()).decode(),
            "chance": float((usual + 1) * once_more / max(np.sum(counts == usual), 1) / len(hashes)),
            "sum": int(hashes[self.rows].sum()),
        }

    def is_source_of(self, sample: Mapping[str, Any]) -> bool:
        """Tells whether this split has exactly the rows that the sample was taken from."""
        return self._has_columns(sample) and int(self._hashes(sample["columns"])[self.rows].sum()) == sample["sum"]

    def share_of(self, sample: Mapping[str, Any]) -> float:
        """Returns the share of a sample that is now on this side only, or 0 if chance may explain it."""
        if not self._has_columns(sample):
            return 0
        hashes = self._hashes(sample["columns"])
        known = np.frombuffer(base64.b64decode(sample["hashes"]), "<u8")
        gone = np.setdiff1d(known, np.delete(hashes, self.rows))
        found = len(np.intersect1d(gone, hashes[self.rows]))
        chance = -math.expm1(-sample["chance"] * len(self.rows))
        is_leak = math.log(math.comb(len(gone), found)) + found * math.log(chance) < math.log(_FALSE_ALARM)
        return found / len(known) if is_leak else 0

    def _has_columns(self, sample: Mapping[str, Any]) -> bool:
        return self._columns().issuperset(sample["columns"])

    def _columns(self) -> set[str]:
        return set(_by_name(self.table.read(self.rows[:1])))

    def _hashes(self, columns: Sequence[str]) -> np.ndarray:
        """Checkpoints store these, so they must be the same in every process and release."""
        table = self.table
        hashes = np.zeros(len(table), np.uint64)
        for start in range(0, len(table), table.window_rows):
            rows = np.arange(start, min(start + table.window_rows, len(table)))
            cells = _by_name(table.read(rows))
            for name in columns:
                hashes[rows] = mixed(hashes[rows] + _hashed(cells[name]))
        return hashes


def _by_name(batch: Batch) -> dict[str, Any]:
    features, labels = batch
    return features if labels is None else features | {"": labels}


def _hashed(column: Any) -> np.ndarray:
    """Numbers count as float32, since an edit may change a column's type, or the digits that it is saved with."""
    if isinstance(column, SparseTensor):
        sums = np.zeros(len(column), np.uint64)
        np.add.at(sums, column.indices[:, 0], _hashed(column.values))
        return sums
    if column.ndim > 1:
        return functools.reduce(lambda total, each: mixed(total + each), map(_hashed, column.T))
    if column.dtype.kind not in "biuf":
        cells = column.tolist()
        codes = {cell: zlib.crc32(ascii(cell).encode()) for cell in set(cells)}
        return mixed(np.fromiter(map(codes.get, cells), np.uint64, len(cells)))
    with np.errstate(over="ignore"):
        numbers = np.nan_to_num(column.astype(np.float32), nan=np.inf)
    return mixed(numbers.view(np.uint32).astype(np.uint64))
