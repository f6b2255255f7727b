"""A resume checks itself: the steps that it takes again must have the losses that they had the first time."""

import dataclasses
import logging
from collections.abc import Sequence

from estimator.run import losses
from estimator.run.folder import Run
from estimator.run.losses import Losses
from estimator.run.setup import Setup
from estimator.run.setup.changes import Change, Effect
from monitors.announcing import announce

_MOST_KEPT = 100
_ENDLESS = 1 << 62
_USUAL_CAUSES = (
    "State that no checkpoint holds, as in a global or a closure. Keep it in an attribute of the model",
    "Randomness that the run does not seed, in the model or the input. Draw it from context.rng, or from the epoch",
    "A kernel that is not deterministic",
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Resume:
    """One time that a run went on from `step`. It is an entry of `restarts` in run.json.

    Attributes:
        verified: Whether the steps that were taken again had the recorded losses, or None if there were none.
        first_difference: The first of them that did not.
    """

    step: int
    verified: bool | None = None
    first_difference: int | None = None

    def __str__(self) -> str:
        if self.verified is None:
            return f"from step {self.step}, with no step to take again"
        if self.verified:
            return f"from step {self.step}, with the same losses"
        return f"from step {self.step}, with other losses from step {self.first_difference}"


def of(run: Run) -> list[Resume]:
    """Returns those on record, oldest first. An Ensemble's are those of its members."""
    return [Resume(**entry) for each in run.with_children() for entry in each.record().restarts]


def verdicts(run: Run) -> list[dict[str, object]]:
    """Returns what `inspect` and `compare` show of them as JSON."""
    return [{"step": each.step, "verified": each.verified} for each in of(run)]


class ResumeCheck:
    """Make it before the run's record and its losses after `step` are replaced. `setup` is today's."""

    def __init__(self, run: Run, step: int, setup: Setup) -> None:
        recorded = losses.read(run.path, step + 1)
        before = setup
        if len(recorded.steps):
            before = run.setup() or setup  # That of the last `fit`, which may differ from the checkpoint's.
        self._run = run
        self._changes = before.diff(setup)
        self._recorded = recorded.between(step + 1, _last_alike(before, setup, self._changes, step))
        self._resume = Resume(step)
        self._matched_until = step
        self._is_resume = bool(run.saved_step() or len(self._recorded.steps))
        self._earlier = [each for each in run.record().restarts if each["step"] <= step and self._is_resume]
        self.last_step = max(self._recorded.steps[-1:], default=0)  # The last to compare, or 0 once that is over.

    def entries(self) -> list[dict[str, object]]:
        """Returns the run's `restarts`: the latest, and all that have failed."""
        failed = [each for each in self._earlier[:-_MOST_KEPT] if each["verified"] is False]
        return [*failed, *self._earlier[-_MOST_KEPT:], vars(self._resume)] if self._is_resume else []

    def compare(self, retaken: Losses) -> None:
        """Takes the losses in order, a few at a time. The verdict so far is on disk when this returns."""
        retaken = retaken.between(self._recorded.steps[0], self.last_step)
        if not len(retaken.steps):
            return
        recorded = self._recorded.between(retaken.steps[0], retaken.steps[-1])
        differing = recorded.first_difference(retaken)
        if differing or not self._resume.verified:
            self._resume = Resume(self._resume.step, not differing, differing)
            self._run.update(restarts=self.entries())
        self._matched_until = retaken.steps[-1]
        if differing:
            self.last_step = 0
            self._warn(
                differing, *(float(each.between(differing, differing).values[0]) for each in (retaken, recorded))
            )
        elif self._matched_until == self.last_step:
            self.close()

    def close(self) -> None:
        if self.last_step and self._resume.verified:
            first = self._resume.step + 1
            steps = f"step {first}" if first == self._matched_until else f"steps {first} to {self._matched_until}"
            announce(_log, f"The resume is verified: the losses of {steps} match the recorded ones, bit for bit.")
        self.last_step = 0

    def _warn(self, step: int, now: float, then: float) -> None:
        _log.warning(
            "After the resume from step %d, the loss of step %d is %r, but %r was recorded. "
            "Training goes on, and differs from an unbroken run. Likely causes:%s",
            self._resume.step,
            step,
            now,
            then,
            "".join(f"\n  {cause}" for cause in _causes(self._changes)),
        )


def _last_alike(before: Setup, setup: Setup, changes: Sequence[Change], step: int) -> int:
    """Returns the last step that should go as it went. That is `step` itself if an edit lies between the two."""
    is_edited = any(change.effect is Effect.WEIGHTS for change in changes)
    is_of_several_fits = any(after > step and change.key != "skip_steps" for after, change in before.history)
    if is_edited or is_of_several_fits:
        return step
    skipped_by_one = set(before.skip_steps) ^ set(setup.skip_steps)
    return min((each - 1 for each in skipped_by_one if each > step), default=_ENDLESS)


def _causes(changes: Sequence[Change]) -> Sequence[object]:
    rounding = [change for change in changes if change.effect is Effect.BITS]
    return rounding or [*_USUAL_CAUSES, *(change for change in changes if change.effect is Effect.COURSE)]
