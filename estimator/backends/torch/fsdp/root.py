"""Applies `fully_shard` to a module, and takes it off again.

FSDP gathers a module's parameters when that module is called, but a model's `forward` may call any part of its module,
or read a weight. So FSDP's root is a wrapper of ours, whose one call is the model's whole `objective`.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from estimator.backends.torch import dtensors
from estimator.backends.torch.packing import is_native
from estimator.distribute.group import Group
from estimator.errors import ConfigError

_ATTRIBUTE = "_estimator_fsdp_root"  # On the module, as one that `build` reuses comes back sharded.
_OTHER_BLOCKS = "Have fsdp_blocks return only modules that all workers call, and whose parameters nothing else reads."


class Root(nn.Module):
    """Holds the parameters that are in no block.

    Attributes:
        used: The names of the parameters that have got a gradient on this worker, until the caller clears it.
    """

    def __init__(self, module: nn.Module, group: Group) -> None:
        super().__init__()
        self.module = module
        self._group = group
        self.used: set[str] = set()
        self._watched: dict[str, torch.Tensor] = {}
        self._units: list[str] = []
        self.hooks: list[Any] = []

    def forward(self, function: Callable[[], Any]) -> Any:
        """Backward must begin at a tensor that `function` returns."""
        try:
            result = function()
        except RuntimeError as error:
            if "DTensor" not in str(error):
                raise
            raise self.misuse() from error
        self._check_in_step(0)
        return result

    def misuse(self) -> ConfigError:
        return ConfigError(
            "With fsdp, a block's parameters are whole only while that block is being called, but the model uses "
            f"them at another time. {_OTHER_BLOCKS}"
        )

    def follow_units(self) -> None:
        """Call it once all is sharded."""
        parameters = self.module.named_parameters(remove_duplicate=False)
        units = {name: each for name, each in self.module.named_modules() if isinstance(each, FSDPModule)}
        owned: dict[str | None, list[str]] = {name: [] for name in (None, *units)}
        for name, _ in parameters:
            above = [".".join(name.split(".")[:depth]) for depth in range(name.count("."), -1, -1)]
            owned[next((each for each in above if each in units), None)].append(name)
        self._units = ["the end of the forward pass", *(f"the block {name!r}" for name in units)]
        self.register_forward_pre_hook(functools.partial(self._watch, owned[None]))
        for number, (name, unit) in enumerate(units.items(), 1):
            check = functools.partial(self._check_in_step, number)
            add_hook = cast(nn.Module, unit).register_forward_pre_hook
            self.hooks.append(add_hook(check, prepend=True))  # Before FSDP gathers,
            self.hooks.append(add_hook(functools.partial(self._watch, owned[name])))  # and after.

    @torch.compiler.disable
    def _check_in_step(self, number: int, *_: Any) -> None:
        """Workers that call different blocks of one size would gather a mixture of the two, without any error."""
        numbers = np.zeros(self._group.num_workers, np.int32)
        numbers[self._group.rank] = number
        self._group.sum(numbers, "call the next block")
        others = np.flatnonzero(numbers != numbers[0])
        if others.size:
            raise ConfigError(
                f"With fsdp, all workers must call the same blocks in the same order, but the chief is at "
                f"{self._units[numbers[0]]} and the worker of rank {others[0]} at {self._units[numbers[others[0]]]}. "
                f"{_OTHER_BLOCKS}"
            )

    @torch.compiler.disable
    def _watch(self, names: list[str], *_: Any) -> None:
        """FSDP has just put the whole parameters in place. It is they that autograd gives gradients."""
        for name in names:
            if name not in self._watched and (whole := self.module.get_parameter(name)).requires_grad:
                self._watched[name] = whole
                whole.register_post_accumulate_grad_hook(lambda _, used=self.used, name=name: used.add(name))


def check_torch() -> None:
    if not all(hasattr(FSDPModule, name) for name in ("set_reduce_scatter_unused_params", "reset_iter_state")):
        raise ConfigError(
            f"fsdp needs torch 2.13 or later, but this is {torch.__version__}. "
            'Remove fsdp, or upgrade with: pip install "torch>=2.13"',
            argument="fsdp",
        )


def shard(
    module: nn.Module, choose: Callable[[nn.Module], Sequence[nn.Module]], device: torch.device, group: Group
) -> Root:
    """Shards whatever `build` has not. `choose` gives the blocks, and is asked only if `build` has sharded none."""
    if root := vars(module).get(_ATTRIBUTE):
        return root
    _check(module, group.num_workers)
    meshes = [cast(Any, each).device_mesh for each in module.parameters() if dtensors.is_dtensor(each)]
    mesh = meshes[0] if meshes else DeviceMesh.from_group(cast(Any, dist.group.WORLD), device.type)
    blocks = [] if meshes else _inner_first(module, choose(module))
    for each in module.parameters():
        if not (dtensors.is_dtensor(each) or each.is_meta):
            each.data = each.data.contiguous()
            with group.waiting("build the model"):  # The workers' data or generators may differ.
                dist.broadcast(each.data, 0)
    scalars = {each for each in module.parameters() if not each.ndim}  # FSDP refuses them, so every worker has them.
    for each in scalars:
        each.data = each.data if each.is_meta else each.data.to(device)
    for block in blocks:
        block.register_forward_hook(_without_views)
        fully_shard(block, mesh=mesh, ignored_params=scalars)
    root = vars(module)[_ATTRIBUTE] = Root(module, group)
    # Without zeros for them, parameters that only some workers use would shift the others' gradients.
    fully_shard(root, mesh=mesh, ignored_params=scalars).set_reduce_scatter_unused_params(True)
    root.follow_units()
    return root


def unshard(module: nn.Module) -> bool:
    """Makes it an ordinary module, and tells whether that has lost any values: those of other workers' slices."""
    if root := vars(module).pop(_ATTRIBUTE, None):
        for hook in root.hooks:
            hook.remove()
    for layer in module.modules():
        if isinstance(layer, FSDPModule):
            _strip(layer)
    if root:
        _strip(root)
    sharded = [each for each in module.parameters() if dtensors.is_dtensor(each)]
    whole: dict[Any, Any] = {each: dtensors.local(each) for each in sharded}
    lost = {each: part.new_zeros(each.shape) for each, part in whole.items() if part.shape != each.shape}
    dtensors.replace(module, whole | lost)
    return bool(lost)


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    """Gives a `build` that calls `fully_shard` a group of one, if this process is in no cluster."""
    if dist.is_initialized():
        yield
        return
    excepthook = sys.excepthook  # Torch would go on prefixing tracebacks with the rank.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook


