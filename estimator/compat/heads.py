"""A model's labels, and tf.estimator's names and shapes for its predictions and metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.compat import metrics
from estimator.compat.metrics import Collected
from estimator.compat.tensors import as_text, only
from estimator.errors import ConfigError, DataError, check_count
from estimator.metrics import Accuracy, Mean


class Classes:
    """The head of a classifier.

    Attributes:
        arguments: Those that it gives our model.
    """

    kind, units = "Classifier", 1

    def __init__(self, n_classes: int, vocabulary: Sequence[Any] | None) -> None:
        count = check_count("n_classes", n_classes, 2)
        self._keys = list(range(count) if vocabulary is None else map(as_text, vocabulary))
        if len(self._keys) != count:
            raise ConfigError(f"n_classes is {count}, but the label vocabulary has {len(self._keys)} entries.")
        self._names = np.array([str(key).encode() for key in self._keys], object)
        self.has_names, self.arguments = vocabulary is not None, {"label_keys": self._keys}

    def labels(self, given: Any) -> np.ndarray:
        labels = only(given, "the labels") if isinstance(given, Mapping) else given
        if labels.dtype != object:
            return labels
        if not self.has_names and isinstance(labels.flat[0], str | bytes):
            raise DataError(f"The label {labels.flat[0]!r} is text. Give the model a label_vocabulary, or give it ids.")
        return np.frompyfunc(as_text, 1, 1)(labels)

    def predictions(self, ours: Mapping[str, Any]) -> dict[str, Any]:
        logits, count = ours["logits"], len(self._keys)
        ids = (logits > 0).astype(np.int64) if count == 2 else logits.argmax(axis=1)[:, None]
        return {name: ours[name] for name in ("logits", "logistic", "probabilities") if name in ours} | {
            "class_ids": ids,
            "classes": self._names[ids],
            "all_class_ids": np.tile(np.arange(count, dtype=np.int32), (len(ids), 1)),
            "all_classes": np.tile(self._names, (len(ids), 1)),
        }

    def outputs(self) -> dict[str, Any]:
        """Describes `predictions` for an export."""
        count = len(self._keys)
        kinds = {"logits": ("float32", 1), "logistic": ("float32", 1)} if count == 2 else {"logits": ("float32", count)}
        kinds |= {"probabilities": ("float32", count), "class_ids": ("int64", 1), "classes": ("string", 1)}
        kinds |= {"all_class_ids": ("int32", count), "all_classes": ("string", count)}
        return {name: {"from": name, "dtype": dtype, "shape": [-1, size]} for name, (dtype, size) in kinds.items()}

    def metrics(self) -> dict[str, Any]:
        if len(self._keys) > 2:
            return {"accuracy": Accuracy()}
        return {
            "accuracy": Accuracy(),
            "accuracy_baseline": Collected(lambda y, _, w: 0.5 + abs(metrics.mean(y, w)[0] - 0.5), "classes"),
            "auc": Collected(metrics.auc, "logistic"),
            "auc_precision_recall": Collected(lambda *columns: metrics.auc(*columns, curve="PR"), "logistic"),
            "precision": Collected(metrics.precision, "classes"),
            "recall": Collected(metrics.recall, "classes"),
            **_means("logistic"),
        }


class Scores:
    """The head of a regressor."""

    kind = "Regressor"

    def __init__(self, label_dimension: int) -> None:
        self.units = check_count("label_dimension", label_dimension)
        self.arguments = {"label_dimension": self.units, "standardize_labels": False}

    def labels(self, given: Any) -> Any:
        return given

    def predictions(self, ours: Mapping[str, Any]) -> dict[str, Any]:
        return {"predictions": ours["scores"].reshape(-1, self.units)}

    def outputs(self) -> dict[str, Any]:
        return {"predictions": {"from": "scores", "dtype": "float32", "shape": [-1, self.units]}}

    def metrics(self) -> dict[str, Any]:
        return _means("scores")


def _means(key: str) -> dict[str, Any]:
    return {
        "label/mean": Mean(lambda _, labels: labels.reshape(len(labels), -1).mean(axis=1)),
        "prediction/mean": Mean(lambda values, _: values.reshape(len(values), -1).mean(axis=1), key),
    }
