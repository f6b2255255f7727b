"""`virtual_workers`: the mean of a step over all of them, written once for all back ends.

Every virtual worker starts from the same state. As among real workers, gradients and the changes of floating-point
state are averaged by weight, and all other state is that of the first worker, as are the logged values.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.data import Batch
from estimator.distribute.virtual import Terms, VirtualWorkers
from estimator.optimizers.gradients import Gradients, SparseRows, add_gradients, coalesced


@dataclasses.dataclass
class Result:
    """What some rows have given, on the host. `loss` and `gradients` are means, and `weight` is their denominator."""

    weight: float
    loss: float
    gradients: Gradients
    state: Mapping[str, Any]
    logged: dict[str, Any]


def mean_result(
    workers: VirtualWorkers,
    owners: Sequence[int],
    microbatches: Sequence[Batch],
    state: Mapping[str, Any],
    compute: Callable[[int, list[Batch]], Result],
) -> Result:
    """Returns the Result of all the virtual workers' rows, whose `state` holds only what has changed.

    Args:
        owners: The virtual worker of each of this process's microbatches.
        state: The model's state before the step.
        compute: Returns one virtual worker's Result from its microbatches, and leaves the model's state as it was.
    """
    losses: list[tuple[float, float]] = []
    first: dict[str, Any] = {"state": {}, "logged": {}}

    def terms_of(worker: int) -> Terms:
        if not (own := [batch for owner, batch in zip(owners, microbatches, strict=True) if owner == worker]):
            return {}  # A short batch has no rows for it.
        result = compute(worker, own)
        losses.append((result.weight, result.loss))
        changes, replaced = _compare(state, result.state)
        if worker == 0:
            first.update(state=replaced, logged=result.logged)
        return _weighted("gradient", result.gradients, result.weight) | _weighted("state", changes, result.weight)

    sums = workers.sum(terms_of)
    logged = {name: value for name, value in first["logged"].items() if _can_be_sent(value)}
    everyones, replaced, shown = zip(*workers.gather((losses, first["state"], logged), "finish the step"), strict=True)
    counted = [(weight, loss) for weight, loss in itertools.chain(*everyones) if weight]  # NaN * 0 is NaN.
    total = sum(weight for weight, _ in counted)
    means = _means(sums, total or 1.0)
    moved = {name: np.asarray(state[name] + mean, state[name].dtype) for name, mean in means["state"].items()}
    return Result(
        weight=total,
        loss=sum(weight * loss for weight, loss in counted) / (total or 1.0),
        gradients=means["gradient"],
        state=moved | replaced[0],
        logged=first["logged"] if workers.is_chief else shown[0],
    )


def _compare(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the change of each floating-point array that has one, and the new value of what cannot be averaged."""
    changes = {}
    replaced = {}
    for name, value in new.items():
        before = old.get(name)
        if before is not None and np.array_equal(before, value):
            continue
        if isinstance(before, np.ndarray) and before.dtype.kind in "fV" and before.shape == np.shape(value):
            with np.errstate(invalid="ignore"):  # A mask may hold infinities.
                changes[name] = np.where(value == before, 0, value - before)
        else:
            replaced[name] = np.array(value)
    return changes, replaced


def _weighted(kind: str, values: Gradients, weight: float) -> Terms:
    """Returns copies, as a model may reuse its buffers. Each name says its type, in which workers may differ."""

    def scaled(array: Any) -> np.ndarray:
        product = np.zeros(np.shape(array), np.promote_types(np.result_type(array), np.float32))
        with np.errstate(over="ignore"):
            return np.multiply(array, weight, out=product, dtype=product.dtype) if weight else product

    terms: Terms = {}
    for name, value in values.items():
        if isinstance(value, SparseRows):
            terms[f"{kind}/rows/{name}"] = SparseRows(np.array(value.indices, np.intp), scaled(value.values))
        else:
            term = scaled(value)
            terms[f"{kind}/{term.dtype.name}/{name}"] = term
    return terms


def _means(sums: Terms, weight: float) -> dict[str, dict[str, Any]]:
    """Undoes `_weighted`, and returns the values by kind and name."""
    means: dict[str, dict[str, Any]] = {"gradient": {}, "state": {}}
    for key, value in sums.items():
        kind, _, name = key.split("/", 2)
        with np.errstate(all="ignore"):
            if isinstance(value, SparseRows):
                rows = coalesced(value)
                mean: Any = SparseRows(rows.indices, rows.values / weight)
            else:
                mean = np.asarray(value / weight)
        means[kind][name] = add_gradients(means[kind][name], mean) if name in means[kind] else mean
    return means


def _can_be_sent(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, int | float | str)
