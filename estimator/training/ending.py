"""How a `fit` ends, whether it has trained or has found nothing to train.

If a run ends between two validations, its last weights are validated, so that "best" is never worse than they are.
A longer run would not have validated that step, so nothing of this may reach a checkpoint, a scheduler or a patience
count. The result is kept in the `ended` record of run.json, which training withdraws as soon as it goes on.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Any

from estimator.errors import CheckpointError, ConfigError, DataError
from estimator.run import Ending, Outcome
from estimator.run.recorder import Recorder
from estimator.training import broadcast
from estimator.training.session import TrainingSession
from estimator.training.state import TrainState
from monitors import NanLossDuringTrainingError, ValidationMonitor
from monitors.errors import SettingError
from monitors.session import BOOKKEEPING

Validators = Mapping[str, ValidationMonitor]  # By state key, as are the results.


class Closer:
    """Validates the last weights, if `validates`, and records the outcome in the run and in the model."""

    def __init__(self, state: TrainState, recorder: Recorder, *, validates: bool) -> None:
        self._state = state
        self._model = state.model
        self._workers = state.workers
        self._recorder = recorder
        self._validates = validates

    def close(self, outcome: Outcome, session: TrainingSession) -> tuple[Outcome, dict[str, Any]]:
        """Follows the last step. Returns the arguments of `end`, and keeps weights in memory that are not on disk."""
        due = {} if session.withheld or outcome.is_cut_short else self._due(outcome)
        if due and session.agreed_signum:  # It came with the last step. A rerun validates.
            outcome = Outcome.interrupted(outcome.step, outcome.steps_run, session.agreed_signum)
            due = {}
        results = _validate(session, due) if due else {}
        is_best = any(due[key].is_best(metrics) for key, metrics in results.items())
        if session.saved_step < outcome.step and self._workers.any(is_best):
            session.save(scheduled=False, is_last=True)
            session.wait_for_saves()
        if not self._all_see_checkpoint(outcome.step, session.saved_step) and not session.withheld:
            self._model.stored_run.unsaved = session.copy_of_state()
        return outcome, _show(due, results, outcome.step)

    def end(self, outcome: Outcome, closing: dict[str, Any]) -> None:
        self._model.outcome = outcome
        self._recorder.end(outcome, closing)

    @contextlib.contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            ending = Ending.DIVERGED if isinstance(error, NanLossDuringTrainingError) else Ending.FAILED
            done = self._state.graph.steps_done
            reason = f"{ending.value}: {getattr(error, 'cause', error)}"
            outcome = Outcome(done, done - self._state.first_step, reason, ending)
            self._model.outcome = outcome
            is_refusal = isinstance(error, ConfigError | DataError | SettingError)
            if self._recorder.is_taken_over or not is_refusal:
                with contextlib.suppress(CheckpointError):  # The first error is the one to report.
                    self._recorder.take_over(self._state.setup)
                    self.end(outcome, {})
            raise

    def finish(self, outcome: Outcome, changed_validation: Collection[str | None]) -> None:
        """Ends a `fit` that has nothing to train. `changed_validation` names the validators whose data is new."""
        run = self._model.stored_run
        is_chief = self._model.config.is_chief
        checkpoint = self._state.checkpoint
        monitors = self._state.monitors
        self._recorder.finish_interrupted()

        with run.reporting_faults():
            ended = self._workers.broadcast(run.record().ended if is_chief else None) or {}
        if outcome.step and (ended.get("step") != outcome.step or Outcome.from_json(ended).is_cut_short):
            self._finish_cut_short(outcome)
        else:
            _show(monitors.deaf_to(changed_validation).validators, ended.get("validations", {}), outcome.step)
        if is_chief:
            self._score_best_again(monitors.listening_to(changed_validation).validators)

        if checkpoint and not self._all_see_checkpoint(outcome.step, outcome.step):
            whole = broadcast.send_tables(checkpoint, self._workers, self._model.graph.is_replicated)
            if not is_chief:
                run.unsaved = whole
        self._model.outcome = outcome

    def _finish_cut_short(self, outcome: Outcome) -> None:
        """Does what was left of a run that was killed after its last save."""
        due = self._due(outcome)
        results = {}
        if self._workers.broadcast(bool(due)):
            if not hasattr(self._state, "step"):
                self._state.build(self._model.ema_decay)
            with TrainingSession.open(self._state, self._recorder) as session:
                results = _validate(session, due)
        self.end(outcome, _show(due, results, outcome.step))

    def _score_best_again(self, validators: Validators) -> None:
        """Gives validators whose data has changed the scores on it of the weights that they chose."""
        for validator in validators.values():
            if validator.pin_name in self._model.stored_run.pins():
                metrics = self._model.evaluate(**validator.evaluation_arguments(), checkpoint_path=validator.pin_name)
                validator.keep_if_best(metrics["global_step"], metrics)

    def _due(self, outcome: Outcome) -> Validators:
        """Returns the validators that have not seen the last weights."""
        if outcome.diverged or not outcome.step or not self._validates:
            return {}
        validators = self._state.monitors.validators
        return {key: each for key, each in validators.items() if not each.has_validated(outcome.step)}

    def _all_see_checkpoint(self, step: int, saved_step: int) -> bool:
        if self._workers.num_replicas == 1:
            return saved_step >= step
        return broadcast.all_see_checkpoint(self._model.stored_run, step, self._workers)


def _validate(session: TrainingSession, validators: Validators) -> dict[str, Any]:
    with session.evaluating_provisionally():
        return {
            key: session.hook(key, session.evaluate)(**validator.evaluation_arguments())
            for key, validator in validators.items()
        }


def _show(validators: Validators, results: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Lets the validators' `best_*` attributes include the results. Returns what the `ended` record keeps of them.

    Call it only once the monitors' state has been saved. The next `fit` loads that state again.
    """
    best = [key for key in validators if key in results and validators[key].keep_if_best(step, results[key])]
    if not best:
        return {}
    return {
        "pins": sorted(validators[key].pin_name for key in best),
        "validations": {key: _numbers(results[key]) for key in best},
    }


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, Real)}
    return {name: value if name in BOOKKEEPING else float(value) for name, value in numbers.items()}
