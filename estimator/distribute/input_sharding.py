"""How an input is divided among workers.

If all of them see the same input, each takes its rows of every batch. The batches are then those of one process, the
position is the same everywhere, and the number of workers may change between runs. If their inputs differ, as after
`Dataset.shard`, each takes whole batches of its own input, and an epoch lasts until the slowest has finished its own.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from estimator.data import Cursor, count_rows
from estimator.data.batches import Batch, fingerprint, part_of
from estimator.data.checksum import derive
from estimator.data.cursor import DatasetCursor, peek_or_none
from estimator.data.iterables import IterableCursor
from estimator.data.origins import origins
from estimator.distribute.base import Distribution
from estimator.distribute.virtual import VirtualWorkers
from estimator.errors import ConfigError, EndOfInput

_log = logging.getLogger(__name__)


class ShardedCursor:
    """A Cursor over one worker's part of an input. It ends for all workers at once, and only when all of it is used.

    A worker without rows for a step gets a dummy batch and is marked `idle`, as it must still join the all-reduce.
    """

    def __init__(self, cursor: Cursor, distribution: Distribution) -> None:
        self._cursor = cursor
        self._distribution = distribution
        self._dummy_batch = peek_or_none(self._cursor) or ({}, None)  # The first batch, so a resumed run has the same.
        signature = cursor.identity or fingerprint(self._dummy_batch)
        own = [signature, cursor.identity, cursor.endless, cursor.checksum]
        signatures, identities, endless, checksums = zip(*distribution.gather(own, "open the input"), strict=True)
        look_alike = len(set(signatures)) == len(set(endless)) == 1
        same_content = len(set(checksums)) == 1
        if isinstance(cursor, IterableCursor) and not cursor.content.is_portable:
            same_content = True  # The first batch must decide alone.
        self._same_input = look_alike and same_content
        self.identity = cursor.identity if look_alike else _combined(identities)
        self.checksum = cursor.checksum if len(set(checksums)) == 1 else _combined(checksums)
        self.description = cursor.description if same_content else f"{cursor.description} on worker {distribution.rank}"
        self.split = cursor.split
        self.epoch_length = cursor.epoch_length
        self.endless = any(endless)
        if isinstance(distribution, VirtualWorkers) and not self._same_input:
            raise ConfigError(
                f"virtual_workers needs the same input in every process, but theirs differ ({self.description}). It "
                "divides each batch by itself, so remove Dataset.shard or the DistributedSampler, seed any shuffling "
                "of your own, and give every machine the same copy of the data."
            )
        if look_alike and not same_content and distribution.rank == 0:
            _log.warning(
                "The workers' inputs (%s) are alike but not equal, so each worker reads all of its own. "
                "If they are meant to share one input, give every machine the same copy of it.",
                cursor.description,
            )
        self._any_has_batch: bool | None = None
        self._agreed_epoch = 0
        self._is_used_up = False

    @property
    def remaining(self) -> int | None:
        return self._cursor.remaining

    @property
    def epoch(self) -> int:
        return self._cursor.epoch if self._same_input else self._agreed_epoch

    def epochs_done(self) -> int:
        """All workers must call it."""
        done = self._cursor.epochs_done()
        if self._same_input:
            return done
        counts = not self._is_used_up
        if self._distribution.any(counts and done <= self._agreed_epoch, "finish an epoch"):
            return self._agreed_epoch
        everyone = self._distribution.gather((counts, done), "finish an epoch")
        return min((done for counts, done in everyone if counts), default=self._agreed_epoch)

    def peek(self) -> Batch:
        """Before the first `take`, returns a whole batch to build a model from. All workers must call it."""
        if self._same_input:
            return self._cursor.peek()
        batch = peek_or_none(self._cursor)
        if self._any_has_batch is None:
            self._is_used_up = batch is None
            self._any_has_batch = self._agree_on_epoch(None if batch is None else self._cursor.epoch)
        if not self._any_has_batch:
            raise EndOfInput
        return batch or self._dummy_batch

    def take(self) -> Batch:
        distribution = self._distribution
        self._any_has_batch = None
        if not self._same_input:
            distribution.idle = peek_or_none(self._cursor) is None
            return self._dummy_batch if distribution.idle else self._cursor.take()
        if isinstance(self._cursor, DatasetCursor):
            rows, batch = self._cursor.take_part(self._own_rows)
        else:
            rows, batch = part_of(self._cursor.take(), self._own_rows)
        distribution.idle = distribution.rank >= self._active_workers(rows)
        return batch

    def own_origins(self) -> list[str] | None:
        """Returns `origins` for the rows that `take` will give this worker. A dummy batch has none."""
        if peek_or_none(self._cursor) is None:
            return []
        if not self._same_input:
            return origins(self._cursor)
        return origins(self._cursor, functools.partial(self._rows_of, self._distribution.rank))

    def functions(self) -> dict[str, Any]:
        return self._cursor.functions()

    def settings(self) -> dict[str, Any]:
        return self._cursor.settings()

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._any_has_batch = None
        self._agreed_epoch = 0
        self._cursor.load_state_dict(state)

    def close(self) -> None:
        self._cursor.close()

    def _agree_on_epoch(self, own: int | None) -> bool:
        """Moves on to the earliest epoch in which any worker has a batch. Returns False if none has one."""
        if self._distribution.any(own is not None and own <= self._agreed_epoch, "read a batch"):
            return True
        epochs = [epoch for epoch in self._distribution.gather(own, "begin an epoch") if epoch is not None]
        self._agreed_epoch = min(epochs, default=self._agreed_epoch)
        return bool(epochs)

    def _own_rows(self, rows: int) -> slice:
        """Returns this worker's slice of a batch. An idle worker gets the whole batch as its dummy."""
        rank = self._distribution.rank
        return self._rows_of(rank, rows) if rank < self._active_workers(rows) else slice(None)

    def _rows_of(self, worker: int, rows: int) -> slice:
        """Returns a worker's slice of a batch, which is empty if it is idle."""
        active = self._active_workers(rows)
        return slice(*(min(rows, -(-rows * each // active)) for each in (worker, worker + 1)))

    def _active_workers(self, rows: int) -> int:
        """Counts the workers that get rows. A short last batch goes to fewer, as batch norm fails on a single row."""
        workers = self._distribution.num_workers
        if rows >= 2 * workers:
            return workers
        least = 2 if count_rows(*self._dummy_batch) >= 2 * workers else 1
        return max(1, min(workers, rows // least))


class VirtualCursor(ShardedCursor):
    """A ShardedCursor that divides each batch among virtual workers. A step reads it with `take_parts`."""

    def take_parts(self) -> dict[int, Batch]:
        """Takes a batch, and returns the rows of each of this process's virtual workers that has any."""
        cursor = self._cursor
        if isinstance(cursor, DatasetCursor) and not cursor.has_maps:
            rows, batch = cursor.take_part(self._own_rows)
            skipped = self._own_rows(rows).start or 0
        else:  # Cut only once, since in a part a list of arrays may happen to look like a list of rows.
            batch = cursor.take()
            rows = count_rows(*batch)
            skipped = 0

        def part(worker: int) -> Batch:
            place = self._rows_of(worker, rows)
            return part_of(batch, lambda _: slice(place.start - skipped, place.stop - skipped))[1]

        active = self._active_workers(rows)
        return {worker: part(worker) for worker in self._distribution.own_workers if worker < active}

    def origins_of_parts(self) -> dict[int, list[str] | None]:
        """Returns `origins` for what `take_parts` will return."""
        own = self._distribution.own_workers
        return {each: origins(self._cursor, functools.partial(self._rows_of, each)) for each in own}

    def _own_rows(self, rows: int) -> slice:
        """Returns the rows of all this process's virtual workers, or the whole batch if they have none."""
        own = self._distribution.own_workers
        start = self._rows_of(own[0], rows).start
        stop = self._rows_of(own[-1], rows).stop
        return slice(start, stop) if start < stop else slice(None)


def _combined(hashes: Sequence[str | None]) -> str | None:
    return derive(fingerprint, hashes) if all(hashes) else None
