"""What runs in a DataLoader's worker processes, so that a batch does not depend on what its worker made before.

torch has no hook for the start of a batch or of a pass. So each worker wraps the function that makes its fetcher, which
torch calls for every pass. The dataset and `get_worker_info()` stay as the user knows them.
"""

import pickle
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator.data.attributes import generators_in, reseed, set_states, states_of
from estimator.data.loaders import has_state, stateful_datasets, with_set_epoch

NO_BATCH = "no batch"  # In place of keys, it has a worker answer with its state alone.


class Task(NamedTuple):
    """The keys of a batch, with the generators as the main process would have had them for it.

    Attributes:
        global_states: Empty if nothing seeds the batches, so that they would all draw the same numbers.
        seeds: For the generators of the dataset and `collate_fn`, by path. That of "" is the batch's.
    """

    keys: Any
    global_states: Mapping[str, bytes]
    seeds: Mapping[str, object]


def global_generators() -> dict[str, Any]:
    numpy, python = (function.__self__ for function in (np.random.random, random.random))  # type: ignore[attr-defined]
    return {"torch": sys.modules["torch"].default_generator, "numpy": numpy, "python": python}


def reseed_all(generators: Mapping[str, Any], seeds: Mapping[str, object]) -> None:
    for path, generator in generators.items():
        reseed(generator, path, seeds[""], seeds.get(path))


def fetcher_state(fetcher: Any, generators: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the state that a dataset or its iterator keeps, with that of `generators`, or None if they keep none."""
    datasets = [each.state_dict() for each in stateful_datasets(fetcher.dataset)]
    iterator = getattr(fetcher, "dataset_iter", None)
    own = iterator.state_dict() if has_state(iterator) and iterator is not fetcher.dataset else None  # type: ignore[union-attr]
    if not datasets and own is None:
        return None
    has_ended = getattr(fetcher, "ended", False)  # A stream that ran out within a batch may be back at its start.
    return {"datasets": datasets, "iterator": own, "has_ended": has_ended, "generators": states_of(generators)}


def restore_datasets(dataset: Any, state: Mapping[str, Any]) -> None:
    """Comes before the fetcher is made, and `restore_fetcher` after."""
    for each, saved in zip(stateful_datasets(dataset), state["datasets"], strict=False):
        each.load_state_dict(saved)


def restore_fetcher(fetcher: Any, generators: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    if state["iterator"] is not None:
        fetcher.dataset_iter.load_state_dict(state["iterator"])
    fetcher.ended = state["has_ended"]
    set_states(generators, state["generators"])


class WorkerInit:
    """A `worker_init_fn` that calls the user's, and then takes charge of the worker's generators and state.

    Args:
        saved: Each worker's `fetcher_state` to start from, or none.
        reports: Whether a worker answers with its number, its pickled `fetcher_state` and a list of the batch, if any.

    Attributes:
        shared: The epoch and the seed of the current pass.
    """

    def __init__(self, loader: Any, epoch: int, saved: list[Any], *, reports: bool) -> None:
        torch = sys.modules["torch"]
        self.shared = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()
        self._users_init = loader.worker_init_fn
        self._is_persistent = loader.persistent_workers
        self._epoch = epoch
        self._saved = dict(enumerate(saved))
        self._reports = reports

    def __call__(self, worker: int) -> None:
        data = sys.modules["torch.utils.data"]
        held = generators_in(data.get_worker_info().dataset)
        before = states_of(held)
        if self._users_init:
            self._users_init(worker)
        after = states_of(held)
        # The generators that all workers have alike, as a stream may need them to be in order to divide itself.
        self._inherited = [(each, before[path]) for path, each in held.items() if before[path] == after[path]]
        kinds = data._DatasetKind  # noqa: SLF001
        self._create_fetcher: Callable[..., Any] = kinds.create_fetcher
        kinds.create_fetcher = self._begin_pass

    def _begin_pass(self, kind: int, dataset: Any, *arguments: Any) -> Any:
        info = sys.modules["torch.utils.data"].get_worker_info()
        if dataset is not info.dataset:  # It uses a loader of its own.
            return self._create_fetcher(kind, dataset, *arguments)
        epoch, seed = self.shared.tolist()
        if epoch not in (-1, self._epoch):
            self._epoch = epoch
            for part in with_set_epoch(dataset):
                part.set_epoch(epoch)
        if self._is_persistent:
            object.__setattr__(info, "seed", seed + info.id)
            reseed_all(global_generators(), {"": info.seed})
            for generator, first_state in self._inherited:
                reseed(generator, first_state, epoch)

        if saved := self._saved.pop(info.id, None):
            restore_datasets(dataset, saved)
        fetcher = self._create_fetcher(kind, dataset, *arguments)
        held = generators_in((dataset, fetcher.collate_fn))
        unseeded = held | global_generators() if hasattr(fetcher, "dataset_iter") else {}  # A stream gets no Task.
        if saved:
            restore_fetcher(fetcher, unseeded, saved)
        fetch_keys = fetcher.fetch

        def fetch(task: Any) -> Any:
            if not isinstance(task, Task):
                return fetch_keys(task)
            set_states(global_generators(), task.global_states)
            reseed_all(held, task.seeds)
            return fetch_keys(task.keys)

        def report(task: Any) -> Any:
            batches = [] if task == NO_BATCH else [fetch(task)]
            return info.id, _pickled(fetcher_state(fetcher, unseeded)), batches

        fetcher.fetch = report if self._reports else fetch
        return fetcher


def _pickled(state: Any) -> bytes:
    """The queue would pickle it only later, when it may have changed."""
    try:
        return pickle.dumps(state)
    except (pickle.PicklingError, TypeError, AttributeError):
        return pickle.dumps(object())  # The run goes on, and says that the state cannot be stored.
