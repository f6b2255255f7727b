"""One call of `fit`: puts the run back where it was, and hands it to the loop if anything is left to do."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from estimator.data import Cursor, InputFn
from estimator.distribute import connect
from estimator.errors import CheckpointError, ConfigError, DataError
from estimator.model.protocol import Model
from estimator.model.step import Step
from estimator.run.outcome import USED_UP, Ending, Outcome
from estimator.run_config import cluster_of
from estimator.training import (
    broadcast,
    changes,
    closing_validation,
    epochs,
    held_out,
    loop,
    monitor_state,
    skipping,
)
from estimator.training.input_changes import InputChanges
from estimator.training.loader import Loader
from estimator.training.remote_validation import RemoteValidator
from estimator.training.resume import ResumePoint
from estimator.training.run_dir import RunDirectory
from estimator.training.saver import Saver
from estimator.training.session import RunSession
from estimator.training.start import FitOptions, Start
from estimator.training.weights import WeightFinder, newer
from monitors import BaseMonitor, NanLoss, NanLossDuringTrainingError, ValidationMonitor
from monitors.announcing import announce
from monitors.errors import SettingError

_TO_GO_ON = {Ending.LAST_STEP: "raise max_steps", Ending.END_OF_INPUT: "raise num_epochs"}

_log = logging.getLogger(__name__)


class Trainer:
    """Serves one `fit`. In a cluster every worker has one, and they go through the same calls in the same order."""

    def __init__(
        self, model: Model, finder: WeightFinder, loader: Loader, monitors: Sequence[BaseMonitor], options: FitOptions
    ) -> None:
        self._model = model
        self._finder = finder
        self._graph = model.graph
        everyone = monitor_state.assemble(monitors, model.config)
        self._options = options
        self._distribution = connect(cluster_of(model.config))
        self._is_chief = model.config.is_chief
        self._monitors = {key: each for key, each in everyone.items() if self._is_chief or each.run_on_all_workers}
        self._directory = RunDirectory(model.model_dir, model.config, is_sharded=model.graph.is_sharded)
        self._resources = contextlib.ExitStack()
        self._loader = loader
        self._start = Start(model, loader, options, self._distribution, self._resources)
        self._built: Step | None = None

    def fit(self, input_fn: InputFn) -> None:
        """Trains if there is anything left to do, and sets the model's `outcome` either way."""
        with self._resources as resources:
            with self._distribution.together():
                resources.enter_context(self._directory)
                self._resume = self._find_resume_point()
                self._inputs = InputChanges(self._resume, self._monitors, self._distribution)
                steps = self._options.steps
                last_step = self._options.max_steps if steps is None else self._resume.step + steps
                ready = self._set_up(input_fn, last_step)
                if isinstance(ready, Step):
                    self._train(ready, last_step)
                else:
                    self._finish_without_training(ready)
            # Also after a run that had nothing to do: an earlier process may have been killed just before this.
            if self._is_chief and self._model.outcome.step and not self._model.outcome.diverged:
                for monitor in self._monitors.values():
                    monitor.after_training(self._model)

    def _find_resume_point(self) -> ResumePoint:
        checkpoint = None
        seed = 0
        if self._is_chief:
            checkpoint = newer(self._directory.read_newest(), self._finder.unsaved)
            seed = self._directory.choose_seed(checkpoint)
        return self._start.at(checkpoint, seed, self._model.outcome)

    def _set_up(self, input_fn: InputFn, last_step: int | None) -> Step | Outcome:
        """Returns the Step, ready for the next batch, or else the reason why there is nothing to train."""
        model = self._model
        resume = self._resume
        distribution = self._distribution
        options = self._options
        if len(set(limits := distribution.gather(last_step, "start"))) > 1:
            raise ConfigError(f"The workers must all train to the same step, but their last steps are {limits}.")
        if len(set(counts := distribution.gather(model.config.virtual_workers, "start"))) > 1:
            raise ConfigError(f"The workers must all have the same virtual_workers, but theirs are {counts}.")
        monitor_state.restore(self._monitors, resume.saved["monitors"])
        is_reached = last_step is not None and resume.step >= last_step
        skipping.adopt(resume.info, resume.step, distribution.broadcast(sorted(options.skip_steps)))
        if is_reached and not resume.checkpoint:
            return loop.reached(0, 0)
        self._feed = feed = self._start.open_feed(input_fn)
        inputs = self._inputs
        if is_reached:
            outcome = resume.stop_still_in_force(self._monitors) or loop.reached(resume.step, 0)
            return self._report_changes(outcome, inputs.compare_finished(feed))
        same_input = inputs.compare(feed.preview(), adds_steps=options.steps is not None)
        if same_input and (stop := resume.stop_still_in_force(inputs.unaffected_monitors())):
            return self._report_changes(stop, feed.preview())

        cursor = feed.preview()
        self._built = step = self._start.make_step(feed)
        if same_input and not resume.continue_input(step, feed):
            return self._report_changes(Outcome(resume.step, 0, USED_UP, Ending.END_OF_INPUT), cursor)
        held_out.check(model, self._monitors.values(), options.held_out, alone=distribution.num_replicas == 1)
        inputs.adopt(cursor, step)
        self._adopt_settings(cursor, training=True)
        return step

    def _report_changes(self, outcome: Outcome, cursor: Cursor | None) -> Outcome:
        """Says what has changed since a run that has nothing to train."""
        self._inputs.announce_on_finished_run()
        self._adopt_settings(cursor, training=False)
        return outcome

    def _adopt_settings(self, cursor: Cursor | None, *, training: bool) -> None:
        info = self._resume.info
        step = self._resume.step
        workers = self._distribution.num_replicas
        arguments = {"max_steps": self._options.max_steps, "num_epochs": self._options.num_epochs}
        changes.adopt(info, step, self._model, self._monitors, arguments, cursor, workers, training=training)
        info.guards |= any(
            each.max_skips or not each.fail_on_nan_loss for each in self._monitors.values() if isinstance(each, NanLoss)
        )

    @contextlib.contextmanager
    def _session(self, step: Step) -> Iterator[tuple[RunSession, Saver]]:
        model = self._model
        resume = self._resume
        writer = self._directory.writer
        logger = self._directory.open_logger(resume.step, resume.info)
        losses = self._directory.losses
        pins = resume.checkpoint.manifest.pins if resume.checkpoint else {}
        saver = Saver(model, step, self._monitors, resume.info, pins, writer, logger, losses, self._loader.requires())
        session = RunSession(model, step, self._monitors, resume.info, logger, writer, losses)
        if model.config.evaluation_master:
            session.remote = RemoteValidator(model, self._monitors.values(), saver.weights, self._distribution)
        self._finder.session = session
        try:
            with loop.interruptible(session, saver):
                yield session, saver
        except Exception:
            writer.settle()
            raise
        finally:
            self._finder.session = None
            session.monitors = {}  # They refer to it, and that cycle would keep the optimizer and the input alive.

    def _train(self, step: Step, last_step: int | None) -> None:
        with self._session(step) as (session, saver):
            self._resume.checkpoint = None  # Lets go of its files.
            session.total_steps = epochs.total_steps(step, last_step)
            for monitor in self._monitors.values():
                monitor.check_peers(list(self._monitors.values()))
                monitor.session = session
                monitor.set_estimator(self._model)
            if self._resume.step and self._is_chief:
                _log.info("Resuming from step %d.", self._resume.step)
            if last_step is not None:
                self._warn_if_short(session, last_step)
            with self._recording_failure():
                with loop.monitored(session, last_step):
                    with contextlib.closing(epochs.Epochs(step, session, self._resume.info)) as passes:
                        outcome = loop.run(step, session, saver, passes, last_step, self._take_over)
                    self._take_over()
                    outcome, closing = self._close(outcome, session, saver)
                self._end(outcome, closing)
            if not (outcome.is_cut_short or outcome.diverged):
                self._warn_if_short(session, outcome.step)

    def _warn_if_short(self, session: RunSession, last_step: int) -> None:
        """A program that calls `fit` in a loop is warned only the first time."""
        if session.average and self._is_chief and not self._resume.previous:
            session.average.warn_if_short(last_step - session.global_step)

    def _close(self, outcome: Outcome, session: RunSession, saver: Saver) -> tuple[Outcome, dict[str, Any]]:
        """Validates the last weights, and keeps them in memory if they are not on the disk."""
        due = {} if session.withheld or outcome.is_cut_short else self._closing_validators(outcome)
        if due and session.agreed_signum:  # It came with the last step. A rerun validates.
            outcome = loop.interrupted(outcome.step, outcome.steps_run, session.agreed_signum)
            due = {}
        results = self._validate(session, due)
        if saver.saved_step < outcome.step and self._distribution.any(closing_validation.has_best(due, results)):
            saver.save(scheduled=False, pins=set(), stopped_by=session.stopped_by, is_last=True)
            saver.writer.wait()
        if not self._all_see_checkpoint(outcome.step, saver.saved_step) and not session.withheld:
            self._finder.unsaved = saver.keep_in_memory(session.stopped_by)
        return outcome, closing_validation.show(self._monitors, results, outcome.step)

    def _closing_validators(self, outcome: Outcome) -> dict[str, ValidationMonitor]:
        if outcome.diverged or not self._options.validates_last_step:
            return {}
        return closing_validation.due(self._monitors, outcome.step)

    def _validate(self, session: RunSession, validators: Mapping[str, ValidationMonitor]) -> dict[str, Any]:
        with contextlib.closing(self._directory.open_provisional_logger(session.global_step)) as logger:
            return closing_validation.run(session, validators, logger)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            ending = Ending.DIVERGED if isinstance(error, NanLossDuringTrainingError) else Ending.FAILED
            done = self._graph.steps_done
            self._model.outcome = outcome = Outcome(done, done - self._resume.step, f"{ending.value}: {error}", ending)
            if self._directory.is_taken_over or not isinstance(error, ConfigError | DataError | SettingError):
                with contextlib.suppress(CheckpointError):  # The first error is the one to report.
                    self._take_over()
                    self._end(outcome, {})
            raise

    def _finish_without_training(self, outcome: Outcome) -> None:
        model = self._model
        checkpoint = self._resume.checkpoint
        distribution = self._distribution
        cure = _TO_GO_ON.get(outcome.ending, "change or remove the monitor that stopped it")
        if self._is_chief:
            announce(
                _log,
                f"Nothing to train at step {outcome.step} ({outcome.reason}). To go on, {cure}. "
                "To start afresh, use another model_dir.",
            )
        self._directory.finish_interrupted()
        ended = distribution.broadcast(self._directory.recorded_ending() if self._is_chief else {})
        if outcome.step and (ended.get("step") != outcome.step or Outcome.from_record(ended).is_cut_short):
            self._finish_cut_short(outcome)
        else:
            closing_validation.show(self._inputs.unaffected_monitors(), ended.get("validations", {}), outcome.step)
        if checkpoint and not self._all_see_checkpoint(outcome.step, outcome.step):
            whole = broadcast.send_tables(checkpoint, distribution, self._graph.is_replicated)
            if not self._is_chief:
                self._finder.unsaved = whole
        model.outcome = outcome

    def _finish_cut_short(self, outcome: Outcome) -> None:
        """Does what was left of a run that was killed after its last save."""
        results = {}
        if self._distribution.broadcast(bool(due := self._closing_validators(outcome))):
            with self._session(self._built or self._start.make_step(self._feed)) as (session, _):
                results = self._validate(session, due)
        self._end(outcome, closing_validation.show(self._monitors, results, outcome.step))

    def _all_see_checkpoint(self, step: int, saved_step: int) -> bool:
        if self._distribution.num_replicas == 1:
            return saved_step >= step
        return broadcast.all_see_checkpoint(self._model.model_dir, step, self._distribution)

    def _take_over(self) -> None:
        self._directory.take_over(self._resume.info)

    def _end(self, outcome: Outcome, closing: dict[str, Any]) -> None:
        self._model.outcome = outcome
        self._directory.record(ended=outcome.to_record() | closing)
