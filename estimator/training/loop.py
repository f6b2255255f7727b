"""The one training loop. It only sequences: Steps compute, monitors decide, and the Saver saves."""

import contextlib
import math
import signal
from collections.abc import Callable, Iterator, Mapping

from estimator.distribute import signals
from estimator.errors import ConfigError, EndOfInput
from estimator.model.graph import get_or_create_global_step
from estimator.model.protocol import inherits
from estimator.model.step import Step, cursor_of
from estimator.run.outcome import USED_UP, Ending, Outcome
from estimator.training import skipping
from estimator.training.epochs import Epochs
from estimator.training.saver import Saver
from estimator.training.session import RunSession
from monitors import BaseMonitor, EveryN
from monitors.nan_loss import SKIPPED


def run(
    train_step: Step,
    session: RunSession,
    saver: Saver,
    epochs: Epochs,
    last_step: int | None,
    under_way: Callable[[], None],
) -> Outcome:
    """Trains until `last_step`, the end of input, a monitor's stop or a signal, and then saves.

    `under_way` is called once the first step has been computed, when the run can no longer be refused.
    """
    outcome = _take_steps(train_step, session, saver, epochs, math.inf if last_step is None else last_step, under_way)
    if saver.on_schedule and saver.saved_step < session.global_step and not session.withheld:
        session.timed("saving", saver.save)(scheduled=True, pins=set(), stopped_by=session.stopped_by, is_last=True)
    session.timed("saving", saver.writer.wait)()
    return outcome


def reached(step: int, steps_run: int) -> Outcome:
    return Outcome(step, steps_run, f"reached step {step}", Ending.LAST_STEP)


def interrupted(step: int, steps_run: int, signum: int) -> Outcome:
    return Outcome(step, steps_run, f"interrupted by {signal.Signals(signum).name}", Ending.INTERRUPTED, signum)


def _take_steps(
    train_step: Step, session: RunSession, saver: Saver, epochs: Epochs, last_step: float, under_way: Callable[[], None]
) -> Outcome:
    monitors = session.monitors
    hook = session.hook
    timed = session.timed
    writer = saver.writer
    watchers = {key: monitor for key, monitor in monitors.items() if _watches_steps(monitor)}
    step_begins = [hook(key, monitor.step_begin) for key, monitor in watchers.items()]
    step_ends = [(key, hook(key, monitor.step_end)) for key, monitor in watchers.items()]
    post_steps = [hook(key, monitor.post_step) for key, monitor in monitors.items() if _has_post_step(monitor)]
    fetch = timed("input", cursor.peek) if (cursor := cursor_of(train_step)) else None
    take_step = skipping.passing_over(session.skip_steps, train_step, set(session.variable_names()))
    compute = timed("compute", session.graph.locked(take_step))
    save = timed("saving", saver.save)
    agree = timed("agreeing", session.agree) if train_step.distribution.num_replicas > 1 else None
    record_loss = session.losses.add
    global_step = get_or_create_global_step(train_step.graph)
    step = first_step = int(global_step)

    while step < last_step:
        try:
            if fetch:
                fetch()  # First, so that no monitor begins a step for which there is no batch.
            session.step = step = step + 1
            if cursor and cursor.epoch != epochs.entered:
                epochs.enter(cursor.epoch)
            requests: list[str] = []
            for step_begin in step_begins:
                if names := step_begin(step):
                    requests += [names] if isinstance(names, str) else names
            output = compute(requests)
        except EndOfInput:
            return Outcome(int(global_step), int(global_step) - first_step, USED_UP, Ending.END_OF_INPUT)
        global_step[()] = step
        if is_first := step == first_step + 1:
            _check_first(train_step, output)
        if requests:
            output = session.fulfil(requests, output)
        if is_first:
            under_way()
        record_loss(output)

        for key, step_end in step_ends:
            if step_end(step, output):
                session.stop(key)
        for post_step in post_steps:
            post_step(step, session)
        if epochs.is_followed:
            epochs.finish()

        if writer.failed:
            writer.wait()
        if agree() if agree else session.pending:
            save_due, pins, signum = session.take_requests()
            is_last = bool(session.stopped_by) or step == last_step
            scheduled = bool(save_due or signum or (is_last and saver.on_schedule))
            if (scheduled or pins) and not session.withheld:
                save(scheduled=scheduled, pins=pins, stopped_by=session.stopped_by, is_last=is_last)
            if session.stopped_by:
                return Outcome.stopped(step, step - first_step, session.stopped_by, monitors)
            if signum and not is_last:
                return interrupted(step, step - first_step, signum)
    return reached(step, step - first_step)


def _check_first(train_step: Step, output: object) -> None:
    name = type(train_step).__name__
    distribution = train_step.distribution
    if not (isinstance(output, Mapping) and "loss" in output):
        raise ConfigError(f"{name} must return a dict with 'loss', not {output!r}.")
    if distribution.num_replicas > 1 and not (distribution.has_averaged or SKIPPED in output):
        raise ConfigError(
            f"{name} is written for one process: with {distribution.num_replicas} workers, each would train a model "
            "of its own. Average its gradients with self.distribution.mean(...)."
        )


def _watches_steps(monitor: BaseMonitor) -> bool:
    """Most monitors inherit hooks that do nothing, and calling those would be a quarter of an idle step's time."""
    return not (inherits(monitor, BaseMonitor, "step_begin") and inherits(monitor, BaseMonitor, "step_end"))


def _has_post_step(monitor: BaseMonitor) -> bool:
    if inherits(monitor, EveryN, "post_step"):
        return not inherits(monitor, EveryN, "every_n_post_step")
    return not inherits(monitor, BaseMonitor, "post_step")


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


@contextlib.contextmanager
def interruptible(session: RunSession, saver: Saver) -> Iterator[None]:
    """Lets a signal to any worker finish the step and save, and raises for it once the block has ended."""
    try:
        with signals.deferred(session.interrupt):
            yield
        if session.agreed_signum:  # Another worker received it.
            signals.raise_for(session.agreed_signum)
    except KeyboardInterrupt as interrupt:  # In a notebook, its text is all that the user sees.
        if 0 < saver.saved_step == session.global_step and not (saver.writer.busy or saver.writer.failed):
            interrupt.args = (f"Step {saver.saved_step} is saved. Call fit again to continue.",)
        raise
