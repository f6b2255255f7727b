"""The cursor over iterables other than Dataset: lists, generators, DataLoaders.

They resume through their own state if they offer one, by skipping keys if they are a DataLoader over an indexed
dataset, and otherwise by reading the current epoch again.
"""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np

from estimator.data import carried
from estimator.data.attributes import set_state, state_of
from estimator.data.batches import Batch, check_index, fingerprint, has_index, normalise
from estimator.data.containers import is_data_frame, is_loader
from estimator.data.dataset import InputFn
from estimator.data.iterable_content import IterableContent
from estimator.data.loader_pass import LoaderPass, is_standard
from estimator.data.loaders import given_generator, has_partial_state, rewind, torch_generators, user_parts, why_inexact
from estimator.errors import ConfigError, EndOfInput
from monitors.progress_display import ProgressDisplay

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 1  # Reading again shows its progress once it has taken so long.
_CHECKED_BATCHES = 16  # For a third item that is no index, which a single small batch may not give away.
_AFTER_FETCH = 1 << 30  # Added to an index. What follows a fetch must not show whether a worker did the drawing.
_TENSOR = "$torch"
_END: Any = object()
_FIELDS = ("epoch", "index", "first_batch", "own", "generators", "generator", "loader", "order")

# The values of _FIELDS. One is made for every batch, and a plain tuple is cheapest.
_Position = tuple[int, int, str | None, Any, list[bytes], bytes | None, Any, str | None]
FetchHook = Callable[[int, int], object]  # See `open_cursor`.
OpenHook = Callable[[Any, int], int]


