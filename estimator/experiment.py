"""Experiment: an Estimator with its inputs, and the schedules on which it is trained and evaluated."""

import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from estimator import storage
from estimator.data import Dataset, InputFn, open_cursor
from estimator.data.checksum import is_same
from estimator.data.loaders import callable_input
from estimator.errors import ConfigError, EstimatorError, check_optional_counts
from estimator.estimator import Estimator
from estimator.inference.evaluation import log_results
from estimator.inference.result import NO_TEST, Result
from estimator.inference.weights import changes_since
from estimator.metrics import charts
from estimator.metrics import resolve as resolve_metrics
from estimator.metrics.baselines import BASELINE
from estimator.model import loading
from estimator.model.protocol import is_overridden
from estimator.run import Ending, Progress, Run, Setup
from estimator.run.checkpoints import exports
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.setup import code, settings
from estimator.run.setup.changes import Effect
from estimator.storage import PathArg
from estimator.training.evaluator import Evaluator
from estimator.training.request import checked_skips
from estimator.training.run_watcher import follow
from estimator.training.validation_data import checksum_of
from monitors import BaseMonitor, ValidationMonitor
from monitors.announcing import announce
from monitors.export import exporters
from monitors.validation import validators

_FINAL = "one_pass"
_RANKED_ON = "ranked_on"  # A note in the run: the checksum of the rows on which it was compared with others.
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
        export_dir: Where `train_and_evaluate` exports the weights that it has evaluated.
        exports_to_keep: How many of the newest exports stay there. None keeps all.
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
        exports_to_keep: int | None = None,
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
        self.skip_steps = checked_skips(skip_steps)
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
        metrics = self._evaluate(name or _FINAL, choose_checkpoint(self.estimator.stored_run, checkpoint_path))
        if self._is_validation():
            announce(_log, NO_TEST)
        return metrics

    def train_and_evaluate(self) -> tuple[Metrics, list[Path]]:
        """Trains, evaluates like `evaluate`, and returns the metrics and the exports. A rerun does what is missing.

        The metrics are empty if there is no `eval_input_fn`, or if training diverged. Then nothing is exported either.
        In a cluster, only the chief evaluates and exports; an evaluator returns the last checkpoint's metrics.
        """
        result = self.run()
        if result.is_validation:
            announce(_log, NO_TEST)
        return cast(Metrics, result.metrics), list(result.exports)

    def run(self, *, with_importance: bool = False) -> Result:
        """Does what `train_and_evaluate` does, and returns all that there is to report."""
        model = self.estimator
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
        checksum, dataset = self._open_eval_input() if self.eval_input_fn is not None else (None, None)
        if model.config.task_type == "evaluator":
            metrics = self._follow(monitors)
            return self._scored(Result(model.outcome), metrics)
        if dataset:
            monitors.append(_TryOut({"input_fn": dataset, "steps": self.eval_steps, "metrics": self.eval_metrics}))

        outcome = self._fit(monitors).outcome
        if not model.config.is_chief or (outcome and outcome.diverged):
            return Result(outcome)
        result = model.own_result(self.eval_metrics if self.eval_input_fn is None else None)
        with storage.watching(model.stored_run.path):
            if self.eval_input_fn is not None:
                result = self._evaluate_once(result, checksum, dataset, with_importance=with_importance)
            model.stored_run.check_ownership()
            return dataclasses.replace(result, exports=[self._export_once(self.export_dir)] if self.export_dir else [])

    def report(self, checkpoint_path: PathArg | None = None, *, with_importance: bool = False) -> Result:
        """Evaluates as `evaluate` does, and returns all that there is to report."""
        which = choose_checkpoint(self.estimator.stored_run, checkpoint_path)
        result = self._scored(Result(), self._evaluate(_FINAL, which))
        return self._with_importance(result, which) if with_importance else result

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
        predicate = continuous_eval_predicate_fn or (lambda result: True)
        run = self.estimator.stored_run
        last: Metrics | None = None
        result: Metrics | None = None
        for is_new in follow(run, self._has_ended, period, lambda: predicate(result)):  # noqa: B023
            result = {}
            if run.latest() is None:
                _log.info("Waiting for a checkpoint in %s.", run.path)
            elif is_new or not evaluate_checkpoint_only_once:
                last = result = self._evaluate(name, "latest")
            if last and self.train_steps is not None and last["global_step"] >= self.train_steps:
                break
        return last

    def _fit(self, monitors: Sequence[BaseMonitor]) -> Estimator:
        if self.train_input_fn is None:
            raise ConfigError("This Experiment cannot train, because its train_input_fn is None.")
        skips: dict[str, Any] = {"skip_steps": self.skip_steps} if self.skip_steps else {}
        return self.estimator.fit(input_fn=self.train_input_fn, max_steps=self.train_steps, monitors=monitors, **skips)

    def _follow(self, monitors: Sequence[BaseMonitor]) -> Metrics:
        held_out = {"input_fn": self.eval_input_fn, "steps": self.eval_steps, "metrics": self.eval_metrics}
        evaluator = Evaluator(self.estimator, monitors, None if self.eval_input_fn is None else held_out)
        return evaluator.run(self.train_steps)

    def _evaluate(self, name: str, checkpoint: PathArg | None) -> Metrics:
        return self.estimator.evaluate(
            input_fn=self._require_eval_input(),
            steps=self.eval_steps,
            metrics=self.eval_metrics,
            name=name,
            checkpoint_path=checkpoint,
        )

    def _scored(self, result: Result, metrics: Metrics) -> Result:
        found = charts.charts_of(metrics)
        return dataclasses.replace(
            result,
            metrics=metrics,
            is_validation=self._is_validation(),
            charts=found,
            threshold=metrics.get("threshold"),
            importance=None,
        )

    def mark_as_validation(self) -> None:
        """Records that the evaluation input has served to choose among runs, as in a sweep."""
        run = self.estimator.stored_run
        checksum = None if self.eval_input_fn is None else self._eval_checksum()
        if checksum != run.record().notes.get(_RANKED_ON):
            run.keep_note(_RANKED_ON, checksum)

    def _is_validation(self) -> bool:
        """Tells whether the evaluation's rows chose the checkpoint, the threshold or the run itself."""
        if self.eval_input_fn is None:
            return False
        inputs = [each.input_fn for each in validators(self.train_monitors).values()]
        if self.min_eval_frequency or any(each is self.eval_input_fn for each in inputs):
            return True
        run = self.estimator.stored_run
        records = next((Progress.of(Checkpoint(manifest, {})).validation for _, manifest in run.manifests()), {})
        known = [run.record().notes.get(_RANKED_ON), *(each["checksum"] for each in records.values())]
        checksum = self._eval_checksum() if any(known) else None
        return checksum is not None and any(is_same(each, checksum) for each in known)

    def _eval_checksum(self) -> str | None:
        with contextlib.closing(open_cursor(self._require_eval_input(), seed=0)) as cursor:
            return checksum_of(cursor, self.eval_steps)

    def _with_importance(self, result: Result, which: PathArg) -> Result:
        predictor = self.estimator.load_predictor(which)
        if not (names := list(predictor.metadata.input_types)):
            return result
        from estimator.tabular import importance

        rows = importance.HeldOut(predictor.forward, self._require_eval_input(), result.metrics.get("examples", 0))
        found = importance.permutation_importance(predictor, [rows], names, result.charts)
        return dataclasses.replace(result, importance=found)

    def _evaluate_once(
        self, result: Result, checksum: str | None, dataset: Dataset | None, *, with_importance: bool
    ) -> Result:
        """Makes the final evaluation, unless the ended run has had one, and all that decides it is the same."""
        run = self.estimator.stored_run
        which = choose_checkpoint(run)
        key = self._evaluation_key(checksum, dataset)
        kept = run.record().results.get("evaluation", {})
        if key and kept.get("key") == key and (kept["importance"] is not None or not with_importance):
            metrics = charts.Results(kept["metrics"])
            metrics.charts = kept["charts"]
            return dataclasses.replace(self._scored(result, metrics), importance=kept["importance"])

        result = self._scored(result, self._evaluate(_FINAL, which))
        if with_importance:
            result = self._with_importance(result, which)
        numbers = {name: value for name, value in result.metrics.items() if isinstance(value, int | float)}
        if json.dumps(kept.get("metrics")) != json.dumps(numbers):
            if kept:
                _log.info("The evaluation has changed, so these scores replace the last ones.")
                run.clear_curves(f"eval_{_FINAL}")
                with contextlib.closing(run.open_logger()) as logger:
                    log_results(logger, _FINAL, result.metrics)
            shown = {name: result.charts[name] for name in _KEPT_CHARTS if name in result.charts}
            importance = result.importance or ({} if with_importance else None)
            run.keep_result("evaluation", {"key": key, "metrics": numbers, "charts": shown, "importance": importance})
        return result

    def _evaluation_key(self, checksum: str | None, dataset: Dataset | None) -> list[Any] | None:
        """Returns None if the user's code makes the data or a metric, as not all that it reads can be seen."""
        model = self.estimator
        if not dataset or dataset.spec.maps or is_overridden(model, "evaluate"):
            return None
        if code.Walk({"metrics": self.eval_metrics, "defaults": type(model).default_metrics}).has_code:
            return None
        environment = loading.setup_of(model, 0).environment
        return [checksum, settings.describe(self.eval_metrics), self._changes(every=True), dict(environment)]

    def _changes(self, *, every: bool = False) -> list[list[str]]:
        """Returns how the model now differs from the one that was trained: at all, or in what it predicts."""
        model = self.estimator
        saved = model.stored_run.setup() or Setup(0)
        changes = saved.diff(loading.setup_of(model, saved.seed)) if every else changes_since(model, saved)
        return [[change.key, change.new] for change in changes if change.effect is not Effect.BITS]

    def _export_once(self, export_dir: Path) -> Path:
        """Exports, unless this run's export is there already, even if others have come after it."""
        run = self.estimator.stored_run
        key = {"to": storage.relative(export_dir, run.path), "changes": self._changes()}
        kept = run.record().results.get("export", {})
        if kept.get("key") == key:
            with contextlib.suppress(EstimatorError):
                if exports.read(export_dir / kept["name"]).manifest.files == kept["files"]:
                    return export_dir / kept["name"]
        folder = self.estimator.export(export_dir, exports_to_keep=self.exports_to_keep)
        run.keep_result("export", {"key": key, "name": folder.name, "files": exports.read(folder).manifest.files})
        return folder

    def _check_exports(self) -> None:
        """Finds now what an export would find only after training."""
        check_optional_counts(1, exports_to_keep=self.exports_to_keep)
        folders = [storage.resolve(each.export_dir) for each in exporters(self.train_monitors)]
        folders += [self.export_dir] if self.export_dir else []
        for folder in folders:
            exports.check_folder(folder, self.estimator.model_dir)
            if folders.count(folder) > 1:
                raise ConfigError(f"Two exporters would take turns in {folder}. Give each an export_dir of its own.")

    def _open_eval_input(self) -> tuple[str | None, Dataset | None]:
        """Returns the evaluation input's checksum, and itself if it is a Dataset. Refuses one that cannot serve."""
        batches = self._require_eval_input()()
        with contextlib.closing(open_cursor(lambda: batches, seed=0)) as cursor:
            if cursor.endless and not self.eval_steps:
                raise ConfigError("The evaluation input repeats for ever. Make it a single pass, or give eval_steps.")
            return (checksum_of(cursor, self.eval_steps), batches) if isinstance(batches, Dataset) else (None, None)

    def _require_eval_input(self) -> InputFn:
        if self.eval_input_fn is None:
            raise ConfigError("This Experiment cannot evaluate, because its eval_input_fn is None.")
        return callable_input(self.eval_input_fn)

    def _has_ended(self) -> bool:
        """A run that was interrupted or failed will be restarted, and so will one that is short of today's total."""
        if not (ended := self.estimator.stored_run.outcome()) or ended.is_cut_short:
            return False
        return not (ended.ending is Ending.LAST_STEP and ended.step < (self.train_steps or 0))


class _TryOut(BaseMonitor):
    """Refuses, before the first step, evaluation data or metrics that would be refused after the last."""

    is_passive = True

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self._arguments = arguments

    def begin(self, max_steps: int | None = None) -> None:
        self.estimator.fit_session.try_out(self._arguments, "eval.input")
        super().begin(max_steps)


def choose_checkpoint(run: Run, wanted: PathArg | None = None) -> PathArg:
    """Returns the `checkpoint_path` for `wanted`, by default the best or else the latest, and logs the choice."""
    wanted = wanted or run.best_pin() or "latest"
    if found := (run.pins() | {"latest": run.latest()}).get(str(wanted)):
        _log.info("Using the %s checkpoint, %s.", wanted, found.name)
    return wanted
