"""Turns a Dataset's settings into batches.

A position is the number of examples passed since the start of the first epoch. Every batch is a function of the
settings, the seed and its position, and travels with that position. So resuming is a seek, and neither threads nor
reading ahead can change what comes next.
"""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple, TypeVar

import numpy as np

from estimator.data.batches import Batch, fingerprint, normalise, select, stack
from estimator.data.sources import RowSource
from estimator.errors import counted

_IDENTITY_ROWS = 256
_IN_ORDER_ROWS = 1 << 15  # Only a shuffle gains from a larger window, whose text would take much memory as objects.
_SHUFFLE, _WINDOW, _MAP = range(3)  # What a random generator is for.
T = TypeVar("T")


class Map(NamedTuple):
    fn: Callable[..., Any]
    random: bool
    per_example: bool


class Window(NamedTuple):
    """Rows that were read in one go. Its batch number `i` is the rows from `bounds[i]` up to `bounds[i + 1]`."""

    rows: Batch
    bounds: list[int]


class PositionedBatch(NamedTuple):
    start: int
    stop: int
    batch: Batch
    place: tuple[Window, int] | None = None  # Its window and its number there, unless it is alone or was mapped.


class Order:
    """Maps positions in an epoch to row numbers, as a function of the seed and the epoch alone.

    This base class does not shuffle.
    """

    def __init__(self, length: int, window_rows: int) -> None:
        self._length = length
        self._window_rows = window_rows

    def rows(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop)

    def window_end(self, start: int) -> int:
        """Returns the end of the window, the rows read in one go, that holds position `start`."""
        return min(start + self._window_rows, self._length)


class FullShuffle(Order):
    def __init__(self, length: int, window_rows: int, seed: int, epoch: int) -> None:
        super().__init__(length, window_rows)
        self._permutation = _generator(seed, _SHUFFLE, epoch).permutation(length)

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._permutation[start:stop]


