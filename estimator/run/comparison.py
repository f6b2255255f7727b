"""Runs side by side: their settings and scores, the first step at which they part, and the likely causes."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from estimator.errors import NotFittedError
from estimator.run import curves
from estimator.run.checkpoints import directory
from estimator.run.losses import Losses
from estimator.run.record import RunRecord
from estimator.training import changes
from estimator.training.run_info import RunInfo


class _Run(NamedTuple):
    path: Path
    info: RunInfo
    losses: Losses
    exact_from: float  # The losses of earlier steps are charted ones, in float32.
    summary: dict[str, Any]


def compare(model_dirs: Sequence[Path]) -> dict[str, Any]:
    """Returns JSON data: `runs`, each with the settings that not all share, and their `first_difference` or None."""
    runs = list(map(_read, model_dirs))
    settings = [_flat_settings(run.info) for run in runs]
    differing = [key for key in dict.fromkeys(itertools.chain(*settings)) if len({s.get(key) for s in settings}) > 1]
    for run, own in zip(runs, settings, strict=True):
        run.summary["settings"] = {key: own.get(key) for key in differing}

    partings = [(step, a, b) for a, b in itertools.combinations(runs, 2) if (step := _parting(a, b)) is not None]
    first = None
    if partings:
        step, a, b = min(partings, key=lambda parting: parting[0])
        first = {"step": step, "causes": _causes(a, b, step)}
    return {"runs": [run.summary for run in runs], "first_difference": first}


def _read(path: Path) -> _Run:
    record = RunRecord(path).read()
    manifest = next((each for _, each in directory.manifests(path)), None)
    if (info := RunInfo.recorded(path)) is None:
        raise NotFittedError(f"There is no run at {path}.")
    losses = curves.all_losses(path, curves.scalars(path).get("loss", {}))
    summary = {
        "model_dir": str(path),
        "step": manifest.step if manifest else 0,
        "ended": (record.get("ended") or {}).get("reason"),
        "evaluations": curves.scores(path, directory.pins_of(path, manifest) if manifest else {}),
    }
    return _Run(path, info, losses, min(curves.losses.read(path).steps[:1], default=np.inf), summary)


def _flat_settings(info: RunInfo) -> dict[str, str]:
    flat = {
        f"{owner}.{key.strip('()')}": value
        for owner, values in (info.setup or info.settings).items()
        for key, value in values.items()
        if owner != "KeepConfig"
    }
    return flat | {"RunConfig.tf_random_seed": str(info.seed)}


def _parting(a: _Run, b: _Run) -> int | None:
    exact_from = max(a.exact_from, b.exact_from)
    with np.errstate(over="ignore"):
        one, other = (
            Losses(steps, np.where(steps < exact_from, values.astype(np.float32), values))
            for steps, values in (a.losses, b.losses)
        )
    skips = set(a.info.skip_steps), set(b.info.skip_steps)
    reached = min(max(each.steps[-1:], default=0) for each in (one, other))
    partings = [step for step in skips[0] ^ skips[1] if step <= reached]  # A skipped step has no loss to compare.
    return min(filter(None, [*partings, one.first_difference(other)]), default=None)


def _causes(a: _Run, b: _Run, step: int) -> list[str]:
    """Lists what differed by that step, each as "kind: text". A change that a run made later cannot be the cause."""
    edits = [(run, other, edit) for run, other in ((a, b), (b, a)) for edit in run.info.history]
    later = {changes.subject(edit["text"]) for _, _, edit in edits if edit["step"] >= step}
    earlier = [(run, edit) for run, other, edit in edits if edit["step"] < step and edit not in other.info.history]
    earlier.sort(key=lambda found: -found[1]["step"])
    causes = [f"{edit['kind']}: in {run.path.name}, after step {edit['step']}: {edit['text']}" for run, edit in earlier]
    said = later | {changes.subject(edit["text"]) for _, edit in earlier}
    for kind, text in changes.differences(a.info, b.info):
        if changes.subject(text) not in said:
            causes.append(f"{kind}: {changes.as_difference(text)}")
    return causes
