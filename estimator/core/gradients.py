"""Arithmetic on whole sets of NumPy gradients, dense or sparse."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.distribute import Distribution
from estimator.optimizers.updater import Gradients, SparseRows


def weighted_sum(pieces: Sequence[Gradients], factors: Sequence[float]) -> dict[str, np.ndarray | SparseRows]:
    """Returns new arrays. A variable's gradient stays sparse if it is sparse in every piece."""
    total: dict[str, Any] = {}
    for piece, factor in zip(pieces, factors, strict=True):
        for name, gradient in piece.items():
            if isinstance(gradient, SparseRows):
                scaled: Any = SparseRows(gradient.indices, gradient.values * factor)
            else:
                scaled = gradient * factor
            total[name] = _add(total[name], scaled) if name in total else scaled
    return total


def _add(one: Any, other: Any) -> np.ndarray | SparseRows:
    if isinstance(one, SparseRows) and isinstance(other, SparseRows):
        return SparseRows(*map(np.concatenate, zip(one, other, strict=True)))
    dense, rest = (other, one) if isinstance(one, SparseRows) else (one, other)
    if isinstance(rest, SparseRows):
        np.add.at(dense, rest.indices, rest.values)
        return dense
    return dense + rest


def average_step(
    distribution: Distribution,
    loss: float,
    weight: float,
    gradients: Gradients,
    old_state: Mapping[str, Any],
    new_state: Mapping[str, Any],
) -> tuple[float, dict[str, Any], dict[str, Any]]:
    """Returns the loss, gradients and state of all the workers' rows together, after one exchange.

    Of floating-point state the change is averaged, not the value, so that a constant keeps every bit. Other state,
    such as a counter, is taken to be the same on every worker.
    """
    moved = [name for name, value in old_state.items() if np.asarray(value).dtype.kind in "fV"]
    values = {f"gradient/{name}": gradient for name, gradient in gradients.items()}
    with np.errstate(invalid="ignore"):  # A mask may hold infinities.
        for name in moved:
            new, old = new_state[name], old_state[name]
            values[f"state/{name}"] = np.where(new == old, 0, new - old)
    means = distribution.mean(values | {"loss": loss}, weight)
    state = {name: np.asarray(old_state[name] + means[f"state/{name}"], old_state[name].dtype) for name in moved}
    return float(means["loss"]), {name: means[f"gradient/{name}"] for name in gradients}, {**new_state, **state}


def chiefs_counters(distribution: Distribution, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the chief's integer state. In accumulation, a worker that runs out of rows counts fewer batches."""
    counters = {name: value for name, value in state.items() if np.asarray(value).dtype.kind in "iu"}
    return counters and distribution.broadcast(counters, "finish the step")


def agree_on_culprit(distribution: Distribution, culprit: str | None) -> str | None:
    """A bad input reaches one worker, and the others see only the gradient that it spoiled."""
    culprits = [found for found in distribution.gather(culprit) if found]
    return min(culprits, key=lambda found: found.startswith("the gradient"), default=None)


def is_finite(value: Any) -> bool:
    """Tells whether an array, or the values of a sparse one, is free of NaN and infinity. Text is."""
    array = np.asarray(value if isinstance(value, np.ndarray) else getattr(value, "values", value))
    if array.dtype in (np.float32, np.float64):  # One pass and no temporary array, unless the squares overflow.
        with np.errstate(all="ignore"):
            return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())
    return array.dtype.kind not in "fcV" or bool(np.isfinite(array).all())


def first_non_finite(batches: Iterable[Any], variables: Mapping[str, Any], gradients: Mapping[str, Any]) -> str | None:
    """Names where trouble starts, looking at causes before their effects."""
    suspects: list[tuple[str, Any]] = []
    for features, labels in batches:
        suspects += [(f"input {name!r}", value) for name, value in features.items()]
        suspects += [("the labels", value) for value in (labels.values() if isinstance(labels, Mapping) else [labels])]
    suspects += [(f"variable {name!r}", value) for name, value in variables.items()]
    suspects += [(f"the gradient of {name!r}", value) for name, value in gradients.items()]
    return next((label for label, value in suspects if not is_finite(value)), None)
