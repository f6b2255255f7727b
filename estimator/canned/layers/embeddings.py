"""Embedding tables. The cost of a lookup and of its sparse gradient grows with the batch, not with the table."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from estimator.feature_column.columns import CategoricalColumn
from estimator.feature_column.values import Ragged, Values
from estimator.optimizers.gradients import SparseRows, coalesced

_BLOCK_VALUES = 1 << 20  # Random values per block. Changing it changes the weights that a seed gives.


class LazyTable(NamedTuple):
    """A table's initial value, not yet allocated: zeros, or with `rng`, a truncated normal distribution."""

    shape: tuple[int, int]
    rng: np.random.Generator | None = None

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields the rows in blocks, so that no process must hold them all. A table of zeros yields nothing."""
        (rows, width), block_rows = self.shape, max(1, _BLOCK_VALUES // self.shape[1])
        if self.rng is not None:
            for start in range(0, rows, block_rows):
                yield _truncated_normal(self.rng, (min(block_rows, rows - start), width), 1 / math.sqrt(rows))

    def materialize(self) -> np.ndarray:
        table, start = np.zeros(self.shape, np.float32), 0
        for block in self.blocks():
            table[start : (start := start + len(block))] = block
        return table


def is_table(name: str) -> bool:
    return name.startswith(("linear/", "dnn/input_from_feature_columns/")) and name.endswith("/weights")


def known_ids(column: CategoricalColumn, values: Values) -> Ragged:
    ids = column.ids(values)
    return ids.where(ids.values >= 0)


def combine(variables: Any, name: str, ids: Ragged, examples: int, combiner: str = "sum") -> Any:
    """Looks up each example's ids in the table `name` and pools the rows. An example with no id gets zeros."""
    found = _scaled(variables[name][ids.values], ids, combiner)
    return (_sum_by_row if isinstance(found, np.ndarray) else _traceable_sum())(found, ids.rows, examples)


def gradient(delta: np.ndarray, ids: Ragged, combiner: str = "sum") -> SparseRows:
    """Returns the table's gradient, given `delta`, the gradient of `combine`'s output."""
    # Coalesced here, since the norm and the update would otherwise each do it.
    return coalesced(SparseRows(ids.values, _scaled(delta[ids.rows], ids, combiner)))


def _truncated_normal(rng: np.random.Generator, shape: tuple[int, int], deviation: float) -> np.ndarray:
    values = rng.standard_normal(math.prod(shape), np.float32)
    outside = np.flatnonzero((values < -2) | (values > 2))
    while len(outside):
        values[outside] = rng.standard_normal(len(outside), np.float32)
        outside = outside[np.abs(values[outside]) > 2]
    values *= deviation
    return values.reshape(shape)


def _scaled(found: Any, ids: Ragged, combiner: str) -> Any:
    if combiner == "sum":
        return found
    counts = np.bincount(ids.rows).astype(np.float32)[ids.rows, None]
    return found / (counts if combiner == "mean" else np.sqrt(counts))


def _sum_by_row(found: np.ndarray, rows: np.ndarray, examples: int) -> np.ndarray:
    rows, sums = coalesced(SparseRows(rows, found))
    if len(rows) == examples:
        return sums
    total = np.zeros((examples, found.shape[1]), found.dtype)
    total[rows] = sums
    return total


@functools.cache
def _traceable_sum() -> Callable[..., Any]:
    from autograd.extend import defvjp, primitive

    traceable = primitive(_sum_by_row)
    defvjp(traceable, lambda total, found, rows, examples: lambda delta: delta[rows])
    return traceable
