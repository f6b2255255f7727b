"""Reads a constructor's type annotations, and converts YAML scalars to the types that they ask for."""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import pydantic
from pydantic_core import SchemaError

from estimator.config.document import Node
from estimator.errors import suggest

# YAML 1.2's numbers, with the underscores that Python allows. PyYAML follows 1.1, in which `1e-3` is text.
_DIGITS = r"[0-9]+(_[0-9]+)*"
NUMBER = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]+)?$")
_WORDS = {"true": True, "false": False} | {w: float(w.replace(".", "")) for w in (".inf", "+.inf", "-.inf", ".nan")}
_AMBIGUOUS = ("yes", "no", "on", "off")


@dataclasses.dataclass(frozen=True)
class Parameter:
    annotation: Any
    default: Any = inspect.Parameter.empty
    inherited: bool = False  # Reached through **kwargs, so the subclass may be passing it itself.


def parameters(factory: Callable[..., Any]) -> tuple[dict[str, Parameter], bool]:
    """Returns the keyword arguments of `factory`, and whether it takes any other too.

    A constructor's `**kwargs` are taken to go to its base class, so that a typo there is caught as well.
    """
    is_class = inspect.isclass(factory)
    owners = [base for base in getattr(factory, "__mro__", ())[:-1] if "__init__" in vars(base)] if is_class else []
    found: dict[str, Parameter] = {}
    for depth, owner in enumerate(owners or [factory]):
        takes_kwargs = False
        for name, parameter in inspect.signature(owner).parameters.items():
            takes_kwargs = parameter.kind is parameter.VAR_KEYWORD
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                found.setdefault(name, Parameter(_annotation(parameter, owner), parameter.default, depth > 0))
        if not takes_kwargs:
            return found, False
    return found, True


def _annotation(parameter: inspect.Parameter, owner: Any) -> Any:
    if parameter.annotation is parameter.empty:
        return bool if isinstance(parameter.default, bool) else Any
    # One at a time: a name that is imported only for type checkers should not cost the other arguments their checks.
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        return typing.get_type_hints(holder, vars(inspect.getmodule(owner)), include_extras=True)["hint"]
    except (NameError, TypeError, AttributeError):
        return Any


def options(annotation: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields the class and the type arguments of each member of a union: `list[int] | None` has two."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType, typing.Annotated):
        for member in arguments[:1] if origin is typing.Annotated else arguments:
            yield from options(member)
    else:
        yield Any if annotation is object else origin or annotation, arguments


def classes(annotation: Any) -> list[Any]:
    return [cls for cls, _ in options(annotation)]


def is_deferred(annotation: Any) -> bool:
    """Tells whether a block stands for a call that is made later."""
    return functools.partial in classes(annotation)


def awaits_argument(annotation: Any) -> bool:
    """Tells whether that call's first argument comes later too, such as an optimizer's parameters."""
    takes_none = any(cls is Callable and arguments[:1] == ([],) for cls, arguments in options(annotation))
    return is_deferred(annotation) and not takes_none


def is_path(annotation: Any) -> bool:
    return any(inspect.isclass(cls) and issubclass(cls, os.PathLike) for cls in classes(annotation))


def scalar(node: Node, annotation: Any) -> Any:
    """Reads a scalar as the first of its possible interpretations that the annotation accepts."""
    text = str(node.value)
    adapter = _adapter(annotation)
    if not node.quoted:
        if text.lower() in _AMBIGUOUS and Any in classes(annotation):
            raise node.error(f"{text!r} could be text or a truth value. Write true or false, or put it in quotes.")
        for value in [None] if node.is_null else interpretations(text):
            with contextlib.suppress(pydantic.ValidationError):
                adapter.validate_python(value, strict=True)
                return value
    if node.is_null:
        raise node.error(f"This needs a value: {describe(annotation)}.")
    try:
        return adapter.validate_python(text)
    except pydantic.ValidationError as error:
        choices = [str(c) for cls, values in options(annotation) if cls is typing.Literal for c in values]
        problem = error.errors()[0]
        if choices:
            raise node.error(f"Unknown value {text!r}. {suggest(text, choices)}") from None
        if problem["type"].startswith(("greater", "less", "value_error")):
            raise node.error(f"{problem['msg']}, not {text!r}.") from None
        raise node.error(f"Expected {describe(annotation)}, not {text!r}.") from None


def accepts(annotation: Any, value: Any) -> bool:
    try:
        _adapter(annotation).validate_python(value, strict=True)
    except pydantic.ValidationError:
        return False
    return True


def describe(annotation: Any) -> str:
    words = {int: "a whole number", float: "a number", str: "text", bool: "true or false", type(None): "null"}
    by_name = dict.fromkeys(["list", "tuple", "set", "Sequence", "Iterable", "Collection"], "a list")
    by_name |= {"dict": "a block of keys", "Mapping": "a block of keys", "Callable": "a function"}
    by_name |= {"Path": "a path", "PathLike": "a path"}
    names = [words.get(cls) or getattr(cls, "__name__", str(cls)) for cls in classes(annotation)]
    return " or ".join(dict.fromkeys(by_name.get(name, name) for name in names))


def interpretations(text: str) -> list[Any]:
    """Returns what unquoted text could stand for, other than text or null."""
    if text.lower() in _WORDS:
        return [_WORDS[text.lower()]]
    if not NUMBER.match(text):
        return []
    with contextlib.suppress(ValueError):
        return [int(text)]
    return [float(text), int(float(text))] if float(text).is_integer() else [float(text)]


def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    try:
        return _cached_adapter(annotation)
    except (TypeError, pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, SchemaError):
        return _cached_adapter(Any)  # Such as a Protocol, which cannot be checked at run time.


@functools.cache
def _cached_adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    # pydantic refuses `config` for a bare dataclass, but accepts it for a union, so add a class with no instances.
    return pydantic.TypeAdapter(annotation | _Nothing, config=pydantic.ConfigDict(arbitrary_types_allowed=True))


class _Nothing:
    pass
