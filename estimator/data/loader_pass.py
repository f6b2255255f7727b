"""One pass over a DataLoader, which can begin at any batch and does not depend on the workers that load it.

A shallow copy of the loader does the work, with its sampler wrapped. The sampler draws the keys of each batch under
that batch's seed, and a worker gets the generators' state with the keys. So resuming only has to skip keys.
"""

import collections
import contextlib
import copy
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from estimator.data.attributes import generators_in, set_state, state_of
from estimator.data.batches import fingerprint
from estimator.data.containers import is_loader
from estimator.data.loader_workers import ENDED, Task, WorkerInit, global_states, reseed_all
from estimator.data.loaders import has_state, parts_of

# The persistent workers of each loader between its passes: their iterator and their WorkerInit.
idle_workers: weakref.WeakKeyDictionary[Any, tuple[Any, WorkerInit]] = weakref.WeakKeyDictionary()


def is_standard(loader: Any) -> bool:
    """Tells whether `loader` is sure to yield just the batches that its sampler lists, in that order."""
    if not is_loader(loader) or not getattr(loader, "in_order", True) or getattr(loader, "next_iter_state", None):
        return False
    data = sys.modules["torch.utils.data"]
    methods = [getattr(loader, name) for name in ("__iter__", "_get_iterator", "state_dict") if hasattr(loader, name)]
    is_theirs = all(str(method.__module__).startswith(("torch.", "torchdata.")) for method in methods)
    return is_theirs and not isinstance(loader.dataset, data.IterDataPipe)


class LoaderPass:
    """An iterator over a standard DataLoader. `restore`, `load_state_dict` and `skip` come before `iter`.

    Args:
        epoch: What `set_epoch` was given, for the copies of the dataset in persistent workers, or else -1.
        seed_batch: Seeds the global generators for the batch of this number.

    Attributes:
        marks: What a position holds of the pass, beside the state that the input keeps itself.
    """

    def __init__(self, loader: Any, epoch: int, seed_batch: Callable[[int], object]) -> None:
        self._loader = loader
        self._epoch = epoch
        self._seed_batch = seed_batch
        self._earlier_seed = sys.modules["torch"].initial_seed()
        self._is_stateful = has_state(loader)
        self.is_indexed = not isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset)
        datasets = parts_of(loader.dataset) if self.is_indexed else [loader.dataset]
        self._with_state = list(filter(has_state, datasets))

        # Generators that decide the order carry on from pass to pass. Those that make examples are seeded by batch.
        makers = (loader.dataset, loader.collate_fn)
        samplers = (loader.sampler, loader.batch_sampler)
        self._carried = generators_in(samplers, skip=loader.dataset) if self.is_indexed else generators_in(makers)
        self._seeded = generators_in(makers) if self.is_indexed else {}
        self.marks: dict[str, Any] = {
            "generators": {path: state_of(each) for path, each in self._carried.items()},
            "seeds": {path: fingerprint(state_of(each)) for path, each in self._seeded.items()},
        }

        self._twin = copy.copy(loader)
        vars(self._twin).update(_iterator=None, _initial_iter_for_state_dict=False, snapshot_every_n_steps=1)
        self._iterator: Any = None
        self._keys: _Keys | None = None
        self._first = 0
        self._has_ended = False
        self._given = [0] * loader.num_workers
        self._states_before: list[tuple[Any, bytes]] = []

    def __iter__(self) -> "LoaderPass":
        if self._iterator is None:
            self._iterator = self._open()
        return self

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        try:
            batch = next(self._iterator)
        finally:
            while self._states_before:  # As if a worker had drawn from its own copies.
                set_state(*self._states_before.pop())
        if self._given and self._is_stateful:
            self._given[self._iterator._last_yielded_worker_id] += 1  # noqa: SLF001
        return batch

    def close(self) -> None:
        if self._loader.persistent_workers and self._iterator is not None:
            idle_workers[self._loader] = self._iterator, self._twin.worker_init_fn
        if self._keys:
            self._keys.close()

    def _open(self) -> Iterator[Any]:
        loader = self._loader
        twin = vars(self._twin)  # A DataLoader refuses `setattr`.
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        if self.is_indexed:
            read_ahead = loader.num_workers * (loader.prefetch_factor or 0)
            twin[name] = self._keys = _Keys(twin[name], read_ahead, self._seed_batch, self._task)

        # Every pass draws one seed, which torch does only if it starts workers or has none.
        torch = sys.modules["torch"]
        generator = loader.generator or torch.default_generator
        twin["generator"] = generator.clone_state()
        seed = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator).item()
        if self._keys:
            self._keys.skip_to(self._first)

        if loader.num_workers:
            if loader.persistent_workers:
                vars(loader)["_iterator"] = None  # Workers that the user has started would only stand idle.
            iterator, init = idle_workers.pop(loader, (None, None))
            if init is None or twin.get("next_iter_state") or len(init.shared) != 2 + loader.num_workers:
                iterator, init = None, WorkerInit(loader, self._epoch)
            else:
                vars(iterator)["_index_sampler"] = twin[name]
            init.shared[:] = torch.tensor([self._epoch, seed, *self._given])
            twin.update(_iterator=iterator, worker_init_fn=init)
        return iter(self._twin)

    def _task(self, number: int, keys: Any) -> Any:
        """Returns what the fetcher gets for a batch whose keys have just been drawn."""
        if not (self._given or self._seeded):
            return keys
        seed = sys.modules["torch"].initial_seed()
        seeds = self.marks["seeds"] | {"": (seed, self._epoch, number)}
        if self._given:
            return Task(keys, None if seed == self._earlier_seed else global_states(), seeds)
        self._states_before = [(each, state_of(each)) for each in self._seeded.values()]
        reseed_all(self._seeded, seeds)
        return keys

    # Resuming.

    @property
    def reads_as_loader(self) -> bool:
        """Whether iterating the loader itself would give the same batches."""
        return not (self._given or self._seeded or self._is_stateful or self._with_state)

    @property
    def order(self) -> str | None:
        """A fingerprint of the keys of the first batch, once they have been drawn."""
        return self._keys.order if self._keys else None

    @property
    def loses_state(self) -> bool:
        """Whether the dataset's state outlasts a pass in the workers, where no checkpoint can reach it."""
        return bool(self._with_state) and self._loader.persistent_workers and not self._is_stateful

    def restore(self, marks: Mapping[str, Any]) -> None:
        self.marks = dict(marks)
        for path in self._carried.keys() & marks["generators"].keys():
            set_state(self._carried[path], marks["generators"][path])

    @property
    def can_skip(self) -> bool:
        """Whether each batch follows from its keys and its seed alone."""
        return self.is_indexed and not self._with_state

    def skip(self, batches: int) -> None:
        self._first = batches

    def state_dict(self) -> dict[str, Any] | None:
        """Returns the state that the loader or its dataset keeps, or None if there is none within reach."""
        if self._is_stateful:
            state = self._twin.state_dict()
            given = self._given if self.is_indexed else _given_from_stream(state, self._given)
            return None if given is None else {"loader": state, "given": given}
        if self._given or not self._with_state:
            return None
        has_ended = self._has_ended or getattr(self._iterator._dataset_fetcher, "ended", False)  # noqa: SLF001
        return {"datasets": [each.state_dict() for each in self._with_state], "has_ended": has_ended}

    def load_state(self, state: Mapping[str, Any], batches: int) -> bool:
        """Tells whether the state fits. That of another kind of loader, or of other workers, does not."""
        if "loader" in state and self._is_stateful and len(state["given"]) == len(self._given):
            self._twin.load_state_dict(state["loader"])
            self._given = list(state["given"])
            return True
        if "datasets" in state and len(state["datasets"]) == len(self._with_state) and not self._given:
            for dataset, saved in zip(self._with_state, state["datasets"], strict=True):
                dataset.load_state_dict(saved)
            self._has_ended = state[
                "has_ended"
            ]  # A stream that ran out within a batch may have gone back to its start.
            self.skip(batches)
            return True
        return False

    def origins(self, number: int) -> list[str] | None:
        """Returns the labels of this batch's examples, unless their keys are something other than indices."""
        keys = dict(self._keys.latest).get(number) if self._keys else None
        try:
            return [f"index {operator.index(key)}" for key in keys] if hasattr(keys, "__len__") else None  # type: ignore[union-attr]
        except TypeError:
            return None


