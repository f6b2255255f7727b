"""RunConfig: how a run is carried out, as opposed to what it computes."""

import copy
import os
import time
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from estimator import combinations, storage
from estimator.distribute.cluster import Cluster, current_task_id, read_tf_config
from estimator.errors import ConfigError, is_count, is_number
from estimator.loggers import Logger


class _Unset:
    """Tells an omitted `save_checkpoints_secs` from None, which turns timed saves off."""

    def __repr__(self) -> str:
        return "<600 unless steps are given>"


_UNSET: Any = _Unset()
_UNRECORDED = (
    *("master", "evaluation_master", "model_dir", "loggers", "progress", "time_limit_secs"),
    *("tf_random_seed", "on_change", "deterministic"),
)

ON_CHANGE = ("refuse", "restart", "continue")


@dataclass(frozen=True)
class RuntimeSettings:
    """Threads, placement logging and GPU share, under TensorFlow's names. 0 threads leaves the choice to libraries.

    Attributes:
        log_device_placement: As given to RunConfig.
        inter_op_parallelism_threads: The limit that follows from RunConfig's `num_cores`.
        intra_op_parallelism_threads: The limit that follows from RunConfig's `num_cores`.
        per_process_gpu_memory_fraction: RunConfig's `gpu_memory_fraction`.
    """

    log_device_placement: bool
    inter_op_parallelism_threads: int
    intra_op_parallelism_threads: int
    per_process_gpu_memory_fraction: float


