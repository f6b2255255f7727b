"""The means of the scalars that a model gives to `context.log` during an evaluation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from estimator.data.batches import leaves
from estimator.model.context import Context, as_objective
from monitors.session import LOGGED


@dataclass(frozen=True)
class WithLogged:
    """Makes an `objective` return its loss, weight, predictions and logged values, as plain data that can leave jit.

    A logged value that is no scalar becomes None. Wrappers of one method are equal, so it is compiled only once.
    Unless it `keeps_predictions`, their values stay on the device.
    """

    objective: Callable[..., Any]
    keeps_predictions: bool

    def __call__(self, variables: Any, features: Any, labels: Any, context: Context) -> tuple[Any, ...]:
        objective = as_objective(self.objective(variables, features, labels, context))
        predictions: Any = objective.predictions
        if isinstance(predictions, Mapping) and not isinstance(predictions, dict):
            predictions = dict(predictions)
        if not self.keeps_predictions:  # Only in a batch without labels do they help to count the rows.
            predictions = _emptied_leaves(predictions) if labels is None else None
        logged = {name: value if _is_scalar(value) else None for name, value in context.logged.items()}
        return objective.loss, objective.weight, predictions, logged


class LoggedMeans:
    """Each batch that logs a name counts by its rows. A name that is ever no scalar is not reported."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, int] | None] = {}  # Plain data, which can go to other workers.

    def add(self, logged: Mapping[str, Any], rows: int) -> None:
        for name, value in logged.items() if rows else ():
            self._merge(name, None if value is None else (float(value) * rows, rows))

    @classmethod
    def results(cls, everyone: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Returns the means by their names among the results, from the `sums` of all the workers."""
        total = cls()
        for sums in everyone:
            for name, part in sums.items():
                total._merge(name, part)
        return {f"{LOGGED}{name}": sums[0] / sums[1] for name, sums in total.sums.items() if sums}

    def _merge(self, name: str, part: tuple[float, int] | None) -> None:
        before = self.sums.get(name, (0.0, 0))
        self.sums[name] = before and part and (before[0] + part[0], before[1] + part[1])


def _emptied_leaves(tree: Any) -> tuple[Any, ...]:
    """A dict stays one: jit sorts its keys, and their order may decide which prediction counts the rows."""
    return tuple(map(_emptied, leaves(tree, is_leaf=lambda node: type(node) is dict)))


def _emptied(value: Any) -> Any:
    """Returns an array, or a list or dict of them, with its rows and no values."""
    if type(value) is dict:
        return {name: _emptied_leaves(each) for name, each in value.items()}
    if type(value) is list:
        return list(map(_emptied, value))
    shape = getattr(value, "shape", None)
    return np.empty((shape[0], 0), np.float32) if shape else value


def _is_scalar(value: Any) -> bool:
    is_number = getattr(getattr(value, "dtype", None), "kind", "f") not in "cMmOSU"  # Torch's types have no kind.
    return isinstance(value, int | float) or (is_number and getattr(value, "shape", None) == ())
