"""Synchronous data parallelism: each worker has all the variables, and applies the same averaged update."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator.distribute.base import Distribution, Value
from estimator.distribute.group import Group
from estimator.optimizers.gradients import SparseRows, coalesced


class DataParallel(Distribution):
    def __init__(self, group: Group) -> None:
        self.group = group
        self.rank, self.num_replicas = group.rank, group.num_workers
        self._buffer = np.empty(0, np.float32)

    def mean(self, values: Mapping[str, Any], weight: float = 1.0) -> dict[str, Any]:
        """All that is dense travels in one buffer, with the weight as its last number."""
        self.has_averaged = True
        weight = 0.0 if self.idle else float(weight)
        sparse = {name: value for name, value in values.items() if isinstance(value, SparseRows)}
        dense = {name: value for name, value in values.items() if name not in sparse}
        dtype = np.result_type(np.float32, *(value.dtype for value in dense.values() if _is_double(value)))
        size = sum(map(np.size, dense.values())) + 1
        if (self._buffer.size, self._buffer.dtype) != (size, dtype):
            self._buffer = np.empty(size, dtype)

        buffer, start = self._buffer, 0
        means: dict[str, Any] = {}
        for name, value in dense.items():
            means[name] = buffer[start : (start := start + np.size(value))].reshape(np.shape(value))
            np.multiply(value if weight else 0, weight, out=means[name], casting="unsafe")  # Not NaN times 0.
        buffer[-1] = weight
        self.group.sum(buffer, "finish the step")
        total = float(buffer[-1]) or 1.0
        buffer /= total
        return means | (self._mean_rows(sparse, weight / total) if sparse else {})

    def any(self, flag: bool, purpose: str = "agree") -> bool:
        count = np.array([flag], np.int32)
        self.group.sum(count, purpose)
        return bool(count[0])

    def gather(self, value: Value, purpose: str = "share their results") -> list[Value]:
        return self.group.gather(value, purpose)

    def broadcast(self, value: Value, purpose: str = "send its state") -> Value:
        return self.group.broadcast(value, purpose)

    def together(self) -> contextlib.AbstractContextManager[Any]:
        return self.group.together()

    def _mean_rows(self, gradients: Mapping[str, SparseRows], share: float) -> dict[str, SparseRows]:
        """Rows are gathered and not summed as a table, so that a step's cost follows the batch."""
        kept = slice(None) if share else slice(0)
        ours = {name: (rows.indices[kept], rows.values[kept] * share) for name, rows in gradients.items()}
        everyone = self.gather(ours, "finish the step")
        return {
            name: coalesced(SparseRows(*map(np.concatenate, zip(*(part[name] for part in everyone), strict=True))))
            for name in gradients
        }


def _is_double(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype == np.float64
