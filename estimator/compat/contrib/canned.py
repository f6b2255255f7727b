"""The model_fn of tf.contrib.learn's canned models: tf.estimator's, with contrib's variables, outputs and metrics."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from estimator.backends.tensorflow import tf
from estimator.backends.tensorflow.spec import EstimatorSpec, ModeKeys
from estimator.compat import export, heads, towers
from estimator.compat.contrib import columns, layers

_HEAD_SCOPES = {
    heads.Head: "regression_head",
    heads.BinaryHead: "binary_logistic_head",
    heads.MultiClassHead: "multi_class_head",
}
_METRICS = {  # For each of contrib's, tf.estimator's.
    "accuracy": "accuracy",
    "labels/prediction_mean": "prediction/mean",
    "labels/actual_label_mean": "label/mean",
    "accuracy/baseline_label_mean": "label/mean",
    "auc": "auc",
    "auc_precision_recall": "auc_precision_recall",
    "accuracy/threshold_0.500000_mean": "accuracy",
    "precision/positive_threshold_0.500000_mean": "precision",
    "recall/positive_threshold_0.500000_mean": "recall",
}


def _read(features: Any, column: Any, table: str) -> Any:
    """`table` is the name of the column's variable, if it has one."""
    with tf.variable_scope(None, "read", custom_getter=lambda getter, name, **options: getter(table, **options)):
        return columns.read(features, column)


@dataclasses.dataclass
class Linear(towers.Linear):
    def __post_init__(self) -> None:
        self.combiners = {each.name: columns.note_of(each).combiner or "sum" for each in self.columns}

    def logits(self, features: Any, units: int, training: bool, version: int) -> Any:
        if not any(columns.note_of(each).place for each in self.columns):
            return super().logits(features, units, training, version)
        zeros = tf.zeros_initializer()
        terms = []
        for column in sorted(set(self.columns), key=lambda column: column.name):
            if hasattr(column, "num_buckets"):
                weights = columns.embedding_column(column, units, self.combiners[column.name], zeros)
                terms.append(_read(features, weights, f"linear/{column.name}/weights"))
            else:
                values = columns.read(features, column)
                terms.append(values @ tf.get_variable(f"{column.name}/weight", [values.shape[1], units], None, zeros))
        return tf.add_n(terms) + tf.get_variable("bias_weight", [units], initializer=zeros)


@dataclasses.dataclass
class Deep(towers.Deep):
    variable_names = ("weights", "biases")

    def __post_init__(self) -> None:
        places = {each: columns.note_of(each).place for each in self.columns}
        self.columns = sorted(places, key=lambda each: places[each] if all(places.values()) else each.name)

    def inputs(self, features: Any, version: int) -> Any:
        if not any(columns.note_of(each).place for each in self.columns):
            return super().inputs(features, version)
        tables = "dnn/input_from_feature_columns/{}/weights"
        return tf.concat([_read(features, each, tables.format(each.name)) for each in self.columns], axis=1)


@dataclasses.dataclass
class CannedModel(towers.CannedModel):
    gradient_clip_norm: float | None = None
    feature_engineering_fn: Any = None

    def __call__(self, features: Any, labels: Any, mode: str) -> EstimatorSpec:
        if self.feature_engineering_fn:
            features, labels = self.feature_engineering_fn(features, labels)
        features = features if isinstance(features, Mapping) else {"": features}
        logits = self.logits(features, mode == ModeKeys.TRAIN)
        predictions = self.head.predictions(logits)
        outputs = self._outputs(predictions)
        if mode == ModeKeys.PREDICT:
            signature = _Signature(outputs, next(iter(self.head.signatures(predictions).values())))
            signatures = dict.fromkeys(("serving_default", "default_input_alternative:None"), signature)
            return EstimatorSpec(mode, outputs, export_outputs=signatures)

        labels = self.head.targets(labels)
        losses = self.head.losses(labels, logits)
        weights = self.weights(features)
        weighted_mean = tf.losses.compute_weighted_loss(losses, weights, reduction=tf.losses.Reduction.MEAN)
        if mode == ModeKeys.TRAIN:
            return EstimatorSpec(mode, outputs, weighted_mean, self.train_op(self.loss(losses, weights)))
        found = {} if "scores" in outputs else self.head.metrics(labels, predictions, weights, self.version)
        wanted = _METRICS if "logistic" in outputs else found.keys() & {"accuracy"}
        return EstimatorSpec(mode, outputs, weighted_mean, None, {name: found[_METRICS[name]] for name in wanted})

    def _outputs(self, predictions: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(self.head, heads.MultiClassHead):
            return {"scores": predictions["predictions"][:, 0 if self.head.units == 1 else slice(None)]}
        outputs = {key: each for key, each in predictions.items() if "class" not in key}
        return outputs | {"classes": predictions["classes" if self.head.vocabulary else "class_ids"][:, 0]}

    def train_op(self, loss: Any) -> Any:
        """The scopes give the optimizers' slots the names that they have in contrib's checkpoints."""
        outer = f"{self.optimizer_scope}/{_HEAD_SCOPES[type(self.head)]}".lstrip("/")
        updates = []
        for tower in self.towers:
            inner = "" if self.optimizer_scope == "linear" else f"/{tower.scope}"
            with tf.variable_scope(outer + inner), tf.name_scope(f"{outer}/train_op{inner}/"):
                optimizer = tower.new_optimizer(self.version)
                pairs = layers.clipped(self.gradients(tower, optimizer, loss), self.gradient_clip_norm)
                updates.append(optimizer.apply_gradients(pairs))
        with tf.control_dependencies(updates):
            return tf.train.get_global_step().assign_add(1)


class _Signature(export.PredictOutput):
    """The head's signature if the input is serialized Examples, and otherwise all the outputs."""

    def __init__(self, outputs: Any, of_examples: Any) -> None:
        super().__init__(outputs)
        self._of_examples = of_examples

    def as_signature_def(self, receiver_tensors: Mapping[str, Any]) -> Any:
        if [each.dtype for each in receiver_tensors.values()] == [tf.string]:
            return self._of_examples.as_signature_def(receiver_tensors)
        return super().as_signature_def(receiver_tensors)
