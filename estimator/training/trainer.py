"""One call of `fit`: puts the run back where it was, and hands it to the loop if anything is left to do."""

import contextlib
import logging
from collections.abc import Sequence

from estimator.checkpoints import format, tree
from estimator.core.feed import Feed
from estimator.core.graph import get_or_create_global_step
from estimator.core.model import Model, inherits
from estimator.core.step import Step, cursor_of
from estimator.core.update import GradientStep, update_of
from estimator.data import InputFn
from estimator.data.cursor import peek_or_none
from estimator.distribute import connect, signals
from estimator.errors import CheckpointError, ConfigError, DataError
from estimator.run_config import cluster_of
from estimator.training import broadcast, loop, monitor_state
from estimator.training.loader import Loader
from estimator.training.outcome import USED_UP, Ending, Outcome, recorded_outcome
from estimator.training.remote_validation import RemoteValidator
from estimator.training.resume import ResumePoint
from estimator.training.run_dir import RunDirectory
from estimator.training.saver import Saver
from estimator.training.session import RunSession
from estimator.training.weights import WeightFinder, newer
from monitors import BaseMonitor, NanLossDuringTrainingError
from monitors.announcing import announce

_TO_GO_ON = {Ending.LAST_STEP: "raise max_steps", Ending.END_OF_INPUT: "raise num_epochs"}

_log = logging.getLogger(__name__)


