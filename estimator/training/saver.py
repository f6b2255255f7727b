"""The saving phase of a step: what goes into a checkpoint, and what must hold before it is committed."""

import time
from collections.abc import Mapping

import numpy as np

from estimator.loggers import Logger
from estimator.model.averaging import with_average
from estimator.model.protocol import Model, inherits
from estimator.model.step import Step, cursor_of
from estimator.model.update import GradientStep
from estimator.optimizers.gradients import is_finite
from estimator.run.checkpoints import format, frozen, large_arrays, tree
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest
from estimator.run.checkpoints.frozen import Fingerprint
from estimator.run.checkpoints.slices import Slice
from estimator.run.checkpoints.writer import Writer
from estimator.run.losses import LossRecorder
from estimator.training.loader import model_part
from estimator.training.run_info import RunInfo, rank_part
from monitors import BaseMonitor, CheckpointSaver, NanLossDuringTrainingError


class Saver:
    """Takes the checkpoints of one `fit`."""

    def __init__(
        self,
        model: Model,
        step: Step,
        monitors: Mapping[str, BaseMonitor],
        info: RunInfo,
        pins: Mapping[str, int],
        writer: Writer,
        logger: Logger,
        losses: LossRecorder,
        requires: tuple[str, ...],
    ) -> None:
        """`requires` is the `Manifest.requires` of the model's own state."""
        self.writer = writer
        self._requires = requires
        on_schedule = any(isinstance(monitor, CheckpointSaver) for monitor in monitors.values())
        self.on_schedule = step.distribution.broadcast(on_schedule)
        self.saved_step = model.graph.steps_done
        self._model = model
        self._step = step
        self._monitors = monitors
        self._info = info
        self._pins = dict(pins)
        self._logger = logger
        self._losses = losses
        self._started = time.monotonic() - info.seconds
        self._trainable = model.graph.trainable_names()
        model_part(model)  # State that cannot be saved fails now, and not at the first save.
        if not inherits(step, GradientStep, "state_dict"):
            tree.split(step.state_dict(), f"state of {type(step).__name__}")

    def save(self, *, scheduled: bool, pins: set[str], stopped_by: dict[str, str], is_last: bool) -> None:
        """Returns once the state is copied. The writer commits it in the background."""
        step = self._model.graph.steps_done
        for monitor in self._monitors.values():
            monitor.before_save(step)
        self._losses.flush()
        self._pins |= dict.fromkeys(pins, step)
        self._model.graph.locked(self._copy_to_writer)(scheduled, stopped_by, is_last)
        self.saved_step = step

    def keep_in_memory(self, stopped_by: dict[str, str]) -> Checkpoint:
        """Returns a whole checkpoint, for a run whose checkpoints are turned off."""
        return self._copied(self._snapshot(False, stopped_by, {}))

    def weights(self) -> Checkpoint:
        """Returns as much of a checkpoint as evaluation needs. The other workers take no part."""
        graph = self._model.graph
        parts = {format.VARIABLES: CheckpointFile(graph.arrays())} | model_part(self._model)
        manifest = Manifest(graph.steps_done, sections=self._info.sections(), requires=self._requires)
        return self._copied(with_average(Checkpoint(manifest, parts), self._step))

    def _copy_to_writer(self, scheduled: bool, stopped_by: dict[str, str], is_last: bool) -> None:
        graph = self._model.graph
        snapshot = self._snapshot(scheduled, stopped_by, graph.frozen.omit(graph.variables, thorough=is_last))
        if self._step.distribution.is_chief or graph.is_sharded:
            self.writer.save(snapshot, self._before_commit)

    def _snapshot(self, scheduled: bool, stopped_by: dict[str, str], omitted: Mapping[str, Fingerprint]) -> Checkpoint:
        info = self._info
        graph = self._model.graph
        cursor = cursor_of(self._step)
        info.seconds = time.monotonic() - self._started
        info.stopped_by = stopped_by
        period = self._model.config.keep_checkpoint_every_n_hours * 3600
        if milestone := scheduled and info.seconds > info.milestone_seconds + period:
            info.milestone_seconds += period
        own = {
            "input": cursor.state_dict() if cursor else None,
            "monitors": {key: monitor.state_dict() for key, monitor in self._monitors.items()},
        }
        parts = {
            format.VARIABLES: CheckpointFile(graph.arrays_except(omitted)),
            format.OPTIMIZER: CheckpointFile.of(self._step.state_dict(), f"state of {type(self._step).__name__}"),
        }
        for rank, state in enumerate(self._step.distribution.gather(own, "send their state for a checkpoint")):
            parts[rank_part(rank)] = CheckpointFile.of(state, "state of the input and the monitors")
        parts |= model_part(self._model)
        pins = dict(self._pins)
        sections = info.sections()
        manifest = Manifest(graph.steps_done, pins, scheduled, milestone, sections, requires=self._requires)
        return with_average(Checkpoint(frozen.marked(manifest, omitted), parts), self._step)

    def _before_commit(self, checkpoint: Checkpoint) -> None:
        own = format.VARIABLES, format.shard_name(format.VARIABLES, self._step.distribution.rank)
        arrays = {
            key: each for name in own if name in checkpoint.parts for key, each in checkpoint.parts[name].arrays.items()
        }
        for name in self._trainable:
            if name in arrays and not all(map(is_finite, large_arrays.blocks(arrays[name]))):
                detail = f"variable {name!r} is not finite, so no checkpoint was written"
                raise NanLossDuringTrainingError(checkpoint.manifest.step, detail)
        if self._step.distribution.is_chief:
            self._losses.sync()
            self._logger.sync()  # A rerun never rewrites the curves up to a checkpoint, so they must outlive it.

    def _copied(self, checkpoint: Checkpoint) -> Checkpoint:
        def copy(array: np.ndarray) -> np.ndarray:
            if isinstance(array, Slice):
                return np.concatenate(self._step.distribution.gather(array.local, "send a slice"), array.axis)
            return array.copy()

        parts = {
            name: CheckpointFile({key: copy(array) for key, array in part.arrays.items()}, part.skeleton)
            for name, part in checkpoint.parts.items()
        }
        return Checkpoint(checkpoint.manifest, parts)
