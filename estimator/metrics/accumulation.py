"""What one worker keeps of each metric while an evaluation runs."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from estimator.metrics.base import Metric
from estimator.metrics.predictions import Predictions
from estimator.metrics.torch_metric import TorchAccumulator, TorchMetric

_COMBINE_EVERY = 256  # Batches. It bounds the memory of a long evaluation.


class Accumulator(Protocol):
    def add(self, predictions: Predictions, labels: Any, weights: np.ndarray) -> None:
        """Takes in one batch."""

    def summary(self, shared: bool) -> Any:
        """Describes this worker's batches. If `shared`, it goes to other workers, and so must be plain data."""

    def results(self, name: str, summaries: Sequence[Any]) -> dict[str, Any]:
        """Returns the metric's values under `name`, from the summaries of all the workers."""


def start(metric: Metric | TorchMetric) -> Accumulator:
    return TorchAccumulator(metric) if isinstance(metric, TorchMetric) else _Summaries(metric)


class _Summaries:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._parts: list[Any] = []

    def add(self, predictions: Predictions, labels: Any, weights: np.ndarray) -> None:
        self._parts.append(self._metric.summarize(predictions, labels, weights))
        if len(self._parts) > _COMBINE_EVERY:
            self._parts = [self._metric.combine(self._parts)]

    def summary(self, shared: bool) -> list[Any]:
        self._parts = self._parts and [self._metric.combine(self._parts)]
        return self._parts

    def results(self, name: str, summaries: Sequence[Any]) -> dict[str, Any]:
        return {name: self._metric.result(self._metric.combine([part for parts in summaries for part in parts]))}
