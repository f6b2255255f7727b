"""TF_CONFIG: which processes make up a run, and which of them this one is.

Both dialects are read: the older names its chief `master`, the newer names it `chief` and may add an `evaluator`.
"""

import contextlib
import ipaddress
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from estimator.errors import ConfigError

_TRAINING_ROLES = ("chief", "master", "worker")  # In order of rank.
_ROLES = (*_TRAINING_ROLES, "ps", "evaluator")
_EXAMPLE = '{"cluster": {"chief": ["host0:2222"], "worker": ["host1:2222"]}, "task": {"type": "worker", "index": 0}}'


class Task(NamedTuple):
    """One process of a cluster."""

    type: str
    id: int
    address: str

    def __str__(self) -> str:
        return f"{self.type} {self.id}" + (f" ({self.address})" if self.address else "")


@dataclass(frozen=True)
class Cluster:
    """The addresses of each job, and this process's place among them. The default is one process on its own."""

    jobs: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    task_type: str | None = None
    task_id: int = 0
    environment: str = "local"
    master: str | None = None  # This and those below come from RunConfig, not from TF_CONFIG.
    timeout_secs: float = 600
    virtual_workers: int | None = None

    def __post_init__(self) -> None:
        for role in [*self.jobs, self.task_type]:
            if role is not None and role not in _ROLES:
                raise ConfigError(f"TF_CONFIG names the unknown role {role!r}. The roles are {', '.join(_ROLES)}.")
        if self.task_id < 0:
            raise ConfigError(f"TF_CONFIG's task index is {self.task_id}, but tasks are numbered from 0.")
        if self.jobs:
            self._check_chief()
            self._check_task()

    @classmethod
    def from_tf_config(cls, tf_config: Mapping[str, Any]) -> "Cluster":
        """Builds the cluster that a decoded TF_CONFIG describes or else the one that torchrun made."""
        jobs = _section(tf_config, "cluster")
        launched = cls._from_torchrun()
        for job, addresses in jobs.items():
            if not isinstance(addresses, list) or not all(isinstance(a, str) and a for a in addresses):
                raise ConfigError(f'TF_CONFIG\'s job {job!r} must be a list such as ["host:2222"], not {addresses!r}.')
        if launched and not any(jobs.values()):
            return launched
        cluster = cls(
            jobs={job: tuple(addresses) for job, addresses in jobs.items() if addresses},
            task_type=_section(tf_config, "task").get("type") or None,
            task_id=_task_index(tf_config),
            environment=tf_config.get("environment") or "local",
        )
        if launched:
            _check_agreement(cluster, launched)
        return cluster

    @classmethod
    def _from_torchrun(cls) -> "Cluster | None":
        size, rank, host, port = map(os.environ.get, ("WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT"))
        if not (size and rank and host and port):
            return None
        if not (size.isdecimal() and rank.isdecimal()):
            raise ConfigError(f"WORLD_SIZE and RANK must be whole numbers, not {size!r} and {rank!r}.")
        if int(rank) >= int(size):
            raise ConfigError(f"RANK is {rank}, but WORLD_SIZE is {size} and ranks are numbered from 0.")
        return cls({"worker": (f"{host}:{port}", *[""] * (int(size) - 1))}, "worker", int(rank))

    @property
    def members(self) -> list[Task]:
        """The tasks that exchange data in every step: the workers, then the parameter servers."""
        return self.workers + [Task("ps", i, address) for i, address in enumerate(self.jobs.get("ps", ()))]

    @property
    def task(self) -> Task:
        """This process's Task. Only for a cluster that lists jobs."""
        return Task(self.task_type, self.task_id, self.address or "") if self.task_type else self.workers[0]

    @property
    def workers(self) -> list[Task]:
        """The tasks that train, the chief first. Empty without a cluster."""
        return [Task(job, i, address) for job in _TRAINING_ROLES for i, address in enumerate(self.jobs.get(job, ()))]

    @property
    def rank(self) -> int | None:
        """This process's position in `workers`, or None if it is a parameter server or an evaluator."""
        if self.task_type not in (None, *_TRAINING_ROLES):
            return None
        follows_chief = self.task_type == "worker" and ("chief" in self.jobs or "master" in self.jobs)
        return self.task_id + 1 if follows_chief else self.task_id

    @property
    def is_chief(self) -> bool:
        """True for exactly one task: the `chief` or `master` if there is one, else worker 0."""
        return self.rank == 0

    @property
    def address(self) -> str | None:
        """This process's `host:port`, or None if the cluster does not list it."""
        addresses = self.jobs.get(self.task_type or "")
        return addresses[self.task_id] if addresses else None

    @property
    def rendezvous_address(self) -> str:
        """Where the tasks find each other: `master` if the user has set it, else the chief's address."""
        return self.workers[0].address if self.master in ("", f"grpc://{self.address}") else str(self.master)

    def _check_chief(self) -> None:
        chiefs = [task.address for task in self.workers if task.type != "worker"]
        if len(chiefs) > 1:
            raise ConfigError(
                f"TF_CONFIG lists {len(chiefs)} chief or master tasks ({', '.join(chiefs)}), but a cluster has one. "
                "List the others under 'worker'."
            )
        if not self.workers:
            raise ConfigError(f"TF_CONFIG's jobs are {list(self.jobs)}, so nothing trains. Add a 'chief' or 'worker'.")

    def _check_task(self) -> None:
        if self.task_type is None:
            if len(self.workers) > 1 or self.task_id:
                raise ConfigError(f"TF_CONFIG has a cluster but no task type for this process. Example: {_EXAMPLE}")
        elif self.task_type in self.jobs:
            size = len(self.jobs[self.task_type])
            if self.task_id >= size:
                raise ConfigError(
                    f"TF_CONFIG's task index is {self.task_id}, but the job {self.task_type!r} has {size} task(s), "
                    "numbered from 0."
                )
        elif self.task_type != "evaluator":  # Nobody connects to an evaluator, so it needs no address.
            raise ConfigError(f"TF_CONFIG's task type {self.task_type!r} is not among its jobs, {list(self.jobs)}.")


