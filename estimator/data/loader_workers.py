"""What runs in a DataLoader's worker processes, so that a batch does not depend on what its worker made before.

torch has no hook for the start of a batch or of a pass. So each worker wraps the function that makes its fetcher, which
torch and torchdata call for every pass. The dataset and `get_worker_info()` stay as the user knows them.
"""

import itertools
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator.data.attributes import generators_in, reseed
from estimator.data.loaders import with_set_epoch

ENDED = -1  # In place of the number of batches that a worker has given, if it has no more.


class Task(NamedTuple):
    """The keys of a batch, with the generators as the main process would have had them for it.

    Attributes:
        global_states: None if nothing seeds the batches, so that they would all draw the same numbers.
        seeds: For the generators of the dataset and `collate_fn`, by path. That of "" is for any that a worker made.
    """

    keys: Any
    global_states: tuple[Any, Any, Any] | None
    seeds: Mapping[str, object]


def global_states() -> tuple[Any, Any, Any]:
    return sys.modules["torch"].get_rng_state().numpy(), np.random.get_state(), random.getstate()


def _set_global_states(torch_state: np.ndarray, numpy_state: Any, python_state: Any) -> None:
    torch = sys.modules["torch"]
    torch.set_rng_state(torch.from_numpy(torch_state))
    np.random.set_state(numpy_state)
    random.setstate(python_state)


def reseed_all(generators: Mapping[str, Any], seeds: Mapping[str, object]) -> None:
    for path, generator in generators.items():
        reseed(generator, path, seeds[""], seeds.get(path))


class WorkerInit:
    """A `worker_init_fn` that calls the user's, and then takes charge of the worker's random generators.

    Attributes:
        shared: Tells the workers of each pass: its epoch, its seed, and the batches that each has already given in it.
    """

    def __init__(self, loader: Any, epoch: int) -> None:
        torch = sys.modules["torch"]
        self.shared = torch.zeros(2 + loader.num_workers, dtype=torch.int64, device="cpu").share_memory_()
        self._users_init = loader.worker_init_fn
        self._epoch = epoch
        self._is_persistent = loader.persistent_workers
        self._is_stateful = hasattr(loader, "state_dict")

    def __call__(self, worker: int) -> None:
        if self._users_init:
            self._users_init(worker)
        kinds = sys.modules["torch.utils.data"]._DatasetKind  # noqa: SLF001
        self._create_fetcher: Callable[..., Any] = kinds.create_fetcher
        kinds.create_fetcher = self._begin_pass

    def _begin_pass(self, kind: int, dataset: Any, *arguments: Any) -> Any:
        torch = sys.modules["torch"]
        info = torch.utils.data.get_worker_info()
        if dataset is not info.dataset:  # It uses a loader of its own.
            return self._create_fetcher(kind, dataset, *arguments)
        epoch, seed, *given = self.shared.tolist()
        if epoch not in (-1, self._epoch):
            self._epoch = epoch
            for part in with_set_epoch(dataset):
                part.set_epoch(epoch)
        if self._is_persistent:
            object.__setattr__(info, "seed", seed + info.id)
            _seed_globals(seed, info.id)

        fetcher = self._create_fetcher(kind, dataset, *arguments)
        fetch = fetcher.fetch
        generators = generators_in((dataset, fetcher.collate_fn))
        numbers = itertools.count(given[info.id])

        def fetch_indexed(task: Task) -> Any:
            if task.global_states:
                _set_global_states(*task.global_states)
            reseed_all(generators, task.seeds)
            return fetch(task.keys)

        def fetch_from_stream(keys: Any) -> Any:
            _seed_globals(seed, info.id, next(numbers))
            try:
                fetcher.ended |= given[info.id] == ENDED  # torchdata would read a worker's part anew.
                return fetch(keys)
            except StopIteration:
                fetcher.ended = True
                raise

        if not isinstance(dataset, torch.utils.data.IterableDataset):
            fetcher.fetch = fetch_indexed
        elif self._is_stateful:  # Any other stream is read again from the start of its pass.
            fetcher.fetch = fetch_from_stream
        return fetcher


def _seed_globals(*key: int) -> None:
    random.seed(repr(key))
    np.random.seed(random.getrandbits(32))
    sys.modules["torch"].default_generator.manual_seed(random.getrandbits(63))
