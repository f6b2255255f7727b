"""One pass over a DataLoader, which can begin at any batch and does not depend on the workers that load it.

A shallow copy of the loader does the work, with its sampler wrapped. The sampler draws the keys of each batch under
that batch's seed, and a worker gets the generators' state with the keys. So resuming only has to skip keys. If the
dataset has a state of its own, each worker sends it along with every batch.
"""

import collections
import contextlib
import copy
import itertools
import operator
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from estimator.data import loader_workers as workers
from estimator.data.attributes import generators_in, set_states, states_of
from estimator.data.batches import fingerprint
from estimator.data.containers import is_loader
from estimator.data.loaders import has_partial_state, has_state, stateful_datasets

# The persistent workers of each loader between its passes: their iterator and their WorkerInit.
idle_workers: weakref.WeakKeyDictionary[Any, tuple[Any, workers.WorkerInit]] = weakref.WeakKeyDictionary()


def is_standard(loader: Any) -> bool:
    """Tells whether `loader` is sure to yield just the batches that its sampler lists, in that order."""
    if not is_loader(loader) or not getattr(loader, "in_order", True) or getattr(loader, "next_iter_state", None):
        return False
    data = sys.modules["torch.utils.data"]
    methods = [getattr(loader, name) for name in ("__iter__", "_get_iterator", "state_dict") if hasattr(loader, name)]
    is_theirs = all(str(method.__module__).startswith(("torch.", "torchdata.")) for method in methods)
    return is_theirs and not isinstance(loader.dataset, data.IterDataPipe)


class LoaderPass:
    """An iterator over a standard DataLoader. `restore`, `load_state` and `skip` come before `iter`.

    Args:
        epoch: What `set_epoch` was given, for the copies of the dataset in persistent workers, or else -1.
        seed_batch: Seeds the global generators for the batch of this number.

    Attributes:
        marks: What a position holds of the pass's start.
        can_skip: Whether each batch follows from its keys and its seed alone.
        reads_as_loader: Whether iterating the loader itself would give the same batches.
    """

    def __init__(self, loader: Any, epoch: int, seed_batch: Callable[[int], object]) -> None:
        torch = sys.modules["torch"]
        self._loader = loader
        self._epoch = epoch
        self._seed_batch = seed_batch
        self._earlier_seed = torch.initial_seed()
        self.is_indexed = not isinstance(loader.dataset, torch.utils.data.IterableDataset)
        keeps_state = stateful_datasets(loader.dataset) or (has_state(loader) and not self.is_indexed)
        self._keeps_state = bool(keeps_state) and not has_partial_state(loader.dataset)
        self.can_skip = self.is_indexed and not keeps_state

        # Generators that decide the order carry on from pass to pass. Those that make examples are seeded by batch.
        makers = generators_in((loader.dataset, loader.collate_fn))
        samplers = generators_in((loader.sampler, loader.batch_sampler), skip=loader.dataset)
        self._carried = samplers if self.is_indexed else makers
        self._seeded = makers if self.is_indexed else {}
        seeds = {path: fingerprint(state) for path, state in states_of(self._seeded).items()}
        self.marks: Mapping[str, Any] = {"generators": states_of(self._carried), "seeds": seeds}
        self.reads_as_loader = not (loader.num_workers or self._seeded or has_state(loader))

        self._iterator: Any = None
        self._keys: _Keys | None = None
        self._number = 0  # Of the next batch.
        self._saved: Mapping[str, Any] = {"sampler": None, "fetchers": [], "turn": 0}
        self._reported: dict[int, bytes] = {}
        self._turn = 0  # The worker whose batch is next.
        self._states_before: Mapping[str, bytes] = {}

    def __iter__(self) -> "LoaderPass":
        if self._iterator is None:
            self._iterator = self._open()
        return self

    def __next__(self) -> Any:
        try:
            batch = self._next_reported() if self._keeps_state and self._loader.num_workers else next(self._iterator)
        finally:
            set_states(self._seeded, self._states_before)  # As if a worker had drawn from its own copies.
            self._states_before = {}
        self._number += 1
        return batch

    def _next_reported(self) -> Any:
        while True:
            worker, state, batches = next(self._iterator)
            self._reported.setdefault(worker, state)
            if batches:
                self._reported[worker] = state
                self._turn = worker + 1
                return batches[0]

    def close(self) -> None:
        if self._loader.persistent_workers and self._iterator is not None:
            idle_workers[self._loader] = self._iterator, self._worker_init
        if self._keys:
            self._keys.close()

    def _open(self) -> Iterator[Any]:
        torch = sys.modules["torch"]
        loader = self._loader
        twin = copy.copy(loader)
        if has_state(loader):
            twin.__class__ = torch.utils.data.DataLoader  # The pass keeps all that a StatefulDataLoader would.
        keys = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if self.is_indexed:
            keys = self._keys = _Keys(loader, keys, self._seed_batch, self._task)

        # Every pass draws one seed, which torch does only if it starts workers or has none.
        generator = loader.generator or torch.default_generator
        twin.generator = generator.clone_state()
        seed = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator).item()
        if self._keys:
            self._keys.go_to(self._number, self._saved["sampler"])
        if self._keeps_state and loader.num_workers:  # One round gets every worker's state. The rest finds the turn.
            keys = itertools.chain([workers.NO_BATCH] * (loader.num_workers + self._saved["turn"]), keys)
            vars(twin)["_IterableDataset_len_called"] = None
        vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = keys  # It refuses `setattr`.
        return self._open_workers(twin, keys, seed) if loader.num_workers else self._open_here(twin)

    def _open_here(self, twin: Any) -> Iterator[Any]:
        for state in self._saved["fetchers"]:
            workers.restore_datasets(twin.dataset, state)
        iterator = iter(twin)
        for state in self._saved["fetchers"]:
            workers.restore_fetcher(vars(iterator)["_dataset_fetcher"], self._carried, state)
        return iterator

    def _open_workers(self, twin: Any, keys: Any, seed: int) -> Iterator[Any]:
        saved = self._saved["fetchers"]
        self._reported = dict(enumerate(map(pickle.dumps, saved)))
        if twin.persistent_workers:
            vars(self._loader)["_iterator"] = None  # Workers that the user has started would only stand idle.
        iterator, init = idle_workers.pop(self._loader, (None, None))
        if init is None or saved:
            iterator = None
            init = workers.WorkerInit(twin, self._epoch, saved, reports=self._keeps_state)
        else:
            vars(iterator)["_index_sampler"] = keys
        init.shared[0] = self._epoch
        init.shared[1] = seed
        self._worker_init = init
        vars(twin).update(_iterator=iterator, worker_init_fn=init)
        return iter(twin)

    def _task(self, number: int, keys: Any) -> Any:
        """Returns what the fetcher gets for a batch whose keys have just been drawn."""
        seed = sys.modules["torch"].initial_seed()
        seeds = self.marks["seeds"] | {"": (seed, self._epoch, number)}
        if self._loader.num_workers:
            states = {} if seed == self._earlier_seed else states_of(workers.global_generators())
            return workers.Task(keys, states, seeds)
        self._states_before = states_of(self._seeded)
        workers.reseed_all(self._seeded, seeds)
        return keys

    # Resuming.

    @property
    def order(self) -> str | None:
        """A fingerprint of the keys of the first batch, once they have been drawn."""
        return self._keys.order if self._keys else None

    def restore(self, marks: Mapping[str, Any]) -> None:
        self.marks = marks
        set_states(self._carried, marks["generators"])

    def skip(self, batches: int) -> None:
        self._number = batches

    def state_dict(self) -> dict[str, Any] | None:
        """Returns the state that the sampler and the dataset keep, or None if there is none to resume through."""
        fetchers = list(map(pickle.loads, self._reported.values()))
        if self._keeps_state and not self._loader.num_workers:
            fetchers = [workers.fetcher_state(vars(self._iterator)["_dataset_fetcher"], self._carried)]
        sampler = self._keys.state_after(self._number - 1) if self._keys else None
        is_known = sampler if self.can_skip else fetchers and all(fetchers)
        return {"sampler": sampler, "fetchers": fetchers, "turn": self._turn} if is_known else None

    def load_state(self, state: Mapping[str, Any], batches: int) -> bool:
        """Tells whether the state fits. That of another number of workers does not."""
        workers_then = len(state["fetchers"]) if state["turn"] else 0
        fits = self.can_skip or (state["fetchers"] and workers_then == self._loader.num_workers)
        if fits:
            self._saved = state
            self._turn = state["turn"]
            self.skip(batches)
        return bool(fits)

    def origins(self, number: int) -> list[str] | None:
        """Returns the labels of this batch's examples, unless their keys are something other than indices."""
        keys: Any = dict(self._keys.latest).get(number) if self._keys else None
        try:
            return [f"index {operator.index(key)}" for key in keys] if hasattr(keys, "__len__") else None
        except TypeError:
            return None


