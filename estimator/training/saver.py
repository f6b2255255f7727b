"""The saving phase of a step: what goes into a checkpoint, and what must hold before it is committed."""

import dataclasses
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from estimator.checkpoints import format, mapped, tree
from estimator.checkpoints.format import Checkpoint, Manifest, Part
from estimator.checkpoints.writer import Writer
from estimator.core.gradients import is_finite
from estimator.core.step import Step, cursor_of
from estimator.loggers.tensorboard import Summaries
from estimator.training.resume import History, rank_part
from monitors import BaseMonitor, CheckpointSaver, NanLossDuringTrainingError

if TYPE_CHECKING:
    from estimator.estimator import Estimator


class Saver:
    """Takes the checkpoints of one `fit`."""

    def __init__(
        self,
        model: "Estimator",
        step: Step,
        monitors: Mapping[str, BaseMonitor],
        history: History,
        pins: Mapping[str, int],
        writer: Writer,
        summaries: Summaries,
    ) -> None:
        self.writer = writer
        on_schedule = any(isinstance(monitor, CheckpointSaver) for monitor in monitors.values())
        self.on_schedule = step.distribution.broadcast(on_schedule)
        self.saved_step = model.graph.steps_done
        self._model, self._step, self._monitors, self._history = model, step, monitors, history
        self._pins, self._summaries = dict(pins), summaries
        self._started = time.monotonic() - history.seconds
        self._trainable = model.graph.names(trainable_only=True)
        for owner, state in [(step, step.state_dict), (model, model.state_dict)]:
            if not state.__module__.startswith("estimator."):
                tree.split(state(), f"state of {type(owner).__name__}")  # Fails now, not at the first save.

    def save(self, *, scheduled: bool, pins: set[str], stopped_by: dict[str, str]) -> None:
        """Returns once the state is copied. The writer commits it in the background."""
        step = self._model.graph.steps_done
        for monitor in self._monitors.values():
            monitor.before_save(step)
        self._pins |= dict.fromkeys(pins, step)
        snapshot = self._snapshot(scheduled, stopped_by)
        if self._step.distribution.is_chief:
            self._summaries.flush()
            self.writer.save(snapshot, self._before_commit)
        self.saved_step = step

    def keep_in_memory(self, stopped_by: dict[str, str]) -> Checkpoint:
        """Returns what `save` would write, for a run whose checkpoints are turned off."""
        return _copied(self._snapshot(False, stopped_by))

    def weights(self) -> Checkpoint:
        """Returns as much of a checkpoint as evaluation needs. The other workers take no part."""
        graph = self._model.graph
        parts = {format.VARIABLES: Part(graph.arrays())} | self._model_part()
        return _copied(
            Checkpoint(Manifest(graph.steps_done, sections={"run": dataclasses.asdict(self._history)}), parts)
        )

    def _model_part(self) -> dict[str, Part]:
        state = self._model.state_dict()
        return {format.MODEL: Part.of(state, f"state of {type(self._model).__name__}")} if state else {}

    def _snapshot(self, scheduled: bool, stopped_by: dict[str, str]) -> Checkpoint:
        history, graph, cursor = self._history, self._model.graph, cursor_of(self._step)
        history.seconds, history.stopped_by = time.monotonic() - self._started, stopped_by
        period = self._model.config.keep_checkpoint_every_n_hours * 3600
        if milestone := scheduled and history.seconds > history.milestone_seconds + period:
            history.milestone_seconds += period
        own = {
            "input": cursor.state_dict() if cursor else None,
            "monitors": {key: monitor.state_dict() for key, monitor in self._monitors.items()},
        }
        parts = {
            format.VARIABLES: Part(graph.arrays()),
            format.OPTIMIZER: Part.of(self._step.state_dict(), f"state of {type(self._step).__name__}"),
        }
        for rank, state in enumerate(self._step.distribution.gather(own, "send their state for a checkpoint")):
            parts[rank_part(rank)] = Part.of(state, "state of the input and the monitors")
        parts |= self._model_part()
        sections = {"run": dataclasses.asdict(history)}
        return Checkpoint(Manifest(graph.steps_done, dict(self._pins), scheduled, milestone, sections), parts)

    def _before_commit(self, checkpoint: Checkpoint) -> None:
        arrays = checkpoint.parts[format.VARIABLES].arrays
        for name in self._trainable:
            if name in arrays and not all(map(is_finite, mapped.blocks(arrays[name]))):
                detail = f"variable {name!r} is not finite, so no checkpoint was written"
                raise NanLossDuringTrainingError(checkpoint.manifest.step, detail)
        self._summaries.sync()  # A rerun never rewrites the curves up to a checkpoint, so they must outlive it.


def _copied(checkpoint: Checkpoint) -> Checkpoint:
    parts = {
        name: Part({key: array.copy() for key, array in part.arrays.items()}, part.skeleton)
        for name, part in checkpoint.parts.items()
    }
    return Checkpoint(checkpoint.manifest, parts)
