"""The Step of a TorchEstimator on several workers. DistributedDataParallel averages the gradients during backward.

DDP weighs all workers equally, whatever their batch sizes or example weights. So the workers add up their weights
between forward and backward, and each scales its loss by its share. That exchange also carries the loss and buffers.

NCCL has no all-reduce for sparse tensors, so on GPUs the workers gather those gradients through the host instead.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from estimator.backends.torch import devices
from estimator.backends.torch.buffers import PURPOSE, BufferExchange
from estimator.backends.torch.convert import to_array, to_tensor
from estimator.backends.torch.step import TorchUpdate
from estimator.data import Batch, count_rows
from estimator.distribute import Distribution
from estimator.distribute.data_parallel import DataParallel
from estimator.model.context import Objective


class ParallelTorchUpdate(TorchUpdate):
    distribution: DataParallel

    _reducer: DistributedDataParallel
    _gathered: list[nn.Parameter]  # Those that DDP leaves to `sum_sparse_gradients`.
    _reduced: list[bool] | None = None

    def _mean_gradients(self, batches: list[Batch]) -> tuple[torch.Tensor, dict[str, Any]]:
        distribution = self.distribution
        updater = self.updater
        reducer = self._current_reducer()
        buffers = BufferExchange(self.graph, distribution)
        rows = [count_rows(*batch) for batch in batches]
        losses = []
        weights = []
        for index, batch in enumerate(batches):
            objective, context = self._forward(batch, index)
            losses.append(objective.loss.to(torch.promote_types(objective.loss.dtype, torch.float32)))
            weights.append(self._weight_of(objective, rows[index]).to(losses[-1], non_blocking=True))
            if index < len(batches) - 1:  # The total weight is not yet known, so scale by rows for now.
                updater.backward(losses[-1] * (weights[-1] / sum(rows)))

        with torch.no_grad():
            total, loss = buffers.exchange(torch.stack(weights), torch.stack(losses))
            scale = distribution.num_replicas / total
            for gradient in updater.gradients().values():
                gradient.mul_(scale * sum(rows))
        with distribution.group.waiting(PURPOSE):
            try:
                updater.backward(reducer(losses[-1] * (weights[-1] * scale)))
            except BaseException:  # The traceback keeps DDP alive, and it would take a later fit for this backward.
                reducer._remove_autograd_hooks()  # noqa: SLF001
                raise
        if self._gathered:
            sum_sparse_gradients(self._gathered, distribution, divisor=distribution.num_replicas)
        buffers.share(counters_too=self._accumulates)
        return loss, context.logged

    def _weight_of(self, objective: Objective, rows: int) -> torch.Tensor:
        weight = rows if objective.weight is None else objective.weight
        return torch.as_tensor(0 if self.distribution.idle else weight).detach()

    def _current_reducer(self) -> DistributedDataParallel:
        """DDP watches the parameters that were trainable when it was made, so unfreezing a layer needs a new one."""
        trainable = [parameter.requires_grad for parameter in self._module.parameters()]
        if trainable != self._reduced:
            self._reduced = trainable
            self._gathered = _sparse_parameters(self._module) if devices.uses_nccl(self.graph.device) else []
            self._reducer = DistributedDataParallel(
                _LossOf(self._module, self._gathered),
                process_group=self.distribution.group.workers,
                init_sync=False,
                gradient_as_bucket_view=True,
                # This also stops DDP from regrouping its buckets after one step, which would change the order of
                # the additions in a resumed run.
                find_unused_parameters=True,
            )
            self._reducer.broadcast_buffers = False  # As an argument, its name depends on torch's version.
        return self._reducer


class _LossOf(nn.Module):
    """Shows DDP a module's parameters and the loss that they led to. The model itself gets the bare module."""

    def __init__(self, module: nn.Module, ignored: list[nn.Parameter]) -> None:
        super().__init__()
        self.module = module
        hidden = set(ignored)
        names = [name for name, each in self.named_parameters(remove_duplicate=False) if each in hidden]
        self._ddp_params_and_buffers_to_ignore = names
        # Unless one parameter is unused, DDP prints advice that the user cannot follow. On a GPU it would cost a wait,
        # so there it is added only if DDP would have no parameter at all, which it refuses.
        has_none = all(each in hidden for each in module.parameters() if each.requires_grad)
        first = next(module.parameters())
        if (first.is_cpu or has_none) and first.is_floating_point():
            self.unused = nn.Parameter(first.new_zeros(1))
        # DDP divides a sparse gradient in place, though in `a + embedding(ids)` its memory is also a's gradient.
        for parameter in _sparse_parameters(module):
            weakref.finalize(self, parameter.register_hook(torch.clone).remove)

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss


def sum_sparse_gradients(parameters: Sequence[torch.Tensor], distribution: Distribution, divisor: int = 1) -> None:
    """Every worker adds up the same rows on its CPU, so all get the same bits."""
    gradients = [None if each.grad is None else each.grad.coalesce() for each in parameters]
    ours = [None if each is None else (to_array(each.indices()), to_array(each.values())) for each in gradients]
    for parameter, *everyone in zip(parameters, *distribution.gather(ours, PURPOSE), strict=True):
        if parts := [part for part in everyone if part is not None]:
            indices = torch.cat([to_tensor(indices) for indices, _ in parts], dim=1)
            values = torch.cat([to_tensor(values) for _, values in parts]) / divisor
            total = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False).coalesce()
            parameter.grad = total.to(parameter.device)


def _sparse_parameters(module: nn.Module) -> list[Any]:
    """Returns the trainable parameters whose gradients DDP expects to be sparse."""
    tables = [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    return list(dict.fromkeys(table.weight for table in tables if table.sparse and table.weight.requires_grad))
