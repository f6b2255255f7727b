"""The `stop_if_*` hooks. They go by the evaluations in model_dir, and by those made during training."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator import storage
from estimator.compat.hooks import SecondOrStepTimer, SessionRunHook, SessionRunValues
from estimator.compat.optimizers import GLOBAL_STEP
from estimator.errors import ConfigError
from estimator.run.curves import scalars
from monitors import BaseMonitor
from monitors.validation import check_metric

Comparison = Callable[[float, float], bool]


class _StopIf(BaseMonitor):
    """Stops once `verdict` holds for the values of a metric, by step.

    It looks on multiples of `every_steps`, or else after each evaluation: the clock would make the last step a matter
    of chance.
    """

    is_passive = True

    def __init__(
        self,
        verdict: Callable[[dict[int, float]], bool],
        model: Any,
        metric_name: str,
        eval_dir: Any,
        min_steps: int,
        every_secs: float | None,
        every_steps: int | None,
    ) -> None:
        SecondOrStepTimer(every_secs, every_steps)  # Which checks that only one is given.
        self._verdict, self._model, self._metric = verdict, model, metric_name
        self._folder = storage.resolve(eval_dir or model.eval_dir())
        self._first, self._every = min_steps, every_steps or 1

    def begin(self, max_steps: int | None = None) -> None:
        check_metric(self, self.session.metric_names(), self._metric)
        super().begin(max_steps)
        self.would_stop(self.session.global_step)

    def would_stop(self, step: int) -> bool:
        recorded = scalars(self._folder).get(self._metric, {})
        self._values = {at: value for at, value in sorted(recorded.items()) if self._first <= at <= step}
        self._holds = self._verdict(self._values)
        return self._holds

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> None:
        if storage.resolve(self._model.eval_dir(name)) == self._folder and step >= self._first:
            self._values[step] = float(np.float32(metrics[self._metric]))  # As it would be read back.
            self._holds = self._verdict(self._values)

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool:
        super().step_end(step, output)
        self.stop_reason = f"stopped early by {self._metric}"
        return self._holds and step % self._every == 0

    @property
    def state_key(self) -> str:
        return f"StopIf({self._metric})"


def _past_threshold(is_past: Comparison) -> Callable[..., BaseMonitor]:
    def hook(
        estimator: Any,
        metric_name: str,
        threshold: float,
        eval_dir: Any = None,
        min_steps: int = 0,
        run_every_secs: float | None = 60,
        run_every_steps: int | None = None,
    ) -> BaseMonitor:
        """Stops training once an evaluation's metric is past the threshold."""

        def verdict(values: dict[int, float]) -> bool:
            return any(is_past(value, threshold) for value in values.values())

        return _StopIf(verdict, estimator, metric_name, eval_dir, min_steps, run_every_secs, run_every_steps)

    return hook


def _has_stalled(is_better: Comparison, patience: int, values: dict[int, float]) -> bool:
    best = None
    for step, value in values.items():
        best = step if best is None or is_better(value, values[best]) else best
        if step - best >= patience:
            return True
    return False


stop_if_higher_hook, stop_if_lower_hook = _past_threshold(operator.gt), _past_threshold(operator.lt)


def stop_if_no_increase_hook(
    estimator: Any,
    metric_name: str,
    max_steps_without_increase: int,
    eval_dir: Any = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> BaseMonitor:
    """Stops training once an evaluation comes so many steps after the one with the highest metric."""
    verdict = functools.partial(_has_stalled, operator.gt, max_steps_without_increase)
    return _StopIf(verdict, estimator, metric_name, eval_dir, min_steps, run_every_secs, run_every_steps)


def stop_if_no_decrease_hook(
    estimator: Any,
    metric_name: str,
    max_steps_without_decrease: int,
    eval_dir: Any = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> BaseMonitor:
    """Stops training once an evaluation comes so many steps after the one with the lowest metric."""
    verdict = functools.partial(_has_stalled, operator.lt, max_steps_without_decrease)
    return _StopIf(verdict, estimator, metric_name, eval_dir, min_steps, run_every_secs, run_every_steps)


class _Asking(SessionRunHook):
    def __init__(self, should_stop_fn: Callable[[], bool], timer: SecondOrStepTimer) -> None:
        self._should_stop, self._timer = should_stop_fn, timer

    def after_run(self, run_context: Any, run_values: SessionRunValues) -> None:
        if self._timer.should_trigger_for_step(step := run_context.run(GLOBAL_STEP)):
            self._timer.update_last_triggered_step(step)
            if self._should_stop():
                run_context.request_stop()


def make_early_stopping_hook(
    estimator: Any, should_stop_fn: Any, run_every_secs: float | None = 60, run_every_steps: int | None = None
) -> SessionRunHook:
    """Stops training once `should_stop_fn()` is true."""
    if not callable(should_stop_fn):
        raise ConfigError(f"should_stop_fn must be a function, not {should_stop_fn!r}.")
    return _Asking(should_stop_fn, SecondOrStepTimer(run_every_secs, run_every_steps))


HOOKS = {name: each for name, each in globals().items() if name.endswith("_hook")}
