"""Updates many small variables in one call of the rule. For each by itself, NumPy's cost per call would dominate."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator.optimizers.gradients import SparseRows

Slots = dict[str, np.ndarray]

_MAX_DENSE = 512  # Values in a dense gradient. Beyond this, gathering them costs more than the calls saved.
_ONE_ROW = np.zeros(1, np.intp)


class Pack:
    """Small variables of one dtype and one optimizer, with their slots end to end in one vector each.

    The variables stay the caller's arrays, so an update copies them into such a vector and back.
    """

    def __init__(self, variables: Mapping[str, np.ndarray], slots: Mapping[str, float]) -> None:
        self._variables = variables
        bounds = [0, *itertools.accumulate(variable.size for variable in variables.values())]
        self._starts = dict(zip(variables, bounds, strict=False))
        self._weights = np.zeros(bounds[-1], next(iter(variables.values())).dtype)
        self._slots = {slot: np.full_like(self._weights, initial) for slot, initial in slots.items()}
        self._copies = {name: self._view(self._weights, name) for name in variables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a deep copy, views have become arrays of their own."""
        vars(self).update(state)
        self._copies = {name: self._view(self._weights, name) for name in self._variables}

    def slots(self) -> dict[str, Slots]:
        """Returns each variable's slots, as views."""
        return {name: {slot: self._view(each, name) for slot, each in self._slots.items()} for name in self._variables}

    def update(self, gradients: dict[str, Any], rule: Callable[[np.ndarray, Slots, np.ndarray], None]) -> None:
        """Takes from `gradients` those that it applies. Sparse ones must be coalesced. `rule` works in place."""
        names = []
        rows = []
        values = []
        layout: list[int] = []
        for name, variable in self._variables.items():
            gradient = gradients.get(name)
            if isinstance(gradient, SparseRows):
                indices, gradient = gradient
                width = variable.size // len(variable)
            elif gradient is not None and gradient.size <= _MAX_DENSE:
                indices = _ONE_ROW
                width = variable.size
            else:
                continue
            del gradients[name]
            self._copies[name][...] = variable
            names.append(name)
            rows.append(indices)
            values.append(gradient)
            layout += self._starts[name], width, len(indices)
        if not names:
            return
        places = _places(np.concatenate(rows), *np.array(layout).reshape(-1, 3).T)
        weights = self._weights[places]
        slots = {slot: vector[places] for slot, vector in self._slots.items()}
        rule(weights, slots, np.concatenate(values, axis=None, dtype=weights.dtype))
        self._weights[places] = weights
        for slot, vector in self._slots.items():
            vector[places] = slots[slot]
        for name in names:
            self._variables[name][...] = self._copies[name]

    def _view(self, vector: np.ndarray, name: str) -> np.ndarray:
        start = self._starts[name]
        variable = self._variables[name]
        return vector[start : start + variable.size].reshape(variable.shape)


def _places(rows: np.ndarray, starts: np.ndarray, widths: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns where in a Pack's vectors each value of these rows lies. The other arguments are by variable."""
    widths = widths.repeat(counts)
    ends = widths.cumsum()
    shifts = (starts.repeat(counts) + (rows + 1) * widths - ends).repeat(widths)
    return shifts + np.arange(len(shifts))
