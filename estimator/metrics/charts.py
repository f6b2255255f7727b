"""The results of an evaluation that are not scalars: a confusion matrix, and precision-recall curves.

Both are Metrics whose summaries add up, so they come from the same pass as the rest and ignore batch boundaries.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from estimator.metrics.base import Metric
from estimator.metrics.predictions import Predictions

CONFUSION = "confusion matrix"
PR_CURVES = "precision-recall curves"

_MAX_CLASSES = 30  # Nobody reads a larger matrix, and its cost grows with the square.
_THRESHOLDS = 201


class Results(dict[str, Any]):
    """An evaluation's numbers by name. Charts stay out of the dict, in `charts`."""

    charts: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Chart(Metric):
    """Reads `probabilities`, and labels that index `classes`. Its result is None without probabilities."""

    classes: Sequence[str]


class ConfusionMatrix(Chart):
    """The weight of the examples of each class (rows) that were predicted as each class (columns)."""

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        count = len(self.classes)
        if not _has_probabilities(predictions, labels, count):
            return np.zeros(count * count)
        predicted = predictions["classes"] if "classes" in predictions else predictions["probabilities"].argmax(axis=1)
        return np.bincount(labels * count + predicted, weights, count * count)

    def result(self, total: np.ndarray) -> Any:
        counts = total.reshape(len(self.classes), -1).tolist()
        return {"classes": list(self.classes), "counts": counts} if total.any() else None


class PrecisionRecallCurves(Chart):
    """A curve for each class against the rest, or of two classes for the second, in TensorBoard's layout."""

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        count = len(self.classes)
        shape = count, 2, _THRESHOLDS  # The class, whether the example belongs to it, the highest threshold it meets.
        if not _has_probabilities(predictions, labels, count):
            return np.zeros(shape)
        ids = np.arange(count)
        scores = np.nan_to_num(predictions["probabilities"].astype(np.float64)).clip(0, 1)
        cells = (ids * 2 + (labels[:, None] == ids)) * _THRESHOLDS + (scores * (_THRESHOLDS - 1)).astype(np.int64)
        return np.bincount(cells.ravel(), weights.repeat(count), np.prod(shape)).reshape(shape)

    def result(self, total: np.ndarray) -> Any:
        curves = {}
        first = 1 if len(self.classes) == 2 else 0
        at_or_above = total[..., ::-1].cumsum(axis=2)[..., ::-1]
        for name, (false, true) in zip(self.classes[first:], at_or_above[first:], strict=True):
            if true[0]:
                precision = np.divide(true, true + false, out=np.zeros(_THRESHOLDS), where=true > 0)
                curves[name] = np.stack([true, false, false[0] - false, true[0] - true, precision, true / true[0]])
        return curves or None


def class_names(classes: Sequence[Any]) -> list[str]:
    return [each.decode(errors="backslashreplace") if isinstance(each, bytes) else str(each) for each in classes]


def for_classes(classes: Sequence[Any]) -> dict[str, Metric]:
    if not 2 <= len(classes) <= _MAX_CLASSES:
        return {}
    names = class_names(classes)
    return {CONFUSION: ConfusionMatrix(names), PR_CURVES: PrecisionRecallCurves(names)}


def set_apart(values: Mapping[str, Any], metrics: Mapping[str, object]) -> Results:
    results = Results({name: value for name, value in values.items() if not isinstance(metrics.get(name), Chart)})
    results.charts = {name: value for name, value in values.items() if name not in results and value is not None}
    return results


def charts_of(results: Mapping[str, Any]) -> Mapping[str, Any]:
    return results.charts if isinstance(results, Results) else {}


def _has_probabilities(predictions: Predictions, labels: np.ndarray, count: int) -> bool:
    """A subclass of a classifier may have changed what it predicts, and must still be able to evaluate."""
    return np.ndim(labels) == 1 and np.shape(predictions.get("probabilities", ())) == (len(labels), count)
