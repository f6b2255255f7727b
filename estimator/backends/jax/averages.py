"""The arithmetic of `ema_decay` in JAX. Each average is sharded as its weight is."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimator.backends.jax import sharding, trees
from estimator.backends.jax.trees import Arrays
from estimator.model.averaging import Averages


class JaxAverages(Averages):
    """`parts` are the graph's trained arrays, untrained arrays and state. `evaluated` gives the weights to average."""

    def __init__(self, parts: tuple[Arrays, Arrays, dict[str, Any]], evaluated: Callable[[], Arrays]) -> None:
        super().__init__()
        self._parts = parts
        self._evaluated = evaluated

    def trained_names(self) -> list[str]:
        return list(self._parts[0])

    def buffer_names(self) -> list[str]:
        return [name for name, array in self._buffers().items() if jnp.issubdtype(array.dtype, jnp.floating)]

    def start(self, name: str, saved: np.ndarray | None = None) -> None:
        if (weight := (self._parts[0] | self._buffers()).get(name)) is not None:
            wide = weight.astype(jnp.promote_types(weight.dtype, jnp.float32))
            self.values[name] = trees.owned(wide) if saved is None else trees.restored(saved, wide)
            self._moved = jax.jit(_moved, donate_argnums=0, out_shardings=sharding.of(self.values))

    def move(self, fraction: float) -> None:
        self.values = self._moved(self.values, self._evaluated() | self._buffers(), fraction)

    def arrays(self) -> dict[str, np.ndarray]:
        return trees.all_stored(self.values)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        def choose(path: Any, own: jax.Array) -> jax.Array:
            average = self.values.get(trees.path_name(path))
            return own if average is None else average.astype(own.dtype)

        with contextlib.ExitStack() as undo:
            for part in self._parts:
                undo.callback(part.update, dict(part))
                part.update(jax.tree.map_with_path(choose, part))
            yield

    def _buffers(self) -> Arrays:
        return self._parts[1] | trees.by_name(self._parts[2])


def _moved(averages: Arrays, latest: Arrays, fraction: float) -> Arrays:
    moved = {name: average + fraction * (latest[name] - average) for name, average in averages.items()}
    return {name: jnp.where(jnp.isfinite(each) & (fraction < 1), each, latest[name]) for name, each in moved.items()}
