"""tf.estimator.export: serving input receivers, and the signatures that an export gets from one."""

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator import FixedLenFeature
from estimator.compat import ops, parsing
from estimator.compat.columns import BARE
from estimator.compat.tensors import Deferred, Source, as_text
from estimator.compat.unsupported import missing_from, refuse, refuse_given
from estimator.errors import ConfigError, listed

# The server gives each feature the shape that its column reads, so these need not be stored.
_RESHAPING = [op.__wrapped__ for op in (ops.identity, ops.reshape, ops.expand_dims, ops.squeeze)]  # type: ignore[attr-defined]


class ServingInputReceiver:
    """Says how a request's tensors become features."""

    def __init__(self, features: Any, receiver_tensors: Any, receiver_tensors_alternatives: Any = None) -> None:
        refuse_given(
            "ServingInputReceiver", "Export once for each", receiver_tensors_alternatives=receiver_tensors_alternatives
        )
        self.features = features if isinstance(features, Mapping) else {"feature": features}
        self.receiver_tensors = (
            receiver_tensors if isinstance(receiver_tensors, Mapping) else {"input": receiver_tensors}
        )


class InputFnOps(NamedTuple):
    """tf.contrib.learn's form of a receiver."""

    features: Any
    labels: Any
    default_inputs: Any


def build_parsing_serving_input_receiver_fn(feature_spec: Any, default_batch_size: Any = None) -> Callable[[], Any]:
    """Returns a receiver of serialized Examples. The server takes batches of any size."""
    examples = ops.placeholder("string", [None])
    return lambda: ServingInputReceiver(parsing.parse_example(examples, feature_spec), {"examples": examples})


def build_raw_serving_input_receiver_fn(features: Any, default_batch_size: Any = None) -> Callable[[], Any]:
    """Returns a receiver of the features themselves, with the types and shapes of these tensors."""
    inputs = {name: ops.placeholder(each.dtype, each.shape) for name, each in features.items()}
    return lambda: ServingInputReceiver(dict(inputs), inputs)


def inputs_of(receiver: Any, needed: Collection[str]) -> dict[str, dict[str, Any]]:
    """Describes a receiver's inputs, unless it computes one of the `needed` features, which no export could."""
    if isinstance(receiver, InputFnOps):
        receiver = ServingInputReceiver(receiver.features, receiver.default_inputs)
    if not isinstance(receiver, ServingInputReceiver):
        raise ConfigError(f"A serving input function must return a ServingInputReceiver, not {receiver!r:.80}.")
    if not all(isinstance(each, Source) for each in receiver.receiver_tensors.values()):
        raise ConfigError("Each of a receiver's receiver_tensors must be a tf.placeholder.")
    keys = {id(tensor): key for key, tensor in receiver.receiver_tensors.items()}
    inputs: dict[str, dict[str, Any]] = {
        key: {"dtype": str(tensor.dtype), "shape": _shape(tensor.shape)}
        for key, tensor in receiver.receiver_tensors.items()
    }
    features = {name or BARE: tensor for name, tensor in receiver.features.items()}
    for name in needed:
        if name not in features:
            raise ConfigError(f"The model reads the feature {name!r}, but the receiver gives only {listed(features)}.")
        origin = _unshaped(features[name])
        if id(origin) in keys and "feature" not in (described := inputs[keys[id(origin)]]):
            described["feature"] = name
        elif (parsed := _parsed_as(origin, name)) is not None and id(source := _unshaped(parsed.arguments[0])) in keys:
            specs = {key or BARE: _spec(spec) for key, spec in parsed.arguments[1].items()}
            inputs[keys[id(source)]] = {"dtype": "string", "shape": [-1], "examples": specs}
        else:
            refuse(
                f"a serving input receiver that computes the feature {name!r}, as an export cannot store a function",
                "Receive it as it is, by a placeholder or in Examples, and compute it in the client",
            )
    return inputs


def signatures_of(inputs: dict[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns tf.estimator's signatures. As there, classify and regress need a single input of strings."""
    signatures = {"predict": {"method": "predict", "inputs": inputs, "outputs": dict(outputs)}}
    if [each["dtype"] for each in inputs.values()] != ["string"]:
        return signatures | {"serving_default": signatures["predict"]}
    single = {"inputs": next(iter(inputs.values()))}
    if score := outputs.get("predictions", outputs.get("logistic")):
        method = "regress" if score["shape"][-1] == 1 else "predict"
        signatures["regression"] = {"method": method, "inputs": single, "outputs": {"outputs": score}}
    if "all_classes" in outputs:
        scores = {"classes": outputs["all_classes"], "scores": outputs["probabilities"]}
        signatures["classification"] = {"method": "classify", "inputs": single, "outputs": scores}
    return signatures | {"serving_default": signatures.get("classification") or signatures["regression"]}


def _unshaped(tensor: Any) -> Any:
    while isinstance(tensor, Deferred) and tensor.function in _RESHAPING:
        tensor = tensor.arguments[0] if tensor.arguments else tensor.options.get("input", tensor.options.get("tensor"))
    return tensor


def _parsed_as(tensor: Any, name: str) -> Deferred | None:
    """Returns the operation that parses Examples, if `tensor` is the feature `name` of its result."""
    if isinstance(tensor, Deferred) and tensor.function is operator.getitem:
        whole, key = tensor.arguments
        if whole.function in (parsing.parse_batch, parsing.parse_one) and (key or BARE) == name:
            return whole
    return None


def _shape(shape: Any) -> list[int] | None:
    return None if shape is None else [-1, *(-1 if size is None else int(size) for size in np.ravel(shape)[1:])]


def _spec(spec: Any) -> dict[str, Any]:
    if not isinstance(spec, FixedLenFeature):
        return {"dtype": spec.dtype, "shape": None, "default": None}
    default = spec.default_value
    if default is not None:
        default = np.asarray([as_text(each) for each in np.asarray(default, object).flat]).tolist()
    return {"dtype": spec.dtype, "shape": list(map(int, spec.shape)), "default": default}


__getattr__ = missing_from("tf.estimator.export")
