"""The one training loop. It only sequences: Steps compute, monitors decide, and the session saves."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from estimator.errors import ConfigError, EndOfInput
from estimator.model.graph import get_or_create_global_step
from estimator.model.protocol import inherits
from estimator.model.step import Step
from estimator.run import Outcome
from estimator.training import skipping
from estimator.training.epochs import EpochHooks
from estimator.training.session import TrainingSession
from estimator.training.stalls import Stalls
from monitors import BaseMonitor, EveryN, StepCounter, SummarySaver
from monitors.nan_loss import SKIPPED


def run(session: TrainingSession, last_step: int | None) -> Outcome:
    """Trains until `last_step`, the end of input, a monitor's stop or a signal, and then saves."""
    with contextlib.closing(EpochHooks(session)) as epochs:
        stalls = Stalls(session)
        outcome = _take_steps(session, epochs, stalls, math.inf if last_step is None else last_step)
        stalls.finish(outcome.step)
        if session.saves_on_schedule and session.saved_step < session.global_step and not session.withheld:
            session.timed("saving", session.save)(scheduled=True, is_last=True)
    session.timed("saving", session.wait_for_saves)()
    return outcome


def _take_steps(session: TrainingSession, epochs: EpochHooks, stalls: Stalls, last_step: float) -> Outcome:
    # All that can be looked up before the loop is, since an idle step takes only microseconds.
    state = session.state
    monitors = state.monitors
    # These two kinds are in every run, and act on few steps. Their hooks are not called on the other steps.
    periodic: dict[str, Any] = {
        key: each for key, each in monitors.items() if type(each) in (SummarySaver, StepCounter)
    }
    all_hooks = _step_hooks(session, monitors)
    usual_hooks = _step_hooks(session, {key: each for key, each in monitors.items() if key not in periodic})
    next_periodic_step: float = 0
    cursor = state.cursor
    fetch = session.timed("input", cursor.peek) if cursor else None
    take_step = state.step.__call__
    if state.setup.skip_steps:
        take_step = skipping.passing_over(state.setup.skip_steps, state.step, set(session.variable_names()))  # type: ignore[assignment]
    compute = session.timed("compute", state.graph.locked(take_step))
    save = session.timed("saving", session.save)
    agree = session.timed("agreeing", session.agree) if state.workers.num_replicas > 1 else None
    record_loss = session.losses.add
    writer = session.recorder.writer
    global_step = get_or_create_global_step(state.graph)
    step = first_step = int(global_step)
    watched = stalls.steps  # The first is among them.

    while step < last_step:
        try:
            if fetch:
                fetch()  # First, so that no monitor begins a step for which there is no batch.
            session.step = step = step + 1
            if cursor and cursor.epoch != epochs.entered:
                epochs.enter(cursor.epoch)
            step_begins, step_ends, post_steps = usual_hooks if step < next_periodic_step else all_hooks
            requests: list[str] = []
            for step_begin in step_begins:
                if names := step_begin(step):
                    requests += [names] if isinstance(names, str) else names
            output = compute(requests)
        except EndOfInput:
            return Outcome.used_up(int(global_step), int(global_step) - first_step)
        global_step[()] = step

        is_first = False
        if step in watched:
            is_first = step == first_step + 1
            if is_first:
                _check_first(state.step, output)
                state.attributes.check_first_step()
            stalls.look(step, output)
        if requests:
            output = session.fulfil(requests, output)
        if is_first:
            session.take_over()  # The run can no longer be refused.
        record_loss(output)

        for key, step_end in step_ends:
            if step_end(step, output):
                session.stop(key)
        for post_step in post_steps:
            post_step(step, session)
        if step >= next_periodic_step:
            next_periodic_step = min((each.next_active_step(step) for each in periodic.values()), default=math.inf)
        if epochs.is_followed:
            epochs.finish()

        if writer.failed:
            writer.wait()
        if agree() if agree else session.pending:
            save_due, pins, signum = session.take_requests()
            is_last = bool(session.stopped_by) or step == last_step
            scheduled = bool(save_due or signum or (is_last and session.saves_on_schedule))
            if (scheduled or pins) and not session.withheld:
                save(scheduled=scheduled, is_last=is_last, pins=pins)
            if session.stopped_by:
                return monitors.stopped(step, step - first_step, session.stopped_by)
            if signum and not is_last:
                return Outcome.interrupted(step, step - first_step, signum)
    return Outcome.reached(step, step - first_step)


def _step_hooks(session: TrainingSession, monitors: Mapping[str, BaseMonitor]) -> tuple[list[Any], ...]:
    """Returns the `step_begin`s, the `step_end`s with their monitors' keys, and the `post_step`s."""
    watchers = {key: monitor for key, monitor in monitors.items() if _watches_steps(monitor)}
    return (
        [session.hook(key, monitor.step_begin) for key, monitor in watchers.items()],
        [(key, session.hook(key, monitor.step_end)) for key, monitor in watchers.items()],
        [session.hook(key, monitor.post_step) for key, monitor in monitors.items() if _has_post_step(monitor)],
    )


def _check_first(train_step: Step, output: object) -> None:
    name = type(train_step).__name__
    workers = train_step.distribution
    if not (isinstance(output, Mapping) and "loss" in output):
        raise ConfigError(f"{name} must return a dict with 'loss', not {output!r}.")
    if workers.num_replicas > 1 and not (workers.has_averaged or SKIPPED in output):
        raise ConfigError(
            f"{name} is written for one process: with {workers.num_replicas} workers, each would train a model "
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
def monitored(session: TrainingSession, max_steps: int | None) -> Iterator[None]:
    """Begins the monitors in order, and ends in that order all that began, whatever is raised."""
    begun = []
    try:
        for monitor in session.state.monitors.values():
            monitor.begin(max_steps)
            begun.append(monitor)
        session.state.attributes.after_begin()
        yield
    finally:
        session.finished = True
        with contextlib.ExitStack() as stack:
            for monitor in reversed(begun):
                stack.callback(monitor.end, session)
