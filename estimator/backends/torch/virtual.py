"""The Step of a TorchEstimator with `virtual_workers`. Gradients are added up on the host, without DDP."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from estimator.backends.torch import module_state
from estimator.backends.torch.convert import to_array, to_host, to_tensor
from estimator.backends.torch.graph import TorchGraph
from estimator.backends.torch.optimizer import Updater
from estimator.backends.torch.packing import is_native, is_packed
from estimator.backends.torch.step import TorchUpdate
from estimator.data import Batch, count_rows
from estimator.distribute import Distribution, VirtualWorkers
from estimator.errors import ConfigError
from estimator.model.feed import worker_of
from estimator.model.virtual import Result, mean_result
from estimator.optimizers.gradients import SparseRows

_CONTEXT = "context.state/"  # Tells its entries from the module's.


class VirtualTorchUpdate(TorchUpdate):
    """Takes the rank of each of this process's virtual workers in turn, in a Distribution of its own."""

    def __init__(
        self,
        graph: TorchGraph,
        objective: Callable[..., Any],
        updater: Updater,
        workers: VirtualWorkers,
        **options: Any,
    ) -> None:
        super().__init__(graph, objective, updater, Distribution(), **options)
        self._workers = workers
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in self._module.modules()):
            raise ConfigError(
                "SyncBatchNorm pools its statistics over processes, so it cannot go with virtual_workers, which take "
                "turns in a process. Use plain batch norm, or remove virtual_workers."
            )

    def compute(self, microbatches: list[Batch], guarded: bool) -> bool:
        self._owners = list(map(worker_of, microbatches))
        return super().compute(microbatches, guarded)

    def _mean_gradients(self, batches: list[Batch]) -> tuple[torch.Tensor, dict[str, Any]]:
        graph = self.graph
        self._parameters = dict(self._module.named_parameters(remove_duplicate=False))
        if not batches:  # The loss scaler starts with its first backward pass.
            self.updater.backward(torch.zeros((), device=graph.device, requires_grad=True))
        mean = mean_result(self._workers, self._owners, batches, self._state(), self._compute_as)
        for name, gradient in mean.gradients.items():
            self._parameters[name].grad = _as_gradient(gradient, self._parameters[name])
        self._assign(mean.state)
        graph.reseed("update", graph.steps_done)  # For an optimizer that draws noise.
        dtype = torch.float32 if graph.device.type == "mps" else torch.float64
        return torch.tensor(mean.loss, dtype=dtype, device=graph.device), mean.logged

    def _compute_as(self, worker: int, batches: list[Batch]) -> Result:
        self.distribution.rank = worker
        versions = self._versions()
        with self.graph.as_worker(worker):
            weight, loss, logged = self._accumulate(batches)
            state = self._state()
        if changed := [name for name, version in self._versions().items() if version != versions[name]]:
            raise ConfigError(
                f"The forward pass changes the parameter {changed[0]!r} in place, as an Embedding with max_norm does, "
                "so virtual workers that share a process would affect each other. Make that change after the update, "
                "as in an optimizer's step hook, or remove virtual_workers."
            )
        trained = ((name, each.grad) for name, each in self._module.named_parameters())
        gradients = {name: _on_host(gradient) for name, gradient in trained if gradient is not None}
        self._clear_gradients()
        return Result(weight, loss, gradients, state, {name: _readable(value) for name, value in logged.items()})

    def _accumulate(self, batches: list[Batch]) -> tuple[float, float, dict[str, Any]]:
        """Leaves the mean gradients of one virtual worker's microbatches, and returns their weight and loss."""
        rows = [count_rows(*batch) for batch in batches]
        total = 0.0
        loss = 0.0
        for index, batch in enumerate(batches):
            objective, context = self._forward(batch, index)
            weight = float(rows[index] if objective.weight is None else to_host(objective.weight))
            self.updater.backward(objective.loss * (weight / sum(rows)))
            total += weight
            loss += weight * objective.loss.item()
        if total and total != sum(rows):
            for parameter in self._module.parameters():
                if parameter.grad is not None:  # Not in place: its memory may also be a sparse gradient's.
                    parameter.grad = parameter.grad * (sum(rows) / total)
        return total, loss / (total or 1), context.logged

    def _versions(self) -> dict[str, int]:
        return {name: parameter._version for name, parameter in self._parameters.items()}  # noqa: SLF001

    def _state(self) -> dict[str, np.ndarray]:
        """Returns a copy of all that a checkpoint holds beside the parameters."""
        own = {_CONTEXT + name: to_array(value.clone()) for name, value in self.graph.state.items()}
        return module_state.arrays(self._module, self._parameters) | own

    def _assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        buffers = dict(self._module.named_buffers(remove_duplicate=False))
        others = {}
        for name, array in arrays.items():
            buffer = buffers.get(name)
            if name.startswith(_CONTEXT):
                self.graph.state[name.removeprefix(_CONTEXT)] = to_tensor(array).to(self.graph.device)
            elif is_native(buffer) and buffer.shape == array.shape and not is_packed(array):
                buffer.detach().copy_(to_tensor(array))
            else:
                others[name] = array
        if others:  # This goes through the whole module's `load_state_dict`.
            self.graph.assign(others)


def _on_host(gradient: torch.Tensor) -> np.ndarray | SparseRows:
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        gradient = gradient.coalesce()
        return SparseRows(to_array(gradient.indices()[0]), to_array(gradient.values()))
    return to_array(gradient.resolve_conj())


def _as_gradient(mean: np.ndarray | SparseRows, parameter: torch.Tensor) -> torch.Tensor:
    """Returns a tensor with the parameter's type, device and strides, and the same alignment in every process."""
    if not isinstance(mean, SparseRows):
        return torch.empty_like(parameter).copy_(torch.from_numpy(mean))
    indices = torch.tensor(mean.indices)[None]
    values = torch.tensor(mean.values)
    rows = torch.sparse_coo_tensor(indices, values, parameter.shape, is_coalesced=True, check_invariants=False)
    return rows.to(parameter.device, parameter.dtype)


def _readable(value: Any) -> Any:
    """Returns a logged value as `Outputs` would."""
    return value.item() if isinstance(value, torch.Tensor) and not value.ndim else to_host(value)
