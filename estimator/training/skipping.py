"""`skip_steps`: steps that read their batch, and neither compute nor update anything."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from estimator.errors import ConfigError, EndOfInput
from estimator.model.step import Step
from estimator.run import Change, Setup
from estimator.run.losses import ABSENT
from estimator.run.setup.changes import FIT, UNSET
from monitors.nan_loss import SKIPPED

Compute = Callable[[Sequence[str]], Mapping[str, Any]]


def added_to(setup: Setup, saved: Setup, done: int, listed: Sequence[int]) -> Setup:
    """Returns `setup` with today's list for the steps after `done`. What was skipped before them stays on record."""
    new = [step for step in listed if step not in saved.skip_steps]
    if taken := [step for step in new if step <= done]:
        raise ConfigError(
            f"skip_steps lists step {taken[0]}, but the checkpoint of step {done} already includes its update. "
            f"To go on from just before it, run `estimator replay CONFIG --step {taken[0]} --save-as NEW_DIR`, and "
            "train in that model_dir. Or train from the start in a new one."
        )
    steps = {step for step in saved.skip_steps if step <= done}.union(listed)
    history = tuple((step - 1, Change(FIT, "skip_steps", UNSET, str(step))) for step in new)
    return dataclasses.replace(setup, skip_steps=tuple(sorted(steps)), history=history)


def passing_over(steps: Collection[int], train_step: Step, variables: Collection[str]) -> Compute:
    """Returns a function to call in place of the Step. On these steps, each output that is asked for is NaN."""
    listed = frozenset(steps)

    def compute(requests: Sequence[str]) -> Mapping[str, Any]:
        if train_step.graph.steps_done + 1 not in listed:
            return train_step(requests)
        if cursor := train_step.input_cursor:
            with contextlib.suppress(EndOfInput):  # The loop has seen that there is at least one.
                for _ in train_step.batch_indices():
                    cursor.take()
        if update := train_step.gradient_update:
            update.skip()
        return {name: math.nan for name in requests if name not in variables} | {"loss": ABSENT, SKIPPED: True}

    return compute
