"""What an optimizer has learned, such as Adam's moments, between its `state_dict` and a checkpoint."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from estimator.backends.torch import dtensors
from estimator.backends.torch.convert import copy_into, map_leaves, to_array, to_tensor
from estimator.backends.torch.packing import is_native, is_packed, pack, unpack

_SPARSE = "sparse_coo"


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def inner_optimizers(optimizer: Any) -> dict[str, Optimizer]:
    """Returns the optimizers that a wrapper such as SAM holds, by attribute."""
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, Optimizer)}


def move_to_parameters(optimizer: Any) -> None:
    """Takes along the slots that were made before the module moved, as Adagrad's are, by torch's rule for `step`."""
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, slot in state.items():
                if isinstance(slot, torch.Tensor) and (key != "step" or counts_on_device):
                    state[key] = slot.to(parameter.device)
    for inner in inner_optimizers(optimizer).values():
        move_to_parameters(inner)


def save(optimizer: Any, names: list[Any]) -> dict[str, Any]:
    """Returns the slots by the `names` of their parameters, and any other state that the optimizer has."""
    state = dict(optimizer.state_dict())
    slots = state.pop("state")
    del state["param_groups"]
    others = {
        "shared": {key: value for key, value in slots.items() if not isinstance(key, int)},
        "extra": state,
        "inner": {  # A wrapper's own `state_dict` tends to leave these out.
            name: save(inner, list(range(len(parameters_of(inner)))))
            for name, inner in inner_optimizers(optimizer).items()
            if inner.state is not optimizer.state
        },
    }
    saved = {"slots": {names[key]: values for key, values in slots.items() if isinstance(key, int) and values}}
    return map_leaves(_stored, saved | {key: value for key, value in others.items() if value})


def load(optimizer: Any, names: list[Any], saved: Mapping[str, Any], *, keep_dtypes: bool) -> None:
    parameters = parameters_of(optimizer)
    slots = {}
    for index, (name, parameter) in enumerate(zip(names, parameters, strict=True)):
        if name in saved["slots"]:
            slots[index] = {key: _restored(value, parameter) for key, value in saved["slots"][name].items()}
    shared, extra = map_leaves(unpack, (saved.get("shared", {}), saved.get("extra", {})))
    with _in_place(optimizer):
        optimizer.load_state_dict(optimizer.state_dict() | extra | {"state": slots | shared})
    if keep_dtypes:  # Torch has cast each to its parameter's type.
        for index, values in slots.items():
            loaded = optimizer.state[parameters[index]]
            for key, value in values.items():
                if isinstance(value, torch.Tensor) and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)
    for name, inner in inner_optimizers(optimizer).items():
        if name in saved.get("inner", {}):
            load(inner, list(range(len(parameters_of(inner)))), saved["inner"][name], keep_dtypes=keep_dtypes)


@contextlib.contextmanager
def _in_place(optimizer: Any) -> Iterator[None]:
    """Torch loads into new containers, which would part a wrapper from the optimizer that shares its old ones."""
    members = [each for each in (optimizer, *inner_optimizers(optimizer).values()) if "param_groups" in vars(each)]
    before = [(each, each.param_groups, each.state) for each in members]
    yield
    for member, groups, state in before:
        if member.state is not state:
            state.clear()
            state.update(member.state)
        member.param_groups = groups
        member.state = state


def _stored(slot: Any) -> Any:
    if isinstance(slot, torch.Tensor) and slot.is_sparse:  # A dense copy would add its entries up in another order.
        return {_SPARSE: (to_array(slot._indices()), to_array(slot._values()), slot.is_coalesced())}  # noqa: SLF001
    if isinstance(slot, torch.Tensor) and not is_native(slot):
        return pack(slot)
    return to_array(slot)


def _sharded(saved: Any, parameter: Any) -> Any:
    """A slot of its parameter's shape is sharded like that, and any other as it was saved. A step count is not."""
    if not getattr(saved, "shape", None) or is_packed(saved):
        return unpack(saved)
    axis = dtensors.axis_of(parameter) if saved.shape == parameter.shape else getattr(saved, "axis", None)
    slot = dtensors.empty(parameter.device_mesh, saved.shape, axis, to_tensor(np.empty(0, saved.dtype)).dtype)
    copy_into(slot, saved)
    return slot


def _restored(saved: Any, parameter: torch.Tensor) -> Any:
    if dtensors.is_dtensor(parameter):
        return map_leaves(functools.partial(_sharded, parameter=parameter), saved)
    slot = map_leaves(unpack, saved)
    if isinstance(slot, dict) and _SPARSE in slot:
        indices, values, coalesced = slot[_SPARSE]
        return torch.sparse_coo_tensor(indices, values, parameter.shape, is_coalesced=coalesced, check_invariants=True)
    # Files are in C order, but fused kernels take a slot to have its parameter's strides, such as channels_last.
    if isinstance(slot, torch.Tensor) and slot.shape == parameter.shape and not parameter.is_contiguous():
        return torch.empty_like(parameter, dtype=slot.dtype).copy_(slot)
    return slot
