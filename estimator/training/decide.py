"""What a rerun does, as a pure function of what was saved and what is asked. The manual has the same table."""

import dataclasses
from collections.abc import Mapping

from estimator.run import Change, Ending, Setup
from estimator.run.setup.changes import DATA


@dataclasses.dataclass(frozen=True)
class Saved:
    """Where a run stands. A new one stands at step 0, with today's setup."""

    step: int
    setup: Setup


@dataclasses.dataclass(frozen=True)
class Limits:
    """What may end the run.

    Attributes:
        stop_verdicts: For each monitor that stopped the run, whether it would today, or None if it cannot tell.
    """

    steps: int | None = None
    max_steps: int | None = None
    stop_verdicts: Mapping[str, bool | None] = dataclasses.field(default_factory=dict)

    def last_step(self, saved_step: int) -> int | None:
        return self.max_steps if self.steps is None else saved_step + self.steps


@dataclasses.dataclass(frozen=True)
class Decision:
    """What to do.

    Attributes:
        ending: Why there is nothing to train, or None if there is something.
        stopped_by: The state key of the monitor whose stop still holds.
        keeps_position: Whether the input goes on from where it was. If not, it and the monitors start afresh.
    """

    changes: list[Change]
    last_step: int | None
    ending: Ending | None = None
    stopped_by: str | None = None
    keeps_position: bool = True


def decide(saved: Saved, setup: Setup, limits: Limits) -> Decision:
    changes = saved.setup.diff(setup)
    last_step = limits.last_step(saved.step)
    is_reached = last_step is not None and saved.step >= last_step
    keeps_position = _keeps_position(saved.setup, setup, changes, limits)

    stopper = _stopper(limits.stop_verdicts, changes)
    if stopper and (keeps_position or is_reached):
        return Decision(changes, last_step, Ending.STOPPED, stopper)
    if is_reached:
        return Decision(changes, last_step, Ending.LAST_STEP)
    return Decision(changes, last_step, keeps_position=keeps_position)


def _keeps_position(saved: Setup, setup: Setup, changes: list[Change], limits: Limits) -> bool:
    """A position in a Dataset means nothing in another. One in a DataLoader holds, unless `steps` brings new data."""
    if not any(change.owner == DATA for change in changes):
        return True
    are_iterables = not any(each.data and each.data.identity for each in (saved, setup))
    return are_iterables and limits.steps is None


def _stopper(verdicts: Mapping[str, bool | None], changes: list[Change]) -> str | None:
    """A monitor that cannot tell is taken to stop again, unless its settings have changed."""
    edited = {change.owner for change in changes}
    return next((key for key, stops in verdicts.items() if stops or (stops is None and key not in edited)), None)
