"""The one reader of settings. It writes them as text by dotted path, which is the same in every process.

No text holds a secret, so whatever is made of them may be stored, sent and printed.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from estimator.redaction import REDACTED, redact
from estimator.run.setup.bytecode import digest
from estimator.run.setup.changes import UNSET
from estimator.run.setup.origins import closure_of, functions_of, is_third_party
from estimator.run.setup.references import state_of
from estimator.run.setup.values import is_location, registered

_NOT_SETTINGS = {"self", "model_dir", "config", "warm_start_from", "x", "y", "input_fn"}

_LOCATION = "(a path or URL)"
_MAPPING = "{...}"
_OFF = ("None", "False", "[]")
_MOST_ITEMS = 256
_MOST_CHARACTERS = 120
_DEEPEST = 8


def arguments_of(owner: object) -> dict[str, Any]:
    """Returns constructor arguments: as `owner` keeps them, or as it was given them if it drops or changes them."""
    given = given_arguments(owner)
    state = state_of(owner)
    kept = {name: value for name, value in _kept_arguments(owner).items() if not state & {name, f"_{name}"}}
    if given:  # What a subclass hands to its base, and the base keeps privately, only follows from the rest.
        kept = {name: value for name, value in kept.items() if name in given or name in vars(owner)}
    return {name: value for name, value in (given | kept).items() if name not in _NOT_SETTINGS}


def is_model_dir(model: object, value: object) -> bool:
    return isinstance(value, str | Path) and os.path.abspath(value) == str(vars(model).get("model_dir"))


def _is_of_base(model: object, value: object) -> bool:
    """Tells the model_dir and the config among arguments that have no names."""
    return value is None or is_model_dir(model, value) or type(value) is type(vars(model).get("config"))


def given_arguments(owner: object) -> dict[str, Any]:
    """Returns what the constructor was called with, defaults included. Only an Estimator remembers that."""
    if "constructor_call" not in vars(owner):
        return {}
    args, kwargs = vars(owner)["constructor_call"]
    try:
        bound = inspect.signature(type(owner).__init__).bind(owner, *args, **kwargs)
    except TypeError:
        return {}
    bound.apply_defaults()
    given: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            value = [each for each in value if not _is_of_base(owner, each)]
        given |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return given


def _kept_arguments(owner: object) -> dict[str, Any]:
    """Returns the arguments of any base's constructor that `owner` keeps under their own names."""
    found: dict[str, Any] = {}
    for cls in type(owner).__mro__[:-1]:
        with contextlib.suppress(ValueError):  # A built-in base has no signature.
            for name in sorted(inspect.signature(cls.__init__).parameters):  # type: ignore[misc]
                for attribute in (f"_{name}", name):
                    if attribute in vars(owner):
                        found[name] = vars(owner)[attribute]
    return found


def describe(values: Mapping[str, Any]) -> dict[str, str]:
    return {path: text for path, text, _ in flatten(values)}


