"""Pytrees as named arrays, and the way of those arrays between the host and the device."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimator.backends.jax import modes, sharding
from estimator.errors import ConfigError
from estimator.model import narrowing
from estimator.run.checkpoints import staging

Arrays = dict[str, jax.Array]

_ARRAYS = (jax.Array, np.ndarray, np.generic)
_PLAIN_KEYS = (jax.tree_util.DictKey, jax.tree_util.SequenceKey)
_INFERENCE = jax.tree_util.GetAttrKey("inference")


def path_name(path: Sequence[Any]) -> str:
    """Spells a key path as `layers/0/weight`."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def by_name(tree: Any) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def wraps(value: Any) -> bool:
    """Tells whether JAX, which has 32-bit integers unless `jax_enable_x64` is on, would change these."""
    is_numpy = isinstance(value, np.ndarray | np.integer)
    return is_numpy and narrowing.wraps(value, jax.dtypes.canonicalize_dtype(value.dtype))


def owned(value: Any) -> jax.Array:
    """Returns a copy on the device, which is safe to donate. Its type is not weak, as that would cost a compilation."""
    if isinstance(value, jax.Array) and is_key(value):
        return value.copy()
    if wraps(value):
        raise ConfigError(
            "A variable holds integers that 32 bits cannot keep. Make them smaller, or set jax_enable_x64."
        )
    # On the CPU, JAX may adopt NumPy's memory, so the copy is made first.
    array = jnp.asarray(value.copy() if isinstance(value, _ARRAYS) else value)
    return array.astype(array.dtype)


def stored(array: jax.Array) -> np.ndarray:
    """Returns an array as a checkpoint holds it."""
    value = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    if staging.is_saving() and next(iter(array.devices())).platform != "cpu":
        staging.stage(value)
    return value


def all_stored(arrays: Arrays) -> dict[str, np.ndarray]:
    for array in arrays.values():
        if not is_key(array):
            array.copy_to_host_async()  # So that the transfers from a GPU overlap.
    return {name: stored(array) for name, array in arrays.items()}


def restored(value: np.ndarray, like: jax.Array) -> jax.Array:
    """Undoes `stored`. The result has the type and the sharding of `like`."""
    if is_key(like):
        return sharding.placed_like(jax.random.wrap_key_data(owned(value), impl=jax.random.key_impl(like)), like)
    return sharding.placed_like(np.array(value, like.dtype), like)


def readable(array: jax.Array) -> np.ndarray:
    """Returns a result on the host, in a type that NumPy and metrics can compute with."""
    value = stored(array)
    return value.astype(np.float32) if value.dtype == jnp.bfloat16 else value.copy()


