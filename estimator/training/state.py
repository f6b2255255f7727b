"""TrainState: all that a checkpoint holds, as live objects. Training and replaying both restore one, and step it."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator import combinations
from estimator.data import Cursor, InputFn
from estimator.data.batches import fingerprint
from estimator.data.cursor import peek_or_none
from estimator.data.loaders import from_its_seeds
from estimator.distribute import Distribution, signals
from estimator.errors import ConfigError, DataError
from estimator.model import loading, restoring
from estimator.model.averaging import AveragingUpdate, add_average
from estimator.model.feed import EpochSetter, Feed
from estimator.model.graph import get_or_create_global_step
from estimator.model.model_graph import limited_cores
from estimator.model.protocol import Model, inherits
from estimator.model.step import Step
from estimator.model.update import GradientStep
from estimator.model.warm_start import Translation
from estimator.run import Progress, Setup
from estimator.run.checkpoints import format, frozen, tree
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest
from estimator.run.checkpoints.slices import Slice
from estimator.run.setup.changes import DETERMINISTIC
from estimator.training import broadcast
from estimator.training.attributes import TrainedAttributes
from estimator.training.draws import GlobalDraws
from estimator.training.monitor_set import MonitorSet
from estimator.training.unused_options import refuse_unused


class TrainState(contextlib.ExitStack):
    """The model, its Step, the input's position and the monitors. It closes what it has opened when its block ends.

    A state comes back in stages, so that a run with nothing to do pays only for the first ones: `restore`,
    `restore_model`, `open_input`, `build` and `seek`. Every worker goes through them together.

    Attributes:
        checkpoint: What it is being restored from, or None for a new run.
        first_step: The step that it was restored to.
        is_resumable: Whether training can go on from it. An Ensemble's checkpoint has only weights.
        setup: What a snapshot says of the run.
    """

    def __init__(self, model: Model, workers: Distribution, monitors: MonitorSet) -> None:
        super().__init__()
        self.model = model
        self.graph = model.graph
        self.workers = workers
        self.monitors = monitors
        self.progress = Progress()
        self.pins: dict[str, int] = {}
        self.average: AveragingUpdate | None = None
        self.position: Mapping[str, Any] | None = None  # The input's, as it was saved.
        self.epoch_setter = EpochSetter()
        self._draws = GlobalDraws(self.graph)
        self._warm_start: Translation | None = None

    # Restoring.

    def restore(self, checkpoint: Checkpoint | None, seed: int) -> None:
        """Puts the step, the progress and the monitors at a checkpoint, or at the start. Only the chief's count."""
        if self.workers.num_replicas > 1:
            checkpoint = broadcast.share_checkpoint(checkpoint, self.workers, self.graph, self.model.stored_run)
        self.checkpoint = checkpoint
        self.graph.seed = self.workers.broadcast(seed)
        self.setup = (
            Setup.of(checkpoint) if checkpoint else Setup(self.graph.seed, defaults=self.model.defaults_of_parent)
        )
        self.first_step = checkpoint.manifest.step if checkpoint else self.model.step_of_new_run
        monitor_states = {}
        changes = None
        self.is_resumable = not checkpoint or format.rank_part(0) in checkpoint.parts
        if checkpoint and self.is_resumable:
            self.progress = Progress(**tree.copy(vars(Progress.of(checkpoint))))
            self.pins = dict(checkpoint.manifest.pins)
            rank = self.workers.rank if self.setup.workers == self.workers.num_replicas else 0
            own = checkpoint.parts[format.rank_part(rank)].state()
            self.position = own["input"]
            monitor_states = own["monitors"]
            changes = [] if rank else restoring.entries_in(checkpoint)
            changes += restoring.from_state(own.get("attributes"))
            if self.setup.workers == self.workers.num_replicas:
                self._draws.saved = tree.copy(own.get("generators"))
        self.monitors.orient(self.model, self.setup)
        self.monitors.restore(monitor_states)
        self.attributes = TrainedAttributes(self.model, self.monitors, changes)
        self.callback(self.attributes.close)

        get_or_create_global_step(self.graph)[()] = self.first_step
        self.graph.epoch = self.progress.epoch
        self._adopt_settings()
        self.enter_context(self.graph.as_default())
        self.enter_context(self.graph.own_generators())
        self.enter_context(self.graph.running())
        self.enter_context(signals.sparing_loader_workers())

    def _adopt_settings(self) -> None:
        """A run keeps its kernels and, as far as there are cores, its threads, whose number decides how sums round."""
        graph = self.graph
        graph.defaults = self.setup.defaults
        self.callback(setattr, graph, "settings", graph.settings)
        if self.model.config.deterministic is None and DETERMINISTIC in self.setup.defaults:
            self.callback(setattr, graph, "deterministic", graph.deterministic)
            graph.deterministic = self.setup.defaults[DETERMINISTIC]
        recorded = int(self.setup.environment.get("threads", 0))
        is_free = graph.can_set_threads and not graph.settings.intra_op_parallelism_threads
        if is_free and recorded not in (0, graph.thread_count()) and self.setup.workers == self.workers.num_replicas:
            threads = min(recorded, limited_cores())
            graph.settings = dataclasses.replace(graph.settings, intra_op_parallelism_threads=threads)

    def must_be_untrained(self) -> None:
        """Has `build` refuse a module that an earlier run has trained."""
        self.callback(setattr, self.graph, "needs_untrained", self.graph.needs_untrained)
        self.graph.needs_untrained = True

    def restore_model(self, input_fn: InputFn) -> None:
        """Gives the model its saved state, or else has it study the data."""
        if self.checkpoint:
            self.attributes.after_input()  # It may be open already.
            loading.restore_state(self.model, self.checkpoint)
            self.attributes.before_input()
            return
        self.graph.before_fetch(0, -1)  # It may open the input.
        self._warm_start = loading.start_afresh(self.model, input_fn, training=True)
        if self.workers.num_replicas > 1:
            broadcast.copy_from_chief(self.workers, self.model.state_dict, self.model.load_state_dict)

    def open_input(self, input_fn: InputFn, passes: int | None, feed_type: type[Feed] = Feed) -> None:
        """Makes the `feed`, at the input's start."""
        self.attributes.before_input()
        self.feed = feed_type(
            input_fn if self.checkpoint else from_its_seeds(input_fn),
            seed=self._input_seed,
            num_epochs=passes,
            transform=self.model.transform,
            before_fetch=self._draws.before_fetch,
            distribution=self.workers,
            first_epoch=self.progress.first_epoch,
            set_epoch=self.epoch_setter,
            as_batch=self.model.item_as_batch,
        )
        self.callback(self.feed.close)

    def build(self, ema_decay: float | None) -> None:
        """Builds the model on the first batch, and makes its `step` with the optimizer restored."""
        graph = self.graph
        checkpoint = self.checkpoint
        self.attributes.rewind()
        batch = peek_or_none(self.feed.preview()) or ({}, None)
        if not batch[0] and batch[1] is None:
            raise DataError("The training input has no batches.")
        self.progress.input_columns = self.progress.input_columns or self.input_columns()
        self.attributes.after_input()
        features, _ = self.feed.transform(*batch)
        self._build_model(features)
        self.progress.feature_shapes = dict(sorted(graph.trained_shapes, key=str))
        self.progress.feature_types = loading.feature_types(features)

        self.step = step = self._make_step()
        if checkpoint:
            saved = checkpoint.parts[format.OPTIMIZER].state()
            # GradientStep copies out of the file's read-only memory, whereas a user's Step may keep what it is given.
            step.load_state_dict(saved if inherits(step, GradientStep, "load_state_dict") else tree.copy(saved))
        elif self.model.warm_start_from and step.gradient_update:
            step.gradient_update.warm_start()
        self.attributes.after_build(step, self.setup)
        if ema_decay is not None or (step.gradient_update and step.gradient_update.has_evaluation_weights):
            self.average = add_average(step, graph.make_averages(), ema_decay or 0, checkpoint)  # 0 keeps the latest.

        loading.state_part(self.model)  # State that cannot be saved fails now, and not at the first save.
        if not inherits(step, GradientStep, "state_dict"):
            self._step_part()
        graph.reseed("start", self.first_step, self.workers.rank)
        self._started = time.monotonic() - self.progress.seconds

    def fill_module(self, *, has_input: bool) -> None:
        """Takes the place of `build` in a run that has nothing to train."""
        if batch := has_input and peek_or_none(self.feed.preview()):
            self._build_model(self.feed.transform(*batch)[0])
        else:
            with loading.dummy_features(self.progress) as features:
                self._build_model(features)
        if self.checkpoint and format.AVERAGE in self.checkpoint.parts and self.model.ema_decay is None:
            self.graph.assign(self.checkpoint.parts[format.AVERAGE].arrays)  # An optimizer's evaluation weights.
        self.attributes.load(is_built=True)

    def _build_model(self, features: Any) -> None:
        graph = self.graph
        checkpoint = self.checkpoint
        loading.build(self.model, graph, features, checkpoint or self._warm_start)
        self._warm_start = None
        if self.workers.num_replicas > 1 and (not checkpoint or frozen.omitted(checkpoint.manifest)):
            broadcast.copy_from_chief(self.workers, lambda: broadcast.replicated_arrays(graph), graph.assign)

    def seek(self) -> bool:
        """Moves the input to its saved position, and tells whether anything is left of it."""
        has_batch = True
        if self.cursor and self.position is not None:
            self.cursor.load_state_dict(self._comparable(self.position))
            has_batch = self.has_batch("find its place in the input")
        self._draws.resume()
        return has_batch

    def _comparable(self, position: Mapping[str, Any]) -> Mapping[str, Any]:
        """An input that reads restored state, such as a replay buffer, is not meant to repeat its first batch."""
        reads_state = self.setup.data and self.setup.data.first_batch is None
        if reads_state and self.attributes.has_saved and "first_batch" in position:
            return {**position, "first_batch": None}
        return position

    def _make_step(self) -> Step:
        step = self.model.make_step(self.feed, self.workers)
        if not isinstance(step, Step):
            raise ConfigError(f"make_step must return a Step, not {type(step).__name__}.")
        if step.distribution.num_replicas != self.workers.num_replicas:
            raise ConfigError(f"make_step must pass its `distribution` on to {type(step).__name__}.")
        if not isinstance(step, GradientStep):
            combinations.check({combinations.OWN_STEP, *self.model.options_in_use()})
        elif self.model.config.virtual_workers:
            step.check_virtual(self.feed)
        refuse_unused(self.model, step)
        step.initialize()
        self.callback(lambda: step.input_cursor.close() if step.input_cursor else None)
        return step

    # The input.

    @property
    def cursor(self) -> Cursor | None:
        return self.step.input_cursor

    def input_columns(self) -> list[str]:
        """Returns the names of the features in the first batch. Call it before `build` ends."""
        features, _ = peek_or_none(self.feed.preview()) or ({}, None)
        return list(map(str, features)) if isinstance(features, Mapping) else []

    def has_batch(self, purpose: str = "agree") -> bool:
        return self.cursor is None or self.workers.any(peek_or_none(self.cursor) is not None, purpose)

    def enter_epoch(self, cursor_epoch: int) -> None:
        """Called before a step, with the epoch of the batch that has been fetched for it."""
        self.progress.epoch = self.graph.epoch = self.progress.epoch_number(cursor_epoch)

    def begins_otherwise(self, cursor: Cursor) -> bool:
        """Tells whether an iterable that is at its start has another first batch than the saved one had."""
        first = peek_or_none(cursor) if self.position and self.position["epoch"] == 0 else None
        differs = first is not None and self.position is not None and self.position["first_batch"] != fingerprint(first)
        return self.workers.any(differs)

    def count_passes(self, position: Mapping[str, Any]) -> None:
        """Numbers the passes over an input that starts again after those that it has had by `position`."""
        is_within_pass = position.get("index") or position.get("offset")
        passes = position["epoch"] + 1 if is_within_pass else position["epoch"]
        self.progress.first_epoch += max(self.workers.gather(passes, "start"))

    def start_input_again(self, position: Mapping[str, Any]) -> None:
        """Starts another pass, shuffled differently, over an input that is used up at `position`."""
        self.progress.passes += 1
        self.count_passes(position)
        self.feed.seed = self._input_seed
        self.feed.first_epoch = self.progress.first_epoch
        self.step.initialize()

    def replace_input(self) -> None:
        """Forgets all that belongs to the old input: what the monitors have learned, and its epochs."""
        self.monitors.restore({})
        self.progress.epoch_hooks = {}
        self.progress.earlier_epochs = self.progress.epoch + 1 - self.progress.first_epoch

    def forget(self, monitors: MonitorSet) -> None:
        """Has these monitors start afresh."""
        monitors.restore({})
        self.attributes.forget(monitors)

    @property
    def _input_seed(self) -> int:
        return self.graph.seed + (self.progress.passes << 32)

    # Saving.

    def snapshot(self, *, scheduled: bool, omitted: Mapping[str, frozen.Fingerprint], with_weights: bool) -> Checkpoint:
        """Returns the state as a checkpoint, less the `omitted` variables. Its arrays may be the live ones.

        A worker that writes nothing takes part without `with_weights`, and so leaves its replica on the device.
        """
        progress = self.progress
        progress.seconds = time.monotonic() - self._started
        period = self.model.config.keep_checkpoint_every_n_hours * 3600
        is_milestone = scheduled and progress.seconds > progress.milestone_seconds + period
        if is_milestone:
            progress.milestone_seconds += period
        watched = {each.pin_name for each in self.monitors.validators.values() if each.best_step is not None}
        progress.unwatched_pins = sorted(self.pins.keys() - watched)

        own = {"input": self.cursor and self.cursor.state_dict(), "monitors": self.monitors.state_dict()}
        own["generators"] = self._draws.state_dict()
        of_model, others = self.attributes.entries()
        if changes := others if self.workers.rank == 0 else of_model + others:
            own["attributes"] = restoring.to_state(changes)
        parts = {}
        if with_weights:
            parts[format.VARIABLES] = CheckpointFile(self.graph.arrays_except(omitted))
        if with_weights or not inherits(self.step, GradientStep, "state_dict"):  # The user's may need every worker.
            parts[format.OPTIMIZER] = self._step_part()
        else:
            self.step.gradient_update.attend_save()
        parts |= restoring.part_of(of_model)
        for rank, state in enumerate(self.workers.gather(own, "send their state for a checkpoint")):
            parts[format.rank_part(rank)] = CheckpointFile.of(state, "state of the input and the monitors")
        manifest = Manifest(self.graph.steps_done, dict(self.pins), scheduled, is_milestone, self._sections())
        if omitted:
            manifest.sections[frozen.SECTION] = {name: each._asdict() for name, each in omitted.items()}
        if not with_weights:
            return Checkpoint(manifest, parts | loading.state_part(self.model))
        return self._with_model_state(manifest, parts)

    def weights(self) -> Checkpoint:
        """Returns a copy of as much of a snapshot as evaluation needs. The other workers take no part."""
        manifest = Manifest(self.graph.steps_done, sections=self._sections())
        parts = {format.VARIABLES: CheckpointFile(self.graph.arrays())}
        parts |= restoring.part_of(self.attributes.entries()[0])
        return self.copied(self._with_model_state(manifest, parts))

    def copied(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns a snapshot with whole arrays of its own."""

        def copy(array: np.ndarray) -> np.ndarray:
            if isinstance(array, Slice):
                return np.concatenate(self.workers.gather(array.local, "send a slice"), array.axis)
            return array.copy()

        parts = {
            name: dataclasses.replace(part, arrays={key: copy(array) for key, array in part.arrays.items()})
            for name, part in checkpoint.parts.items()
        }
        return Checkpoint(checkpoint.manifest, parts)

    def _sections(self) -> dict[str, Any]:
        self.setup = self.setup.without_outputs()
        return {"setup": self.setup.to_json(), "progress": self.progress.to_json()}

    def _step_part(self) -> CheckpointFile:
        return CheckpointFile.of(self.step.state_dict(), f"state of {type(self.step).__name__}")

    def _with_model_state(self, manifest: Manifest, parts: dict[str, CheckpointFile]) -> Checkpoint:
        checkpoint = Checkpoint(manifest, parts | loading.state_part(self.model))
        return self.average.added_to(checkpoint) if self.average else checkpoint
