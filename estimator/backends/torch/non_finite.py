"""Finds the layer in which NaN or infinity arises, with hooks that last for one replayed step."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from estimator.backends.torch.convert import map_leaves


@contextlib.contextmanager
def watching(module: nn.Module) -> Iterator[list[str]]:
    """Gives a list that, after the block, names where the values that spoiled the last layer's output began.

    Values that a later layer made finite again, as attention does with a mask of -inf, are not blamed.
    """
    found: list[str] = []
    spoiled_inputs: list[bool] = []  # Of the layers that have been entered and not yet left.

    def enter(label: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        spoiled_inputs.append(not _is_finite((args, kwargs)))
        if spoiled_inputs[-1] and not found:
            found.append(f"the input of {label}")

    def leave(label: str, layer: nn.Module, args: Any, output: Any) -> None:
        had_spoiled_input = spoiled_inputs.pop()
        if not _is_finite(output):
            found[:] = found or [f"the output of {label}"]
        elif had_spoiled_input:
            found.clear()

    with contextlib.ExitStack() as hooks:
        for name, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                label = f"module {name!r} ({type(layer).__name__})" if name else f"the module {type(layer).__name__}"
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(enter, label), with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(functools.partial(leave, label)))
        yield found


def _is_finite(tree: Any) -> bool:
    verdicts: list[bool] = []

    def check(leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.layout is torch.strided:
            verdicts.append(bool(leaf.isfinite().all()))

    map_leaves(check, tree)
    return all(verdicts)
