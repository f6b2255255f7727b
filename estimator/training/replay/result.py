"""What a replay found, as data and as text."""

import dataclasses
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from estimator import storage
from estimator.data import Batch
from estimator.run import Run
from monitors.terminal import printable


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class Replay:
    """One step of a run, taken again. Printing it gives a report.

    Attributes:
        batch: `(features, labels)` as the input gave them, before `transform`. Under gradient accumulation the
            microbatches are joined. In a cluster these are this worker's rows. None for a Step that has no input.
        loss: The step's loss.
        losses: The loss of each example in `batch`, times its relative weight. None if the model gives none.
        examples: The `source` and `loss` of all the workers' examples, by falling loss.
        gradient_norms: The L2 norm of each variable's gradient, before clipping. Empty for a Step of your own.
        first_non_finite: Where NaN or infinity first appears, if the loss or a gradient has any.
        outputs: All that the Step returned.
        faithful: Whether every replayed loss had the bits of the recorded one. None if there was no record.
        rebuilt_from: The step of the checkpoint that the replay began at, or 0.
        first_difference: The first step whose loss was not the recorded one.
        changes: What differs from the run as it was then, as far as is on record.
        notes: Anything that qualifies the above.
    """

    step: int
    batch: Batch | None
    loss: float
    losses: np.ndarray | None
    examples: list[dict[str, Any]]
    gradient_norms: dict[str, float]
    first_non_finite: str | None
    outputs: dict[str, Any]
    faithful: bool | None = None
    rebuilt_from: int = 0
    first_difference: int | None = None
    changes: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    was_spoiled_earlier = False  # Whether a variable was not finite before the step.

    def __repr__(self) -> str:
        return self.report()

    def report(self, most: int = 10) -> str:
        """Returns the findings as text, with the `most` highest losses and gradient norms."""
        start = f"the checkpoint of step {self.rebuilt_from}" if self.rebuilt_from else "the start"
        lines = [f"Step {self.step}, replayed from {start}: the loss is {self.loss:.6g}.", *self._verdict()]
        if self.first_non_finite:
            lines.append(f"The first value that is not finite is in {self.first_non_finite}.")
        lines += self.notes
        lines += _table("Examples by loss", [(each["source"], each["loss"]) for each in self.examples], most)
        norms = sorted(self.gradient_norms.items(), key=lambda item: falling(item[1]))
        lines += _table("Gradient norms", norms, most)
        return "\n".join(printable(line, one_line=True) for line in lines)

    def _verdict(self) -> list[str]:
        if self.faithful:
            return ["The replay is faithful: every loss has the bits that the run recorded."]
        if self.faithful is None:
            opening = "Whether the replay is faithful is unknown, as the run recorded no loss for this step."
            if self.changes:
                opening += " What has changed:"
            return [opening, *(f"  {each}" for each in self.changes)]
        unknown = (
            "Nothing on record. Look for a monitor that changes the model (a replay runs none), a module that `build` "
            "does not make anew, a generator without a seed, or kernels that are not deterministic."
        )
        return [
            f"The replay is NOT faithful: from step {self.first_difference}, its losses are not the recorded ones. "
            "What has changed:",
            *(f"  {each}" for each in self.changes or [unknown]),
        ]


def falling(value: float | None) -> tuple[bool, float]:
    """A key that sorts NaN first, and then from high to low."""
    return (False, 0) if value is None or math.isnan(value) else (True, -value)


def command(run: Run, step: int) -> str:
    """Returns what a user types to replay a step: a command if the run came from a config, and else Python."""
    config = run.config_file
    if not config.exists():
        return f"model.replay({step}, ...) with the input that fit had"
    if storage.is_url(config):  # A config must be a local file.
        return f"estimator replay CONFIG --step {step}"
    shown = str(config.relative_to(Path.cwd()) if config.is_relative_to(Path.cwd()) else config)
    return f"estimator replay {shlex.quote(f'./{shown}' if shown.startswith('-') else shown)} --step {step}"


def _table(title: str, rows: Sequence[tuple[str, float | None]], most: int) -> list[str]:
    if not rows:
        return []
    width = max(len(name) for name, _ in rows[:most])
    shown = [
        f"  {name:{width}}  {'' if value is None else format(value, '.6g')}".rstrip() for name, value in rows[:most]
    ]
    return ["", title + (f" ({most} of {len(rows):,})" if len(rows) > most else ""), *shown]
