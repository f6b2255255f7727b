"""Between a session and arrays, under the names that TensorFlow's checkpoints have.

It goes through a Saver's own operations, so that partitioned variables, mutable tables and a Scaffold's own Saver all
work. Those operations are run without their files: what they would write is fetched, and what they would read is fed.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator.backends.tensorflow import nodes, tf

TEXT = ":text"  # Ends the name of an array of strings, which is stored as the bytes of its TensorProto.


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...] | None  # Of the whole, if this is one partition.
    region: Any
    tensor: Any


class Variables:
    """All that one Saver saves.

    Attributes:
        names: Each array's name, as `read` gives it.
    """

    def __init__(self, saver: Any) -> None:
        graph = tf.get_default_graph()
        definition = saver.saver_def
        self._saved: list[_Entry] = []
        self._restored: list[_Entry] = []
        self._restore_op = graph.as_graph_element(definition.restore_op_name) if definition else tf.no_op()
        ends = [graph.as_graph_element(definition.save_tensor_name).op, self._restore_op] if definition else []
        for operation in nodes.ancestors(ends):
            if operation.type == "SaveV2":
                self._saved += _entries(operation, operation.inputs[3:])
            elif operation.type == "RestoreV2":
                self._restored += _entries(operation, operation.outputs)
        self.names = list(dict.fromkeys(each.name for each in self._saved))

    def outlines(self) -> dict[str, np.ndarray]:
        """Returns arrays of the right types and, where the graph knows them, shapes. They take no memory."""
        found = {}
        for name, shape, _, tensor in self._saved:
            dtype = np.uint8 if name.endswith(TEXT) else tensor.dtype.base_dtype.as_numpy_dtype
            known = shape or (tensor.shape.as_list() if tensor.shape.is_fully_defined() else ())
            found[name] = np.broadcast_to(np.zeros((), dtype), known)
        return found

    def has_fixed_shape(self, name: str) -> bool:
        return not name.endswith(TEXT) and all(each.tensor.shape.is_fully_defined() for each in self._of(name))

    def read(self, session: Any, name: str | None = None) -> dict[str, np.ndarray]:
        """Returns all the arrays, or only one."""
        entries = self._saved if name is None else self._of(name)
        arrays: dict[str, np.ndarray] = {}
        for entry, value in zip(entries, session.run([each.tensor for each in entries]), strict=True):
            if entry.shape is None:
                arrays[entry.name] = encoded(value) if entry.name.endswith(TEXT) else np.asarray(value)
            else:
                arrays.setdefault(entry.name, np.empty(entry.shape, value.dtype))[entry.region] = value
        return arrays

    def write(self, session: Any, array_of: Callable[[str], np.ndarray]) -> None:
        arrays = {name: decoded(name, array_of(name)) for name in self.names}
        session.run(self._restore_op, {each.tensor: arrays[each.name][each.region] for each in self._restored})

    def _of(self, name: str) -> list[_Entry]:
        return [each for each in self._saved if each.name == name]


def encoded(strings: Any) -> np.ndarray:
    return np.frombuffer(tf.make_tensor_proto(strings, tf.string).SerializeToString(), np.uint8)


def decoded(name: str, array: np.ndarray) -> np.ndarray:
    if not name.endswith(TEXT) or array.dtype == object:
        return np.asarray(array)
    return tf.make_ndarray(type(tf.make_tensor_proto(0)).FromString(array.tobytes()))


def under_tensorflows_names(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removesuffix(TEXT): decoded(name, array) for name, array in arrays.items()}


def _entries(operation: Any, tensors: Any) -> list[_Entry]:
    """A partition is described as in "10 4 0,5:-": the whole shape, and then the start and length on each axis."""
    names, partitions = (tf.get_static_value(each) for each in operation.inputs[1:3])
    entries = []
    for name, partition, tensor in zip(names, partitions, tensors, strict=True):
        *sizes, spans = partition.decode().split(" ")
        bounds = [None if span == "-" else tuple(map(int, span.split(","))) for span in spans.split(":") if span]
        region = tuple(slice(None) if each is None else slice(each[0], sum(each)) for each in bounds)
        suffix = TEXT if tensor.dtype.base_dtype == tf.string else ""
        entries.append(_Entry(name.decode() + suffix, tuple(map(int, sizes)) or None, region or ..., tensor))
    return entries
