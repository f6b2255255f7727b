"""The one training loop. It only sequences: Steps compute, monitors decide, and the Saver saves."""

import contextlib
import math
import signal
from collections.abc import Iterator, Mapping

from estimator.core.graph import get_or_create_global_step
from estimator.core.step import Step, cursor_of
from estimator.errors import ConfigError, EndOfInput
from estimator.training.outcome import USED_UP
from estimator.training.saver import Saver
from estimator.training.session import RunSession
from monitors import BaseMonitor, EveryN


def run(train_step: Step, session: RunSession, saver: Saver, last_step: int | None) -> str:
    """Trains until `last_step`, the end of input, a monitor's stop or a signal. Saves, and returns which it was."""
    reason = _take_steps(train_step, session, saver, math.inf if last_step is None else last_step)
    if saver.on_schedule and saver.saved_step < session.global_step and not session.withheld:
        session.timed("saving", saver.save)(scheduled=True, pins=set(), stopped_by=session.stopped_by)
    session.timed("saving", saver.writer.wait)()
    return reason


def _take_steps(train_step: Step, session: RunSession, saver: Saver, last_step: float) -> str:
    monitors, hook, timed, writer = session.monitors, session.hook, session.timed, saver.writer
    watchers = {key: monitor for key, monitor in monitors.items() if _watches_steps(monitor)}
    step_begins = [hook(key, monitor.step_begin) for key, monitor in watchers.items()]
    step_ends = [(key, hook(key, monitor.step_end)) for key, monitor in watchers.items()]
    post_steps = [hook(key, monitor.post_step) for key, monitor in monitors.items() if _has_post_step(monitor)]
    fetch = timed("input", cursor.peek) if (cursor := cursor_of(train_step)) else None
    compute, save = timed("compute", train_step.__call__), timed("saving", saver.save)
    agree = timed("agreeing", session.agree) if train_step.distribution.num_replicas > 1 else None
    global_step = get_or_create_global_step(train_step.graph)
    step = first_step = int(global_step)

    while step < last_step:
        try:
            if fetch:
                fetch()  # First, so that no monitor begins a step for which there is no batch.
            step += 1
            requests: list[str] = []
            for step_begin in step_begins:
                if names := step_begin(step):
                    requests += [names] if isinstance(names, str) else names
            output = compute(requests)
        except EndOfInput:
            return USED_UP
        global_step[()] = step
        if step == first_step + 1:
            _check_first(train_step, output)
        if requests:
            output = session.fulfil(requests, output)

        for key, step_end in step_ends:
            if step_end(step, output):
                session.stop(key)
        for post_step in post_steps:
            post_step(step, session)

        if writer.failed:
            writer.wait()
        if agree() if agree else session.pending:
            save_due, pins, signum = session.take_requests()
            is_last = bool(session.stopped_by) or step == last_step
            scheduled = bool(save_due or signum or (is_last and saver.on_schedule))
            if (scheduled or pins) and not session.withheld:
                save(scheduled=scheduled, pins=pins, stopped_by=session.stopped_by)
            if session.stopped_by:
                return "; ".join(session.stopped_by.values())
            if signum and not is_last:
                return f"interrupted by {signal.Signals(signum).name}"
    return f"reached step {step}"


def _check_first(train_step: Step, output: object) -> None:
    name, distribution = type(train_step).__name__, train_step.distribution
    if not (isinstance(output, Mapping) and "loss" in output):
        raise ConfigError(f"{name} must return a dict with 'loss', not {output!r}.")
    if distribution.num_replicas > 1 and not distribution.has_averaged:
        raise ConfigError(
            f"{name} is written for one process: with {distribution.num_replicas} workers, each would train a model "
            "of its own. Average its gradients with self.distribution.mean(...)."
        )


def _inherits(monitor: BaseMonitor, base: type, hook: str) -> bool:
    """Most monitors inherit hooks that do nothing, and calling those would be a quarter of an idle step's time."""
    return getattr(getattr(monitor, hook), "__func__", None) is getattr(base, hook)


def _watches_steps(monitor: BaseMonitor) -> bool:
    return not (_inherits(monitor, BaseMonitor, "step_begin") and _inherits(monitor, BaseMonitor, "step_end"))


def _has_post_step(monitor: BaseMonitor) -> bool:
    if _inherits(monitor, EveryN, "post_step"):
        return not _inherits(monitor, EveryN, "every_n_post_step")
    return not _inherits(monitor, BaseMonitor, "post_step")


@contextlib.contextmanager
def monitored(session: RunSession, max_steps: int | None) -> Iterator[None]:
    """Begins the monitors in order, and ends in that order all that began, whatever is raised."""
    begun = []
    try:
        for monitor in session.monitors.values():
            monitor.begin(max_steps)
            begun.append(monitor)
        yield
    finally:
        session.finished = True
        with contextlib.ExitStack() as stack:
            for monitor in reversed(begun):
                stack.callback(monitor.end, session)
