"""Metrics of predicted numbers. They are computed in float64, whatever the model's type."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from estimator.errors import DataError
from estimator.metrics.base import Keyed, WeightedMean
from estimator.metrics.predictions import Predictions, as_rows, find_key, labels_like


class MeanSquaredError(Keyed, WeightedMean):
    """The mean squared difference from the labels, over examples and outputs."""

    higher_is_better = False

    def _values(self, predictions: Predictions, labels: np.ndarray) -> np.ndarray:
        return np.square(np.subtract(*_scores_and_labels(self, predictions, labels))).mean(axis=1)


class RootMeanSquaredError(MeanSquaredError):
    """The square root of each output's mean squared error, averaged over the outputs.

    Sequences whose length differs from batch to batch count as one output.
    """

    higher_is_better = False

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns each output's weighted sum of squared errors, and last the sum of the weights."""
        counted = weights != 0
        errors = np.subtract(*_scores_and_labels(self, predictions, labels))[counted]
        return np.append(weights[counted] @ np.square(errors), weights.sum())

    def combine(self, parts: list[Any]) -> Any:
        if len(set(map(len, parts))) > 1:
            parts = [[part[:-1].mean(), part[-1]] for part in parts]
        return np.sum(parts, axis=0)

    def result(self, total: np.ndarray) -> float:
        return float(np.sqrt(total[:-1] / total[-1]).mean()) if total[-1] else math.nan


class MeanAbsoluteError(Keyed, WeightedMean):
    """The mean absolute difference from the labels, over examples and outputs."""

    higher_is_better = False

    def _values(self, predictions: Predictions, labels: np.ndarray) -> np.ndarray:
        return np.abs(np.subtract(*_scores_and_labels(self, predictions, labels))).mean(axis=1)


class _Moments(NamedTuple):
    """Weighted sums over some examples. Each array has a value for each output."""

    examples: int
    weight: float
    origin: np.ndarray  # One of the labels. Measured from it, labels with a large offset keep all their digits.
    mean: np.ndarray  # Of the labels, from `origin`.
    spread: np.ndarray  # The labels' squared distances from their mean.
    error: np.ndarray  # Their squared distances from the predictions.


class R2(Keyed):
    """The coefficient of determination, averaged over the outputs; NaN for fewer than two examples.

    An output whose labels are all equal scores 1 if it is predicted exactly, and otherwise 0.
    """

    higher_is_better = True

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> Any:
        counted = weights != 0
        scores, labels = (rows[counted] for rows in _scores_and_labels(self, predictions, labels))
        weights = weights[counted]
        if not len(weights):
            return None
        shifted = labels - labels[0]
        weight = float(weights.sum())
        mean = weights @ shifted / weight
        spread = weights @ np.square(shifted - mean)
        error = weights @ np.square(scores - labels)
        return _Moments(len(weights), weight, labels[0].copy(), mean, spread, error)

    def combine(self, parts: list[Any]) -> Any:
        moments = [_Moments(*part) for part in parts if part is not None]  # From another worker comes a bare tuple.
        return functools.reduce(_merged, moments) if moments else None

    def result(self, total: Any) -> float:
        if total is None or total.examples < 2 or np.isnan(total.error).any():
            return math.nan
        unexplained = np.divide(total.error, total.spread, out=np.sign(total.error), where=total.spread != 0)
        return float(1 - unexplained.mean())


def _merged(one: _Moments, other: _Moments) -> _Moments:
    """Chan's update of a variance, which never subtracts two large sums of squares."""
    if len(one.mean) != len(other.mean):
        raise DataError(f"R2 scores each output, but one batch has {len(one.mean)} and another {len(other.mean)}.")
    weight = one.weight + other.weight
    gap = (other.origin - one.origin) + (other.mean - one.mean)
    fraction = other.weight / weight
    mean = one.mean + gap * fraction
    spread = one.spread + other.spread + np.square(gap) * one.weight * fraction
    return _Moments(one.examples + other.examples, weight, one.origin, mean, spread, one.error + other.error)


def _scores_and_labels(metric: Keyed, predictions: Predictions, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scores = as_rows(predictions[find_key(metric, predictions, metric.key, ("scores", "logistic"))]).astype(np.float64)
    return scores, labels_like(metric, scores, labels).astype(np.float64)
