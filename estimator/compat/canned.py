"""tf.estimator's canned models. A partitioner only spread variables over a cluster, so it changes nothing here."""

import collections
import inspect
from collections.abc import Iterable
from typing import Any

from estimator.backends.tensorflow import tf
from estimator.compat.heads import Head, classification_head, regression_head
from estimator.compat.model import Estimator
from estimator.compat.towers import CannedModel, Deep, Linear, Tower
from estimator.errors import ConfigError, listed

_V1 = tf.losses.Reduction
_REDUCTIONS = {each: each for each in _V1.all() if each != _V1.NONE}
_REDUCTIONS |= {"sum": _V1.SUM, "sum_over_batch_size": _V1.SUM_OVER_BATCH_SIZE}  # Keras' names.
_DEFAULTS: dict[str, Any] = {"n_classes": 2, "label_dimension": 1, "batch_norm": False}  # Those not listed are None.
_DEFAULTS |= {"dnn_optimizer": "Adagrad", "dnn_activation_fn": tf.nn.relu}
_DEFAULTS |= {"linear_optimizer": "Ftrl", "linear_sparse_combiner": "sum"}


def bound_arguments(names: Iterable[str], scope: str, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns a call's arguments by name, and again as a combined model names them: `dropout` as `dnn_dropout`."""
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    given = inspect.Signature(parameters).bind_partial(*args, **kwargs).arguments
    return given | {f"{scope}_{name}": value for name, value in given.items()}


class _Canned(Estimator):
    """The six differ in their towers and their head, and in which `_arguments` they take in which order."""

    _scope = ""  # That of its tower, if it can have only one.
    _arguments: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = [name for name in self._arguments.split() if self._version == 1 or not name.endswith("partitioner")]
        given = collections.defaultdict(lambda: None, _DEFAULTS | bound_arguments(names, self._scope, args, kwargs))
        reduction = given["loss_reduction"] or (_V1.SUM if self._version == 1 else _V1.SUM_OVER_BATCH_SIZE)
        if reduction not in _REDUCTIONS:
            raise ConfigError(f"loss_reduction must be one of {listed(_REDUCTIONS)}, not {reduction!r}.")
        if "n_classes" in names:
            head: Head = classification_head(given["n_classes"], given["label_vocabulary"])
        else:
            head = regression_head(given["label_dimension"])
        towers = self._towers(given)
        model_fn = CannedModel(head, towers, given["weight_column"], _REDUCTIONS[reduction], self._version, self._scope)
        super().__init__(model_fn, given["model_dir"], given["config"], warm_start_from=given["warm_start_from"])

    def _towers(self, given: dict[str, Any]) -> list[Tower]:
        towers: list[Tower] = []
        if columns := list(given["dnn_feature_columns"] or ()):
            if given["dnn_hidden_units"] is None:
                raise ConfigError(f"{type(self).__name__} needs hidden units for its network, such as [100, 50].")
            rate = 0.05 if self._version == 1 else None
            layers = list(given["dnn_hidden_units"]), given["dnn_activation_fn"], given["dnn_dropout"]
            towers.append(
                Deep(columns, given["dnn_optimizer"], rate if self._scope else 0.001, *layers, given["batch_norm"])
            )
        if columns := list(given["linear_feature_columns"] or ()):
            rate = 0.2 if self._scope else 0.005
            if not (self._scope and given["linear_optimizer"]):
                rate = min(rate, len(columns) ** -0.5)
            towers.append(Linear(columns, given["linear_optimizer"] or "Ftrl", rate, given["linear_sparse_combiner"]))
        if not towers:
            raise ConfigError(f"{type(self).__name__} needs at least one feature column.")
        return towers


class LinearClassifier(_Canned):
    _scope = "linear"
    _arguments = """feature_columns model_dir n_classes weight_column label_vocabulary optimizer config partitioner
        warm_start_from loss_reduction sparse_combiner"""


class LinearRegressor(_Canned):
    _scope = "linear"
    _arguments = """feature_columns model_dir label_dimension weight_column optimizer config partitioner
        warm_start_from loss_reduction sparse_combiner"""


class DNNClassifier(_Canned):
    _scope = "dnn"
    _arguments = """hidden_units feature_columns model_dir n_classes weight_column label_vocabulary optimizer
        activation_fn dropout input_layer_partitioner config warm_start_from loss_reduction batch_norm"""


class DNNRegressor(_Canned):
    _scope = "dnn"
    _arguments = """hidden_units feature_columns model_dir label_dimension weight_column optimizer activation_fn
        dropout input_layer_partitioner config warm_start_from loss_reduction batch_norm"""


class DNNLinearCombinedClassifier(_Canned):
    _arguments = """model_dir linear_feature_columns linear_optimizer dnn_feature_columns dnn_optimizer
        dnn_hidden_units dnn_activation_fn dnn_dropout n_classes weight_column label_vocabulary
        input_layer_partitioner config warm_start_from loss_reduction batch_norm linear_sparse_combiner"""


class DNNLinearCombinedRegressor(_Canned):
    _arguments = """model_dir linear_feature_columns linear_optimizer dnn_feature_columns dnn_optimizer
        dnn_hidden_units dnn_activation_fn dnn_dropout label_dimension weight_column
        input_layer_partitioner config warm_start_from loss_reduction batch_norm linear_sparse_combiner"""


VERSION_2 = {each.__name__: type(each.__name__, (each,), {"_version": 2}) for each in _Canned.__subclasses__()}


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