@dataclass(frozen=True)
class RunConfig:
    """The settings of a run, and its cluster as TF_CONFIG gave it at construction. Immutable: see `replace`.

    Args:
        master: Where the tasks meet, if not at the chief's address. None reads as this task's own, from TF_CONFIG.
        num_cores: The most threads that numerical libraries may use. With 0, the libraries choose for a new run, and a
            rerun keeps that number as far as there are cores.
        log_device_placement: Whether to log where each variable lives.
        gpu_memory_fraction: The share of a GPU's memory that this process may take.
        tf_random_seed: Seeds initial weights, shuffling and dropout. None draws a seed, which reruns reuse.
        save_summary_steps: Steps between TensorBoard summaries; None or 0 writes none.
        save_checkpoints_secs: Seconds between checkpoints; 600 unless `save_checkpoints_steps` is given.
        save_checkpoints_steps: Steps between checkpoints. At most one of the two intervals may be given.
        keep_checkpoint_max: How many recent checkpoints to keep; None or 0 keeps all.
        keep_checkpoint_every_n_hours: Also keeps one checkpoint for good in each such period.
        evaluation_master: The address of an evaluator task that runs the ValidationMonitors while the workers wait.
        model_dir: Where checkpoints and summaries go. None takes it from TF_CONFIG, if it is there.
        cluster_timeout_secs: How long a task waits for another before it gives up.
        loggers: Where curves go beside TensorBoard, such as `estimator.loggers.MLflow()`.
        virtual_workers: The run computes as if on this many workers, with the same bits on any number of processes
            that divides it. Each process then uses one thread, unless `num_cores` says otherwise.
        on_change: What `fit` does if anything that decides the weights differs from the run in `model_dir`. It may
            "refuse", "restart" once that run is moved to `previous/N`, or "continue" from its weights.
        deterministic: Whether kernels are deterministic, and the global random generators follow the run's seed. None
            means True, except in a run that began before that was the default.
        progress: Whether `fit` shows a bar on a terminal or in a notebook.
        time_limit_secs: Training saves and stops, as on SIGUSR1, so long after this process has set it. An Ensemble's
            or a sweep's covers all of its runs.
    """

    master: str | None = None
    num_cores: int = 0
    log_device_placement: bool = False
    gpu_memory_fraction: float = 1
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_secs: float | None = _UNSET
    save_checkpoints_steps: int | None = None
    keep_checkpoint_max: int | None = 5
    keep_checkpoint_every_n_hours: float = 10000
    evaluation_master: str = ""
    _: KW_ONLY
    model_dir: str | Path | None = None
    cluster_timeout_secs: float = 600
    loggers: Sequence[Logger] = ()
    virtual_workers: int | None = None
    on_change: Literal["refuse", "restart", "continue"] = "refuse"
    deterministic: bool | None = None
    progress: bool = True
    time_limit_secs: float | None = None
    _made_at: float = field(init=False, repr=False, compare=False)
    _cluster: Cluster = field(init=False, repr=False)

    def __post_init__(self) -> None:
        tf_config = read_tf_config()
        vars(self).update(_cluster=Cluster.from_tf_config(tf_config), _made_at=time.monotonic())
        shared_dir = tf_config.get("model_dir")
        for folder in (self.model_dir, shared_dir):
            storage.refuse_credentials(str(folder))
        if self.model_dir is None:
            vars(self).update(model_dir=shared_dir)
        elif shared_dir is not None and Path(str(shared_dir)) != Path(str(self.model_dir)):
            raise ConfigError(
                f"model_dir is {str(self.model_dir)!r} here but {shared_dir!r} in TF_CONFIG. Give only one of them."
            )
        self._resolve()

    def replace(self, **changes: Any) -> "RunConfig":
        """Returns a checked copy with these settings changed. Setting one save interval clears the other."""
        settings = [f.name for f in fields(self) if f.init]
        if unknown := [name for name in changes if name not in settings]:
            raise ConfigError(f"RunConfig has no setting {unknown[0]!r}. Its settings are {', '.join(settings)}.")
        intervals = ("save_checkpoints_secs", "save_checkpoints_steps")
        if any(changes.get(name) is not None for name in intervals):
            changes = dict.fromkeys(intervals) | changes
        changed = copy.copy(self)  # Not a new RunConfig, which would read TF_CONFIG again.
        vars(changed).update(changes)
        if "time_limit_secs" in changes:
            vars(changed).update(_made_at=time.monotonic())
        changed._resolve()  # noqa: SLF001
        return changed

    @property
    def tf_config(self) -> RuntimeSettings:
        """The resolved run-time settings. Despite the name, this is not the TF_CONFIG variable."""
        threads = self.num_cores or (1 if self.virtual_workers else 0)  # Their number decides how sums round.
        return RuntimeSettings(self.log_device_placement, threads, threads, self.gpu_memory_fraction)

    @property
    def cluster_spec(self) -> dict[str, list[str]]:
        """The addresses of each job's tasks. It is empty without a cluster."""
        return {job: list(addresses) for job, addresses in self._cluster.jobs.items()}

    @property
    def environment(self) -> str:
        """The `environment` of TF_CONFIG, or "local". It decides nothing."""
        return self._cluster.environment

    @property
    def is_chief(self) -> bool:
        """True for exactly one task: the `chief` or `master`, or else worker 0."""
        return self._cluster.is_chief

    @property
    def num_ps_replicas(self) -> int:
        """The number of parameter servers."""
        return len(self._cluster.jobs.get("ps", ()))

    @property
    def num_worker_replicas(self) -> int:
        """The number of tasks that train, the chief included; 0 without a cluster."""
        return len(self._cluster.workers)

    @property
    def task_id(self) -> int:
        """This process's index within its job, from 0."""
        return self._cluster.task_id

    @property
    def task_type(self) -> str | None:
        """This process's job, such as "worker", or None without a cluster."""
        return self._cluster.task_type

    @property
    def cluster(self) -> Cluster:
        """The cluster that was found at construction, with the settings for joining it."""
        return replace(
            self._cluster,
            master=self.master,
            timeout_secs=self.cluster_timeout_secs,
            virtual_workers=self.virtual_workers,
        )

    @property
    def seconds_left(self) -> float | None:
        """What remains of `time_limit_secs`."""
        return self.time_limit_secs and self._made_at + self.time_limit_secs - time.monotonic()

    def recorded_settings(self) -> dict[str, Any]:
        """Returns the settings that a run records. It leaves out places, and what the run resolves, as the seed."""
        return {
            each.name: getattr(self, each.name) for each in fields(self) if each.init and each.name not in _UNRECORDED
        }

    def options_in_use(self) -> set[str]:
        """Returns those that `combinations` knows of."""
        options = {
            "virtual_workers": self.virtual_workers,
            "evaluation_master": self.evaluation_master,
            combinations.SERVERS: self.num_ps_replicas,
            combinations.WORKERS: self.num_worker_replicas > 1,
            combinations.EVALUATOR: self.task_type == "evaluator",
        }
        return {name for name, is_used in options.items() if is_used}

    @staticmethod
    def get_task_id() -> int:
        """Returns the task index that TF_CONFIG holds now, or else torchrun's rank, or else 0."""
        return current_task_id()

    def _resolve(self) -> None:
        if isinstance(self.save_checkpoints_secs, _Unset):
            vars(self).update(save_checkpoints_secs=600 if self.save_checkpoints_steps is None else None)
        if self.master is None:
            has_peers = sum(map(len, self._cluster.jobs.values())) > 1
            vars(self).update(master=f"grpc://{self._cluster.address}" if has_peers and self._cluster.address else "")
        vars(self).update(loggers=_checked_loggers(self.loggers))
        for name, (allowed, accepts) in _RULES.items():
            if not accepts(value := getattr(self, name)):
                raise ConfigError(f"RunConfig's {name} must be {allowed}, not {value!r}.", argument=name)
            if is_number(value):  # NumPy's scalars cannot be written as JSON.
                vars(self)[name] = int(value) if isinstance(value, Integral) else float(value)
        if self.save_checkpoints_secs is not None and self.save_checkpoints_steps is not None:
            raise ConfigError(
                f"RunConfig got both save_checkpoints_secs={self.save_checkpoints_secs} and "
                f"save_checkpoints_steps={self.save_checkpoints_steps}. Give only one of them."
            )
        combinations.check(self.options_in_use())
        if self.virtual_workers:
            _check_cluster_fits(self.virtual_workers, self.num_worker_replicas or 1)


