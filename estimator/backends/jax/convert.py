"""Batches on their way into jit, which takes nothing but dense arrays of numbers."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimator.backends.jax.trees import wraps
from estimator.data import SparseTensor
from estimator.data.batches import is_dataclass
from estimator.errors import DataError
from estimator.model import narrowing
from estimator.model.checks import MissingFeatureError


class Columns(narrowing.Withholding):
    """Features or labels as they enter jit. Unlike a dict they keep their order, and know what had to stay outside."""

    outside: tuple[str, ...] = ()

    def __missing__(self, name: str) -> Any:
        if name in self.outside:
            raise MissingFeatureError(
                f"The model reads {name!r}, but only dense arrays of numbers can enter JAX, and it is not one. "
                "Convert it in the model's `transform`, which runs on the host."
            )
        known = ", ".join(map(str, [*self, *self.outside]))
        raise MissingFeatureError(f"The model reads the feature {name!r}, but the input has: {known}.")


def _columns(names: tuple[Sequence[str], tuple[str, ...], tuple[str, ...]], values: Any) -> Columns:
    columns = Columns(zip(names[0], values, strict=True))
    columns.outside = names[1]
    columns.withheld = names[2]
    return columns


jax.tree_util.register_pytree_node(
    Columns, lambda part: (part.values(), (tuple(part), part.outside, part.withheld)), _columns
)


class _WrapError(DataError):
    pass


def for_jit(part: Any, *, copy: bool = False) -> Any:
    """Returns features or labels without the named entries that jit cannot take, such as text, or would wrap."""
    if type(part) is np.ndarray and part.dtype.kind in "biufc":  # The usual case, ahead of the slower tests.
        if wraps(part):
            raise _WrapError(*narrowing.too_large("An array of labels").args)
        return part.copy() if copy else part
    if part is None or isinstance(part, jax.Array):
        return part
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)(for_jit(item, copy=copy) for item in part)
    if isinstance(part, dict | Mapping):
        columns = Columns()
        for name, value in part.items():
            try:
                columns[name] = for_jit(value, copy=copy)
            except _WrapError:
                columns.withhold(name)
            except DataError:
                columns.outside += (name,)
        return columns
    if is_dataclass(part):
        if jax.tree_util.all_leaves([part]):  # jit takes only a class that is registered as a pytree.
            jax.tree_util.register_dataclass(type(part))
        return jax.tree.map(lambda leaf: for_jit(leaf, copy=copy), part)
    array = None
    if not isinstance(part, SparseTensor):
        with contextlib.suppress(ValueError):  # Rows of unequal length.
            array = np.array(part) if copy else np.asarray(part)
    if array is None or not (array.dtype.kind in "biufc" or array.dtype == jnp.bfloat16):
        raise DataError(
            "The labels are not a dense array of numbers, and nothing else can enter JAX. "
            "Convert them in the model's `transform`, which runs on the host."
        )
    return for_jit(array) if array.dtype.kind in "iu" else array
