"""A decision threshold: the probability of the second of two classes above which that class is predicted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from estimator.errors import ConfigError, DataError
from estimator.metrics.base import Metric
from estimator.metrics.predictions import Predictions


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(len(part)), where=whole > 0)


def _f1(true: np.ndarray, errors: np.ndarray) -> np.ndarray:
    return _share(2 * true, 2 * true + errors)


# Each takes the true and false positives, and the false and true negatives, at every threshold.
CRITERIA: dict[str, Callable[..., np.ndarray]] = {
    "accuracy": lambda tp, fp, fn, tn: _share(tp + tn, tp + fp + fn + tn),
    "balanced_accuracy": lambda tp, fp, fn, tn: (_share(tp, tp + fn) + _share(tn, tn + fp)) / 2,
    "f1": lambda tp, fp, fn, tn: _f1(tp, fp + fn),
    "macro_f1": lambda tp, fp, fn, tn: (_f1(tp, fp + fn) + _f1(tn, fp + fn)) / 2,
    "precision": lambda tp, fp, fn, tn: _share(tp, tp + fp),
    "recall": lambda tp, fp, fn, tn: _share(tp, tp + fn),
}


def with_threshold(predictions: Mapping[str, Any], threshold: float | None) -> Mapping[str, Any]:
    """Returns the predictions with the `classes` that `threshold` gives. None leaves them as they are."""
    if threshold is None:
        return predictions
    return {**predictions, "classes": (_positive(predictions) > threshold).astype(np.int64)}


@dataclass(frozen=True)
class BestThreshold(Metric):
    """The threshold that maximises one of `CRITERIA`. It lies midway between two examples' probabilities.

    Of equally good ones it is the most accurate, and then the nearest to 0.5.
    """

    criterion: str

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        return _positive(predictions), np.ravel(labels) == 1, weights

    def combine(self, parts: list[Any]) -> tuple[np.ndarray, ...]:
        return tuple(np.concatenate(column) for column in zip(*parts, strict=True))

    def result(self, total: Sequence[np.ndarray]) -> float:
        scores, is_positive, weights = (column[total[2] > 0] for column in total)
        if is_positive.all() or not is_positive.any():
            raise DataError(
                f"threshold={self.criterion!r} cannot be chosen, as the held-out rows have only one of the two "
                "classes. Validate on rows of both, or give a number."
            )
        if np.isnan(scores).any():  # Training has diverged, which NanLoss reports.
            return 0.5
        distinct, places = np.unique(scores, return_inverse=True)
        edges = np.concatenate([[0], distinct, [1]])
        candidates = (edges[:-1] + edges[1:]) / 2
        below = np.searchsorted(distinct, candidates, side="right")
        fn, tn = (
            np.append(0, np.bincount(places, weights * each).cumsum())[below] for each in (is_positive, ~is_positive)
        )
        counts = fn[-1] - fn, tn[-1] - tn, fn, tn
        quality = [CRITERIA[name](*counts).round(12) for name in ("accuracy", self.criterion)]
        return float(candidates[np.lexsort([-np.abs(candidates - 0.5), *quality])[-1]])


def _positive(predictions: Mapping[str, Any]) -> np.ndarray:
    if np.shape(predictions.get("probabilities", ()))[1:] != (2,):
        raise ConfigError("A threshold needs the model to predict `probabilities` of two classes. Leave it out.")
    return np.asarray(predictions["probabilities"])[:, 1].astype(np.float64)
