"""What `fit` does on an `evaluator` task: it scores the run that the others train, and ends when they do."""

import contextlib
import functools
import logging
import signal
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from estimator.checkpoints import directory, latest_checkpoint
from estimator.distribute import Distribution, signals
from estimator.distribute.base import require_torch
from estimator.distribute.cluster import Cluster
from estimator.errors import ClusterError, ConfigError, NotFittedError
from estimator.training import monitor_state, remote_validation, resume
from estimator.training.outcome import USED_UP, Outcome, is_cut_short
from estimator.training.remote_validation import Arguments
from estimator.training.run_watcher import Ending, Follower
from monitors import BaseMonitor
from monitors.announcing import announce
from monitors.session import BOOKKEEPING

if TYPE_CHECKING:
    from estimator.estimator import Estimator

_CURVE = "continuous"
_POLL_SECS = 0.5

_log = logging.getLogger(__name__)


class Evaluator:
    """Scores checkpoints on the validators' data, and on `held_out` in place of the unnamed validator's."""

    def __init__(self, model: "Estimator", monitors: Sequence[BaseMonitor], held_out: Arguments | None = None) -> None:
        if model.config.task_id:
            raise ConfigError(f"This is evaluator {model.config.task_id}, but a cluster has only one. Start no others.")
        if model._is_temporary:
            raise ConfigError("An evaluator needs a model_dir, the same as the chief's.")
        model._check_servers()
        self._model, self._monitors = model, monitor_state.assemble(monitors, model.config)
        self._validations = remote_validation.validations(monitors)
        self._inputs = self._validations | ({None: held_out} if held_out else {})
        self._scored: object = None
        self._results: dict[str, Any] = {}

    def run(self, max_steps: int | None) -> dict[str, Any]:
        """Returns the last checkpoint's metrics and sets the model's `outcome`, or raises if the run was cut short."""
        model, config = self._model, self._model.config
        chief = str(next(iter(Cluster.of(config).workers), "the chief"))
        stands = functools.partial(self._stands, max_steps)
        follower = Follower(model.model_dir, chief, config.cluster_timeout_secs, max_steps, stands)
        if not self._inputs:
            _log.warning("The evaluator has no data to score checkpoints on. Give fit a ValidationMonitor.")
        ended = self._serve(follower) if config.evaluation_master else self._follow(follower)

        model.outcome, reason = Outcome(ended["step"], 0, ended["reason"]), ended["reason"]
        if reason.startswith("interrupted by "):
            signals.raise_for(signal.Signals[reason.split()[-1]])
        if reason.startswith("failed"):
            raise ClusterError(f"At step {ended['step']}, training on {chief} {reason.partition('. Restart')[0]}")
        self._score_latest()
        return self._results

    def _follow(self, follower: Follower) -> Ending:
        while not (ended := follower.ending()):
            if not self._score_latest():
                time.sleep(_POLL_SECS)
        return ended

    def _serve(self, follower: Follower) -> Ending:
        """Scores nothing of its own accord meanwhile, since the workers would have to wait for that."""
        require_torch()
        from estimator.distribute import mailbox

        config = self._model.config
        with contextlib.closing(mailbox.Mailbox(config.evaluation_master, config.cluster_timeout_secs)) as box:
            while not (ended := follower.ending()):
                due = time.monotonic() + _POLL_SECS
                while time.monotonic() < due:
                    if box.has_question():
                        with signals.deferred(lambda signum: None):  # The workers cannot save until they have heard.
                            box.answer(self._validate)
                    time.sleep(mailbox.POLL_SECS)
        return ended

    def _validate(self, question: Mapping[str, Any]) -> dict[str, Any]:
        model, name = self._model, question["name"]
        if name not in self._validations:
            raise ConfigError(f"The evaluator has no validator with name={name!r}. Run the same program on all tasks.")
        folder = model.model_dir / remote_validation.FOLDER / question["checkpoint"]
        model._charts_evaluations = False  # The chief does, in step with its checkpoints.
        try:
            results = model.evaluate(**self._validations[name], checkpoint_path=folder)
        except NotFittedError:
            raise ConfigError(f"The evaluator cannot see {folder}. It must share the chief's model_dir.") from None
        finally:
            model._charts_evaluations = True
        self._report(name, results)
        return remote_validation.to_answer(results)

    def _score_latest(self) -> bool:
        """Tells whether there was a new checkpoint."""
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

    def _stands(self, total: int | None, ended: Ending) -> bool:
        """Tells whether the chief, with today's total and monitors, would find nothing left to do."""
        step, reason = ended["step"], ended["reason"]
        if is_cut_short(reason) or reason.startswith("diverged"):
            return False
        if reason == USED_UP or (total is not None and step >= total):
            return True
        checkpoint, _ = directory.read_newest(self._model.model_dir, (resume.rank_part(0),))
        if checkpoint is None:
            return False
        monitor_state.restore(self._monitors, resume.own_state(checkpoint, Distribution())["monitors"])
        return monitor_state.standing_stop(resume.History.of(checkpoint), self._monitors, step) is not None

    def _report(self, name: str | None, results: Mapping[str, Any]) -> None:
        numbers = ", ".join(f"{key} {results[key]:.4g}" for key in results if key not in BOOKKEEPING)
        announce(_log, f"Step {results['global_step']}{f' ({name})' if name else ''}: {numbers}")
