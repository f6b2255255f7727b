"""The collective operations that a Step may use, implemented here for a single process."""

import contextlib
import importlib.util
import sys
import time
from collections.abc import Mapping
from typing import Any, TypeVar

from estimator.errors import ConfigError, how_to_install

Value = TypeVar("Value")
_REMINDER_SECS = 10.0


class Distribution:
    """The workers that take each step together. This base class is one process; DataParallel is several.

    Every worker must call the same methods in the same order. Values may be whatever a `state_dict` may hold.

    Attributes:
        rank: This worker's number, from 0.
        num_replicas: The number of workers.
    """

    rank = 0
    num_replicas = 1
    idle = False  # True while this worker's batch is a dummy, because it has no rows this step. `mean` leaves it out.
    has_averaged = False  # Whether `mean` was ever called. If a Step does not, its workers drift apart.

    @property
    def is_chief(self) -> bool:
        """Whether this is the worker of rank 0."""
        return self.rank == 0

    @property
    def num_workers(self) -> int:
        """The number of workers, real or virtual, that the run computes as if on."""
        return self.num_replicas

    @property
    def own_workers(self) -> range:
        """The ranks of the workers, real or virtual, for which this process computes."""
        return range(self.rank, self.rank + 1)

    def mean(self, values: Mapping[str, Any], weight: float = 1.0) -> dict[str, Any]:
        """Returns the workers' numbers, arrays or SparseRows, averaged by `weight`. The next call overwrites them."""
        return dict(values)

    def any(self, flag: bool, purpose: str = "agree") -> bool:
        return flag

    def gather(self, value: Value, purpose: str = "share their results") -> list[Value]:
        """Returns every worker's value, by rank. `purpose` completes "Waiting for the workers to ..."."""
        return [value]

    def broadcast(self, value: Value, purpose: str = "send its state") -> Value:
        """Returns the chief's value."""
        return value

    def together(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context manager that makes the other tasks fail too, with the reason, if its block raises."""
        return contextlib.nullcontext()


class Reminder:
    """Rate-limits the "Waiting for worker N" warning: it is due after half a period, and then once per period."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _REMINDER_SECS / 2

    def is_due(self) -> bool:
        if due := time.monotonic() > self._due:
            self._due = time.monotonic() + _REMINDER_SECS
        return due


def require_torch() -> None:
    """Raises unless this machine can run a task of a cluster."""
    if sys.platform == "win32":
        raise ConfigError(
            "Clusters do not work on Windows. Train in one process, without --workers, torchrun or TF_CONFIG, "
            "or use WSL."
        )
    if not importlib.util.find_spec("torch"):
        raise ConfigError(f"A cluster needs torch.distributed. {how_to_install('distributed')}")
    import torch

    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 8):  # The `torch` extra allows older ones.
        raise ConfigError(
            f"A cluster needs torch 2.8 or later, but this is {torch.__version__}. {how_to_install('distributed')}"
        )
