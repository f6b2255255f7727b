"""Evaluating while training: train_and_evaluate with its specs, InMemoryEvaluatorHook, and add_metrics."""

import copy
import dataclasses
import functools
import inspect
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from estimator.backends.tensorflow import tf
from estimator.backends.tensorflow.hooks import CheckpointSaverHook
from estimator.backends.tensorflow.spec import call_with_known
from estimator.compat.config import whole
from estimator.errors import ConfigError, check_optional_counts
from monitors import BaseMonitor

# ruff: noqa: SLF001  An Estimator's public names must stay TensorFlow's.


class TrainSpec(NamedTuple):
    input_fn: Any
    max_steps: int | None = None
    hooks: Any = None
    saving_listeners: Any = None


@dataclasses.dataclass
class EvalSpec:
    """A checkpoint is evaluated unless the last evaluation was within `throttle_secs`, and the last one always."""

    input_fn: Any
    steps: int | None = 100
    name: str | None = None
    hooks: Any = None
    exporters: Any = None
    start_delay_secs: float = 120  # It bears only on a cluster, which is refused.
    throttle_secs: float = 600

    def __post_init__(self) -> None:
        if not callable(self.input_fn):
            raise ConfigError(f"input_fn must be a function, as in `lambda: dataset`, not {self.input_fn!r:.80}.")
        check_optional_counts(1, steps=whole(self.steps))
        self.exporters = (self.exporters,) if hasattr(self.exporters, "export") else tuple(self.exporters or ())
        names = [each.name for each in self.exporters]
        if len(set(names)) < len(names):
            raise ConfigError(f"Each exporter needs a name of its own for its folder, but they are {names}.")


class _Evaluator(tf.train.CheckpointSaverListener):
    """Notes in the run when it has finished with a checkpoint, so that a rerun does only what a kill cut short."""

    def __init__(self, estimator: Any, spec: EvalSpec, save_steps: int | None) -> None:
        self._estimator = estimator
        self._spec = spec
        self._save_steps = save_steps or 1
        self._note = f"evaluated/{spec.name}"

    def after_save(self, session: Any, global_step_value: int) -> None:
        """A rerun tells of the latest save again, without a session. That may be one that only a signal asked for."""
        engine = self._estimator._engine
        is_last = session is not None and engine.fit_session is None
        is_extra = session is None and global_step_value % self._save_steps
        step, ended = engine.stored_run.record().notes.get(self._note, (None, 0))
        if not (
            is_last or is_extra or step == global_step_value or 0 <= time.time() - ended < self._spec.throttle_secs
        ):
            self.evaluate(is_final=False)

    def evaluate(self, *, is_final: bool) -> tuple[dict[str, Any], list[Any]]:
        estimator = self._estimator
        spec = self._spec
        results = estimator.evaluate(spec.input_fn, steps=spec.steps, hooks=spec.hooks, name=spec.name)
        exported = [
            exporter.export(
                estimator=estimator,
                export_path=os.path.join(estimator.model_dir, "export", exporter.name),
                checkpoint_path=estimator.latest_checkpoint(),
                eval_result=results,
                is_the_final_export=is_final,
            )
            for exporter in spec.exporters
        ]
        run = estimator._engine.stored_run
        if run.saved_step():
            run.keep_note(self._note, [int(results["global_step"]), 0 if is_final else time.time()])
        return results, exported


def train_and_evaluate(estimator: Any, train_spec: TrainSpec, eval_spec: EvalSpec) -> tuple[dict[str, Any], list[Any]]:
    """Trains, evaluating and exporting after checkpoints. Returns the last metrics, and each exporter's last result."""
    if not (isinstance(train_spec, TrainSpec) and isinstance(eval_spec, EvalSpec)):
        raise ConfigError(
            "train_and_evaluate takes an Estimator, a tf.estimator.TrainSpec and a tf.estimator.EvalSpec."
        )
    hooks = list(train_spec.hooks or ())
    intervals = (each.interval[1] for each in hooks if isinstance(each, CheckpointSaverHook))
    evaluator = _Evaluator(estimator, eval_spec, next(intervals, estimator.config.save_checkpoints_steps))
    listeners = [*(train_spec.saving_listeners or ()), evaluator]
    estimator.train(train_spec.input_fn, hooks=hooks, max_steps=train_spec.max_steps, saving_listeners=listeners)
    return evaluator.evaluate(is_final=True)


class InMemoryEvaluatorHook(BaseMonitor):
    """Evaluates the live weights before the run's first step, on multiples of `every_n_iter`, and at the end."""

    is_passive = True

    def __init__(
        self,
        estimator: Any,
        input_fn: Any,
        steps: int | None = None,
        hooks: Any = None,
        name: str | None = None,
        every_n_iter: int = 100,
    ) -> None:
        check_optional_counts(1, every_n_iter=whole(every_n_iter))
        self._evaluate = functools.partial(estimator.evaluate, input_fn, steps=steps, hooks=hooks, name=name)
        self._every = whole(every_n_iter)

    def step_begin(self, step: int) -> None:
        if step == 1:
            self._evaluate()

    def post_step(self, step: int, session: Any) -> None:
        if step % self._every == 0:
            self._evaluate()

    def after_training(self, estimator: Any) -> None:
        self._evaluate()


def add_metrics(estimator: Any, metric_fn: Callable[..., Any]) -> Any:
    """Returns an Estimator of the same run, whose evaluations also have the metrics that `metric_fn` returns."""
    known = ("features", "labels", "predictions", "config")
    for name, parameter in inspect.signature(metric_fn).parameters.items():
        if name not in known and parameter.default is parameter.empty:
            raise ConfigError(f"metric_fn may take only {', '.join(known)}, but it needs {name!r}.")
    twin = copy.copy(estimator)
    twin._metric_fns = (*estimator._metric_fns, functools.partial(call_with_known, metric_fn, config=estimator.config))
    return twin