def check_storable(name: str, array: jax.Array) -> None:
    if not (is_key(array) or array.dtype == jnp.bfloat16 or array.dtype.isbuiltin == 1) or (
        jnp.issubdtype(array.dtype, jnp.complexfloating)
    ):
        raise ConfigError(
            f"Variable {name!r} has dtype {array.dtype}, which a checkpoint cannot hold. "
            "Keep it in real numbers of 16 bits or more, and convert it in `forward`."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """All of a pytree but its arrays. Those travel in flat dicts, which jit reads far faster than a model's classes."""

    treedef: Any
    names: list[str | None]  # One for each leaf. None marks a constant, such as an activation function.
    constants: list[Any]
    inference_constants: list[Any]  # The same, with the `inference` flags of Equinox's layers switched on.
    streams: list[str]  # The keys of Flax NNX's random streams.
    keeps_eval_mode: bool = True

    @classmethod
    def split(cls, tree: Any) -> tuple["Structure", Arrays, Arrays]:
        """Returns the structure, and copies of the arrays that are trained and of those that are not."""
        names: list[str | None] = []
        constants: list[Any] = []
        inference_constants: list[Any] = []
        streams: list[str] = []
        trained: Arrays = {}
        untrained: Arrays = {}
        tied: dict[int, str] = {}
        for path, leaf, box in leaves(tree):
            # In a plain dict or list a float is a weight. In a module it is a setting, such as a dropout rate.
            is_weight = isinstance(leaf, float) and all(isinstance(key, _PLAIN_KEYS) for key in path)
            name = (path_name(path) or "variable") if is_weight or isinstance(leaf, _ARRAYS) else None
            constants.append(None if name else leaf)
            inference_constants.append(True if path[-1:] == (_INFERENCE,) and leaf is False else constants[-1])
            names.append(tied.setdefault(id(box), name) if name and box is not None else name)
            if name is None or names[-1] != name:
                continue
            if name in trained or name in untrained:
                raise ConfigError(f"Two leaves of the variables are both named {name!r}. Rename one.")
            array = owned(leaf)
            check_storable(name, array)
            is_parameter = box is None or isinstance(box, sys.modules["flax.nnx"].Param)
            (trained if is_parameter and jnp.issubdtype(array.dtype, jnp.floating) else untrained)[name] = array
            if box is not None and isinstance(box, sys.modules["flax.nnx"].RngKey):
                streams.append(name)
        return cls(jax.tree.structure(tree), names, constants, inference_constants, streams), trained, untrained

    def join(self, arrays: Mapping[str, Any], *, training: bool) -> Any:
        """Returns a new tree of these arrays, with its Equinox and Flax NNX modules in train or eval mode."""
        pairs = zip(self.names, self.constants if training else self.inference_constants, strict=True)
        tree = self.treedef.unflatten([arrays[name] if name else constant for name, constant in pairs])
        modes.set_mode(tree, training=training, keeps_eval_mode=self.keeps_eval_mode)
        return tree

    def only(self, arrays: Mapping[str, Any]) -> Any:
        """Returns the tree with each of these arrays once, and None for every other leaf: what an optimizer sees."""
        left: dict[Any, Any] = dict(arrays)
        return self.treedef.unflatten([left.pop(name, None) for name in self.names])

    def changes(self, tree: Any, before: Arrays) -> Arrays:
        """Returns `before`, with what has been assigned in place to the joined `tree`, as Flax NNX layers do."""
        aliases = dict(zip(self._paths, self.names, strict=True))
        after = dict(before)
        for path, leaf, _ in leaves(tree):
            if (name := aliases.get(path_name(path))) in before and leaf is not before[name]:
                after[name] = leaf
        return after

    @property
    def _paths(self) -> list[str]:
        return [path_name(path) for path, _, _ in leaves(self.treedef.unflatten(range(len(self.names))))]


def leaves(tree: Any) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
    """Yields each leaf with its path, and with the Flax NNX Variable that holds it and nothing else, if one does."""
    boxes = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, boxes)):
        inner = jax.tree.leaves_with_path(node)
        if isinstance(node, boxes) and len(inner) == 1:
            yield path, inner[0][1], node
        else:
            yield from ((path + rest, leaf, None) for rest, leaf in inner)


def conform(new: Any, old: Any, owner: str) -> Any:
    """Returns `new` in the dtypes of `old`, so that the next step's arguments are like this one's."""
    if len({jax.tree.structure(new), jax.tree.structure(old)}) > 1:
        before, after = ([path_name(path) for path, _ in jax.tree.leaves_with_path(tree)] for tree in (old, new))
        raise ConfigError(
            f"{owner} must keep the structure that `build` gave it, but went from {before} to {after}. "
            "Create every entry in `build`."
        )

    def cast(path: Any, value: Any, like: jax.Array) -> jax.Array:
        value = value if isinstance(value, jax.Array) else jnp.asarray(value)
        truncated = jnp.issubdtype(value.dtype, jnp.floating) and not jnp.issubdtype(like.dtype, jnp.floating)
        if value.shape != like.shape or truncated:
            raise ConfigError(
                f"{owner}: {path_name(path)!r} was built as {like.dtype} {like.shape}, but a step makes it "
                f"{value.dtype} {value.shape}. Build it with the shape and kind of number that it will have."
            )
        return value if is_key(like) else value.astype(like.dtype)

    return jax.tree.map_with_path(cast, new, old)
