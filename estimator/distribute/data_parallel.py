"""Synchronous data parallelism: each worker has all the variables, and applies the same averaged update."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from estimator.distribute.base import Distribution, Value
from estimator.distribute.group import Group, decode, encode, gather_values
from estimator.optimizers.gradients import SparseRows, coalesced


class DataParallel(Distribution):
    def __init__(self, group: Group) -> None:
        self.group = group
        self.rank = group.rank
        self.num_replicas = group.num_workers
        self._buffer = np.empty(0, np.float32)

    def mean(self, values: Mapping[str, Any], weight: float = 1.0) -> dict[str, Any]:
        """All-reduces the dense values in one flat buffer, whose last element is the weight."""
        self.has_averaged = True
        weight = 0.0 if self.idle else float(weight)
        sparse = {name: value for name, value in values.items() if isinstance(value, SparseRows)}
        dense = {name: value for name, value in values.items() if name not in sparse}
        has_double = any(isinstance(v, np.ndarray | np.generic) and v.dtype == np.float64 for v in dense.values())
        dtype = np.dtype(np.float64 if has_double else np.float32)
        size = sum(map(np.size, dense.values())) + 1
        if (self._buffer.size, self._buffer.dtype) != (size, dtype):
            self._buffer = np.empty(size, dtype)

        buffer = self._buffer
        start = 0
        means: dict[str, Any] = {}
        for name, value in dense.items():
            means[name] = buffer[start : start + np.size(value)].reshape(np.shape(value))
            start += np.size(value)
            np.multiply(value if weight else 0, weight, out=means[name], casting="unsafe")  # NaN * 0 is NaN.
        buffer[-1] = weight
        self.group.sum(buffer, "finish the step")
        total = float(buffer[-1]) or 1.0
        buffer /= total
        return means | (self._mean_rows(sparse, weight / total) if sparse else {})

    def reduce(self, rows: np.ndarray, counts: list[int], add: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """An all-reduce in the caller's order: `add` gets all the workers' rows, by rank, and returns their sum.

        Each worker adds up one range of the columns, so their number must be a multiple of the workers'. `counts` is
        how many rows each worker has.
        """
        size = self.num_replicas
        outgoing = np.ascontiguousarray(rows.reshape(len(rows), size, -1).swapaxes(0, 1)).reshape(len(rows) * size, -1)
        incoming, sums = (np.empty((count, outgoing.shape[1]), rows.dtype) for count in (sum(counts), size))
        with self.group.waiting("finish the step"):
            dist.all_to_all_single(_bytes(incoming), _bytes(outgoing), counts, [len(rows)] * size, self.group.workers)
        ours = add(incoming)
        with self.group.waiting("finish the step"):
            dist.all_gather(list(_bytes(sums)), _bytes(ours), group=self.group.workers)
        return sums.reshape(-1)

    def any(self, flag: bool, purpose: str = "agree") -> bool:
        count = np.array([flag], np.int32)
        self.group.sum(count, purpose)
        return bool(count[0])

    def gather(self, value: Value, purpose: str = "share their results") -> list[Value]:
        with self.group.waiting(purpose):
            return gather_values(value, self.group.workers)

    def broadcast(self, value: Value, purpose: str = "send its state") -> Value:
        message = encode(value) if self.is_chief else torch.empty(0)
        size = torch.tensor(len(message))
        with self.group.waiting(purpose):
            dist.broadcast(size, 0, group=self.group.workers)
            message = message if self.is_chief else torch.empty(int(size), dtype=torch.uint8)
            dist.broadcast(message, 0, group=self.group.workers)
        return value if self.is_chief else decode(message)

    def together(self) -> contextlib.AbstractContextManager[Any]:
        return self.group.together()

    def _mean_rows(self, gradients: Mapping[str, SparseRows], fraction: float) -> dict[str, SparseRows]:
        """All-gathers sparse gradients as rows, so that the cost grows with the batch and not with the table."""
        kept = slice(None) if fraction else slice(0)
        ours = {name: (rows.indices[kept], rows.values[kept] * fraction) for name, rows in gradients.items()}
        everyone = self.gather(ours, "finish the step")
        return {
            name: coalesced(SparseRows(*map(np.concatenate, zip(*(part[name] for part in everyone), strict=True))))
            for name in gradients
        }


def _bytes(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint8))
