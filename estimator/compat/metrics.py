"""tf.metrics, as functions of a whole evaluation's labels and predictions, and what the canned models report."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from estimator.compat.unsupported import missing_from
from estimator.metrics import Metric

Result = tuple[np.float32, np.float32]  # In place of TensorFlow's value and update operation.

_EPSILON = 1e-6  # TensorFlow's, which shows in the ends of a curve.


@dataclasses.dataclass(frozen=True)
class Collected(Metric):
    """Keeps the prediction `key`, the labels and the weights, and gives them to `function` at the end."""

    function: Callable[[Any, Any, Any], Any]
    key: str

    def summarize(self, predictions: Any, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        return labels, np.array(predictions[self.key]), weights

    def combine(self, parts: list[Any]) -> tuple[np.ndarray, ...]:
        return tuple(np.concatenate(column) for column in zip(*parts, strict=True))

    def result(self, total: Any) -> float:
        value = self.function(*total)
        return float(value[0] if isinstance(value, tuple) else value)


def mean(values: Any, weights: Any = None, name: str | None = None) -> Result:
    rows = _rows(values).astype(np.float64).mean(axis=1)
    weights = np.ones(len(rows)) if weights is None else np.broadcast_to(np.ravel(weights), rows.shape)
    return _result(rows @ weights / weights.sum() if weights.any() else 0)


def accuracy(labels: Any, predictions: Any, weights: Any = None, name: str | None = None) -> Result:
    return mean(np.equal(*_paired(labels, predictions)), weights)


def precision(labels: Any, predictions: Any, weights: Any = None, name: str | None = None) -> Result:
    labels, predictions = _paired(labels, predictions)
    predicted = mean(predictions != 0, weights)[0]
    return _result(predicted and mean((labels != 0) & (predictions != 0), weights)[0] / predicted)


def recall(labels: Any, predictions: Any, weights: Any = None, name: str | None = None) -> Result:
    return precision(predictions, labels, weights)


def mean_absolute_error(labels: Any, predictions: Any, weights: Any = None, name: str | None = None) -> Result:
    return mean(np.abs(np.subtract(*_paired(labels, predictions))), weights)


def mean_squared_error(labels: Any, predictions: Any, weights: Any = None, name: str | None = None) -> Result:
    return mean(np.square(np.subtract(*_paired(labels, predictions))), weights)


def root_mean_squared_error(labels: Any, predictions: Any, weights: Any = None, name: str | None = None) -> Result:
    return _result(np.sqrt(mean_squared_error(labels, predictions, weights)[0]))


def auc(
    labels: Any,
    predictions: Any,
    weights: Any = None,
    num_thresholds: int = 200,
    *,
    curve: str = "ROC",
    name: Any = None,
) -> Result:
    """The area by the trapezoidal rule over evenly spaced thresholds, and so not quite our exact AUC."""
    labels, scores = _paired(labels, predictions)
    weights = np.broadcast_to(1.0 if weights is None else np.reshape(weights, (-1, 1)), scores.shape).ravel()
    thresholds = np.linspace(0, 1, num_thresholds).astype(np.float32)
    thresholds[[0, -1]] = -1, 2
    exceeded = thresholds.searchsorted(scores.ravel())
    true, false = (
        np.bincount(exceeded, weights * (labels.ravel().astype(bool) == side), num_thresholds + 1)[:0:-1].cumsum()[::-1]
        for side in (True, False)
    )
    recalls = (true + _EPSILON) / (true[0] + _EPSILON)
    x, y = (
        (false / (false[0] + _EPSILON), recalls)
        if curve == "ROC"
        else (recalls, (true + _EPSILON) / (true + false + _EPSILON))
    )
    return _result(-np.diff(x) @ (y[:-1] + y[1:]) / 2)


def _rows(values: Any) -> np.ndarray:
    values = np.atleast_1d(values)
    return values.reshape(len(values), -1)


def _paired(labels: Any, predictions: Any) -> tuple[np.ndarray, np.ndarray]:
    labels, predictions = _rows(labels), _rows(predictions)
    if labels.shape != predictions.shape:
        raise ValueError(
            f"A metric got labels of shape {labels.shape} and predictions of shape {predictions.shape}. "
            "Choose another prediction_key."
        )
    return labels, predictions


def _result(value: Any) -> Result:
    return np.float32(value), np.float32(value)


__getattr__ = missing_from("tf.metrics")
