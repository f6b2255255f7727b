"""Restores the TrainState before a step, takes the steps up to it, and checks each loss against the record.

Nothing here takes the lock or writes, and none of the run's monitors runs. What those did to training is taken from the
record instead.
"""

import math
import time
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from estimator import combinations
from estimator.data import InputFn
from estimator.data.dataset import for_training
from estimator.distribute import connect
from estimator.errors import ConfigError, DataError, NotFittedError
from estimator.model import loading
from estimator.model.graph import get_or_create_global_step
from estimator.model.protocol import Model
from estimator.run import Ending, Run, Setup, curves, losses
from estimator.run.setup.changes import INPUT, Effect
from estimator.training import describe, skipping
from estimator.training.monitor_set import MonitorSet
from estimator.training.replay.observation import observe
from estimator.training.replay.result import Replay
from estimator.training.replay.watched_feed import WatchedFeed
from estimator.training.state import TrainState
from monitors.nan_loss import GUARD
from monitors.progress_display import ProgressDisplay


class GivenUp(Exception):
    """A replay with a deadline has passed it, or has turned out not to be faithful."""


def recorded_setup(run: Run, step: int) -> Setup:
    """Returns how the run was set up at `step`, as far as is known, and refuses a step that it never reached."""
    if (setup := run.setup(step)) is None:
        raise NotFittedError(f"There is no run in {run.path} to replay. Train the model first, or check model_dir.")
    ended = run.outcome()
    last = max(*losses.read(run.path).steps[-1:], run.saved_step(), ended.step if ended else 0)
    may_have_tried_next = ended is None or ended.ending is Ending.FAILED
    if step > (last + 1 if may_have_tried_next else last):
        raise ConfigError(
            f"Step {step} cannot be replayed, because the run in {run.path} has reached only step {last}."
        )
    return setup


def check_replayable(model: Model) -> None:
    combinations.check({combinations.REPLAY, *model.options_in_use()})
    if model.fit_session:
        raise ConfigError("This Estimator is training. Make another with the same model_dir, and replay with that.")


