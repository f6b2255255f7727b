"""Runs side by side: their settings and scores, the first step at which they part, and the likely causes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.errors import NotFittedError
from estimator.run import curves, losses
from estimator.run.folder import Run
from estimator.run.losses import Losses
from estimator.run.setup import Setup
from estimator.run.setup.changes import Effect


class _Account(NamedTuple):
    run: Run
    setup: Setup
    losses: Losses
    exact_from: float  # The losses of earlier steps are charted ones, in float32.


def compare(runs: Sequence[Run]) -> dict[str, Any]:
    """Returns JSON data: `runs`, each with the settings that not all share, and their `first_difference` or None."""
    accounts = list(map(_read, runs))
    settings = [each.setup.flat_settings() for each in accounts]
    keys = dict.fromkeys(itertools.chain(*settings))
    differing = [key for key in keys if len({own.get(key) for own in settings}) > 1]
    summaries = [
        _summary(run) | {"settings": {key: own.get(key) for key in differing}}
        for run, own in zip(runs, settings, strict=True)
    ]

    partings = [(step, a, b) for a, b in itertools.combinations(accounts, 2) if (step := _parting(a, b))]
    if not partings:
        return {"runs": summaries, "first_difference": None}
    step, a, b = min(partings, key=lambda parting: parting[0])
    return {"runs": summaries, "first_difference": {"step": step, "causes": _causes(a, b, step)}}


def _read(run: Run) -> _Account:
    if (setup := run.setup()) is None:
        raise NotFittedError(f"There is no run at {run.path}.")
    exact_from = min(losses.read(run.path).steps[:1], default=np.inf)
    return _Account(run, setup, curves.all_losses(run), exact_from)


def _summary(run: Run) -> dict[str, Any]:
    outcome = run.outcome()
    return {
        "model_dir": str(run.path),
        "step": run.saved_step(),
        "ended": outcome and outcome.reason,
        "evaluations": curves.scores(run),
    }


def _parting(a: _Account, b: _Account) -> int | None:
    exact_from = max(a.exact_from, b.exact_from)
    with np.errstate(over="ignore"):
        one, other = (
            Losses(steps, np.where(steps < exact_from, values.astype(np.float32), values))
            for steps, values in (a.losses, b.losses)
        )
    reached = min(max(each.steps[-1:], default=0) for each in (one, other))
    skipped_by_one = set(a.setup.skip_steps) ^ set(b.setup.skip_steps)  # Such a step has no loss to compare.
    partings = [step for step in skipped_by_one if step <= reached]
    return min(filter(None, [*partings, one.first_difference(other)]), default=None)


def _causes(a: _Account, b: _Account, step: int) -> list[str]:
    """Lists what differed by that step, each as "kind: text". A change that a run made later cannot be the cause."""
    edits = [
        (after, change, own.run.path.name)
        for own, other in ((a, b), (b, a))
        for after, change in own.setup.history
        if after >= step or (after, change) not in other.setup.history
    ]
    edits.sort(key=lambda edit: -edit[0])
    causes = [
        f"{change.kind}: in {name}, after step {after}: {change}" for after, change, name in edits if after < step
    ]
    explained = {(change.owner, change.key) for _, change, _ in edits}
    for change in a.setup.diff(b.setup):
        if change.effect is not Effect.NONE and (change.owner, change.key) not in explained:
            causes.append(f"{change.kind}: {change.as_difference()}")
    return causes
