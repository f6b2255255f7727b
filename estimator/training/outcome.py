"""How a `fit` ended. Its reason is also noted in run.json, where other processes read it."""

import dataclasses

USED_UP = "the input is used up"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a `fit` ended. `steps_run` is 0 if there was nothing left to do."""

    step: int
    steps_run: int
    reason: str

    @property
    def diverged(self) -> bool:
        return "diverged: " in self.reason


def is_cut_short(reason: str) -> bool:
    """Tells whether the same command would go on from a run that ended for this reason."""
    return reason.startswith(("interrupted", "failed"))