def _check_agreement(cluster: Cluster, launched: Cluster) -> None:
    """torchrun gives all of a node's processes the same TF_CONFIG, so each would take itself for the same task."""
    size = len(launched.workers)
    sizes = (len(cluster.workers), len(cluster.members), sum(map(len, cluster.jobs.values())))
    if size > 1 and (size not in sizes or cluster.rank not in (None, launched.rank)):
        raise ConfigError(
            f"TF_CONFIG makes this process {cluster.task} in a cluster of {len(cluster.workers)} training task(s), "
            f"but torchrun's variables make it RANK={launched.rank} of WORLD_SIZE={size}. Unset TF_CONFIG to train "
            "under torchrun, or start each task without torchrun and without those variables."
        )


def read_tf_config() -> dict[str, Any]:
    """Decodes the TF_CONFIG environment variable. Unset or blank, it counts as `{}`."""
    text = os.environ.get("TF_CONFIG", "").strip() or "{}"
    try:
        tf_config = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"TF_CONFIG is not valid JSON ({error}): {text!r}. Example: {_EXAMPLE}") from None
    if not isinstance(tf_config, dict):
        raise ConfigError(f"TF_CONFIG must be a JSON object, not {text!r}. Example: {_EXAMPLE}")
    return tf_config


def split_address(address: str) -> tuple[str, int]:
    """Returns the host and port of `host:port`, with or without a scheme such as `grpc://`."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ConfigError(f"{address!r} is not an address. Write it as host:port.")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def whole_variable(name: str) -> int | None:
    """Returns the whole number in an environment variable, or None if it is unset or blank."""
    if (text := os.environ.get(name, "").strip()) and not text.isdecimal():
        raise ConfigError(f"{name} must be a whole number, not {text!r}.")
    return int(text) if text else None


def current_task_id() -> int:
    """Returns TF_CONFIG's task index, or torchrun's rank if TF_CONFIG lists no tasks."""
    tf_config = read_tf_config()
    launched = None if any(_section(tf_config, "cluster").values()) else Cluster.from_tf_config({})
    return launched.task_id if launched and launched.jobs else _task_index(tf_config)


def _task_index(tf_config: Mapping[str, Any]) -> int:
    """Returns the task's index, 0 by default. Launchers that fill in a template often write it as a string."""
    index = _section(tf_config, "task").get("index")
    try:
        return 0 if index is None else int(str(index))
    except ValueError:
        raise ConfigError(f"TF_CONFIG's task index must be a whole number, not {index!r}.") from None


def _section(tf_config: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = tf_config.get(key) or {}
    if not isinstance(section, dict):
        raise ConfigError(f"TF_CONFIG's {key!r} must be a JSON object, not {section!r}. Example: {_EXAMPLE}")
    return section
