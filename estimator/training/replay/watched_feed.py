"""An input that notes, for one step, which rows it gave and what the model's `transform` made of them."""

import copy
import dataclasses
from typing import Any, cast

import numpy as np

from estimator.data import Batch, Cursor, SparseTensor, count_rows
from estimator.data.batches import map_leaves, select, stack
from estimator.data.origins import origins
from estimator.distribute.input_sharding import VirtualCursor
from estimator.model.feed import Feed


@dataclasses.dataclass
class Microbatch:
    """Holds copies, since a model may change its batch in place."""

    raw: Batch
    prepared: Batch
    origins: list[str] | None
    is_dummy: bool
    worker: int

    @property
    def size(self) -> int:
        return count_rows(*self.raw)


class WatchedFeed(Feed):
    """Notes each batch in `taken`, once that has been set to a list."""

    taken: list[Microbatch] | None = None
    _prepared = 0  # How many of them have been through `prepare`.

    def open(self) -> Cursor:
        return cast(Cursor, _WatchedCursor(super().open(), self))

    def prepare(self, batch: Batch) -> Batch:
        prepared = super().prepare(batch)
        if self.taken:
            self.taken[min(self._prepared, len(self.taken) - 1)].prepared = copy.deepcopy(prepared)
            self._prepared += 1
        return prepared


class _WatchedCursor:
    def __init__(self, cursor: Cursor, feed: WatchedFeed) -> None:
        self._cursor = cursor
        self._feed = feed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def take(self) -> Batch:
        if self._feed.taken is None:
            return self._cursor.take()
        sources = origins(self._cursor)
        kept = copy.deepcopy(batch := self._cursor.take())
        distribution = self._feed.distribution
        self._feed.taken.append(Microbatch(kept, kept, sources, distribution.idle, distribution.rank))
        return batch

    def take_parts(self) -> dict[int, Batch]:
        cursor = cast(VirtualCursor, self._cursor)
        if self._feed.taken is None:
            return cursor.take_parts()
        sources = cursor.origins_of_parts()
        parts = cursor.take_parts()
        for worker, kept in copy.deepcopy(parts).items():
            self._feed.taken.append(Microbatch(kept, kept, sources[worker], False, worker))
        return parts


def joined(batches: list[Batch]) -> Batch:
    """Returns one batch of all the rows. Arrays that were padded to different lengths become a list of rows."""
    if len(batches) == 1:
        return batches[0]
    columns: list[list[Any]] = [[] for _ in batches]
    for batch, leaves in zip(batches, columns, strict=True):
        map_leaves(leaves.append, batch, into_lists=False)
    parts = map(_joined, zip(*columns, strict=True))
    return cast(Batch, map_leaves(lambda _: next(parts), batches[0], into_lists=False))


def _joined(parts: tuple[Any, ...]) -> Any:
    first = parts[0]
    if isinstance(first, SparseTensor):
        return stack([select(part, row) for part in parts for row in range(len(part))])
    if not isinstance(first, list) and not getattr(first, "shape", ()):
        return first
    if isinstance(first, list) or len({tuple(part.shape[1:]) for part in parts}) > 1:
        return [row for part in parts for row in part]
    if hasattr(first, "new_tensor"):  # A torch tensor stays one.
        return first.new_tensor(np.concatenate([part.tolist() for part in parts]))
    return np.concatenate(parts)
