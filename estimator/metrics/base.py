"""Metric, and the weighted mean that most metrics are."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from estimator.errors import ConfigError
from estimator.metrics.predictions import Predictions, find_key

PerExample = Callable[[Predictions, np.ndarray], np.ndarray]


class Metric(ABC):
    """Summarizes each batch, combines the summaries, and turns the total into a number.

    Attributes:
        higher_is_better: Tells the monitors and sweeps that watch it which value is the best. With None, they must be
            told. A subclass with a `summarize` or a `result` of its own does not inherit it.
    """

    higher_is_better: bool | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if vars(cls).keys() & {"summarize", "result"} and "higher_is_better" not in vars(cls):
            cls.higher_is_better = None

    @abstractmethod
    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> Any:
        """Returns an array, or a tuple or list of arrays, for one batch. `weights` has one float64 per example."""

    def combine(self, parts: list[Any]) -> Any:
        """Merges summaries, or earlier results of `combine`, into one without changing them. The default adds them."""
        if isinstance(parts[0], tuple | list):
            return tuple(np.sum(column, axis=0) for column in zip(*parts, strict=True))
        return np.sum(parts, axis=0)

    @abstractmethod
    def result(self, total: Any) -> float:
        """Returns the metric's value for a combined summary."""


class WeightedMean(Metric):
    """The weighted mean of one value per example; NaN if the weights add up to zero."""

    @abstractmethod
    def _values(self, predictions: Predictions, labels: np.ndarray) -> np.ndarray: ...

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        values = np.asarray(self._values(predictions, labels), np.float64)
        if values.shape not in (weights.shape, (*weights.shape, 1)):
            raise ConfigError(
                f"{self} must give one value for each of {len(weights)} examples, but gave shape {values.shape}. "
                "Do not average over the batch, and mind that shapes [n] and [n, 1] broadcast to [n, n]."
            )
        counted = weights != 0  # Padding must not count even where its value is NaN.
        return np.array([values.ravel()[counted] @ weights[counted], weights.sum()])

    def result(self, total: np.ndarray) -> float:
        return float(total[0] / total[1]) if total[1] else math.nan


@dataclass(frozen=True)
class Mean(WeightedMean):
    """The weighted mean of `fn(predictions, labels)`, which returns one value per example.

    `fn` gets the dict of all predictions or, with `key`, that one array.
    """

    fn: Callable[..., Any]
    key: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ConfigError(f"Mean needs a function of (predictions, labels), not {self.fn!r}.")

    def _values(self, predictions: Predictions, labels: np.ndarray) -> np.ndarray:
        return self.fn(predictions if self.key is None else predictions[find_key(self, predictions, self.key)], labels)


@dataclass(frozen=True)
class Keyed(Metric):
    key: str | None = None  # The prediction to read. By default, the first of the usual names that the model has.
