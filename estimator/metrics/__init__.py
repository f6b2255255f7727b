"""Evaluation metrics whose result does not depend on how the examples were split into batches or among workers.

A metric holds no state, so one object can serve any number of evaluations at once.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from estimator.errors import ConfigError, DataError
from monitors.session import BOOKKEEPING

__all__ = ["AUC", "Accuracy", "Mean", "MeanAbsoluteError", "MeanSquaredError", "Metric", "Precision", "Recall"]

Predictions = Mapping[str, np.ndarray]
PerExample = Callable[[Predictions, np.ndarray], np.ndarray]


class Metric(ABC):
    """Summarizes each batch, combines the summaries, and turns the total into a number."""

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


class _WeightedMean(Metric):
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
class Mean(_WeightedMean):
    """The weighted mean of `fn(predictions, labels)`, which returns one value per example.

    `fn` gets the dict of all predictions or, with `key`, that one array.
    """

    fn: Callable[..., Any]
    key: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ConfigError(f"Mean needs a function of (predictions, labels), not {self.fn!r}.")

    def _values(self, predictions: Predictions, labels: np.ndarray) -> np.ndarray:
        return self.fn(predictions if self.key is None else predictions[_find_key(self, predictions, self.key)], labels)


@dataclass(frozen=True)
class _Keyed(Metric):
    key: str | None = None  # The prediction to read. By default, the first of the usual names that the model has.


class Accuracy(_Keyed, _WeightedMean):
    """The share of examples whose predicted class is the label.

    The prediction may be class ids, a score for each class, or one probability (or `logits`) for class 1.
    """

    def _values(self, predictions: Predictions, labels: np.ndarray) -> np.ndarray:
        return np.equal(*_classes_and_labels(self, predictions, self.key, labels)).mean(axis=1)


class MeanSquaredError(_Keyed, _WeightedMean):
    """The mean squared difference from the labels, over examples and outputs."""

    def _values(self, predictions: Predictions, labels: np.ndarray) -> np.ndarray:
        return np.square(_errors(self, predictions, self.key, labels)).mean(axis=1)


class MeanAbsoluteError(_Keyed, _WeightedMean):
    """The mean absolute difference from the labels, over examples and outputs."""

    def _values(self, predictions: Predictions, labels: np.ndarray) -> np.ndarray:
        return np.abs(_errors(self, predictions, self.key, labels)).mean(axis=1)


class _Confusion(_Keyed):
    """Sums the weights of true positives, predicted positives and actual positives."""

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        # One batch of ids can hold only 0 and 1 by chance; the width of the scores tells for certain.
        if self.key is None and "probabilities" in predictions:
            _check_two_classes(self, _rows(predictions["probabilities"]))
        predicted, actual = (_positives(self, ids) for ids in _classes_and_labels(self, predictions, self.key, labels))
        return np.array([weights[predicted & actual].sum(), weights[predicted].sum(), weights[actual].sum()])


class Precision(_Confusion):
    """Of the examples predicted to be class 1, the share that are; 0 if there are none. For two classes only."""

    def result(self, total: np.ndarray) -> float:
        return float(total[0] / total[1]) if total[1] else 0.0


class Recall(_Confusion):
    """Of the examples of class 1, the share predicted to be; 0 if there are none. For two classes only."""

    def result(self, total: np.ndarray) -> float:
        return float(total[0] / total[2]) if total[2] else 0.0


@dataclass(frozen=True)
class AUC(Metric):
    """The exact area under the ROC curve, or with `curve="PR"` the average precision. For two classes only.

    It keeps 17 bytes for each example. It is NaN if a score is, or if a class that the curve needs never occurs.
    """

    key: str | None = None
    curve: Literal["ROC", "PR"] = "ROC"

    def __post_init__(self) -> None:
        if self.curve not in ("ROC", "PR"):
            raise ConfigError(f"AUC's curve must be 'ROC' or 'PR', not {self.curve!r}.")

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        key = _find_key(self, predictions, self.key, ("logistic", "probabilities", "scores", "logits"))
        scores = _rows(predictions[key]).astype(np.float64)
        _check_two_classes(self, scores)
        if scores.shape[1] == 2:  # Two logits rank the examples only by their difference.
            scores = scores[:, 1:] if key == "probabilities" else np.diff(scores)
        positive, counted = _positives(self, _labels_like(self, scores, labels)), weights != 0
        return scores[counted, 0], positive[counted], weights[counted]

    def combine(self, parts: list[Any]) -> tuple[np.ndarray, ...]:
        return tuple(np.concatenate(column) for column in zip(*parts, strict=True))

    def result(self, total: Sequence[np.ndarray]) -> float:
        scores, positive, weights = total
        if np.isnan(scores).any() or not positive.any() or (self.curve == "ROC" and positive.all()):
            return math.nan
        _, threshold = np.unique(-scores, return_inverse=True)  # Highest first; tied scores share one.
        positives, negatives = np.bincount(threshold, weights * positive), np.bincount(threshold, weights * ~positive)
        true_positives = positives.cumsum()
        if self.curve == "PR":
            return float(positives @ (true_positives / (true_positives + negatives.cumsum())) / true_positives[-1])
        return float(negatives @ (true_positives - positives / 2) / (true_positives[-1] * negatives.sum()))


_BY_NAME: dict[str, Metric] = {
    "accuracy": Accuracy(),
    "precision": Precision(),
    "recall": Recall(),
    "auc": AUC(),
    "mse": MeanSquaredError(),
    "mae": MeanAbsoluteError(),
}


def resolve(metrics: Sequence[str] | Mapping[str, Metric | str | PerExample] | None) -> dict[str, Metric]:
    """Turns a list of built-in names, or a dict of metrics, names and per-example functions, into named metrics."""
    if metrics is None:
        return {}
    if isinstance(metrics, Mapping):
        if taken := [name for name in ("loss", *BOOKKEEPING) if name in metrics]:
            raise ConfigError(f"Every evaluation reports {taken[0]!r} itself. Give this metric another name.")
        return {name: _resolve_one(metric) for name, metric in metrics.items()}
    names = [metrics] if isinstance(metrics, str) else metrics
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"metrics must be a list of names or a dict such as {{'auc': AUC()}}, not {metrics!r}.")
    return {name: _resolve_one(name) for name in names}


def _resolve_one(metric: Metric | str | PerExample) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, str) and metric in _BY_NAME:
        return _BY_NAME[metric]
    if isinstance(metric, type):
        raise ConfigError(f"A metric must be an object, not a class: write {metric.__name__}().")
    if callable(metric):
        return Mean(metric)
    raise ConfigError(f"{metric!r} is not a metric. Give a Metric, a function or one of {', '.join(_BY_NAME)}.")


def _find_key(metric: Metric, predictions: Predictions, key: str | None, defaults: Sequence[str] = ()) -> str:
    """Returns `key` if given, else the first default that the model predicts, else the model's only prediction."""
    wanted = defaults if key is None else [key]
    for name in wanted:
        if name in predictions:
            return name
    if key is None and len(predictions) == 1:
        return next(iter(predictions))
    raise ConfigError(
        f"{type(metric).__name__} reads the prediction {' or '.join(map(repr, wanted))}, but the model's predictions "
        f"are {list(predictions)}. Choose one with key=."
    )


