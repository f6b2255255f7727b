"""A SavedModel as a server holds it. Importing this needs TensorFlow, which runs each request whole."""

import threading
from collections.abc import Mapping
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format

from estimator.backends.tensorflow import tf
from estimator.data import SparseTensor
from estimator.errors import CheckpointError, DataError, listed
from estimator.run.checkpoints import saved_models
from estimator.serving import bodies, json_tensors
from estimator.serving.redaction import without_paths

_LISTS = {"string": "bytes_list", "float32": "float_list", "int64": "int64_list"}
_TYPES_OF_KEYS = ("sparse_types", "Tdense", "ragged_value_types")  # Attributes of the operation that parses Examples.


class SavedModelServable:
    """Answers as a `Servable` does."""

    def __init__(self, folder: Path) -> None:
        self._session = tf.Session(graph=tf.Graph())
        try:
            with saved_models.on_disk(folder) as local, self._session.graph.as_default():
                loaded = tf.saved_model.loader.load(self._session, [tf.saved_model.SERVING], str(local))
        except (tf.errors.OpError, OSError, RuntimeError, ValueError) as error:
            raise CheckpointError(f"TensorFlow cannot load {folder}: {_reason(error)}") from error
        self._signatures = {name: each for name, each in loaded.signature_def.items() if each.inputs}
        self._feature_types = _parsed_types(self._session.graph)
        self.metadata = {name: _metadata(each) for name, each in self._signatures.items()}

    def answer(self, method: str, body: bytes | bytearray, abandoned: threading.Event | None = None) -> dict[str, Any]:
        if abandoned and abandoned.is_set():
            raise CancelledError
        request = json_tensors.parse(body)
        name = bodies.signature_name(request, self._signatures)
        signature = self._signatures[name]
        if method == "predict":
            return self._predict(request, signature)
        if (own_method := signature.method_name.rpartition("/")[2]) != method:
            raise DataError(f"The signature {name!r} is for {own_method}, and cannot {method}.")
        examples = [self._serialized(each) for each in bodies.examples(request)]
        outputs = self._run(signature, {"inputs": np.array(examples, object)}, len(examples))
        return {"results": _classified(outputs) if method == "classify" else bodies.regressed(outputs)}

    def answer_at_once(self, body: bytes | bytearray) -> None:
        """A program may take any time."""

    def _predict(self, request: Mapping[str, Any], signature: Any) -> dict[str, Any]:
        by_row = bodies.is_by_row(request)
        keys = sorted(signature.inputs)
        given = request.get("inputs")
        rows = json_tensors.checked_rows(request["instances"], "'instances'") if by_row else []
        if by_row:
            given = bodies.columns(rows, keys, "instance") if isinstance(rows[0], dict) else rows
        given = bodies.by_name(given, keys)
        if missing := [key for key in keys if key not in given]:
            raise DataError(f"Missing named input: {missing[0]!r}. The model takes {listed(keys)}.")
        feeds = {key: _array(key, given[key], self._tensor(signature.inputs[key])) for key in keys}
        return bodies.predicted(self._run(signature, feeds, len(rows)), by_row)

    def _serialized(self, features: Mapping[str, Any]) -> bytes:
        """A feature gets the type that the graph parses it as, since JSON does not tell 1 from 1.0."""
        example = tf.train.Example()
        for name, given in features.items():
            if given is None:
                continue
            values = json_tensors.to_sparse(name, [_flat(given)], self._feature_types.get(name)).values
            dtype = {"O": "string", "f": "float32"}.get(values.dtype.kind, "int64")
            plain = map(_encoded, values) if dtype == "string" else values.astype(dtype).tolist()
            getattr(example.features.feature[name], _LISTS[dtype]).value.extend(plain)
        return example.SerializeToString()

    def _run(self, signature: Any, inputs: Mapping[str, Any], rows: int) -> dict[str, np.ndarray]:
        """Unless `rows` is 0, each output must have that many."""
        feeds = {self._tensor(signature.inputs[key]): value for key, value in inputs.items()}
        fetches = {key: self._tensor(signature.outputs[key]) for key in sorted(signature.outputs)}
        if sparse := [key for key, tensor in fetches.items() if not isinstance(tensor, tf.Tensor)]:
            raise DataError(f"The output {listed(sparse)} is not a dense tensor, so JSON cannot hold it.")
        try:
            results = self._session.run(fetches, feeds)
        except (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError, ValueError) as error:
            raise DataError(f"The model refused the input {listed(inputs)}. {without_paths(_reason(error))}") from None
        outputs = {key: np.asarray(each, object if type(each) is bytes else None) for key, each in results.items()}
        if rows and (others := [key for key, array in outputs.items() if array.shape[:1] != (rows,)]):
            raise DataError(f"The output {listed(others)} has no row for each example. Use :predict with 'inputs'.")
        bodies.check_answer(bodies.json_bytes(outputs), rows or len(np.atleast_1d(next(iter(outputs.values())))))
        return outputs

    def _tensor(self, info: Any) -> Any:
        return tf.saved_model.get_tensor_from_tensor_info(info, self._session.graph)


