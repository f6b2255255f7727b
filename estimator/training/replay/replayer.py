"""Rebuilds the state before a step, with the training loop itself, and checks each loss against the record.

Nothing here takes the lock or writes: the loop gets no CheckpointSaver, a Logger that does nothing, and none of the
run's monitors. What those did to training is taken from the record instead.
"""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from estimator.data import Cursor, InputFn
from estimator.data.cursor import peek_or_none
from estimator.data.origins import watched
from estimator.distribute import connect
from estimator.errors import ConfigError, DataError, NotFittedError
from estimator.loggers import Logger, tensorboard
from estimator.model.feed import Feed
from estimator.model.protocol import Model
from estimator.model.step import Step, cursor_of
from estimator.model.update import update_of
from estimator.run import losses
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.checkpoints.writer import Writer
from estimator.run.outcome import Ending, recorded_outcome
from estimator.run_config import cluster_of
from estimator.training import changes, loop
from estimator.training.epochs import Epochs
from estimator.training.loader import Loader
from estimator.training.replay.observation import observe
from estimator.training.replay.result import Replay
from estimator.training.replay.watched_feed import WatchedFeed
from estimator.training.resume import ResumePoint
from estimator.training.run_info import RunInfo
from estimator.training.saver import Saver
from estimator.training.session import RunSession
from estimator.training.start import FitOptions, Start
from monitors import BaseMonitor, ProgressBar
from monitors.nan_loss import GUARD


class GivenUp(Exception):
    """A replay with a deadline has passed it, or has turned out not to be faithful."""


def recorded_run(model_dir: Path, step: int) -> RunInfo:
    """Returns how the run was set up at `step`, as far as is known, and refuses a step that it never reached."""
    if (info := RunInfo.recorded(model_dir, step)) is None:
        raise NotFittedError(f"There is no run in {model_dir} to replay. Train the model first, or check model_dir.")
    ended = recorded_outcome(model_dir)
    saved = next(directory.manifests(model_dir), None)
    last = max(*losses.read(model_dir).steps[-1:], saved[1].step if saved else 0, ended.step if ended else 0)
    if step > last + (ended is None or ended.ending is Ending.FAILED):  # The next step may be the one that failed.
        raise ConfigError(
            f"Step {step} cannot be replayed, because the run in {model_dir} has reached only step {last}."
        )
    return info


def checkpoint_before(model_dir: Path, step: int) -> Checkpoint | None:
    for folder, manifest in directory.manifests(model_dir):
        if manifest.step < step:
            with contextlib.suppress(format.Damaged):  # Or just rotated away by the live run.
                return format.read(folder)
    return None


