"""One call of `fit`: restores the run, decides what is left to do, and hands that to the loop.

In a cluster every worker goes through the same calls in the same order.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Any

from estimator.data import Cursor
from estimator.distribute import connect
from estimator.errors import CheckpointError, ConfigError, DataError
from estimator.model import loading
from estimator.model.feed import Rewindable
from estimator.model.protocol import Model
from estimator.run import Ending, Outcome, Setup, heartbeat
from estimator.run.checkpoints.writer import Writer
from estimator.run.recorder import Recorder
from estimator.run.setup import Data, settings
from estimator.run.setup.changes import FIT, INPUT, RUN_CONFIG, Effect
from estimator.training import broadcast, closing_validation, loop, notices, skipping, validation_data
from estimator.training.decide import Decision, Limits, Saved, decide
from estimator.training.monitor_set import MonitorSet
from estimator.training.request import FitRequest
from estimator.training.session import TrainingSession
from estimator.training.state import TrainState
from monitors import NanLossDuringTrainingError
from monitors.errors import SettingError

_log = logging.getLogger(__name__)


def fit(model: Model, request: FitRequest) -> None:
    """Trains if there is anything left to do, and sets the model's `outcome` either way."""
    input_fn = Rewindable(request.input_fn)
    started = time.monotonic()

    def diagnose(step: int) -> str:
        from estimator.training.replay import diagnosis

        return diagnosis.diagnose(model, step, time.monotonic() - started, input_fn, request.passes)

    try:
        _Fit(model, request, input_fn).run()
    except NanLossDuringTrainingError as error:
        if error.step and model.outcome and model.outcome.diverged:
            error.diagnosis = diagnose(error.step)
        raise

    outcome = model.outcome
    if model.config.is_chief and outcome.steps_run:
        is_read_once = request.passes == 1 and not (request.repeats_itself or request.num_epochs)
        if outcome.diverged:
            _log.warning("%s", diagnose(outcome.step))
        elif outcome.ending is Ending.END_OF_INPUT and request.has_limit and is_read_once:
            limit = f"steps={request.steps}" if request.max_steps is None else f"max_steps={request.max_steps}"
            notices.input_ran_short(outcome, limit)


