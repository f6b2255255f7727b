"""The Step of a JaxEstimator with `virtual_workers`. All of them run the same compiled program, one after another."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from estimator.backends.jax import trees
from estimator.backends.jax.graph import JaxGraph
from estimator.backends.jax.step import Carried, JaxUpdate, Sums
from estimator.data import Batch
from estimator.distribute import Distribution, VirtualWorkers
from estimator.model.context import Context
from estimator.model.feed import worker_of
from estimator.model.virtual import Result, mean_result


class VirtualJaxUpdate(JaxUpdate):
    """Compiles as for a lone worker, so that no process's rank is part of the program."""

    def __init__(
        self,
        graph: JaxGraph,
        loss_fn: Callable[[Context, Batch], Any],
        optimizer: Any,
        workers: VirtualWorkers,
        **options: Any,
    ) -> None:
        super().__init__(graph, loss_fn, optimizer, Distribution(), **options)
        self._workers = workers
        self._takes_one_call = False

    def compute(self, microbatches: list[Batch], guarded: bool) -> bool:
        self._owners = list(map(worker_of, microbatches))
        return super().compute(microbatches, guarded)

    def _sums(self, batches: list[Batch], carried: Carried) -> tuple[Sums, Carried, dict[str, Any]]:
        mean = mean_result(self._workers, self._owners, batches, _by_path(carried), self._compute_as)

        def agreed(path: Any, leaf: jax.Array) -> jax.Array:
            value = mean.state.get(jax.tree_util.keystr(path))
            return leaf if value is None else trees.restored(value, leaf)

        gradients: Any = dict(mean.gradients)
        return Sums(1.0, mean.loss, gradients), jax.tree.map_with_path(agreed, carried), mean.logged

    def _compute_as(self, worker: int, batches: list[Batch]) -> Result:
        graph = self._graph
        with graph.as_worker(worker):
            sums, changed, logged = self._accumulate(batches, Carried(graph.untrained, graph.state), worker)
        weight, loss, gradients = sums.means()
        return Result(weight, float(loss), gradients, _by_path(changed), jax.tree.map(trees.readable, logged))


def _by_path(carried: Carried) -> dict[str, np.ndarray]:
    return {jax.tree_util.keystr(path): trees.stored(leaf) for path, leaf in jax.tree.leaves_with_path(carried)}
