"""The arithmetic of `ema_decay` in torch. It works in place, so each average keeps its weight's device and layout."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from estimator.backends.torch.convert import copy_into, to_array
from estimator.backends.torch.packing import is_native
from estimator.errors import ConfigError
from estimator.model.averaging import Averages


class TorchAverages(Averages):
    """A parameter that layers share has one average, under its first name. `lock` keeps other threads away."""

    def __init__(self, module: nn.Module, state: dict[str, Any], lock: contextlib.AbstractContextManager[Any]) -> None:
        super().__init__()
        saved = module.state_dict(keep_vars=True)
        first: dict[int, str] = {}
        self._first_names = {name: first.setdefault(id(each), name) for name, each in saved.items()}
        self._first_names |= {name: name for name in state}
        self._parameters = {name: saved[name] for name in first.values() if isinstance(saved[name], nn.Parameter)}
        # A model may assign a new tensor to a buffer, so each is known by the dict that holds it, and its key there.
        self._buffers = {name: (state, name) for name in state}
        for layer in module.modules():
            held = layer._buffers  # noqa: SLF001
            self._buffers |= {first[id(each)]: (held, key) for key, each in held.items() if id(each) in first}
        self._lock = lock
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and id(parameter) not in first:
                raise ConfigError(
                    f"ema_decay cannot average {name!r}, as the module's state_dict does not hold that parameter as "
                    "it is. Remove ema_decay, or the hook that changes the state_dict."
                )

    def trained_names(self) -> list[str]:
        return [name for name, parameter in self._parameters.items() if parameter.requires_grad]

    def buffer_names(self) -> list[str]:
        return [name for name in self._buffers if self._live(name) is not None]

    def start(self, name: str, saved: np.ndarray | None = None) -> None:
        if (weight := self._live(name)) is not None:
            self.values[name] = weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            if saved is not None:
                copy_into(self.values[name], saved)

    @torch.no_grad()
    def move(self, fraction: float) -> None:
        self._follow_buffers()
        for name, average in self.values.items():
            latest = self._live(name).to(average.dtype)
            average.lerp_(latest, fraction)
            if name in self._buffers:
                torch.where(average.isfinite(), average, latest, out=average)

    def arrays(self) -> dict[str, np.ndarray]:
        self._follow_buffers()
        on_host = {name: to_array(average) for name, average in self.values.items()}
        return {name: on_host[first] for name, first in self._first_names.items() if first in on_host}

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        with self._lock:
            self._follow_buffers()
            live = {name: self._live(name).detach() for name in self.values}
            own = {name: tensor.clone() for name, tensor in live.items()}
            try:
                for name, tensor in live.items():
                    tensor.copy_(self.values[name])
                yield
            finally:
                for name, tensor in live.items():
                    tensor.copy_(own[name])

    def _live(self, name: str) -> Any:
        """Returns a variable's present tensor, or None if it has none that can be averaged."""
        if name not in self._buffers:
            return self._parameters.get(name)
        holder, key = self._buffers[name]
        buffer = holder.get(key)
        return buffer if is_native(buffer) and buffer.is_floating_point() else None

    def _follow_buffers(self) -> None:
        for name in self._buffers.keys() & self.values.keys():
            if getattr(self._live(name), "shape", None) != self.values[name].shape:
                del self.values[name]
                self.start(name)
