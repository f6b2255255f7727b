"""What a jitted step tells the host, and the outputs that read it only when a monitor asks."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.backends.jax.trees import readable
from estimator.data import Batch
from estimator.model.update import LazyOutputs, first_non_finite
from monitors.nan_loss import CULPRIT


class Report(NamedTuple):
    """What a jitted step returns for the host. Each transfer costs time, so the values read on every step share one."""

    scalars: Any  # The loss, and then `JaxUpdate._squares` of the gradients.
    logged: dict[str, Any]


class Outputs(LazyOutputs):
    """A step's outputs. Reading one waits for that step, and for no later one."""

    is_on_device = True

    def __init__(
        self, report: Report, names: Sequence[str], microbatches: Sequence[Batch], extras: dict[str, Any]
    ) -> None:
        self._report = report
        self._variable_names = names
        self._microbatches = microbatches
        self._extras = extras
        self._values = dict.fromkeys(["loss", *report.logged, CULPRIT, *extras])

    def __getitem__(self, name: str) -> Any:
        if name == "loss":
            return float(self._scalars[0])
        if name in self._extras:
            return self._extras[name]
        if name == CULPRIT:  # The update has spoiled the variables by now, so they are not among the suspects.
            return None if self.is_finite() else self.find_non_finite({})
        value = readable(self._report.logged[name])
        return value if value.ndim else value.item()

    @functools.cached_property
    def _scalars(self) -> list[float]:
        return np.asarray(self._report.scalars).tolist()

    def is_finite(self) -> bool:
        return math.isfinite(sum(self._scalars))

    def gradient_norms(self) -> dict[str, float]:
        return dict(zip(self._variable_names, map(math.sqrt, self._scalars[1:]), strict=True))

    def find_non_finite(self, variables: Mapping[str, Any]) -> str | None:
        return first_non_finite(self._microbatches, variables, self.gradient_norms())
