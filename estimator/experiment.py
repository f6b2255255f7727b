"""Experiment: an Estimator with its inputs, and the schedules on which it is trained and evaluated."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.data import Dataset, InputFn, open_cursor
from estimator.data.loaders import callable_input
from estimator.errors import ConfigError, EstimatorError, check_optional_counts, failing_to
from estimator.estimator import Estimator, runner_of
from estimator.inference.evaluation import log_results
from estimator.loggers import tensorboard
from estimator.metrics import TorchMetric, charts, torch_metric
from estimator.metrics import resolve as resolve_metrics
from estimator.metrics.baselines import BASELINE
from estimator.run.checkpoints import directory, exports
from estimator.run.checkpoints.directory import best_pin, pinned_checkpoints
from estimator.run.outcome import Ending, recorded_outcome
from estimator.run.record import RunRecord
from estimator.storage import PathArg
from estimator.training import changes, skipping
from estimator.training.held_out import checksum_of
from estimator.training.old_settings import settings_of
from monitors import BaseMonitor, ExportMonitor, ValidationMonitor

_FINAL = "one_pass"
_KEPT_CHARTS = (charts.CONFUSION, BASELINE)  # Those that the command prints.

_log = logging.getLogger(__name__)

Metrics = dict[str, Any]


class Experiment:
    """An Estimator with its inputs. An input may be None if no method that is called needs it.

    Args:
        train_steps: A total, like `fit`'s `max_steps`. None trains until the input ends or a monitor stops it.
        eval_steps: Batches in an evaluation. None reads them all.
        eval_delay_secs: How long `evaluate` and `continuous_eval` wait before they start.
        continuous_eval_throttle_secs: The least time between two rounds of `continuous_eval`.
        min_eval_frequency: Steps between validations on `eval_input_fn` in `train_and_evaluate`. None or 0: none.
        export_dir: Where `train_and_evaluate` exports the weights that it has evaluated, keeping `exports_to_keep`.
        skip_steps: As for `fit`.
    """

    def __init__(
        self,
        estimator: Estimator,
        train_input_fn: InputFn | None,
        eval_input_fn: InputFn | None,
        eval_metrics: Sequence[str] | Mapping[str, Any] | None = None,
        train_steps: int | None = None,
        eval_steps: int | None = None,
        train_monitors: Sequence[BaseMonitor] | None = None,
        *,
        eval_delay_secs: float = 0,
        continuous_eval_throttle_secs: float = 60,
        min_eval_frequency: int | None = None,
        export_dir: PathArg | None = None,
        exports_to_keep: int | None = 5,
        skip_steps: Collection[int] | None = None,
    ) -> None:
        if not isinstance(estimator, Estimator):
            raise ConfigError(f"Experiment needs an Estimator, not {estimator!r}.")
        check_optional_counts(0, train_steps=train_steps, eval_steps=eval_steps, min_eval_frequency=min_eval_frequency)
        self.estimator = estimator
        self.train_input_fn = train_input_fn
        self.eval_input_fn = eval_input_fn
        self.eval_metrics = resolve_metrics(eval_metrics)
        self.train_steps = train_steps
        self.eval_steps = eval_steps
        self.train_monitors = list(train_monitors or ())
        self.eval_delay_secs = eval_delay_secs
        self.continuous_eval_throttle_secs = continuous_eval_throttle_secs
        self.min_eval_frequency = min_eval_frequency
        self.export_dir = None if export_dir is None else storage.resolve(export_dir)
        self.exports_to_keep = exports_to_keep
        self._skips = {} if skip_steps is None else {"skip_steps": skipping.checked(skip_steps)}
        self._check_exports()

    def train(self, delay_secs: float | None = None) -> Estimator:
        """Fits up to `train_steps` in total, after `delay_secs`. An evaluator task scores checkpoints instead."""
        time.sleep(delay_secs or 0)
        if self.estimator.config.task_type == "evaluator":
            self._follow(self.train_monitors)
            return self.estimator
        return self._fit(self.train_monitors)

    def evaluate(
        self, delay_secs: float | None = None, name: str | None = None, *, checkpoint_path: PathArg | None = None
    ) -> Metrics:
        """Evaluates the best checkpoint if there is one, else the latest. `checkpoint_path` may also be "latest"."""
        time.sleep(self.eval_delay_secs if delay_secs is None else delay_secs)
        return self._evaluate(name or _FINAL, choose_checkpoint(self.estimator.model_dir, checkpoint_path))

    def train_and_evaluate(self) -> tuple[Metrics, list[Path]]:
        """Trains, evaluates like `evaluate`, and returns the metrics and the exports. A rerun does what is missing.

        The metrics are empty if there is no `eval_input_fn`, or if training diverged. Then nothing is exported either.
        In a cluster, only the chief evaluates and exports; an evaluator returns the last checkpoint's metrics.
        """
        monitors = list(self.train_monitors)
        if self.min_eval_frequency:
            monitors.append(
                ValidationMonitor(
                    input_fn=self._require_eval_input(),
                    eval_steps=self.eval_steps,
                    every_n_steps=self.min_eval_frequency,
                    metrics=self.eval_metrics,
                )
            )
        data, dataset = self._open_eval_input() if self.eval_input_fn is not None else ({}, None)
        if self.estimator.config.task_type == "evaluator":
            return self._follow(monitors), []
        final = {"input_fn": dataset, "steps": self.eval_steps, "metrics": self.eval_metrics}
        with runner_of(self.estimator).fitting_with(held_out={"eval.input": final} if dataset else {}):
            outcome = self._fit(monitors).outcome
        if not self.estimator.config.is_chief or (outcome and outcome.diverged):
            return {}, []
        metrics = {} if self.eval_input_fn is None else self._evaluate_once(data, is_whole=dataset is not None)
        return metrics, [self._export_once(self.export_dir)] if self.export_dir else []

    def continuous_eval(
        self,
        delay_secs: float | None = None,
        throttle_delay_secs: float | None = None,
        evaluate_checkpoint_only_once: bool = True,
        continuous_eval_predicate_fn: Callable[[Metrics | None], bool] | None = None,
        name: str = "continuous",
    ) -> Metrics | None:
        """Evaluates the latest checkpoint, round after round, beside a trainer. Returns the last result.

        It ends once the run's last checkpoint is evaluated, however the run ended, or when the predicate returns
        False. The predicate gets None at first, then each round's result, which is empty if there was nothing new.
        """
        self._require_eval_input()
        time.sleep(self.eval_delay_secs if delay_secs is None else delay_secs)
        period = self.continuous_eval_throttle_secs if throttle_delay_secs is None else throttle_delay_secs
        model_dir = self.estimator.model_dir
        last: Metrics | None = None
        result: Metrics | None = None
        seen = None
        due = time.monotonic()
        while continuous_eval_predicate_fn is None or continuous_eval_predicate_fn(result):
            time.sleep(max(0, due - time.monotonic()))
            due = time.monotonic() + period
            result = {}
            has_ended = self._has_ended()  # Asked first, so that the checkpoint found next is then the last.
            checkpoint = directory.latest_checkpoint(model_dir)
            if checkpoint is None:
                _log.info("Waiting for a checkpoint in %s.", model_dir)
            elif checkpoint != seen or not evaluate_checkpoint_only_once:
                # Naming the folder, not the checkpoint, leaves the trainer free to rotate that one away meanwhile.
                seen = checkpoint
                last = self._evaluate(name, model_dir)
                result = last
            if has_ended or (last and self.train_steps is not None and last["global_step"] >= self.train_steps):
                break
        return last

    def _fit(self, monitors: Sequence[BaseMonitor]) -> Estimator:
        if self.train_input_fn is None:
            raise ConfigError("This Experiment cannot train, because its train_input_fn is None.")
        with runner_of(self.estimator).fitting_with(**self._skips):
            return self.estimator.fit(input_fn=self.train_input_fn, max_steps=self.train_steps, monitors=monitors)

    def _follow(self, monitors: Sequence[BaseMonitor]) -> Metrics:
        held_out = {"input_fn": self.eval_input_fn, "steps": self.eval_steps, "metrics": self.eval_metrics}
        evaluator = runner_of(self.estimator).evaluator(monitors, None if self.eval_input_fn is None else held_out)
        return evaluator.run(self.train_steps)

    def _evaluate(self, name: str, checkpoint: PathArg | None) -> Metrics:
        return self.estimator.evaluate(
            input_fn=self._require_eval_input(),
            steps=self.eval_steps,
            metrics=self.eval_metrics,
            name=name,
            checkpoint_path=checkpoint,
        )

    def _evaluate_once(self, data: Mapping[str, Any], *, is_whole: bool) -> Metrics:
        """Makes the final evaluation, unless the same weights, metrics and data, known whole, have had it already."""
        model_dir = self.estimator.model_dir
        checkpoint = choose_checkpoint(model_dir)
        record = RunRecord(model_dir)
        asked = {"metrics": {name: _describe(metric) for name, metric in self.eval_metrics.items()}}
        key = self._model_key() | asked | {"checksum": data["checksum"]}
        outcome = self.estimator.outcome
        is_rerun = is_whole and outcome is not None and not outcome.steps_run
        if not is_rerun or (metrics := record.done("evaluation", key)) is None:
            metrics = self._evaluate(_FINAL, checkpoint)
            last = record.key_of("evaluation")
            if any(last.get(name, value) != value for name, value in data.items()):
                self._replace_last_evaluation(metrics)
            if record.done("evaluation", self._first_release_key() | asked | {"input": data.get("input")}) != metrics:
                for name in _KEPT_CHARTS:
                    self._mark_done(name, key, charts.charts_of(metrics).get(name))
                self._mark_done("evaluation", key, metrics)
            return metrics
        results = charts.Results(metrics)
        results.charts = {name: kept for name in _KEPT_CHARTS if (kept := record.done(name, key))}
        return results

    def _replace_last_evaluation(self, metrics: Metrics) -> None:
        """Drops the points from other data. It takes the new result, so that data that is refused drops nothing."""
        _log.warning("The evaluation data has changed. The last result is dropped, and the model is scored anew.")
        tensorboard.clear(self.estimator.model_dir / f"eval_{_FINAL}")
        with contextlib.closing(tensorboard.TensorBoard(self.estimator.model_dir, None)) as logger:
            log_results(logger, _FINAL, metrics)

    def _export_once(self, export_dir: Path) -> Path:
        """Exports, unless this run's export is there already, even if others have come after it."""
        model_dir = self.estimator.model_dir
        key = self._model_key() | {"to": storage.relative(export_dir, model_dir)}
        record = RunRecord(model_dir)
        older = self._first_release_key() | {"to": [key["to"], self.exports_to_keep]}
        if noted := record.done("export", key) or record.done("export", older):
            with contextlib.suppress(EstimatorError):
                if exports.read(export_dir / noted["name"]).manifest.files == noted["files"]:
                    return export_dir / noted["name"]
        best = best_pin(model_dir) or "latest"
        folder = self.estimator.export(export_dir, checkpoint_path=best, exports_to_keep=self.exports_to_keep)
        self._mark_done("export", key, {"name": folder.name, "files": exports.read(folder).manifest.files})
        return folder

    def _check_exports(self) -> None:
        """Finds now what an export would find only after training."""
        check_optional_counts(1, exports_to_keep=self.exports_to_keep)
        folders = [storage.resolve(each.export_dir) for each in self.train_monitors if isinstance(each, ExportMonitor)]
        folders += [self.export_dir] if self.export_dir else []
        for folder in folders:
            exports.check_folder(folder, self.estimator.model_dir)
            if folders.count(folder) > 1:
                raise ConfigError(f"Two exporters would take turns in {folder}. Give each an export_dir of its own.")

    def _model_key(self) -> dict[str, Any]:
        newest = next((manifest for _, manifest in directory.manifests(self.estimator.model_dir)), None)
        weights = newest and [newest.step, directory.pins_of(self.estimator.model_dir, newest), newest.files]
        return {"weights": weights, "model": changes.model_key(self.estimator)}

    def _first_release_key(self) -> dict[str, Any]:
        """Returns `_model_key` as the first release wrote it, so that a rerun leaves its finished runs as they are."""
        return self._model_key() | {"model": settings_of(self.estimator)}

    def _mark_done(self, action: str, key: Any, result: Any) -> None:
        with failing_to(f"write to the model_dir {self.estimator.model_dir}"):
            RunRecord(self.estimator.model_dir).mark_done(action, key, result)

    def _open_eval_input(self) -> tuple[dict[str, Any], Dataset | None]:
        """Returns what the evaluation input is known by, and itself if it is a Dataset. Refuses one that cannot serve.

        Today's records hold its "checksum", and those of the first release held "input".
        """
        batches = self._require_eval_input()()
        with contextlib.closing(open_cursor(lambda: batches, seed=0)) as cursor:
            if cursor.endless and not self.eval_steps:
                raise ConfigError("The evaluation input repeats for ever. Make it a single pass, or give eval_steps.")
            data: dict[str, Any] = {"checksum": checksum_of(cursor, self.eval_steps)}
            if not isinstance(batches, Dataset):
                return data, None
            return data | {"input": [cursor.identity, self.eval_steps]}, batches

    def _require_eval_input(self) -> InputFn:
        if self.eval_input_fn is None:
            raise ConfigError("This Experiment cannot evaluate, because its eval_input_fn is None.")
        return callable_input(self.eval_input_fn)

    def _has_ended(self) -> bool:
        """A run that was interrupted or failed will be restarted, and so will one that is short of today's total."""
        if not (ended := recorded_outcome(self.estimator.model_dir)) or ended.is_cut_short:
            return False
        return not (ended.ending is Ending.LAST_STEP and ended.step < (self.train_steps or 0))


def choose_checkpoint(model_dir: Path, wanted: PathArg | None = None) -> PathArg:
    """Returns the `checkpoint_path` for `wanted`, by default the best or else the latest, and logs the choice."""
    wanted = wanted or best_pin(model_dir) or "latest"
    found = (pinned_checkpoints(model_dir) | {"latest": directory.latest_checkpoint(model_dir)}).get(str(wanted))
    if found:
        _log.info("Using the %s checkpoint, %s.", wanted, found.name)
    return wanted


def _describe(metric: object) -> list[Any]:
    if isinstance(metric, TorchMetric):
        return torch_metric.describe(metric)
    return [type(metric).__name__, settings_of(metric)]
