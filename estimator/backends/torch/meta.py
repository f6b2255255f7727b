"""Gives memory and first values to a module that was built on the meta device, one layer at a time.

Random operators on sharded tensors depend on the number of workers, if they work at all. So each layer's own
`reset_parameters` runs on whole tensors, with a seed of its own, and a worker keeps only its slices.
"""

import weakref
from collections.abc import Callable

import torch
from torch import nn

from estimator.backends.torch import dtensors
from estimator.backends.torch.wrappers import own_name
from estimator.errors import ConfigError

_writes: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()


def count_writes(module: nn.Module) -> None:
    """Notes how often `build` has written to each weight matrix. Call it before sharding replaces them."""
    for layer in module.modules():
        own = layer.named_parameters(recurse=False)
        if counts := {key: each._version for key, each in own if each.is_meta and each.ndim > 1}:  # noqa: SLF001
            _writes[layer] = counts


def materialize(module: nn.Module, device: torch.device, reseed: Callable[[str], object]) -> set[str]:
    """Returns the names of the tensors that no layer initialises. A warm start or a checkpoint must fill those."""
    unfilled = set()
    for name, layer in module.named_modules():  # A parent comes first, so it cannot touch its children's values.
        own = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
        if not any(each.is_meta for each in own.values()):
            continue
        reseed(name)
        for key, values in _initial_values(layer, own).items():
            old = own[key]
            if old.is_meta:
                new = torch.empty_like(old, device=device)
                dtensors.local(new).copy_(_blank(old) if values is None else values[dtensors.own_region(old)])
                # In place, so that ties, FSDP and any optimizer keep referring to the same object.
                torch.utils.swap_tensors(old, nn.Parameter(new, old.requires_grad) if _is_parameter(old) else new)
                if values is None:
                    unfilled.add(own_name(f"{name}.{key}".lstrip(".")))
    if unfilled and (unsaved := unfilled - module.state_dict().keys()):
        raise ConfigError(
            f"{min(unsaved)!r} is on the meta device, and no checkpoint can fill it, as it is not in the module's "
            "state_dict. Make it on the CPU in build, or set it in its layer's reset_parameters."
        )
    return unfilled


def _initial_values(layer: nn.Module, own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor | None]:
    """Returns what the layer's `reset_parameters` gives each tensor, or None if that is not what `build` would have.

    It is not if the tensor stays unset, or if `build` wrote to it more often, as a model's own initialisation does.
    """
    if (reset := getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)) is None:
        return dict.fromkeys(own)
    try:
        for key, old in own.items():
            whole = _blank(old).expand(old.shape).clone()
            setattr(layer, key, nn.Parameter(whole, requires_grad=False) if _is_parameter(old) else whole)
        with torch.no_grad():
            reset()
        values = {key: getattr(layer, key).detach() for key in own}
    finally:
        for key, old in own.items():
            setattr(layer, key, old)
    lost = {key for key, count in _writes.get(layer, {}).items() if count > values[key]._version}  # noqa: SLF001
    return {key: None if key in lost or each.isnan().any() else each for key, each in values.items()}


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(torch.nan if like.is_floating_point() else 0, dtype=like.dtype)


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)
