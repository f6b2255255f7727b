"""The arithmetic of `ema_decay` in torch. It works in place, so each average keeps its weight's device and layout."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from estimator.backends.torch.convert import copy_into, to_array
from estimator.errors import ConfigError
from estimator.model.averaging import Averages


class TorchAverages(Averages):
    """A parameter that layers share has one average, under its first name. `lock` keeps other threads away."""

    def __init__(self, module: nn.Module, lock: contextlib.AbstractContextManager[Any]) -> None:
        super().__init__()
        saved = {
            name: each for name, each in module.state_dict(keep_vars=True).items() if isinstance(each, nn.Parameter)
        }
        first: dict[int, str] = {}
        self._first_names = {name: first.setdefault(id(each), name) for name, each in saved.items()}
        self._parameters = {name: saved[name] for name in first.values()}
        self._lock = lock
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and id(parameter) not in first:
                raise ConfigError(
                    f"ema_decay cannot average {name!r}, as the module's state_dict does not hold that parameter as "
                    "it is. Remove ema_decay, or the hook that changes the state_dict."
                )

    def trained_names(self) -> list[str]:
        return [name for name, parameter in self._parameters.items() if parameter.requires_grad]

    def start(self, name: str, saved: np.ndarray | None = None) -> None:
        if (weight := self._parameters.get(name)) is not None:
            self.values[name] = weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            if saved is not None:
                copy_into(self.values[name], saved)

    @torch.no_grad()
    def move(self, fraction: float) -> None:
        for name, average in self.values.items():
            average.lerp_(self._parameters[name].to(average.dtype), fraction)

    def arrays(self) -> dict[str, np.ndarray]:
        on_host = {name: to_array(average) for name, average in self.values.items()}
        return {name: on_host[first] for name, first in self._first_names.items() if first in on_host}

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        with self._lock:
            own = {name: self._parameters[name].detach().clone() for name in self.values}
            try:
                self._assign(self.values)
                yield
            finally:
                self._assign(own)

    @torch.no_grad()
    def _assign(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            self._parameters[name].copy_(tensor)
