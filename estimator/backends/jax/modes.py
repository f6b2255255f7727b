"""Train and eval mode in Flax NNX, where only layers such as Dropout and BatchNorm have one."""

import sys
from typing import Any

import jax

_FLAGS = ("deterministic", "use_running_average")


def set_mode(tree: Any, *, training: bool, keeps_eval_mode: bool) -> None:
    """With `keeps_eval_mode`, layers in eval mode stay so, unless all are, as in a model that has been loaded."""
    if not (nnx := sys.modules.get("flax.nnx")):
        return
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Module))
    modules = [node for node in nodes if isinstance(node, nnx.Module)]
    layers = [layer for module in modules for _, layer in nnx.iter_modules(module)]
    flags = [(layer, flag) for layer in layers for flag in _FLAGS if flag in vars(layer)]
    kept = [(layer, flag) for layer, flag in flags if vars(layer)[flag] is True]
    for module in modules:  # Through the class, as a module may keep a flag under either name.
        (type(module).train if training else type(module).eval)(module)
    if keeps_eval_mode and len(kept) < len(flags):
        for layer, flag in kept:
            setattr(layer, flag, True)
