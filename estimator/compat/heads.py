"""What a canned model makes of its logits: tf.estimator's loss, predictions, metrics and signatures."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from estimator.backends.tensorflow import tf
from estimator.compat import export
from estimator.errors import ConfigError, DataError, check_count


@dataclasses.dataclass
class Head:
    """`units` is the number of logits. The methods take labels as `targets` returns them."""

    units: int

    def targets(self, labels: Any) -> Any:
        return tf.cast(_as_rows(labels, self.units), tf.float32)

    def losses(self, labels: Any, logits: Any) -> Any:
        return tf.squared_difference(labels, logits)

    def predictions(self, logits: Any) -> dict[str, Any]:
        return {"predictions": logits}

    def signatures(self, predictions: dict[str, Any]) -> dict[str, Any]:
        """The first is also the default."""
        return {"regression": export.RegressionOutput(predictions["predictions"])}

    def metrics(self, labels: Any, predictions: dict[str, Any], weights: Any, version: int) -> dict[str, Any]:
        return _means(labels, predictions["predictions"], weights)


@dataclasses.dataclass
class MultiClassHead(Head):
    vocabulary: Sequence[str] | None = None

    @property
    def n_classes(self) -> int:
        return max(self.units, 2)

    def targets(self, labels: Any) -> Any:
        labels = _as_rows(labels, 1)
        if (labels.dtype == tf.string) != bool(self.vocabulary):
            raise DataError(f"The labels are {labels.dtype.name}. Give text with a label_vocabulary, or ids without.")
        ids = labels
        if self.vocabulary:
            entries = tf.lookup.KeyValueTensorInitializer(self.vocabulary, tf.range(self.n_classes))
            ids = tf.lookup.StaticHashTable(entries, -1).lookup(labels)
        ids = tf.cast(ids, tf.float32)
        is_wrong = (ids < 0) | (ids > self.n_classes - 1)
        if self.units > 1:  # A binary label may be a probability.
            is_wrong |= tf.not_equal(ids, tf.round(ids))
        allowed = "in label_vocabulary" if self.vocabulary else f"ids below n_classes, which is {self.n_classes}"
        message = [f"Labels must be {allowed}. These are not:", tf.boolean_mask(labels, is_wrong)]
        with tf.control_dependencies([tf.raw_ops.Assert(condition=~tf.reduce_any(is_wrong), data=message)]):
            return tf.identity(ids)

    def losses(self, labels: Any, logits: Any) -> Any:
        ids = tf.cast(labels[:, 0], tf.int64)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=ids, logits=logits)[:, None]

    def predictions(self, logits: Any) -> dict[str, Any]:
        names = tf.constant(self.vocabulary or [str(each) for each in range(self.n_classes)])
        ids = tf.argmax(logits, axis=1)[:, None]
        all_ids = tf.tile(tf.range(self.n_classes)[None], [tf.shape(logits)[0], 1])
        return {
            "logits": logits,
            "probabilities": tf.nn.softmax(logits),
            "class_ids": ids,
            "classes": tf.gather(names, ids),
            "all_class_ids": all_ids,
            "all_classes": tf.gather(names, all_ids),
        }

    def signatures(self, predictions: dict[str, Any]) -> dict[str, Any]:
        return {"classification": export.ClassificationOutput(predictions["probabilities"], predictions["all_classes"])}

    def metrics(self, labels: Any, predictions: dict[str, Any], weights: Any, version: int) -> dict[str, Any]:
        return {"accuracy": tf.metrics.accuracy(labels, predictions["class_ids"], weights)}


class BinaryHead(MultiClassHead):
    def losses(self, labels: Any, logits: Any) -> Any:
        return tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)

    def predictions(self, logits: Any) -> dict[str, Any]:
        of_both = super().predictions(tf.concat([tf.zeros_like(logits), logits], axis=1))
        del of_both["logits"]
        return {"logits": logits, "logistic": tf.sigmoid(logits)} | of_both

    def signatures(self, predictions: dict[str, Any]) -> dict[str, Any]:
        return super().signatures(predictions) | {"regression": export.RegressionOutput(predictions["logistic"])}

    def metrics(self, labels: Any, predictions: dict[str, Any], weights: Any, version: int) -> dict[str, Any]:
        chance = predictions["logistic"]
        metrics = super().metrics(labels, predictions, weights, version) | _means(labels, chance, weights)
        method = "trapezoidal" if version == 1 else "careful_interpolation"
        return metrics | {
            "accuracy_baseline": tuple(tf.maximum(each, 1 - each) for each in metrics["label/mean"]),
            "auc": tf.metrics.auc(labels, chance, weights),
            "auc_precision_recall": tf.metrics.auc(labels, chance, weights, curve="PR", summation_method=method),
            "precision": tf.metrics.precision(labels, predictions["class_ids"], weights),
            "recall": tf.metrics.recall(labels, predictions["class_ids"], weights),
        }


def regression_head(label_dimension: int) -> Head:
    return Head(check_count("label_dimension", label_dimension))


def classification_head(n_classes: int, vocabulary: Any) -> MultiClassHead:
    count = check_count("n_classes", n_classes, 2)
    names = None if vocabulary is None else [tf.compat.as_text(each) for each in vocabulary]
    if names is not None and not len(names) == len(set(names)) == count:
        raise ConfigError(f"n_classes is {count}, so the label vocabulary needs as many different entries: {names}.")
    return BinaryHead(1, names) if count == 2 else MultiClassHead(count, names)


def _means(labels: Any, predicted: Any, weights: Any) -> dict[str, Any]:
    return {"label/mean": tf.metrics.mean(labels, weights), "prediction/mean": tf.metrics.mean(predicted, weights)}


def _as_rows(labels: Any, width: int) -> Any:
    if labels is None or isinstance(labels, dict | tf.SparseTensor):
        raise DataError(f"input_fn must give (features, labels) with one dense tensor of labels, not {labels!r}.")
    labels = tf.convert_to_tensor(labels)
    if labels.shape[1:].num_elements() not in (width, None):
        raise DataError(f"The labels have shape {labels.shape}, but the model takes {width} for each example.")
    return tf.reshape(labels, [tf.shape(labels)[0], width])
