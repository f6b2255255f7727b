"""Between NumPy and torch: batches on their way in, and weights, state and outputs on their way out."""

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from estimator.backends.torch import dtensors, transfers
from estimator.data import batches
from estimator.model import narrowing
from estimator.model.update import LazyOutputs
from estimator.run.checkpoints import large_arrays, staging
from estimator.run.checkpoints.large_arrays import Remote
from estimator.run.checkpoints.slices import Slice


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    return batches.map_leaves(function, value, leaf_types=(torch.Tensor, PackedSequence))


def to_array(value: Any) -> Any:
    """Returns a tensor's very bits as an array, which shares its memory on a CPU. Anything else passes through.

    Of a sharded tensor it returns this worker's Slice.
    """
    if not isinstance(value, torch.Tensor):
        return value
    if dtensors.is_dtensor(value):
        if (axis := dtensors.axis_of(value)) is None:
            return to_array(value.full_tensor())  # type: ignore[attr-defined]
        return Slice(to_array(dtensors.local(value)), tuple(value.shape), axis)
    tensor = transfers.download(value.detach()).to_dense()
    is_bfloat = tensor.dtype is torch.bfloat16
    array = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat else tensor.numpy()
    if transfers.is_accelerator(value.device):
        staging.stage(array)
    return array


def to_tensor(value: Any) -> Any:
    """Undoes `to_array`, with a copy: a checkpoint's arrays are read-only views of its file."""
    if isinstance(value, Remote):
        value = value.copy()
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == ml_dtypes.bfloat16:
        return to_tensor(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value.copy())


def copy_into(tensor: torch.Tensor, array: np.ndarray) -> None:
    """Fills a tensor from an array of its shape. Of a sharded one, only this worker's slice is read."""
    region = dtensors.own_region(tensor)
    dtensors.local(tensor).detach().copy_(to_tensor(array[region] if region else array))
    large_arrays.release(array)


def to_host(value: Any) -> Any:
    """Returns a tensor as an array for metrics and monitors, which cannot compute in half precision."""
    if not isinstance(value, torch.Tensor):
        return value
    return np.array(to_array(value.float() if value.dtype in (torch.bfloat16, torch.float16) else value))


def to_device(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Returns one leaf of a batch as layers want it: floats as `dtype`, and integers that fit as int64."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        # Bytes are pixels, and cheaper to move as they are.
        if value.dtype.kind in "iu" and value.dtype != np.uint8 and not narrowing.wraps(value, np.int64):
            value = value.astype(np.int64, copy=False)
        # A view is copied, or an in-place layer would change the caller's data.
        tensor = torch.from_numpy(value if value.flags.owndata and value.flags.writeable else value.copy())
        return transfers.upload(tensor, device, dtype if tensor.is_floating_point() else tensor.dtype)
    if not isinstance(value, torch.Tensor):
        # It keeps its lengths on the CPU.
        return value.to(device) if isinstance(value, PackedSequence) else value  # type: ignore[arg-type]
    return value.to(device, dtype if value.is_floating_point() else None, non_blocking=device.type == "cuda")


def as_views(part: Any) -> Any:
    """Returns views of the arrays of a batch that will be used again, so that `to_device` copies them."""
    return map_leaves(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, part)


class Outputs(LazyOutputs):
    """A step's outputs. Each stays on its device until it is read, and is then a number or a NumPy array."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {name: v.detach() if getattr(v, "requires_grad", False) else v for name, v in values.items()}
        loss = self._values.get("loss")
        self.is_on_device = isinstance(loss, torch.Tensor) and loss.is_cuda
        if self.is_on_device:
            # NanLoss reads the loss a step late. An ordinary copy would then wait for that later step as well.
            self._values["loss"] = values["loss"].detach().to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(values["loss"].device).record_event()

    def __getitem__(self, name: str) -> Any:
        value = self._values[name]
        if not isinstance(value, torch.Tensor):
            return value
        if self.is_on_device:
            self._copied.synchronize()
        return to_host(value) if value.ndim else value.item()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._values else default  # Spares every step a KeyError.
