"""Stores what safetensors has no type for, such as a sparse tensor or a module's extra state, as an array of bytes.

The bytes are a safetensors file of their own behind a marker, so nothing is pickled and every name stays one array.
"""

import collections
from typing import Any, TypeGuard

import numpy as np
import torch

from estimator.backends.torch.convert import to_array, to_tensor
from estimator.run.checkpoints.format import CheckpointFile, view_part

_MARKER = b"\x93estimator.torch"  # Its length keeps the file behind it aligned.
_NATIVE = {
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}


def is_native(value: Any) -> TypeGuard[torch.Tensor]:
    """Tells whether a value is a tensor that a checkpoint can hold as it is."""
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and value.dtype in _NATIVE


def is_packed(array: Any) -> bool:
    is_bytes = isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.ndim == 1
    return is_bytes and array[: len(_MARKER)].tobytes() == _MARKER


def pack(value: Any) -> np.ndarray:
    """Raises TypeError for an object that only pickle could save."""
    return np.frombuffer(_MARKER + CheckpointFile.of(_encode(value), "module's state").to_bytes(), np.uint8)


def unpack(array: Any) -> Any:
    """Undoes `pack` or `to_array`, with a copy."""
    if not is_packed(array):
        return to_tensor(array)
    return _decode(view_part(memoryview(array[len(_MARKER) :].tobytes())).state())


def _encode(value: Any) -> Any:
    """Returns a tuple of a tag and its arguments, or else a value that checkpoints hold already."""
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value.detach().cpu())
    if type(value) in _CONTAINERS.values():
        return type(value).__name__, [_encode(item) for item in value]
    if type(value) in _MAPPINGS.values():
        return type(value).__name__, [[_encode(key), _encode(item)] for key, item in value.items()]
    if type(value) is collections.deque:
        return "deque", [_encode(item) for item in value], value.maxlen
    if isinstance(value, torch.dtype | torch.layout | torch.qscheme):
        return "constant", str(value).removeprefix("torch.")
    if isinstance(value, torch.device):
        return "device", str(value)
    if type(value) is complex:
        return "complex", value.real, value.imag
    if type(value) in (type(None), bool, int, float, str, bytes) or isinstance(value, np.ndarray | np.generic):
        return value
    raise TypeError(f"it holds a {type(value).__name__}")


def _encode_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.is_sparse:  # Its very entries, since a coalesced copy would add them up in another order.
        return "coo", *map(_encode, (tensor._indices(), tensor._values(), tensor.shape, tensor.is_coalesced()))  # noqa: SLF001
    if tensor.layout is not torch.strided:
        by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        indices = (
            (tensor.crow_indices(), tensor.col_indices()) if by_row else (tensor.ccol_indices(), tensor.row_indices())
        )
        return "compressed", *map(_encode, (*indices, tensor.values(), tensor.shape, tensor.layout))
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        return "per_tensor", _encode(tensor.int_repr()), tensor.q_scale(), tensor.q_zero_point()
    if tensor.is_quantized:
        parts = tensor.int_repr(), tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return "per_channel", *map(_encode, parts), tensor.q_per_channel_axis()
    if is_native(tensor):
        return "tensor", to_array(tensor)
    bits = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8)
    return "bits", *map(_encode, (bits, tensor.dtype, tensor.shape))


def _decode(saved: Any) -> Any:
    if isinstance(saved, list):
        return [_decode(item) for item in saved]
    if not isinstance(saved, tuple):
        return saved.copy() if isinstance(saved, np.ndarray) else saved
    tag, *arguments = saved
    return _DECODERS[tag](*map(_decode, arguments))


_DECODERS: dict[str, Any] = {
    **_CONTAINERS,
    **{name: lambda pairs, kind=kind: kind(dict(pairs)) for name, kind in _MAPPINGS.items()},
    "deque": collections.deque,
    "constant": lambda name: getattr(torch, name),
    "device": torch.device,
    "complex": complex,
    "tensor": to_tensor,
    "bits": lambda bits, dtype, shape: bits.view(dtype).view(shape),
    "coo": lambda indices, values, shape, coalesced: torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=True
    ),
    "compressed": lambda compressed, plain, values, shape, layout: torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, check_invariants=True
    ),
    "per_tensor": torch._make_per_tensor_quantized_tensor,  # noqa: SLF001
    "per_channel": torch._make_per_channel_quantized_tensor,  # noqa: SLF001
}
