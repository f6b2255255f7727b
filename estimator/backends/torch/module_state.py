"""A module's `state_dict` as arrays by name, and back through torch's own loader, which runs the module's hooks.

An ordinary tensor is stored as it is, and anything else is packed. So is a buffer that training has reshaped or added
in a module with no load hook to expect that. This tells it from a buffer that the user has resized, which is refused.
"""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from estimator.backends.torch.convert import copy_into, to_array
from estimator.backends.torch.dtensors import is_dtensor
from estimator.backends.torch.packing import is_native, is_packed, pack, unpack
from estimator.errors import ConfigError
from estimator.model.graph import GLOBAL_STEP

_EXTRA_STATE = "_extra_state"

# As first seen, since a module that `build` reuses comes back with the shapes that training gave it.
_built_shapes: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def adopt(module: Any) -> None:
    """Notes the shapes of a newly built module. What could not be saved is refused now, before training."""
    if not isinstance(module, nn.Module):
        raise ConfigError(f"build must return an nn.Module, not {type(module).__name__}. Put several in a ModuleDict.")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ConfigError(f"The module's {name!r} has no shape yet. In build, call it once on the features.")
    entries = module.state_dict()
    if GLOBAL_STEP in entries:
        raise ConfigError(f"The name {GLOBAL_STEP!r} is taken by the run's own step counter. Rename the module's.")
    _built_shapes.setdefault(module, {name: value.shape for name, value in entries.items() if is_native(value)})
    for name, value in entries.items():
        if not isinstance(value, torch.Tensor):
            stored(module, name, value)


def stored(module: nn.Module, name: str, value: Any) -> np.ndarray:
    """Returns an entry of the `state_dict` as a checkpoint holds it. A parameter on a CPU is not copied."""
    value = _for_numpy(value)
    if _is_stored_as_it_is(module, name, value):
        return to_array(value)
    try:
        return pack(value)
    except TypeError as error:
        raise ConfigError(
            f"The module's {name!r} cannot be saved without pickle: {error}. Keep to tensors, arrays, numbers and "
            "text, in dicts, lists, tuples and sets."
        ) from None


def arrays(module: nn.Module, omit: Collection[str] = ()) -> dict[str, np.ndarray]:
    entries = module.state_dict(keep_vars=True).items()
    return {name: stored(module, name, value) for name, value in entries if name not in omit}


def shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """Returns those of `arrays`, and leaves ordinary tensors on their device."""
    return {
        name: tuple((value if _is_stored_as_it_is(module, name, value) else stored(module, name, value)).shape)
        for name, value in module.state_dict(keep_vars=True).items()
    }


def readable(value: Any) -> Any:
    """Returns a tensor in a layout and a type that NumPy has, and any other entry as its packed bytes."""
    if not isinstance(value, torch.Tensor):
        return pack(value)
    if value.is_quantized:
        return value.dequantize()
    return value.float() if value.is_floating_point() and value.element_size() == 1 else _for_numpy(value)


def takes_any_shape(module: nn.Module, name: str, array: np.ndarray) -> bool:
    """Tells whether it is left to `load`, and not to a comparison with the present shape, to accept an array."""
    if is_packed(array) or _has_built_shape(module, name, array) or _loads_itself(module, name):
        return True
    present = module.state_dict().get(name)
    return _is_sparse(present) and present.shape == array.shape


def load(module: nn.Module, saved: Mapping[str, np.ndarray]) -> None:
    """Loads some or all of the entries."""
    entries = module.state_dict()
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name, array in saved.items():
        if name in entries and is_dtensor(present := entries[name]) and present.shape == array.shape:
            copy_into(present, array)
            continue
        value = unpack(array)
        if is_native(value) and is_native(present) and value.shape == present.shape and _EXTRA_STATE not in name:
            present.copy_(value)  # One at a time, so that memory holds no second model.
            continue
        if isinstance(value, torch.Tensor) and name not in parameters:
            if is_native(value) and _is_sparse(present):  # It was stored dense.
                value = value.to_sparse(layout=present.layout)
            if is_packed(array) or _has_built_shape(module, name, value) or _is_sparse(value):
                _make_room(module, name, value)
        entries[name] = value
    try:
        module.load_state_dict(entries)
    except RuntimeError as error:
        raise ConfigError(
            f"The model does not fit its saved weights. If it has changed, train it in a new model_dir.\n{error}"
        ) from error


