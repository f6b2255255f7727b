"""tf.contrib.learn's Estimator and its six canned models, with `fit` and `predict` over arrays or an `input_fn`."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from estimator.backends.tensorflow import tf
from estimator.backends.tensorflow.spec import EstimatorSpec
from estimator.compat import heads, model
from estimator.compat.canned import bound_arguments
from estimator.compat.contrib import canned
from estimator.compat.contrib.metrics import as_specs
from estimator.compat.inputs import numpy_input_fn
from estimator.compat.training import add_metrics
from estimator.compat.unsupported import refuse, refuse_given
from estimator.errors import ConfigError


def input_fn_for(x: Any, y: Any, input_fn: Any, batch_size: int | None, *, training: bool = False) -> Any:
    """Returns `input_fn`, or one over the arrays. For training they are shuffled, and repeated without end."""
    if (x is None) == (input_fn is None) or (x is None and (y is not None or batch_size is not None)):
        raise ConfigError("Give either x (with y and batch_size) or input_fn.")
    if isinstance(x, Iterator):
        refuse("an iterator as x", "Give an input_fn that returns tf.data.Dataset.from_generator(...)")
    if input_fn:
        return input_fn
    rows = len(next(iter(x.values())) if isinstance(x, Mapping) else x)
    return numpy_input_fn(x, y, batch_size or rows, None if training else 1, training and batch_size is not None)


def _run_model_fn(model_fn: Any, engineer: Any, features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
    """contrib's takes its first two arguments under any names, and may return predictions, loss and train_op."""
    offered = {"mode": mode, "params": params, "config": config, "model_dir": config.model_dir}
    named = {name: offered[name] for name in inspect.signature(model_fn).parameters if name in offered}
    result = model_fn(*(engineer(features, labels) if engineer else (features, labels)), **named)
    return result if isinstance(result, EstimatorSpec) else EstimatorSpec(mode, *result)


class Estimator(model.Estimator):
    _usual_output: str | None = None

    def __init__(
        self,
        model_fn: Any,
        model_dir: Any = None,
        config: Any = None,
        params: Any = None,
        feature_engineering_fn: Any = None,
    ) -> None:
        super().__init__(functools.partial(_run_model_fn, model_fn, feature_engineering_fn), model_dir, config, params)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: Any = None,
        steps: int | None = None,
        batch_size: int | None = None,
        monitors: Any = None,
        max_steps: int | None = None,
    ) -> Any:
        for monitor in monitors or ():
            monitor._estimator = self  # noqa: SLF001  Scripts' own monitors read it.
        return self.train(input_fn_for(x, y, input_fn, batch_size, training=True), monitors, steps, max_steps)

    def partial_fit(
        self, x: Any = None, y: Any = None, input_fn: Any = None, steps: int = 1, *args: Any, **rest: Any
    ) -> Any:
        return self.fit(x, y, input_fn, steps, *args, **rest)

    def evaluate(  # type: ignore[override]
        self,
        x: Any = None,
        y: Any = None,
        input_fn: Any = None,
        feed_fn: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        metrics: Any = None,
        name: str | None = None,
        checkpoint_path: Any = None,
        hooks: Any = None,
        log_progress: bool = True,
    ) -> dict[str, Any]:
        hooks = [*(hooks or ()), *([tf.train.FeedFnHook(feed_fn)] if feed_fn else [])]
        specs = as_specs(metrics)
        extended = add_metrics(
            self, lambda features, labels, predictions: {k: specs[k](features, labels, predictions) for k in specs}
        )
        batches = input_fn_for(x, y, input_fn, batch_size)
        return model.Estimator.evaluate(extended, batches, steps, hooks, checkpoint_path, name)

    def predict(  # type: ignore[override]
        self, x: Any = None, input_fn: Any = None, batch_size: Any = None, outputs: Any = None, as_iterable: bool = True
    ) -> Any:
        """Gives classes or scores, or with `outputs` dicts: for each example, or without `as_iterable` for all."""
        return self._predict(outputs or self._usual_output, x, input_fn, batch_size, as_iterable)

    def _predict(
        self, wanted: Any, x: Any = None, input_fn: Any = None, batch_size: Any = None, as_iterable: bool = True
    ) -> Any:
        """`wanted` is a list of keys, None for all, or one key whose values are given bare."""
        is_bare = isinstance(wanted, str)
        batches = input_fn_for(x, None, input_fn, batch_size)
        results = super().predict(batches, [wanted] if is_bare else wanted, yield_single_examples=as_iterable)
        results = (each[wanted] if is_bare else each for each in results)
        return results if as_iterable else tf.nest.map_structure(lambda *parts: np.concatenate(parts), *results)

    def export_savedmodel(  # type: ignore[override]
        self,
        export_dir_base: Any,
        serving_input_fn: Any,
        default_output_alternative_key: Any = None,
        *args: Any,
        **rest: Any,
    ) -> bytes:
        refuse_given("an export", "Leave it out", default_output_alternative_key=default_output_alternative_key)
        return super().export_savedmodel(export_dir_base, serving_input_fn, *args, **rest)


