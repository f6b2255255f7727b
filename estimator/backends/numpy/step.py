"""The gradient step of a NumPy model."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator.backends.numpy.graph import NumpyGraph
from estimator.data import Batch, count_rows
from estimator.distribute import Distribution, VirtualWorkers
from estimator.model import tokens
from estimator.model.context import Context, Objective, as_objective
from estimator.model.feed import worker_of
from estimator.model.graph import get_default_graph
from estimator.model.update import GradientStep, Update, average_step, chiefs_counters, first_non_finite
from estimator.model.virtual import Result, mean_result
from estimator.optimizers.gradients import (
    Gradients,
    SparseRows,
    add_gradients,
    clip_by_global_norm,
    is_finite,
    norms,
    scaled,
)
from estimator.optimizers.rules import ByPrefix, Optimizer


class StandardSingleLossStep(GradientStep):
    """Minimises `loss_fn(context, (features, labels))`, which reads `context.variables` and returns a mean loss.

    Args:
        gradient_clip_norm: The largest global norm that a gradient may have.
        accumulate_steps: How many batches make one update. Each counts by its Objective's weight.
        gradients_fn: Takes `loss_fn`'s arguments and returns `(objective, gradients)`, in place of autograd.
    """

    def __init__(
        self,
        dataset_fn: Callable[[], Any],
        loss_fn: Callable[[Context, Batch], Any],
        optimizer: Optimizer | ByPrefix,
        distribution: Distribution | None = None,
        *,
        gradient_clip_norm: float | None = None,
        accumulate_steps: int = 1,
        gradients_fn: Callable[[Context, Batch], tuple[Objective, Gradients]] | None = None,
    ) -> None:

        def differentiate(context: Context, batch: Batch) -> tuple[Objective, Gradients]:
            from estimator.backends.numpy import autodiff

            return autodiff.differentiate(lambda traced: loss_fn(traced, batch), context)

        distribution = distribution or Distribution()
        update = NumpyUpdate(
            gradients_fn or differentiate, optimizer, distribution, gradient_clip_norm, accumulate_steps
        )
        super().__init__(dataset_fn, distribution, update, accumulate_steps)


class NumpyUpdate(Update):
    """Changes nothing before `apply`, so there is nothing to discard."""

    def __init__(
        self,
        gradients_fn: Callable[[Context, Batch], tuple[Objective, Gradients]],
        optimizer: Optimizer | ByPrefix,
        distribution: Distribution,
        clip_norm: float | None,
        accumulate_steps: int,
    ) -> None:
        graph = get_default_graph()
        self._graph = graph
        self._bound = graph.bind(optimizer) if isinstance(graph, NumpyGraph) else optimizer.bind(graph.variables)
        self._gradients_fn = gradients_fn
        self._optimizer = optimizer
        self._distribution = distribution
        self._clip_norm = clip_norm
        self._accumulates = accumulate_steps > 1
        self._is_pooled = self._accumulates or distribution.num_replicas > 1 or isinstance(distribution, VirtualWorkers)

    def compute(self, microbatches: list[Batch], guarded: bool) -> bool:
        workers = self._distribution
        if isinstance(workers, VirtualWorkers):
            loss, gradients, context = self._mean_of_virtual_workers(workers, microbatches)
        else:
            loss, gradients, context = self._mean(microbatches, guarded)
        self._loss = loss
        self._gradients = gradients
        self._norms = norms(gradients)
        self._context = context
        self._norm = math.hypot(*self._norms.values())
        return math.isfinite(loss) and math.isfinite(self._norm)

    def gradient_norms(self) -> dict[str, float]:
        return self._norms

    def find_non_finite(self, microbatches: list[Batch]) -> str | None:
        return first_non_finite(microbatches, self._graph.variables, self._gradients)

    def apply(self) -> None:
        if self.steps_to_watch:
            self.note_without_gradient([name for name in self._graph.variables if not self._norms.get(name)])
        gradients = self._gradients
        self._gradients = {}
        if self._clip_norm:
            gradients = clip_by_global_norm(gradients, self._clip_norm, self._norm)
        self._bound.apply(gradients, self._context.step)
        self._graph.state.update(self._context.state)

    def outputs(self, extras: dict[str, Any]) -> Mapping[str, Any]:
        rates = self._optimizer.rates_by_tag(self._context.step)
        return {"loss": self._loss, **rates, **self._context.logged, **extras}

    def state_dict(self) -> dict[str, Any]:
        return self._bound.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._bound.load_state_dict(state)

    def warm_start(self) -> None:
        self._bound.warm_start()

    def _mean(self, microbatches: list[Batch], guarded: bool) -> tuple[float, Gradients, Context]:
        distribution = self._distribution
        state = self._graph.state
        shared = distribution.num_replicas > 1
        objective, gradients, context = self._accumulate(
            microbatches, copy.deepcopy(state) if guarded or shared else state, distribution.rank
        )
        loss = float(objective.loss)
        if shared:
            weight = objective.weight
            loss, gradients, context.state = average_step(distribution, loss, weight, gradients, state, context.state)
            if self._accumulates:
                context.state.update(chiefs_counters(distribution, context.state))
        return loss, gradients, context

    def _mean_of_virtual_workers(
        self, workers: VirtualWorkers, microbatches: list[Batch]
    ) -> tuple[float, Gradients, Context]:
        state = self._graph.state

        def compute_as(worker: int, own: list[Batch]) -> Result:
            objective, gradients, context = self._accumulate(own, copy.deepcopy(state), worker)
            return Result(float(objective.weight), float(objective.loss), gradients, context.state, context.logged)

        mean = mean_result(workers, list(map(worker_of, microbatches)), microbatches, state, compute_as)
        context = self._graph.context(training=True)
        context.state = {name: np.array(value) for name, value in mean.state.items()}
        context.logged = mean.logged
        return mean.loss, mean.gradients, context

    def _differentiate(self, context: Context, batch: Batch) -> tuple[Objective, Gradients]:
        """The objective has a weight, if any will be asked for."""
        result, gradients = self._gradients_fn(context, batch)
        objective = as_objective(result)
        if objective.weight is None and self._is_pooled:
            if getattr(self._graph, "counts_tokens", True) and tokens.is_padded(*batch):  # It may be a plain Graph.
                raise tokens.unknown_weight()
            objective = Objective(objective.loss, weight=count_rows(*batch))
        is_empty = not (tokens.has_labels(*batch) if objective.weight is None else objective.weight)
        if is_empty and not (math.isfinite(objective.loss) and all(map(is_finite, gradients.values()))):
            zeros = {name: _zeros_like(gradient) for name, gradient in gradients.items()}
            return Objective(0.0, weight=0), zeros  # A mean over no token is 0 / 0.
        return objective, gradients

    def _accumulate(
        self, microbatches: list[Batch], state: dict[str, Any], rank: int
    ) -> tuple[Objective, Gradients, Context]:
        """Returns the objective and gradients that one batch of all the rows would give, and the last context."""
        loss_sum = 0.0
        weight_sum = 0.0
        total: dict[str, Any] = {}
        for index, batch in enumerate(microbatches):
            context = self._graph.context(training=True, rank=rank, piece=index)
            context.state.update(state)
            objective, gradients = self._differentiate(context, batch)
            state = context.state
            if len(microbatches) == 1:
                return objective, gradients, context
            weight = float(objective.weight)
            loss_sum += float(objective.loss) * weight
            weight_sum += weight
            for name, gradient in scaled(gradients, weight).items():  # At once, as a model may reuse its buffers.
                total[name] = add_gradients(total[name], gradient) if name in total else gradient
        objective = Objective(loss_sum / (weight_sum or 1), weight=weight_sum)
        return objective, scaled(total, 1 / (weight_sum or 1)), context


def _zeros_like(gradient: Any) -> Any:
    if isinstance(gradient, SparseRows):
        return SparseRows(gradient.indices, np.zeros_like(gradient.values))
    return np.zeros_like(gradient)
