"""tf.estimator's canned models. A partitioner only spread variables over a cluster, so it changes nothing here."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from estimator.backends.tensorflow import tf
from estimator.compat.heads import Head, classification_head, regression_head
from estimator.compat.model import Estimator
from estimator.compat.towers import CannedModel, Deep, Linear, Tower
from estimator.errors import ConfigError, listed

_V1 = tf.losses.Reduction
_REDUCTIONS = {each: each for each in _V1.all() if each != _V1.NONE}
_REDUCTIONS |= {"sum": _V1.SUM, "sum_over_batch_size": _V1.SUM_OVER_BATCH_SIZE}  # Keras' names.


class _Canned(Estimator):
    """`given` are the arguments of a subclass's constructor, and `scope` is its tower's if it can have only one."""

    def __init__(self, head: Head, scope: str, given: dict[str, Any]) -> None:
        reduction = given["loss_reduction"] or (_V1.SUM if self._version == 1 else _V1.SUM_OVER_BATCH_SIZE)
        if reduction not in _REDUCTIONS:
            raise ConfigError(f"loss_reduction must be one of {listed(_REDUCTIONS)}, not {reduction!r}.")
        towers = self._towers(scope, given)
        model_fn = CannedModel(head, towers, given["weight_column"], _REDUCTIONS[reduction], self._version, scope)
        super().__init__(model_fn, given["model_dir"], given["config"], warm_start_from=given["warm_start_from"])

    def _towers(self, scope: str, given: dict[str, Any]) -> list[Tower]:
        given = given | {f"{scope}_{name}": value for name, value in given.items()}
        towers: list[Tower] = []
        if columns := list(given.get("dnn_feature_columns") or ()):
            if not (scope or given["dnn_hidden_units"]):
                raise ConfigError("dnn_feature_columns needs dnn_hidden_units, such as [100, 50].")
            alone = 0.05 if self._version == 1 else None
            layers = list(given["dnn_hidden_units"]), given["dnn_activation_fn"], given["dnn_dropout"]
            towers.append(
                Deep(columns, given["dnn_optimizer"], alone if scope else 0.001, *layers, given["batch_norm"])
            )
        if columns := list(given.get("linear_feature_columns") or ()):
            rate = 0.2 if scope else min(0.005, len(columns) ** -0.5)
            if scope and given["optimizer"] is None:
                given["linear_optimizer"] = "Ftrl"
                rate = min(rate, len(columns) ** -0.5)
            towers.append(Linear(columns, given["linear_optimizer"], rate, given["linear_sparse_combiner"]))
        if not towers:
            raise ConfigError(f"{type(self).__name__} needs at least one feature column.")
        return towers


class LinearClassifier(_Canned):
    def __init__(
        self,
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Any = None,
        optimizer: Any = "Ftrl",
        config: Any = None,
        partitioner: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str | None = None,
        sparse_combiner: str = "sum",
    ) -> None:
        super().__init__(classification_head(n_classes, label_vocabulary), "linear", locals())


class LinearRegressor(_Canned):
    def __init__(
        self,
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        optimizer: Any = "Ftrl",
        config: Any = None,
        partitioner: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str | None = None,
        sparse_combiner: str = "sum",
    ) -> None:
        super().__init__(regression_head(label_dimension), "linear", locals())


class DNNClassifier(_Canned):
    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Any = None,
        optimizer: Any = "Adagrad",
        activation_fn: Any = tf.nn.relu,
        dropout: float | None = None,
        input_layer_partitioner: Any = None,
        config: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str | None = None,
        batch_norm: bool = False,
    ) -> None:
        super().__init__(classification_head(n_classes, label_vocabulary), "dnn", locals())


class DNNRegressor(_Canned):
    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        optimizer: Any = "Adagrad",
        activation_fn: Any = tf.nn.relu,
        dropout: float | None = None,
        input_layer_partitioner: Any = None,
        config: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str | None = None,
        batch_norm: bool = False,
    ) -> None:
        super().__init__(regression_head(label_dimension), "dnn", locals())


class DNNLinearCombinedClassifier(_Canned):
    def __init__(
        self,
        model_dir: Any = None,
        linear_feature_columns: Any = None,
        linear_optimizer: Any = "Ftrl",
        dnn_feature_columns: Any = None,
        dnn_optimizer: Any = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Any = tf.nn.relu,
        dnn_dropout: float | None = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Any = None,
        input_layer_partitioner: Any = None,
        config: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str | None = None,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
    ) -> None:
        super().__init__(classification_head(n_classes, label_vocabulary), "", locals())


class DNNLinearCombinedRegressor(_Canned):
    def __init__(
        self,
        model_dir: Any = None,
        linear_feature_columns: Any = None,
        linear_optimizer: Any = "Ftrl",
        dnn_feature_columns: Any = None,
        dnn_optimizer: Any = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Any = tf.nn.relu,
        dnn_dropout: float | None = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        input_layer_partitioner: Any = None,
        config: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str | None = None,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
    ) -> None:
        super().__init__(regression_head(label_dimension), "", locals())


class _Version2:
    """TensorFlow 2 had no partitioners, so the arguments after one come a place sooner."""

    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = [name for name in inspect.signature(super().__init__).parameters if not name.endswith("partitioner")]
        super().__init__(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)


VERSION_2 = {each.__name__: type(each.__name__, (_Version2, each), {}) for each in _Canned.__subclasses__()}


def classifier_parse_example_spec(
    feature_columns: Iterable[Any],
    label_key: str,
    label_dtype: Any = tf.int64,
    label_default: Any = None,
    weight_column: Any = None,
) -> dict[str, Any]:
    return regressor_parse_example_spec(feature_columns, label_key, label_dtype, label_default, 1, weight_column)


def regressor_parse_example_spec(
    feature_columns: Iterable[Any],
    label_key: str,
    label_dtype: Any = tf.float32,
    label_default: Any = None,
    label_dimension: int = 1,
    weight_column: Any = None,
) -> dict[str, Any]:
    """Returns what `tf.io.parse_example` needs to read the features, the label and the weight."""
    spec = tf.feature_column.make_parse_example_spec(feature_columns)
    added = {label_key: tf.io.FixedLenFeature((label_dimension,), label_dtype, label_default)}
    if isinstance(weight_column, str):
        weight_column = tf.feature_column.numeric_column(weight_column)
    if weight_column is not None:
        added |= weight_column.parse_example_spec
    if both := spec.keys() & added.keys():
        raise ConfigError(f"{min(both)!r} is the label or the weight, so remove it from the feature columns.")
    return spec | added
