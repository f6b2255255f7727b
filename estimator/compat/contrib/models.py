"""tf.contrib.learn's canned models. The arguments that only placed variables are accepted."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from estimator.compat.contrib import metrics as contrib_metrics
from estimator.compat.dataset import Dataset
from estimator.compat.heads import Classes, Scores
from estimator.compat.model import Model
from estimator.compat.ops import ACTIVATIONS
from estimator.compat.tensors import as_bytes
from estimator.compat.unsupported import refuse, refuse_given
from estimator.errors import ConfigError, listed
from monitors import ValidationMonitor

Self = TypeVar("Self", bound="_Learner")

RELU = ACTIVATIONS["relu"]


def input_fn_for(x: Any, y: Any, input_fn: Any, batch_size: int | None, *, training: bool = False) -> Any:
    """Returns `input_fn`, or one over the arrays. For training they are shuffled, and repeated without end."""
    if (x is None) == (input_fn is None) or (x is None and (y is not None or batch_size is not None)):
        raise ConfigError("Give either x (with y and batch_size) or input_fn.")
    if isinstance(x, Iterator):
        refuse("an iterator as x", "Give an input_fn that returns tf.data.Dataset.from_generator(...)")
    if x is None or batch_size is None:
        return input_fn or (lambda: (x, y))
    rows = Dataset.from_tensor_slices((x, y))
    return lambda: rows.shuffle(2**31).batch(batch_size).repeat() if training else rows.batch(batch_size)


class _Learner(Model):
    _is_contrib = True
    _usual_output: str

    def fit(
        self: Self,
        x: Any = None,
        y: Any = None,
        input_fn: Any = None,
        steps: int | None = None,
        batch_size: int | None = None,
        monitors: Any = None,
        max_steps: int | None = None,
    ) -> Self:
        """Trains for `steps` more steps, or up to `max_steps`, or to the end of the input."""
        monitors = list(monitors or ())
        for monitor in monitors:
            monitor._estimator = self  # noqa: SLF001  Scripts' own monitors read it.
            if isinstance(monitor, ValidationMonitor) and hasattr(monitor, "bind"):
                monitor.bind(self)
        self._train(input_fn_for(x, y, input_fn, batch_size, training=True), monitors, steps, max_steps)
        return self

    def partial_fit(
        self: Self,
        x: Any = None,
        y: Any = None,
        input_fn: Any = None,
        steps: int = 1,
        batch_size: int | None = None,
        monitors: Any = None,
    ) -> Self:
        return self.fit(x, y, input_fn, steps, batch_size, monitors)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: Any = None,
        feed_fn: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        metrics: Mapping[Any, Any] | None = None,
        name: str | None = None,
        checkpoint_path: Any = None,
        hooks: Any = None,
        log_progress: bool = True,
    ) -> dict[str, Any]:
        """Returns the metrics, in which `loss` is the mean of the batches' losses, and `global_step`."""
        refuse_given("evaluate", "Pass the data through the input_fn", feed_fn=feed_fn)
        batches = self._evaluation_input(input_fn_for(x, y, input_fn, batch_size), steps, hooks)
        return self._evaluate(batches, checkpoint_path, name, self._metrics(metrics))

    def predict(
        self, x: Any = None, input_fn: Any = None, batch_size: Any = None, outputs: Any = None, as_iterable: bool = True
    ) -> Any:
        """Gives classes or scores, or with `outputs` dicts: for each example, or without `as_iterable` for all."""
        return self._outputs(outputs or self._usual_output, x, input_fn, batch_size, as_iterable)

    def export_savedmodel(
        self,
        export_dir_base: Any,
        serving_input_fn: Any,
        default_output_alternative_key: Any = None,
        assets_extra: Any = None,
        as_text: bool = False,
        checkpoint_path: Any = None,
        strip_default_attrs: bool = False,
    ) -> bytes:
        """Writes one of our exports, with TensorFlow's signatures, and returns its folder."""
        return self._export(export_dir_base, serving_input_fn, assets_extra, checkpoint_path)

    def _signatures(self, receiver_fn: Any) -> dict[str, Any]:
        default = super()._signatures(receiver_fn)["serving_default"]
        outputs, rest = self._head.outputs(), [] if self._head.units == 1 else [self._head.units]
        if "predictions" in outputs:
            outputs = {"scores": outputs["predictions"] | {"shape": [-1, *rest]}}
        else:
            is_named = getattr(self._head, "has_names", False)
            classes = {"from": "classes", "dtype": "string" if is_named else "int64", "shape": [-1]}
            outputs = {key: each for key, each in outputs.items() if "class" not in key} | {"classes": classes}
        if default["method"] != "classify":
            default = default | {
                "outputs": outputs if default["method"] == "predict" else {"outputs": outputs["scores"]}
            }
        return dict.fromkeys(("serving_default", "default_input_alternative:None"), default)

    def _metrics(self, given: Mapping[Any, Any] | None) -> dict[str, Any]:
        return contrib_metrics.resolve(given or {}, self._keys(), self._weight)

    def _keys(self) -> list[str]:
        return (
            [key for key in self._head.outputs() if "class" not in key] + ["classes"]
            if self._usual_output == "classes"
            else ["scores"]
        )

    def _outputs(self, wanted: Any, x: Any, input_fn: Any, batch_size: int | None, as_iterable: bool) -> Any:
        """`wanted` is a list of keys, or one key whose values are given bare."""
        keys = [wanted] if isinstance(wanted, str) else list(wanted)
        if unknown := [key for key in keys if key not in self._keys()]:
            raise ConfigError(f"There is no output {unknown[0]!r}. The model predicts {listed(self._keys())}.")
        batches = (
            [np.frompyfunc(as_bytes, 1, 1)(each[key]) if each[key].dtype.kind == "U" else each[key] for key in keys]
            for each in self._predict(input_fn_for(x, None, input_fn, batch_size), None, None)
        )

        def named(values: Sequence[Any]) -> Any:
            return values[0] if isinstance(wanted, str) else dict(zip(keys, values, strict=True))

        if as_iterable:
            return (named(row) for batch in batches for row in zip(*batch, strict=True))
        return named([np.concatenate(column) for column in zip(*batches, strict=True)])


