"""What a model must beat: always predicting the evaluated rows' commonest class, or their mean."""

from typing import Any

import numpy as np

from estimator.metrics.charts import Chart
from estimator.metrics.predictions import Predictions
from estimator.metrics.regression import R2

BASELINE = "baseline"


class MajorityBaseline(Chart):
    """The commonest class with its accuracy, and the loss of predicting each class's share as its probability."""

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        are_ids = np.shape(labels) == weights.shape and labels.dtype.kind == "i"  # A subclass may encode otherwise.
        count = len(self.classes)
        return np.bincount(labels, weights, count) if are_ids else np.zeros(count)

    def result(self, total: np.ndarray) -> Any:
        if not total.any():
            return None
        shares = total[total > 0] / total.sum()
        scores = {"loss": abs(float(shares @ np.log(shares))), "accuracy": float(shares.max())}
        return {"predicts": self.classes[int(total.argmax())], "scores": scores}


class MeanBaseline(Chart):
    """The mean with its RMSE, and under "model" the model's own RMSE and R²."""

    def summarize(self, predictions: Predictions, labels: np.ndarray, weights: np.ndarray) -> Any:
        has_scores = "scores" in predictions and np.shape(predictions["scores"]) == np.shape(labels)
        return R2().summarize(predictions, labels, weights) if has_scores else None  # A subclass may have none.

    def combine(self, parts: list[Any]) -> Any:
        return R2().combine(parts)

    def result(self, total: Any) -> Any:
        if total is None:
            return None
        ours, theirs = (float(np.sqrt(squares / total.weight).mean()) for squares in (total.error, total.spread))
        mean = f"the mean, {(total.origin + total.mean)[0]:.6g}" if len(total.mean) == 1 else "the means"
        return {"predicts": mean, "scores": {"rmse": theirs}, "model": {"rmse": ours, "r2": R2().result(total)}}
