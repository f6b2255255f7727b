"""Gives the trained weights to Flax NNX modules that the user holds. Training itself works on copies of theirs."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import jax

from estimator.backends.jax import trees
from estimator.backends.jax.trees import Arrays

# For each module that has been filled, by variable: the array that it had at first, and the one that it was given.
_FILLED: weakref.WeakKeyDictionary[Any, dict[str, tuple[Any, Any]]] = weakref.WeakKeyDictionary()


class HeldModules:
    """The modules in what `build` returned, for as long as anything else refers to them."""

    def __init__(self, tree: Any = None) -> None:
        kind = getattr(sys.modules.get("flax.nnx"), "Module", ())
        nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
        self._modules = [(path, weakref.ref(node)) for path, node in nodes if isinstance(node, kind)]

    def first_values(self) -> Arrays:
        """Returns what `fill` has replaced, so that another run with the same module starts as the first one did."""
        found = {}
        for name, array, _, filled in self._variables():
            first, given = filled.get(name, (None, None))
            if array is given:
                found[name] = trees.owned(first)
        return found

    def fill(self, arrays: Arrays) -> None:
        for name, array, variable, filled in self._variables():
            if name in arrays and not arrays[name].is_deleted():  # A step that failed has taken it.
                first, given = filled.get(name, (None, None))
                trained = trees.owned(arrays[name])
                filled[name] = (first if array is given else array), trained
                variable.update_from_state(variable.replace(trained))

    def _variables(self) -> Iterator[tuple[str, Any, Any, dict[str, tuple[Any, Any]]]]:
        for prefix, reference in self._modules:
            if (module := reference()) is not None:
                for path, array, variable in trees.leaves(module):
                    if variable is not None:
                        yield trees.path_name(prefix + path), array, variable, _FILLED.setdefault(module, {})