class BlockShuffle(Order):
    """Deals blocks from all over the source into windows, and shuffles the rows of each window.

    Only one window is ever in memory, yet a batch mixes hundreds of regions of the file.
    """

    def __init__(self, length: int, window_rows: int, block_rows: int, seed: int, epoch: int) -> None:
        super().__init__(length, window_rows)
        self._block_rows = block_rows
        self._seed = seed
        self._epoch = epoch
        starts = _generator(seed, _SHUFFLE, epoch).permutation(np.arange(0, length, block_rows))
        self._windows = np.array_split(starts, min(len(starts), -(-length // window_rows)))
        self._bounds = np.cumsum([0, *(np.minimum(block_rows, length - window).sum() for window in self._windows)])

    def rows(self, start: int, stop: int) -> np.ndarray:
        first = self._window_of(start)
        rows = np.concatenate([self._shuffled(window) for window in range(first, self._window_of(stop - 1) + 1)])
        return rows[start - self._bounds[first] : stop - self._bounds[first]]

    def window_end(self, start: int) -> int:
        return int(self._bounds[self._window_of(start) + 1])

    def _window_of(self, position: int) -> int:
        return int(np.searchsorted(self._bounds, position, "right")) - 1

    def _shuffled(self, window: int) -> np.ndarray:
        rows = (self._windows[window][:, None] + np.arange(self._block_rows)).ravel()
        return _generator(self._seed, _WINDOW, self._epoch, window).permutation(rows[rows < self._length])


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    source: RowSource
    shard: tuple[int, int] | None = None  # (count, index)
    shuffle: bool = False
    seed: int | None = None
    epochs: int | None = 1
    batch_size: int | None = None
    drop_remainder: bool = False
    span_epochs: bool = False  # Whether the end of an epoch shares a batch with the start of the next.
    maps: tuple[Map, ...] = ()
    threads: int = 1
    prefetch: int = 0
    row_slice: Callable[[int], slice] | None = None  # Maps a batch's size to the rows that this worker reads.
    reader: str = ""  # The kind of reader that made it, by which a run records its defaults.
    auto_shuffle: bool = False  # Whether the reader's caller left `shuffle` for training to decide.
    auto_repeat: bool = False  # Likewise `epochs`.

    @functools.cached_property
    def length(self) -> int:
        """The number of examples in an epoch."""
        count, index = self.shard or (1, 0)
        return len(range(index, len(self.source), count))

    def identity(self) -> str:
        if getattr(self.source, "is_converted", False):
            return f"{self.length}-"
        size = len(self.source)
        # Each sampled row of a file costs a block, so there are fewer of them.
        samples = _IDENTITY_ROWS if self.source.block_rows is None else _IDENTITY_ROWS // 8
        rows = np.unique(np.linspace(0, size - 1, min(samples, size)).astype(np.int64))
        sample = self.source.read(rows)
        return f"{self.length}-{fingerprint((sample, self.shard))}"

    def checksum(self) -> str:
        count, index = self.shard or (1, 0)
        return self.source.checksum(slice(index, None, count))

    def functions(self) -> dict[str, Any]:
        """Returns what of the user's makes or changes the examples, by name."""
        return {"map": [each.fn for each in self.maps], **getattr(self.source, "parsing", {})}

    def description(self) -> str:
        return f"{self.source.name}, {counted(self.length, 'row', 'rows')}"

    @property
    def epoch_length(self) -> int | None:
        """The number of batches in an epoch, or None if batches run across the ends of epochs."""
        return None if self.span_epochs else dataclasses.replace(self, epochs=1).batches_from(0)

    def batches_from(self, position: int) -> int | None:
        """Returns how many batches follow `position`, or None if they never end."""
        size = self.batch_size or 1

        def batches_in(examples: int) -> int:
            return examples // size if self.drop_remainder else -(-examples // size)

        if not self.length or not (self.span_epochs or batches_in(self.length)):
            return 0
        if self.epochs is None:
            return None
        left = max(0, self.epochs * self.length - position)
        if self.span_epochs:
            return batches_in(left)
        return batches_in(left % self.length) + left // self.length * batches_in(self.length)

    def source_rows(self, seed: int, start: int, stop: int) -> np.ndarray:
        """Returns the numbers in the source of the examples from position `start` up to `stop`."""
        seed = seed if self.seed is None else self.seed
        length = self.length
        parts = []
        count, index = self.shard or (1, 0)
        for epoch in range(start // length, -(-stop // length)):
            first = epoch * length
            parts.append(self._order(seed, epoch).rows(max(start - first, 0), min(stop - first, length)))
        return np.concatenate(parts) * count + index

    def epochs_before(self, position: int) -> int:
        """Returns how many epochs are complete at `position`. A remainder that is dropped is not waited for."""
        epoch, offset = divmod(position, self.length or 1)
        size = self.batch_size or 1
        if not self.drop_remainder:
            return epoch
        if not self.span_epochs:
            return epoch + 1 if self.length - offset < size else epoch
        return self.epochs if self.epochs is not None and self.epochs * self.length - position < size else epoch

    def run(self, seed: int, position: int) -> Generator[PositionedBatch, None, None]:
        batches = self._read(seed if self.seed is None else self.seed, position)
        if self.threads > 1:
            batches = _in_threads((functools.partial(self._map, seed, item) for item in batches), self.threads)
        elif self.maps:
            batches = (self._map(seed, item) for item in batches)
        return _prefetched(batches, self.prefetch) if self.prefetch else batches

    def _read(self, seed: int, position: int) -> Generator[PositionedBatch, None, None]:
        """Reads a window of whole batches at a time, since slicing costs far less than gathering."""
        size = self.batch_size or 1
        length = self.length
        count, index = self.shard or (1, 0)
        order_of = functools.lru_cache(maxsize=1)(functools.partial(self._order, seed))
        while self.batches_from(position) != 0:
            epoch, offset = divmod(position, length)
            wanted = max(size, (order_of(epoch).window_end(offset) - offset) // size * size)
            if not self.span_epochs:
                left = length - offset
                if self.drop_remainder and left < size:
                    position += left
                    continue
                wanted = left if left - wanted < size else wanted
            elif self.epochs is not None:
                wanted = min(wanted, self.epochs * length - position)
            if self.drop_remainder:
                wanted -= wanted % size

            parts = []
            missing = wanted
            while missing:
                parts.append(order_of(epoch).rows(offset, min(offset + missing, length)))
                epoch += 1
                offset = 0
                missing -= len(parts[-1])
            yield from self._read_window(np.concatenate(parts) * count + index, position)
            position += wanted

    def _read_window(self, numbers: np.ndarray, position: int) -> Iterator[PositionedBatch]:
        bounds = [*range(0, len(numbers), self.batch_size or 1), len(numbers)]
        kept = bounds
        if self.row_slice:
            parts = [numbers[start:stop][self.row_slice(stop - start)] for start, stop in pairwise(bounds)]
            numbers = np.concatenate(parts)
            kept = [0, *accumulate(map(len, parts))]
        window = Window(self.source.read(numbers), kept)
        if len(bounds) == 2:  # A lone batch keeps arrays of its own, which a back end need not copy.
            yield PositionedBatch(position, position + bounds[1], window.rows)
            return
        features, labels = window.rows
        for index, rows in enumerate(starmap(slice, pairwise(kept))):
            batch = select(features, rows), select(labels, rows)
            yield PositionedBatch(position + bounds[index], position + bounds[index + 1], batch, (window, index))

    def _order(self, seed: int, epoch: int) -> Order:
        window_rows = self.source.window_rows
        block_rows = self.source.block_rows
        if not self.shuffle:
            return Order(self.length, min(window_rows, _IN_ORDER_ROWS))
        if block_rows is None:
            return FullShuffle(self.length, window_rows, seed, epoch)
        count = self.shard[0] if self.shard else 1
        return BlockShuffle(self.length, window_rows, max(1, block_rows // count), seed, epoch)

    def _map(self, seed: int, item: PositionedBatch) -> PositionedBatch:
        def apply(number: int, position: int, batch: Batch) -> Batch:
            fn, random, _ = self.maps[number]
            if not random:
                return normalise(fn(*batch))
            return normalise(fn(*batch, _generator(seed, _MAP, number, *(self.shard or ()), position)))

        start, stop, batch, _ = item
        for number, step in enumerate(self.maps):
            if step.per_example:
                batch = stack([apply(number, start + row, select(batch, row)) for row in range(stop - start)])
            else:
                batch = apply(number, start, batch)
        return PositionedBatch(start, stop, batch)


def _generator(seed: int, *key: int) -> np.random.Generator:
    """Returns a generator that shares nothing with those of other keys, or with the model's."""
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=(0xDA7A, *key)))


def _in_threads(jobs: Iterator[Callable[[], T]], threads: int, depth: int = 0) -> Generator[T, None, None]:
    """Yields the jobs' results in the jobs' order. An exception is raised after the results before it."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="estimator-input")
    pending: deque[Future[T]] = deque()
    try:
        while True:
            try:
                pending.append(pool.submit(next(jobs)))
            except Exception as error:
                while pending:
                    yield pending.popleft().result()
                if isinstance(error, StopIteration):
                    return
                raise
            if len(pending) > (depth or threads):
                yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _prefetched(batches: Iterator[PositionedBatch], depth: int) -> Generator[PositionedBatch, None, None]:
    """Makes up to `depth` batches in a thread before they are asked for."""
    fetches = iter(lambda: functools.partial(next, batches, None), None)
    for item in _in_threads(fetches, 1, depth):
        if item is None:
            return
        yield item
