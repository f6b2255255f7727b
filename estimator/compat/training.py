"""train_and_evaluate, its specs and its exporters."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from estimator import NotFittedError
from estimator.compat.hooks import CheckpointSaverListener, SecondOrStepTimer
from estimator.compat.model import EVALUATION
from estimator.errors import ConfigError, check_optional_counts
from estimator.run.checkpoints import exports
from monitors import ValidationMonitor

# ruff: noqa: SLF001  These are the other half of `Model`, whose public names must stay TensorFlow's.


class Exporter:
    """Is offered each evaluation's checkpoint. A subclass has a `name` and writes `export`."""

    def export(
        self, estimator: Any, export_path: str, checkpoint_path: Any, eval_result: Any, is_the_final_export: bool
    ) -> bytes | None:
        raise NotImplementedError


class LatestExporter(Exporter):
    """Exports after every evaluation."""

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Any,
        assets_extra: Any = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        check_optional_counts(1, exports_to_keep=exports_to_keep)
        if not callable(serving_input_receiver_fn):
            raise ConfigError(f"serving_input_receiver_fn must be a function, not {serving_input_receiver_fn!r}.")
        self.name, self._receiver_fn, self._assets, self._keep = (
            name,
            serving_input_receiver_fn,
            assets_extra,
            exports_to_keep,
        )

    def export(
        self, estimator: Any, export_path: str, checkpoint_path: Any, eval_result: Any, is_the_final_export: bool
    ) -> bytes | None:
        notes = {EVALUATION: {key: float(value) for key, value in (eval_result or {}).items()}}
        return estimator._export(export_path, self._receiver_fn, self._assets, checkpoint_path, self._keep, **notes)


class FinalExporter(LatestExporter):
    """Exports once training has ended, also if it was stopped early."""

    def __init__(
        self, name: str, serving_input_receiver_fn: Any, assets_extra: Any = None, as_text: bool = False
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, None)

    def export(
        self, estimator: Any, export_path: str, checkpoint_path: Any, eval_result: Any, is_the_final_export: bool
    ) -> bytes | None:
        return (
            super().export(estimator, export_path, checkpoint_path, eval_result, True) if is_the_final_export else None
        )


def _has_lower_loss(best_eval_result: Mapping[str, Any], current_eval_result: Mapping[str, Any]) -> bool:
    return bool(current_eval_result["loss"] < best_eval_result["loss"])


class BestExporter(LatestExporter):
    """Exports if an evaluation beats that of the newest export, which holds its own results."""

    def __init__(
        self,
        name: str = "best_exporter",
        serving_input_receiver_fn: Any = None,
        event_file_pattern: str | None = "eval/*.tfevents.*",
        compare_fn: Callable[..., bool] = _has_lower_loss,
        assets_extra: Any = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        """Without an `event_file_pattern`, exports of earlier runs do not count."""
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, exports_to_keep)
        self._is_better, self._has_past = compare_fn, bool(event_file_pattern)

    def export(
        self, estimator: Any, export_path: str, checkpoint_path: Any, eval_result: Any, is_the_final_export: bool
    ) -> bytes | None:
        try:
            best = self._has_past and exports.read(export_path).manifest.sections[exports.SECTION].get(EVALUATION)
        except NotFittedError:
            best = None
        if best and not self._is_better(best_eval_result=best, current_eval_result=eval_result):
            return None
        self._has_past = True
        return super().export(estimator, export_path, checkpoint_path, eval_result, is_the_final_export)


@dataclasses.dataclass(frozen=True)
class TrainSpec:
    input_fn: Any
    max_steps: int | None = None
    hooks: Any = None


@dataclasses.dataclass(frozen=True)
class EvalSpec:
    """A checkpoint is evaluated unless the last evaluation was within `throttle_secs`, and the last one always."""

    input_fn: Any
    steps: int | None = 100
    name: str | None = None
    hooks: Any = None
    exporters: Any = None
    start_delay_secs: float = 120  # Only delayed the evaluator of a cluster.
    throttle_secs: float = 600

    def __post_init__(self) -> None:
        exporters = (self.exporters,) if isinstance(self.exporters, Exporter) else tuple(self.exporters or ())
        if len(set(names := [each.name for each in exporters])) < len(names):
            raise ConfigError(f"Each exporter needs a name of its own for its folder, but they are {names}.")
        vars(self).update(exporters=exporters)


class _Evaluator(CheckpointSaverListener):
    def __init__(self, model: Any, spec: EvalSpec) -> None:
        self._model, self._spec, self._timer = model, spec, SecondOrStepTimer(spec.throttle_secs)
        self._batches = model._evaluation_input(spec.input_fn, spec.steps, spec.hooks)

    def after_save(self, session: Any, global_step_value: int) -> None:
        is_training = self._model._is_training()  # The last checkpoint is left to `train_and_evaluate`.
        if is_training and self._timer.should_trigger_for_step(global_step_value):
            self._timer.update_last_triggered_step(global_step_value)
            self.evaluate(is_final=False)

    def evaluate(self, *, is_final: bool) -> tuple[dict[str, Any], list[Any]]:
        model, spec = self._model, self._spec
        results = model.evaluate(spec.input_fn, steps=spec.steps, hooks=spec.hooks, name=spec.name)
        checkpoint = model.latest_checkpoint() if spec.exporters else None
        return results, [
            exporter.export(
                estimator=model,
                export_path=os.path.join(model.model_dir, "export", exporter.name),
                checkpoint_path=checkpoint,
                eval_result=results,
                is_the_final_export=is_final,
            )
            for exporter in spec.exporters
        ]


def train_and_evaluate(estimator: Any, train_spec: TrainSpec, eval_spec: EvalSpec) -> tuple[Any, Sequence[Any]]:
    """Trains, evaluating and exporting after checkpoints. Returns the last metrics, and each exporter's last result."""
    if not (isinstance(train_spec, TrainSpec) and isinstance(eval_spec, EvalSpec)):
        raise ConfigError("train_and_evaluate takes a model, a tf.estimator.TrainSpec and a tf.estimator.EvalSpec.")
    for exporter in eval_spec.exporters:  # What cannot be exported should not cost a run first.
        if isinstance(exporter, LatestExporter):
            estimator._signatures(exporter._receiver_fn)
    evaluator, hooks = _Evaluator(estimator, eval_spec), train_spec.hooks
    if estimator.config.task_type == "evaluator":
        hooks = [ValidationMonitor(input_fn=evaluator._batches, name=eval_spec.name)]
    estimator.train(train_spec.input_fn, hooks, max_steps=train_spec.max_steps, saving_listeners=[evaluator])
    return evaluator.evaluate(is_final=True) if estimator.config.is_chief else (None, [])
