"""`ema_decay`: an exponential moving average (EMA) of the weights, as a wrapper around any back end's Update."""

import dataclasses
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from estimator.model.step import Step
from estimator.model.update import Update
from estimator.run.checkpoints.format import AVERAGE, Checkpoint, CheckpointFile


class Averages(ABC):
    """A back end's averages, each on its weight's device. They are float32 at least, or small changes would be lost.

    A buffer is floating-point state that is not trained. Where it holds infinities, as a mask does, or has changed its
    shape, its average is its latest value.
    """

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.covers_buffers = True

    @abstractmethod
    def trained_names(self) -> list[str]:
        """Returns the variables that the next update may change, each once."""

    @abstractmethod
    def buffer_names(self) -> list[str]: ...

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

    The average is corrected for bias, as Adam's moments are: it starts empty, and is divided by the share of it that
    updates have filled. It is kept in that corrected form.

    It does not inherit from Update, whose empty hooks would hide those of the wrapped one.
    """

    def __init__(self, update: Update, averages: Averages, decay: float, checkpoint: Checkpoint | None) -> None:
        self._update = update
        self.averages = averages
        self._decay = decay
        self._empty_share = 1.0
        if checkpoint and AVERAGE in checkpoint.parts:
            section = checkpoint.manifest.sections[AVERAGE]
            self._empty_share = section["empty_share"]
            averages.covers_buffers = section["covers_buffers"]
            for name, saved in checkpoint.parts[AVERAGE].arrays.items():
                averages.start(name, saved)
        self._start_missing()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._update, name)

    def apply(self) -> None:
        self._start_missing()  # A layer may have been unfrozen.
        self._update.apply()
        if not self._update.overflowed():
            self._empty_share *= self._decay
            self.averages.move((1 - self._decay) / (1 - self._empty_share))

    def added_to(self, checkpoint: Checkpoint) -> Checkpoint:
        section = {"empty_share": self._empty_share, "covers_buffers": self.averages.covers_buffers}
        sections = checkpoint.manifest.sections | {AVERAGE: section}
        manifest = dataclasses.replace(checkpoint.manifest, sections=sections)
        return Checkpoint(manifest, {**checkpoint.parts, AVERAGE: CheckpointFile(self.averages.arrays())})

    def _start_missing(self) -> None:
        buffers = self.averages.buffer_names() if self.averages.covers_buffers else []
        for name in [*self.averages.trained_names(), *buffers]:
            if name not in self.averages.values:
                self.averages.start(name)


def add_average(step: Step, averages: Averages, decay: float, checkpoint: Checkpoint | None) -> AveragingUpdate:
    """Makes a GradientStep keep an average, which goes on from the checkpoint's if that has one."""
    step.gradient_update = AveragingUpdate(step.gradient_update, averages, decay, checkpoint)
    return step.gradient_update
