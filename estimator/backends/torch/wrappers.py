"""Takes `torch.compile`'s and DataParallel's wrappers off a module, so that its variables have their own names.

The wrapped layer takes its wrapper's place, and its calls are redirected as `nn.Module.compile` does it.
"""

import functools
import weakref
from typing import Any

from torch import nn

_redirected: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # The wrappers, which `build` may return again.


def unwrapped(module: Any) -> Any:
    """Returns the module without wrappers. It is changed in place, and computes as it did."""
    if not isinstance(module, nn.Module):
        return module
    parts: Any = module._modules  # noqa: SLF001
    inner = parts.get("module" if type(module) is nn.DataParallel else "_orig_mod")
    if inner is None:
        parts.update({name: unwrapped(part) for name, part in parts.items()})
        return module
    inner = unwrapped(inner)
    if module not in _redirected:
        _redirected.add(module)
        redirect = _in_parallel if type(module) is nn.DataParallel else _compiled
        vars(inner)["_compiled_call_impl"] = redirect(module, inner)
    return inner


def own_name(name: str) -> str:
    """Returns a tensor's name in the `state_dict`, from which an activation checkpoint's wrapper leaves itself out."""
    return name.replace("_checkpoint_wrapped_module.", "")


def parameter_named(module: nn.Module, name: str) -> nn.Parameter:
    """Like `get_parameter`, which goes by attributes, and so in a Keras layer finds Keras' wrapper or nothing."""
    try:
        return module.get_parameter(name)
    except AttributeError:
        if (found := dict(module.named_parameters(remove_duplicate=False)).get(name)) is None:
            raise
        return found


def _compiled(wrapper: Any, inner: Any) -> Any:
    call = inner._compiled_call_impl or inner._call_impl  # noqa: SLF001
    is_torchs = type(inner).forward.__module__.startswith("torch.")  # Its code is compiled only when called from other.
    return wrapper.dynamo_ctx(functools.partial(call) if is_torchs else call)


def _in_parallel(wrapper: Any, inner: Any) -> Any:
    plain = inner._compiled_call_impl  # noqa: SLF001

    def call(*args: Any, **kwargs: Any) -> Any:
        outer = inner._compiled_call_impl  # noqa: SLF001
        vars(inner)["_compiled_call_impl"] = plain  # For the wrapper to call, and for its replicas to copy.
        try:
            return wrapper(*args, **kwargs)
        finally:
            vars(inner)["_compiled_call_impl"] = outer

    return call if len(wrapper.device_ids) > 1 else plain
