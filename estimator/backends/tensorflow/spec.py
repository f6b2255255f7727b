"""What a `model_fn` is given, and what it returns."""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from estimator.backends.tensorflow import tf
from estimator.errors import ConfigError


class ModeKeys:
    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


class EstimatorSpec(NamedTuple):
    """Training needs `loss` and `train_op`, evaluation `loss`, and prediction `predictions`."""

    mode: str
    predictions: Any = None
    loss: Any = None
    train_op: Any = None
    eval_metric_ops: Mapping[str, Any] | None = None
    export_outputs: Mapping[str, Any] | None = None
    training_chief_hooks: Sequence[Any] | None = None
    training_hooks: Sequence[Any] | None = None
    scaffold: Any = None
    evaluation_hooks: Sequence[Any] | None = None
    prediction_hooks: Sequence[Any] | None = None


_REQUIRED = {ModeKeys.TRAIN: ("loss", "train_op"), ModeKeys.EVAL: ("loss",), ModeKeys.PREDICT: ("predictions",)}


def checked(spec: Any, mode: str) -> EstimatorSpec:
    """Returns what a `model_fn` gave, with a scalar as its loss."""
    if not isinstance(spec, EstimatorSpec):
        raise ConfigError(f"model_fn must return a tf.estimator.EstimatorSpec, not {type(spec).__name__}.")
    if missing := [name for name in _REQUIRED[mode] if getattr(spec, name) is None]:
        raise ConfigError(f"In mode {mode!r}, the EstimatorSpec of model_fn must have {' and '.join(missing)}.")
    if mode == ModeKeys.PREDICT:
        return spec
    loss = tf.convert_to_tensor(spec.loss)
    if loss.shape.num_elements() not in (1, None):
        raise ConfigError(f"The loss of model_fn must be a scalar, but its shape is {loss.shape}.")
    return spec._replace(loss=tf.reshape(loss, []))


def refuse_keras_3(create: Callable[..., Any], **options: Any) -> Any:
    """A variable creator. In such a graph, Keras 3 silently drops updates, such as those of batch normalization."""
    if any(frame.f_globals.get("__name__", "").startswith("keras.src.") for frame, _ in traceback.walk_stack(None)):
        raise ConfigError(
            "Keras 3 does not work in a model_fn. Use tf.keras or tf.layers of estimator.compat, or import tf_keras. "
            "For a library that imports Keras through TensorFlow, import estimator.compat before either."
        )
    return create(**options)


def call_with_known(function: Callable[..., Any], **offered: Any) -> Any:
    """Calls a `model_fn` or an `input_fn` with those of the arguments that it names, and that no partial has bound."""
    bound = getattr(function, "keywords", ())
    names = [name for name in inspect.signature(function).parameters if name in offered and name not in bound]
    return function(**{name: offered[name] for name in names})
