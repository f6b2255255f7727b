"""One call of `fit`: restores the run, decides what is left to do, and hands that to the loop.

In a cluster every worker goes through the same calls in the same order.
"""

import contextlib
import dataclasses
import functools
import logging
import time

from estimator.data import Cursor, Dataset
from estimator.data.dataset import for_training
from estimator.distribute import connect
from estimator.errors import ConfigError, DataError, VariablesChanged
from estimator.inference import weights
from estimator.model import loading
from estimator.model.feed import Rewindable
from estimator.model.protocol import Model
from estimator.run import Change, Ending, Outcome, Setup, heartbeat
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.checkpoints.writer import Writer
from estimator.run.recorder import Recorder
from estimator.run.setup.changes import DATA, FIT, INPUT, INPUT_CODE, NOTE, Effect
from estimator.training import broadcast, describe, first_batch, loop, notices, skipping, stalls, validation_data
from estimator.training.calls import Calls
from estimator.training.decide import Action, Decision, Limits, Saved, decide, refusal
from estimator.training.ending import Closer
from estimator.training.monitor_set import MonitorSet
from estimator.training.request import FitRequest
from estimator.training.session import TrainingSession
from estimator.training.state import TrainState
from monitors import NanLossDuringTrainingError

_log = logging.getLogger(__name__)


