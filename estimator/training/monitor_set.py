"""The monitors of a run: which there are, the keys under which their state is filed, and what they amount to."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from estimator.errors import ConfigError
from estimator.model.protocol import Model, is_overridden
from estimator.run import Ending, Outcome, Setup
from estimator.run.checkpoints import tree
from estimator.run.setup import settings
from estimator.run_config import RunConfig
from estimator.training import directions
from monitors import BaseMonitor, CheckpointSaver, NanLoss, StepCounter, SummarySaver, ValidationMonitor


class MonitorSet(dict[str, BaseMonitor]):
    """Monitors by state key, in the order in which they run."""

    @classmethod
    def of(cls, given: Sequence[BaseMonitor], config: RunConfig) -> "MonitorSet":
        """Returns the user's monitors, and then the default ones that they do not replace."""
        for monitor in given:
            if not isinstance(monitor, BaseMonitor):
                raise ConfigError(f"monitors must be instances of monitors.BaseMonitor, and {monitor!r} is not one.")
        defaults = [each for each in _defaults(config) if not any(isinstance(own, type(each)) for own in given)]
        return cls(_by_key([*given, *defaults]))

    def orient(self, model: Model, saved: Setup) -> None:
        """Gives each watched metric its direction, which is a part of its monitor's key."""
        directions.fill_in(self.values(), model, saved)
        keyed = _by_key(self.values())
        self.clear()
        self.update(keyed)

    @property
    def validators(self) -> dict[str, ValidationMonitor]:
        return self._of_type(ValidationMonitor)

    @property
    def saves_on_schedule(self) -> bool:
        return bool(self._of_type(CheckpointSaver))

    @property
    def guards_updates(self) -> bool:
        return any(each.withholds_updates for each in self._of_type(NanLoss).values())

    def only(self, keys: Iterable[str]) -> "MonitorSet":
        return MonitorSet({key: self[key] for key in keys})

    def listening_to(self, names: Collection[str | None]) -> "MonitorSet":
        """Returns the validators with these names, and the monitors that follow their evaluations."""
        listeners = [key for key in self if key in self.validators or is_overridden(self[key], "evaluation_end")]
        return self.only(key for key in listeners if getattr(self[key], "name", ...) in list(names))

    def deaf_to(self, names: Collection[str | None]) -> "MonitorSet":
        """Returns all but those that are `listening_to` these names."""
        listeners = self.listening_to(names)
        return self.only(key for key in self if key not in listeners)

    def settings(self, given: Collection[BaseMonitor]) -> dict[str, dict[str, str]]:
        """Returns the settings of those that the user gave. RunConfig speaks for the default ones."""
        found = {}
        for key, monitor in self.items():
            if any(monitor is each for each in given) and not monitor.is_passive:
                arguments = settings.arguments_of(monitor)
                if "save_steps" in arguments:  # SummarySaver's name for it.
                    arguments.pop("every_n_steps", None)
                found[key] = settings.describe(arguments)
        return found

    def state_dict(self) -> dict[str, Any]:
        return {key: monitor.state_dict() for key, monitor in self.items()}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Gives each monitor its saved state, or else the state it was born with, whatever it has seen since."""
        for key, monitor in self.items():
            present = tree.copy(monitor.state_dict(), f"state of {key}")  # State that cannot be saved fails now.
            if monitor.state_at_birth is None:
                monitor.state_at_birth = present
            if state := saved.get(key, monitor.state_at_birth):
                monitor.load_state_dict(tree.copy(state))
            monitor.stop_reason = None

    def stop_verdicts(self, stoppers: Iterable[str], step: int) -> dict[str, bool | None]:
        """Asks those that stopped the run at `step` whether they would today. Their state must be restored."""
        verdicts = {key: self[key].would_stop(step) for key in stoppers if key in self}
        return {key: None if verdict is None else bool(verdict) for key, verdict in verdicts.items()}

    def stopped(self, step: int, steps_run: int, reasons: Mapping[str, str]) -> Outcome:
        """Returns the outcome of a run that monitors stopped, for these reasons by state key."""
        ending = Ending.DIVERGED if reasons.keys() & self._of_type(NanLoss).keys() else Ending.STOPPED
        return Outcome(step, steps_run, "; ".join(reasons.values()), ending, stopped_by=tuple(reasons))

    def _of_type(self, kind: Any) -> dict[str, Any]:
        return {key: monitor for key, monitor in self.items() if isinstance(monitor, kind)}


def _by_key(monitors: Iterable[BaseMonitor]) -> dict[str, BaseMonitor]:
    seen: collections.Counter[str] = collections.Counter()
    keyed = {}
    for monitor in monitors:
        key = monitor.state_key
        seen[key] += 1
        keyed[key if seen[key] == 1 else f"{key}#{seen[key]}"] = monitor
    return keyed


def _defaults(config: RunConfig) -> list[BaseMonitor]:
    defaults: list[BaseMonitor] = []
    if config.save_summary_steps:
        defaults += [SummarySaver(save_steps=config.save_summary_steps), StepCounter(config.save_summary_steps)]
    if config.save_checkpoints_secs or config.save_checkpoints_steps:
        defaults.append(CheckpointSaver(config.save_checkpoints_secs, config.save_checkpoints_steps))
    return [*defaults, NanLoss()]