def flatten(values: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Returns the path, the text and the value of each setting, and of each one inside it."""
    return [each for name, value in values.items() for each in _describe(name, value, 0)]


def is_entry(path: str, *texts: Mapping[str, str]) -> bool:
    """Tells an entry of a dict, which only the user adds, from an argument, which a new release may."""
    return any(each.get(path.rpartition(".")[0]) == _MAPPING for each in texts)


def with_defaults(
    before: Mapping[str, str], now: Mapping[str, str], defaults: Mapping[str, Any]
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns both with each argument that is None as the run's default for it. A default has no parts to compare.

    A default goes by the argument's name, so it also holds for each column or member that has such an argument.
    """
    before = dict(before)
    now = dict(now)
    for path in now:
        if (name := path.rpartition(".")[2]) not in defaults or is_entry(path, now):
            continue
        if path != name and path not in before:  # It is part of something new.
            continue
        if now[path] == "None":
            now[path] = str(defaults[name])
            before = {each: text for each, text in before.items() if not each.startswith(f"{path}.")}
        if before.get(path, "None") == "None":
            before[path] = str(defaults[name])
    return before, now


def compare(before: Mapping[str, str], now: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Returns (path, old, new) for each change. A replaced object counts once, and not for each of its parts."""
    found: list[tuple[str, str, str]] = []
    replaced: tuple[str, ...] = ()
    for path in sorted({*before, *now}):
        old, new = pair = before.get(path, UNSET), now.get(path, UNSET)
        if _same(old, new) or {*pair} == {UNSET, _MAPPING} or (UNSET in pair and path.startswith(replaced)):
            continue
        if UNSET in pair and "." not in path and (old in _OFF or new in _OFF):
            continue  # A new release has a new argument, which is switched off.
        if _MAPPING not in pair:
            replaced += (f"{path}.",)
        elif "None" in pair:
            continue  # Its entries say it.
        found.append((path, old, new))
    return found


def _same(old: str, new: str) -> bool:
    if REDACTED in (old, new):
        return True
    if _LOCATION in (old, new):  # The other may be the same place, as a relative path.
        return not {old, new} & {UNSET, "None"}
    if _LOCATION in old + new and old.count(", ") == new.count(", ") and old[:1] == new[:1] == "[":
        return all(map(_same, old[1:-1].split(", "), new[1:-1].split(", ")))
    return old == new or old == f"{new}.0" or new == f"{old}.0"


def _describe(path: str, value: Any, depth: int) -> Iterator[tuple[str, str, Any]]:
    text, parts = _split(value)
    yield path, shortened(redact("" if parts else path, text)), value
    for key, part in parts.items() if depth < _DEEPEST else ():
        yield from _describe(f"{path}.{shortened(_split(key)[0])}", part, depth + 1)


def _split(value: Any) -> tuple[str, Mapping[Any, Any]]:
    """Returns what to call a value, and the settings inside it."""
    if is_location(value):
        return _LOCATION, {}
    if isinstance(value, enum.Enum):
        return value.name, {}
    if value is None or isinstance(value, int | float | str | range | np.generic | np.dtype):
        return str(value), {}
    if isinstance(value, type):
        return value.__name__, {}
    if isinstance(value, functools.partial):
        return _split(value.func)[0], {**dict(enumerate(value.args)), **_keywords(value)}
    if isinstance(value, FunctionType):
        return _split_closure(value) if is_third_party(value) else (value.__name__, {})
    if isinstance(value, Mapping):
        if len(value) <= _MOST_ITEMS:
            return _MAPPING, dict(value)
        return (
            f"{len(value)} entries #{digest(repr(sorted((_split(k)[0], _split(v)[0]) for k, v in value.items())))}",
            {},
        )
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        update = getattr(value, "update", None)  # That of an optax optimizer.
        return _split(update) if isinstance(update, FunctionType) else (type(value).__name__, value._asdict())
    if isinstance(value, list | tuple | set | frozenset):
        return _split_items(value)
    if hasattr(type(value), "shape") and hasattr(type(value), "tolist"):
        if math.prod(value.shape) <= _MOST_ITEMS and not getattr(value, "requires_grad", False):
            return _split(value.tolist())
        return f"array of shape {tuple(value.shape)}", {}
    return registered(value) or _split_object(value)


def _keywords(call: functools.partial[Any]) -> dict[str, Any]:
    """Returns the same whether or not defaults are written out, as in resolved.yaml. Of those, only numbers appear."""
    try:
        parameters = inspect.signature(functools.partial(call.func, *call.args)).parameters
    except (TypeError, ValueError):  # Not every built-in function has a signature.
        return call.keywords
    found = dict(call.keywords)
    for name, parameter in parameters.items():
        default = parameter.default
        if type(default) in (int, float) or (type(default) is tuple and {*map(type, default)} <= {int, float}):
            found.setdefault(name, default)
        elif name in found and describe({name: found[name]}) == describe({name: default}):
            del found[name]
    return found


def _split_items(items: Any) -> tuple[str, Mapping[Any, Any]]:
    """Objects are listed by their names if they have any, as feature columns do, so that adding one moves no other."""
    if text := _as_vocabulary(items):
        return text, {}
    split = [_split(item) for item in items]
    names = [getattr(item, "name", None) if parts else None for item, (_, parts) in zip(items, split, strict=True)]
    is_named = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    texts = [_split(name)[0] for name in names] if is_named else [text for text, _ in split]
    is_ordered = isinstance(items, list | tuple)
    text = f"[{', '.join(texts if is_ordered else sorted(texts))}]"
    if len(items) > _MOST_ITEMS or not (is_named or is_ordered):
        return text, {}
    keys = names if is_named else range(len(items))
    return text, {key: item for key, item, (_, parts) in zip(keys, items, split, strict=True) if parts}


def _as_vocabulary(items: Any) -> str | None:
    """Writes a list of words or ids in one go, as it may have millions. One with a slash may hold a path, to hide."""
    if not (isinstance(items, list | tuple) and {*map(type, items)} <= {str, int}):
        return None
    text = f"[{', '.join(map(str, items))}]"
    return None if "/" in text or "\\" in text else text


def _split_object(value: Any) -> tuple[str, Mapping[Any, Any]]:
    cls = type(value)
    attributes = getattr(value, "__dict__", {})
    if cls.__name__ in ("dtype", "device"):  # Those of torch.
        return str(value), {}
    if inspect.isroutine(value) or isinstance(value, np.ufunc) or "__wrapped__" in attributes:
        return getattr(value, "__name__", cls.__name__), {}
    if dataclasses.is_dataclass(value):
        state = state_of(value) if attributes else set()
        names = [field.name for field in dataclasses.fields(value) if field.init and field.name not in state]
        return cls.__name__, {name: getattr(value, name, None) for name in names if name not in _NOT_SETTINGS}
    if cls.__name__ in ("Namespace", "SimpleNamespace"):
        return _MAPPING, attributes
    if hasattr(cls, "model_dump") or (attributes and not functions_of(cls) and not callable(value)):
        return cls.__name__, {name: each for name, each in attributes.items() if name[0] != "_"}  # Pydantic's, or bare.
    if "last_epoch" in attributes:  # A torch scheduler.
        return cls.__name__, {k: v for k, v in arguments_of(value).items() if k not in ("last_epoch", "optimizer")}
    # Other libraries' objects, such as a log writer, may hold something new in each process. Layers and losses do not.
    is_open = attributes and (callable(value) or not is_third_party(cls))
    return cls.__name__, arguments_of(value) if is_open else {}


def _split_closure(function: FunctionType) -> tuple[str, Mapping[Any, Any]]:
    """Finds the numbers in a library's nested closures, as of optax, and files them by the function that took them."""
    parts: dict[str, Any] = {}
    makers: list[str] = []
    seen = set()

    def visit(value: Any) -> None:
        if isinstance(value, tuple):
            for item in [value.update] if hasattr(value, "update") else value:
                visit(item)
        elif isinstance(value, FunctionType) and value not in seen and is_third_party(value):
            seen.add(value)
            closure = closure_of(value)
            maker = value.__code__.co_name
            if "<locals>" in value.__qualname__:
                maker = value.__qualname__.partition(".")[0]
            numbers = {name: each for name, each in closure.items() if _is_numeric(each)}
            if maker == "scale" and isinstance(rate := numbers.get("step_size"), int | float):
                parts["learning_rate" + "'" * makers.count(maker)] = 0 - rate  # optax stores it negated.
                makers.append(maker)
            elif numbers:
                parts[maker + "'" * makers.count(maker)] = numbers
                makers.append(maker)
            for each in closure.values():
                visit(each)

    if "<locals>" in function.__qualname__:
        visit(function)
    return "+".join(makers) or function.__name__, parts


def _is_numeric(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return bool(value) and any(map(_is_numeric, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | np.number)


def shortened(text: str) -> str:
    """Keeps text to one line of printable characters, and still tells apart those that start alike."""
    text = text if text.isprintable() and text else repr(text)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS // 2]}... #{digest(text)}"
