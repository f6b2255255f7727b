"""Turns nodes into a plan, checking each against the annotation of the argument that it is for."""

import builtins
import dataclasses
import inspect
import os
import types
from collections import abc
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.config import annotations, names
from estimator.config.annotations import Parameter
from estimator.config.document import Node
from estimator.config.plan import Block, Input, Location, Named, Redacted, yaml_key
from estimator.errors import ConfigError, suggest
from estimator.estimator import Estimator
from estimator.redaction import REDACTED, has_secret
from estimator.run_config import RunConfig
from monitors import ValidationMonitor

_LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.Collection, abc.Iterable)
_DICTS = (dict, abc.Mapping, abc.MutableMapping)
_PLAIN = [*vars(builtins).values(), *vars(abc).values(), type(None), os.PathLike, Path]  # Never built from a block.
# Arguments that cannot be set in their class's block, and where to set them instead.
_ELSEWHERE: dict[type, dict[str, str]] = {
    Estimator: {"model_dir": "model_dir at the top level", "config": "run_config at the top level"},
    RunConfig: {"model_dir": "model_dir at the top level"},
    ValidationMonitor: {"x": "input", "y": "input", "batch_size": "the batch_size of its input"},
}


def check(node: Node, annotation: Any, *, is_argument: bool = True) -> Any:
    """Returns the plan for `node`. Inside free-form data (not `is_argument`), `type` may be an ordinary key."""
    if isinstance(node.value, list):
        return _check_list(node, node.value, annotation)
    if isinstance(node.value, dict):
        return _check_mapping(node, node.value, annotation, is_argument)
    text = node.value
    if REDACTED in text:
        return Redacted(node)
    classes = annotations.classes(annotation)
    if annotations.is_path(annotation) and not node.is_null:
        if not text:
            raise node.error("A path cannot be empty.")
        if storage.is_url(text):
            storage.refuse_credentials(text)  # Not as the node's error, which would quote an override.
            try:
                storage.resolve(text)
            except ConfigError as error:
                raise node.error(str(error)) from None
            return text
        return Location(os.path.normpath(node.folder / os.path.expanduser(text)), as_text=str in classes)
    if names.is_reference(text) and abc.Callable in classes:
        return Named(node, names.look_up(node, {}))
    takes_scalars = any(cls in classes for cls in (str, float, Any))
    if (Input in classes or _built_in(annotation)) and not takes_scalars and not node.is_null:
        return _check_mapping(node, {"type": node}, annotation, is_argument)  # `Adam` is short for `{type: Adam}`.
    return annotations.scalar(node, annotation)


def _check_list(node: Node, items: list[Node], annotation: Any) -> Any:
    for cls, arguments in annotations.options(annotation):
        if cls not in (*_LISTS, Any):
            continue
        if cls is tuple and arguments and arguments[-1] is not Ellipsis:
            if len(arguments) != len(items):
                raise node.error(f"Expected a list of {len(arguments)} values, not of {len(items)}.")
        else:
            arguments = (arguments[:1] or (Any,)) * len(items)
        values = [check(item, kind, is_argument=False) for item, kind in zip(items, arguments, strict=True)]
        return cls(values) if cls in (tuple, set, frozenset) else values
    raise node.error(f"Expected {annotations.describe(annotation)}, not a list.")


