"""What a jitted step tells the host, and the outputs that read it only when a monitor asks."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.backends.jax.trees import readable
from estimator.core.update import first_non_finite
from estimator.data import Batch
from monitors.nan_loss import CULPRIT


class Report(NamedTuple):
    """Each array costs time to hand over, so those that are read on every step share one."""

    checks: Any  # The loss, and then each gradient's sum of squares.
    logged: dict[str, Any]


class Outputs(Mapping[str, Any]):
    """A step's outputs. Reading one waits for that step, and for no later one."""

    _on_device = True

    def __init__(
        self, report: Report, names: Sequence[str], microbatches: Sequence[Batch], extras: dict[str, Any]
    ) -> None:
        self._report, self._variable_names, self._microbatches, self._extras = report, names, microbatches, extras
        self._names = dict.fromkeys(["loss", *report.logged, CULPRIT, *extras])

    def __getitem__(self, name: str) -> Any:
        if name == "loss":
            return float(self._checks[0])
        if name in self._extras:
            return self._extras[name]
        if name == CULPRIT:  # The update has spoiled the variables by now, so they are not among the suspects.
            return None if self.is_finite() else self.find_non_finite({})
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

    def is_finite(self) -> bool:
        return math.isfinite(sum(self._checks))

    def find_non_finite(self, variables: Mapping[str, Any]) -> str | None:
        squares = dict(zip(self._variable_names, self._checks[1:], strict=True))
        return first_non_finite(self._microbatches, variables, squares)
