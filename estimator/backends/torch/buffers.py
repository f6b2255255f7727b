"""Keeps the workers' buffers, such as batch-norm statistics, the same. Their exchange also carries the loss."""

import torch

from estimator.backends.torch.graph import TorchGraph
from estimator.backends.torch.packing import is_native
from estimator.backends.torch.wrappers import own_name
from estimator.distribute.data_parallel import DataParallel

PURPOSE = "finish the step"


class BufferExchange:
    """Serves one step. Every worker makes one before the forward pass, and then calls `exchange` and `share`."""

    def __init__(self, graph: TorchGraph, distribution: DataParallel) -> None:
        self._graph = graph
        self._distribution = distribution
        self._before = {name: tensor.clone() for name, tensor in self._state().items()}
        self._changes: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def exchange(self, weights: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes each microbatch's weight and loss. Returns all the workers' weight, and their mean loss."""
        before = self._before
        weight = weights.sum(0, keepdim=True)
        parts = [weight, torch.where(weights == 0, 0, losses * weights).sum(0, keepdim=True)]
        state = {name: t for name, t in self._state().items() if name in before and t.shape == before[name].shape}
        for name, tensor in state.items():
            unchanged = (tensor == before[name]) | (weight[0] == 0)  # A mask may hold infinities.
            parts.append(torch.where(unchanged, 0, tensor - before[name]).flatten() * weight)
        sums = torch.cat(parts)
        self._distribution.group.sum(sums, PURPOSE)
        total = torch.where(sums[0] == 0, 1, sums[0])
        _, loss, *changes = (sums / total).split([len(part) for part in parts])
        self._changes = dict(zip(state, changes, strict=True))
        return total, loss[0]

    def share(self, *, counters_too: bool) -> None:
        """Applies the mean change of each buffer. Call it only after backward, which needs this worker's own values."""
        graph = self._graph
        state = self._state()
        for name, change in self._changes.items():
            state[name].copy_(self._before[name] + change.view_as(self._before[name]))
        if reshaped := sorted(state.keys() - self._changes.keys()):  # With no change to average, the chief's holds.
            graph.assign(self._distribution.broadcast({name: graph.array(name) for name in reshaped}, PURPOSE))
        if counters_too:
            self._take_chiefs_counters()
        self._distribution.has_averaged = True

    def _take_chiefs_counters(self) -> None:
        """In accumulation, a worker that runs out of rows counts fewer batches."""
        if counters := list(self._state(floats=False).values()):
            values = torch.cat([counter.flatten().long() for counter in counters])
            if not self._distribution.is_chief:
                values.zero_()
            self._distribution.group.sum(values, PURPOSE)
            for counter, value in zip(counters, values.split([each.numel() for each in counters]), strict=True):
                counter.copy_(value.view_as(counter))

    def _state(self, *, floats: bool = True) -> dict[str, torch.Tensor]:
        """Returns either the floating-point state that checkpoints hold, or the rest of it."""
        graph = self._graph
        saved = set(graph.names())
        tensors = {own_name(name): each for name, each in graph.variables.named_buffers()} | graph.state
        tensors = {name: each for name, each in tensors.items() if name in saved and is_native(each)}
        return {name: each.detach() for name, each in tensors.items() if each.is_floating_point() == floats}