class Replayer:
    """Serves one replay. In a cluster every worker has one.

    Args:
        source: The run whose record counts, if the model's own is a fork of it.
        deadline: A `time.monotonic`. With one, the replay shows no progress, and may raise GivenUp.
    """

    def __init__(self, model: Model, *, source: Run | None = None, deadline: float | None = None) -> None:
        check_replayable(model)
        model.loaded_predictor = None
        self._model = model
        self._source = source or model.stored_run
        self._deadline = deadline
        self._workers = connect(model.config.cluster)
        self._state = TrainState(model, self._workers, MonitorSet())

    def replay(self, step: int, input_fn: InputFn, passes: int | None) -> Replay:
        model = self._model
        with self._state as state, self._workers.together(), np.errstate(all="ignore"):
            checkpoint = model.stored_run.read_before(step) if self._workers.is_chief else None
            then = self._read_record(step, checkpoint.manifest.step if checkpoint else 0)
            today = loading.setup_of(model, then.seed)
            has_kept = self._keep_weights()
            state.restore(checkpoint, then.seed)
            state.callback(model.graph.drop_gradients)
            state.restore_model(input_fn)
            repeats = then.settings.get(INPUT, {}).get("num_epochs") == "None"
            state.open_input(for_training(input_fn, then.defaults, repeats=repeats), passes, WatchedFeed)
            today = describe.with_input(today, state.feed.preview(), input_fn)
            changes = _changes(then, today, after=0 if self._first_difference else state.first_step)
            state.build(ema_decay=None)  # A moving average has no part in a step.
            if not (state.checkpoint or has_kept):
                self._keep_weights()
            if self._workers.broadcast(_has_position(state.setup, then, today)):
                state.seek()
            self._advance(then, step)
            result = model.graph.locked(observe)(model, state.step, cast(WatchedFeed, state.feed))

        self._check(step, result.loss)
        result.rebuilt_from = state.first_step
        result.first_difference = self._first_difference
        if self._first_difference is not None:
            result.faithful = False
        elif step in self._losses or (step in then.skip_steps and step - 1 in self._losses):
            result.faithful = True
        result.changes = [] if result.faithful else changes
        if step in then.skip_steps:
            result.notes.append("The run skipped this step. This is what it would have been.")
        return result

    def _read_record(self, step: int, start: int) -> Setup:
        """The chief reads it for all, since the others need not see its disk."""
        record: Any = None
        if self._workers.is_chief:
            then = recorded_setup(self._source, step)
            is_validated = any(owner.startswith("ValidationMonitor") for owner in then.settings)
            validations = curves.validation_losses(self._source) if is_validated else {}
            recorded = losses.read(self._source.path)
            parted = recorded.between(1, start).first_difference(losses.read(self._model.model_dir))  # Only a fork can.
            record = then.to_json(), tuple(recorded.between(start, step)), validations, parted
        fields, (steps, values), self._validations, self._first_difference = self._workers.broadcast(
            record, "read the run's record"
        )
        self._losses = dict(zip(steps.tolist(), values.tolist(), strict=True))

        then = Setup.from_json(fields)
        if then.virtual_workers != (today := self._model.config.virtual_workers):
            raise ConfigError(
                f"Step {step} was taken with virtual_workers={then.virtual_workers}, so it cannot be replayed with "
                f"{today}. Give the old value to RunConfig, or override run_config.virtual_workers."
            )
        if then.workers != self._workers.num_replicas and not then.virtual_workers:
            raise ConfigError(
                f"Step {step} was taken by {then.workers} worker(s), so it takes as many to replay it, not "
                f"{self._workers.num_replicas}. Start this program as the run was started. `estimator replay` does so "
                "by itself."
            )
        return then

    def _keep_weights(self) -> bool:
        """A torch module that `build` keeps is the user's own object, so it gets these weights back at the end."""
        graph = self._model.graph
        is_module = not graph.is_sharded and graph.has_module
        if is_module:
            self._state.callback(graph.assign, {name: array.copy() for name, array in graph.arrays().items()})
        return is_module

    def _advance(self, then: Setup, last: int) -> None:
        """Takes the steps before `last`, and leaves the input and the epoch ready for that one."""
        state = self._state
        take_step = state.graph.locked(skipping.passing_over(then.skip_steps, state.step, ()))
        global_step = get_or_create_global_step(state.graph)
        is_shown = self._deadline is None and self._workers.is_chief
        with ProgressDisplay(state.first_step, last - 1) as display:
            for step in range(state.first_step + 1, last):
                self._fetch()
                output = take_step([GUARD] if then.guards_updates else [])
                global_step[()] = step
                self._check(step, _loss_in(output))
                if state.step.gradient_update and step in self._validations:
                    state.step.gradient_update.validation_end(self._validations[step])
                if is_shown and (display.is_due() or step == last - 1):
                    display.show(step, [f"step {step:,}/{last - 1:,}"])
        self._fetch()

    def _fetch(self) -> None:
        """A program that calls `fit` in a loop starts a used-up input again, and so must its replay."""
        state = self._state
        if state.cursor and not state.has_batch():
            state.start_input_again(state.cursor.state_dict())
            if not state.has_batch():
                raise DataError(
                    f"The input ends at step {state.graph.steps_done}, so it cannot be the one that the run read."
                )
        if state.cursor:
            state.enter_epoch(state.cursor.epoch)

    def _check(self, step: int, loss: float) -> None:
        recorded = self._losses.get(step, loss)
        if self._first_difference is None and recorded != loss and not (math.isnan(recorded) and math.isnan(loss)):
            self._first_difference = step
        if self._deadline is not None and (self._first_difference or time.monotonic() > self._deadline):
            raise GivenUp


def _loss_in(output: Mapping[str, Any]) -> float:
    return float(np.mean(np.asarray(output["loss"], np.float64)))


def _changes(then: Setup, today: Setup, after: int) -> list[str]:
    """Returns why today's model and input may not repeat the steps that followed `after`."""
    during = [(step, change) for step, change in then.history if step > after and change.key != "skip_steps"]
    since = [change for change in then.diff(today) if change.effect is not Effect.NONE]
    return [
        *(f"In the run, after step {step}: {change}" for step, change in during),
        *(f"Since the run: {change}" for change in since),
    ]


def _has_position(saved: Setup, then: Setup, today: Setup) -> bool:
    """Tells whether the checkpoint's position finds the step's rows in today's input.

    It does if the run used one input from the checkpoint on, even if that was edited later, as when a row was mended.
    """
    if not (saved.data and today.data and (saved.data.identity or today.data.identity)):
        return True
    if not saved.data.differs_from(today.data):
        return True
    return bool(saved.data.identity and today.data.identity and then.data and not saved.data.differs_from(then.data))
