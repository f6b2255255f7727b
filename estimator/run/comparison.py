"""Runs side by side: their settings and scores, the first step at which they part, and the likely causes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.errors import NotFittedError
from estimator.run import curves, losses, resumes
from estimator.run.folder import Run
from estimator.run.inspection import summary
from estimator.run.losses import Losses
from estimator.run.setup import Setup
from estimator.run.setup.changes import KERNELS, NOTE, UNSET, Change, Effect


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
    differing = [key for key in keys if len({own.get(key, "None") for own in settings}) > 1]
    summaries = [
        summary(each.run)
        | {"restarts": resumes.verdicts(each.run)}
        | {"data": each.setup.data and str(each.setup.data), "settings": {key: own.get(key) for key in differing}}
        for each, own in zip(accounts, settings, strict=True)
    ]

    partings = [(step, a, b) for a, b in itertools.combinations(accounts, 2) if (step := _parting(a, b))]
    if not partings:
        return {"runs": summaries, "first_difference": None}
    step, a, b = min(reversed(partings), key=lambda parting: parting[0])  # In a tie, the runs that are named last.
    first = {"step": step, "between": [str(a.run.path), str(b.run.path)], "causes": _causes(a, b, step)}
    return {"runs": summaries, "first_difference": first}


def _read(run: Run) -> _Account:
    if (setup := run.setup()) is None:
        raise NotFittedError(f"There is no run at {run.path}.")
    exact_from = min(losses.read(run.path).steps[:1], default=np.inf)
    return _Account(run, setup, curves.all_losses(run), exact_from)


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
        (after, change, name)
        for own, other, name in ((a, b, "the first"), (b, a, "the second"))
        for after, change in own.setup.history
        if after >= step or (after, change) not in other.setup.history
    ]
    edits.sort(key=lambda edit: -edit[0])
    causes = [
        f"{change.kind}: in {name}, after step {after}: {_worded(change, '->')}"
        for after, change, name in edits
        if after < step
    ]
    explained = {(change.owner, change.key) for _, change, _ in edits}
    for change in a.setup.diff(b.setup):
        if change.effect is not Effect.NONE and (change.owner, change.key) not in explained:
            causes.append(f"{change.kind}: {_worded(change, 'against')}")
    for own, name in ((a, "the first"), (b, "the second")):
        failed = [each for each in resumes.of(own.run) if each.verified is False and each.step < step]
        causes += [f"resume: {name} was resumed {each}" for each in failed]
    return causes


def _worded(change: Change, link: str) -> str:
    """Leaves out what the change's kind has said, and names a setting as the table of runs does."""
    if change.owner == NOTE:
        return change.new
    if change.key == "skip_steps":
        return f"step {change.new} is in skip_steps"
    if not change.key:
        return f"the monitor {change.owner}: " + (
            f"absent {link} present" if change.old == UNSET else f"present {link} absent"
        )
    if change.kind == "code":
        return f"{change.key.removeprefix('value ')}, in the {change.owner}"
    names = {"setting": f"{change.owner}.{change.key.strip('()')}: ", "versions": f"{change.key} "}
    names["kernels"] = f"{change.key.removeprefix(KERNELS)} "
    return f"{names.get(change.kind, '')}{change.old} {link} {change.new}"
