"""Epochs: the passes over the training input, as the model and the monitors see them.

A step belongs to the epoch of its first batch. An epoch ends with the step that takes its last batch, before that step
is saved, so a checkpoint holds whatever `epoch_end` did. It also holds each monitor's place among the epochs, which is
how every hook is called once, however often the run is restarted.
"""

import logging
from collections.abc import Mapping
from typing import Any

from estimator.data.iterables import OpenHook
from estimator.data.loaders import unreachable_dataset, with_set_epoch
from estimator.errors import ConfigError
from estimator.model.protocol import inherits
from estimator.model.step import Step, cursor_of
from estimator.model.update import batches_per_step
from estimator.run.outcome import Ending, Outcome
from estimator.training.run_info import RunInfo
from estimator.training.session import RunSession
from monitors import BaseMonitor, ValidationMonitor
from monitors.base import current_epoch, set_current_epoch
from monitors.validation import epoch_interval

_NEVER_SET = (
    "This run began under a release that did not call set_epoch, and goes on so: %s is not told the epoch, and may "
    "give the same order in each. To change that, warm-start a run in a new model_dir."
)
_COPIED_TO_WORKERS = (
    "A DataLoader's persistent workers keep their own copies of %s, which its set_epoch does not reach unless it "
    "writes to shared memory. Set persistent_workers=False."
)

_log = logging.getLogger(__name__)


class Epochs:
    """Serves one run of the loop. Make it once the monitors have begun, and close it before they end.

    Attributes:
        entered: The cursor's epoch when `enter` was last called. The loop calls it again only when that differs.
        is_followed: Whether any worker has a monitor for `finish` to tell. If not, the input is never read ahead.
    """

    def __init__(self, train_step: Step, session: RunSession, info: RunInfo) -> None:
        self._session = session
        self._info = info
        self._cursor = cursor_of(train_step)
        self._monitors = _followers(session.monitors, has_input=self._cursor is not None)
        self.entered: int | None = None
        self.is_followed = train_step.distribution.any(bool(self._monitors), "start")
        self._first = info.earlier_epochs + info.first_epoch
        info.epoch_hooks = {key: dict(place) for key, place in info.epoch_hooks.items() if key in self._monitors}
        for key, place in info.epoch_hooks.items():
            set_current_epoch(self._monitors[key], place["epoch"] if place["begun"] else None)

    def enter(self, cursor_epoch: int) -> None:
        """Called before a step, with the epoch of the batch that has been fetched for it."""
        info = self._info
        self.entered = cursor_epoch
        self._session.graph.epoch = info.epoch = self._first + cursor_epoch
        for key in self._monitors:
            # A monitor that joins in the middle of an epoch begins it now.
            if info.epoch_hooks.setdefault(key, {"epoch": info.epoch, "begun": False})["epoch"] <= info.epoch:
                self._begin(key)

    def finish(self) -> None:
        """Called after a step. Ends the epochs that it completed, which with gradient accumulation may be several."""
        assert self._cursor is not None
        done = self._first + self._cursor.epochs_done()
        places = self._info.epoch_hooks
        while places and (epoch := min(place["epoch"] for place in places.values())) < done:
            due = [key for key in self._monitors if places[key]["epoch"] == epoch]
            for key in due:
                self._begin(key)
            for key in due:
                self._end(key)
            self.entered = None

    def close(self) -> None:
        for monitor in self._monitors.values():
            set_current_epoch(monitor, None)

    def _begin(self, key: str) -> None:
        monitor = self._monitors[key]
        place = self._info.epoch_hooks[key]
        if not place["begun"]:
            self._session.hook(key, monitor.epoch_begin)(place["epoch"])
            place["begun"] = True
            set_current_epoch(monitor, place["epoch"])  # In case its hook does not call super().

    def _end(self, key: str) -> None:
        monitor = self._monitors[key]
        place = self._info.epoch_hooks[key]
        if self._session.hook(key, monitor.epoch_end)(place["epoch"]):
            self._session.stop(key)
        place.update(epoch=place["epoch"] + 1, begun=False)
        set_current_epoch(monitor, None)


def total_steps(train_step: Step, last_step: int | None) -> int | None:
    """Returns the step at which the limit or the input will end the run, if that is known. All workers must call it."""
    cursor = cursor_of(train_step)
    remaining = train_step.distribution.gather(cursor.remaining if cursor else None, "start")
    if None in remaining:
        return last_step
    end = train_step.graph.steps_done + -(-max(filter(None, remaining), default=0) // batches_per_step(train_step))
    return end if last_step is None else min(end, last_step)


def epoch_setter(info: RunInfo, *, is_chief: bool) -> OpenHook:
    """Returns the function that tells an iterable, its samplers and its datasets their epoch.

    A run that began before `set_epoch` was ever called keeps its order, so that it resumes to the same bits.
    """
    must_warn = is_chief

    def warn(message: str, part: object) -> None:
        nonlocal must_warn
        if must_warn:
            must_warn = False
            _log.warning(message, type(part).__name__)

    def set_epoch(batches: Any, epoch: int) -> None:
        for part in with_set_epoch(batches):
            if info.sets_epoch:
                part.set_epoch(epoch)
            else:
                warn(_NEVER_SET, part)
        if epoch and (dataset := unreachable_dataset(batches)) is not None:
            warn(_COPIED_TO_WORKERS, dataset)

    return set_epoch


def warn_if_short(outcome: Outcome | None, limit: str) -> None:
    """Warns if an input_fn, which is read once, ended the run before `limit`, such as "max_steps=100"."""
    if outcome and outcome.steps_run and outcome.ending is Ending.END_OF_INPUT:
        _log.warning(
            "The input was used up at step %d, short of %s, because an input_fn is read only once. To go on, give "
            "num_epochs to fit or to the file reader (None there repeats without end), call repeat() on a Dataset, "
            "or pass a DataLoader itself in place of a function that returns it.",
            *(outcome.step, limit),
        )


def _followers(monitors: Mapping[str, BaseMonitor], *, has_input: bool) -> dict[str, BaseMonitor]:
    """Returns the monitors that act on epochs, except those that their caller has put inside an epoch of its own."""
    found = {}
    for key, monitor in monitors.items():
        base = ValidationMonitor if isinstance(monitor, ValidationMonitor) else BaseMonitor
        validates = isinstance(monitor, ValidationMonitor) and epoch_interval(monitor) is not None
        if validates and not has_input:
            raise ConfigError(
                "ValidationMonitor has every_n_epochs, but the model's Step has no input whose passes could be "
                "counted. Derive it from StandardInputStep, or validate by every_n_steps."
            )
        has_hooks = not (inherits(monitor, base, "epoch_begin") and inherits(monitor, base, "epoch_end"))
        if (validates or has_hooks) and has_input and current_epoch(monitor) is None:
            found[key] = monitor
    return found
