"""JAX's arrays and keys among the attributes that training changes."""

from typing import Any

import jax

from estimator.backends.jax import trees
from estimator.model.attributes import kinds
from estimator.model.attributes.stream import Unstorable
from estimator.run.checkpoints import tree


def _read(array: jax.Array) -> list[Any]:
    if isinstance(array, jax.core.Tracer) or array.is_deleted():
        raise Unstorable(array)
    if trees.is_key(array):
        return [trees.stored(array), str(jax.random.key_impl(array))]
    return [array.item() if array.weak_type and not array.ndim else trees.stored(array)]


def _make(cls: type, parts: list[Any]) -> jax.Array:
    array = jax.numpy.array(parts[0])
    return jax.random.wrap_key_data(array, impl=parts[1]) if parts[1:] else array


tree.TENSORS["jax"] = jax.Array, _read, _make
kinds.register(kinds.Kind(_read, make=_make), jax.Array)