def _strip(layer: Any) -> None:
    """Torch has no inverse of `fully_shard`."""
    layer.reshard()
    state = fully_shard.state(layer)  # type: ignore[attr-defined]
    hooks = [state._pre_forward_hook_handle, state._post_forward_hook_handle]  # noqa: SLF001
    for group in state._fsdp_param_groups:  # noqa: SLF001
        hooks += group._module_to_pre_save_state_dict_hook_handle.values()  # noqa: SLF001
        hooks += group._module_to_pre_load_state_dict_hook_handle.values()  # noqa: SLF001
        hooks += [each._post_load_hook_handle for each in group.fsdp_params]  # noqa: SLF001
    for hook in hooks:
        hook.remove()
    for key in [key for key in vars(layer) if key.startswith("__composable_api_")]:
        del vars(layer)[key]
    dist._composable_state._module_state_mapping.pop(layer, None)  # noqa: SLF001
    for key in [key for key, hook in layer._forward_hooks.items() if hook is _without_views]:  # noqa: SLF001
        del layer._forward_hooks[key]  # noqa: SLF001
    layer.__class__ = type(layer).__bases__[-1]


def _without_views(block: nn.Module, args: Any, output: Any) -> Any:
    """An in-place layer that follows would drop FSDP's backward hook from a view, such as Linear gives a sequence."""
    if type(output) is tuple:
        return tuple(_without_views(block, args, each) for each in output)
    is_view = isinstance(output, torch.Tensor) and output.requires_grad and output._base is not None  # noqa: SLF001
    return output.clone() if is_view else output


def _inner_first(module: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    layers = list(module.modules())
    chosen = list(blocks)
    for block in chosen:
        if not any(block is each for each in layers) or type(block).forward is nn.Module.forward:
            raise ConfigError(
                f"fsdp_blocks must return parts of the module that can be called, but gave a {type(block).__name__}."
            )
    return [layer for layer in reversed(layers) if layer in chosen]


def _check(module: nn.Module, workers: int) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight.requires_grad:
            raise ConfigError(f"fsdp cannot shard the sparse gradients of {name!r}. Make it with sparse=False.")
    for name, each in module.named_parameters():
        if not is_native(each):
            raise ConfigError(f"fsdp cannot save slices of {name!r}, which is {each.dtype} and {each.layout}.")
        if dtensors.is_dtensor(each) and (ranks := each.device_mesh.mesh.tolist()) != list(range(workers)):  # type: ignore[attr-defined]
            raise ConfigError(
                f"build has sharded {name!r} over the mesh {ranks}, but a checkpoint needs a one-dimensional mesh of "
                f"all {workers} workers. Use init_device_mesh(device_type, (torch.distributed.get_world_size(),))."
            )
