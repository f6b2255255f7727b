"""The model_fn of every canned model: towers over feature columns, whose logits are summed and given to a head.

The scopes are tf.estimator's, so that its checkpoints fit. In version 1 it made each variable as one partition, which
names a slot by the scope that is open around the optimizer, as in "dnn/logits/bias/t_0/Adagrad".
"""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from estimator.backends.tensorflow import tf, tf_keras
from estimator.backends.tensorflow.spec import EstimatorSpec, ModeKeys
from estimator.compat import export
from estimator.compat.heads import Head
from estimator.errors import ConfigError, DataError, listed
from estimator.run.setup.values import Split, registered

_KERAS = tf_keras.optimizers.legacy
_OPTIMIZERS = {  # In versions 1 and 2.
    "Adagrad": (tf.train.AdagradOptimizer, _KERAS.Adagrad),
    "Adam": (tf.train.AdamOptimizer, _KERAS.Adam),
    "Ftrl": (tf.train.FtrlOptimizer, _KERAS.Ftrl),
    "RMSProp": (tf.train.RMSPropOptimizer, _KERAS.RMSprop),
    "SGD": (tf.train.GradientDescentOptimizer, _KERAS.SGD),
}


@dataclasses.dataclass
class Tower:
    """`learning_rate` is that of an optimizer that is given by name. None leaves it to Keras."""

    scope: ClassVar[str]
    columns: Sequence[Any]
    optimizer: Any
    learning_rate: float | None

    def logits(self, features: Any, units: int, training: bool, version: int) -> Any:
        raise NotImplementedError

    def new_optimizer(self, version: int) -> Any:
        given = self.optimizer
        if isinstance(given, str) and given in _OPTIMIZERS:
            kind = _OPTIMIZERS[given][version - 1]
            return kind(self.learning_rate) if self.learning_rate else kind()
        made = given() if callable(given) else given
        if not isinstance(made, tf.train.Optimizer | _KERAS.Optimizer):
            raise ConfigError(
                f"The optimizer must be one of {listed(_OPTIMIZERS)}, of tf.train or of tf.keras.optimizers.legacy, "
                f"or a function that returns one, not {made!r}."
            )
        return copy.deepcopy(made) if made is given else made  # An optimizer holds on to the graph that used it.


@registered.register
def _settings(tower: Tower) -> Split:
    """An optimizer keeps its settings private, where an edit would go unnoticed."""
    return type(tower).__name__, vars(tower) | {"optimizer_settings": _numbers_in(tower.optimizer)}


def _numbers_in(optimizer: Any) -> dict[str, Any]:
    if not isinstance(optimizer, tf.train.Optimizer):
        return optimizer.get_config() if isinstance(optimizer, _KERAS.Optimizer) else {}
    found = {name.lstrip("_"): each for name, each in vars(optimizer).items()}
    return {name: each if np.isscalar(each) else _numbers_in(each) for name, each in found.items()}


def with_stand_in(features: dict[str, Any], column: Any) -> Any:
    """A column of tf.contrib may compute its own ids. It then adds them to `features`, for a plain one to read."""
    if hasattr(getattr(column, "categorical_column", None), "stand_in"):
        return column._replace(categorical_column=column.categorical_column.stand_in(features))
    return column.stand_in(features) if hasattr(column, "stand_in") else column


@dataclasses.dataclass
class Linear(Tower):
    scope = "linear"
    sparse_combiner: str = "sum"

    def logits(self, features: Any, units: int, training: bool, version: int) -> Any:
        columns = [with_stand_in(features, each) for each in self.columns]
        return tf.feature_column.linear_model(features, columns, units, self.sparse_combiner)


@dataclasses.dataclass
class Deep(Tower):
    scope = "dnn"
    variable_names = ("kernel", "bias")
    hidden_units: Sequence[int]
    activation_fn: Any = tf.nn.relu
    dropout: float | None = None
    batch_norm: bool = False

    def __post_init__(self) -> None:
        self.columns = sorted(self.columns, key=lambda column: column.name)  # As the input layer has them.

    def inputs(self, features: Any, version: int) -> Any:
        columns = [with_stand_in(features, each) for each in self.columns]
        with tf.variable_scope("input_from_feature_columns"):
            if version == 1:
                return tf.feature_column.input_layer(features, columns)
            with tf.variable_scope(tf.VariableScope(reuse=False), auxiliary_name_scope=False):  # For shared embeddings.
                return tf_keras.layers.DenseFeatures(columns, name="input_layer")(features)

    def logits(self, features: Any, units: int, training: bool, version: int) -> Any:
        values = self.inputs(features, version)
        for index, width in enumerate(self.hidden_units):
            with tf.variable_scope(f"hiddenlayer_{index}"):
                values = (self.activation_fn or tf.identity)(self._dense(values, width))
                if self.dropout and training:
                    values = tf.nn.dropout(values, rate=self.dropout)
                if self.batch_norm:
                    name = f"batchnorm_{index}"
                    values = tf.layers.batch_normalization(values, momentum=0.999, training=training, name=name)
        with tf.variable_scope("logits"):
            return self._dense(values, units)

    def _dense(self, values: Any, units: int) -> Any:
        kernel = tf.get_variable(self.variable_names[0], [values.shape[1], units])  # Glorot's uniform, by default.
        bias = tf.get_variable(self.variable_names[1], [units], initializer=tf.zeros_initializer())
        return tf.nn.bias_add(tf.matmul(values, kernel), bias)


