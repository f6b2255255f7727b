"""`skip_steps`: steps that read their batch, and neither compute nor update anything."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from estimator.errors import ConfigError, EndOfInput, check_count
from estimator.model.step import Step, cursor_of
from estimator.model.update import batches_per_step, update_of
from estimator.run.losses import ABSENT
from estimator.training import changes
from estimator.training.run_info import RunInfo
from monitors.nan_loss import SKIPPED

Compute = Callable[[Sequence[str]], Mapping[str, Any]]


def checked(skip_steps: Any) -> list[int]:
    if isinstance(skip_steps, str) or not isinstance(skip_steps, Collection):
        raise ConfigError(f"skip_steps must be a list of steps, such as [151], not {skip_steps!r}.")
    return sorted({check_count("Each of skip_steps", step) for step in skip_steps})


def adopt(info: RunInfo, done: int, listed: Sequence[int]) -> None:
    """Records today's list for the steps after `done`. What was skipped before them stays on record."""
    if taken := [step for step in listed if step <= done and step not in info.skip_steps]:
        raise ConfigError(
            f"skip_steps lists step {taken[0]}, but the checkpoint of step {done} already includes its update. "
            f"To go on from just before it, run `estimator replay CONFIG --step {taken[0]} --save-as NEW_DIR`, and "
            "train in that model_dir. Or train from the start in a new one."
        )
    for step in listed:
        if step not in info.skip_steps:
            changes.note(info, step - 1, "setting", f"Step {step} is in skip_steps")
    info.skip_steps = sorted({step for step in info.skip_steps if step <= done}.union(listed))


def passing_over(steps: Collection[int], train_step: Step, variables: Collection[str]) -> Compute:
    """Returns a function to call in place of the Step. On these steps, each output that is asked for is NaN."""
    if not (listed := frozenset(steps)):
        return train_step.__call__

    def compute(requests: Sequence[str]) -> Mapping[str, Any]:
        if train_step.graph.steps_done + 1 not in listed:
            return train_step(requests)
        if cursor := cursor_of(train_step):
            with contextlib.suppress(EndOfInput):  # The loop has seen that there is at least one.
                for _ in range(batches_per_step(train_step)):
                    cursor.take()
        if update := update_of(train_step):
            update.skip()
        return {name: math.nan for name in requests if name not in variables} | {"loss": ABSENT, SKIPPED: True}

    return compute
