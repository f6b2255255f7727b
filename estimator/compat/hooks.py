"""SessionRunHook and the standard hooks, and the monitors that run them."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import monitors
from estimator import storage
from estimator.compat import logging
from estimator.compat.engine import AVERAGE_LOSS
from estimator.compat.optimizers import GLOBAL_STEP
from estimator.compat.tensors import Source, compute, sources_of
from estimator.compat.unsupported import missing_from, refuse, refuse_given
from estimator.data.batches import map_leaves
from estimator.errors import ConfigError, listed

# The ends of the names by which scripts fetch a canned model's losses.
_OUTPUTS = {"loss": "loss", "weighted_loss/Sum": "loss", AVERAGE_LOSS: AVERAGE_LOSS, "head/truediv": AVERAGE_LOSS}


class SessionRunArgs(NamedTuple):
    fetches: Any
    feed_dict: Any = None
    options: Any = None


class SessionRunValues(NamedTuple):
    results: Any
    options: Any = None
    run_metadata: Any = None


class SessionRunHook:
    """Can fetch the global step, "loss", "average_loss" and variables by name. A rerun does not restore its state."""

    def begin(self) -> None:
        pass

    def after_create_session(self, session: Any, coord: Any) -> None:
        pass

    def before_run(self, run_context: Any) -> SessionRunArgs | None:
        return None

    def after_run(self, run_context: Any, run_values: SessionRunValues) -> None:
        pass

    def end(self, session: Any) -> None:
        pass


class CheckpointSaverListener:
    """Hears of each checkpoint. `after_save` returns True to stop training."""

    def begin(self) -> None:
        pass

    def before_save(self, session: Any, global_step_value: int) -> None:
        pass

    def after_save(self, session: Any, global_step_value: int) -> bool | None:
        return None

    def end(self, session: Any, global_step_value: int) -> None:
        pass


class RunContext:
    """What a hook sees of a run, as both its `run_context` and its `session`."""

    def __init__(self, model: Any, step: Callable[[], int]) -> None:
        self._model, self._step, self.session = model, step, self
        self.outputs: Mapping[str, Any] = {}
        self.stop_requested = False

    def request_stop(self) -> None:
        self.stop_requested = True

    def run(self, fetches: Any) -> Any:
        named = map_leaves(lambda each: Source(each) if isinstance(each, str) else each, fetches)
        return compute(named, self._fetch) if sources_of(named) else named

    def _fetch(self, source: Source) -> Any:
        name = (source.name or "").removesuffix(":0")
        if name == GLOBAL_STEP.name:
            return np.int64(self._step())
        output = next((ours for end, ours in _OUTPUTS.items() if f"/{name}".endswith(f"/{end}")), name)
        if output in self.outputs:
            return np.float32(self.outputs[output])
        if name not in (names := self._model.get_variable_names()):
            refuse(f"fetching {name!r} here", f"A hook can fetch {listed([*self.outputs, *names], 20)}")
        return self._model.get_variable_value(name)

    def __getattr__(self, name: str) -> Any:
        return missing_from("tf.Session")(name)


class _Calls:
    """Calls one hook's methods in TensorFlow's order."""

    def __init__(self, hook: SessionRunHook, context: RunContext) -> None:
        self.hook, self.context = hook, context
        hook.begin()
        hook.after_create_session(context, context)

    def before(self) -> None:
        self._wanted = self.hook.before_run(self.context)
        if self._wanted is not None and self._wanted.feed_dict:
            refuse("a hook's feed_dict", "Pass the data through the input_fn")

    def after(self) -> bool:
        results = None if self._wanted is None else self.context.run(self._wanted.fetches)
        self.hook.after_run(self.context, SessionRunValues(results))
        return self.context.stop_requested


class HookMonitor(monitors.BaseMonitor):
    """Runs a hook in training."""

    run_on_all_workers = is_passive = True

    def __init__(self, hook: SessionRunHook, model: Any) -> None:
        self._hook, self._model = hook, model

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._calls = _Calls(self._hook, RunContext(self._model, lambda: self.session.global_step))

    def step_begin(self, step: int) -> None:
        self._calls.before()

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool:
        self._calls.context.outputs = output
        return self._calls.after()

    def end(self, session: monitors.Session | None = None) -> None:
        super().end(session)
        self._hook.end(self._calls.context)

    def would_stop(self, step: int) -> bool:
        return False  # Only running the hook can tell.

    @property
    def state_key(self) -> str:
        return type(self._hook).__name__


def around(batches: Iterable[Any], hooks: Sequence[Any], context: RunContext) -> Iterator[Any]:
    """Runs hooks around each batch of an evaluation or a prediction."""
    if others := [hook for hook in hooks if not isinstance(hook, SessionRunHook)]:
        refuse(f"{type(others[0]).__name__} outside training", "Give it to `train`, or write a SessionRunHook")
    calls = [_Calls(hook, context) for hook in hooks]
    for batch in batches:
        for each in calls:
            each.before()
        yield batch
        if any([each.after() for each in calls]):  # noqa: C419  Every hook sees the batch.
            break
    for hook in hooks:
        hook.end(context)


class Listeners(monitors.BaseMonitor):
    """Calls CheckpointSaverListeners. `after_save` comes before the next step, while the weights are those saved."""

    is_passive = True

    def __init__(self, listeners: Sequence[CheckpointSaverListener], model: Any, *, was_killed: bool) -> None:
        self._listeners, self._was_killed = listeners, was_killed
        self._context = RunContext(model, lambda: self._step)
        self._step, self._is_due, self._stops = 0, False, False
        for listener in listeners:
            listener.begin()

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._step, self._is_due = self.session.global_step, self._was_killed  # Perhaps just after the save.

    def before_save(self, step: int) -> None:
        self._step, self._is_due = step, True
        for listener in self._listeners:
            listener.before_save(self._context, step)

    def step_begin(self, step: int) -> None:
        if self._is_due:
            self._is_due = False
            self._stops = any([each.after_save(self._context, self._step) for each in self._listeners])  # noqa: C419

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool:
        return self._stops

    def would_stop(self, step: int) -> bool:
        return False

    def after_training(self, estimator: Any) -> None:
        self._step = estimator.outcome.step
        self.step_begin(self._step + 1)
        for listener in self._listeners:
            listener.end(self._context, self._step)


class SecondOrStepTimer:
    """Is due at first, and then after so many seconds or steps."""

    def __init__(self, every_secs: float | None = None, every_steps: int | None = None) -> None:
        if (every_secs is None) == (every_steps is None):
            raise ConfigError("Give the interval either in seconds or in steps. Set the other to None.")
        self._secs, self._steps = every_secs, every_steps
        self.reset()

    def reset(self) -> None:
        self._last: tuple[float, int] | None = None

    def should_trigger_for_step(self, step: int) -> bool:
        if self._last is None:
            return True
        seconds, steps = time.monotonic() - self._last[0], step - self._last[1]
        return steps != 0 and (steps >= self._steps if self._steps else seconds >= (self._secs or 0))

    def update_last_triggered_step(self, step: int) -> tuple[float | None, int | None]:
        before, self._last = self._last, (time.monotonic(), step)
        return (self._last[0] - before[0], step - before[1]) if before else (None, None)

    def last_triggered_step(self) -> int | None:
        return self._last[1] if self._last else None


class LoggingTensorHook(SessionRunHook):
    """Logs what a SessionRunHook can fetch, given as a list or as a dict by label."""

    def __init__(
        self,
        tensors: Any,
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        self._tensors = tensors if isinstance(tensors, Mapping) else {getattr(t, "name", t): t for t in tensors}
        only_at_end = at_end and every_n_iter is None and every_n_secs is None
        self._timer = None if only_at_end else SecondOrStepTimer(every_n_secs, every_n_iter)
        self._at_end, self._formatter = at_end, formatter

    def begin(self) -> None:
        self._runs = 0
        if self._timer:
            self._timer.reset()

    def after_run(self, run_context: Any, run_values: SessionRunValues) -> None:
        if self._timer and self._timer.should_trigger_for_step(self._runs):
            self._timer.update_last_triggered_step(self._runs)
            self._log(run_context)
        self._runs += 1

    def end(self, session: Any) -> None:
        if self._at_end and self._runs:
            self._log(session)

    def _log(self, session: RunContext) -> None:
        values = session.run(self._tensors)
        text = self._formatter(values) if self._formatter else ", ".join(f"{k} = {v!s}" for k, v in values.items())
        logging.info("%s", text)


class StepCounterHook(SessionRunHook):
    """Logs steps a second. They are charted in model_dir in any case."""

    def __init__(
        self,
        every_n_steps: int | None = 100,
        every_n_secs: float | None = None,
        output_dir: Any = None,
        summary_writer: Any = None,
    ) -> None:
        self._timer = SecondOrStepTimer(every_n_secs, every_n_steps)

    def after_run(self, run_context: Any, run_values: SessionRunValues) -> None:
        if self._timer.should_trigger_for_step(step := run_context.run(GLOBAL_STEP)):
            seconds, steps = self._timer.update_last_triggered_step(step)
            if seconds and steps:
                logging.info("global_step/sec: %g", steps / seconds)


class FinalOpsHook(SessionRunHook):
    """Fetches `final_ops` into `final_ops_values` at the end."""

    def __init__(self, final_ops: Any) -> None:
        self._final_ops, self.final_ops_values = final_ops, None

    def end(self, session: Any) -> None:
        self.final_ops_values = session.run(self._final_ops)


class InMemoryEvaluatorHook(SessionRunHook):
    """Evaluates the live weights at the start, every `every_n_iter` steps and at the end."""

    def __init__(
        self,
        estimator: Any,
        input_fn: Any,
        steps: Any = None,
        hooks: Any = None,
        name: Any = None,
        every_n_iter: int = 100,
    ) -> None:
        self._evaluate = lambda: estimator.evaluate(input_fn, steps, hooks, name=name)
        self._every = every_n_iter

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._evaluate()

    def after_run(self, run_context: Any, run_values: SessionRunValues) -> None:
        if run_context.run(GLOBAL_STEP) % self._every == 0:
            self._evaluate()

    def end(self, session: Any) -> None:
        self._evaluate()


class NanTensorHook(monitors.NanLoss):
    def __init__(self, loss_tensor: Any, fail_on_nan_loss: bool = True) -> None:
        super().__init__(_OUTPUTS.get(loss_tensor.removesuffix(":0"), loss_tensor), 1, fail_on_nan_loss)


class CheckpointSaverHook(monitors.CheckpointSaver):
    """Sets how often checkpoints are saved. They always go to model_dir."""

    def __init__(
        self,
        checkpoint_dir: Any,
        save_secs: float | None = None,
        save_steps: int | None = None,
        saver: Any = None,
        checkpoint_basename: str = "model.ckpt",
        scaffold: Any = None,
        listeners: Sequence[CheckpointSaverListener] | None = None,
    ) -> None:
        refuse_given("CheckpointSaverHook", "Use RunConfig's keep_checkpoint_max", saver=saver, scaffold=scaffold)
        super().__init__(save_secs, save_steps)
        self._folder, self.saving_listeners = checkpoint_dir, list(listeners or ())

    def set_estimator(self, estimator: Any) -> None:
        super().set_estimator(estimator)
        _require_model_dir(self, self._folder)


class SummarySaverHook(monitors.SummarySaver):
    """Sets how often curves are charted. They always go to model_dir."""

    def __init__(
        self,
        save_steps: int = 100,
        save_secs: float | None = None,
        output_dir: Any = None,
        summary_writer: Any = None,
        scaffold: Any = None,
        summary_op: Any = None,
    ) -> None:
        others = {"save_secs": save_secs, "summary_writer": summary_writer, "scaffold": scaffold}
        refuse_given("SummarySaverHook", "Give save_steps, and names as summary_op (docs/monitors.md)", **others)
        super().__init__(summary_op, save_steps)
        self._folder = output_dir

    def set_estimator(self, estimator: Any) -> None:
        super().set_estimator(estimator)
        _require_model_dir(self, self._folder)


def _require_model_dir(hook: monitors.BaseMonitor, folder: Any) -> None:
    if folder is not None and storage.resolve(folder) != hook.estimator.model_dir:
        refuse(f"a {type(hook).__name__} with a folder of its own, {folder}", "Give it the model_dir")


STANDARD = {
    "StopAtStepHook": monitors.StopAtStep,
    "NanLossDuringTrainingError": monitors.NanLossDuringTrainingError,
    "SessionRunContext": RunContext,
    **{
        cls.__name__: cls
        for cls in (
            *(SessionRunHook, SessionRunArgs, SessionRunValues, CheckpointSaverListener, SecondOrStepTimer),
            *(LoggingTensorHook, StepCounterHook, FinalOpsHook, NanTensorHook, CheckpointSaverHook, SummarySaverHook),
        )
    },
}
