"""The hooks that stop training early. They go by the evaluations in model_dir, and by those made during training."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator import storage
from estimator.backends.tensorflow import tf
from estimator.errors import ConfigError
from estimator.run.curves import scalars
from monitors import BaseMonitor

Comparison = Callable[[float, float], bool]


class _StopIf(BaseMonitor):
    """Stops once `verdict` holds for the values of a metric, by step.

    It looks on multiples of `run_every_steps`, or else after each evaluation. `run_every_secs` is not waited for, as
    the clock would make the last step a matter of chance.
    """

    is_passive = True

    def __init__(
        self,
        verdict: Callable[[dict[int, float]], bool],
        estimator: Any,
        metric_name: str,
        eval_dir: Any = None,
        min_steps: int = 0,
        run_every_secs: float | None = 60,
        run_every_steps: int | None = None,
    ) -> None:
        self._verdict = verdict
        self._eval_dir = estimator.eval_dir
        self._metric = metric_name
        self._folder = storage.resolve(eval_dir or estimator.eval_dir())
        self._min_steps = min_steps
        self._every = run_every_steps or 1

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self.would_stop(self.session.global_step)

    def would_stop(self, step: int) -> bool:
        self._values: dict[int, float] = {}
        return self._learn(step, scalars(self._folder).get(self._metric, {}))

    def checkpoint_taken(self, step: int, is_last: bool) -> None:
        """Another process may be the one that evaluates."""
        self._learn(step, scalars(self._folder).get(self._metric, {}))

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> None:
        if storage.resolve(self._eval_dir(name)) != self._folder:
            return
        if self._metric not in metrics:
            raise ConfigError(f"Early stopping watches {self._metric!r}, but the metrics are {', '.join(metrics)}.")
        self._learn(step, {step: float(np.float32(metrics[self._metric]))})  # As it would be read back.

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool:
        super().step_end(step, output)
        self.stop_reason = f"stopped early by {self._metric}"
        return self._holds and step % self._every == 0

    @property
    def state_key(self) -> str:
        return f"StopIf({self._metric})"

    def _learn(self, step: int, values: Mapping[int, float]) -> bool:
        self._values |= {at: value for at, value in values.items() if self._min_steps <= at <= step}
        self._holds = self._verdict(self._values)
        return self._holds


def _has_stalled(is_better: Comparison, patience: int, values: dict[int, float]) -> bool:
    best = min(values, default=0)
    for step in sorted(values):
        if is_better(values[step], values[best]):
            best = step
        if step - best >= patience:
            return True
    return False


# The further arguments of these four are eval_dir, min_steps, run_every_secs and run_every_steps.


def stop_if_higher_hook(estimator: Any, metric_name: str, threshold: float, *args: Any, **options: Any) -> BaseMonitor:
    return _StopIf(lambda at: any(each > threshold for each in at.values()), estimator, metric_name, *args, **options)


def stop_if_lower_hook(estimator: Any, metric_name: str, threshold: float, *args: Any, **options: Any) -> BaseMonitor:
    return _StopIf(lambda at: any(each < threshold for each in at.values()), estimator, metric_name, *args, **options)


def stop_if_no_increase_hook(
    estimator: Any, metric_name: str, max_steps_without_increase: int, *args: Any, **options: Any
) -> BaseMonitor:
    verdict = functools.partial(_has_stalled, operator.gt, max_steps_without_increase)
    return _StopIf(verdict, estimator, metric_name, *args, **options)


def stop_if_no_decrease_hook(
    estimator: Any, metric_name: str, max_steps_without_decrease: int, *args: Any, **options: Any
) -> BaseMonitor:
    verdict = functools.partial(_has_stalled, operator.lt, max_steps_without_decrease)
    return _StopIf(verdict, estimator, metric_name, *args, **options)


class _StopWhen(tf.train.SessionRunHook):
    """Stops training once `should_stop_fn()` is true. It asks on multiples of `run_every_steps`, or by the clock."""

    def __init__(
        self, estimator: Any, should_stop_fn: Any, run_every_secs: float | None = 60, run_every_steps: int | None = None
    ) -> None:
        if not callable(should_stop_fn):
            raise ConfigError(f"should_stop_fn must be a function, not {should_stop_fn!r}.")
        self._should_stop = should_stop_fn
        self._timer = tf.train.SecondOrStepTimer(run_every_secs, run_every_steps)
        self._every = run_every_steps

    def before_run(self, run_context: Any) -> Any:
        return tf.train.SessionRunArgs(run_context.original_args.fetches["global_step"])

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step = run_values.results
        if step % self._every == 0 if self._every else self._timer.should_trigger_for_step(step):
            self._timer.update_last_triggered_step(step)
            if self._should_stop():
                run_context.request_stop()


make_early_stopping_hook = _StopWhen
HOOKS = {name: each for name, each in globals().items() if name.endswith("_hook")}
