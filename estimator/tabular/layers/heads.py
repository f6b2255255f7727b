"""A head turns logits into predictions, a loss and its gradient, and chooses the default metrics."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator.metrics import AUC, Accuracy, Mean, Metric, Precision, Recall
from estimator.tabular.layers import log_softmax, numpy_for, sigmoid, softplus
from estimator.tabular.preprocessing.targets import Scores, Target

# Smaller probabilities change no gradient, but lead to denormal numbers, on which arithmetic is many times slower.
_MIN_LOG_PROBABILITY = -40.0


class Head(ABC):
    """Logits have shape [examples, `units`]. Labels are class ids, or numbers in the shape of `scores`."""

    def __init__(self, units: int) -> None:
        self.units = units

    @abstractmethod
    def predictions(self, logits: Any) -> dict[str, Any]: ...

    @abstractmethod
    def loss(self, predictions: Mapping[str, Any], labels: np.ndarray) -> Any:
        """Returns one loss per example."""

    @abstractmethod
    def differentiate(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns each example's loss, and overwrites its logits with the gradient of that loss."""

    def metrics(self) -> dict[str, Metric]:
        return {}


class BinaryHead(Head):
    """Sigmoid cross-entropy on a single logit, that of class 1."""

    def predictions(self, logits: Any) -> dict[str, Any]:
        logistic = sigmoid(logits)
        return {
            "logits": logits,
            "logistic": logistic,
            "probabilities": numpy_for(logits).concatenate([sigmoid(-logits), logistic], axis=1),
            "classes": (logits[:, 0] > 0).astype(np.int64),
        }

    def loss(self, predictions: Mapping[str, Any], labels: np.ndarray) -> Any:
        return softplus(predictions["logits"][:, 0] * _signs(labels))

    def differentiate(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        signs = _signs(labels)
        errors = logits[:, 0] * signs
        logits[:, 0] = sigmoid(np.maximum(errors, _MIN_LOG_PROBABILITY)) * signs
        return softplus(errors)

    def metrics(self) -> dict[str, Metric]:
        label_mean = Mean(lambda predictions, labels: labels)
        return {
            "accuracy": Accuracy(),
            "auc": AUC("logits"),  # Confident probabilities round to the same float32, and would count as ties.
            "auc_precision_recall": AUC("logits", curve="PR"),
            "accuracy/baseline_label_mean": label_mean,
            "accuracy/threshold_0.500000_mean": Accuracy(),
            "labels/actual_label_mean": label_mean,
            "labels/prediction_mean": Mean(lambda logistic, labels: logistic, key="logistic"),
            "precision/positive_threshold_0.500000_mean": Precision(),
            "recall/positive_threshold_0.500000_mean": Recall(),
        }


class MultiClassHead(Head):
    """Softmax cross-entropy, with one logit for each class."""

    def predictions(self, logits: Any) -> dict[str, Any]:
        xp = numpy_for(logits)
        return {"logits": logits, "probabilities": xp.exp(log_softmax(logits)), "classes": xp.argmax(logits, axis=1)}

    def loss(self, predictions: Mapping[str, Any], labels: np.ndarray) -> Any:
        return -log_softmax(predictions["logits"])[np.arange(len(labels)), labels]

    def differentiate(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        target = np.arange(len(labels)), labels
        logits -= logits.max(axis=1, keepdims=True)
        target_logits = logits[target]
        np.exp(np.maximum(logits, _MIN_LOG_PROBABILITY, out=logits), out=logits)
        totals = logits.sum(axis=1)
        logits /= totals[:, None]
        logits[target] -= 1
        return np.log(totals) - target_logits

    def metrics(self) -> dict[str, Metric]:
        return {"accuracy": Accuracy()}


class RegressionHead(Head):
    """Squared error, not halved, and averaged over the outputs. A score is `offset + scale * logit`."""

    def __init__(self, units: int, offset: np.ndarray, scale: np.ndarray) -> None:
        super().__init__(units)
        self.offset = offset
        self.scale = scale

    def predictions(self, logits: Any) -> dict[str, Any]:
        scores = logits * self.scale + self.offset
        return {"scores": scores[:, 0] if self.units == 1 else scores}

    def loss(self, predictions: Mapping[str, Any], labels: np.ndarray) -> Any:
        return ((predictions["scores"] - labels) ** 2).reshape(-1, self.units).mean(axis=1)

    def differentiate(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        logits *= self.scale
        logits -= labels.reshape(logits.shape) - self.offset
        losses = np.square(logits).mean(axis=1)
        logits *= self.scale * (2 / self.units)
        return losses


class StandardizedHead(RegressionHead):
    """Reports scores and loss in the labels' units, in float64, but gives the gradients of standardized labels.

    The optimizer thus sees the same problem whatever the labels' unit, and each output counts alike.
    """

    def __init__(self, units: int, offset: np.ndarray, scale: np.ndarray) -> None:
        super().__init__(units, offset, scale)
        self._loss_unit = scale**2

    def predictions(self, logits: Any) -> dict[str, Any]:
        is_traced = not isinstance(logits, np.ndarray)
        return super().predictions(_gradient_divider()(logits, self._loss_unit) if is_traced else logits)

    def differentiate(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        errors = logits - (labels.reshape(logits.shape) - self.offset) / self.scale
        logits[...] = errors * (2 / self.units)
        return np.square(errors * self.scale).mean(axis=1)

    def calibrate(self, loss: Callable[[Any, np.ndarray], Any]) -> None:
        """Measures what an error of one `scale` costs under a subclass's loss, which need not grow as its square."""
        shape = (-1,) if self.units == 1 else (-1, self.units)
        labels = np.tile(self.offset, (self.units, 1))
        errors = np.eye(self.units) * self.scale
        try:
            with np.errstate(all="ignore"):
                below, at, above = (
                    np.reshape(loss({"scores": (labels + sign * errors).reshape(shape)}, labels.reshape(shape)), -1)
                    for sign in (-1, 0, 1)
                )
                unit = ((below + above) / 2 - at) * self.units
        except KeyError:  # The loss reads predictions of the subclass's own.
            return
        self._loss_unit = np.where(np.isfinite(unit) & (unit > 0), unit, self.scale**2)


def head_for(target: Target) -> Head:
    if isinstance(target, Scores):
        return (StandardizedHead if target.standardized else RegressionHead)(target.units, target.offset, target.scale)
    return BinaryHead(1) if len(target.keys) == 2 else MultiClassHead(len(target.keys))


@functools.cache
def _gradient_divider() -> Callable[[Any, np.ndarray], Any]:
    """Returns an identity function whose gradient autograd divides by its second argument."""
    from autograd.extend import defvjp, primitive

    identity = primitive(lambda value, divisor: value)
    defvjp(identity, lambda result, value, divisor: lambda delta: delta / divisor)
    return identity


def _signs(labels: np.ndarray) -> np.ndarray:
    """Returns the factor that turns the logit of class 1 into that of the wrong class."""
    return (1 - 2 * labels).astype(np.float32)
