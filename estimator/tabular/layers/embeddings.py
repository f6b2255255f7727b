"""Embedding tables. The cost of a lookup and of its sparse gradient grows with the batch, not with the table."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.optimizers.gradients import Coalesced, SparseRows, coalesced
from estimator.tabular.columns.base import CategoricalColumn
from estimator.tabular.columns.values import Ragged, Values

_BLOCK_VALUES = 1 << 20  # Random values per block. Changing it changes the weights that a seed gives.


class LazyTable(NamedTuple):
    """A table's initial value, not yet allocated: zeros, or with `rng`, a truncated normal distribution."""

    shape: tuple[int, int]
    rng: np.random.Generator | None = None

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields the rows in blocks, so that no process must hold them all. A table of zeros yields nothing."""
        rows, width = self.shape
        block_rows = max(1, _BLOCK_VALUES // width)
        if self.rng is not None:
            for start in range(0, rows, block_rows):
                yield _truncated_normal(self.rng, (min(block_rows, rows - start), width), 1 / math.sqrt(rows))

    def materialize(self) -> np.ndarray:
        table = np.zeros(self.shape, np.float32)
        start = 0
        for block in self.blocks():
            table[start : start + len(block)] = block
            start += len(block)
        return table


class Ids(Ragged):
    """The rows of a table that each example reads."""

    __slots__ = ()
    _make = Ragged._make  # type: ignore[assignment]  # What `_replace` returns promises nothing.

    def between(self, start: int, stop: int) -> "Ids":
        """Returns the ids of the examples from `start` up to `stop`, which are numbered from 0 again."""
        first, last = self.rows.searchsorted((start, stop))
        return Ids(self.rows[first:last] - start, self.values[first:last])


class OneEach(Ids):
    """Exactly one id for each example, so that there is nothing to pool."""

    __slots__ = ()

    def between(self, start: int, stop: int) -> Ids:
        return OneEach(self.rows[: stop - start], self.values[start:stop])


def is_table(name: str) -> bool:
    return name.startswith(("linear/", "dnn/input_from_feature_columns/")) and name.endswith("/weights")


def known_ids(column: CategoricalColumn, values: Values) -> Ids:
    if (only := column.id_of_cell(values.cells)) is not None:
        return OneEach(np.zeros(1, np.int64), np.array([only]))
    ids = column.ids(values)
    rows, known = ids.where(ids.values >= 0)
    return (OneEach if len(rows) == values.size and (rows[1:] > rows[:-1]).all() else Ids)(rows, known)


def combine(variables: Any, name: str, ids: Ragged, examples: int, combiner: str = "sum") -> Any:
    """Looks up each example's ids in the table `name` and pools the rows. An example with no id gets zeros."""
    table = variables[name]
    found = table.take(ids.values, axis=0) if type(table) is np.ndarray else table[ids.values]
    if type(ids) is OneEach:
        return found
    found = _scaled(found, ids, combiner)
    return (_sum_by_row if isinstance(found, np.ndarray) else _traceable_sum())(found, ids.rows, examples)


def spread(delta: np.ndarray, ids: Ragged, combiner: str = "sum") -> np.ndarray:
    """Returns the gradient of each row that `combine` looked up, given `delta`, the gradient of its output."""
    return delta if type(ids) is OneEach else _scaled(delta.take(ids.rows, axis=0), ids, combiner)


class TableGroup:
    """Tables of similar width. Their rows are numbered through, so one sort and one sum give all the gradients."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.names = list(sizes)
        self._bounds = np.cumsum([0, *sizes.values()])
        self._id_type = np.min_scalar_type(self._bounds[-1])  # NumPy has a radix sort for up to 16 bits.

    def gradients(self, ids: Sequence[Ragged], deltas: Sequence[np.ndarray]) -> dict[str, SparseRows]:
        """Takes each table's ids and what `spread` gave for them, in the order of `names`."""
        starts = self._bounds[:-1]
        values = [each.values for each in ids]
        numbers = np.concatenate(values) + starts.repeat(list(map(len, values)))
        order = numbers.astype(self._id_type).argsort(kind="stable")
        numbers = numbers[order]
        is_first = np.ones(len(numbers), bool)
        np.not_equal(numbers[1:], numbers[:-1], out=is_first[1:])
        firsts = is_first.nonzero()[0]
        numbers = numbers[firsts]
        sums = np.add.reduceat(_stacked(deltas).take(order, axis=0), firsts, axis=0)
        cuts = numbers.searchsorted(self._bounds)
        rows = numbers - starts.repeat(cuts[1:] - cuts[:-1])
        return {
            name: Coalesced(rows[start:stop], np.ascontiguousarray(sums[start:stop, : delta.shape[1]]))
            for name, delta, (start, stop) in zip(self.names, deltas, itertools.pairwise(cuts.tolist()), strict=True)
        }


def _stacked(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates matrices, and pads the narrower ones with zeros."""
    widths = {block.shape[1] for block in blocks}
    if len(widths) == 1:
        return np.concatenate(blocks)
    stack = np.zeros((sum(map(len, blocks)), max(widths)), blocks[0].dtype)
    start = 0
    for block in blocks:
        stack[start : start + len(block), : block.shape[1]] = block
        start += len(block)
    return stack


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