def _check_mapping(node: Node, entries: dict[str, Node], annotation: Any, is_argument: bool) -> Any:
    classes = annotations.classes(annotation)
    table = names.INPUTS if Input in classes else _built_in(annotation)
    if "type" in entries and not any(cls in _DICTS for cls in classes):
        named = entries["type"]
        text = named.value if isinstance(named.value, str) else ""
        if is_argument or Any not in classes or text in table or names.is_reference(text):
            if not text:
                raise named.error(f"Expected the name of a type. {suggest('', table)}")
            name = Named(named, names.look_up(named, table))
            rest = {key: value for key, value in entries.items() if key != "type"}
            if text in table and annotations.is_deferred(annotation):  # A built-in one waits for no argument.
                annotation = name.target
            return _check_block(node, rest, name.target, name, Input if Input in classes else annotation)
    for cls, arguments in annotations.options(annotation):
        if cls in (*_DICTS, Any):
            key_type, value_type = arguments or (str, Any)
            checked = {}
            for key, value in entries.items():
                typed_key = annotations.scalar(dataclasses.replace(value, value=key, quoted=key_type is str), key_type)
                checked[typed_key] = check(value, value_type, is_argument=False)
            return checked
    objects = [cls for cls in classes if inspect.isclass(cls) and cls not in _PLAIN]
    if not table and len(objects) == 1 and not inspect.isabstract(objects[0]):
        return _check_block(node, entries, objects[0], None, Any)
    if table or objects:
        raise node.error(f"This block needs the key `type`. {suggest('', table) if table else ''}".rstrip())
    raise node.error(f"Expected {annotations.describe(annotation)}, not a block of keys.")


def _check_block(
    node: Node, entries: dict[str, Node], factory: abc.Callable[..., Any], name: Named | None, annotation: Any
) -> Block:
    parameters, takes_kwargs = annotations.parameters(factory)
    if annotations.awaits_argument(annotation):
        parameters = _deferred_parameters(entries, parameters, annotation)
    bases = getattr(factory, "__mro__", ())
    elsewhere = {key: place for base in bases for key, place in _ELSEWHERE.get(base, {}).items()}
    by_key = {yaml_key(argument): argument for argument in parameters if argument not in elsewhere}
    arguments: dict[str, Any] = {}
    for key, value in entries.items():
        if key in elsewhere:
            raise value.error(f"This cannot be set here. Use {elsewhere[key]}.")
        if key not in by_key and not takes_kwargs:
            owner = f" for {name.node.value}" if name else ""
            raise value.error(f"Unknown key {key!r}{owner}. {suggest(key, by_key)}")
        argument = by_key.get(key, key)
        parameter = parameters.get(argument, Parameter(Any))
        if value.is_null and parameter.default is None:
            arguments[argument] = None
        else:
            arguments[argument] = check(value, Input if argument == "input_fn" else parameter.annotation)

    defaults = {}
    for key, argument in by_key.items():
        parameter = parameters[argument]
        if argument in arguments or parameter.inherited:
            continue
        if parameter.default is inspect.Parameter.empty:
            raise node.error(f"The key {key!r} is missing.")
        if has_secret(argument, parameter.default):
            continue
        if type(parameter.default) in (bool, int, float, str) and not annotations.is_path(parameter.annotation):
            defaults[argument] = parameter.default
    return Block(node, factory, name, annotation, arguments, defaults)


def _deferred_parameters(
    entries: dict[str, Node], parameters: dict[str, Parameter], annotation: Any
) -> dict[str, Parameter]:
    """Leaves out the argument that comes later. The `schedulers` that a SequentialLR joins wait for it too."""
    later = "optimizer" if "optimizer" in parameters else next(iter(parameters), "")
    if later in entries:
        raise entries[later].error(
            f"{later!r} cannot be set, as that is where the estimator passes the parameters or the optimizer. "
            "The type must be one that takes those, as torch.optim:Adam does."
        )
    found = {name: parameter for name, parameter in parameters.items() if name != later}
    if "schedulers" in found and later == "optimizer":
        found["schedulers"] = dataclasses.replace(found["schedulers"], annotation=types.GenericAlias(list, annotation))
    return found


def _built_in(annotation: Any) -> dict[str, Any]:
    """Returns the built-in types that could serve as this argument."""

    def fits(candidate: type, cls: Any) -> bool:
        return cls is Any or cls in candidate.__mro__ or (cls is abc.Callable and "__call__" in dir(candidate))

    classes = annotations.classes(annotation)
    if annotations.is_deferred(annotation):
        return {name: found for name, found in names.OBJECTS.items() if found in classes}
    return {name: found for name, found in names.OBJECTS.items() if any(fits(found, cls) for cls in classes)}