class _Fit:
    def __init__(self, model: Model, request: FitRequest, input_fn: Rewindable) -> None:
        self._model = model
        self._request = request
        self._input_fn = input_fn
        self._previous: Outcome | None = model.outcome  # With one, the caller is a program that loops over `fit`.
        self._is_chief = model.config.is_chief
        everyone = MonitorSet.of(request.monitors, model.config)
        self._monitors = everyone.only(key for key in everyone if self._is_chief or everyone[key].run_on_all_workers)
        self._workers = connect(model.config.cluster)
        self._changed_validation: dict[str | None, str] = {}

    def run(self) -> None:
        model = self._model
        with contextlib.ExitStack() as resources:
            with self._workers.together():
                self._recorder = self._open_recorder(resources)
                self._state = resources.enter_context(TrainState(model, self._workers, self._monitors))
                checkpoint = self._recorder.read_latest()
                self._state.restore(checkpoint, self._recorder.choose_seed(model.config.tf_random_seed, checkpoint))
                del checkpoint
                self._check_agreement()
                self._train_or_finish()
            # Also after a run that had nothing to do: an earlier process may have been killed just before this.
            if self._is_chief and model.outcome.step and not model.outcome.diverged:
                for monitor in self._monitors.values():
                    monitor.after_training(model)

    def _open_recorder(self, resources: contextlib.ExitStack) -> Recorder:
        config = self._model.config
        run = self._model.stored_run
        writer = Writer(run.path, config.keep_checkpoint_max)
        if self._model.graph.is_sharded:
            writer = broadcast.shard_writer(run, config)
        recorder = Recorder(run, writer, config.loggers, self._model.resolved_yaml, is_chief=self._is_chief)
        resources.enter_context(recorder)
        if self._is_chief and (config.cluster_spec or config.evaluation_master):
            recorder.held.enter_context(heartbeat.beating(run.path, config.cluster_timeout_secs))
        return recorder

    def _check_agreement(self) -> None:
        limits = self._workers.gather(self._limits().last_step(self._state.first_step), "start")
        if len(set(limits)) > 1:
            raise ConfigError(f"The workers must all train to the same step, but their last steps are {limits}.")
        counts = self._workers.gather(self._model.config.virtual_workers, "start")
        if len(set(counts)) > 1:
            raise ConfigError(f"The workers must all have the same virtual_workers, but theirs are {counts}.")

    def _limits(self) -> Limits:
        return Limits(self._request.steps, self._request.max_steps)

    # Deciding.

    def _train_or_finish(self) -> None:
        state = self._state
        last_step = self._limits().last_step(state.first_step)
        is_reached = last_step is not None and state.first_step >= last_step
        if is_reached and not state.checkpoint:
            return self._finish(Outcome.reached(0), Decision([], last_step))

        own = loading.setup_of(self._model, state.graph.seed)
        state.restore_model(self._input_fn)
        starts_again = self._has_seen_input_end()
        if starts_again and state.position:
            state.count_passes(state.position)
        state.open_input(self._input_fn, self._request.passes)
        cursor = self._look_at_data(may_be_gone=is_reached)
        setup = self._describe(own, cursor)
        saved = Saved(state.first_step, state.setup if state.checkpoint else setup)
        decision = decide(saved, setup, dataclasses.replace(self._limits(), stop_verdicts=self._stop_verdicts()))
        if key := decision.stopped_by:
            reasons = {key: state.progress.stopped_by[key]}
            return self._finish(self._monitors.stopped(saved.step, 0, reasons), decision)
        if decision.ending or cursor is None:
            return self._finish(Outcome.reached(saved.step), decision)

        if decision.keeps_position and self._brings_new_batches(cursor, starts_again):
            decision = dataclasses.replace(decision, keeps_position=False)
        state.build(self._model.ema_decay)
        if not decision.keeps_position:
            state.replace_input()
        elif not starts_again and not state.seek():
            if not self._previous:
                return self._finish(Outcome.used_up(saved.step), decision)
            state.start_input_again(state.position or {})
        lasting = [(saved.step, change) for change in decision.changes if change.effect is not Effect.NONE]
        state.setup = setup.after(state.setup, [*setup.history, *lasting])
        self._train(decision)

    def _has_seen_input_end(self) -> bool:
        """Seeking in an iterable that this object saw run out would only confirm that, and might use it up."""
        previous = self._previous
        ran_out = previous and previous.ending is Ending.END_OF_INPUT and previous.step == self._state.first_step
        data = self._state.setup.data
        return bool(ran_out) and not (data and data.identity)

    def _brings_new_batches(self, cursor: Cursor, starts_again: bool) -> bool:
        """`partial_fit` usually gets new data. If an iterable has no checksum to show that, its first batch may."""
        is_suspect = self._request.steps is not None and self._previous and cursor.identity is None
        is_next_epoch = starts_again and cursor.checksum
        return bool(is_suspect) and not is_next_epoch and self._state.begins_otherwise(cursor)

    def _look_at_data(self, *, may_be_gone: bool) -> Cursor | None:
        """Opens the training input, and has the monitors forget scores from other validation data than today's."""
        state = self._state
        try:
            cursor = state.feed.preview()
            _ = cursor.identity, cursor.checksum  # Reads the data now.
            changed = {}
            if self._is_chief and self._monitors.validators:
                changed = validation_data.find_changed(state.progress, self._monitors)
        except (DataError, OSError) as error:
            if not may_be_gone or self._workers.num_replicas > 1:  # A finished run needs no data.
                raise
            _log.warning("Cannot tell whether the data has changed since this run finished: %s", error)
            return None
        self._changed_validation = self._workers.broadcast(changed)
        self._monitors.listening_to(self._changed_validation).restore({})
        return cursor

    def _describe(self, own: Setup, cursor: Cursor | None) -> Setup:
        """Returns the whole of today's setup, as the chief has it. `own` is the model's part."""
        request = self._request
        described = {
            RUN_CONFIG: settings.describe(self._model.config.recorded_settings()),
            FIT: settings.describe({"max_steps": request.max_steps, "num_epochs": request.passes}),
        }
        if cursor:
            options = cursor.settings()
            if self._state.epoch_setter.is_needed:
                options |= {"set_epoch": True}
            described[INPUT] = settings.describe(options)
        environment = {"workers": str(self._workers.num_replicas)}
        if threads := self._model.graph.thread_count():
            environment["threads"] = str(threads)
        setup = dataclasses.replace(
            own,
            settings={**own.settings, **described, **self._monitors.settings(request.monitors)},
            data=Data(cursor.identity, cursor.checksum, cursor.description) if cursor else None,
            environment={**own.environment, **environment},
            guards_updates=self._monitors.guards_updates,
        )
        skips = self._workers.broadcast(list(request.skip_steps))
        if skips or self._state.setup.skip_steps:
            setup = skipping.added_to(setup, self._state.setup, self._state.first_step, skips)
        return Setup.from_json(self._workers.broadcast(setup.to_json()))

    def _stop_verdicts(self) -> dict[str, bool | None]:
        verdicts = self._unaffected_monitors().stop_verdicts(self._state.progress.stopped_by, self._state.first_step)
        return self._workers.broadcast(verdicts)

    def _unaffected_monitors(self) -> MonitorSet:
        affected = self._monitors.listening_to(self._changed_validation)
        return self._monitors.only(key for key in self._monitors if key not in affected)

    # Training.

    def _train(self, decision: Decision) -> None:
        state = self._state
        if self._is_chief and (decision.changes or self._changed_validation):
            notices.before_training(decision, self._changed_validation, is_looping=self._previous is not None)
        if None in self._changed_validation and state.step.gradient_update:
            state.step.gradient_update.validation_changed()
        if state.first_step and self._is_chief and not self._request.is_quiet:
            _log.info("Resuming from step %d.", state.first_step)

        with TrainingSession.open(state, self._recorder) as session:
            state.checkpoint = None  # Lets go of its files.
            for validator in self._monitors.validators.values():
                name = "" if validator.name is None else f"(name={validator.name!r})"
                session.try_out(validator.evaluation_arguments(), f"the data of ValidationMonitor{name}")
            session.bind_monitors(decision.last_step)
            if decision.last_step is not None:
                self._warn_if_short(decision.last_step)
            with self._recording_failure():
                with loop.monitored(session, decision.last_step):
                    outcome = loop.run(session, decision.last_step)
                    session.take_over()
                    outcome, closing = self._close(outcome, session)
                self._end(outcome, closing)
            if not (outcome.is_cut_short or outcome.diverged):
                self._warn_if_short(outcome.step)

    def _warn_if_short(self, last_step: int) -> None:
        """A program that calls `fit` in a loop is warned only the first time."""
        if self._state.average and self._is_chief and not self._previous:
            self._state.average.warn_if_short(last_step - self._state.graph.steps_done)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            ending = Ending.DIVERGED if isinstance(error, NanLossDuringTrainingError) else Ending.FAILED
            done = self._state.graph.steps_done
            outcome = Outcome(
                done, done - self._state.first_step, f"{ending.value}: {getattr(error, 'cause', error)}", ending
            )
            self._model.outcome = outcome
            is_refusal = isinstance(error, ConfigError | DataError | SettingError)
            if self._recorder.is_taken_over or not is_refusal:
                with contextlib.suppress(CheckpointError):  # The first error is the one to report.
                    self._recorder.take_over(self._state.setup)
                    self._end(outcome, {})
            raise

    # Ending.

    def _close(self, outcome: Outcome, session: TrainingSession) -> tuple[Outcome, dict[str, Any]]:
        """Validates the last weights, and keeps them in memory if they are not on the disk."""
        due = {} if session.withheld or outcome.is_cut_short else self._closing_validators(outcome)
        if due and session.agreed_signum:  # It came with the last step. A rerun validates.
            outcome = Outcome.interrupted(outcome.step, outcome.steps_run, session.agreed_signum)
            due = {}
        results = closing_validation.run(session, due) if due else {}
        is_best = any(due[key].is_best(metrics) for key, metrics in results.items())
        if session.saved_step < outcome.step and self._workers.any(is_best):
            session.save(scheduled=False, is_last=True)
            session.wait_for_saves()
        if not self._all_see_checkpoint(outcome.step, session.saved_step) and not session.withheld:
            self._model.stored_run.unsaved = session.copy_of_state()
        return outcome, closing_validation.show(due, results, outcome.step) if results else {}

    def _closing_validators(self, outcome: Outcome) -> dict[str, Any]:
        """Returns the validators that have not seen the last weights, by state key."""
        if outcome.diverged or not outcome.step or not self._request.validates_last_step:
            return {}
        return {key: each for key, each in self._monitors.validators.items() if not each.has_validated(outcome.step)}

    def _finish(self, outcome: Outcome, decision: Decision) -> None:
        """Ends a `fit` that has nothing to train."""
        run = self._model.stored_run
        checkpoint = self._state.checkpoint
        if self._is_chief and not self._request.is_quiet:
            notices.nothing_to_train(outcome, decision.changes, self._changed_validation)
        self._recorder.finish_interrupted()

        with run.reporting_faults():
            ended = self._workers.broadcast(run.record().ended if self._is_chief else None) or {}
        if outcome.step and (ended.get("step") != outcome.step or Outcome.from_json(ended).is_cut_short):
            self._finish_cut_short(outcome)
        else:
            closing_validation.show(self._unaffected_monitors().validators, ended.get("validations", {}), outcome.step)

        if checkpoint and not self._all_see_checkpoint(outcome.step, outcome.step):
            whole = broadcast.send_tables(checkpoint, self._workers, self._model.graph.is_replicated)
            if not self._is_chief:
                run.unsaved = whole
        self._model.outcome = outcome

    def _finish_cut_short(self, outcome: Outcome) -> None:
        """Does what was left of a run that was killed after its last save."""
        due = self._closing_validators(outcome)
        results = {}
        if self._workers.broadcast(bool(due)):
            if not hasattr(self._state, "step"):
                self._state.build(self._model.ema_decay)
            with TrainingSession.open(self._state, self._recorder) as session:
                results = closing_validation.run(session, due)
        self._end(outcome, closing_validation.show(due, results, outcome.step))

    def _all_see_checkpoint(self, step: int, saved_step: int) -> bool:
        if self._workers.num_replicas == 1:
            return saved_step >= step
        return broadcast.all_see_checkpoint(self._model.stored_run, step, self._workers)

    def _end(self, outcome: Outcome, closing: dict[str, Any]) -> None:
        self._model.outcome = outcome
        self._recorder.end(outcome, closing)
