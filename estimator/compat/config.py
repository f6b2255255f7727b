"""tf.estimator.RunConfig."""

import copy
import dataclasses
import math
from typing import Any

import numpy as np

import estimator
from estimator.errors import ConfigError

_UNSET: Any = object()
_INTERVALS = ("save_checkpoints_steps", "save_checkpoints_secs")
_STRATEGIES = ("train_distribute", "eval_distribute", "experimental_distribute", "device_fn")
_SHARED = ("model_dir", "tf_random_seed", "keep_checkpoint_every_n_hours", "deterministic", "loggers")
_COUNTS = ("save_summary_steps", "keep_checkpoint_max")


@dataclasses.dataclass
class RunConfig:
    """It also has the attributes of `estimator.RunConfig`, and the last three arguments are that one's."""

    model_dir: Any = None
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_steps: int | None = _UNSET
    save_checkpoints_secs: float | None = _UNSET
    session_config: Any = None
    keep_checkpoint_max: int | None = 5
    keep_checkpoint_every_n_hours: float = 10000
    log_step_count_steps: int | None = 100
    train_distribute: Any = None
    device_fn: Any = None
    protocol: str | None = None  # This and the two times bear only on a cluster, which is refused.
    eval_distribute: Any = None
    experimental_distribute: Any = None
    experimental_max_worker_delay_secs: float | None = None
    session_creation_timeout_secs: float = 7200
    on_change: str | None = None
    deterministic: bool | None = None
    loggers: Any = ()

    def __post_init__(self) -> None:
        if given := [name for name in _STRATEGIES if getattr(self, name) is not None]:
            raise ConfigError(f"A TensorFlow model trains in one process, so remove {given[0]} from its RunConfig.")
        settings = {name: getattr(self, name) for name in _SHARED}
        settings |= {name: whole(getattr(self, name)) for name in _COUNTS}
        if intervals := {name: whole(getattr(self, name)) for name in _INTERVALS if getattr(self, name) is not _UNSET}:
            settings |= dict.fromkeys(_INTERVALS) | intervals
        self.ours = estimator.RunConfig(on_change=self.on_change or "continue", **settings)  # type: ignore[arg-type]
        self.model_dir = self.ours.model_dir and str(self.ours.model_dir)
        vars(self).update({name: getattr(self.ours, name) for name in _INTERVALS})

    def replace(self, **kwargs: Any) -> "RunConfig":
        """Returns a copy with these settings changed. Setting one save interval clears the other."""
        if any(kwargs.get(name) is not None for name in _INTERVALS):
            kwargs = dict.fromkeys(_INTERVALS) | kwargs
        twin = copy.copy(self)  # A subclass may have a constructor of its own.
        vars(twin).update(kwargs)
        if unknown := kwargs.keys() - {each.name for each in dataclasses.fields(self)}:
            raise ConfigError(f"RunConfig has no setting {min(unknown)!r} to replace.")
        RunConfig.__post_init__(twin)
        return twin

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "ours"), name)


def whole(count: Any) -> Any:
    """TensorFlow took a count as a float too, as `rows / batch_size` is."""
    return math.ceil(count) if isinstance(count, float | np.floating) else count
