"""Chooses the blocks of a module that FSDP gathers one at a time."""

import collections
from collections.abc import Iterator

from torch import nn

_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """Returns the outermost layers that a container holds several of, unless they share a parameter with others."""
    holders = collections.defaultdict(set)
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            holders[parameter].add(layer)

    def can_stand_alone(block: nn.Module) -> bool:
        inside = set(block.modules())
        parameters = list(block.parameters())
        is_callable = type(block).forward is not nn.Module.forward
        return is_callable and bool(parameters) and all(holders[each] <= inside for each in parameters)

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        kinds = collections.Counter(map(type, parent.children()))
        for child in parent.children():
            if isinstance(parent, _CONTAINERS) and kinds[type(child)] > 1 and can_stand_alone(child):
                yield child
            else:
                yield from within(child)

    return list(dict.fromkeys(within(module)))
