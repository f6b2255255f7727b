"""The arithmetic of `ema_decay` in NumPy."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from estimator.model.averaging import Averages

_BLOCK = 1 << 16  # Elements at a time, so that a large table needs no temporary copy.


class NumpyAverages(Averages):
    def __init__(self, variables: dict[str, np.ndarray], state: dict[str, Any]) -> None:
        super().__init__()
        self._variables = variables
        self._state = state

    def trained_names(self) -> list[str]:
        return list(self._variables)

    def buffer_names(self) -> list[str]:
        return [name for name, value in self._state.items() if np.asarray(value).dtype.kind == "f"]

    def start(self, name: str, saved: np.ndarray | None = None) -> None:
        if (weight := self._holder(name).get(name)) is not None:
            dtype = np.promote_types(np.result_type(weight), np.float32)
            self.values[name] = np.array(weight if saved is None else saved, dtype, order="C")

    def move(self, fraction: float) -> None:
        for name, value in self.values.items():
            if name in self._state:
                self._move_buffer(name, fraction)
                continue
            average = value.reshape(-1)
            weight = self._variables[name].reshape(-1)
            for start in range(0, len(average), _BLOCK):
                block = average[start : start + _BLOCK]
                block += fraction * (weight[start : start + _BLOCK] - block)

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(self.values)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        own = {name: self._holder(name)[name] for name in self.values}
        try:
            for name, average in self.values.items():
                self._holder(name)[name] = average.astype(np.result_type(own[name]), copy=name in self._state)
            yield
        finally:
            for name, value in own.items():
                self._holder(name)[name] = value

    def _holder(self, name: str) -> dict[str, Any]:
        return self._state if name in self._state else self._variables

    def _move_buffer(self, name: str, fraction: float) -> None:
        average = self.values[name]
        latest = self._state[name]
        if average.shape != np.shape(latest):
            return self.start(name)
        with np.errstate(invalid="ignore"):
            moved = average + fraction * (latest - average)
        average[...] = np.where(np.isfinite(moved), moved, latest)