def _rows(values: np.ndarray) -> np.ndarray:
    """Returns one row per example, so that [n] and [n, 1] are the same thing and never broadcast."""
    array = np.atleast_1d(values)
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _labels_like(metric: Metric, predicted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if labels is None:
        raise DataError(f"{type(metric).__name__} needs labels, but the input has none.")
    rows = _rows(labels)
    if rows.shape != predicted.shape:
        raise DataError(
            f"{type(metric).__name__} needs one label for each predicted value or class, shape {predicted.shape}, "
            f"but the labels have shape {np.shape(labels)}. Give classes as ids, not one-hot."
        )
    if rows.dtype == object:  # As pandas hands over text and nullable numbers.
        rows = np.array(rows.tolist()).reshape(rows.shape)
    if (rows.dtype.kind in "SU") != (predicted.dtype.kind in "SUO"):
        raise DataError(
            f"{type(metric).__name__} cannot compare {predicted.dtype} predictions with {rows.dtype} labels. "
            "Give classes as integer ids."
        )
    return rows


def _errors(metric: Metric, predictions: Predictions, key: str | None, labels: np.ndarray) -> np.ndarray:
    predicted = _rows(predictions[_find_key(metric, predictions, key, ("scores", "logistic"))]).astype(np.float64)
    return predicted - _labels_like(metric, predicted, labels)


def _classes_and_labels(
    metric: Metric, predictions: Predictions, key: str | None, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    key = _find_key(metric, predictions, key, ("classes", "probabilities", "logistic", "logits"))
    values = np.asarray(predictions[key])
    if key == "classes" or values.dtype.kind != "f":
        classes = values
    elif values.ndim > 1 and values.shape[-1] > 1:
        classes = values.argmax(axis=-1)
    elif key == "logits":
        classes = values > 0
    elif ((values < 0) | (values > 1)).any():
        raise ConfigError(
            f"{type(metric).__name__} takes {key!r} for the probability of class 1, but it ranges from "
            f"{values.min():g} to {values.max():g}. Predict integer 'classes' too, or name it 'logits' if it is."
        )
    else:
        classes = values > 0.5
    classes = _rows(classes)
    return classes, _labels_like(metric, classes, labels)


def _check_two_classes(metric: Metric, scores: np.ndarray) -> None:
    if scores.shape[1] > 2:
        raise ConfigError(f"{type(metric).__name__} is for two classes, but the model predicts {scores.shape[1]}.")


def _positives(metric: Metric, ids: np.ndarray) -> np.ndarray:
    if ids.shape[1] != 1 or not ((ids == 0) | (ids == 1)).all():
        raise DataError(
            f"{type(metric).__name__} is for two classes, with a single 0 or 1 for each example, "
            f"but got {ids.shape[1]} for each, with values such as {np.unique(ids)[:10].tolist()}."
        )
    return ids[:, 0] == 1
