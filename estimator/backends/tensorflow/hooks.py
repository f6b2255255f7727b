"""Where TensorFlow's hooks, listeners and summaries meet our loop."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from estimator import storage
from estimator.backends.tensorflow import checkpoints, tf
from estimator.errors import ConfigError
from estimator.model.attributes import kinds
from monitors import BaseMonitor, CheckpointSaver

_SUMMARIES = ("ScalarSummary", "HistogramSummary", "ImageSummary")
_TENSORFLOWS_SAVER_HOOK = tf.train.CheckpointSaverHook


class CheckpointSaverHook(tf.train.CheckpointSaverHook):
    """In a model_dir it only says when the run saves, and who hears of it. Elsewhere it is TensorFlow's."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        given = inspect.signature(super().__init__).bind(*args, **options).arguments
        self.folder = storage.resolve(given["checkpoint_dir"])
        self.interval = given.get("save_secs"), given.get("save_steps")
        self.listeners = given.get("listeners") or ()
        self.has_saver = bool(given.get("saver") or (given.get("scaffold") and given["scaffold"].saver))
        self.is_renamed = given.get("checkpoint_basename", "model.ckpt") != "model.ckpt"


def without_savers(hooks: Sequence[Any], model_dir: Path) -> tuple[list[Any], list[CheckpointSaverHook]]:
    """Returns the hooks to run, and apart from them those that would write over the run's checkpoints."""
    savers = []
    for hook in (each for each in hooks if isinstance(each, _TENSORFLOWS_SAVER_HOOK)):
        if not isinstance(hook, CheckpointSaverHook):
            raise ConfigError("TensorFlow's own CheckpointSaverHook may damage the run. Use that of tf.estimator.")
        is_ours = os.path.realpath(str(hook.folder)) == os.path.realpath(str(model_dir))
        if is_ours and (hook.has_saver or hook.is_renamed):
            raise ConfigError(
                f"The run names and keeps the checkpoints in {model_dir} itself, as keep_checkpoint_max says. Remove "
                "the saver and checkpoint_basename of the CheckpointSaverHook, or give it another folder."
            )
        if is_ours:
            savers.append(hook)
        elif not hook.has_saver:
            raise ConfigError(f"A CheckpointSaverHook for {hook.folder}, which is not the model_dir, needs a saver.")
    return [each for each in hooks if each not in savers], savers


class Hooks(BaseMonitor):
    """Opens the session, stops when a hook asks, and after each save updates TensorFlow's copy and tells the listeners.

    Args:
        hooks: The names of their classes. With `max_steps` they are its settings: a stop holds until one changes.
        max_steps: None for a call that adds steps, which no earlier stop holds back.
    """

    transient = ("open_session", "listeners", "has_told", "model_savers", "_schedules", "_monitored")
    open_session: Callable[[], Any]
    listeners: list[Any]
    model_savers: Sequence[CheckpointSaverHook]  # Those that `model_fn` returned, too late to be monitors.
    has_told = False  # Whether the listeners have heard of the latest checkpoint.

    def __init__(self, hooks: list[str], max_steps: int | None) -> None:
        super().__init__()
        self.hooks = hooks
        self.max_steps = max_steps

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self.listeners += [listener for each in self.model_savers for listener in each.listeners]
        self._schedules = [CheckpointSaver(*each.interval) for each in self.model_savers]
        for schedule in self._schedules:
            schedule.begin()
        for listener in self.listeners:
            listener.begin()
        self._monitored = self.open_session()

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool:
        super().step_end(step, output)
        for schedule in self._schedules:
            schedule.post_step(step, self.session)
        self.stop_reason = "a hook asked to stop"
        return self._monitored.should_stop()

    def would_stop(self, step: int) -> bool | None:
        return None if self.max_steps else False

    def before_save(self, step: int) -> None:
        for listener in self.listeners:
            listener.before_save(self._monitored.raw_session(), step)

    def checkpoint_taken(self, step: int, is_last: bool) -> bool:
        """The listeners hear of the last one once `fit` has returned, so that a kill cannot lose its outcome."""
        self.estimator.fit_session.wait_for_saves()
        checkpoints.sync(self.estimator.stored_run)
        self.stop_reason = "a saving listener asked to stop"
        self.has_told = not is_last
        return self.has_told and tell_of_save(self.listeners, self._monitored.raw_session(), step)

    def after_training(self, estimator: Any) -> None:
        checkpoints.sync(estimator.stored_run)


def tell_of_save(listeners: Sequence[Any], session: Any, step: int) -> bool:
    """Returns whether any of them asks to stop."""
    answers = [listener.after_save(session, step) for listener in listeners]
    return any(answers)


class Summaries(tf.train.SessionRunHook):
    """Charts the graph's scalars, histograms and images through the run's loggers, which know of resumes."""

    def __init__(self, session: Any, every_n_steps: int) -> None:
        self._session = session
        self._every_n_steps = every_n_steps
        operations = [each.op for each in tf.get_collection(tf.GraphKeys.SUMMARIES) if each.op.type in _SUMMARIES]
        self._kinds = [each.type for each in operations]
        self._fetches = tf.train.SessionRunArgs([list(each.inputs) for each in operations])
        self._charted = 0

    def before_run(self, run_context: Any) -> Any:
        step = self._session.step
        return self._fetches if step != self._charted and (step == 1 or step % self._every_n_steps == 0) else None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step = self._session.step
        for kind, (tag, value) in zip(self._kinds, run_values.results or (), strict=False):
            self._charted = step
            if kind == "HistogramSummary":
                self._session.write_histogram(step, tag.decode(), value)
            elif kind == "ImageSummary":
                self._session.write_image(step, tag.decode(), _scaled(value[0]))
            elif tag != b"loss":  # Which the loop charts.
                self._session.write_scalars(step, {tag.decode(): float(value)})


def _scaled(image: np.ndarray) -> np.ndarray:
    return image if image.dtype == np.uint8 else np.nan_to_num((image - image.min()) / (np.ptp(image) or 1))


class HookAttributes:
    """The numbers, arrays and lists of them that training has changed in the user's hooks, such as a rate to feed."""

    def __init__(self, hooks: Sequence[Any]) -> None:
        own = [each for each in hooks if kinds.is_users(type(each))]
        self._hooks = {f"{place}/{type(hook).__name__}": hook for place, hook in enumerate(own)}
        self._first = {
            key: {name: repr(value) for name, value in _plain(hook).items()} for key, hook in self._hooks.items()
        }

    def changed(self) -> dict[str, Any]:
        return {
            key: {name: value for name, value in _plain(hook).items() if repr(value) != self._first[key].get(name)}
            for key, hook in self._hooks.items()
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        for key in saved.keys() & self._hooks.keys():
            vars(self._hooks[key]).update(saved[key])


def _plain(hook: Any) -> dict[str, Any]:
    left_out = getattr(hook, "transient", ())
    return {name: value for name, value in vars(hook).items() if name not in left_out and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf")