@dataclasses.dataclass
class CannedModel:
    """A model_fn. `optimizer_scope` is the variable scope that is open while the optimizers make their variables."""

    head: Head
    towers: Sequence[Tower]
    weight_column: Any
    loss_reduction: str
    version: int = 1
    optimizer_scope: str = ""

    def __call__(self, features: Any, labels: Any, mode: str) -> EstimatorSpec:
        if not isinstance(features, Mapping):
            raise DataError(f"The features must be a dict of tensors, not {type(features).__name__}.")
        logits = self.logits(features, mode == ModeKeys.TRAIN)
        predictions = self.head.predictions(logits)
        if mode == ModeKeys.PREDICT:
            signatures = self.head.signatures(predictions) | {"predict": export.PredictOutput(predictions)}
            signatures["serving_default"] = next(iter(signatures.values()))
            return EstimatorSpec(mode, predictions, export_outputs=signatures)

        labels = self.head.targets(labels)
        losses = self.head.losses(labels, logits)
        weights = self.weights(features)
        loss = tf.identity(self.loss(losses, weights), "loss")  # Hooks may ask for this and the next by name.
        tf.identity(tf.losses.compute_weighted_loss(losses, weights, None, None, "weighted_mean"), "average_loss")
        if mode == ModeKeys.TRAIN:
            return EstimatorSpec(mode, predictions, loss, self.train_op(loss))
        metrics = self.head.metrics(labels, predictions, weights, self.version)
        metrics["average_loss"] = tf.metrics.mean(losses, weights)
        return EstimatorSpec(mode, predictions, loss, eval_metric_ops=metrics)

    def logits(self, features: Any, training: bool) -> Any:
        terms = []
        for tower in self.towers:
            with tf.variable_scope(
                tower.scope, partitioner=tf.fixed_size_partitioner(1) if self.version == 1 else None
            ):
                terms.append(tower.logits(dict(features), self.head.units, training, self.version))
        return tf.add_n(terms)

    def weights(self, features: Any) -> Any:
        column = self.weight_column
        if column is None:
            return 1.0
        key = column if isinstance(column, str) else column.key
        if key not in features:
            raise DataError(f"The weight column {key!r} is not among the features: {listed(features)}.")
        weights = tf.cast((getattr(column, "normalizer_fn", None) or tf.identity)(features[key]), tf.float32)
        return weights[:, None] if weights.shape.rank == 1 else weights

    def loss(self, losses: Any, weights: Any) -> Any:
        return tf.losses.compute_weighted_loss(losses, weights, reduction=self.loss_reduction)

    def gradients(self, tower: Tower, optimizer: Any, loss: Any) -> list[tuple[Any, Any]]:
        """Returns pairs of a gradient and its variable. Shared embeddings lie outside the scopes, and are deep."""
        linear = tf.trainable_variables("linear/")
        others = [each for each in tf.trainable_variables() if not each.name.startswith("linear/")]
        variables = linear if tower.scope == "linear" else others
        if isinstance(optimizer, tf.train.Optimizer):
            return optimizer.compute_gradients(loss, variables)
        return list(zip(tf.gradients(loss, variables), variables, strict=True))

    def train_op(self, loss: Any) -> Any:
        """Updates every tower, and then moves the global step by one."""
        step = tf.train.get_global_step()
        updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        counts_steps = False
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(tf.variable_scope(self.optimizer_scope, auxiliary_name_scope=False))
            outer = self.optimizer_scope and f"{self.optimizer_scope}/"
            scopes.enter_context(tf.name_scope(f"{outer}head/" if self.version == 1 else "training/"))
            for tower in self.towers:
                optimizer = tower.new_optimizer(self.version)
                if isinstance(optimizer, _KERAS.Optimizer) and not counts_steps:
                    optimizer.iterations = step
                    counts_steps = True
                updates.append(optimizer.apply_gradients(self.gradients(tower, optimizer, loss)))
        saved = tf.get_collection_ref(tf.GraphKeys.GLOBAL_VARIABLES)
        for setting in tf.global_variables(r"training/\w+/(?!iter:)\w+:"):  # Saved, Keras' would undo an edited rate.
            saved[:] = [each for each in saved if each is not setting]
            tf.add_to_collection(tf.GraphKeys.LOCAL_VARIABLES, setting)
        with tf.control_dependencies(updates):
            return tf.no_op() if counts_steps else step.assign_add(1, read_value=False)