class _Epoch:
    """One pass over an iterable, which starts when it is first needed."""

    def __init__(self, batches: Any, number: int) -> None:
        single = isinstance(batches, tuple) and len(batches) == 2 and not isinstance(batches[0], tuple | list)
        iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if single or not iterable or isinstance(batches, Mapping) or is_data_frame(batches):
            raise ConfigError(
                f"input_fn must return an iterable of (features, labels) batches, not a {type(batches).__name__}. "
                "For a single batch, return [(features, labels)]."
            )
        self.batches = batches
        self.number = number
        self.fetched = 0
        self.is_over = False
        self.first_batch: str | None = None  # Its fingerprint, which shows whether a replay repeats the original.
        self._iterator: Iterator[Any] | None = None
        self.loader: LoaderPass | None = None  # It is iterated in place of a standard DataLoader.
        self.unstorable: str | None = None  # A type in its state that no checkpoint can hold.
        self._keeps_state = True  # Until it turns out not to.
        self._was_given_state = False
        # The initial state of a DataLoader's random generators.
        self.generators = [state_of(each) for each in torch_generators(batches)]

    def set_generators(self, states: list[bytes]) -> None:
        for generator, state in zip(torch_generators(self.batches), states, strict=False):
            set_state(generator, state)
        self.generators = states

    @property
    def iterator(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = iter(self.loader or self.batches)
        return self._iterator

    def position(self) -> _Position:
        if not (self._keeps_state or self.loader):
            return self.number, self.fetched, self.first_batch, None, self.generators, None, None, None
        own = self._own_state() if self._keeps_state and self.fetched else None
        generator = given_generator(self.batches) if own and hasattr(self.batches, "state_dict") else None
        generator_state = generator and state_of(generator)
        marks = self.loader and self.loader.marks
        order = self.loader.order if self.loader else None
        return self.number, self.fetched, self.first_batch, own, self.generators, generator_state, marks, order

    @functools.cached_property
    def has_partial_state(self) -> bool:
        return has_partial_state(self.batches)

    def _own_state(self) -> Any:
        """Returns a copy of the state that the input keeps itself, or None if it has none that can be stored."""
        getter = getattr(self.loader or self.batches, "state_dict", None)
        getter = getter or getattr(self._iterator, "state_dict", None) or getattr(self._iterator, "get_state", None)
        try:
            state = getter and _to_plain(getter())
        except _NotPlain as error:
            self.unstorable = str(error)
            return None
        self._keeps_state = state is not None and not self.has_partial_state
        return state if self._keeps_state else None

    def load_own_state(self, state: Any, index: int, generator_state: bytes | None) -> bool:
        """A StatefulDataLoader leaves its `generator` in another state than it had, which would show next epoch."""
        self._was_given_state = True
        if self.loader:
            is_loaded = self.loader.load_state(_from_plain(state), index)
        else:
            setter = getattr(self.batches, "load_state_dict", None)
            setter = setter or getattr(self.iterator, "load_state_dict", None)
            setter = setter or getattr(self.iterator, "set_state", None)
            is_loaded = setter is not None
            if setter:
                setter(_from_plain(state))
        if is_loaded and generator_state and (generator := given_generator(self.batches)):
            _ = self.iterator  # It applies the state only now.
            set_state(generator, generator_state)
        return is_loaded

    def why_inexact(self) -> str | None:
        if self.unstorable:
            return f"its state holds a value of type {self.unstorable}. Keep to arrays, numbers, lists and dicts"
        return None if self.loader else why_inexact(self.batches)

    def close(self) -> None:
        if self.loader:
            self.loader.close()
        self.loader = None
        stream = getattr(self.batches, "dataset", self.batches)
        if self._was_given_state and hasattr(stream, "_starting_state_dict"):
            stream.load_state_dict(None)  # Hugging Face's would start there in every later use.
        # A generator that the user made outside input_fn may be needed for a later call, so it stays open.
        if isinstance(self._iterator, Generator) and self._iterator is not self.batches:
            self._iterator.close()
        self.batches = ()
        self._iterator = None


class IterableCursor:
    identity = None
    split = None

    def __init__(
        self,
        input_fn: InputFn,
        batches: Iterable[Any],
        num_epochs: int | None,
        before_fetch: FetchHook | None,
        on_open: OpenHook | None,
        as_batch: Callable[[Any], Batch],
    ) -> None:
        self._as_batch = as_batch
        self._input_fn = input_fn
        self._num_epochs = num_epochs
        self._before_fetch = before_fetch
        self._on_open = on_open
        self.endless = num_epochs is None
        self._seeds_by_batch = True
        self._has_warned = False
        self._carried = carried.CarriedValues()
        self._start(batches, 0)
        self.content = IterableContent(batches)
        self.description = self.content.description
        self.epoch_length: int | None = None
        with contextlib.suppress(TypeError):
            self.epoch_length = len(batches)  # type: ignore[arg-type]
        _ = self._epoch.iterator  # Calls iter() now, while random generators are as `before_fetch` left them.
        self._next: Batch | None = None
        self._saved: _Position | None = None  # The position to save, if the iterator is elsewhere.
        self._must_seek = False
        self._failure: Exception | None = None

    @property
    def checksum(self) -> str | None:
        return self.content.checksum

    @property
    def remaining(self) -> int | None:
        epoch, index = self._saved[:2] if self._saved else (self._epoch.number, self._epoch.fetched)
        if self.epoch_length is None or self._num_epochs is None:
            return None
        return max(0, (self._num_epochs - epoch) * self.epoch_length - index)

    def peek(self) -> Batch:
        if self._next is None:
            self._saved = self._saved or self._epoch.position()
            self._next = self._fetch()
            if self._epoch.loader:
                self._carried.note_peek(self._epoch.batches)
        return self._next

    def take(self) -> Batch:
        batch = self._next or self._fetch()
        self._next = None
        self._saved = None
        return batch

    def last_origins(self) -> list[str] | None:
        """Returns the indices of a DataLoader's batch that was last peeked at or taken, as labels."""
        loader = self._epoch.loader
        return loader.origins(self._epoch.fetched - 1) if loader else None

    def functions(self) -> dict[str, Any]:
        loader = self._epoch.batches
        return user_parts(loader) if is_loader(loader) else {}

    def epochs_done(self) -> int:
        """Reads ahead, as no length can be trusted, but never into the next epoch, which may depend on this one's end.

        A failure waits for the step that needs the batch, so that the step before it can still be saved.
        """
        if self._next is None and not self._failure and not self._must_seek:
            self._saved = self._saved or self._epoch.position()
            try:
                batch = self._next_in_epoch()
                self._next = None if batch is _END else batch
            except Exception as error:
                self._failure = error
        return self.epoch + 1 if self._epoch.is_over else self.epoch

    def settings(self) -> dict[str, Any]:
        loader = self._epoch.batches
        if not is_loader(loader):
            return {}
        batcher = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        settings = {
            "batch_size": getattr(batcher, "batch_size", None),
            "drop_last": getattr(batcher, "drop_last", None),
            "dataset": type(loader.dataset).__name__,
            "generator": loader.generator and loader.generator.initial_seed(),
            "sampler": type(batcher.sampler).__name__ if hasattr(batcher, "sampler") else None,
        }
        if not (self._epoch.loader and self._epoch.loader.can_skip):  # The workers have a part in what it yields.
            settings["num_workers"] = loader.num_workers
        return settings

    def state_dict(self) -> dict[str, Any]:
        position = self._saved or self._epoch.position()
        if position[1] and not self._has_warned:
            self._has_warned = True
            if reason := self._epoch.why_inexact():
                _log.warning("The input (%s) may not resume exactly: %s.", self.description, reason)
        return dict(zip(_FIELDS, position, strict=True))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Only notes the position, so that a run with nothing left to do replays nothing."""
        now = self._saved or self._epoch.position()
        if state["epoch"] or state["index"] or any(now[:2]):
            self._saved = cast(_Position, tuple(map(state.get, _FIELDS)))
            self._next = None
            self._must_seek = True
            self._failure = None

    def close(self) -> None:
        self._saved = self._saved or self._epoch.position()
        self._next = None
        self._failure = ValueError("The input has been closed.")
        if not (self._epoch.number or self._epoch.fetched):  # It was only looked at, as before a restart.
            rewind(self._epoch.batches, self._epoch.generators)
        self._epoch.close()

    def _fetch(self) -> Batch:
        if self._failure:  # A generator that has failed is finished, which would look like the end of the input.
            raise self._failure
        try:
            if self._must_seek and self._saved:
                self._seek(*self._saved)
                self._must_seek = False
            while (batch := self._next_in_epoch()) is _END:
                self._start_next_epoch()
        except EndOfInput:
            raise
        except Exception as error:
            self._failure = error
            raise
        return batch

    def _next_in_epoch(self) -> Batch:
        epoch = self._epoch
        if epoch.is_over:
            return _END
        iterator = epoch.iterator
        before_fetch = None if type(epoch.batches) is list else self._before_fetch  # A list draws nothing.
        if before_fetch:
            before_fetch(epoch.number, epoch.fetched)
        if (item := next(iterator, _END)) is _END:
            epoch.is_over = True
            return _END
        # It may have been made elsewhere: by a worker, or earlier, for `prepare`.
        if before_fetch and (epoch.loader.is_indexed if epoch.loader else iterator is epoch.batches):
            before_fetch(epoch.number, _AFTER_FETCH + epoch.fetched)
        batch = self._as_batch(item)
        if not epoch.fetched:
            epoch.first_batch = fingerprint(batch)
        if epoch.fetched < _CHECKED_BATCHES and not epoch.number and self._as_batch is normalise and has_index(item):
            check_index(item)
        epoch.fetched += 1
        return batch

    def _start_next_epoch(self) -> None:
        number = self._epoch.number
        fetched = self._epoch.fetched
        if number and not fetched:
            raise ConfigError(
                f"Epoch {number + 1} is empty, since input_fn returned an iterator that was already used up. "
                "Create the iterator inside input_fn, so that each call starts anew."
            )
        if not fetched or self._is_past_end(number + 1):
            raise EndOfInput
        self._open(number + 1)

    def _is_past_end(self, epoch: int) -> bool:
        return self._num_epochs is not None and epoch >= self._num_epochs

    def _open(self, number: int) -> None:
        self._epoch.close()
        if self._before_fetch:
            self._before_fetch(number, -1)
        self._start(self._input_fn(), number)

    def _start(self, batches: Any, number: int) -> None:
        self._epoch = _Epoch(batches, number)
        self.epoch = number
        epoch = self._on_open(batches, number) if self._on_open else -1
        if self._seeds_by_batch and is_standard(batches):
            seed_batch = functools.partial(self._before_fetch or (lambda *_: None), number)
            loader = self._epoch.loader = LoaderPass(batches, epoch, seed_batch)
            loader.marks = {**loader.marks, "values": self._carried.changes(batches)}

    def _seek(
        self,
        number: int,
        index: int,
        first_batch: str | None,
        own: Any,
        generators: list[bytes],
        generator: bytes | None,
        marks: Any,
        order: str | None,
    ) -> None:
        if self._is_past_end(number):
            raise EndOfInput
        loader = self._epoch.loader
        if loader and index and not marks and not loader.reads_as_loader:
            self._seeds_by_batch = False  # The run began otherwise, and keeps its batches.
        if self._epoch.has_partial_state:
            own = None
        can_skip = self._seeds_by_batch and loader and loader.can_skip
        marks_now = loader.marks if loader and marks else None
        is_ahead = self._epoch.number != number or self._epoch.fetched > index
        is_other = (self._epoch.generators, marks_now) != (generators, marks) or (loader and not self._seeds_by_batch)
        set_by_others = self._carried.set_by_others(self._epoch.batches) if loader else {}
        # An iterator that can be read only once may have been peeked at, so it is reopened only if it has to be.
        if own is not None or can_skip or is_ahead or is_other:
            self._open(number)
            self._epoch.set_generators(generators)
            if self._epoch.loader and marks:
                self._epoch.loader.restore(marks)
                self._carried.restore(self._epoch.batches, marks.get("values", {}))

        epoch = self._epoch
        is_there = own is not None and epoch.load_own_state(own, index, generator)
        if not is_there and epoch.loader and epoch.loader.can_skip:
            epoch.loader.skip(index)
            is_there = True
        if is_there:
            epoch.fetched = index
            epoch.first_batch = first_batch
            _ = epoch.iterator
        else:
            self._read_again(index)
        if set_by_others:
            carried.assign(epoch.batches, set_by_others)
        is_same = first_batch in (None, epoch.first_batch) and order in (None, epoch.loader and epoch.loader.order)
        if index and (epoch.fetched != index or not is_same):
            _log.warning(
                "The input does not repeat the batches it gave before, so this run will differ from an uninterrupted "
                "one. If you did not change it, seed its randomness inside input_fn, or use a Dataset."
            )

    def _read_again(self, index: int) -> None:
        epoch = self._epoch
        quiet_until = time.monotonic() + _QUIET_SECONDS
        with ProgressDisplay(epoch.fetched, index) as display:
            while epoch.fetched < index and self._next_in_epoch() is not _END:
                if time.monotonic() > quiet_until and display.is_due():
                    line = f"Reading the input again up to where it stopped: batch {epoch.fetched:,} of {index:,}"
                    display.show(epoch.fetched, [line, "(an input with a state_dict goes there at once)"])


class _NotPlain(Exception):
    """A state holds an object that only pickle could store."""


def _to_plain(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str | bytes | np.generic):
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {_to_plain(key): _to_plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_to_plain(item) for item in value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return {_TENSOR: value.detach().cpu().numpy().copy()}
    raise _NotPlain(type(value).__name__)


def _from_plain(value: Any) -> Any:
    if isinstance(value, dict):
        if _TENSOR in value:
            return sys.modules["torch"].tensor(value[_TENSOR])
        return {key: _from_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_from_plain(item) for item in value)
    return value.copy() if isinstance(value, np.ndarray) else value