class _Keys:
    """Iterates once over a sampler, each batch under its own seed, and remembers the batches that are read ahead."""

    def __init__(
        self, loader: Any, sampler: Any, seed_batch: Callable[[int], object], task: Callable[[int, Any], Any]
    ) -> None:
        self._sampler = sampler
        self._iterator = iter(sampler)
        self._seed_batch = seed_batch
        self._task: Any = weakref.WeakMethod(task)  # In a cycle, the workers would wait for the garbage collector.
        self._reads_ahead = loader.num_workers > 0
        self._number = 0
        self.order: str | None = None
        kept = loader.num_workers * (loader.prefetch_factor or 0) + 1
        self.latest: collections.deque[tuple[int, Any]] = collections.deque(maxlen=kept)
        self._states: collections.deque[tuple[int, Any]] = collections.deque(maxlen=kept)
        # Only in a StatefulDataLoader is a sampler's state known to hold its place. The batches that torchdata makes
        # always have a state, which is only their count unless the sampler within has one.
        inner = getattr(self._iterator, "sampler", sampler), getattr(self._iterator, "sampler_iter", self._iterator)
        self._has_state = has_state(loader) and any(map(has_state, inner))

    def __iter__(self) -> "_Keys":
        return self

    def __next__(self) -> Any:
        if self._reads_ahead:  # Otherwise the cursor has just done it.
            self._seed_batch(self._number)
        return self._task()(self._number, self._draw())

    def _draw(self) -> Any:
        keys = next(self._iterator)
        self.order = self.order or fingerprint(keys)
        self.latest.append((self._number, keys))
        if self._has_state:
            states = [each.state_dict() if has_state(each) else None for each in (self._sampler, self._iterator)]
            self._states.append((self._number, [self.order, *copy.deepcopy(states)]))
        self._number += 1
        return keys

    def state_after(self, number: int) -> list[Any] | None:
        return dict(self._states).get(number)

    def go_to(self, number: int, state: list[Any] | None) -> None:
        if state and self._has_state:
            self.order, sampler_state, iterator_state = state
            if sampler_state is not None:
                self._sampler.load_state_dict(sampler_state)
                self._iterator = iter(self._sampler)
            if iterator_state is not None:
                self._iterator.load_state_dict(iterator_state)
            self._number = number
        with contextlib.suppress(StopIteration):
            while self._number < number:
                self._seed_batch(self._number)
                self._draw()

    def close(self) -> None:
        """Idle workers still hold this, and it must not keep the model alive."""
        vars(self).clear()
