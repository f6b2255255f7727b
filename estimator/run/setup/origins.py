"""Tells whose a function or a class is: the user's, this package's, Python's or a library's."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

USER = "user"
OURS = "ours"
PYTHON = "python"
CONSTRUCTORS = ("__init__", "__post_init__")

_OUR_FOLDERS = [Path(__file__).parents[2], Path(__file__).parents[3] / "monitors"]


class Origins:
    """Tells the user's code. If `owner` is a class of an installed package, that package counts as the user's."""

    def __init__(self, owner: type) -> None:
        installed = set(map(origin_of, functions_of(owner))) - {OURS, PYTHON, "torch", "jax", "sklearn"}
        self._names = {USER, *installed}
        self._classes: dict[type, bool] = {}

    def wrote(self, function: FunctionType) -> bool:
        """Unlike `owns`, this is false of a library's wrapper around the user's function."""
        return origin_of(function) in self._names

    def owns(self, value: Any) -> bool:
        """`value` is a module, a class, or a function in any wrapping."""
        if isinstance(value, type):
            if value not in self._classes:
                members = [each for each in vars(value).values() if not isinstance(each, type | ModuleType)]
                self._classes[value] = any(map(self.owns, [sys.modules.get(value.__module__), *members]))
            return self._classes[value]
        if not isinstance(value, ModuleType):
            return any(map(self.wrote, unwrapped(value)))
        names = attributes_of(value)
        places = [names["__file__"]] if names.get("__file__") else names.get("__path__", ())
        return names.get("__name__") == "__main__" or any(origin_of_file(each) in self._names for each in places)


def origin_of(function: FunctionType) -> str:
    """A method that a library generates, as for a dataclass, has no file but that of the module around it."""
    file = function.__code__.co_filename
    return origin_of_file(function.__globals__.get("__file__") or file if file.startswith("<") else file)


@functools.cache
def origin_of_file(file: str) -> str:
    """Returns OURS, PYTHON, the name of an installed package, or else USER."""
    path = Path(file)
    if any(path.is_relative_to(folder) for folder in _OUR_FOLDERS):
        return OURS
    for folder, package in zip(path.parts, path.parts[1:], strict=False):
        if folder in ("site-packages", "dist-packages"):
            return package
    return PYTHON if file.startswith("<frozen") or path.is_relative_to(Path(os.__file__).parent) else USER


def is_third_party(value: Any) -> bool:
    """Tells whether a function, or every method of a class, is from neither the user nor this package."""
    functions = functions_of(value) if isinstance(value, type) else [value]
    return not any(origin_of(function) in (USER, OURS) for function in functions)


def functions_of(cls: type) -> list[FunctionType]:
    return [function for base in cls.__mro__[:-1] for member in vars(base).values() for function in unwrapped(member)]


def unwrapped(member: Any) -> Iterator[FunctionType]:
    """Yields the Python functions behind a method, a property or a decorator."""
    if type(member) is FunctionType:
        yield member
        inner = [vars(member).get("__wrapped__")]
    elif isinstance(member, property):
        inner = [member.fget, member.fset]
    elif isinstance(member, MethodType | staticmethod | classmethod):
        inner = [member.__func__]
    elif isinstance(member, functools.cached_property | functools.partialmethod):
        inner = [member.func]
    else:
        inner = [attributes_of(member).get("__wrapped__")] if callable(member) else []
    for each in inner:
        if each is not None:
            yield from unwrapped(each)


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has yet to be assigned.
            found[name] = cell.cell_contents
    return found


def attributes_of(value: Any) -> Mapping[str, Any]:
    """Like `vars`, but runs none of a proxy's own code."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