def _check_cluster_fits(virtual_workers: int, processes: int) -> None:
    if virtual_workers % processes:
        divisors = ", ".join(str(count) for count in range(1, virtual_workers + 1) if not virtual_workers % count)
        raise ConfigError(
            f"virtual_workers={virtual_workers} cannot be shared equally among {processes} processes. "
            f"Start a number of workers that divides it: {divisors}.",
            argument="virtual_workers",
        )


def _checked_loggers(loggers: Any) -> tuple[Logger, ...]:
    """The messages name only types, as a wrong value may be a URI with a password in it."""
    if not isinstance(loggers, list | tuple):
        raise ConfigError(
            f"RunConfig's loggers must be a list, such as [MLflow()], not {type(loggers).__name__}.", argument="loggers"
        )
    for logger in loggers:
        if not isinstance(logger, Logger):
            given = f"the class {logger.__name__}" if isinstance(logger, type) else type(logger).__name__
            raise ConfigError(
                f"RunConfig's loggers must be instances of estimator.loggers.Logger, not {given}.", argument="loggers"
            )
    return tuple({id(logger): logger for logger in loggers}.values())


def _is_positive(value: Any) -> bool:
    return is_number(value) and float(value) > 0


_RULES = {
    "master": ("a string or None", lambda v: isinstance(v, str)),
    "num_cores": ("a whole number, 0 or more", lambda v: is_count(v, 0)),
    "log_device_placement": ("True or False", lambda v: isinstance(v, bool)),
    "gpu_memory_fraction": ("a number above 0 and at most 1", lambda v: _is_positive(v) and v <= 1),
    "tf_random_seed": ("None or a whole number, 0 or more", lambda v: v is None or is_count(v, 0)),
    "save_summary_steps": ("None or a whole number, 0 or more", lambda v: v is None or is_count(v, 0)),
    "save_checkpoints_secs": ("None or a number above 0", lambda v: v is None or _is_positive(v)),
    "save_checkpoints_steps": ("None or a whole number above 0", lambda v: v is None or is_count(v)),
    "keep_checkpoint_max": ("None or a whole number, 0 or more", lambda v: v is None or is_count(v, 0)),
    "keep_checkpoint_every_n_hours": ("a number above 0", _is_positive),
    "virtual_workers": ("None or a whole number above 0", lambda v: v is None or is_count(v)),
    "cluster_timeout_secs": ("a number above 0", _is_positive),
    "on_change": ("'refuse', 'restart' or 'continue'", lambda v: isinstance(v, str) and v in ON_CHANGE),
    "deterministic": ("True, False or None", lambda v: isinstance(v, bool | None)),
    "time_limit_secs": ("None or a number above 0", lambda v: v is None or _is_positive(v)),
    "progress": ("True or False", lambda v: isinstance(v, bool)),
    "evaluation_master": ("a string", lambda v: isinstance(v, str)),
    "model_dir": ("None or a path", lambda v: v is None or (isinstance(v, str | os.PathLike) and v != "")),
}