class _Classifier(_Learner):
    _usual_output = "classes"

    def predict_classes(
        self, x: Any = None, input_fn: Any = None, batch_size: Any = None, as_iterable: bool = True
    ) -> Any:
        return self._outputs("classes", x, input_fn, batch_size, as_iterable)

    def predict_proba(
        self, x: Any = None, input_fn: Any = None, batch_size: Any = None, as_iterable: bool = True
    ) -> Any:
        return self._outputs("probabilities", x, input_fn, batch_size, as_iterable)


class _Regressor(_Learner):
    _usual_output = "scores"

    def predict_scores(
        self, x: Any = None, input_fn: Any = None, batch_size: Any = None, as_iterable: bool = True
    ) -> Any:
        return self._outputs("scores", x, input_fn, batch_size, as_iterable)


class SKCompat:
    """A model with the methods of scikit-learn's, over arrays."""

    def __init__(self, estimator: _Learner) -> None:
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
        keys = outputs or self._estimator._keys()  # noqa: SLF001
        return self._estimator.predict(x, None, batch_size, keys, as_iterable=False)


class LinearClassifier(_Classifier):
    """Logistic regression."""

    def __init__(
        self,
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        n_classes: int = 2,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        gradient_clip_norm: float | None = None,
        enable_centered_bias: bool = False,
        _joint_weight: bool = False,
        config: Any = None,
        feature_engineering_fn: Any = None,
        label_keys: Any = None,
    ) -> None:
        super().__init__(Classes(n_classes, label_keys), "linear", locals())


class LinearRegressor(_Regressor):
    """Linear regression."""

    def __init__(
        self,
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        gradient_clip_norm: float | None = None,
        enable_centered_bias: bool = False,
        label_dimension: int = 1,
        _joint_weights: bool = False,
        config: Any = None,
        feature_engineering_fn: Any = None,
    ) -> None:
        super().__init__(Scores(label_dimension), "linear", locals())


class DNNClassifier(_Classifier):
    """A fully connected network that predicts a class."""

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        n_classes: int = 2,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        activation_fn: Any = RELU,
        dropout: float | None = None,
        gradient_clip_norm: float | None = None,
        enable_centered_bias: bool = False,
        config: Any = None,
        feature_engineering_fn: Any = None,
        embedding_lr_multipliers: Any = None,
        input_layer_min_slice_size: Any = None,
        label_keys: Any = None,
    ) -> None:
        super().__init__(Classes(n_classes, label_keys), "dnn", locals())


class DNNRegressor(_Regressor):
    """A fully connected network that predicts numbers."""

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Any],
        model_dir: Any = None,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        activation_fn: Any = RELU,
        dropout: float | None = None,
        gradient_clip_norm: float | None = None,
        enable_centered_bias: bool = False,
        config: Any = None,
        feature_engineering_fn: Any = None,
        label_dimension: int = 1,
        embedding_lr_multipliers: Any = None,
        input_layer_min_slice_size: Any = None,
    ) -> None:
        super().__init__(Scores(label_dimension), "dnn", locals())


class DNNLinearCombinedClassifier(_Classifier):
    """A wide and deep model that predicts a class."""

    def __init__(
        self,
        model_dir: Any = None,
        n_classes: int = 2,
        weight_column_name: str | None = None,
        linear_feature_columns: Any = None,
        linear_optimizer: Any = None,
        _joint_linear_weights: bool = False,
        dnn_feature_columns: Any = None,
        dnn_optimizer: Any = None,
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Any = RELU,
        dnn_dropout: float | None = None,
        gradient_clip_norm: float | None = None,
        enable_centered_bias: bool = False,
        config: Any = None,
        feature_engineering_fn: Any = None,
        embedding_lr_multipliers: Any = None,
        input_layer_min_slice_size: Any = None,
        label_keys: Any = None,
        fix_global_step_increment_bug: bool = False,
    ) -> None:
        super().__init__(Classes(n_classes, label_keys), None, locals())


class DNNLinearCombinedRegressor(_Regressor):
    """A wide and deep model that predicts numbers."""

    def __init__(
        self,
        model_dir: Any = None,
        weight_column_name: str | None = None,
        linear_feature_columns: Any = None,
        linear_optimizer: Any = None,
        _joint_linear_weights: bool = False,
        dnn_feature_columns: Any = None,
        dnn_optimizer: Any = None,
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Any = RELU,
        dnn_dropout: float | None = None,
        gradient_clip_norm: float | None = None,
        enable_centered_bias: bool = False,
        label_dimension: int = 1,
        config: Any = None,
        feature_engineering_fn: Any = None,
        embedding_lr_multipliers: Any = None,
        input_layer_min_slice_size: Any = None,
        fix_global_step_increment_bug: bool = False,
    ) -> None:
        super().__init__(Scores(label_dimension), None, locals())
