"""The few operations with which scripts prepare their input. They compute at once, in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from estimator.compat.tensors import Source, Tensor, as_array, as_bytes, as_dtype, deferring
from estimator.data import SparseTensor


def placeholder(dtype: Any, shape: Sequence[int | None] | None = None, name: str | None = None) -> Source:
    """Declares an input of a serving input receiver."""
    return Source(name, dtype=as_dtype(dtype), shape=shape)


def constant(value: Any, dtype: Any = None, shape: Any = None, name: Any = None, verify_shape: bool = False) -> Any:
    """Returns an array. With `shape`, a single value fills it."""
    array = as_array(value, dtype)
    if shape is not None:
        array = np.full(shape, array.flat[0], array.dtype) if array.size == 1 else array.reshape(shape)
    return array.view(Tensor)


def sparse_tensor(indices: Any, values: Any, dense_shape: Any = None, *, shape: Any = None) -> SparseTensor:
    """Returns an estimator.SparseTensor. `shape` is the name that `dense_shape` had before TensorFlow 1.0."""
    return SparseTensor(indices, as_array(values), shape if dense_shape is None else dense_shape)


@deferring
def convert_to_tensor(value: Any, dtype: Any = None) -> Any:
    return as_array(value, dtype)


@deferring
def cast(x: Any, dtype: Any) -> Any:
    if isinstance(x, SparseTensor):
        return SparseTensor(x.indices, cast(x.values, dtype), x.dense_shape)
    return as_array(x).astype(as_dtype(dtype).as_numpy_dtype)


@deferring
def identity(input: Any) -> Any:
    return input


@deferring
def reshape(tensor: Any, shape: Any) -> Any:
    return as_array(tensor).reshape(shape)


@deferring
def expand_dims(input: Any, axis: int | None = None, dim: int | None = None) -> Any:
    return np.expand_dims(as_array(input), dim if axis is None else axis)  # type: ignore[arg-type]


@deferring
def squeeze(input: Any, axis: Any = None) -> Any:
    return np.squeeze(as_array(input), tuple(axis) if isinstance(axis, list) else axis)


@deferring
def stack(values: Sequence[Any], axis: int = 0) -> Any:
    return np.stack([as_array(value) for value in values], axis)


@deferring
def concat(values: Sequence[Any], axis: int) -> Any:
    return np.concatenate([as_array(value) for value in values], axis)


@deferring
def equal(x: Any, y: Any) -> Any:
    x, y = as_array(x), as_array(y)
    if x.dtype == object:  # Text may be str on one side and bytes on the other.
        x, y = (np.asarray(np.frompyfunc(as_bytes, 1, 1)(side), object) for side in (x, y))
    return np.equal(x, y)


@deferring
def where(condition: Any, x: Any, y: Any) -> Any:
    x, condition = as_array(x), as_array(condition)
    if condition.ndim == 1:  # It chooses whole rows.
        condition = condition.reshape(-1, *[1] * (x.ndim - 1))
    return np.where(condition, x, as_array(y))


@deferring
def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any) -> Any:
    return np.clip(t, clip_value_min, clip_value_max)


@deferring
def to_number(string_tensor: Any, out_type: Any = "float32") -> Any:
    parse = int if as_dtype(out_type).is_integer else float
    return as_array(np.frompyfunc(parse, 1, 1)(as_array(string_tensor)), out_type)


@deferring
def decode_raw(input_bytes: Any, out_type: Any, little_endian: bool = True) -> Any:
    records, stored = np.asarray(input_bytes, object), np.dtype(out_type).newbyteorder("<" if little_endian else ">")
    return np.array([np.frombuffer(each, stored) for each in records.flat], out_type).reshape(*records.shape, -1)


@deferring
def to_dense(sp_input: SparseTensor, default_value: Any = None) -> Any:
    if default_value is None:
        default_value = b"" if sp_input.values.dtype == object else 0
    dense = np.full(sp_input.dense_shape, default_value, sp_input.values.dtype)
    dense[tuple(sp_input.indices.T)] = sp_input.values
    return dense


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return deferring(lambda x: function(x))


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return deferring(lambda x, y: function(x, y))


ACTIVATIONS = {
    "relu": _unary(lambda x: np.maximum(x, 0)),
    "tanh": _unary(np.tanh),
    "sigmoid": _unary(lambda x: np.exp(-np.logaddexp(0, -x))),
}
MATH = {
    **{
        name: _unary(getattr(np, name))
        for name in ["abs", "ceil", "exp", "floor", "log", "log1p", "logical_not", "round", "sqrt", "square"]
    },
    **{
        name: _binary(getattr(np, name))
        for name in (
            *("add", "subtract", "multiply", "divide", "mod", "maximum", "minimum", "logical_and", "logical_or"),
            *("greater", "greater_equal", "less", "less_equal"),
        )
    },
    "pow": _binary(np.power),
    "is_nan": _unary(np.isnan),
    "equal": equal,
    "not_equal": _binary(lambda x, y: ~equal(x, y)),
    "tanh": ACTIVATIONS["tanh"],
    "sigmoid": ACTIVATIONS["sigmoid"],
}
TOP_LEVEL = {
    **MATH,
    "zeros_like": _unary(np.zeros_like),
    "ones_like": _unary(np.ones_like),
    "to_float": lambda x, name=None: cast(x, "float32"),
    "to_int32": lambda x, name=None: cast(x, "int32"),
    "to_int64": lambda x, name=None: cast(x, "int64"),
}
