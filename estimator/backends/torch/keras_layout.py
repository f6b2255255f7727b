"""Lays a Keras model out as an ordinary torch module, so that its `state_dict` has each weight once, by a stable name.

Keras registers with torch all the variables beneath a layer, under paths that are numbered within the process, and
none of the layers that it keeps in a list. Here each layer gets its own weights and its own layers, and nothing else.
Nothing in this file imports Keras: a process that has not done so has no Keras layers.
"""

import itertools
import re
import sys
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from estimator.errors import ConfigError


class _Parts(dict[str, Any]):
    """A layer's `_modules`, kept out of its `dir`, by which Keras decides where each weight goes in a saved file."""

    def keys(self) -> Any:
        return {}.keys()


def is_layer(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("keras"), "Layer", ()))


def layers_in(module: Any) -> list[Any]:
    """Returns the Keras layers at any depth of what `build` returned, and refuses those of another back end."""
    if "keras" not in sys.modules:
        return []
    found = []
    seen = set()
    pending = [module]
    for each in pending:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if is_layer(each):
            _refuse_other_backend(each)
            found.append(each)
            pending += parts_of(each)
        elif isinstance(each, nn.Module):
            pending += each.children()
            pending += [value for value in vars(each).values() if is_layer(value)]
    return found


def lay_out(layer: Any, device: torch.device) -> None:
    """Registers a layer's parts and weights with torch. Keras goes on finding them where it did."""
    own = vars(layer)
    layer.named_parameters()  # Keras makes its own register now, if it has not, and not later on top of ours.
    if not isinstance(own["_modules"], _Parts):
        own.update(own["_modules"])
    attributes = {id(value): name for name, value in own.items() if isinstance(value, nn.Module)}
    parts = own["_modules"] = _Parts()
    for part in parts_of(layer):
        if id(part) in attributes:
            parts[attributes[id(part)]] = part
    for part in parts_of(layer):
        if id(part) not in attributes:
            parts[_unique(_stem(part.name, type(part).__name__, layer), parts)] = part
    parameters: dict[str, Any] = {}
    buffers: dict[str, Any] = {}
    own.update(_parameters=parameters, _buffers=buffers)
    for variable in own_variables(layer):
        name = _unique(_stem(variable.name, "Variable", layer), parts | parameters | buffers)
        value = variable.value
        value.data = value.data.to(device)  # Torch would move a buffer into a tensor that Keras never sees.
        if value.requires_grad or any(variable is each for each in own["_trainable_variables"]):
            parameters[name] = value
        else:
            buffers[name] = vars(variable)["_value"] = value.detach() if isinstance(value, nn.Parameter) else value


def own_variables(layer: Any) -> list[Any]:
    """Returns a layer's weights, without those of its parts, or the state of its metrics and seed generators."""
    own = vars(layer)
    if _wraps_module(layer):
        return []
    return list({id(each): each for each in own["_trainable_variables"] + own["_non_trainable_variables"]}.values())


def parts_of(layer: Any) -> list[Any]:
    parts = [layer.module] if _wraps_module(layer) else vars(layer)["_layers"]
    return list({id(part): part for part in parts}.values())


def _wraps_module(layer: Any) -> bool:
    return isinstance(layer, sys.modules["keras"].layers.TorchModuleWrapper)


def _stem(name: str, class_name: str, owner: Any) -> str:
    """Returns a name without the number that Keras has given it, or has given the owner after which it is called."""
    stem = _without_number(name, class_name)
    if stem.startswith(f"{owner.name}_") and not _is_automatic(stem, class_name):
        stem = _without_number(owner.name, type(owner).__name__) + stem.removeprefix(owner.name)
    return stem.replace(".", "_")


def _without_number(name: str, class_name: str) -> str:
    stem = re.sub(r"_\d+$", "", name)
    return stem if _is_automatic(stem, class_name) else name


def _is_automatic(stem: str, class_name: str) -> bool:
    return stem.replace("_", "") == class_name.replace("_", "").lower()


def _unique(stem: str, taken: Container[str]) -> str:
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
    return next(name for name in names if name not in taken)


def _refuse_other_backend(layer: Any) -> None:
    if not isinstance(layer, nn.Module):
        raise ConfigError(
            f"build returns a Keras {type(layer).__name__} on Keras' {sys.modules['keras'].backend.backend()} back "
            "end, which torch cannot train. Set the environment variable KERAS_BACKEND=torch before keras is imported."
        )