def _given_from_stream(state: Mapping[str, Any], given: list[int]) -> list[int] | None:
    """Marks the workers that have ended, or returns None if a StatefulDataLoader's state lacks that of its stream."""
    workers = state["_snapshot"]["_worker_snapshots"].values() if given else [state]
    if not any(each["dataset_state"] is not None or each["fetcher_state"]["dataset_iter_state"] for each in workers):
        return None
    ended = [each["fetcher_state"]["fetcher_ended"] for each in workers]
    return [ENDED if ended[worker] else count for worker, count in enumerate(given)]


class _Keys:
    """Iterates once over a sampler, each batch under its own seed. A StatefulDataLoader saves its `state_dict`."""

    def __init__(
        self, sampler: Any, read_ahead: int, seed_batch: Callable[[int], object], task: Callable[[int, Any], Any]
    ) -> None:
        self._sampler = sampler
        self._iterator = iter(sampler)
        self._seed_batch = seed_batch
        self._task = weakref.WeakMethod(task)  # In a cycle, the workers would wait for the garbage collector.
        self._number = 0
        self.order: str | None = None
        self.latest: collections.deque[tuple[int, Any]] = collections.deque(maxlen=read_ahead + 1)

    def __iter__(self) -> "_Keys":
        return self

    def __next__(self) -> Any:
        keys = self._draw()
        return self._task()(self._number - 1, keys)  # type: ignore[misc]

    def _draw(self) -> Any:
        self._seed_batch(self._number)
        keys = next(self._iterator)
        self.order = self.order or fingerprint(keys)
        self.latest.append((self._number, keys))
        self._number += 1
        return keys

    def skip_to(self, number: int) -> None:
        with contextlib.suppress(StopIteration):
            while self._number < number:
                self._draw()

    def close(self) -> None:
        """Idle workers still hold this, and it must not keep the model alive."""
        vars(self).clear()

    def state_dict(self) -> dict[str, Any]:
        # torchdata's batches always have a state, which holds no more than their count unless the sampler has one.
        inner = (
            getattr(self._iterator, "sampler", self._sampler),
            getattr(self._iterator, "sampler_iter", self._iterator),
        )
        parts = (self._sampler, self._iterator) if any(map(has_state, inner)) else ()
        states = [each.state_dict() if has_state(each) else None for each in parts]
        return {"number": self._number, "order": self.order, "states": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._number:  # It is loaded both as the sampler and as its iterator.
            return
        if not state["states"]:
            self.skip_to(state["number"])
            return
        sampler_state, iterator_state = state["states"]
        if sampler_state is not None:
            self._sampler.load_state_dict(sampler_state)
            self._iterator = iter(self._sampler)
        if iterator_state is not None:
            self._iterator.load_state_dict(iterator_state)
        self._number = state["number"]
        self.order = state["order"]
