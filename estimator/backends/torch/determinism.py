"""Torch's deterministic kernels. Its flags belong to the process, so they are on only while a model runs."""

import contextlib
import functools
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"
_FUSED_ATTENTION = ("ScaledDotProductFlashAttention", "ScaledDotProductEfficientAttention")
_NO_DETERMINISTIC_FORM = re.compile(r"(.+?) (does not have a deterministic|defaults to a non-deterministic)")

_log = logging.getLogger(__name__)


class _Kernels:
    """Turns the flags on for the first block that enters, in any thread, and gives them back after the last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                self._undo.enter_context(_flags())
                self._undo.enter_context(_naming_exceptions())
            self._blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._undo.close()


kernels = _Kernels()


def settings_on(device: torch.device) -> dict[str, Any]:
    """Returns what decides the kernels that run on a device now."""
    backends: Any = torch.backends
    found = {"deterministic": torch.are_deterministic_algorithms_enabled(), "device": device.type}
    if device.type == "cuda":
        found |= {
            "device": torch.cuda.get_device_name(device),
            "cudnn.benchmark": backends.cudnn.benchmark,
            _CUBLAS: os.environ.get(_CUBLAS),
        }
    if hasattr(backends, "fp32_precision"):  # Once this newer way has been used, reading by the older is an error.
        found["tf32 in matmul"] = backends.cuda.matmul.fp32_precision == "tf32"
        found["tf32 in cudnn"] = backends.cudnn.conv.fp32_precision == "tf32"
    else:
        found["tf32 in matmul"] = backends.cuda.matmul.allow_tf32
        found["tf32 in cudnn"] = backends.cudnn.allow_tf32
    return found


def make_attention_strict(loss: torch.Tensor) -> None:
    """Fused attention has a deterministic backward pass, but takes it only if torch is to raise, and not to warn."""
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        return
    nodes = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    for node in filter(None, nodes):
        if node.name().startswith(_FUSED_ATTENTION):
            node.register_prehook(lambda *_: torch.set_deterministic_debug_mode("error"))
            node.register_hook(lambda *_: torch.set_deterministic_debug_mode("warn"))
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


@contextlib.contextmanager
def _flags() -> Iterator[None]:
    with contextlib.ExitStack() as undo:

        def assign(owner: object, name: str, value: bool) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if not torch.are_deterministic_algorithms_enabled():  # If they are, it is as strictly as the user has chosen.
            undo.callback(_use_algorithms, False)
            _use_algorithms(True)
            assign(torch.utils.deterministic, "fill_uninitialized_memory", False)  # A pass over each new tensor.
        assign(torch.backends.cudnn, "benchmark", False)  # It chooses kernels by the clock.
        if _CUBLAS not in os.environ:
            undo.callback(os.environ.pop, _CUBLAS, None)
            os.environ[_CUBLAS] = ":4096:8"
        yield


def _use_algorithms(deterministic: bool) -> None:
    if "torch._inductor.config" in sys.modules:
        torch.use_deterministic_algorithms(deterministic, warn_only=deterministic)
    else:  # The same, without the seconds that it takes to import Inductor and tell it too.
        torch.set_deterministic_debug_mode("warn" if deterministic else "default")


@contextlib.contextmanager
def _naming_exceptions() -> Iterator[None]:
    """Logs the operations that torch warns of, which a filter might raise. `catch_warnings` would repeat others."""
    show = warnings.showwarning
    filters: Any = warnings.filters
    always = ("always", _NO_DETERMINISTIC_FORM, UserWarning, None, 0)

    def show_or_log(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if match := _NO_DETERMINISTIC_FORM.match(str(message)):
            _name_once(match[1])
        else:
            show(message, *args, **kwargs)

    filters.insert(0, always)
    warnings.showwarning = show_or_log
    try:
        yield
    finally:
        if warnings.showwarning is show_or_log:
            warnings.showwarning = show
        with contextlib.suppress(ValueError):  # The model has reset the filters.
            filters.remove(always)


@functools.cache
def _name_once(operation: str) -> None:
    _log.warning(
        "Torch does not compute %s deterministically. The run goes on, but another may not match it bit for bit.",
        operation,
    )
