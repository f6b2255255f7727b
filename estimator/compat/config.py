"""tf.estimator.RunConfig, and the session settings that go into one."""

import dataclasses
from typing import Any

import estimator
from estimator.compat.feature_column import whole
from estimator.compat.unsupported import refuse_given

_UNSET: Any = object()
_INTERVALS = ("save_checkpoints_steps", "save_checkpoints_secs")


class ConfigProto:
    """Takes any setting, as devices and threads change no result. RunConfig reads none of them."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, ConfigProto())


@dataclasses.dataclass
class RunConfig:
    """Has the attributes of estimator.RunConfig too. The settings for sessions and devices change nothing."""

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
    protocol: str | None = None
    eval_distribute: Any = None
    experimental_distribute: Any = None
    experimental_max_worker_delay_secs: float | None = None
    session_creation_timeout_secs: float = 7200

    def __post_init__(self) -> None:
        refuse_given(
            *("RunConfig", "Each task of a cluster takes its role from TF_CONFIG (docs/clusters.md)"),
            **{
                name: getattr(self, name) for name in ("train_distribute", "eval_distribute", "experimental_distribute")
            },
        )
        given = {name: whole(getattr(self, name)) for name in _INTERVALS if getattr(self, name) is not _UNSET}
        intervals: dict[str, Any] = given and dict.fromkeys(_INTERVALS) | given
        self._ours = estimator.RunConfig(
            model_dir=self.model_dir,
            tf_random_seed=self.tf_random_seed,
            save_summary_steps=self.save_summary_steps,
            keep_checkpoint_max=self.keep_checkpoint_max,
            keep_checkpoint_every_n_hours=self.keep_checkpoint_every_n_hours,
            **intervals,
        )
        self.model_dir = self._ours.model_dir and str(self._ours.model_dir)
        vars(self).update({name: getattr(self._ours, name) for name in _INTERVALS})

    def replace(self, **kwargs: Any) -> "RunConfig":
        """Returns a copy with these settings changed. Setting one save interval clears the other."""
        if any(kwargs.get(name) is not None for name in _INTERVALS):
            kwargs = dict.fromkeys(_INTERVALS) | kwargs
        return dataclasses.replace(self, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_ours"), name)


def ours(config: RunConfig) -> estimator.RunConfig:
    return config._ours.replace(on_change="continue")  # noqa: SLF001