class Replayer:
    """Serves one replay. In a cluster every worker has one.

    Args:
        run_dir: The run whose record counts. The checkpoints are those of the model's own model_dir.
        deadline: A `time.monotonic`. With one, the replay shows no progress, and may raise GivenUp.
    """

    def __init__(
        self, model: Model, loader: Loader, options: FitOptions, run_dir: Path, deadline: float | None = None
    ) -> None:
        if model.config.num_ps_replicas or model.config.task_type == "evaluator":
            raise ConfigError("A replay runs on workers alone. Take the ps and evaluator tasks out of TF_CONFIG.")
        self._model = model
        self._run_dir = run_dir
        self._deadline = deadline
        self._distribution = connect(cluster_of(model.config))
        self._resources = contextlib.ExitStack()
        self._loader = loader
        self._start = Start(model, loader, options, self._distribution, self._resources)

    def replay(self, step: int, input_fn: InputFn) -> Replay:
        model = self._model
        distribution = self._distribution
        with self._resources, distribution.together(), np.errstate(all="ignore"):
            checkpoint = checkpoint_before(model.model_dir, step) if distribution.is_chief else None
            then, checker = self._read_record(step, checkpoint.manifest.step if checkpoint else 0)
            has_kept = self._keep_weights()
            resume = self._start.at(checkpoint, then.seed, None)
            resume.info.skip_steps = then.skip_steps
            resume.info.sets_epoch = then.sets_epoch
            feed = cast(WatchedFeed, self._start.open_feed(watched(input_fn), WatchedFeed))
            cursor = feed.preview()
            changed = changes.since(then, 0 if checker.first_difference else resume.step, model, cursor)
            same_input = resume.is_same_input(cursor, adds_steps=False) or _was_edited_since(then, resume, cursor)
            same_input = distribution.broadcast(same_input)
            train_step = self._start.make_step(feed)
            if not (checkpoint or has_kept):
                self._keep_weights()
            if same_input:
                resume.continue_input(train_step, feed)
            checker.update = update_of(train_step)

            self._advance(train_step, feed, checker, step)
            result = model.graph.locked(observe)(model, train_step, feed)
        checker.check(step, result.loss)
        result.rebuilt_from = resume.step
        result.first_difference = checker.first_difference
        if checker.first_difference is not None:
            result.faithful = False
        elif step in checker.recorded or (step in then.skip_steps and step - 1 in checker.recorded):
            result.faithful = True
        result.changes = [] if result.faithful else changed
        if step in then.skip_steps:
            result.notes.append("The run skipped this step. This is what it would have been.")
        return result

    def _read_record(self, step: int, start: int) -> tuple[RunInfo, "_Checker"]:
        """The chief reads it for all, since the others need not see its disk."""
        record: Any = None
        if self._distribution.is_chief:
            then = recorded_run(self._run_dir, step)
            is_validated = any(owner.startswith("ValidationMonitor") for owner in then.setup or then.settings)
            points = tensorboard.read_scalars(self._run_dir / "eval") if is_validated else ()
            validations = [(at, value) for tag, at, value, _ in points if tag == "loss" and start < at < step]
            recorded = losses.read(self._run_dir)
            parted = recorded.between(1, start).first_difference(losses.read(self._model.model_dir))  # Only a fork can.
            record = then.sections(), tuple(recorded.between(start, step)), validations, parted
        sections, recorded, validations, parted = self._distribution.broadcast(record, "read the run's record")
        then = RunInfo.from_sections(sections)
        workers = self._distribution.num_replicas
        if then.virtual_workers != (today := self._model.config.virtual_workers):
            raise ConfigError(
                f"Step {step} was taken with virtual_workers={then.virtual_workers}, so it cannot be replayed with "
                f"{today}. Give the old value to RunConfig, or override run_config.virtual_workers."
            )
        if then.workers != workers and not then.virtual_workers:
            raise ConfigError(
                f"Step {step} was taken by {then.workers} worker(s), so it takes as many to replay it, not {workers}. "
                "Start this program as the run was started. `estimator replay` does so by itself."
            )
        checker = _Checker(losses.Losses(*recorded), dict(validations), then.guards, self._deadline)
        checker.first_difference = parted
        return then, checker

    def _keep_weights(self) -> bool:
        """A torch module that `build` keeps is the user's own object, so it gets these weights back at the end."""
        graph = self._model.graph
        if is_module := not graph.is_sharded and bool(graph.modules_in(graph.variables)):
            self._resources.callback(graph.assign, {name: array.copy() for name, array in graph.arrays().items()})
        return is_module

    def _advance(self, train_step: Step, feed: Feed, checker: "_Checker", step: int) -> None:
        """Takes the steps before `step`, and leaves the input and the epoch ready for that one."""
        model = self._model
        resume = self._start.resume
        monitors: dict[str, BaseMonitor] = {"checker": checker}
        if self._deadline is None and train_step.distribution.is_chief:
            monitors["progress"] = ProgressBar()
        writer = Writer(model.model_dir, None)
        logger = Logger()
        unopened = losses.LossRecorder(model.model_dir, resume.step)
        saver = Saver(model, train_step, monitors, resume.info, {}, writer, logger, unopened, self._loader.requires())
        session = RunSession(model, train_step, monitors, resume.info, logger, writer, unopened)
        session.total_steps = step - 1
        for monitor in monitors.values():
            monitor.session = session
        with loop.monitored(session, step - 1):
            while True:
                cursor = self._cursor_with_a_batch(train_step, feed)
                epochs = Epochs(train_step, session, resume.info)
                if session.global_step == step - 1:
                    return epochs.enter(cursor.epoch) if cursor else None
                if not loop.run(train_step, session, saver, epochs, step - 1, lambda: None).steps_run:
                    raise DataError(f"The Step has no batch for step {session.global_step + 1}.")

    def _cursor_with_a_batch(self, train_step: Step, feed: Feed) -> Cursor | None:
        """A program that calls `fit` in a loop starts a used-up input again, and so must its replay."""
        for is_last_try in (False, True):
            cursor = cursor_of(train_step)
            if cursor is None or self._distribution.any(peek_or_none(cursor) is not None):
                return cursor
            if not is_last_try:
                self._start.resume.start_input_again(train_step, feed, cursor.state_dict())
        raise DataError(
            f"The input ends at step {self._model.graph.steps_done}, so it cannot be the one that the run read."
        )


def _was_edited_since(then: RunInfo, resume: ResumePoint, cursor: Cursor) -> bool:
    """Tells whether the run used one input from the checkpoint on, so that any difference is a later edit.

    The checkpoint's position then still finds the step's rows, as after one of them was mended.
    """
    saved = resume.info
    is_kept = (then.input, then.input_checksum) == (saved.input, saved.input_checksum)
    return is_kept and None not in (resume.checkpoint, saved.input, cursor.identity)


class _Checker(BaseMonitor):
    """Compares each loss with the record, and does to the Step what the run's NanLoss and validation did."""

    def __init__(
        self, recorded: losses.Losses, validations: Mapping[int, float], guards: bool, deadline: float | None
    ) -> None:
        super().__init__()
        self.recorded = dict(zip(recorded.steps.tolist(), recorded.values.tolist(), strict=True))
        self._validations = validations
        self._guards = guards
        self._deadline = deadline
        self.first_difference: int | None = None
        self.update: Any = None

    def step_begin(self, step: int) -> Sequence[str]:
        return [GUARD] if self._guards or step not in self.recorded else []  # The first release recorded neither.

    def step_end(self, step: int, output: Mapping[str, Any]) -> None:
        self.check(step, float(np.mean(np.asarray(output["loss"], np.float64))))
        if self.update and step in self._validations:
            self.update.validation_end(self._validations[step])

    def check(self, step: int, loss: float) -> None:
        recorded = self.recorded.get(step, loss)
        if self.first_difference is None and recorded != loss and not (math.isnan(recorded) and math.isnan(loss)):
            self.first_difference = step
        if self._deadline is not None and (self.first_difference or time.monotonic() > self._deadline):
            raise GivenUp
