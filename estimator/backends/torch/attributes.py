"""Torch's values among the attributes that training changes, and the parameters that no optimizer trains."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from torch.utils.weak import WeakTensorKeyDictionary

from estimator.backends.torch import managed_optimizer, modes, scheduler, slots
from estimator.backends.torch.convert import to_tensor
from estimator.backends.torch.dtensors import is_dtensor
from estimator.backends.torch.packing import is_native, pack, unpack
from estimator.errors import ConfigError, listed
from estimator.model.attributes import kinds
from estimator.model.attributes.kinds import ABSENT, GRADIENT, IN_EVAL_MODE, Kind
from estimator.model.attributes.stream import Unstorable
from estimator.model.attributes.tracker import Tracker
from estimator.run.checkpoints import tree

_INTERNAL = {*vars(nn.Module()), "_compiled_call_impl"}
_MOST_COPIED_BYTES = 2**16
_BUFFER = "_buffers."

_versions_at_backward = WeakTensorKeyDictionary()  # Of the parameters that the user's own optimizers update.


def named_parts(module: nn.Module) -> dict[str, Any]:
    parts: dict[str, Any] = dict(itertools.chain(module.named_modules(), module.named_parameters()))
    for name, buffer in module.named_buffers():
        layer, _, leaf = name.rpartition(".")
        if leaf not in vars(parts[layer])["_non_persistent_buffers_set"]:
            parts[name] = buffer
    return parts


def watch_gradients(tracker: Tracker, earlier: Tracker, by_hand: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Returns a function that refuses parameters outside the module which have got gradients, and no update.

    `by_hand` are the parameters that a Step of the user's may update with no optimizer.
    """
    values = [node.value for node in (*tracker.nodes.values(), *earlier.nodes.values())]
    optimizers = [value for value in values if isinstance(value, Optimizer)]
    held = {id(each) for optimizer in optimizers for each in slots.parameters_of(optimizer)}
    for optimizer in itertools.filterfalse(managed_optimizer.is_managed, optimizers):
        keep_unapplied_gradients(slots.parameters_of(optimizer))
    keep_unapplied_gradients(each for each in by_hand if id(each) not in held)
    outside = [node for node in tracker.nodes.values() if isinstance(node.value, nn.Parameter) and not node.is_graphs]
    before = {node: _gradient_of(node.value) for node in outside if id(node.value) not in held}

    def check() -> None:
        reached = [node for node, old in before.items() if _gradient_of(node.value) not in (old, None)]
        if names := [node.name() for node in reached if not tracker.has_changed(node)]:
            raise ConfigError(
                f"The loss has gradients for {listed(names)}, but nothing trains that, as it is not in the module that "
                "build returns. Make it a part of that module, as in an nn.ModuleDict. If it is meant to stay as it "
                "is, freeze it with requires_grad_(False), or call it under torch.no_grad()."
            )

    return check


def keep_unapplied_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """Has checkpoints hold these parameters' gradients from a backward pass until the next update."""
    for parameter in parameters:
        if parameter.requires_grad and parameter not in _versions_at_backward:
            _versions_at_backward[parameter] = None
            parameter.register_post_accumulate_grad_hook(_note_backward)


def _gradient_of(parameter: torch.Tensor) -> tuple[int, int] | None:
    return None if parameter.grad is None else (id(parameter.grad), parameter.grad._version)  # noqa: SLF001


def _note_backward(parameter: torch.Tensor) -> None:
    _versions_at_backward[parameter] = parameter._version  # noqa: SLF001


def _attributes_of_parameter(parameter: nn.Parameter, is_graphs: bool) -> dict[str, Any]:
    """A gradient counts until its parameter is updated, as a Step may add up those of several steps."""
    is_unapplied = parameter.grad is not None and _versions_at_backward.get(parameter) == parameter._version  # noqa: SLF001
    return {"requires_grad": parameter.requires_grad, GRADIENT: parameter.grad if is_unapplied else None}


def _put_in_parameter(parameter: nn.Parameter, name: str, value: Any) -> None:
    setattr(parameter, "grad" if name == GRADIENT else name, value)
    if name == GRADIENT and parameter in _versions_at_backward:
        _note_backward(parameter)


# Layers.


def _attributes_of_layer(layer: nn.Module, is_graphs: bool) -> dict[str, Any]:
    """The graph sets the mode of its own layers, and saves their parameters and their persistent buffers."""
    own = vars(layer)
    found = {name: value for name, value in own.items() if name not in _INTERNAL}
    for name, buffer in own["_buffers"].items():
        is_saved = is_graphs and name not in own["_non_persistent_buffers_set"]
        if not is_saved and name not in kinds.transient_in(type(layer)):
            found[_BUFFER + name] = buffer
    if not is_graphs:
        return found | own["_modules"] | own["_parameters"] | {"training": layer.training}
    for name, part in own["_modules"].items():
        found[name] = part
        if layer.training and part is not None and part.training == modes.is_kept(part):  # Not as the graph sets it.
            found[IN_EVAL_MODE] = f"{found.get(IN_EVAL_MODE, '')} {name}"
    return found


