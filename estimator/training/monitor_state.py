"""The monitors of a run: which there are, the keys under which their state is filed, and what a rerun asks of them."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from estimator.errors import ConfigError
from estimator.model.protocol import is_overridden
from estimator.run.checkpoints import tree
from estimator.run_config import RunConfig
from monitors import BaseMonitor, CheckpointSaver, NanLoss, StepCounter, SummarySaver, ValidationMonitor


def assemble(monitors: Sequence[BaseMonitor], config: RunConfig) -> dict[str, BaseMonitor]:
    """Returns these and the default monitors by state key. Position only tells apart those that share one."""
    seen: collections.Counter[str] = collections.Counter()
    keyed = {}
    for monitor in _with_defaults(monitors, config):
        seen[key := monitor.state_key] += 1
        keyed[key if seen[key] == 1 else f"{key}#{seen[key]}"] = monitor
    return keyed


def restore(monitors: Mapping[str, BaseMonitor], saved: Mapping[str, Any]) -> None:
    """Gives each monitor its saved state, or else the state it was born with, whatever it has seen since."""
    for key, monitor in monitors.items():
        # Copying also finds state that cannot be saved, before any time is spent training.
        fresh = vars(monitor).setdefault("_fresh_state", tree.copy(monitor.state_dict(), f"state of {key}"))
        if state := saved.get(key, fresh):
            monitor.load_state_dict(tree.copy(state))
        monitor.stop_reason = None


def listening_to(names: Collection[str | None], monitors: Mapping[str, BaseMonitor]) -> dict[str, BaseMonitor]:
    """Returns the validators with these names, and the monitors that follow their evaluations."""
    return {
        key: monitor
        for key, monitor in monitors.items()
        if (isinstance(monitor, ValidationMonitor) or is_overridden(monitor, "evaluation_end"))
        and getattr(monitor, "name", ...) in list(names)
    }


def _with_defaults(monitors: Sequence[BaseMonitor], config: RunConfig) -> list[BaseMonitor]:
    """Appends the monitors that every run has, except those of which the user gave their own."""
    for monitor in monitors:
        if not isinstance(monitor, BaseMonitor):
            raise ConfigError(f"monitors must be instances of monitors.BaseMonitor, and {monitor!r} is not one.")
    defaults: list[BaseMonitor] = []
    if config.save_summary_steps:
        defaults += [SummarySaver(save_steps=config.save_summary_steps), StepCounter(config.save_summary_steps)]
    if config.save_checkpoints_secs or config.save_checkpoints_steps:
        defaults.append(CheckpointSaver(config.save_checkpoints_secs, config.save_checkpoints_steps))
    defaults.append(NanLoss())
    return [*monitors, *(default for default in defaults if not any(isinstance(m, type(default)) for m in monitors))]
