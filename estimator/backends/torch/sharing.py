"""Finds out who else refers to a module.

A user's module is never copied, because its closures and hooks would go on using the original's parameters.
"""

import gc
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_SAMPLED = 16
_FIRST_VALUES = WeakIdKeyDictionary()
_LEFT_BY_RUNS = WeakIdKeyDictionary()  # The values that a run has left a parameter with, and that run's folder.


def is_kept(make: Callable[[], nn.Module]) -> bool:
    """Tells whether any part of the module that `make` returns lives on elsewhere, such as in `self.net`."""
    references = list(map(weakref.ref, _parts(make())))
    if any(reference() is not None for reference in references):
        gc.collect()  # A closure over `self` makes a reference cycle.
    return any(reference() is not None for reference in references)


def have_common_parameters(first: nn.Module, second: nn.Module) -> bool:
    return not set(first.parameters()).isdisjoint(second.parameters())


def has_been_trained(module: nn.Module) -> bool:
    """Tells whether any parameter has changed since a `build` first returned it."""
    has_changed = False
    for parameter, sample in _samples(module):
        has_changed |= _FIRST_VALUES.setdefault(parameter, sample) != sample
    return has_changed


def note_trainer(module: nn.Module, model_dir: Path) -> None:
    """Notes that the run in `model_dir` has given their values to the parameters that have changed."""
    for parameter, sample in _samples(module):
        before, _ = _LEFT_BY_RUNS.get(parameter, (_FIRST_VALUES.get(parameter, sample), None))
        if sample != before:
            _LEFT_BY_RUNS[parameter] = sample, model_dir


def trainers_of(module: nn.Module) -> set[Path]:
    """Returns the folders of the runs whose values the module still has."""
    found = set()
    for parameter, sample in _samples(module):
        left, model_dir = _LEFT_BY_RUNS.get(parameter, (None, None))
        if sample == left != _FIRST_VALUES.get(parameter):
            found.add(model_dir)
    return found


def modules_in(root: Any) -> list[Any]:
    """Returns the modules that a deep copy of `root` would reach, and their parameters."""
    found = []
    seen = set()
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Module):
            found += [*value.modules(), *value.parameters()]
        elif not isinstance(value, type | types.ModuleType | types.FunctionType):  # Which deepcopy shares anyway.
            pending += gc.get_referents(value)
    return found


def _samples(module: nn.Module) -> Iterator[tuple[nn.Parameter, str]]:
    """Yields each parameter with a few of its values, as text so that NaN equals itself."""
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and parameter.layout is torch.strided and not parameter.is_meta:
            values = parameter.detach().reshape(-1)
            yield parameter, repr(values[:: max(1, len(values) // _SAMPLED)].tolist())


def _parts(module: nn.Module) -> list[Any]:
    tensors = list(itertools.chain(module.parameters(), module.buffers()))
    return [module, *tensors, *(tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided)]