def undo_for(module: nn.Module, *, saved_only: bool = False) -> Callable[[], None]:
    """Returns a function that puts the buffers and extra state, which a forward pass may change, back as they are.

    With `saved_only` it restores just what the `state_dict` holds: caches stay as they are, and added buffers go.
    """
    layers = list(module.modules())
    buffers: list[tuple[nn.Module, str, Any, Any]] = [
        (layer, name, each, None if each is None else each.clone())
        for layer in layers
        for name, each in layer._buffers.items()  # noqa: SLF001
        if not saved_only or name in _saved_buffers(layer)
    ]
    known = [(layer, _saved_buffers(layer)) for layer in layers if saved_only]
    has_extra_state = (layer for layer in layers if type(layer).set_extra_state is not nn.Module.set_extra_state)
    extras = [(layer, pack(layer.get_extra_state())) for layer in has_extra_state]

    def undo() -> None:
        for layer, name, buffer, value in buffers:
            if buffer is not None and buffer.layout is torch.strided:
                buffer.data = value
                value = buffer
            layer._buffers[name] = value  # noqa: SLF001
        for layer, names in known:
            for name in _saved_buffers(layer) - names:
                delattr(layer, name)
        for layer, packed in extras:
            layer.set_extra_state(unpack(packed))

    return undo


def observers_in(module: nn.Module) -> list[nn.Module]:
    """Returns the observers and fake quantizers, which go on learning their ranges in eval mode."""
    return [layer for layer in module.modules() if hasattr(layer, "calculate_qparams")]


@contextlib.contextmanager
def not_observing(observers: list[nn.Module]) -> Iterator[None]:
    """Keeps evaluated data out of the ranges of quantization-aware training."""
    undo = undo_for(nn.ModuleList(observers)) if observers else lambda: None
    try:
        for observer in observers:
            lowest = getattr(getattr(observer, "activation_post_process", None), "min_val", None)
            if lowest is not None and lowest.numel() and lowest.isfinite().all():  # Without a range, it could not run.
                observer.get_buffer("observer_enabled").zero_()
        yield
    finally:
        undo()


def _saved_buffers(layer: nn.Module) -> set[str]:
    return layer._buffers.keys() - layer._non_persistent_buffers_set  # noqa: SLF001


def _for_numpy(value: Any) -> Any:
    """Copies a buffer, since torch can never again resize memory that NumPy has seen."""
    return (
        value.detach().clone() if is_native(value) and value.is_cpu and not isinstance(value, nn.Parameter) else value
    )


def _is_sparse(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout is not torch.strided


def _is_stored_as_it_is(module: nn.Module, name: str, value: Any) -> bool:
    return is_native(value) and (_has_built_shape(module, name, value) or _loads_itself(module, name))


def _has_built_shape(module: nn.Module, name: str, value: Any) -> bool:
    return _built_shapes.get(module, {}).get(name) == value.shape


def _layers_above(module: nn.Module, name: str) -> list[nn.Module]:
    """Returns the modules on the way to an entry, as far as its name follows them."""
    layers = [module]
    for part in name.split(".")[:-1]:
        child = layers[-1]._modules.get(part, getattr(layers[-1], part, None))  # noqa: SLF001
        if not isinstance(child, nn.Module):
            break
        layers.append(child)
    return layers


def _loads_itself(module: nn.Module, name: str) -> bool:
    """Tells whether code of the module's own takes part in loading an entry, and so may reshape it."""
    return name.endswith(_EXTRA_STATE) or any(
        layer._load_state_dict_pre_hooks or type(layer)._load_from_state_dict is not nn.Module._load_from_state_dict  # noqa: SLF001
        for layer in _layers_above(module, name)
        if not isinstance(layer, _NormBase)  # Its code only upgrades old files.
    )


def _make_room(module: nn.Module, name: str, value: torch.Tensor) -> None:
    """Replaces a buffer that `value` could not be copied into, or registers one that is missing."""
    layers = _layers_above(module, name)
    leaf = name.rpartition(".")[2]
    layer = layers[-1]
    is_buffer = leaf in layer._buffers or not (hasattr(layer, leaf) or leaf == _EXTRA_STATE)  # noqa: SLF001
    if len(layers) <= name.count(".") or not is_buffer:
        return
    present = getattr(layer, leaf, None)
    if present is None or present.shape != value.shape or not (present.is_sparse or not _is_sparse(present)):
        neighbour = next(module.parameters(), value) if present is None else present
        layer.register_buffer(leaf, value.to(neighbour.device))
