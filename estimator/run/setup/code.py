"""Fingerprints the user's code: the functions, classes and constants of theirs that a model or an input reaches."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from estimator import storage
from estimator.data.checksum import checksum_of, checksum_of_many
from estimator.data.containers import is_data_frame
from estimator.run.setup.bytecode import Summary, digest, summarize

INTERPRETER = "<python>"  # The key in a fingerprint that says which compiler's bytecode it is of.
LAYERS = "the layers of"  # How the keys of torch modules begin.

_OURS = [Path(__file__).parents[2], Path(__file__).parents[3] / "monitors"]
_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.number, np.bool_)
_NAMESPACES = (argparse.Namespace, SimpleNamespace)
_MOST_ITEMS = 256
_UNFIXED = ("requires_grad", "is_meta")
_AFTER_TRAINING = {"default_metrics", "predict", "export"}  # An Estimator's methods that decide no weight.
_CONSTRUCTORS = ("__init__", "__post_init__")
_LAYERS: Any = weakref.WeakKeyDictionary()  # Each torch module as it was first seen, before a `build` could adapt it.


def fingerprint(values: Mapping[str, Any], *, with_arrays: bool = False) -> dict[str, str]:
    return Walk(values, with_arrays=with_arrays).fingerprint()


def state_of(owner: object) -> set[str]:
    """Returns the attributes that the user's methods change after construction. They are state, and not settings."""
    mutable = {name for name, value in vars(owner).items() if not isinstance(value, (*_SCALARS, tuple))}
    return {name for each in _methods_of(owner) for name in each.assigned | (each.mutated & mutable)}


def _methods_of(owner: object, *, constructors: bool = False) -> list[Summary]:
    """Returns those that the user wrote: the constructors, or all the others."""
    chosen = (each for each in functions_of(type(owner)) if (each.__name__ in _CONSTRUCTORS) == constructors)
    return [summarize(each.__code__) for each in chosen if _origin(each) == "user"]


def is_third_party(value: Any) -> bool:
    """Tells whether a function, or every method of a class, is from neither the user nor this package."""
    functions = functions_of(value) if isinstance(value, type) else [value]
    return not any(_origin(function) in ("user", "ours") for function in functions)


def is_location(value: Any) -> bool:
    """Tells a path or URL, which a checkpoint must not hold: folders move, and URLs carry secrets."""
    return isinstance(value, os.PathLike) or (
        isinstance(value, str) and (os.path.isabs(value) or storage.is_url(value))
    )


def is_array(value: Any) -> bool:
    """Tells an array, a table or a tensor that is in memory and is not trained."""
    is_fixed = hasattr(type(value), "shape") and not any(getattr(value, name, False) is True for name in _UNFIXED)
    return is_fixed and (hasattr(type(value), "tolist") or is_data_frame(value))


def functions_of(cls: type) -> list[FunctionType]:
    return [function for base in cls.__mro__ for member in vars(base).values() for function in _unwrapped(member)]


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has yet to be assigned.
            found[name] = cell.cell_contents
    return found


