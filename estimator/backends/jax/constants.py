"""jit compiles in every Python value that a function reads. This finds those values, to tell when one has changed.

It follows the user's code by the names in it, through attributes, globals, closures and containers.
"""

import functools
import inspect
import itertools
import logging
from collections import deque
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import jax
import numpy as np

from estimator.model.step import Step
from estimator.run.setup import origins
from estimator.run.setup.bytecode import summarize

_CALLED_BY_OBJECTIVE = ("objective", "forward", "loss", "penalty")
_SCALARS = (int, float, str, bytes, np.generic)
_MOST_ELEMENTS = 2**16  # Of a larger array, a sample of this size is compared before each call.
_MOST_ITEMS = 2**12  # Of a longer container, its length and its start are.
_OFTEN = 5
_ABSENT = object()

_log = logging.getLogger(__name__)


class Constants:
    """Has JAX compile anew once a value that it may have compiled in has changed."""

    def __init__(self) -> None:
        self._roots: dict[object, Any] = {}
        self._found = _Found(())
        self._changes = 0

    def follow(self, role: object, traced: Any) -> None:
        """Adds the functions in `traced`, in place of any earlier ones in that role."""
        self._drop_stale_programs()
        self._roots[role] = traced
        self._find()

    def forget(self, role: object) -> None:
        if self._roots.get(role):
            self.follow(role, ())

    def checked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            self._drop_stale_programs()
            result = function(*args)
            if self._found.changed():  # By the call itself, as when tracing fills a cache.
                self._find()
            return result

        return call

    def _find(self) -> None:
        self._found = _Found(tuple(self._roots.values()))

    def _drop_stale_programs(self) -> None:
        if name := self._found.changed():
            jax.clear_caches()  # Not only ours, as the model may call jitted functions of its own.
            self._find()
            self._changes += 1
            if self._changes == _OFTEN:
                _log.warning(
                    "%r keeps changing, and JAX compiles the model anew each time. It is far quicker to compute it "
                    "from context.step, or to keep it in context.state.",
                    name,
                )


class _Found:
    """The values that some functions may read, as they are now."""

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self._packages: set[str] = set()
        self._watched: list[tuple[str, Callable[[], Any], Any]] = []
        self._names = set(_CALLED_BY_OBJECTIVE)
        self._owners: list[tuple[Any, set[str]]] = []  # Each with the names that have been looked up in it.
        self._seen: dict[int, Any] = {}
        self._visit("", roots)
        while unread := [(owner, done) for owner, done in self._owners if done != self._names]:
            for owner, done in unread:
                for name in self._names - done:
                    done.add(name)
                    self._visit_attribute(owner, name)

    def changed(self) -> str | None:
        """Returns the name of one that is not as it was."""
        for name, read, old in self._watched:
            if not _is_same(read(), old):
                return name
        return None

    def _watch(self, name: str, read: Callable[[], Any]) -> None:
        value = read()
        self._watched.append((name, read, value))
        self._visit(name, value)

    def _visit(self, name: str, value: Any) -> None:
        if (
            value is None
            or isinstance(value, (*_SCALARS, jax.Array))
            or id(value) in self._seen
            or _is_ours(type(value))
        ):
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray):
            self._watch(name, lambda: value.reshape(-1)[:: value.size // _MOST_ELEMENTS + 1].tobytes())
        elif isinstance(value, dict | list | set | deque):
            self._watch(name, functools.partial(_items, value))
        elif isinstance(value, tuple):
            for item in value:
                self._visit(name, item)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._visit(name, (value.__self__, value.__func__))
        elif isinstance(value, functools.partial):
            self._visit(name, (value.func, value.args, value.keywords))
        elif isinstance(value, property):
            self._visit(name, value.fget)
        elif isinstance(value, jax.stages.Wrapped | staticmethod | classmethod):
            self._visit(name, getattr(value, "__wrapped__", None))
        else:
            self._visit_object(name, value)

    def _visit_object(self, name: str, value: Any) -> None:
        self._owners.append((value, set()))
        if not origins.is_third_party(type(value)):  # Also if it only inherits from us.
            self._packages.add(_package_of(type(value)))
        if not jax.tree_util.all_leaves([value]):  # Such as a Flax NNX module, which changes in place.
            self._watch(name, lambda: tuple(jax.tree.leaves(value)))
        if not isinstance(value, Step):  # Its own call runs on the host.
            self._visit(name, inspect.getattr_static(value, "__call__", None))

    def _visit_function(self, function: FunctionType) -> None:
        closure = origins.closure_of(function)
        if self._is_library(function):  # It may hold the user's code, as an optimizer holds a schedule.
            self._visit("", tuple(each for each in closure.values() if not isinstance(each, dict | list | set)))
            return
        summary = summarize(function.__code__)
        self._names.update(summary.names)
        for name in summary.globals & function.__globals__.keys():
            self._watch(name, functools.partial(function.__globals__.get, name))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name in closure:
                self._watch(name, functools.partial(getattr, cell, "cell_contents"))

    def _is_library(self, function: FunctionType) -> bool:
        """A model's own package may be installed as a library is."""
        return _is_ours(function) or (origins.is_third_party(function) and _package_of(function) not in self._packages)

    def _visit_attribute(self, owner: Any, name: str) -> None:
        """It runs no property, and only reads its code."""
        member = inspect.getattr_static(owner, name, _ABSENT)
        is_method = hasattr(type(member), "__get__") and name not in getattr(owner, "__dict__", ())
        if is_method and not inspect.ismemberdescriptor(member):
            self._visit(name, member)
        elif member is not _ABSENT:
            self._watch(
                name,
                functools.partial(inspect.getattr_static if isinstance(owner, type) else getattr, owner, name, None),
            )


def _is_ours(definition: Any) -> bool:
    return _package_of(definition) in ("estimator", "monitors")


def _package_of(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _items(container: Any) -> tuple[Any, ...]:
    values = container.values() if isinstance(container, dict) else container
    return len(container), *itertools.islice(values, _MOST_ITEMS)


def _is_same(new: Any, old: Any) -> bool:
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if isinstance(new, tuple):
        return len(new) == len(old) and all(map(_is_same, new, old))
    return isinstance(new, _SCALARS) and bool(new == old)
