"""tf.estimator.export: what a SavedModel receives and gives, and the signatures that it gets from those."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from estimator import storage
from estimator.backends.tensorflow import tf
from estimator.backends.tensorflow.export import SavedModel
from estimator.backends.tensorflow.model import ModelFnEstimator
from estimator.backends.tensorflow.spec import ModeKeys
from estimator.compat.unsupported import missing_from
from estimator.errors import ConfigError, listed
from estimator.run.checkpoints import exports, saved_models

__getattr__ = missing_from("tf.estimator.export")

_DEFAULT = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


class TensorServingInputReceiver:
    """Says which tensors a request feeds, and the features that the `model_fn` gets from them."""

    def __init__(self, features: Any, receiver_tensors: Any, receiver_tensors_alternatives: Any = None) -> None:
        self.features = features
        self.receiver_tensors = _named(receiver_tensors, "input")
        alternatives = receiver_tensors_alternatives or {}
        self.receiver_tensors_alternatives = {name: _named(each, "input") for name, each in alternatives.items()}


class ServingInputReceiver(TensorServingInputReceiver):
    """Its features are always a dict."""

    def __init__(self, features: Any, receiver_tensors: Any, receiver_tensors_alternatives: Any = None) -> None:
        super().__init__(_named(features, "feature"), receiver_tensors, receiver_tensors_alternatives)


def build_parsing_serving_input_receiver_fn(feature_spec: Any, default_batch_size: Any = None) -> Callable[[], Any]:
    def receive() -> ServingInputReceiver:
        examples = tf.placeholder(tf.string, [default_batch_size], "input_example_tensor")
        return ServingInputReceiver(tf.io.parse_example(examples, feature_spec), {"examples": examples})

    return receive


def build_raw_serving_input_receiver_fn(features: Any, default_batch_size: Any = None) -> Callable[[], Any]:
    """Returns a receiver of tensors like these, which may be of any graph."""

    def placeholder(like: Any) -> Any:
        name = like.op.name if tf.is_symbolic_tensor(like) else None
        return tf.placeholder(like.dtype, tf.TensorShape([default_batch_size]).concatenate(like.shape[1:]), name)

    def receive() -> ServingInputReceiver:
        inputs = {key: placeholder(each) for key, each in features.items()}
        return ServingInputReceiver(inputs, inputs)

    return receive


class ExportOutput:
    def as_signature_def(self, receiver_tensors: Mapping[str, Any]) -> Any:
        """Raises a ValueError if it cannot be served from these inputs."""
        raise NotImplementedError


class PredictOutput(ExportOutput):
    def __init__(self, outputs: Any) -> None:
        named = _named(outputs, "output")
        self.outputs = {"/".join(key) if isinstance(key, tuple) else key: each for key, each in named.items()}

    def as_signature_def(self, receiver_tensors: Mapping[str, Any]) -> Any:
        return tf.saved_model.predict_signature_def(receiver_tensors, self.outputs)


class ClassificationOutput(ExportOutput):
    def __init__(self, scores: Any = None, classes: Any = None) -> None:
        if classes is not None and classes.dtype != tf.string:
            raise ConfigError(f"ClassificationOutput's classes must be strings, not {classes!r}. Use tf.as_string.")
        self.scores = scores
        self.classes = classes

    def as_signature_def(self, receiver_tensors: Mapping[str, Any]) -> Any:
        return tf.saved_model.classification_signature_def(_examples(receiver_tensors), self.classes, self.scores)


class RegressionOutput(ExportOutput):
    def __init__(self, value: Any) -> None:
        self.value = value

    def as_signature_def(self, receiver_tensors: Mapping[str, Any]) -> Any:
        return tf.saved_model.regression_signature_def(_examples(receiver_tensors), self.value)


class Recipe(NamedTuple):
    """How a model is to be exported, whichever its weights."""

    receiver_fn: Any
    assets_extra: Any = None
    as_text: bool = False
    strip_default_attrs: bool = True

    def export(self, model: ModelFnEstimator, export_dir: Any, checkpoint_path: Any, **note: Any) -> bytes:
        """`note` is JSON data to keep with the export."""
        exports.check_folder(export_dir, model.model_dir)
        options: dict[str, Any] = {"as_text": bool(self.as_text), "strip_default_attrs": bool(self.strip_default_attrs)}
        with model.new_graph(), tf.Session(config=model.config_proto()) as session:
            saved = SavedModel(session, *self.build(model), self.assets_extra or {})
            saved.restore(model, checkpoint_path)
            note |= options | {"checksum": saved.checksum()}
            folder = saved_models.write(storage.resolve(export_dir), functools.partial(saved.save, **options), note)
        return os.path.join(os.fsencode(export_dir), folder.name.encode())

    def build(self, model: ModelFnEstimator) -> tuple[Any, dict[str, Any]]:
        """Builds the model in the default graph, and returns its Scaffold and signatures."""
        with model.building():
            receiver = self.receiver_fn() if callable(self.receiver_fn) else None
        if not isinstance(receiver, TensorServingInputReceiver):
            raise ConfigError(f"serving_input_receiver_fn must return a ServingInputReceiver: {self.receiver_fn!r}.")
        spec = model.call_model_fn(receiver.features, None, ModeKeys.PREDICT)
        outputs = spec.export_outputs or {_DEFAULT: PredictOutput(spec.predictions)}
        return spec.scaffold or tf.train.Scaffold(), _signatures(receiver, outputs)


def _signatures(receiver: TensorServingInputReceiver, outputs: Any) -> dict[str, Any]:
    """As in TensorFlow, an output that does not suit the inputs is left out. Then "predict" may be the default."""
    if not (isinstance(outputs, Mapping) and all(isinstance(each, ExportOutput) for each in outputs.values())):
        raise ConfigError(f"export_outputs must be a dict of PredictOutput and its kin, not {outputs!r:.200}.")
    if len(outputs) == 1:
        outputs = {_DEFAULT: next(iter(outputs.values())), **outputs}
    if _DEFAULT not in outputs:
        raise ConfigError(f"One of the export_outputs must be called {_DEFAULT!r}, but they are {listed(outputs)}.")
    groups = {f"{name}:": each for name, each in receiver.receiver_tensors_alternatives.items()}
    signatures = {}
    for prefix, inputs in ({"": receiver.receiver_tensors} | groups).items():
        for name, output in outputs.items():
            try:
                signatures[f"{prefix}{name or None}"] = output.as_signature_def(inputs)
            except ValueError as error:
                reason = f"The signature {prefix}{name} cannot be served. {error}"
                tf.logging.info(reason)
    if not signatures:
        raise ConfigError(f"{reason} Use a PredictOutput, or build_parsing_serving_input_receiver_fn.")
    if "predict" in signatures:
        signatures.setdefault(_DEFAULT, signatures["predict"])
    return signatures


def _named(tensors: Any, default: str) -> dict[Any, Any]:
    named = dict(tensors) if isinstance(tensors, Mapping) else {default: tensors}
    if wrong := [key for key, each in named.items() if not tf.is_tensor(each)]:
        raise ConfigError(f"The {default} {wrong[0]!r} of an export must be a tensor, not {named[wrong[0]]!r:.80}.")
    return named


def _examples(inputs: Mapping[str, Any]) -> Any:
    if len(inputs) != 1:
        raise ValueError(f"It takes one input, of serialized Examples, and not {listed(inputs)}.")
    return next(iter(inputs.values()))
