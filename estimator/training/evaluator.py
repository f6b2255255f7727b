"""What `fit` does on an `evaluator` task: it scores the run that the others train, and ends when they do."""

import contextlib
import functools
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from estimator.distribute import Distribution, signals
from estimator.distribute.base import require_torch
from estimator.errors import ClusterError, ConfigError, NotFittedError
from estimator.model.protocol import Model
from estimator.run.checkpoints import directory
from estimator.run.inspection import latest_checkpoint
from estimator.run.outcome import Ending, Outcome
from estimator.run_config import cluster_of
from estimator.training import monitor_state, remote_validation
from estimator.training.remote_validation import Arguments
from estimator.training.resume import ResumePoint
from estimator.training.run_info import rank_part
from estimator.training.run_watcher import RunWatcher
from monitors import BaseMonitor
from monitors.announcing import announce
from monitors.session import BOOKKEEPING

_CURVE = "continuous"
_POLL_SECS = 0.5

_log = logging.getLogger(__name__)


class Evaluator:
    """Scores checkpoints on the validators' data, and on `held_out` in place of the unnamed validator's."""

    def __init__(self, model: Model, monitors: Sequence[BaseMonitor], held_out: Arguments | None = None) -> None:
        if model.config.task_id:
            raise ConfigError(f"This is evaluator {model.config.task_id}, but a cluster has only one. Start no others.")
        self._model = model
        self._monitors = monitor_state.assemble(monitors, model.config)
        self._validations = remote_validation.validations(monitors)
        self._inputs = self._validations | ({None: held_out} if held_out else {})
        self._scored: object = None
        self._results: dict[str, Any] = {}

    def run(self, max_steps: int | None) -> dict[str, Any]:
        """Returns the last checkpoint's metrics and sets the model's `outcome`, or raises if the run was cut short."""
        model = self._model
        config = self._model.config
        chief = str(next(iter(cluster_of(config).workers), "the chief"))
        is_final = functools.partial(self._is_final, max_steps)
        watcher = RunWatcher(model.model_dir, chief, config.cluster_timeout_secs, max_steps, is_final)
        if not self._inputs:
            _log.warning("The evaluator has no data to score checkpoints on. Give fit a ValidationMonitor.")
        ended = self._serve(watcher) if config.evaluation_master else self._follow(watcher)

        model.outcome = ended
        if ended.signum:
            signals.raise_for(ended.signum)
        if ended.ending is Ending.FAILED:
            raise ClusterError(f"At step {ended.step}, training on {chief} {ended.reason.partition('. Restart')[0]}")
        self._score_latest()
        return self._results

    def _follow(self, watcher: RunWatcher) -> Outcome:
        while not (ended := watcher.ending()):
            if not self._score_latest():
                time.sleep(_POLL_SECS)
        return ended

    def _serve(self, watcher: RunWatcher) -> Outcome:
        """Answers the workers' requests for validation. It scores no checkpoints meanwhile, as they would wait."""
        require_torch()
        from estimator.distribute import evaluator_rpc

        config = self._model.config
        with contextlib.closing(evaluator_rpc.Mailbox(config.evaluation_master, config.cluster_timeout_secs)) as box:
            while not (ended := watcher.ending()):
                due = time.monotonic() + _POLL_SECS
                while time.monotonic() < due:
                    if box.has_question():
                        with signals.deferred(lambda signum: None):  # The workers cannot save until they have heard.
                            box.answer(self._validate)
                    time.sleep(evaluator_rpc.POLL_SECS)
        return ended

    def _validate(self, question: Mapping[str, Any]) -> dict[str, Any]:
        model = self._model
        name = question["name"]
        if name not in self._validations:
            raise ConfigError(f"The evaluator has no validator with name={name!r}. Run the same program on all tasks.")
        folder = model.model_dir / remote_validation.FOLDER / question["checkpoint"]
        try:
            results = model.evaluate(**self._validations[name], checkpoint_path=folder)
        except NotFittedError:
            raise ConfigError(f"The evaluator cannot see {folder}. It must share the chief's model_dir.") from None
        self._report(name, results)
        return remote_validation.to_answer(results)

    def _score_latest(self) -> bool:
        """Evaluates the latest checkpoint if it is new, and tells whether it was."""
        model = self._model
        if (latest := latest_checkpoint(model.model_dir)) in (None, self._scored):
            return False
        self._scored = latest
        for name, arguments in self._inputs.items():
            curve = f"{_CURVE}_{name}" if name else _CURVE
            # Naming the folder, not the checkpoint, leaves the trainer free to rotate that one away meanwhile.
            results = model.evaluate(**{**arguments, "name": curve}, checkpoint_path=model.model_dir)
            self._report(name, results)
            if name is None or len(self._inputs) == 1:
                self._results = results
        return True

    def _is_final(self, total: int | None, ended: Outcome) -> bool:
        """Tells whether the chief, with today's `max_steps` and monitors, would find nothing left to train."""
        if ended.is_cut_short or ended.diverged:
            return False
        if ended.ending is Ending.END_OF_INPUT or (total is not None and ended.step >= total):
            return True
        checkpoint, _ = directory.read_newest(self._model.model_dir, (rank_part(0),))
        resume = ResumePoint(checkpoint, 0, Distribution(), None)
        monitor_state.restore(self._monitors, resume.saved["monitors"])
        return resume.stop_still_in_force(self._monitors) is not None

    def _report(self, name: str | None, results: Mapping[str, Any]) -> None:
        numbers = ", ".join(f"{key} {results[key]:.4g}" for key in results if key not in BOOKKEEPING)
        announce(_log, f"Step {results['global_step']}{f' ({name})' if name else ''}: {numbers}")
