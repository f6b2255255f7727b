"""What a jitted step tells the host, and the outputs that read it only when a monitor asks."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.backends.jax.graph import JaxGraph
from estimator.backends.jax.trees import readable
from estimator.core.feed import Batch
from estimator.core.gradients import first_non_finite
from monitors.nan_loss import CULPRIT, GUARD


class Report(NamedTuple):
    """Each array costs time to hand over, so those that are read on every step share one."""

    checks: Any  # The loss, and then each gradient's sum of squares.
    logged: dict[str, Any]


class Outputs(Mapping[str, Any]):
    """A step's outputs. Reading one waits for that step, and for no later one."""

    _on_device = True

    def __init__(self, report: Report, graph: JaxGraph, batches: Sequence[Batch], guarded: bool) -> None:
        self._report, self._graph, self._batches, self._guarded = report, graph, batches, guarded
        self._names = ["loss", *report.logged, CULPRIT, *[GUARD] * guarded]

    def __getitem__(self, name: str) -> Any:
        if name == "loss":
            return float(self._checks[0])
        if name == CULPRIT:
            return self._culprit() if self._is_bad() else None
        if name == GUARD and self._guarded:
            return self._is_bad()
        value = readable(self._report.logged[name])
        return value if value.ndim else value.item()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @functools.cached_property
    def _checks(self) -> list[float]:
        return np.asarray(self._report.checks).tolist()

    def _is_bad(self) -> bool:
        return not math.isfinite(sum(self._checks))

    def _culprit(self) -> str | None:
        variables = self._graph.to_host(self._graph.trained) if self._guarded else {}  # Or the update has spoilt them.
        return first_non_finite(self._batches, variables, dict(zip(self._graph.trained, self._checks[1:], strict=True)))
