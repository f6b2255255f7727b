"""Copies between the host and a device. Those that recur, of batches and for saves, go through pinned memory on CUDA.

Torch caches pinned memory, and does not hand a block out again while a copy from it is under way.
"""

import torch

from estimator.run.checkpoints import staging


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def can_pin(device: torch.device) -> bool:
    return device.type == "cuda"


def upload(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Sends a tensor that was made from an array. From pageable memory, the host might wait for all queued kernels."""
    if not can_pin(device):
        return tensor.to(dtype).to(device)  # In this order, as MPS has no float64.
    pinned = torch.empty_like(tensor, dtype=dtype, pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Returns once the values are on the host."""
    if staging.is_saving() and can_pin(tensor.device) and tensor.layout is torch.strided:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.cpu()