class Walk:
    """Follows references from `values` to the user's code, and from that to more of it.

    Args:
        owner: If it is a class of an installed package, that package's code counts as the user's.
        with_arrays: Also covers what an input is made of: arrays of any size, and the attributes of the user's objects.

    Attributes:
        constants: The values that the code reads, each with its name.
    """

    def __init__(self, values: Mapping[str, Any], owner: type = object, *, with_arrays: bool = False) -> None:
        installed = set(map(_origin, functions_of(owner))) - {"ours", "python", "torch", "jax", "sklearn"}
        self._origins = {"user"} | installed
        self._with_arrays = with_arrays
        self._seen: dict[int, Any] = {}  # Holds the objects, so that no `id` is reused.
        self._code: dict[str, str] = {}
        self._classes: dict[str, list[str]] = {}
        self.constants: list[tuple[str, Any]] = []
        self._objects: list[tuple[str, Any]] = []  # Those whose attributes are constants too.
        self._given: set[str] = set()  # The constants that a partial or a constructor was given.
        self._summaries: list[Summary] = []
        self._is_in_module = False
        for name, value in values.items():
            self.visit(name, value)
        read = {name for each in self._summaries for name in each.names}
        for name, value in self._objects:  # An object with all of a program's options also has its limits.
            self._note_given(name, {key: each for key, each in _set_by_constructor(value).items() if key in read})

    def fingerprint(self, monitors: Iterable[object] = ()) -> dict[str, str]:
        """Returns a digest of each function and constant, by name. What the code or `monitors` change is left out."""
        outside = [summary for monitor in monitors for summary in _methods_of(monitor)]
        assigned = {name for each in self._summaries for name in each.assigned}
        mutated = {name for each in self._summaries for name in each.mutated}
        shuffled = {name for each in self._summaries for name in each.shuffled}
        found = dict(self._code)
        for name, members in self._classes.items():
            found[name] = digest(repr(sorted(set(members) - assigned)))
        for name, value in self.constants:
            own_name = name.partition("[")[0].rpartition(".")[2]
            is_container = "[" in name or isinstance(value, list | dict | set | np.ndarray)
            is_state = name not in self._given and (own_name in assigned or (is_container and own_name in mutated))
            if is_state or any(own_name in each.assigned | each.mutated for each in outside):
                continue
            if text := _spell_data(value, in_any_order=own_name in shuffled) if self._with_arrays else _spell(value):
                # Only numbers are stored as they are, since text may be a secret.
                found.setdefault(f"value {name}", text if isinstance(value, int | float) else f"#{digest(text)}")
        return found and found | {INTERPRETER: f"{sys.implementation.cache_tag}-O{min(sys.flags.optimize, 1)}"}

    def visit(self, name: str, value: Any, depth: int = 0) -> None:
        if isinstance(value, (*_SCALARS, ModuleType, np.ndarray)) or id(value) in self._seen or depth > 8:
            return
        self._seen[id(value)] = value
        parts: Mapping[Any, Any] = {}
        if isinstance(value, type):
            for base in value.__mro__:
                self._visit_class(base)
        elif functions := list(_unwrapped(value)):
            for function in functions:
                self._visit_function(name, function, depth)
            if self._with_arrays and isinstance(value, MethodType):
                self.visit(f"{name}.self", value.__self__, depth + 1)
        elif isinstance(value, functools.partial):
            parts = {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
            self._note_given(name, {key: part for key, part in parts.items() if key != "func"})
        elif isinstance(value, dict | list | tuple):
            if len(value) <= _MOST_ITEMS:
                parts = value if isinstance(value, dict) else dict(enumerate(value))
        else:
            self.visit(name, type(value))
            attributes = _attributes(value)
            is_open = dataclasses.is_dataclass(type(value)) or self._is_users(type(value))
            parts = {key: each for key, each in attributes.items() if is_open and callable(each)}
            if self._with_arrays and attributes and (is_open or isinstance(value, _NAMESPACES)):
                self._objects.append((name, value))
            if "_modules" in attributes:  # A torch module.
                parts = {**parts, **attributes["_modules"]}
                if not self._is_in_module:
                    layers = _LAYERS.get(value) or digest(re.sub(" at 0x[0-9a-fA-F]+", "", repr(value)))
                    self._code[f"{LAYERS} {name}"] = _LAYERS[value] = layers
                    self._is_in_module = True
                    for key, part in parts.items():
                        self.visit(f"{name}.{key}", part, depth + 1)
                    self._is_in_module = False
        for key, part in list(parts.items()):
            self.visit(
                f"{name}.{key}" if isinstance(key, int | str) and not is_location(key) else name, part, depth + 1
            )

    def _note_given(self, name: str, parts: Mapping[Any, Any]) -> None:
        """A model's are among its settings."""
        for key, part in parts.items() if self._with_arrays else ():
            self.constants.append((f"{name}.{key}", part))
            self._given.add(f"{name}.{key}")

    def _is_users(self, cls: type) -> bool:
        return any(_origin(function) in self._origins for function in functions_of(cls))

    def _visit_class(self, cls: type) -> None:
        members = dict(vars(cls))
        origins = {_origin(function) for member in members.values() for function in _unwrapped(member)}
        if id(cls.__mro__) in self._seen:
            return
        if origins and not origins & self._origins:
            return
        self._seen[id(cls.__mro__)] = cls.__mro__
        title = f"class {cls.__name__}"
        if hasattr(cls, "fit_session") and _AFTER_TRAINING & members.keys():
            members = {key: member for key, member in members.items() if key not in _AFTER_TRAINING}
            title = f"the methods of {cls.__name__}"
        names = []
        for key, member in members.items():
            is_method = any(_origin(function) in self._origins for function in _unwrapped(member))
            if is_method or (not key.startswith("__") and (isinstance(member, type) or _spell(member))):
                names.append(key)
                self.constants += [] if is_method else [(f"{cls.__name__}.{key}", member)]
                self.visit(f"{cls.__name__}.{key}", member)
        if names or origins:
            self._classes.setdefault(title, []).extend([*names, *(base.__name__ for base in cls.__bases__)])

    def _visit_function(self, name: str, function: FunctionType, depth: int) -> None:
        closure = closure_of(function)
        if _origin(function) not in self._origins:
            for key, value in closure.items():  # Such as the user's schedule inside an optax optimizer.
                if isinstance(value, FunctionType | tuple):
                    self.visit(f"{name}.{key}", value, depth + 1)
            return
        summary = summarize(function.__code__)
        self._summaries.append(summary)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        spelled = [_spell(each) if not isinstance(each, list | dict | set) else "" for each in defaults]
        self._code[name] = digest(repr((self._code.get(name), summary.digest, spelled)))
        for index, default in enumerate(defaults):
            self.visit(f"{name}.{index}", default)
        for variable, *parts in summary.reads:
            scope = closure if variable in closure else function.__globals__
            if variable in scope and not variable.startswith("__"):
                self._follow(variable, scope[variable], parts)
        for module in filter(None, map(sys.modules.get, summary.imports)):
            for attribute in summary.names:
                self._follow(module.__name__, module, [f".{attribute}"])

    def _follow(self, name: str, value: Any, parts: list[str]) -> None:
        """Notes what an expression such as `layers.WIDTH`, `args.scale` or `CONFIG["width"]` refers to."""
        for part in parts:
            if type(value) is dict and part[0] == "[" and part[1:-1] in value:
                name += part
                value = value[part[1:-1]]
                continue
            if isinstance(value, ModuleType):
                file = vars(value).get("__file__")
                if file and _origin_of_file(file) not in self._origins:
                    return
            elif not isinstance(value, _NAMESPACES) and not dataclasses.is_dataclass(value):
                break
            if part[1:] not in _attributes(value) or part.startswith(".__"):
                break
            name += part
            value = _attributes(value)[part[1:]]
        self.constants.append((name, value))
        self.visit(name, value)


def _attributes(value: Any) -> Mapping[str, Any]:
    """Like `vars`, but runs none of a proxy's own code."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _set_by_constructor(owner: object) -> dict[str, Any]:
    """Returns the attributes that the user's constructor has set, and that none of their other methods changes."""
    names = {name for each in _methods_of(owner, constructors=True) for name in each.assigned}
    if dataclasses.is_dataclass(owner) or isinstance(owner, _NAMESPACES):
        names = set(vars(owner))
    names -= state_of(owner)
    return {name: value for name, value in _attributes(owner).items() if name in names}


def _spell(value: Any, depth: int = 0) -> str | None:
    """Returns None for what is not plain data. An empty list or dict is likely a cache, so it is None too."""
    if is_location(value) or depth > 4:
        return None
    if isinstance(value, _SCALARS):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, FunctionType | type | np.ufunc) or inspect.isbuiltin(value):
        return value.__name__
    if type(value) is np.ndarray:
        return _spell(value.tolist(), depth) if value.size <= _MOST_ITEMS else None
    if isinstance(value, dict | list | tuple | set | frozenset) and 0 < len(value) <= _MOST_ITEMS:
        items = [_spell(item, depth + 1) or "?" for item in (value.items() if isinstance(value, dict) else value)]
        return repr(items if isinstance(value, list | tuple) else sorted(items))
    return None