def _array(key: str, given: Any, tensor: Any) -> Any:
    """A value may stand for a list of one, and the other way round."""
    dtype = tensor.dtype.name
    if not isinstance(given, list):
        return json_tensors.to_sparse(key, [[given]], dtype).values.reshape(())
    rows = json_tensors.checked_rows(given, f"The input {key!r}")
    if isinstance(tensor, tf.SparseTensor):
        sparse = json_tensors.to_sparse(key, rows, dtype)
        return tf.SparseTensorValue(sparse.indices, sparse.values, sparse.dense_shape)
    array = json_tensors.to_array(key, rows, dtype)
    if isinstance(array, SparseTensor):
        raise DataError(f"The input {key!r} has lists of unequal length, but the model takes {tensor.shape}.")
    if tensor.shape.rank and array.size == len(rows):
        array = array.reshape(-1, *[1] * (tensor.shape.rank - 1))
    if not tensor.shape.is_compatible_with(array.shape):
        raise DataError(f"The input {key!r} has the shape {array.shape}, but the model takes {tensor.shape}.")
    return array


def _classified(outputs: Mapping[str, np.ndarray]) -> list[Any]:
    """As in TensorFlow Serving, a signature without classes gives empty names, and one without scores zeros."""
    shapes = {array.shape for array in outputs.values()}
    shape = shapes.pop()
    if shapes or len(shape) != 2:
        raise DataError("To classify, the model's classes and scores must both have the shape [examples, classes].")
    names = json_tensors.to_lists("classes", outputs.get("classes", np.full(shape, "")))
    scores = outputs.get("scores", np.zeros(shape)).tolist()
    return [list(zip(*row, strict=True)) for row in zip(names, scores, strict=True)]


def _parsed_types(graph: Any) -> dict[str, str]:
    """Returns the type of each feature that the graph reads from Examples."""
    types: dict[str, str] = {}
    for operation in graph.get_operations():
        if operation.type == "ParseExampleV2":
            for keys, attribute in zip(operation.inputs[2:5], _TYPES_OF_KEYS, strict=True):
                names = map(bytes.decode, tf.get_static_value(keys))
                types |= dict(zip(names, (each.name for each in operation.get_attr(attribute)), strict=True))
    return types


def _metadata(signature: Any) -> dict[str, Any]:
    plain = json_format.MessageToDict(signature, preserving_proto_field_name=True)
    for tensor in (*plain["inputs"].values(), *plain["outputs"].values()):  # TensorFlow Serving spells out defaults.
        shape = tensor.get("tensor_shape", {})
        sizes = [{"size": each.get("size", "0"), "name": ""} for each in shape.get("dim", ())]
        tensor["tensor_shape"] = {"dim": sizes, "unknown_rank": shape.get("unknown_rank", False)}
    return plain


def _flat(value: Any) -> list[Any]:
    return [each for part in value for each in _flat(part)] if isinstance(value, list) else [value]


def _encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="replace")


def _reason(error: Exception) -> str:
    """Of an operation's error, leaves out the stack that built the operation."""
    while isinstance(error.__context__, tf.errors.OpError):
        error = error.__context__
    return getattr(error, "message", str(error)).strip().partition("\n\t")[0].rpartition("\n")[2]
