"""`ema_decay`: an exponential moving average (EMA) of the weights, as a wrapper around any back end's Update."""

import dataclasses
import logging
import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from estimator.model.step import Step
from estimator.model.update import Update
from estimator.run.checkpoints.format import AVERAGE, Checkpoint, CheckpointFile

_FORGOTTEN = 0.05  # The share of the average below which its starting weights no longer matter.

_log = logging.getLogger(__name__)


class Averages(ABC):
    """A back end's averages, each on its weight's device. They are float32 at least, or small changes would be lost."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    @abstractmethod
    def trained_names(self) -> list[str]:
        """Returns the variables that the next update may change, each once."""

    @abstractmethod
    def start(self, name: str, saved: np.ndarray | None = None) -> None:
        """Starts a variable's average from a copy of `saved`, or else of its present value."""

    @abstractmethod
    def move(self, fraction: float) -> None:
        """Moves each average this fraction of the way to its weight, without waiting for the device."""

    @abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the averages on the host, under the names that a checkpoint has for their variables."""

    @abstractmethod
    def swapped_in(self) -> AbstractContextManager[None]:
        """Gives the graph the averages as its weights for the length of a block, and then its own back, bit for bit."""


class AveragingUpdate:
    """An Update that follows each `apply` of the one that it wraps with a step of the average.

    It does not inherit from Update, whose empty hooks would hide those of the wrapped one.
    """

    def __init__(self, update: Update, averages: Averages, decay: float, checkpoint: Checkpoint | None) -> None:
        self._update = update
        self.averages = averages
        self._decay = decay
        self._start_share = 1.0
        self._has_warned = False
        if checkpoint and AVERAGE in checkpoint.parts:
            self._start_share = checkpoint.manifest.sections[AVERAGE]["start_share"]
            for name, saved in checkpoint.parts[AVERAGE].arrays.items():
                averages.start(name, saved)
        self._start_missing()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._update, name)

    def apply(self) -> None:
        self._start_missing()  # A layer may have been unfrozen.
        self._update.apply()
        if not self._update.overflowed():
            self.averages.move(1 - self._decay)
            self._start_share *= self._decay

    def warn_if_short(self, steps_left: int) -> None:
        """Warns, once, if the average will still remember its start after so many more steps."""
        share = self._start_share * self._decay**steps_left
        if share > _FORGOTTEN and self._decay and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "This run is too short for ema_decay=%s: at its end, %.0f%% of the average, which evaluation and "
                "prediction use, is still the weights that it started from. Lower ema_decay, or train %d more steps.",
                *(self._decay, 100 * share, math.ceil(math.log(_FORGOTTEN / share, self._decay))),
            )

    def added_to(self, checkpoint: Checkpoint) -> Checkpoint:
        sections = checkpoint.manifest.sections | {AVERAGE: {"start_share": self._start_share}}
        manifest = dataclasses.replace(checkpoint.manifest, sections=sections)
        return Checkpoint(manifest, {**checkpoint.parts, AVERAGE: CheckpointFile(self.averages.arrays())})

    def _start_missing(self) -> None:
        for name in self.averages.trained_names():
            if name not in self.averages.values:
                self.averages.start(name)


def add_average(step: Step, averages: Averages, decay: float, checkpoint: Checkpoint | None) -> AveragingUpdate:
    """Makes a GradientStep keep an average, which goes on from the checkpoint's if that has one."""
    step.gradient_update = AveragingUpdate(step.gradient_update, averages, decay, checkpoint)
    return step.gradient_update
