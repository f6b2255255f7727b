"""How a `fit` ended."""

import dataclasses
import enum
import signal
from collections.abc import Mapping
from typing import Any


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
    phase: int | None = dataclasses.field(default=None, repr=False)  # The earlier phase that this call repeated.

    @classmethod
    def reached(cls, step: int, steps_run: int = 0) -> "Outcome":
        return cls(step, steps_run, f"reached step {step}", Ending.LAST_STEP)

    @classmethod
    def used_up(cls, step: int, steps_run: int = 0) -> "Outcome":
        return cls(step, steps_run, "the input is used up", Ending.END_OF_INPUT)

    @classmethod
    def interrupted(cls, step: int, steps_run: int, signum: int) -> "Outcome":
        return cls(step, steps_run, f"interrupted by {signal.Signals(signum).name}", Ending.INTERRUPTED, signum)

    @property
    def diverged(self) -> bool:
        """Whether training ended because the loss or the weights were not finite."""
        return self.ending is Ending.DIVERGED

    @property
    def is_cut_short(self) -> bool:
        """Whether running the same command again would train further."""
        return self.ending in (Ending.INTERRUPTED, Ending.FAILED)

    def to_json(self) -> dict[str, Any]:
        fields = {"step": self.step, "reason": self.reason, "kind": self.ending.value}
        if self.signum:
            fields["signal"] = signal.Signals(self.signum).name
        return fields

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], steps_run: int = 0) -> "Outcome":
        signum = int(signal.Signals[fields["signal"]]) if "signal" in fields else None
        return cls(fields["step"], steps_run, fields["reason"], Ending(fields["kind"]), signum)
