"""The gradient step of a TorchEstimator: forward, backward and update, for one loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from estimator.backends.torch import module_state
from estimator.backends.torch.convert import Outputs, as_views, to_array
from estimator.backends.torch.graph import TorchGraph
from estimator.backends.torch.optimizer import Updater, all_finite, norms_of
from estimator.backends.torch.wrappers import own_name
from estimator.data import Batch, count_rows
from estimator.distribute import Distribution
from estimator.errors import ConfigError
from estimator.model import checks, narrowing
from estimator.model.context import Context, Objective, as_objective
from estimator.model.update import Update, first_non_finite


class TorchUpdate(Update):
    """Minimises `objective(module, features, labels, context)`. `reseed` is for a model with a `transform`."""

    def __init__(
        self,
        graph: TorchGraph,
        objective: Callable[..., Any],
        updater: Updater,
        distribution: Distribution,
        *,
        accumulate_steps: int,
        reseed: bool,
    ) -> None:
        self.graph = graph
        self.updater = updater
        self.distribution = distribution
        self._module = graph.variables
        self._all_parameters = list(self._module.parameters())
        self._objective = objective
        self._accumulates = accumulate_steps > 1
        self._seeds_transform = reseed

    def before_batches(self) -> None:
        self.updater.reach_epoch(self.graph.epoch)
        if self._seeds_transform:
            self.graph.reseed("transform", self.graph.steps_done, self.distribution.rank)

    def compute(self, microbatches: list[Batch], guarded: bool) -> bool:
        self._batches = as_views(microbatches) if self.updater.may_recompute else microbatches
        if guarded:
            self._undo_forward = module_state.undo_for(self._module)
            self._old_state = {name: value.clone() for name, value in self.graph.state.items()}
        loss, logged = self._backward()
        self._outputs = {"loss": loss, **self.updater.rates_by_tag(), **logged}
        # Looking makes the host wait for a GPU, so there it is done only on request.
        return (loss.is_cuda and not guarded) or self._is_finite(loss, gradients_too=guarded)

    def gradient_norms(self) -> dict[str, float]:
        scale = self.updater.loss_scale()
        return {name: norm / scale for name, norm in norms_of(self.updater.gradients()).items()}

    def find_non_finite(self, microbatches: list[Batch]) -> str | None:
        suspects = microbatches, dict(self._module.named_parameters()), self.updater.gradients()
        return first_non_finite(*self.graph.to_host(suspects))

    def check_run(self, total_steps: int | None, *, validates: bool) -> None:
        self.updater.check_run(total_steps, validates=validates)

    def without_gradient(self) -> list[str]:
        return [own_name(name) for name in super().without_gradient()]

    def apply(self) -> None:
        if self.steps_to_watch:
            self.note_without_gradient(self.updater.without_gradient())
        self.updater.apply(lambda: self._backward()[0])

    def overflowed(self) -> bool:
        return self.updater.scales_loss and not all_finite(self.updater.gradients().values())

    def discard(self) -> None:
        self.graph.state.update(self._old_state)
        self._undo_forward()
        self.updater.advance()

    def skip(self) -> None:
        self.updater.advance()

    def outputs(self, extras: dict[str, Any]) -> Mapping[str, Any]:
        return Outputs(self._outputs | extras)

    def validation_end(self, loss: float) -> None:
        self.updater.note_validation(loss)

    def validation_changed(self) -> None:
        self.updater.note_validation(None)

    def state_dict(self) -> dict[str, Any]:
        return self.updater.state_dict()

    def attend_save(self) -> None:
        self.updater.settle_groups()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updater.load_state_dict(state)

    def _backward(self) -> tuple[torch.Tensor, dict[str, Any]]:
        self._clear_gradients()
        return self._mean_gradients(self._batches)

    def _clear_gradients(self) -> None:
        """Also those outside the optimizers, or a parameter that joins later would bring all its old gradients."""
        for parameter in self._all_parameters:
            parameter.grad = None

    def _mean_gradients(self, batches: list[Batch]) -> tuple[torch.Tensor, dict[str, Any]]:
        """Leaves the gradients that one batch of all the rows would give. Returns its loss, and what was logged."""
        if len(batches) == 1:
            objective, context = self._forward(batches[0], 0)
            self.updater.backward(objective.loss)
            return objective.loss.detach(), context.logged
        rows = [count_rows(*batch) for batch in batches]
        loss: Any = 0.0
        total: Any = 0.0
        for index, batch in enumerate(batches):
            objective, context = self._forward(batch, index)
            # The true denominator is known only at the end. Until then, the rows keep half precision in range.
            fraction = (rows[index] if objective.weight is None else objective.weight) / sum(rows)
            self.updater.backward(objective.loss * fraction)
            loss = loss + objective.loss.detach().float() * fraction
            total = total + fraction
        total = total + (total == 0)  # 0 becomes 1. An `if` would make the host wait for a GPU.
        with torch.no_grad():
            for gradient in self.updater.gradients().values():
                gradient.div_(total)
        return loss / total, context.logged

    def _forward(self, batch: Batch, index: int) -> tuple[Objective, Context]:
        graph = self.graph
        features, labels = graph.place(batch)
        if isinstance(features, dict) and graph.defaults.get(narrowing.REFUSES_ROUNDING, True):
            features = _without_rounded(features, batch[0])
        context = graph.context(training=True, rank=self.distribution.rank, piece=index)
        try:
            with graph.autocast():
                objective = as_objective(self._objective(self._module, features, labels, context))
        except Exception:  # Entered only now, so that a step that works pays nothing for it.
            with checks.explaining_batch_errors(features, graph.trained_shapes, lacks_labels=labels is None):
                raise
        if not isinstance(objective.loss, torch.Tensor) or objective.loss.ndim:
            found = getattr(objective.loss, "shape", type(objective.loss).__name__)
            raise ConfigError(f"objective must give the batch's mean loss as a scalar tensor, not {found}.")
        for name, value in context.state.items():
            graph.state[name] = torch.as_tensor(value, device=graph.device).detach()
        return objective, context

    def _is_finite(self, loss: torch.Tensor, *, gradients_too: bool) -> bool:
        if not gradients_too or self.updater.scales_loss:
            return math.isfinite(loss.item())
        return all_finite([loss, *self.updater.gradients().values()])


def _without_rounded(placed: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Withholds the features that were spoiled when they took the module's type."""
    for name, value in given.items():
        array = to_array(value) if getattr(value, "dtype", None) is torch.float64 else value
        if narrowing.loses_digits(array) and placed[name].dtype is not torch.float64:
            placed = placed if isinstance(placed, narrowing.Withholding) else narrowing.Withholding(placed)
            placed.withhold(name)
    return placed
