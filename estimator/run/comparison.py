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

_WINDOW_STEPS = 1 << 16  # Losses are compared this many at a time, so that memory does not grow with the runs.


class _Account(NamedTuple):
    run: Run
    setup: Setup
    charted: Losses  # Those of the steps before the recorded ones, in float32.
    recorded: range

    @property
    def last_step(self) -> int:
        return int(max([0, *self.charted.steps[-1:], *self.recorded[-1:]]))

    def window(self, start: int, exact_from: int) -> Losses:
        stop = start + _WINDOW_STEPS
        steps, values = self.charted.between(start, stop - 1).followed_by(losses.read(self.run.path, start, stop))
        with np.errstate(over="ignore"):
            return Losses(steps, np.where(steps < exact_from, values.astype(np.float32), values))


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
    return _Account(run, setup, curves.charted_losses(run), losses.span(run.path))


def _parting(a: _Account, b: _Account) -> int | None:
    exact_from = max(each.recorded.start or each.last_step + 1 for each in (a, b))
    reached = min(a.last_step, b.last_step)
    starts = range(1, reached + 1, _WINDOW_STEPS)
    differences = (a.window(start, exact_from).first_difference(b.window(start, exact_from)) for start in starts)
    skipped_by_one = set(a.setup.skip_steps) ^ set(b.setup.skip_steps)  # Such a step has no loss to compare.
    partings = [step for step in skipped_by_one if step <= reached]
    return min([*partings, *itertools.islice(filter(None, differences), 1)], default=None)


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
