"""Reading a run's curves back: as a table, as each evaluation's best and last scores, and as the spikes of its loss."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from estimator import storage
from estimator.errors import NotFittedError
from estimator.loggers import tensorboard
from estimator.run import losses
from estimator.run.folder import Record, Run
from estimator.storage import PathArg

if TYPE_CHECKING:
    import pyarrow as pa

_WINDOW = 50  # Steps. A spike is measured against the losses of this many before it.
_SPIKE_SPREADS = 8


def read_history(model_dir: PathArg) -> "pa.Table":
    """Returns a run's curves as a table of `name`, `step` and `value`, in order of name and step.

    `loss` has a row for every step. The others have the points that TensorBoard shows, and an evaluation's are named
    like `eval/accuracy`. It is safe to call while the run is training.
    """
    import pyarrow as pa

    run = Run(model_dir)
    curves = {
        f"{name}/{tag}" if name else tag: points
        for name in ["", *evaluations(run)]
        for tag, points in scalars(run.path / name).items()
    }
    if not curves and run.record() == Record():
        raise NotFittedError(f"There is no run at {run.path}.")
    columns = {name: (np.array(list(points)), np.array(list(points.values()))) for name, points in curves.items()}
    columns["loss"] = all_losses(run)
    names = sorted(columns)
    places = np.repeat(np.arange(len(names)), [len(columns[name][0]) for name in names])
    steps, values = (np.concatenate([columns[name][index] for name in names]) for index in (0, 1))
    return pa.table({"name": pa.array(names).take(places), "step": steps, "value": values})


def all_losses(run: Run) -> losses.Losses:
    """Returns the recorded losses, after the charted ones of any steps that an older release took."""
    return charted_losses(run).followed_by(losses.read(run.path))


def charted_losses(run: Run) -> losses.Losses:
    """Returns the charted losses of the steps before the first that is recorded."""
    recorded = losses.span(run.path)
    charted = {} if 1 in recorded else scalars(run.path).get("loss", {})
    older = {step: value for step, value in charted.items() if not recorded or step < recorded.start}
    return losses.Losses(np.array(list(older), np.int64), np.array(list(older.values())))


def evaluations(run: Run) -> list[str]:
    """Returns the names under which evaluations are charted, such as "eval"."""
    return [name for name in storage.names_in(run.path) if name.partition("_")[0] == "eval"]


def validation_losses(run: Run) -> dict[int, float]:
    """Returns the loss of each evaluation that has no name, by its step."""
    return scalars(run.path / "eval").get("loss", {})


def copy(source: Run, target: Run, last_step: int) -> None:
    """Gives `target` the losses and the curves of `source` up to `last_step`."""
    losses.copy(source.path, target.path, last_step)
    for name in ["", *evaluations(source)]:
        tensorboard.copy(source.path / name, target.path / name, last_step)


def scalars(folder: Path) -> dict[str, dict[int, float]]:
    """Returns the charted numbers of one TensorBoard run, by tag and step."""
    return {
        tag: {step: point.simple_value for step, point in points}
        for tag, points in tensorboard.read_curves(folder).items()
        if points[0][1].HasField("simple_value")
    }


def scores(run: Run) -> dict[str, dict[str, Any]]:
    """Returns for each evaluation the `step` and `metrics` of its `last` point, and of its `best` if it pins one."""
    pins = next((run.pinned_steps(manifest) for _, manifest in run.manifests()), {})
    found: dict[str, dict[str, Any]] = {}
    for name in evaluations(run):
        curves = scalars(run.path / name)
        steps = {
            "last": max(map(max, curves.values()), default=None),
            "best": pins.get(name.replace("eval", "best", 1)),
        }
        for kind, step in steps.items():
            if metrics := {tag: points[step] for tag, points in curves.items() if step in points}:
                found.setdefault(name, {})[kind] = {"step": step, "metrics": metrics}
    return found


def spikes(record: losses.Losses, most: int = 5) -> list[dict[str, Any]]:
    """Returns the worst spikes first, each as its `step`, its `loss`, and the `usual` loss just before it.

    A spike is a loss that is not finite, or that stands far above the median of the steps before it, measured in their
    own spread. A lower one that follows closely is left out, as it is likely the aftermath.
    """
    steps, values = record
    if not len(steps):
        return []
    blocks = np.append(values, np.full(-len(values) % _WINDOW, np.nan)).reshape(-1, _WINDOW)
    ordered = np.sort(np.where(np.isfinite(blocks), blocks, np.inf), axis=1)
    last = np.maximum(np.isfinite(blocks).sum(axis=1, keepdims=True) - 1, 0)
    low, middle, high = np.take_along_axis(ordered, (last * [0.1, 0.5, 0.9]).astype(int), axis=1).T
    block = np.maximum(np.arange(len(values)) // _WINDOW - 1, 0)  # The first has none before it, and uses itself.
    with np.errstate(all="ignore"):
        usual = middle[block]
        spread = np.maximum(high - low, np.abs(middle) / 10)[block]
        height = np.where(np.isfinite(values), (values - usual) / spread, np.inf)
    early = slice(_WINDOW)  # The loss starts high, so there a spike must also dwarf the very first ones.
    height[early][np.abs(values[early]) <= 10 * np.abs(np.median(values[:5]))] = 0
    found: list[int] = []
    for at in np.flatnonzero(height > _SPIKE_SPREADS).tolist():
        if not found or at - found[-1] > _WINDOW or height[at] > height[found[-1]]:
            found.append(at)
    worst = sorted(found, key=lambda at: -height[at])[:most]
    return [{"step": int(steps[at]), "loss": float(values[at]), "usual": float(usual[at])} for at in worst]
