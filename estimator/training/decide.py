"""What a rerun does, as a pure function of what was saved and what is asked. The manual has the same table."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence

from estimator.errors import TO_RESTART, SetupChanged
from estimator.run import Change, Setup
from estimator.run.setup.changes import DATA, INPUT, INPUT_CODE, MODEL, UNSET, WARM_START, Effect

_CONTINUE = (
    'To go on from its weights, if they still fit, give RunConfig(on_change="continue"), '
    "or --on-change continue to the command."
)


class Action(enum.Enum):
    TRAIN = "train"
    FINISH = "finish"  # There is nothing left to train, but a kill may have cut the closing actions short.
    SKIP = "skip"  # This is an earlier phase or call of the run, which has gone on since.
    RESTART = "restart"
    REFUSE = "refuse"


@dataclasses.dataclass(frozen=True)
class Saved:
    """Where a run stands. A new one stands at step 0, with today's setup. See Progress for the other fields."""

    step: int
    setup: Setup
    phases: Sequence[str] = ()
    is_resumable: bool = True
    done_calls: Mapping[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Limits:
    """What may end the run, or keep it from going on.

    Attributes:
        stop_verdicts: For each monitor that stopped the run, whether it would today, or None if it cannot tell.
        first_phase: The first of the saved phases that the caller has not gone past.
        is_repeating: Whether the caller has been through a phase that was done, as a script is that is run again.
        call: How many calls the caller has completed before this one.
        goal: The step at which these `steps` were to end, in a `fit` that was cut short.
    """

    steps: int | None = None
    max_steps: int | None = None
    on_change: str = "refuse"
    stop_verdicts: Mapping[str, bool | None] = dataclasses.field(default_factory=dict)
    first_phase: int = 0
    is_repeating: bool = False
    call: int = 0
    goal: int | None = None

    def last_step(self, saved_step: int) -> int | None:
        if self.steps is None:
            return self.max_steps
        whole = saved_step + self.steps
        return whole if self.goal is None else min(self.goal, whole)


@dataclasses.dataclass(frozen=True)
class Decision:
    """What to do.

    Attributes:
        changes: All that differs, or for a refusal or a restart, what that is for.
        stopped_by: The state key of the monitor whose stop still holds.
        keeps_position: Whether the input goes on from where it was. If not, it and the monitors start afresh.
        phase: The earlier phase that has today's setup, if any.
        can_continue: For a refusal, whether going on from the saved weights is a way out.
    """

    action: Action
    changes: list[Change]
    last_step: int | None = None
    stopped_by: str | None = None
    keeps_position: bool = True
    phase: int | None = None
    can_continue: bool = False


def decide(saved: Saved, setup: Setup, limits: Limits) -> Decision:
    changes = saved.setup.diff(setup)
    edits = [change for change in changes if _is_edit(change, limits)]
    too_late = [change for change in edits if _is_too_late(change) or not saved.is_resumable]
    if edits and limits.on_change != "continue":
        return Decision(Action(limits.on_change), edits, can_continue=not too_late)

    if any(change.owner == DATA for change in changes):  # So this is not the call that was cut short.
        limits = dataclasses.replace(limits, goal=None)
    last_step = limits.last_step(saved.step)
    is_reached = last_step is not None and saved.step >= last_step
    phase = _earlier_phase(saved, setup, limits) if limits.on_change == "continue" else None
    if limits.steps is None and saved.done_calls.get(setup.as_call(), -1) >= limits.call:
        return Decision(Action.SKIP, changes, phase=phase)
    if phase is not None and (limits.is_repeating or saved.setup.as_phase() != setup.as_phase()):
        return Decision(Action.SKIP, changes, phase=phase)
    if edits and saved.is_resumable and last_step is not None and saved.step > last_step:
        return Decision(Action.SKIP, changes, phase=limits.first_phase)
    if too_late:
        return Decision(Action.REFUSE, too_late)

    keeps_position = _keeps_position(saved.setup, setup, changes, limits)
    stopper = _stopper(limits.stop_verdicts, changes)
    if is_reached or (stopper and keeps_position):
        return Decision(Action.FINISH, changes, last_step, stopper, phase=phase)
    return Decision(Action.TRAIN, changes, last_step, keeps_position=keeps_position, phase=phase)


def refusal(folder: object, changes: Sequence[object], *, can_continue: bool) -> SetupChanged:
    if can_continue:
        return SetupChanged.listing(f"This is not the run that is in {folder}:", changes, [TO_RESTART, _CONTINUE])
    opening = f"This is not the run that is in {folder}, which cannot go on with these changes:"
    return SetupChanged.listing(opening, changes, [TO_RESTART, "Or undo them."])


def _is_edit(change: Change, limits: Limits) -> bool:
    """`steps` is made for new data."""
    is_new_data = limits.steps is not None and change.owner in (DATA, INPUT, INPUT_CODE)
    return change.effect is Effect.WEIGHTS and not is_new_data


def _is_too_late(change: Change) -> bool:
    """A warm start that is only left out has done its work."""
    return change.owner == MODEL and change.key.startswith(WARM_START) and change.new not in ("None", UNSET)


def _earlier_phase(saved: Saved, setup: Setup, limits: Limits) -> int | None:
    """Returns the first phase, from where the caller is, that had this setup and these epochs."""
    if limits.steps is not None or (limits.max_steps or 0) > saved.step:
        return None
    ahead = saved.phases[limits.first_phase :]
    today = setup.as_phase()
    return limits.first_phase + ahead.index(today) if today in ahead else None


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
