"""A cursor is a checkpointable iterator over an input's batches."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from estimator.data.batches import Batch, normalise, part_of
from estimator.data.dataset import Dataset, InputFn
from estimator.data.iterables import FetchHook, IterableCursor, OpenHook
from estimator.data.spec import DatasetSpec, PositionedBatch
from estimator.data.table_split import TableSplit
from estimator.errors import ConfigError, EndOfInput, check_count


class Cursor(Protocol):
    @property
    def identity(self) -> str | None:
        """A fingerprint of the examples that ignores their path, batch size and epochs. None if there is none.

        It covers their number and a sample of them. Checkpoints hold it, so its value must never change.
        """

    @property
    def checksum(self) -> str | None:
        """A checksum of the content that ignores its path, file format, batch size, shuffling and epochs.

        That of a Dataset covers every row, before any `map`. That of another iterable covers what can be known without
        iterating it, and is None if that is nothing. It is computed when first asked for.
        """

    @property
    def description(self) -> str:
        """What messages call the input, such as "train.csv, 5,000 rows"."""

    @property
    def split(self) -> TableSplit | None:
        """The part of a table that the examples are from, if a reader's `split` has chosen one."""

    @property
    def endless(self) -> bool:
        """Whether the input is known never to end."""

    @property
    def remaining(self) -> int | None:
        """The number of batches not yet taken, or None if it is unknown or endless."""

    @property
    def epoch_length(self) -> int | None:
        """The number of batches in an epoch, or None if it is unknown."""

    @property
    def epoch(self) -> int:
        """The epoch, from 0, in which the batch that `peek` has just returned begins."""

    def functions(self) -> dict[str, Any]:
        """Returns what of the user's makes or changes the examples, by name: a `map`, a parser, a loader's parts."""

    def epochs_done(self) -> int:
        """Counts the epochs whose every batch has been taken. It may read ahead, but keeps the saved position."""

    def peek(self) -> Batch:
        """Returns the batch that `take` will return, without moving the saved position. Raises EndOfInput."""

    def take(self) -> Batch:
        """Returns the next batch and moves past it. Raises EndOfInput."""

    def settings(self) -> dict[str, Any]:
        """Returns the options that decide which examples each batch holds. Only Datasets and DataLoaders have any."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def close(self) -> None:
        """Ends any reading ahead. The position can still be saved."""


def open_cursor(
    input_fn: InputFn,
    *,
    seed: int,
    num_epochs: int | None = 1,
    before_fetch: FetchHook | None = None,
    on_open: OpenHook | None = None,
    as_batch: Callable[[Any], Batch] = normalise,
) -> Cursor:
    """Returns a cursor at the start of `num_epochs` passes over `input_fn()` (None: passes without end).

    `before_fetch(epoch, index)` runs before each epoch is opened (index -1) and before each batch is asked of an
    iterable other than a Dataset, in a replay too. That is the moment to seed a global generator that the input uses.
    `on_open(iterable, epoch)` runs before each pass over such an iterable, and `as_batch` on each of its items.
    """
    if num_epochs is not None:
        num_epochs = check_count("num_epochs", num_epochs)
    if before_fetch:
        before_fetch(0, -1)
    batches: Any = input_fn()
    if hasattr(batches, "open_cursor"):  # A back end reads it by itself.
        return batches.open_cursor()
    if not isinstance(batches, Dataset):
        return IterableCursor(input_fn, batches, num_epochs, before_fetch, on_open, as_batch)
    if batches.batches is None and num_epochs not in (1, None):
        raise ConfigError(
            f"num_epochs is {num_epochs}, but the input repeats without end, so its first pass would never finish. "
            "Give the input an end, or limit the run by max_steps."
        )
    spec = batches.repeat(num_epochs).spec
    if spec.batch_size is None:
        raise ConfigError("The Dataset yields single examples, but a model takes batches. Add .batch(size).")
    return DatasetCursor(spec, seed)


class DatasetCursor:
    def __init__(self, spec: DatasetSpec, seed: int) -> None:
        self._spec = spec
        self.split: TableSplit | None = getattr(spec.source, "split", None)
        self._seed = seed
        self._position = 0
        self._batches = spec.run(seed, 0)
        self._next: PositionedBatch | None = None
        self.last_taken: PositionedBatch | None = None

    @functools.cached_property
    def identity(self) -> str:
        return self._spec.identity()

    @functools.cached_property
    def checksum(self) -> str:
        return self._spec.checksum()

    @property
    def description(self) -> str:
        return self._spec.description()

    @property
    def endless(self) -> bool:
        return self.remaining is None

    @property
    def remaining(self) -> int | None:
        return self._spec.batches_from(self._position)

    @property
    def epoch_length(self) -> int | None:
        return self._spec.epoch_length

    @property
    def epoch(self) -> int:
        return (self._next.start if self._next else self._position) // (self._spec.length or 1)

    def epochs_done(self) -> int:
        return self._spec.epochs_before(self._position)

    def peek(self) -> Batch:
        return (self._next or self._fetch()).batch

    def take(self) -> Batch:
        taken = self._next or self._fetch()
        self.last_taken = taken
        self._position = taken.stop
        self._next = None
        return taken.batch

    def take_part(self, row_slice: Callable[[int], slice]) -> tuple[int, Batch]:
        """Takes a batch. Returns its size, and its rows `row_slice(size)`. Later calls read only those rows."""
        start, stop, batch, _ = self._next or self._fetch()
        self.take()
        if self._spec.row_slice:
            return stop - start, batch
        if not self._spec.maps:  # A map may look at the whole batch.
            self._spec = dataclasses.replace(self._spec, row_slice=row_slice)
            self.close()
        return part_of(batch, row_slice)

    @property
    def has_maps(self) -> bool:
        return bool(self._spec.maps)

    def next_rows(self) -> tuple[DatasetSpec, np.ndarray]:
        """Returns the spec, and the numbers in its source of all rows of the next batch. Raises EndOfInput."""
        start, stop, *_ = self._next or self._fetch()
        return self._spec, self._spec.source_rows(self._seed, start, stop)

    def settings(self) -> dict[str, Any]:
        spec = self._spec
        source = spec.source
        by_blocks = spec.shuffle and source.block_rows
        return {
            "batch_size": spec.batch_size,
            "num_epochs": spec.epochs,
            "shuffle": spec.shuffle,
            "shuffle_blocks": f"{source.block_rows} rows in windows of {source.window_rows}" if by_blocks else None,
            "seed": spec.seed,
            "drop_remainder": spec.drop_remainder,
        }

    def functions(self) -> dict[str, Any]:
        return self._spec.functions()

    def state_dict(self) -> dict[str, Any]:
        epoch, offset = divmod(self._position, self._spec.length or 1)
        return {"epoch": epoch, "offset": offset, "batch_size": self._spec.batch_size, "num_epochs": self._spec.epochs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._position = state["epoch"] * self._spec.length + state["offset"]
        self.close()

    def close(self) -> None:
        self._batches.close()
        self.last_taken = None
        # Lazy: reads nothing yet.
        self._batches = self._spec.run(self._seed, self._position)
        self._next = None

    def _fetch(self) -> PositionedBatch:
        try:
            self._next = next(self._batches)
        except StopIteration:
            raise EndOfInput from None
        except BaseException:
            self.close()  # A generator that has failed is finished, which the next call would take for the end.
            raise
        return self._next


def peek_or_none(cursor: Cursor) -> Batch | None:
    try:
        return cursor.peek()
    except EndOfInput:
        return None
