"""Metrics of predicted classes, for one label per example, several, or one per token.

Each label counts with its example's weight, and a label of -100 does not count at all. As in scikit-learn, labels that
make one matrix of zeros and ones are multi-label. Only the whole input shows that, so a summary serves both readings.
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
    """The share of labels that are the predicted class, or if multi-label, of examples with all their labels right.

    The prediction may be class ids, a score for each class, or one probability (or `logits`) for class 1. It is NaN if
    no label counts.
    """

    higher_is_better = True

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> Any:
        predicted, actual, weights, width = _counted(self, _classes(self, predictions, labels), labels, weights)
        for classes in (predicted, actual):
            if classes.dtype.kind == "f":  # Any whole number may name a class, but a fraction is a score.
                _ids(self, np.abs(classes), 0)
        is_right = predicted == actual
        width = _multilabel_width(self, predictions, width, predicted, actual)
        all_right = is_right.reshape(-1, width).all(axis=1) @ weights[::width] * width if width else 0
        return width, np.array([is_right @ weights, all_right, weights.sum()])

    def combine(self, parts: list[Any]) -> Any:
        widths, sums = zip(*parts, strict=True)
        return _common(widths), np.sum(sums, axis=0)

    def result(self, total: Any) -> float:
        width, (right, all_right, weight) = total
        return float((all_right if width else right) / weight) if weight else math.nan


@dataclass(frozen=True)
class _Confusion(Keyed):
    """Sums for each class the weights of its true positives, predicted positives and actual positives.

    A summary holds the number of classes that the model scores (0 if unknown), the ids that occurred, their sums, and
    the sums of each label if it may be multi-label.
    """

    higher_is_better = True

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
        predicted, actual, weights, width = _counted(self, _classes(self, predictions, labels), labels, weights)
        count = _class_count(self, predictions, labels)
        predicted = _ids(self, predicted, count)
        actual = _ids(self, actual, count)
        by_label = np.zeros((3, 0))
        if width := _multilabel_width(self, predictions, width, predicted, actual):
            by_label = (np.stack([predicted * actual, predicted, actual]) * weights).reshape(3, -1, width).sum(axis=1)
        ids, places = np.unique([predicted, actual], return_inverse=True)
        predicted, actual = places.reshape(2, len(weights))
        columns = (actual, weights * (predicted == actual)), (predicted, weights), (actual, weights)
        sums = np.stack([np.bincount(place, weight, len(ids)) for place, weight in columns])
        return count, ids, sums, by_label

    def combine(self, parts: list[Any]) -> Any:
        counts, ids, sums, by_label = zip(*parts, strict=True)
        distinct, places = np.unique(np.concatenate(ids), return_inverse=True)
        by_class = np.stack([np.bincount(places, row, len(distinct)) for row in np.hstack(sums)])
        is_multilabel = _common([each.size for each in by_label])
        return max(counts), distinct, by_class, sum(by_label) if is_multilabel else np.zeros((3, 0))

    def result(self, total: Any) -> float:
        count, ids, sums, by_label = total
        if by_label.size:
            sums = by_label
        elif self.average is None and count <= 2 and ids.max(initial=0) <= 1:
            sums = sums[:, ids == 1]
        if self.average == "micro":
            sums = sums.sum(axis=1, keepdims=True)
        true, predicted, actual = sums
        if not true.any():
            return 0.0
        scores = np.divide(true, self._denominator(predicted, actual), out=np.zeros(len(true)), where=true > 0)
        return float(np.average(scores, weights=actual if self.average == "weighted" else None))


class Precision(_Confusion):
    """Of the examples predicted to be of a class, the share that are; 0 if there are none.

    Of two classes it scores class 1, and of more it takes the "macro" mean over those that occur or are predicted.
    If multi-label, it takes the mean over the labels. `average` asks for one of scikit-learn's means in any case.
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
class AUC(Keyed):
    """The exact area under the ROC curve, or with `curve="PR"` the average precision.

    Of more than two classes, it is the mean over those that occur, each against the rest, and if multi-label, over the
    labels. It keeps every score in memory. It is NaN if a score is, or if a class that the curve needs never occurs.
    """

    higher_is_better = True

    curve: Literal["ROC", "PR"] = "ROC"

    def __post_init__(self) -> None:
        if self.curve not in ("ROC", "PR"):
            raise ConfigError(f"AUC's curve must be 'ROC' or 'PR', not {self.curve!r}.", argument="curve")

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> Any:
        key = find_key(self, predictions, self.key, ("logistic", "probabilities", "scores", "logits"))
        scores = _with_class_axis(predictions[key], key, labels)
        count = scores.shape[-1]
        scores = scores.reshape(len(scores), math.prod(scores.shape[1:-1]), count)
        scores, actual, weights, width = _counted(self, scores, labels, weights)
        scores = scores.astype(np.float64)
        if count == 2:  # Two logits rank the examples only by their difference.
            scores = scores[:, 1:] if key == "probabilities" else np.diff(scores)
        elif count > 2 and key == "logits":
            scores = softmax(scores)
        actual = _ids(self, actual, max(count, 2)).astype(np.min_scalar_type(count))
        return _multilabel_width(self, predictions, width, actual), scores, actual, weights

    def combine(self, parts: list[Any]) -> Any:
        widths, *columns = zip(*parts, strict=True)
        return _common(widths), *map(np.concatenate, columns)

    def result(self, total: Any) -> float:
        width, scores, actual, weights = total
        if not len(scores) or np.isnan(scores).any():
            return math.nan
        if scores.shape[1] == 1:
            by_label = (each.reshape(-1, width or 1).T for each in (scores, actual == 1, weights))
            return float(np.mean(list(map(self._area, *by_label))))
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


def _counted(metric: Metric, predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[Any, ...]:
    """Returns the prediction, label and weight of each label that counts. `predicted` is [examples, labels, ...].

    Last comes the labels' width, if they are a matrix without a gap, and otherwise 0.
    """
    actual = labels_like(metric, predicted[..., 0] if predicted.ndim > 2 else predicted, labels)
    if len(actual) != len(weights):
        raise DataError(
            f"{type(metric).__name__} got {len(actual)} rows of labels for {len(weights)} examples. "
            "Keep the labels of tokens in the shape [batch, time]."
        )
    weights = np.broadcast_to(weights[:, None], actual.shape)
    counted = (weights != 0) & (actual != IGNORED_LABEL)
    is_matrix = np.ndim(labels) == 2 and np.array_equal(counted, weights != 0)
    return predicted[counted], actual[counted], weights[counted], actual.shape[1] if is_matrix else 0


def _multilabel_width(metric: Keyed, predictions: Predictions, width: int, *classes: np.ndarray) -> int:
    """Returns the number of labels if a batch may be multi-label, else 0. Tokens' scores have a third axis."""
    names = (metric.key, "probabilities", "logits", "logistic", "scores")
    scores = [values for name, values in predictions.items() if name in names or len(predictions) == 1]
    if width < 2 or any(np.ndim(values) > 2 for values in scores):
        return 0
    return width if all(np.isin(each, (0, 1)).all() for each in classes) else 0


def _common(widths: Sequence[int]) -> int:
    """Batches of several widths hold sequences."""
    return widths[0] if len(set(widths)) == 1 else 0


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