def _put_in_layer(layer: nn.Module, name: str, value: Any) -> None:
    own = vars(layer)
    if name == IN_EVAL_MODE:
        for part in [] if value is ABSENT else value.split():
            own["_modules"][part].train(modes.is_kept(own["_modules"][part]))
    elif isinstance(value, nn.Module | nn.Parameter):
        setattr(layer, name, value)
    elif name.startswith(_BUFFER):
        name = name.removeprefix(_BUFFER)
        if name not in own["_buffers"]:
            own.pop(name, None)
            own["_non_persistent_buffers_set"].add(name)
        kinds.put_item(own["_buffers"], name, value)
    else:
        registry = next((own[each] for each in ("_modules", "_parameters") if name in own[each]), own)
        kinds.put_item(registry, name, value)


# Tensors and generators.


def _read_tensor(tensor: torch.Tensor) -> list[Any]:
    """The strides decide which kernel runs, and so how sums round."""
    if tensor.is_meta or tensor.is_nested or (type(tensor) is not torch.Tensor and is_dtensor(tensor)):
        raise Unstorable(tensor)
    is_trained = tensor.requires_grad and tensor.is_leaf
    device = "cpu" if tensor.is_cpu else tensor.device.type
    if not is_native(tensor) or tensor.dtype is torch.bfloat16:
        return [pack(tensor), False, device, is_trained, None]
    strides = None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
    tensor = tensor.detach().cpu()
    # Torch can never again resize memory that NumPy has seen. DLPack gets around that, but is slow to call.
    array = tensor.clone().numpy() if tensor.nbytes < _MOST_COPIED_BYTES else np.from_dlpack(tensor)
    return [array, True, device, is_trained, strides]


def _make_tensor(cls: type, parts: list[Any]) -> torch.Tensor:
    array, is_plain, device, requires_grad, strides = parts
    tensor = to_tensor(array) if is_plain else unpack(array)
    if strides:
        tensor = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)
    tensor = tensor.to(_nearest(device))
    return (
        nn.Parameter(tensor, requires_grad) if issubclass(cls, nn.Parameter) else tensor.requires_grad_(requires_grad)
    )


def _fill_tensor(tensor: torch.Tensor, parts: list[Any]) -> None:
    saved = _make_tensor(torch.Tensor, parts).detach().to(tensor.device)
    if saved.shape == tensor.shape and saved.dtype == tensor.dtype and is_native(tensor) and 0 not in tensor.stride():
        tensor.data.copy_(saved)
    elif isinstance(tensor, nn.Parameter) and saved.shape != tensor.shape:
        raise ValueError("It has another shape.")
    else:
        tensor.data = saved


def _nearest(device: str) -> str:
    """A model that was trained on a GPU may be used on a CPU."""
    return device if torch.get_device_module(device).is_available() else "cpu"


def _fill_generator(generator: torch.Generator, parts: list[Any]) -> torch.Generator:
    return generator.set_state(parts[0].cpu())


tree.TENSORS["torch"] = torch.Tensor, _read_tensor, _make_tensor
kinds.register(Kind(_read_tensor, _fill_tensor, _make_tensor), torch.Tensor)
kinds.register(
    Kind(
        _read_tensor,
        _fill_tensor,
        _make_tensor,
        attributes=_attributes_of_parameter,
        put=_put_in_parameter,
        has_weights=True,
    ),
    nn.Parameter,
)
kinds.register(
    Kind(
        lambda generator: [generator.get_state(), generator.device.type],
        _fill_generator,
        lambda cls, parts: _fill_generator(torch.Generator(parts[1]), parts),
    ),
    torch.Generator,
)
kinds.register(Kind(lambda value: [pack(value)], make=lambda cls, parts: unpack(*parts)), torch.dtype, torch.device)
LAYER = Kind(is_open=True, attributes=_attributes_of_layer, put=_put_in_layer, has_weights=True)
kinds.register(LAYER, nn.Module)
kinds.register(Kind(is_open=True, transient=("_iterator",)), DataLoader)
# By attribute, and not by `state_dict`, which would bring back settings that the user has edited since.
kinds.register(Kind(is_open=True, transient=("step",), is_left_alone=managed_optimizer.is_managed), Optimizer)
kinds.register(Kind(is_open=True, is_left_alone=scheduler.is_managed), LRScheduler)