class Trainer:
    """Serves one `fit`. In a cluster every worker has one, and they go through the same calls in the same order."""

    def __init__(self, model: Model, finder: WeightFinder, loader: Loader, monitors: Sequence[BaseMonitor]) -> None:
        self._model, self._finder, self._loader, self._graph = model, finder, loader, model.graph
        everyone = monitor_state.assemble(monitors, model.config)
        self._distribution, self._is_chief = connect(cluster_of(model.config)), model.config.is_chief
        self._monitors = {key: each for key, each in everyone.items() if self._is_chief or each.run_on_all_workers}
        self._directory = RunDirectory(model.model_dir, model.config)
        self._resources = contextlib.ExitStack()

    def fit(self, input_fn: InputFn, steps: int | None, max_steps: int | None, num_epochs: int) -> None:
        """Trains if there is anything left to do, and sets the model's `outcome` either way."""
        with self._resources as resources:
            with self._distribution.together():
                resources.enter_context(self._directory)
                self._resume = self._find_resume_point()
                resources.enter_context(self._graph.as_default())
                resources.enter_context(self._graph.running())
                resources.enter_context(signals.sparing_loader_workers())
                last_step = max_steps if steps is None else self._resume.step + steps
                ready = self._set_up(input_fn, last_step, num_epochs, adds_steps=steps is not None)
                if isinstance(ready, Step):
                    self._train(ready, last_step)
                else:
                    self._finish_without_training(ready)
            # Also after a run that had nothing to do: an earlier process may have been killed just before this.
            if self._is_chief and self._model.outcome.step and not self._model.outcome.diverged:
                for monitor in self._monitors.values():
                    monitor.after_training(self._model)

    def _find_resume_point(self) -> ResumePoint:
        checkpoint, seed = None, 0
        if self._is_chief:
            checkpoint = newer(self._directory.recover(), self._finder.unsaved)
            seed = self._directory.choose_seed(checkpoint)
        checkpoint = broadcast.send_checkpoint(checkpoint, self._distribution, self._graph.is_replicated)
        self._graph.seed = self._distribution.broadcast(seed)
        resume = ResumePoint(checkpoint, self._graph.seed, self._distribution, self._model.outcome)
        get_or_create_global_step(self._graph)[()] = resume.step
        return resume

    def _set_up(self, input_fn: InputFn, last_step: int | None, num_epochs: int, *, adds_steps: bool) -> Step | Outcome:
        """Returns the Step, ready for the next batch, or else the reason why there is nothing to train."""
        model, resume, distribution = self._model, self._resume, self._distribution
        if len(set(limits := distribution.gather(last_step, "start"))) > 1:
            raise ConfigError(f"The workers must all train to the same step, but their last steps are {limits}.")
        monitor_state.restore(self._monitors, resume.saved["monitors"])
        if last_step is not None and resume.step >= last_step:
            return resume.stop_still_in_force(self._monitors) or loop.reached(resume.step, 0)

        if resume.checkpoint:
            self._loader.restore_state(resume.checkpoint)
        else:
            self._loader.start_afresh(input_fn, training=True)
            broadcast.copy_from_chief(distribution, model.state_dict, model.load_state_dict)
        feed = Feed(
            input_fn,
            seed=resume.info.input_seed,
            num_epochs=num_epochs,
            transform=model.transform,
            before_fetch=self._graph.before_fetch,
            distribution=distribution,
        )
        self._resources.callback(feed.close)
        same_input = resume.is_same_input(feed.preview(), adds_steps=adds_steps)
        if same_input and (stop := resume.stop_still_in_force(self._monitors)):
            return stop
        if resume.checkpoint and not same_input:
            tell = _log.info if model.outcome else self._announce
            tell(f"The input differs from that of step {resume.step}. Weights go on; input and monitors start afresh.")
            monitor_state.restore(self._monitors, {})
        resume.info.input = feed.preview().identity

        step = self._make_step(feed)
        if same_input and not resume.continue_input(step, feed):
            return Outcome(resume.step, 0, USED_UP, Ending.END_OF_INPUT)
        resume.adopt_settings({type(model).__name__: model, **self._monitors})
        return step

    def _make_step(self, feed: Feed) -> Step:
        graph, checkpoint = self._graph, self._resume.checkpoint
        batch = peek_or_none(feed.preview()) or ({}, None)
        if not batch[0] and batch[1] is None:
            raise DataError("The training input has no batches.")
        self._loader.build(graph, feed.transform(*batch)[0], checkpoint)
        if not checkpoint:
            broadcast.copy_from_chief(self._distribution, lambda: broadcast.replicated_arrays(graph), graph.assign)
        self._resume.info.features = dict(sorted(graph.trained_shapes, key=str))
        step = self._model.make_step(feed, self._distribution)
        if not isinstance(step, Step):
            raise ConfigError(f"make_step must return a Step, not {type(step).__name__}.")
        if step.distribution.num_replicas != self._distribution.num_replicas:
            raise ConfigError(f"make_step must pass its `distribution` on to {type(step).__name__}.")
        step.initialize()
        self._resources.callback(lambda: cursor.close() if (cursor := cursor_of(step)) else None)
        if checkpoint:
            state = checkpoint.parts[format.OPTIMIZER].state()
            # GradientStep copies out of the file's read-only memory, whereas a user's Step may keep what it is given.
            step.load_state_dict(state if inherits(step, GradientStep, "load_state_dict") else tree.copy(state))
        elif self._model.warm_start_from and (update := update_of(step)):
            update.warm_start()
        return step

    def _train(self, step: Step, last_step: int | None) -> None:
        model, resume, writer = self._model, self._resume, self._directory.writer
        logger = self._directory.open_logger(resume.step)
        pins = resume.checkpoint.manifest.pins if resume.checkpoint else {}
        resume.checkpoint = None  # Lets go of its files.
        saver = Saver(model, step, self._monitors, resume.info, pins, writer, logger)
        session = RunSession(model, step, self._monitors, logger, writer)
        if model.config.evaluation_master:
            session.remote = RemoteValidator(model, self._monitors.values(), saver.weights, self._distribution)
        for monitor in self._monitors.values():
            monitor.check_peers(list(self._monitors.values()))
            monitor.session = session
            monitor.set_estimator(model)
        self._directory.record(seed=resume.info.seed, ended=None)
        if resume.step and self._is_chief:
            _log.info("Resuming from step %d.", resume.step)

        self._finder.session = session
        try:
            with loop.interruptible(session, saver):
                with loop.monitored(session, last_step):
                    outcome = loop.run(step, session, saver, last_step)
                    on_disk = self._all_see_checkpoint(outcome.step, saver.saved_step)
                    if not on_disk and not session.withheld:
                        self._finder.unsaved = saver.keep_in_memory(session.stopped_by)
                self._end(outcome)
        except Exception as error:
            ending = Ending.DIVERGED if isinstance(error, NanLossDuringTrainingError) else Ending.FAILED
            done = session.global_step
            with contextlib.suppress(CheckpointError):  # The first error is the one to report.
                self._end(Outcome(done, done - resume.step, f"{ending.value}: {error}", ending))
            raise
        finally:
            self._finder.session = None
            session.monitors = {}  # They refer to it, and that cycle would keep the optimizer and the input alive.

    def _finish_without_training(self, outcome: Outcome) -> None:
        model, checkpoint, distribution = self._model, self._resume.checkpoint, self._distribution
        cure = _TO_GO_ON.get(outcome.ending, "change or remove the monitor that stopped it")
        self._announce(
            f"Nothing to train at step {outcome.step} ({outcome.reason}). To go on, {cure}. "
            "To start afresh, use another model_dir."
        )
        recorded = recorded_outcome(model.model_dir)
        if outcome.step and (not recorded or recorded.step != outcome.step or recorded.is_cut_short):
            self._directory.record(ended=outcome.to_record())  # The run was cut short after its last save.
        if checkpoint and not self._all_see_checkpoint(outcome.step, outcome.step):
            whole = broadcast.send_tables(checkpoint, distribution, self._graph.is_replicated)
            if not self._is_chief:
                self._finder.unsaved = whole
        model.outcome = outcome

    def _all_see_checkpoint(self, step: int, saved_step: int) -> bool:
        if self._distribution.num_replicas == 1:
            return saved_step >= step
        return broadcast.all_see_checkpoint(self._model.model_dir, step, self._distribution)

    def _end(self, outcome: Outcome) -> None:
        self._model.outcome = outcome
        self._directory.record(ended=outcome.to_record())

    def _announce(self, message: str) -> None:
        if self._is_chief:
            announce(_log, message)
