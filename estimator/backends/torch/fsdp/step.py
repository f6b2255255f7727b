"""The gradient step of a sharded module. FSDP averages the gradients in each backward pass, and scatters the slices.

Every worker must therefore make as many passes as the others. Whatever is decided from the gradients, such as their
norm or an overflow, is agreed on first, as each worker sees only its slices.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from estimator.backends.torch import dtensors
from estimator.backends.torch.buffers import PURPOSE, BufferExchange
from estimator.backends.torch.fsdp.graph import ShardedGraph
from estimator.backends.torch.optimizer import Updater
from estimator.backends.torch.parallel import ParallelTorchUpdate
from estimator.data import Batch, count_rows
from estimator.errors import ConfigError
from estimator.model.context import Context, Objective
from estimator.model.update import first_non_finite


class ShardedUpdater(Updater):
    """Its `gradients` are this worker's slices."""

    def __init__(self, module: nn.Module, *arguments: Any, **options: Any) -> None:
        super().__init__(module, *arguments, **options)
        for each in self._managed:
            if each.needs_closure or each.has_modes:
                reason = "train() and eval() move the weights" if each.has_modes else "step needs a closure"
                raise ConfigError(
                    f"fsdp cannot go with {type(each.optimizer).__name__}, whose {reason}. Use another optimizer."
                )

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: dtensors.local(each) for name, each in super().gradients().items()}

    def _step_scaled(self, scaler: torch.amp.GradScaler) -> None:
        """The scaler cannot look at sharded and scalar gradients together, so it is shown only the workers' verdict."""
        gradients = self.gradients().values()
        scale = scaler.get_scale()
        verdict = torch.zeros(1, device=next(iter(self._parameters().values())).device)
        verdict.grad = sum((each.isfinite().logical_not().any() for each in gradients), verdict.clone())
        dist.all_reduce(verdict.grad)
        if verdict.grad.item():
            verdict.grad.fill_(math.inf)
        else:
            for gradient in gradients:
                gradient.div_(scale)
            self._clip()
            for each in self._managed:
                each.step(None)
        scaler.unscale_(torch.optim.SGD([verdict]))
        scaler.update()

    def _clip(self) -> None:
        if not (self._clip_norm and (gradients := list(super().gradients().values()))):
            return
        counted = [dtensors.local(each) for each in gradients if dtensors.is_dtensor(each) or dist.get_rank() == 0]
        square = nn.utils.get_total_norm(counted).to(gradients[0].device, torch.float64).square()
        dist.all_reduce(square)
        factor = (self._clip_norm / (square.sqrt() + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            dtensors.local(gradient).mul_(factor)


class ShardedUpdate(ParallelTorchUpdate):
    graph: ShardedGraph

    _wants_norms = False
    _norms: dict[str, float] | None = None

    def __init__(self, graph: ShardedGraph, objective: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        super().__init__(graph, objective, *arguments, **options)
        self._root = graph.root
        self._parameters = dict(self._module.named_parameters())
        graph.has_update = True

    def expect_gradient_norms(self) -> None:
        self._wants_norms = True  # Perhaps on this worker alone, so the others are told during the step.

    def gradient_norms(self) -> dict[str, float]:
        """Unless they were expected, all workers must ask."""
        if self._norms is not None:
            return self._norms
        own = super().gradient_norms()
        everyone = self.distribution.gather(list(own.values()), PURPOSE)
        return {
            name: math.hypot(*norms) if dtensors.is_dtensor(self._parameters[name]) else norms[0]
            for name, *norms in zip(own, *everyone, strict=True)
        }

    def find_non_finite(self, microbatches: list[Batch]) -> str | None:
        slices = {name: dtensors.local(each) for name, each in self._parameters.items()}
        return first_non_finite(*self.graph.to_host((microbatches, slices, self.updater.gradients())))

    def apply(self) -> None:
        try:
            with self.distribution.group.waiting(PURPOSE):
                super().apply()
        except RuntimeError as error:
            if not re.search("DTensor|[Ss]harding", str(error)):
                raise
            raise ConfigError(
                f"fsdp cannot go with this optimizer, as torch cannot run it on sharded tensors: {error}\n"
                "Use one that works element by element, such as AdamW."
            ) from error
        self.graph.barrier(PURPOSE)

    def overflowed(self) -> bool:
        return self.updater.scales_loss and self.distribution.any(super().overflowed(), PURPOSE)

    def _is_finite(self, loss: torch.Tensor, *, gradients_too: bool) -> bool:
        is_finite = super()._is_finite(loss, gradients_too=gradients_too)
        return not self.distribution.any(not is_finite, PURPOSE) if gradients_too else is_finite

    def _forward(self, batch: Batch, index: int) -> tuple[Objective, Context]:
        forward = super()._forward
        results: list[Any] = []

        def loss() -> torch.Tensor:
            results.extend(forward(batch, index))
            if dtensors.is_dtensor(results[0].loss):
                raise self._root.misuse()
            return results[0].loss.clone()  # FSDP hooks it, so it must be no view.

        with self.distribution.group.waiting(PURPOSE):
            hooked = self._root(loss)
        objective, context = results
        return Objective(**vars(objective) | {"loss": hooked}), context

    def _mean_gradients(self, batches: list[Batch]) -> tuple[torch.Tensor, dict[str, Any]]:
        distribution = self.distribution
        workers = distribution.num_replicas
        self._root.used.clear()
        buffers = BufferExchange(self.graph, distribution)
        rows = [count_rows(*batch) for batch in batches]
        all_rows = 0
        if self._accumulates:
            everyone = distribution.gather(rows, PURPOSE)
            all_rows = sum(map(sum, everyone))
            for _ in range(max(map(len, everyone)) - len(batches)):  # It has run out of rows before the others.
                with self.graph.as_worker(distribution.rank):
                    self._backward_from(self._forward(batches[0], 0)[0].loss * 0)
        losses = []
        weights = []
        for index, batch in enumerate(batches):
            objective, context = self._forward(batch, index)
            losses.append(objective.loss.to(torch.promote_types(objective.loss.dtype, torch.float32)))
            weights.append(self._weight_of(objective, rows[index]).to(losses[-1], non_blocking=True))
            if index < len(batches) - 1:  # The total weight is not yet known, so scale by rows for now.
                self._backward_from(losses[-1] * (weights[-1] * workers / all_rows))

        with torch.no_grad():
            total, loss = buffers.exchange(torch.stack(weights), torch.stack(losses))
            for gradient in self.updater.gradients().values():
                gradient.mul_(all_rows / total)
        self._backward_from(losses[-1] * (weights[-1] * workers / total))
        self._settle_gradients()
        buffers.share(counters_too=self._accumulates)
        return loss, context.logged

    def _backward_from(self, loss: torch.Tensor) -> None:
        with self.distribution.group.waiting(PURPOSE):
            self.updater.backward(loss)

    def _settle_gradients(self) -> None:
        """Leaves them as one process would: none for an unused parameter, and the workers' mean for a scalar."""
        group = self.distribution.group
        used = np.array([self._wants_norms, *(name in self._root.used for name in self._parameters)], np.int32)
        group.sum(used, PURPOSE)
        for parameter, is_used in zip(self._parameters.values(), used[1:], strict=True):
            if not is_used:
                parameter.grad = None
            elif not dtensors.is_dtensor(parameter):
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                group.sum(gradient, PURPOSE)
                parameter.grad = gradient / group.num_workers
        self._wants_norms = False
        self._norms = None
        if used[0]:
            self._norms = self.gradient_norms()
