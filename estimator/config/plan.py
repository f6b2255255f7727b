"""A checked config that is not built yet, so that a command builds only the parts it needs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from estimator import storage
from estimator.config import annotations, names
from estimator.config.document import Node
from estimator.data.loaders import callable_input
from estimator.errors import EstimatorError
from estimator.loggers import Logger
from estimator.loggers.uris import without_secrets


class Input:
    """The annotation of a block that gives batches. It is built into an input_fn."""


@dataclasses.dataclass(frozen=True)
class Location:
    """An absolute path, which is written out relative to wherever the config is saved."""

    path: str
    as_text: bool


@dataclasses.dataclass(frozen=True)
class Named:
    """A class or function, with the text that named it."""

    node: Node
    target: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Redacted:
    """A secret that a saved config leaves out. Only a command that builds it asks for it."""

    node: Node


@dataclasses.dataclass
class Block:
    """One call: a block's `type`, and its other keys as arguments."""

    node: Node
    factory: Callable[..., Any]
    name: Named | None  # None where the annotation left no choice of type.
    annotation: Any
    arguments: dict[str, Any]
    defaults: dict[str, Any]  # Only written to resolved.yaml. The factory supplies them itself.

    def build(self, **supplied: Any) -> Any:
        arguments = {key: build(value) for key, value in self.arguments.items() if key not in supplied}
        call = functools.partial(self.factory, **arguments, **supplied)
        if annotations.is_deferred(self.annotation):
            return call
        with self.locating_errors():
            result = call()
        if self.annotation is not Input:
            if not annotations.accepts(self.annotation, result):
                expected = annotations.describe(self.annotation)
                raise self.node.error(f"Expected {expected}, but this type gives {type(result).__name__}.")
            return result
        result = callable_input(result)
        if callable(result):
            return result
        if not isinstance(result, Iterable):
            raise self.node.error(f"An input must give batches or an input_fn, not {type(result).__name__}.")
        return call if isinstance(result, Iterator) else lambda: result  # An iterator serves only one pass.

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Prefixes errors with this block's file and line, or with those of the key that the error is about."""
        try:
            yield
        except (EstimatorError, ValueError, OSError) as error:
            entries = self.node.value if isinstance(self.node.value, dict) else {}
            culprit = entries.get(getattr(error, "argument", ""), self.node)
            raise culprit.error(str(error)) from error
        except Exception as error:
            raise self.node.error(names.describe_failure(error)) from error


def build(plan: Any) -> Any:
    match plan:
        case Block():
            return plan.build()
        case Named():
            return plan.target
        case Redacted(node):
            raise node.error(f"Its secret was not saved. Give the whole value again, as {'.'.join(node.keys)}=VALUE.")
        case Location():
            return plan.path if plan.as_text else Path(plan.path)
        case dict():
            return {key: build(value) for key, value in plan.items()}
        case list() | tuple() | set() | frozenset():
            return type(plan)(map(build, plan))
    return plan


def to_plain(plan: Any, folder: Path) -> Any:
    """Returns data that, saved as YAML in `folder`, reads back as the same plan."""
    match plan:
        case Block():
            entries = ({"type": plan.name} if plan.name else {}) | plan.arguments
            entries |= {key: value for key, value in plan.defaults.items() if key not in entries}
            if Logger in annotations.classes(plan.annotation):
                entries |= {key: without_secrets(value) for key, value in entries.items() if isinstance(value, str)}
            return {yaml_key(key): to_plain(value, folder) for key, value in entries.items()}
        case Named():
            file = names.local_source(plan.node)
            text = str(plan.node.value)
            return f"{storage.relative(file, folder)}:{text.rpartition(':')[2]}" if file else text
        case Redacted(node):
            return node.value
        case Location():
            return storage.relative(plan.path, folder)
        case dict():
            return {key: to_plain(value, folder) for key, value in plan.items()}
        case list() | tuple():
            return [to_plain(value, folder) for value in plan]
        case set() | frozenset():
            return sorted((to_plain(value, folder) for value in plan), key=str)
    return plan if isinstance(plan, float) else to_jsonable_python(plan)  # Such as an Enum or a date.


def yaml_key(argument: str) -> str:
    """An `input_fn` is called `input` in YAML, where it is not a function."""
    return "input" if argument == "input_fn" else argument
