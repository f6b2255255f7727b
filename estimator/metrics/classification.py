"""Metrics of predicted classes, for one label per example or one per token.

Each label counts with its example's weight, and a label of -100 does not count at all.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from estimator.errors import ConfigError, DataError
from estimator.metrics.base import Keyed, Metric
from estimator.metrics.predictions import Predictions, as_rows, find_key, labels_like

IGNORED_LABEL = -100  # PyTorch's and Hugging Face's mark for padding and prompts.


class Accuracy(Keyed):
    """The share of labels that are the predicted class; NaN if none counts.

    The prediction may be class ids, a score for each class, or one probability (or `logits`) for class 1.
    """

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        predicted, actual, weights = _counted(self, _classes(self, predictions, labels), labels, weights)
        return np.array([weights[predicted == actual].sum(), weights.sum()])

    def result(self, total: np.ndarray) -> float:
        return float(total[0] / total[1]) if total[1] else math.nan


@dataclass(frozen=True)
class _Confusion(Keyed):
    """Sums for each class the weights of its true positives, predicted positives and actual positives.

    A summary holds the number of classes that the model scores (0 if unknown), the ids that occurred, and their sums.
    """

    _: KW_ONLY
    average: Literal["macro", "weighted", "micro"] | None = None

    def __post_init__(self) -> None:
        if self.average not in (None, "macro", "weighted", "micro"):
            raise ConfigError(
                f"{type(self).__name__}'s average must be 'macro', 'weighted', 'micro' or None, not {self.average!r}.",
                argument="average",
            )

    @abstractmethod
    def _denominator(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Returns what the true positives are a share of."""

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> Any:
        predicted, actual, weights = _counted(self, _classes(self, predictions, labels), labels, weights)
        count = _class_count(self, predictions, labels)
        predicted = _ids(self, predicted, count)
        actual = _ids(self, actual, count)
        ids, places = np.unique([predicted, actual], return_inverse=True)
        predicted, actual = places.reshape(2, len(weights))
        columns = (actual, weights * (predicted == actual)), (predicted, weights), (actual, weights)
        sums = np.stack([np.bincount(place, weight, len(ids)) for place, weight in columns])
        return count, ids, sums

    def combine(self, parts: list[Any]) -> Any:
        counts, ids, sums = zip(*parts, strict=True)
        distinct, places = np.unique(np.concatenate(ids), return_inverse=True)
        return max(counts), distinct, np.stack([np.bincount(places, row, len(distinct)) for row in np.hstack(sums)])

    def result(self, total: Any) -> float:
        count, ids, sums = total
        if self.average == "micro":
            sums = sums.sum(axis=1, keepdims=True)
        elif self.average is None and count <= 2 and ids.max(initial=0) <= 1:
            sums = sums[:, ids == 1]
        true, predicted, actual = sums
        if not true.any():
            return 0.0
        scores = np.divide(true, self._denominator(predicted, actual), out=np.zeros(len(true)), where=true > 0)
        return float(np.average(scores, weights=actual if self.average == "weighted" else None))