def _spell_data(value: Any, depth: int = 0, *, in_any_order: bool = False) -> str | None:
    """Like `_spell`, but covers arrays, tables and lists of any size."""
    if in_any_order and isinstance(value, list):
        return repr(sorted(_spell_data(item, depth + 1) or "?" for item in value)) if value else None
    if in_any_order and isinstance(value, np.ndarray) and value.flags.writeable and not value.dtype.hasobject:
        value = np.sort(value, axis=None)
    if is_array(value):
        return checksum_of([value])
    if not isinstance(value, dict | list | tuple) or not value or depth > 4:
        return _spell(value, depth)
    items = list(value.items()) if isinstance(value, dict) else value
    if len(items) > _MOST_ITEMS:
        first = items[0] if isinstance(items[0], tuple) else items[:1]
        return str(len(items)) if any(map(is_location, first)) else checksum_of_many(items)
    return repr([_spell_data(item, depth + 1) or "?" for item in items])


def _unwrapped(member: Any) -> Iterator[FunctionType]:
    """Yields the Python functions behind a method, a property or a decorator."""
    if isinstance(member, property):
        inner = [member.fget, member.fset]
    elif isinstance(member, MethodType | staticmethod | classmethod):
        inner = [member.__func__]
    elif isinstance(member, functools.cached_property | functools.partialmethod):
        inner = [member.func]
    else:
        inner = [_attributes(member).get("__wrapped__")] if callable(member) else []
    if isinstance(member, FunctionType):
        yield member
    for each in inner:
        if each is not None:
            yield from _unwrapped(each)


def _origin(function: FunctionType) -> str:
    """A method that a library generates, as for a dataclass, has no file but that of the module around it."""
    file = function.__code__.co_filename
    return _origin_of_file(function.__globals__.get("__file__") or file if file.startswith("<") else file)


@functools.cache
def _origin_of_file(file: str) -> str:
    """Returns "ours", "python", the name of an installed package, or else "user"."""
    path = Path(file)
    if any(path.is_relative_to(folder) for folder in _OURS):
        return "ours"
    for folder, package in zip(path.parts, path.parts[1:], strict=False):
        if folder in ("site-packages", "dist-packages"):
            return package
    return "python" if file.startswith("<frozen") or path.is_relative_to(Path(os.__file__).parent) else "user"
