"""Train and eval mode. A part that `build` left in eval mode stays so in training, unless it only came that way.

A whole module in eval mode, or a model from `from_pretrained`, says nothing of what the user wants. Of those, only the
frozen parts stay, and none under adapters, as gradient checkpointing would skip them.
"""

import weakref
from collections.abc import Iterator, Mapping

from torch import nn

Modes = Mapping[nn.Module, bool]

# A layer may outlive a `fit`, so these outlive a graph.
_as_built: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
_handed_out: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_kept: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def modes_of(module: nn.Module) -> Modes:
    return {layer: layer.training for layer in module.modules()}


def restore(modes: Modes) -> None:
    for layer, training in modes.items():
        layer.training = training


def adopt(module: nn.Module, *, keeps_eval_mode: bool) -> None:
    """Decides which layers of a newly built module stay in eval mode. Its use for inference changes nothing."""
    modes = modes_of(module)
    is_whole = not any(modes.values())
    for layer, training in modes.items():
        _kept.discard(layer)
        if training:
            _handed_out.discard(layer)
        if layer not in _as_built or not (is_whole or layer in _handed_out):
            _as_built[layer] = training
    if keeps_eval_mode:
        _kept.update(_left_in_eval_mode(module, is_loaded=not _as_built[module]))


def is_kept(layer: nn.Module) -> bool:
    return layer in _kept


def set_mode(module: nn.Module, *, training: bool) -> None:
    module.train(training)
    for layer in filter(is_kept, module.modules()):
        layer.training = False
    module.training = training  # Even if it is frozen whole.


def hand_out(module: nn.Module) -> nn.Module:
    """Returns the module in eval mode, which a later `adopt` does not take for the user's choice."""
    _handed_out.update(module.modules())
    return module.eval()


def _is_from_pretrained(layer: nn.Module) -> bool:
    return hasattr(layer, "from_pretrained") and not _as_built[layer]


def _left_in_eval_mode(layer: nn.Module, *, is_loaded: bool) -> Iterator[nn.Module]:
    is_loaded = is_loaded or _is_from_pretrained(layer)
    if hasattr(layer, "peft_config") and (is_loaded or any(map(_is_from_pretrained, layer.modules()))):
        return
    if is_loaded and {each.requires_grad for each in layer.parameters()} == {False}:
        yield from (each for each in layer.modules() if not _as_built[each])
        return
    if not (is_loaded or _as_built[layer]):
        yield layer
    for part in layer.children():
        yield from _left_in_eval_mode(part, is_loaded=is_loaded)