class Precision(_Confusion):
    """Of the examples predicted to be of a class, the share that are; 0 if there are none.

    Of two classes it scores class 1, and of more it takes the "macro" mean over those that occur or are predicted.
    `average` asks for one of scikit-learn's means, whatever the number of classes.
    """

    def _denominator(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return predicted


class Recall(_Confusion):
    """Of the examples of a class, the share predicted to be; 0 if there are none. Averaged as Precision is."""

    def _denominator(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return actual


class F1(_Confusion):
    """The harmonic mean of a class's precision and recall. Averaged as Precision is."""

    def _denominator(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return (predicted + actual) / 2


@dataclass(frozen=True)
class AUC(Metric):
    """The exact area under the ROC curve, or with `curve="PR"` the average precision.

    Of more than two classes, it is the mean over those that occur, each against the rest. It keeps every score in
    memory. It is NaN if a score is, or if a class that the curve needs never occurs.
    """

    key: str | None = None
    curve: Literal["ROC", "PR"] = "ROC"

    def __post_init__(self) -> None:
        if self.curve not in ("ROC", "PR"):
            raise ConfigError(f"AUC's curve must be 'ROC' or 'PR', not {self.curve!r}.", argument="curve")

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        key = find_key(self, predictions, self.key, ("logistic", "probabilities", "scores", "logits"))
        scores = _with_class_axis(predictions[key], key, labels)
        count = scores.shape[-1]
        scores = scores.reshape(len(scores), math.prod(scores.shape[1:-1]), count)
        scores, actual, weights = _counted(self, scores, labels, weights)
        scores = scores.astype(np.float64)
        if count == 2:  # Two logits rank the examples only by their difference.
            scores = scores[:, 1:] if key == "probabilities" else np.diff(scores)
        elif count > 2 and key == "logits":
            scores = softmax(scores)
        return scores, _ids(self, actual, max(count, 2)).astype(np.min_scalar_type(count)), weights

    def combine(self, parts: list[Any]) -> tuple[np.ndarray, ...]:
        return tuple(np.concatenate(column) for column in zip(*parts, strict=True))

    def result(self, total: Sequence[np.ndarray]) -> float:
        scores, actual, weights = total
        if not len(scores) or np.isnan(scores).any():
            return math.nan
        if scores.shape[1] == 1:
            return self._area(scores[:, 0], actual == 1, weights)
        if scores.min() < 0 or scores.max() > 1:  # Logits under another name.
            scores = softmax(scores)
        return float(np.mean([self._area(scores[:, each], actual == each, weights) for each in np.unique(actual)]))

    def _area(self, scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> float:
        if not positive.any() or (self.curve == "ROC" and positive.all()):
            return math.nan
        _, threshold = np.unique(-scores, return_inverse=True)  # Highest first; tied scores share one.
        positives = np.bincount(threshold, weights * positive)
        negatives = np.bincount(threshold, weights * ~positive)
        true_positives = positives.cumsum()
        if self.curve == "PR":
            return float(positives @ (true_positives / (true_positives + negatives.cumsum())) / true_positives[-1])
        return float(negatives @ (true_positives - positives / 2) / (true_positives[-1] * negatives.sum()))


def softmax(logits: np.ndarray) -> np.ndarray:
    """Returns the probabilities of the classes along the last axis."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def _with_class_axis(values: np.ndarray, key: str, labels: np.ndarray) -> np.ndarray:
    """Returns scores whose last axis runs over the classes, or has length 1 for the score of class 1 alone."""
    values = np.atleast_1d(values)
    return values[..., None] if values.ndim == 1 or (key == "logistic" and values.shape == np.shape(labels)) else values


def _class_key(metric: Keyed, predictions: Predictions) -> str:
    return find_key(metric, predictions, metric.key, ("classes", "probabilities", "logistic", "logits"))


def _classes(metric: Keyed, predictions: Predictions, labels: np.ndarray) -> np.ndarray:
    """Returns the predicted classes, in one row per example."""
    key = _class_key(metric, predictions)
    values = np.asarray(predictions[key])
    if key == "classes" or values.dtype.kind != "f":
        return as_rows(values)
    values = _with_class_axis(values, key, labels)
    if values.shape[-1] > 1:
        return as_rows(values.argmax(axis=-1))
    if key != "logits" and ((values < 0) | (values > 1)).any():
        raise ConfigError(
            f"{type(metric).__name__} takes {key!r} for the probability of class 1, but it ranges from "
            f"{values.min():g} to {values.max():g}. Predict integer 'classes' too, or name it 'logits' if it is."
        )
    return as_rows(values > (0 if key == "logits" else 0.5))


def _class_count(metric: Keyed, predictions: Predictions, labels: np.ndarray) -> int:
    """Returns the number of classes that the model scores, or 0. Ids do not tell: they can be 0 and 1 by chance."""
    key = _class_key(metric, predictions)
    for name in ("probabilities", "logits") if key == "classes" else (key,):
        if name in predictions and (scores := np.asarray(predictions[name])).dtype.kind == "f":
            scores = _with_class_axis(scores, name, labels)
            if math.prod(scores.shape[:-1]) == np.size(labels):
                return max(scores.shape[-1], 2)
    return 0


def _counted(metric: Metric, predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the prediction, label and weight of each label that counts. `predicted` is [examples, labels, ...]."""
    actual = labels_like(metric, predicted[..., 0] if predicted.ndim > 2 else predicted, labels)
    if len(actual) != len(weights):
        raise DataError(
            f"{type(metric).__name__} got {len(actual)} rows of labels for {len(weights)} examples. "
            "Keep the labels of tokens in the shape [batch, time]."
        )
    weights = np.broadcast_to(weights[:, None], actual.shape)
    counted = (weights != 0) & (actual != IGNORED_LABEL)
    return predicted[counted], actual[counted], weights[counted]


def _ids(metric: Metric, classes: np.ndarray, count: int) -> np.ndarray:
    """Checks that `classes` are whole numbers from 0, and below `count` unless that is 0."""
    wrong = classes
    if classes.dtype.kind in "biuf":
        numbers = classes.astype(np.float64)
        wrong = classes[~((numbers >= 0) & (numbers < (count or math.inf)) & (numbers == numbers.round()))]
    if wrong.size:
        raise DataError(
            f"{type(metric).__name__} needs classes as ids from 0{f' to {count - 1}' if count else ''}, but got "
            f"{np.unique(wrong)[:10].tolist()}. To leave a label out, make it {IGNORED_LABEL}."
        )
    return classes.astype(np.int64)
