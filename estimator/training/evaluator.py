"""What `fit` does on an `evaluator` task: it scores the run that the others train, and ends when they do."""

import contextlib
import functools
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from estimator import combinations
from estimator.distribute import signals
from estimator.distribute.base import require_torch
from estimator.errors import ClusterError, ConfigError, NotFittedError
from estimator.model import loading
from estimator.model.protocol import Model
from estimator.run import Change, Ending, Outcome, Progress, Setup
from estimator.run.checkpoints.format import rank_part
from estimator.run.setup.changes import Effect
from estimator.training import remote_validation
from estimator.training.decide import Action, Limits, Saved, decide, refusal
from estimator.training.monitor_set import MonitorSet
from estimator.training.run_watcher import RunWatcher, follow
from estimator.training.validation_data import Arguments
from monitors import BaseMonitor
from monitors.announcing import announce
from monitors.session import BOOKKEEPING

_CURVE = "continuous"
_POLL_SECS = 0.5

_log = logging.getLogger(__name__)


class Evaluator:
    """Scores checkpoints on the validators' data, and on `held_out` in place of the unnamed validator's."""

    def __init__(self, model: Model, monitors: Sequence[BaseMonitor], held_out: Arguments | None = None) -> None:
        combinations.check(model.options_in_use())
        if model.has_temporary_dir:
            raise ConfigError("An evaluator needs a model_dir, the same as the chief's.")
        if model.config.task_id:
            raise ConfigError(f"This is evaluator {model.config.task_id}, but a cluster has only one. Start no others.")
        self._model = model
        self._run = model.stored_run
        self._monitors = MonitorSet.of(monitors, model.config)
        self._validations = {each.name: each.evaluation_arguments() for each in self._monitors.validators.values()}
        self._inputs: dict[str | None, Arguments] = {**self._validations, **({None: held_out} if held_out else {})}
        self._results: dict[str, Any] = {}

    def run(self, max_steps: int | None) -> dict[str, Any]:
        """Returns the last checkpoint's metrics and sets the model's `outcome`, or raises if the run was cut short."""
        config = self._model.config
        if config.on_change == "refuse" and (edits := [each for each in self._edits() if each.kind != "code"]):
            raise refusal(self._run.path, edits, can_continue=True)  # Code may differ by task, so the chief judges it.
        self._chief = str(next(iter(config.cluster.workers), "the chief"))
        is_final = functools.partial(self._is_final, max_steps)
        total = None if config.on_change == "restart" else max_steps  # Only the chief can tell if the data is new.
        self._watcher = RunWatcher(self._run, self._chief, config.cluster_timeout_secs, total, is_final)
        if not self._inputs:
            _log.warning("The evaluator has no data to score checkpoints on. Give fit a ValidationMonitor.")
        if config.evaluation_master:
            self._serve()
            self._score_latest()
            return self._results
        for is_new in follow(self._run, self._has_ended, _POLL_SECS):
            if is_new and (config.on_change == "refuse" or not self._edits()):
                try:
                    self._score_latest()
                except NotFittedError:
                    if config.on_change != "restart":  # Else the chief has just moved the old run.
                        raise
        return self._results

    def _edits(self) -> list[Change]:
        """Returns how the model differs from the one in the folder, which the chief is about to move or to edit."""
        if not (self._run.latest() and (saved := self._run.setup())):
            return []
        seed = self._model.config.tf_random_seed
        changes = saved.diff(loading.setup_of(self._model, saved.seed if seed is None else seed))
        return [change for change in changes if change.effect is Effect.WEIGHTS]

    def _has_ended(self) -> bool:
        if not (ended := self._watcher.ending()):
            return False
        self._model.outcome = ended
        if ended.signum:
            signals.raise_for(ended.signum)
        if ended.ending is Ending.FAILED:
            raise ClusterError(f"At step {ended.step}, training on {self._chief} {ended.reason}")
        return True

    def _serve(self) -> None:
        """Answers the workers' requests for validation. It scores no checkpoints meanwhile, as they would wait."""
        require_torch()
        from estimator.distribute import evaluator_rpc

        config = self._model.config
        with contextlib.closing(evaluator_rpc.Listener(config.evaluation_master, config.cluster_timeout_secs)) as box:
            while not self._has_ended():
                due = time.monotonic() + _POLL_SECS
                while time.monotonic() < due:
                    if box.has_request():
                        with signals.deferred(lambda signum: None):  # The workers cannot save until they have heard.
                            box.answer(self._validate)
                    time.sleep(evaluator_rpc.POLL_SECS)

    def _validate(self, question: Mapping[str, Any]) -> dict[str, Any]:
        name = question["name"]
        if name not in self._validations:
            raise ConfigError(f"The evaluator has no validator with name={name!r}. Run the same program on all tasks.")
        folder = self._run.validation_dir / question["checkpoint"]
        try:
            results = self._model.evaluate(**self._validations[name], checkpoint_path=folder)
        except NotFittedError:
            raise ConfigError(f"The evaluator cannot see {folder}. It must share the chief's model_dir.") from None
        self._report(name, results)
        return remote_validation.to_answer(results)

    def _score_latest(self) -> None:
        for name, arguments in self._inputs.items() if self._run.latest() else ():
            curve = f"{_CURVE}_{name}" if name else _CURVE
            results = self._model.evaluate(**{**arguments, "name": curve}, checkpoint_path="latest")
            self._report(name, results)
            if name is None or len(self._inputs) == 1:
                self._results = results

    def _is_final(self, total: int | None, ended: Outcome) -> bool:
        """Tells whether the chief, with today's `max_steps` and monitors, would find nothing left to train."""
        will_restart = self._model.config.on_change == "restart" and self._edits()
        if ended.is_cut_short or ended.diverged or will_restart:
            return False
        if ended.ending is Ending.END_OF_INPUT or (total is not None and ended.step >= total):
            return True
        if not (checkpoint := self._run.read("latest", (rank_part(0),))):
            return False
        saved = Setup.of(checkpoint)
        self._monitors.orient(self._model, saved)
        self._monitors.restore(checkpoint.parts[rank_part(0)].state()["monitors"])
        today = Setup(saved.seed, self._monitors.settings(self._monitors.values()), environment=saved.environment)
        verdicts = self._monitors.stop_verdicts(Progress.of(checkpoint).stopped_by, ended.step)
        return decide(Saved(ended.step, saved), today, Limits(stop_verdicts=verdicts)).action is Action.FINISH

    def _report(self, name: str | None, results: Mapping[str, Any]) -> None:
        numbers = ", ".join(f"{key} {results[key]:.4g}" for key in results if key not in BOOKKEEPING)
        announce(_log, f"Step {results['global_step']}{f' ({name})' if name else ''}: {numbers}")
