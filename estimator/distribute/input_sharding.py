"""How an input is divided among workers.

If all of them see the same input, each takes its rows of every batch. The batches are then those of one process, the
position is the same everywhere, and the number of workers may change between runs. If their inputs differ, as after
`Dataset.shard`, each takes its own whole.
"""

from collections.abc import Mapping
from typing import Any

from estimator.data import Cursor, count_rows
from estimator.data.batches import Batch, fingerprint, part_of
from estimator.data.cursor import DatasetCursor
from estimator.distribute.base import Distribution
from estimator.errors import EndOfInput


class ShardedCursor:
    """A Cursor over one worker's part of an input. It ends for all workers at once, and only when all of it is used.

    A worker without rows for a step gets a stand-in batch, and is `idle`: it must still take part in the exchange.
    """

    def __init__(self, cursor: Cursor, distribution: Distribution) -> None:
        self._cursor, self._distribution = cursor, distribution
        self._dummy_batch = self._own_next() or ({}, None)  # The first batch, which a rerun finds again.
        mark = cursor.identity or fingerprint(self._dummy_batch)
        marks = distribution.gather([mark, cursor.identity, cursor.endless], "open the input")
        self._is_common = all(other == marks[0] for other in marks)
        identities = [identity for _, identity, _ in marks]
        self.identity = cursor.identity if self._is_common else fingerprint(identities) if all(identities) else None
        self.endless = any(endless for _, _, endless in marks)
        self._goes_on: bool | None = None

    @property
    def remaining(self) -> int | None:
        return self._cursor.remaining

    def peek(self) -> Batch:
        """Before the first `take`, returns a whole batch to build a model from. All workers must call it."""
        if self._is_common:
            return self._cursor.peek()
        batch = self._own_next()
        if self._goes_on is None:
            self._goes_on = self._distribution.any(batch is not None, "read a batch")
        if not self._goes_on:
            raise EndOfInput
        return batch or self._dummy_batch

    def take(self) -> Batch:
        distribution, self._goes_on = self._distribution, None
        if not self._is_common:
            distribution.idle = self._own_next() is None
            return self._dummy_batch if distribution.idle else self._cursor.take()
        if isinstance(self._cursor, DatasetCursor):
            rows, batch = self._cursor.take_part(self._own_rows)
        else:
            rows, batch = part_of(self._cursor.take(), self._own_rows)
        distribution.idle = distribution.rank >= self._takers(rows)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._goes_on = None
        self._cursor.load_state_dict(state)

    def close(self) -> None:
        self._cursor.close()

    def _own_rows(self, rows: int) -> slice:
        """For an idle worker, all of them stand in."""
        rank, takers = self._distribution.rank, self._takers(rows)
        return slice(-(-rows * rank // takers), -(-rows * (rank + 1) // takers)) if rank < takers else slice(None)

    def _takers(self, rows: int) -> int:
        """Batch norm refuses a lone row, so where full batches give each worker two, a short one goes to fewer."""
        workers = self._distribution.num_replicas
        if rows >= 2 * workers:
            return workers
        least = 2 if count_rows(self._dummy_batch[0]) >= 2 * workers else 1
        return max(1, min(workers, rows // least))

    def _own_next(self) -> Batch | None:
        try:
            return self._cursor.peek()
        except EndOfInput:
            return None
