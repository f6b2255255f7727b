"""The arithmetic of `ema_decay` in JAX. Each average is sharded as its weight is."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from estimator.backends.jax import sharding, trees
from estimator.backends.jax.trees import Arrays
from estimator.model.averaging import Averages


class JaxAverages(Averages):
    def __init__(self, trained: Arrays) -> None:
        super().__init__()
        self._trained = trained
        self._moved = jax.jit(_moved, static_argnums=2, donate_argnums=0, out_shardings=sharding.of(trained))

    def trained_names(self) -> list[str]:
        return list(self._trained)

    def start(self, name: str, saved: np.ndarray | None = None) -> None:
        if (weight := self._trained.get(name)) is not None:
            wide = weight.astype(jnp.promote_types(weight.dtype, jnp.float32))
            self.values[name] = trees.owned(wide) if saved is None else trees.restored(saved, wide)

    def move(self, fraction: float) -> None:
        self.values = self._moved(self.values, self._trained, fraction)

    def arrays(self) -> dict[str, np.ndarray]:
        return jax.device_get(self.values)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        own = dict(self._trained)
        try:
            self._trained.update({name: average.astype(own[name].dtype) for name, average in self.values.items()})
            yield
        finally:
            self._trained.update(own)


def _moved(averages: Arrays, weights: Arrays, fraction: float) -> Arrays:
    return {name: average + fraction * (weights[name] - average) for name, average in averages.items()}
