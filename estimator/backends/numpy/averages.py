"""The arithmetic of `ema_decay` in NumPy."""

import contextlib
from collections.abc import Iterator

import numpy as np

from estimator.model.averaging import Averages

_BLOCK = 1 << 16  # Elements at a time, so that a large table needs no temporary copy.


class NumpyAverages(Averages):
    def __init__(self, variables: dict[str, np.ndarray]) -> None:
        super().__init__()
        self._variables = variables

    def trained_names(self) -> list[str]:
        return list(self._variables)

    def start(self, name: str, saved: np.ndarray | None = None) -> None:
        if (weight := self._variables.get(name)) is not None:
            dtype = np.promote_types(weight.dtype, np.float32)
            self.values[name] = np.array(weight if saved is None else saved, dtype, order="C")

    def move(self, fraction: float) -> None:
        for name, value in self.values.items():
            average = value.reshape(-1)
            weight = self._variables[name].reshape(-1)
            for start in range(0, len(average), _BLOCK):
                block = average[start : start + _BLOCK]
                block += fraction * (weight[start : start + _BLOCK] - block)

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(self.values)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        own = dict(self._variables)
        try:
            self._variables.update({name: v.astype(own[name].dtype, copy=False) for name, v in self.values.items()})
            yield
        finally:
            self._variables.update(own)
