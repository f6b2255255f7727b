"""Gives memory and first values to a module that was built on the meta device, one layer at a time.

Random operators on sharded tensors depend on the number of workers, if they work at all. So each layer's own
`reset_parameters` runs on whole tensors, with a seed of its own, and a worker keeps only its slices.
"""

from collections.abc import Callable

import torch
from torch import nn

from estimator.backends.torch import dtensors
from estimator.errors import ConfigError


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
                    unfilled.add(f"{name}.{key}".lstrip("."))
    if unfilled and (unsaved := unfilled - module.state_dict().keys()):
        raise ConfigError(
            f"{min(unsaved)!r} is on the meta device, and no checkpoint can fill it, as it is not in the module's "
            "state_dict. Make it on the CPU in build, or set it in its layer's reset_parameters."
        )
    return unfilled


def _initial_values(layer: nn.Module, own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor | None]:
    """Returns what the layer's `reset_parameters` gives each tensor, or None if it leaves that one unset."""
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
    return {key: None if each.isnan().any() else each for key, each in values.items()}


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(torch.nan if like.is_floating_point() else 0, dtype=like.dtype)


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)
