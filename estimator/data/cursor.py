"""A place in an input that can be saved and found again."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from estimator.data.batches import Batch, part_of
from estimator.data.dataset import Dataset, InputFn, plan_of
from estimator.data.iterables import IterableCursor
from estimator.data.plan import PlacedBatch, Plan
from estimator.errors import ConfigError, EndOfInput, check_count

_log = logging.getLogger(__name__)


class Cursor(Protocol):
    @property
    def identity(self) -> str | None:
        """Stands for the examples, whatever their path, batch size or epochs. None if they cannot be recognised."""

    @property
    def endless(self) -> bool:
        """Whether the input is known never to end."""

    @property
    def remaining(self) -> int | None:
        """The number of batches not yet taken, or None if it is unknown or endless."""

    def peek(self) -> Batch:
        """Returns the batch that `take` will return, without moving the saved position. Raises EndOfInput."""

    def take(self) -> Batch:
        """Returns the next batch and moves past it. Raises EndOfInput."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def close(self) -> None:
        """Ends any reading ahead. The position can still be saved."""


def open_cursor(
    input_fn: InputFn,
    *,
    seed: int,
    num_epochs: int | None = 1,
    before_fetch: Callable[[int, int], object] | None = None,
) -> Cursor:
    """Returns a cursor at the start of `num_epochs` passes over `input_fn()` (None: passes without end).

    `before_fetch(epoch, index)` runs before each epoch is opened (index -1) and before each batch is asked of an
    iterable other than a Dataset, in a replay too. That is the moment to seed a global generator that the input uses.
    """
    if num_epochs is not None:
        num_epochs = check_count("num_epochs", num_epochs)
    if before_fetch:
        before_fetch(0, -1)
    batches = input_fn()
    if not isinstance(batches, Dataset):
        return IterableCursor(input_fn, batches, num_epochs, before_fetch)
    if batches.batches is None and num_epochs not in (1, None):
        raise ConfigError(
            f"num_epochs is {num_epochs}, but the input repeats without end, so its first pass would never finish. "
            "Give the input an end, or limit the run by max_steps."
        )
    plan = plan_of(batches.repeat(num_epochs))
    if plan.batch_size is None:
        raise ConfigError("The Dataset yields single examples, but a model takes batches. Add .batch(size).")
    return DatasetCursor(plan, seed)


class DatasetCursor:
    def __init__(self, plan: Plan, seed: int) -> None:
        self._plan, self._seed = plan, seed
        self._position = 0
        self._pieces = plan.run(seed, 0)
        self._next: PlacedBatch | None = None

    @functools.cached_property
    def identity(self) -> str:
        return self._plan.identity()

    @property
    def endless(self) -> bool:
        return self.remaining is None

    @property
    def remaining(self) -> int | None:
        return self._plan.batches_from(self._position)

    def peek(self) -> Batch:
        return (self._next or self._fetch()).batch

    def take(self) -> Batch:
        _, self._position, batch = self._next or self._fetch()
        self._next = None
        return batch

    def take_part(self, part: Callable[[int], slice]) -> tuple[int, Batch]:
        """Takes a batch. Returns its size, and the rows `part(size)`, which from then on are the only ones read."""
        start, stop, batch = self._next or self._fetch()
        self.take()
        if self._plan.part:
            return stop - start, batch
        if not self._plan.maps:  # A map may look at the whole batch.
            self._plan = dataclasses.replace(self._plan, part=part)
            self.close()
        return part_of(batch, part)

    def state_dict(self) -> dict[str, Any]:
        epoch, offset = divmod(self._position, self._plan.length or 1)
        return {"epoch": epoch, "offset": offset, "batch_size": self._plan.batch_size, "num_epochs": self._plan.epochs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._position = state["epoch"] * self._plan.length + state["offset"]
        self.close()
        now = self.state_dict()
        for name in ("batch_size", "num_epochs"):
            if state[name] != now[name]:
                _log.info(
                    "The input's %s changed from %s to %s. It continues after example %d of epoch %d.",
                    *(name, state[name], now[name], state["offset"], state["epoch"] + 1),
                )

    def close(self) -> None:
        self._pieces.close()
        self._pieces, self._next = self._plan.run(self._seed, self._position), None  # Idle until it is asked.

    def _fetch(self) -> PlacedBatch:
        try:
            self._next = next(self._pieces)
        except StopIteration:
            raise EndOfInput from None
        except BaseException:
            self.close()  # A generator that has failed is finished, which the next call would take for the end.
            raise
        return self._next