class SKCompat:
    """A model with the methods of scikit-learn's, over arrays."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator

    def fit(
        self, x: Any, y: Any, batch_size: Any = 128, steps: Any = None, max_steps: Any = None, monitors: Any = None
    ) -> "SKCompat":
        self._estimator.fit(x, y, None, steps, batch_size, monitors, max_steps)
        return self

    def score(
        self, x: Any, y: Any, batch_size: Any = 128, steps: Any = None, metrics: Any = None, name: Any = None
    ) -> Any:
        return self._estimator.evaluate(x, y, batch_size=batch_size, steps=steps, metrics=metrics, name=name)

    def predict(self, x: Any, batch_size: Any = 128, outputs: Any = None) -> Any:
        return self._estimator._predict(outputs, x, None, batch_size, as_iterable=False)  # noqa: SLF001


class _Canned(Estimator):
    """The six differ in their towers, their head, and which arguments they take in which order.

    Those for joint weights and slices only laid variables out for a cluster. A step always counts as one.
    """

    _tower = ""  # If it can have only one.
    _arguments: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = bound_arguments(self._arguments.split(), self._tower, args, kwargs)
        unsupported = {name: given.get(name) for name in ("enable_centered_bias", "embedding_lr_multipliers")}
        refuse_given(type(self).__name__, "Leave it out, or write a model_fn", **unsupported)
        model_fn = canned.CannedModel(
            self._head(given),
            self._towers(given),
            given.get("weight_column_name"),
            tf.losses.Reduction.SUM_OVER_BATCH_SIZE,
            optimizer_scope=self._tower,
            gradient_clip_norm=given.get("gradient_clip_norm"),
            feature_engineering_fn=given.get("feature_engineering_fn"),
        )
        model.Estimator.__init__(self, model_fn, given.get("model_dir"), given.get("config"))

    def _head(self, given: dict[str, Any]) -> heads.Head:
        if self._usual_output == "scores":
            return heads.regression_head(given.get("label_dimension", 1))
        return heads.classification_head(given.get("n_classes", 2), given.get("label_keys"))

    def _towers(self, given: dict[str, Any]) -> list[Any]:
        towers: list[Any] = []
        if columns := list(given.get("dnn_feature_columns") or ()):
            if given.get("dnn_hidden_units") is None:
                raise ConfigError(f"{type(self).__name__} needs hidden units for its network, such as [100, 50].")
            activation = given.get("dnn_activation_fn", tf.nn.relu)
            activation = getattr(tf.nn, activation) if isinstance(activation, str) else activation
            layers = list(given["dnn_hidden_units"]), activation, given.get("dnn_dropout")
            towers.append(canned.Deep(columns, given.get("dnn_optimizer") or "Adagrad", 0.05, *layers))
        if columns := list(given.get("linear_feature_columns") or ()):
            rate = 0.2 if given.get("optimizer") else min(0.2, len(columns) ** -0.5)
            towers.append(canned.Linear(columns, given.get("linear_optimizer") or "Ftrl", rate))
        if not towers:
            raise ConfigError(f"{type(self).__name__} needs at least one feature column.")
        return towers


class _Classifier(_Canned):
    _usual_output = "classes"
    predict_classes = functools.partialmethod(Estimator._predict, "classes")  # noqa: SLF001
    predict_proba = functools.partialmethod(Estimator._predict, "probabilities")  # noqa: SLF001


class _Regressor(_Canned):
    _usual_output = "scores"
    predict_scores = functools.partialmethod(Estimator._predict, "scores")  # noqa: SLF001


class LinearClassifier(_Classifier):
    _tower = "linear"
    _arguments = """feature_columns model_dir n_classes weight_column_name optimizer gradient_clip_norm
        enable_centered_bias _joint_weight config feature_engineering_fn label_keys"""


class LinearRegressor(_Regressor):
    _tower = "linear"
    _arguments = """feature_columns model_dir weight_column_name optimizer gradient_clip_norm enable_centered_bias
        label_dimension _joint_weights config feature_engineering_fn"""


class DNNClassifier(_Classifier):
    _tower = "dnn"
    _arguments = """hidden_units feature_columns model_dir n_classes weight_column_name optimizer activation_fn dropout
        gradient_clip_norm enable_centered_bias config feature_engineering_fn embedding_lr_multipliers
        input_layer_min_slice_size label_keys"""


class DNNRegressor(_Regressor):
    _tower = "dnn"
    _arguments = """hidden_units feature_columns model_dir weight_column_name optimizer activation_fn dropout
        gradient_clip_norm enable_centered_bias config feature_engineering_fn label_dimension embedding_lr_multipliers
        input_layer_min_slice_size"""


_COMBINED = """weight_column_name linear_feature_columns linear_optimizer _joint_linear_weights dnn_feature_columns
    dnn_optimizer dnn_hidden_units dnn_activation_fn dnn_dropout gradient_clip_norm enable_centered_bias"""


class DNNLinearCombinedClassifier(_Classifier):
    _arguments = f"""model_dir n_classes {_COMBINED} config feature_engineering_fn embedding_lr_multipliers
        input_layer_min_slice_size label_keys fix_global_step_increment_bug"""


class DNNLinearCombinedRegressor(_Regressor):
    _arguments = f"""model_dir {_COMBINED} label_dimension config feature_engineering_fn embedding_lr_multipliers
        input_layer_min_slice_size fix_global_step_increment_bug"""
