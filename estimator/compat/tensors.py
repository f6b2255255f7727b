"""Tensors are NumPy arrays. Only one whose value comes later, such as a placeholder, is a `Deferred`."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from estimator.compat.unsupported import missing_from, refuse
from estimator.data import SparseTensor
from estimator.data.batches import leaves, map_leaves
from estimator.errors import DataError


class DType(str):
    """A type's name, which NumPy and our own readers take as it is."""

    name = property(str.__str__)
    as_numpy_dtype = property(lambda self: object if self == "string" else np.dtype(self.name).type)
    is_integer = property(lambda self: "int" in self)
    is_floating = property(lambda self: "float" in self)

    def __repr__(self) -> str:
        return f"tf.{self.name}"


def as_dtype(type_value: Any) -> DType:
    """Returns the type for a name, or for a type of NumPy or Python."""
    is_text = (isinstance(type_value, str) and type_value == "string") or np.dtype(type_value).kind in "OSUT"
    return DType("string" if is_text else np.dtype(type_value).name)


class Tensor(np.ndarray):
    """An array that a script is handed, with the methods that it may call on one."""

    def numpy(self) -> Any:
        return np.asarray(self)[()]


class Deferred(NDArrayOperatorsMixin):
    """`function(*arguments, **options)`, to be computed once the sources among them have values."""

    def __init__(self, function: Callable[..., Any] | None, /, *arguments: Any, **options: Any) -> None:
        self.function, self.arguments, self.options = function, arguments, options

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> "Deferred":
        return Deferred(getattr(ufunc, method), *inputs, **options)  # Without `out`, as `x += 1` makes a new tensor.

    def __getitem__(self, key: Any) -> "Deferred":
        return Deferred(operator.getitem, self, key)

    def __getattr__(self, name: str) -> Any:
        return missing_from("tf.Tensor")(name)

    def _unknown(self, *args: Any, **kwargs: Any) -> Any:
        refuse("reading a tensor that has no value yet", "Do this in a function given to Dataset.map, on NumPy arrays")

    __bool__ = __iter__ = __array__ = _unknown


class Source(Deferred):
    """A value that is fed: a placeholder, an iterator's next element, or something that a hook fetches."""

    def __init__(self, name: str | None = None, **details: Any) -> None:
        super().__init__(None)
        self.name = name
        self.__dict__.update(details)


def deferring(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an operation of a function of arrays. It takes TensorFlow's `name`, which only labels."""

    @functools.wraps(function)
    def operation(*arguments: Any, name: str | None = None, **options: Any) -> Any:
        if deferred_in((arguments, options)):
            return Deferred(function, *arguments, **options)
        return function(*arguments, **options)

    return operation


def deferred_in(tree: Any) -> list[Deferred]:
    found = []
    for leaf in leaves(tree):
        found += [each for each in (leaf if isinstance(leaf, list) else [leaf]) if isinstance(each, Deferred)]
    return found


def sources_of(tree: Any) -> list[Source]:
    found: dict[int, Source] = {}
    for node in deferred_in(tree):
        below = [node] if isinstance(node, Source) else sources_of((node.arguments, node.options))
        found |= {id(source): source for source in below}
    return list(found.values())


def compute(tree: Any, feed: Callable[[Source], Any]) -> Any:
    """Returns `tree` with a value in place of each Deferred. Each is computed once."""
    values: dict[int, Any] = {}

    def value_of(node: Any) -> Any:
        if not isinstance(node, Deferred):
            return node
        if id(node) not in values:
            arguments, options = map_leaves(value_of, (node.arguments, node.options))
            values[id(node)] = node.function(*arguments, **options) if node.function else feed(cast(Source, node))
        return values[id(node)]

    return map_leaves(value_of, tree)


def as_array(value: Any, dtype: Any = None) -> Any:
    """Converts as TensorFlow does: Python's numbers take 32 bits, and arrays keep their type."""
    if value is None or isinstance(value, SparseTensor):
        return value
    if dtype is not None:
        return np.asarray(value, as_dtype(dtype).as_numpy_dtype)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise DataError(f"Cannot make a tensor: {error} For rows of unequal length, use a SparseTensor.") from error
    if array.dtype.kind in "SUT":
        return np.asarray(value, object)
    if hasattr(value, "shape") or array.dtype.kind not in "if":
        return array
    narrow = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
    return narrow if array.dtype.kind == "f" or (narrow == array).all() else array


def as_arrays(tree: Any) -> Any:
    """Converts inside dicts and tuples. A list is one tensor."""
    return map_leaves(as_array, tree, into_lists=False)


def as_bytes(text: Any, encoding: str = "utf-8") -> Any:
    """Encodes text, and passes anything else on."""
    return text.encode(encoding) if isinstance(text, str) else text


def as_text(text: Any, encoding: str = "utf-8") -> Any:
    """Decodes bytes, and passes anything else on."""
    return text.decode(encoding) if isinstance(text, bytes) else text


def only(mapping: Mapping[str, Any], what: str) -> Any:
    if len(mapping) != 1:
        raise DataError(f"Expected one of {what}, but there are {list(mapping)}. Name the one to use.")
    return next(iter(mapping.values()))
