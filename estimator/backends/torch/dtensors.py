"""Sharded tensors, as FSDP2 makes them. torch.distributed is imported only once there is one."""

from typing import Any

import torch
from torch import nn


def is_dtensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """Returns this worker's slice, in the tensor's own memory. An ordinary tensor is all of it."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def axis_of(tensor: Any) -> int | None:
    """Returns the axis along which a tensor is sharded, or None if each worker has its full shape."""
    return getattr(tensor.placements[0], "dim", None) if is_dtensor(tensor) else None


def region(shape: tuple[int, ...], axis: int | None, rank: int, workers: int) -> tuple[slice, ...]:
    """Returns the index of a worker's slice. As with `torch.chunk`, the last ones may be shorter, or empty."""
    if axis is None:
        return ()
    size = -(-shape[axis] // workers)
    return (*[slice(None)] * axis, slice(min(rank * size, shape[axis]), min((rank + 1) * size, shape[axis])))


def own_region(tensor: Any) -> tuple[slice, ...]:
    if not is_dtensor(tensor):
        return ()
    return region(tensor.shape, axis_of(tensor), tensor.device_mesh.get_local_rank(), tensor.device_mesh.size())


def empty(mesh: Any, shape: tuple[int, ...], axis: int | None, dtype: torch.dtype) -> torch.Tensor:
    from torch.distributed import tensor

    placement = tensor.Replicate() if axis is None else tensor.Shard(axis)
    return tensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=[placement])


def replace(module: nn.Module, new: dict[torch.Tensor, torch.Tensor]) -> None:
    """Puts other parameters in the place of these, in every layer that shares them."""
    made = {old: nn.Parameter(tensor, old.requires_grad) for old, tensor in new.items()}
    for layer in module.modules():
        for name, old in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            if old in made:
                layer.register_parameter(name, made[old])
