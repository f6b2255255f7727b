"""How a `fit` ended, and how run.json records that for other processes."""

import dataclasses
import enum
import signal
from collections.abc import Mapping
from pathlib import Path

from estimator.run.record import RunRecord
from monitors import BaseMonitor, NanLoss

USED_UP = "the input is used up"


class Ending(enum.Enum):
    LAST_STEP = "last_step"
    END_OF_INPUT = "end_of_input"
    STOPPED = "stopped"  # By a monitor.
    DIVERGED = "diverged"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a `fit` ended.

    Attributes:
        step: The global step at the end.
        steps_run: The steps that this call took, which is 0 if there was nothing left to do.
        reason: Why it ended, for people to read. It may hold any text that a monitor gave.
    """

    step: int
    steps_run: int
    reason: str
    ending: Ending = dataclasses.field(repr=False)  # Code decides by this, never by `reason`.
    signum: int | None = dataclasses.field(default=None, repr=False)  # The signal that interrupted it.
    stopped_by: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # The state keys of the monitors.

    @classmethod
    def stopped(
        cls, step: int, steps_run: int, reasons: Mapping[str, str], monitors: Mapping[str, BaseMonitor]
    ) -> "Outcome":
        """Returns the outcome of a run that monitors stopped. Both mappings are by state key."""
        ending = Ending.DIVERGED if any(isinstance(monitors.get(key), NanLoss) for key in reasons) else Ending.STOPPED
        return cls(step, steps_run, "; ".join(reasons.values()), ending, stopped_by=tuple(reasons))

    @property
    def diverged(self) -> bool:
        """Whether training ended because the loss or the weights were not finite."""
        return self.ending is Ending.DIVERGED

    @property
    def is_cut_short(self) -> bool:
        """Whether running the same command again would train further."""
        return self.ending in (Ending.INTERRUPTED, Ending.FAILED)

    def to_record(self) -> dict[str, object]:
        fields = {"step": self.step, "reason": self.reason, "kind": self.ending.value}
        return fields | ({"signal": signal.Signals(self.signum).name} if self.signum else {})

    @classmethod
    def from_record(cls, fields: Mapping, steps_run: int = 0) -> "Outcome":
        fields = fields if "kind" in fields else {**fields, **_parse_first_release(fields["reason"])}
        signum = int(signal.Signals[fields["signal"]]) if "signal" in fields else None
        return cls(fields["step"], steps_run, fields["reason"], Ending(fields["kind"]), signum)


def recorded_outcome(model_dir: Path) -> Outcome | None:
    """Returns how the last `fit` in a model_dir ended, or None if it is still running or was killed."""
    ended = RunRecord(model_dir).read().get("ended")
    return Outcome.from_record(ended) if ended else None


def _parse_first_release(reason: str) -> dict[str, str]:
    """The first release recorded only the text."""
    if reason.startswith("interrupted by SIG") and (name := reason.split()[-1]) in signal.Signals.__members__:
        return {"kind": "interrupted", "signal": name}
    openings = {"failed: ": "failed", "diverged: ": "diverged", "reached step ": "last_step", USED_UP: "end_of_input"}
    return {"kind": next((kind for text, kind in openings.items() if reason.startswith(text)), "stopped")}