def fit(model: Model, request: FitRequest) -> None:
    """Trains if there is anything left to do, and sets the model's `outcome` either way."""
    input_fn = Rewindable(request.input_fn)
    started = time.monotonic()

    def diagnose(step: int) -> str:
        from estimator.training.replay import diagnosis

        return diagnosis.diagnose(model, step, time.monotonic() - started, input_fn, request.passes)

    try:
        with loading.noting_own_changes(model) as own_setup:
            _Fit(model, request, input_fn, own_setup).run()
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
    def __init__(self, model: Model, request: FitRequest, input_fn: Rewindable, own_setup: Setup) -> None:
        self._model = model
        self._own_setup = own_setup  # The model's part of today's setup, from before anything is restored into it.
        self._request = request
        self._input_fn = input_fn
        self._calls = model.calls_of_fit.in_this_cell()
        self._last_phase = model.outcome.phase if model.outcome and self._calls.count else None
        may_loop = self._last_phase is None and not request.has_planned_length
        # With one, the caller is a program that loops over `fit`.
        self._previous: Outcome | None = model.outcome if may_loop else None
        self._call = ""  # Today's setup, as `Calls` knows it.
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
                checkpoint = self._recorder.read_latest()
                seed = self._recorder.choose_seed(model.config.tf_random_seed, checkpoint)
                self._goal = self._workers.broadcast(self._recorder.unfinished_goal(self._request.steps))
                self._restore(resources, checkpoint, seed)
                del checkpoint
                decision = self._decide_and_build()
                if decision.action is Action.RESTART:
                    self._restart(resources, decision)
                    decision = self._decide_and_build()
                try:
                    self._carry_out(decision)
                finally:
                    model.graph.hand_back()
                    self._state.attributes.close()
            model.outcome = dataclasses.replace(model.outcome, phase=decision.phase)
            model.calls_of_fit = self._calls_after(model.outcome)
            # Also after a run that had nothing to do: an earlier process may have been killed just before this.
            is_trained = model.outcome.step and not model.outcome.diverged
            if self._is_chief and is_trained and decision.action is not Action.SKIP:
                for monitor in self._monitors.values():
                    monitor.after_training(model)

    def _calls_after(self, outcome: Outcome) -> Calls:
        if self._request.steps is not None:
            return self._calls.after_steps()
        max_steps = self._request.max_steps
        return self._calls.and_one_more(
            self._call, has_reached_limit=max_steps is not None and outcome.step >= max_steps
        )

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

    def _restore(self, resources: contextlib.ExitStack, checkpoint: Checkpoint | None, seed: int) -> None:
        is_new_run = self._workers.broadcast(checkpoint is None)  # Only the chief has read it.
        resources.enter_context(self._model.graph.training_in(self._model.model_dir, is_new_run=is_new_run))
        self._state = resources.enter_context(TrainState(self._model, self._workers, self._monitors))
        self._state.restore(checkpoint, seed)
        self._closer = Closer(self._state, self._recorder, validates=self._request.validates_last_step)
        limits = self._workers.gather(self._limits().last_step(self._state.first_step), "start")
        if len(set(limits)) > 1:
            raise ConfigError(f"The workers must all train to the same step, but their last steps are {limits}.")
        counts = self._workers.gather(self._model.config.virtual_workers, "start")
        if len(set(counts)) > 1:
            raise ConfigError(f"The workers must all have the same virtual_workers, but theirs are {counts}.")

    def _restart(self, resources: contextlib.ExitStack, decision: Decision) -> None:
        """Goes back to step 0. The old run moves only once the new one has taken a step, as it may yet be refused."""
        self._state.close()
        self._recorder.replace_run(functools.partial(notices.restarted, decision.changes))
        self._previous = None
        self._calls = Calls(cell=self._calls.cell)
        self._changed_validation = {}
        self._restore(resources, None, self._model.graph.seed)
        self._state.must_be_untrained()

    # Deciding.

    def _limits(self) -> Limits:
        progress = self._state.progress
        is_past_phases = self._previous and self._calls.count
        return Limits(
            self._request.steps,
            self._request.max_steps,
            self._model.config.on_change,
            first_phase=len(progress.phases) if is_past_phases else self._last_phase or 0,
            is_repeating=self._last_phase is not None,
            call=self._calls.count,
            goal=self._goal,
        )

    def _decide_and_build(self) -> Decision:
        """Weights that do not fit the model show an edit that the setup has missed."""
        decision = self._decide()
        if decision.action is Action.RESTART:
            return decision
        try:
            if decision.action is Action.TRAIN:
                return self._build(decision)
            if self._owes_weights():
                self._state.fill_module(has_input=self._has_input)
            else:
                self._state.attributes.load()
        except VariablesChanged:
            if self._model.config.on_change != "restart":
                raise
            return Decision(Action.RESTART, [Change(NOTE, "code", "", "The model's variables are not the saved ones")])
        return decision

    def _owes_weights(self) -> bool:
        """A script that is run again goes on to use its module. One that a config made is in nobody's hands."""
        return bool(self._state.checkpoint) and self._model.graph.may_be_held and not self._model.resolved_yaml

    def _decide(self) -> Decision:
        """Opens the input, and finds today's `_setup`."""
        state = self._state
        limits = self._limits()
        last_step = limits.last_step(state.first_step)
        is_reached = last_step is not None and state.first_step >= last_step
        if is_reached and not state.checkpoint:
            return Decision(Action.FINISH, [], last_step)

        # The input may need what the model has learned, but a model that is another now must not be given that.
        own = dataclasses.replace(self._own_setup, seed=state.graph.seed)
        own = describe.with_warm_start(own, self._model, state.setup)
        is_edited = any(change.effect is Effect.WEIGHTS for change in state.setup.diff(own))
        may_go_on = limits.on_change == "continue" and state.is_resumable
        may_be_replaced = limits.on_change == "restart" or (is_edited and not may_go_on)
        is_restored = not (state.checkpoint and may_be_replaced)
        if is_restored:
            state.restore_model(self._input_fn)
        self._starts_again = self._has_seen_input_end() and self._is_further_call() and not self._raises_epochs()
        if self._starts_again and state.position:
            state.count_passes(state.position)
        repeats = self._workers.broadcast(self._request.repeats_readers)
        state.open_input(for_training(self._input_fn, state.setup.defaults, repeats=repeats), self._request.passes)
        cursor = self._look_at_data(may_be_gone=is_reached)
        self._has_input = cursor is not None
        self._setup = self._describe(own, cursor)
        if limits.steps is None:
            self._setup = first_batch.added_to(self._setup, state.setup, state.feed, is_finished=is_reached)

        recorded = state.setup if state.checkpoint else self._setup
        saved = Saved(state.first_step, recorded, state.progress.phases, state.is_resumable, state.progress.done_calls)
        self._call = self._setup.as_call()
        decision = decide(saved, self._setup, dataclasses.replace(limits, stop_verdicts=self._stop_verdicts()))
        if decision.action is Action.REFUSE:
            raise refusal(self._model.model_dir, decision.changes, can_continue=decision.can_continue)
        if decision.action is not Action.RESTART and not is_restored:
            state.restore_model(self._input_fn)
        return decision

    def _carry_out(self, decision: Decision) -> None:
        state = self._state
        step = state.first_step if state.checkpoint else 0
        if decision.action is Action.SKIP:
            self._model.outcome = Outcome.reached(step)
            if self._is_chief:
                notices.skipped_phase(step)
        elif key := decision.stopped_by:
            self._finish(self._monitors.stopped(step, 0, {key: state.progress.stopped_by[key]}), decision)
        elif decision.action is Action.FINISH:
            self._finish(Outcome.reached(step), decision)
        else:
            self._go_on(decision)

    def _build(self, decision: Decision) -> Decision:
        state = self._state
        self._add_skips()
        if any(change.owner == DATA for change in decision.changes) and self._request.steps is None:
            self._refuse_new_columns()
        if decision.keeps_position and self._brings_new_batches(state.feed.preview()):
            decision = dataclasses.replace(decision, keeps_position=False)
        state.build(self._model.ema_decay)
        return decision

    def _go_on(self, decision: Decision) -> None:
        """Finds the next batch, and trains if there is one."""
        state = self._state
        is_edited = any(change.effect is Effect.WEIGHTS for change in decision.changes)
        is_other_input = any(change.owner in (DATA, INPUT_CODE) for change in decision.changes)
        is_next_input = is_other_input and self._has_seen_input_end()
        if not decision.keeps_position:
            state.replace_input()
        elif not self._starts_again and (is_next_input or not state.seek()):
            if not (self._previous and (is_edited or self._is_further_call())):
                return self._finish(Outcome.used_up(state.first_step), decision)
            state.start_input_again(state.position or {})
            if not isinstance(self._request.input_fn, Dataset):  # It may have drawn other examples for this pass.
                self._setup = self._describe(self._setup, state.cursor)

        if self._request.steps is None:
            self._calls.record_in(state.progress, is_edited=is_edited)
        if any(weights.changes_scores(self._model, change) for change in decision.changes):
            self._forget_scores()
        if not self._previous:
            self._forget_lost_pins()
        lasting = [change for change in decision.changes if change.effect is not Effect.NONE]
        if state.checkpoint and self._request.steps is None and state.setup.as_phase() != self._setup.as_phase():
            state.progress.phases.append(state.setup.as_phase())
        history = [*self._setup.history, *((state.first_step, change) for change in lasting)]
        state.setup = self._setup.after(state.setup, history)
        self._train(decision)

    def _forget_scores(self) -> None:
        names = [each.name for each in self._monitors.validators.values()]
        self._state.forget(self._monitors.listening_to(names))
        if None in names and self._state.step.gradient_update:
            self._state.step.gradient_update.validation_changed()
        if names and self._is_chief:
            notices.scores_voided()

    def _forget_lost_pins(self) -> None:
        """A validator would otherwise hold new weights against a score whose own are lost."""
        state = self._state
        earlier = {name: step for name, step in state.pins.items() if step != state.first_step}
        for pin in self._workers.broadcast(self._recorder.find_lost(earlier)):
            del state.pins[pin]
            validators = self._monitors.validators
            state.forget(self._monitors.only(key for key in validators if validators[key].pin_name == pin))
            if self._is_chief:
                _log.warning("The checkpoint that was pinned as %r is damaged or gone, so another is chosen.", pin)

    def _add_skips(self) -> None:
        skips = self._workers.broadcast(list(self._request.skip_steps))
        if skips or self._state.setup.skip_steps:
            self._setup = skipping.added_to(self._setup, self._state.setup, self._state.first_step, skips)

    def _refuse_new_columns(self) -> None:
        """A model that chose its columns when the run began would pass over them."""
        known = self._state.progress.input_columns
        new = [name for name in self._state.input_columns() if name not in known]
        if known and new and self._model.infers_columns:
            changes = [f"The training data has a new column, {name!r}" for name in new]
            raise refusal(self._model.model_dir, changes, can_continue=False)

    def _has_seen_input_end(self) -> bool:
        """Seeking in an iterable that this object saw run out would only confirm that, and might use it up."""
        previous = self._previous
        ran_out = previous and previous.ending is Ending.END_OF_INPUT and previous.step == self._state.first_step
        data = self._state.setup.data
        return bool(ran_out) and not (data and data.identity)

    def _is_further_call(self) -> bool:
        """Tells whether this call asks for more than those that have trained the run, and does not repeat one."""
        return self._request.steps is not None or self._calls.count > self._state.progress.call

    def _raises_epochs(self) -> bool:
        """`num_epochs` is a total, so a higher one leaves more of the input."""
        recorded = self._state.setup.settings.get(FIT, {}).get("num_epochs", "")
        return self._request.steps is None and recorded.isdecimal() and (self._request.passes or 0) > int(recorded)

    def _brings_new_batches(self, cursor: Cursor) -> bool:
        """`partial_fit` usually gets new data. If an iterable has no checksum to show that, its first batch may."""
        is_suspect = self._request.steps is not None and self._previous and cursor.identity is None
        is_next_epoch = self._starts_again and cursor.checksum
        return bool(is_suspect) and not is_next_epoch and self._state.begins_otherwise(cursor)

    def _look_at_data(self, *, may_be_gone: bool) -> Cursor | None:
        """Opens the training input, and has the monitors forget scores from other validation data than today's."""
        state = self._state
        try:
            cursor = state.feed.preview()
            _ = cursor.identity, cursor.checksum  # Reads the data now.
            changed = {}
            if self._is_chief and self._monitors.validators:
                changed = validation_data.find_changed(state.progress, self._monitors, self._model)
        except (DataError, OSError) as error:
            if not may_be_gone or self._workers.num_replicas > 1:  # A finished run needs no data.
                raise
            _log.warning("Cannot tell whether the data has changed since this run finished: %s", error)
            return None
        self._changed_validation = self._workers.broadcast(changed)
        state.forget(self._monitors.listening_to(self._changed_validation))
        return cursor

    def _describe(self, own: Setup, cursor: Cursor | None) -> Setup:
        """Returns the whole of today's setup, as the chief has it."""
        setup = describe.with_run(own, self._model, self._request, self._workers.num_replicas)
        if cursor:
            is_streaming = self._previous and self._request.steps  # No need to read a generator's arrays each time.
            input_fn = list if is_streaming else self._request.input_fn
            setup = describe.with_input(setup, cursor, input_fn, self._request.monitors)
        if self._state.epoch_setter.is_needed:
            setup = describe.with_settings(setup, INPUT, {"set_epoch": True})
        setup = dataclasses.replace(
            setup,
            settings={**setup.settings, **self._monitors.settings(self._request.monitors)},
            guards_updates=self._monitors.guards_updates,
        )
        return dataclasses.replace(Setup.from_json(self._workers.broadcast(setup.to_json())), places=setup.places)

    def _stop_verdicts(self) -> dict[str, bool | None]:
        monitors = self._monitors.deaf_to(self._changed_validation)
        if self._state.progress.stopped_by:
            self._state.attributes.load_monitors()
        return self._workers.broadcast(monitors.stop_verdicts(self._state.progress.stopped_by, self._state.first_step))

    # Training.

    def _train(self, decision: Decision) -> None:
        state = self._state
        if self._is_chief and (decision.changes or self._changed_validation):
            notices.before_training(decision, self._changed_validation, is_looping=self._previous is not None)
        if None in self._changed_validation and state.step.gradient_update:
            state.step.gradient_update.validation_changed()
        if state.first_step and self._is_chief and not self._request.is_quiet:
            notices.resuming(state.first_step, is_looping=self._previous is not None)

        if self._request.steps and decision.last_step:
            self._recorder.goal = [self._request.steps, decision.last_step]
        with TrainingSession.open(state, self._recorder) as session:
            state.checkpoint = None  # Lets go of its files.
            for validator in self._monitors.validators.values():
                name = "" if validator.name is None else f"(name={validator.name!r})"
                session.try_out(validator.evaluation_arguments(), f"the data of ValidationMonitor{name}")
            state.attributes.before_begin()
            session.bind_monitors(decision.last_step)
            if update := state.step.gradient_update:
                update.check_run(session.total_steps, validates=any(map(stalls.may_validate, self._request.monitors)))
            with self._closer.recording_failure():
                with loop.monitored(session, decision.last_step):
                    outcome = loop.run(session, decision.last_step)
                    session.take_over()
                    outcome, closing = self._closer.close(outcome, session)
                self._closer.end(outcome, closing)
            if outcome.ending is Ending.INTERRUPTED and self._is_chief and not self._request.is_quiet:
                notices.interrupted(outcome)

    def _finish(self, outcome: Outcome, decision: Decision) -> None:
        if self._state.checkpoint and self._request.skip_steps:
            self._add_skips()  # Which refuses a step that was taken.
        if self._is_chief and not self._request.is_quiet:
            is_planned = self._request.has_planned_length
            notices.nothing_to_train(outcome, decision.changes, self._changed_validation, has_planned_length=is_planned)
        self._closer.finish(outcome, self._changed_validation)
