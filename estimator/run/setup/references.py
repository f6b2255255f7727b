"""Finds what the paths in a function refer to, without running any code, and which of those values are state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from estimator.run.setup import values
from estimator.run.setup.bytecode import ANY_KEY, Path, key_of, summarize
from estimator.run.setup.origins import (
    CONSTRUCTORS,
    USER,
    attributes_of,
    closure_of,
    functions_of,
    origin_of,
    unwrapped,
)

Slot = tuple[int, Any]  # The `id` of a scope, an object or a container, and a name or key in it.

_MUTATORS = {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


class Reference(NamedTuple):
    """A value, what the code calls it, and each slot on the way to it."""

    name: str
    slots: tuple[Slot, ...]
    value: Any

    def inner(self, part: str, holder: object, value: Any) -> "Reference":
        return Reference(self.name + part, (*self.slots, (id(holder), ANY_KEY), (id(holder), key_of(part))), value)


def scope_of(function: FunctionType, name: str = "", owner: object = None) -> dict[str, Reference]:
    """Returns a function's globals, its closure, the defaults that are no scalars, and a method's `owner`."""
    code = function.__code__
    scope = {}
    defaults = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    for key, value in (defaults | (function.__kwdefaults__ or {})).items():
        if not isinstance(value, values.SCALARS):
            scope[key] = Reference(f"{name}.{key}", ((id(function), key),), value)
    for key in summarize(code).globals & function.__globals__.keys():
        scope[key] = Reference(key, ((id(function.__globals__), key),), function.__globals__[key])
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for key, value in closure_of(function).items():
        scope[key] = Reference(key, ((id(cells[key]), key),), value)
    if owner is not None and code.co_argcount:
        scope[code.co_varnames[0]] = Reference("self", ((id(owner), ""),), owner)
    return {key: each for key, each in scope.items() if not key.startswith("__")}


def resolve(found: Reference, parts: Sequence[str], may_enter: Callable[[Any, str], bool]) -> tuple[Reference, Path]:
    """Follows an expression such as `layers.WIDTH` or `CONFIG["width"]`. Also returns the parts that are left."""
    for index, part in enumerate(parts):
        key = key_of(part)
        holder = _holder(found.value, key)
        entries = holder if isinstance(holder, dict) else attributes_of(holder)
        is_method = isinstance(holder, type) and any(unwrapped(entries.get(key)))  # It may use the rest of its class.
        if key not in entries or key.startswith("__") or is_method or not may_enter(found.value, key):
            return found, tuple(parts[index:])
        found = found.inner(part, holder, entries[key])
    return found, ()


def _holder(value: Any, key: str) -> Any:
    if isinstance(value, type):
        return next((base for base in value.__mro__ if key in vars(base)), value)
    return vars(value) if isinstance(value, ModuleType) else value


def changed_by(function: FunctionType, owner: object = None) -> Iterator[Slot]:
    """Yields the variables, attributes and entries that a function assigns, and the containers that it changes."""
    summary = summarize(function.__code__)
    scope = scope_of(function, owner=owner)
    calls = [path for path in summary.reads if path[1:] and key_of(path[-1]) in _MUTATORS]
    for variable, *parts in summary.writes + calls:
        if variable in scope and not parts:
            yield scope[variable].slots[-1]
        elif variable in scope:
            found, rest = resolve(scope[variable], parts[:-1], lambda *_: True)
            key = key_of(parts[-1])
            if ANY_KEY in (*rest, parts[-1]) or (key in _MUTATORS and isinstance(found.value, values.CONTAINERS)):
                key = ANY_KEY
            if rest[:1] in ((), (ANY_KEY,)):
                yield id(_holder(found.value, key)), key


def methods_run(methods: Iterable[FunctionType], called: set[str]) -> Iterator[FunctionType]:
    """Yields those that are `called` or that Python calls after construction, and the ones that these call."""
    waiting = [each for each in methods if each.__name__ not in CONSTRUCTORS]
    while ready := [each for each in waiting if each.__name__ in called or each.__name__.startswith("__")]:
        for method in ready:
            waiting.remove(method)
            called = called | summarize(method.__code__).names
            yield method


def state_of(owner: object) -> set[str]:
    """Returns the attributes that the user's methods change after construction. They are state, and not settings."""
    methods = [each for each in functions_of(type(owner)) if origin_of(each) == USER]
    slots = {slot for each in methods if each.__name__ not in CONSTRUCTORS for slot in changed_by(each, owner)}
    changed = {holder for holder, _ in slots}
    return {name for name, value in vars(owner).items() if (id(owner), name) in slots or id(value) in changed}
