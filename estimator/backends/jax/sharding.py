"""Keeps arrays sharded as `build` made them. Left alone, XLA would choose anew, and a rerun would round otherwise."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def of(tree: Any) -> Any:
    """Returns the `out_shardings` with which jit leaves each array as it is. None means it has only one device."""
    return jax.tree.map(lambda array: array.sharding if is_spread(array) else None, tree)


def is_spread(array: jax.Array) -> bool:
    return len(array.sharding.device_set) > 1


def placed_like(value: Any, like: jax.Array) -> jax.Array:
    """Puts a value where `like` is. If JAX was free to move that array, it is free to move this one."""
    return jax.device_put(value, like.sharding if like.committed else None)


def replicated_beside(tree: Any, weights: Any) -> Any:
    """If the weights are on a mesh, returns `tree` with a replica on each device of the arrays that are not."""
    spread = (array.sharding for array in jax.tree.leaves(weights) if is_spread(array))
    if (mesh := next((each.mesh for each in spread if isinstance(each, NamedSharding)), None)) is None:
        return tree
    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda array: array if is_spread(array) else jax.device_put(array, everywhere), tree)
