"""The `dataset_fn` that `fit` hands to `make_step`."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, cast

from estimator.data import Cursor, open_cursor
from estimator.data.batches import Batch, normalise, own_labels
from estimator.data.cursor import DatasetCursor
from estimator.data.iterables import OpenHook
from estimator.data.loaders import with_set_epoch
from estimator.distribute import Distribution, VirtualWorkers
from estimator.distribute.input_sharding import ShardedCursor, VirtualCursor
from estimator.errors import DataError, EndOfInput
from estimator.model.row_wise import WindowTransform


def unchanged(features: Any, labels: Any) -> Batch:
    return features, labels


class VirtualBatch(tuple[Any, Any]):
    """The features and labels of one virtual worker."""

    worker: int


def worker_of(batch: Batch, default: int = 0) -> int:
    return batch.worker if isinstance(batch, VirtualBatch) else default


class Rewindable:
    """The input_fn that `prepare` gets. Batches that it reads can be put back, in case the input is one-shot."""

    def __init__(self, input_fn: Callable[[], Any]) -> None:
        self._input_fn = input_fn
        self._rewound: Iterator[Any] | None = None
        self._iterator: Iterator[Any] | None = None

    def __call__(self) -> Any:
        rewound = self._rewound
        self._rewound = None
        if rewound is not None:
            return rewound
        batches = self._input_fn()
        self._iterator = batches if isinstance(batches, Iterator) else None
        return batches

    def repeatable(self) -> Callable[[], Any]:
        """Returns the input_fn, unless it has only one iterator to give, of which no more may be used up."""
        if self._iterator is not None and self._input_fn() is self._iterator:
            raise DataError("The input can be read only once.")
        return self._input_fn

    def rewind(self, taken: list[Batch], rest: Iterator[Any]) -> None:
        self._rewound = itertools.chain((taken.pop(0) for _ in range(len(taken))), rest)


class EpochSetter:
    """Tells an iterable, its samplers and its datasets their epoch. `is_needed` says whether any has taken it."""

    is_needed = False

    def __call__(self, batches: Any, epoch: int) -> int:
        for part in with_set_epoch(batches):
            part.set_epoch(epoch)
            self.is_needed = True
        return epoch


class Feed:
    """An input_fn bound to a seed, a number of epochs and this worker's shard. Calling it yields the batches.

    Args:
        first_epoch: The number that `before_fetch` and `set_epoch` are given for the first pass.
        set_epoch: Gets an iterable other than a Dataset, and the epoch, before each pass over it.
        as_batch: Makes features and labels of each item of such an iterable.
    """

    def __init__(
        self,
        input_fn: Callable[[], Any],
        *,
        seed: int,
        num_epochs: int | None = 1,
        transform: Callable[[Any, Any], Batch] = unchanged,
        before_fetch: Callable[[int, int], None] | None = None,
        distribution: Distribution | None = None,
        first_epoch: int = 0,
        set_epoch: OpenHook | None = None,
        as_batch: Callable[[Any], Batch] = normalise,
    ) -> None:
        self.input_fn = input_fn
        self.seed = seed
        self.num_epochs = num_epochs
        self.transform = transform
        self.before_fetch = before_fetch
        self.first_epoch = first_epoch
        self._set_epoch = set_epoch
        self._as_batch = as_batch
        self.distribution = distribution or Distribution()
        self._unread: Cursor | None = None
        self._windows: tuple[DatasetCursor, WindowTransform] | None = None

    def __call__(self) -> Generator[Batch, None, None]:
        with contextlib.closing(self.open()) as cursor, contextlib.suppress(EndOfInput):
            while cursor.peek():  # The workers agree in `peek` on where the input ends.
                yield self.prepare(cursor.take())

    def own_batches(self, limit: int | None, *, dummies: bool = False) -> Generator[Batch, None, None]:
        """Yields this worker's rows of the first `limit` batches, and with `dummies` an idle worker's dummy batches."""
        with contextlib.closing(self.open()) as cursor, contextlib.suppress(EndOfInput):
            for index, _ in enumerate(itertools.islice(iter(cursor.peek, None), limit)):
                if isinstance(self.distribution, VirtualWorkers):
                    yield from self.virtual_batches(cursor, index)
                    continue
                batch = cursor.take()
                if dummies or not self.distribution.idle:
                    yield self.prepare(batch)

    def virtual_batches(self, cursor: Cursor, number: int) -> list[Batch]:
        """Takes a batch, and returns a VirtualBatch for each of this process's virtual workers that has rows in it.

        `number` counts the batches, and seeds the model's `transform`.
        """
        batches: list[Batch] = []
        for worker, part in cast(VirtualCursor, cursor).take_parts().items():
            if self.before_fetch:
                self.before_fetch(-1 - worker, number)  # No epoch is negative, so these seeds are not the input's.
            batch = VirtualBatch(self.prepare(part))
            batch.worker = worker
            batches.append(batch)
        return batches

    def prepare(self, batch: Batch) -> Batch:
        """Returns a batch as the model gets it. Labels that come among the features also stay there."""
        features, labels = batch = self._transform_in_window(batch) if self._windows else self.transform(*batch)
        return (features, own_labels(features)) if labels is None else batch

    def preview(self) -> Cursor:
        """Returns the cursor that the next `open` will return, so that peeking loses no batch of a one-shot input."""
        if self._unread is None:
            self._unread = self._open_cursor()
            if isinstance(self._unread, DatasetCursor) and hasattr(self.transform, "is_row_wise"):
                self._windows = self._unread, WindowTransform(self.transform)
            if isinstance(self.distribution, VirtualWorkers):
                self._unread = VirtualCursor(self._unread, self.distribution)
            elif self.distribution.num_replicas > 1:
                self._unread = ShardedCursor(self._unread, self.distribution)
        return self._unread

    def open(self) -> Cursor:
        cursor = self.preview()
        self._unread = None
        return cursor

    def close(self) -> None:
        if self._unread:
            self.open().close()

    def _transform_in_window(self, batch: Batch) -> Batch:
        assert self._windows
        cursor, transform = self._windows
        if (taken := cursor.last_taken) and taken.batch is batch and taken.place:
            return transform(batch, *taken.place)
        return self.transform(*batch)

    def _open_cursor(self) -> Cursor:
        first = self.first_epoch
        before_fetch = self.before_fetch
        set_epoch = self._set_epoch
        return open_cursor(
            self.input_fn,
            seed=self.seed,
            num_epochs=self.num_epochs,
            before_fetch=(lambda epoch, i: before_fetch(first + epoch, i)) if before_fetch and first else before_fetch,
            on_open=(lambda batches, epoch: set_epoch(batches, first + epoch)) if set_epoch else None,
            as_batch=self._as_batch,
        )
