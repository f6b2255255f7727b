"""One export as a server holds it: it answers the bodies of predict, classify and regress requests."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from estimator.data import SparseTensor, parse_example
from estimator.data.batches import select
from estimator.data.records import Record
from estimator.errors import DataError, listed
from estimator.metrics.charts import class_names
from estimator.serving import bodies, json_tensors
from estimator.serving.export import Export
from estimator.serving.json_tensors import checked_rows, to_array, to_cell, to_feature, to_lists
from estimator.serving.redaction import without_paths
from estimator.serving.signatures import Signature, Tensor, signatures_of

_BATCH_SIZE = 1024  # It bounds the memory that one large request takes.
_MAX_RECORD_BYTES = 32 << 10

_log = logging.getLogger(__name__)


class Servable:
    """Only one thread at a time may ask it for an answer."""

    def __init__(self, export: Export) -> None:
        self._predictor = export.predictor
        self._classes = export.classes
        self._signatures = signatures_of(export.section, export.predictor.metadata)
        self._is_canned = bool(export.predictor.metadata.input_types)  # If so, it checks the shapes itself.
        self._abandoned: threading.Event | None = None
        self._blank_bytes = 0  # Of the answer for one blank row.
        self.metadata = {name: self._with_outputs(each).metadata() for name, each in self._signatures.items()}

    def answer(self, method: str, body: bytes | bytearray, abandoned: threading.Event | None = None) -> dict[str, Any]:
        """Raises CancelledError before the next batch once `abandoned` is set. A DataError is for the client."""
        self._abandoned = abandoned
        request = json_tensors.parse(body)
        name = bodies.signature_name(request, self._signatures)
        signature = self._signatures[name]
        if method == "predict":
            return self._predict(request, signature)
        if signature.method not in (None, method):
            raise DataError(f"The signature {name!r} is for {signature.method}, and cannot {method}.")
        outputs = self._run(self._examples(request, signature), signature)
        return {"results": self._classified(outputs, signature) if method == "classify" else bodies.regressed(outputs)}

    def answer_at_once(self, body: bytes | bytearray) -> dict[str, Any] | None:
        """Answers a predict request if that is sure to be quick: a canned model, and one instance of single values."""
        if not self._predictor.reads_records or len(body) > _MAX_RECORD_BYTES:
            return None
        self._abandoned = None
        request = json_tensors.parse(body)
        signature = self._signatures[bodies.signature_name(request, self._signatures)]
        instances = request["instances"] if bodies.is_by_row(request) else None
        if type(instances) is list and len(instances) == 1 and (record := _as_record(instances[0], signature)):
            return bodies.predicted(self._run(record, signature), by_row=True)
        return None

    def _predict(self, request: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
        if by_row := bodies.is_by_row(request):
            given: Any = checked_rows(request["instances"], "'instances'")
            if isinstance(given[0], dict):
                given = bodies.columns(given, self._inputs(signature, given[0]), "instance")
        else:
            given = request["inputs"]
        features = self._features(bodies.by_name(given, signature.inputs), signature)
        return bodies.predicted(self._run(features, signature), by_row)

    def _inputs(self, signature: Signature, given: Mapping[str, Any]) -> Mapping[str, Tensor]:
        """A model of the user's need not read all that it was trained with, and says itself what it lacks."""
        if self._is_canned or signature.method:
            return signature.inputs
        return {key: signature.inputs.get(key) or Tensor(key) for key in given}

    def _features(self, columns: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for key, tensor in self._inputs(signature, columns).items():
            if key not in columns:
                raise DataError(f"Missing named input: {key!r}. The model takes {listed(signature.inputs)}.")
            rows = checked_rows(columns[key], f"The input {key!r}")
            if tensor.examples is None:
                features[tensor.name] = self._shaped(key, to_array(key, rows, tensor.dtype), tensor)
            elif set(map(type, rows)) <= {bytes, str}:
                records = [row if type(row) is bytes else row.encode(errors="replace") for row in rows]
                try:
                    features |= parse_example(records, tensor.examples)
                except DataError as error:
                    raise DataError(f"The input {key!r} holds a bad Example. {error}") from None
            else:
                raise DataError(f'The input {key!r} takes serialized Examples, each as {{"b64": "..."}}.')
        if len(sizes := {name: len(column) for name, column in features.items()}) < 1 or len(set(sizes.values())) > 1:
            raise DataError(f"Every input needs a value for each example, but their sizes are {sizes}.")
        return features

    def _shaped(self, key: str, array: Any, tensor: Tensor) -> Any:
        """A size may differ from that of training, as a sequence's does, but the number of axes may not."""
        if self._is_canned or tensor.shape is None:
            return array
        if isinstance(array, SparseTensor) or array.ndim != len(tensor.shape):
            found = "lists of unequal length" if isinstance(array, SparseTensor) else f"the shape {list(array.shape)}"
            raise DataError(f"The input {key!r} has {found}, but the model takes {list(tensor.shape)}.")
        return array

    def _examples(self, request: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
        examples = bodies.examples(request)
        if specs := next((each.examples for each in signature.inputs.values() if each.examples), None):
            return {name: to_feature(name, [each.get(name) for each in examples], spec) for name, spec in specs.items()}
        columns = bodies.columns(examples, self._inputs(signature, examples[0]), "example")
        for key, rows in columns.items():  # An Example does not tell a value from a list of one.
            if key in signature.inputs and signature.inputs[key].shape == (-1,):
                columns[key] = [row[0] if type(row) is list and len(row) == 1 else row for row in rows]
        return self._features(columns, signature)

    def _run(self, features: Mapping[str, Any], signature: Signature) -> dict[str, np.ndarray]:
        size = _size(features)
        parts = []
        with _naming_inputs(features):
            if (
                size * self._blank_bytes > bodies.MAX_ANSWER_BYTES
            ):  # Even one batch may be too much, so one row goes first.
                bodies.check_answer(
                    size * bodies.json_bytes(self._outputs(select(features, slice(1)), signature)), size
                )
            total = 0
            for start in range(0, size, _BATCH_SIZE):
                end = min(start + _BATCH_SIZE, size)
                batch = select(features, slice(start, end)) if size > _BATCH_SIZE else features
                parts.append(self._outputs(batch, signature))
                total += bodies.json_bytes(parts[-1])
                bodies.check_answer(total * size // end, size)
            self._predictor.observe(features)
            if len(parts) == 1:
                return parts[0]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _outputs(self, batch: Mapping[str, Any], signature: Signature) -> dict[str, np.ndarray]:
        if self._abandoned and self._abandoned.is_set():
            raise CancelledError
        raw = {name: np.asarray(array) for name, array in self._predictor.forward(batch).items() if np.ndim(array)}
        found = dict(self._predictor.decode(raw))
        if not signature.outputs:
            return found
        if classes := self._classes:
            size = _size(batch)
            found["class_ids"] = raw["classes"]
            found["all_class_ids"] = np.tile(np.arange(len(classes)), (size, 1))
            found["all_classes"] = np.tile(np.array(classes), (size, 1))
        return {key: _cast(found[tensor.name], tensor) for key, tensor in signature.outputs.items()}

    def _classified(self, outputs: Mapping[str, np.ndarray], signature: Signature) -> list[Any]:
        scores = outputs.get("scores" if signature.method else "probabilities")
        if scores is None or scores.ndim != 2:
            raise DataError(f"To classify, the model must predict 'probabilities', but it has {listed(outputs)}.")
        if signature.method and "classes" in outputs:
            names = to_lists("classes", outputs["classes"])
        else:
            names = [class_names(self._classes or range(scores.shape[1]))] * len(scores)
            bodies.check_answer(len(str(names[0])) * len(scores), len(scores))
        return [list(zip(*row, strict=True)) for row in zip(names, scores.tolist(), strict=True)]

    def _with_outputs(self, signature: Signature) -> Signature:
        """Learns the outputs from one blank row. That also builds the model before the first request."""
        with contextlib.suppress(Exception):  # A model need not accept such a row.
            blank = {each.name: _blank(each) for each in signature.inputs.values() if each.examples is None}
            found = self._run(blank, signature)
            self._blank_bytes = max(self._blank_bytes, bodies.json_bytes(found))
            outputs = {
                name: Tensor(name, "string" if array.dtype.kind in "OSUT" else array.dtype.name, (-1, *array.shape[1:]))
                for name, array in found.items()
            }
            return dataclasses.replace(signature, outputs=signature.outputs or outputs)
        return signature


@contextlib.contextmanager
def _naming_inputs(features: Mapping[str, Any]) -> Iterator[None]:
    """A user's layers refuse a shape or an id without saying of which input, so this names all that they got."""
    try:
        yield
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        if isinstance(error, DataError) and not error.__cause__:
            raise
        reason = f"{type(error).__name__}: {error}"
        if (shown := without_paths(reason)) != reason:
            _log.warning("The model refused a request. %s", reason)
        raise DataError(f"The model refused the input {listed(features)}. {shown}") from None


def _as_record(instance: Any, signature: Signature) -> Record | None:
    """Returns an instance's features, if each input has a single value of its type."""
    if type(instance) is not dict:
        return None
    cells = {}
    for key, tensor in signature.inputs.items():
        cell = to_cell(instance[key], tensor.dtype) if key in instance and tensor.examples is None else None
        if cell is None:
            return None
        cells[tensor.name] = cell
    return Record(cells)


def _size(features: Mapping[str, Any]) -> int:
    return 1 if type(features) is Record else len(next(iter(features.values())))


def _cast(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    if tensor.dtype == "string":
        array = np.array(class_names(array.ravel().tolist()), object).reshape(array.shape)
    elif tensor.dtype:
        array = array.astype(tensor.dtype)
    return array if tensor.shape is None else array.reshape(tensor.shape)


def _blank(tensor: Tensor) -> np.ndarray:
    shape = [1 if size < 0 else size for size in tensor.shape or (1,)]
    return np.full(shape, "", object) if tensor.dtype == "string" else np.zeros(shape, tensor.dtype)
