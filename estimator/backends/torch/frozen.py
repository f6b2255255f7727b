"""`save_frozen=False`: finds the parameters that are frozen and still as they began, without reading them at each save.

`requires_grad` alone would not do. A layer may be trained and frozen later, and a teacher network is updated without
gradients. So a parameter is left out only while its fingerprint is the one it began with, and that is taken anew
whenever there is a sign of change: a gradient, an in-place operation, other memory, or another value in a sample.
A write through `.data` that misses the sample leaves no sign, so each save also reads the smallest parameters in full,
and the last save of a `fit` reads them all.
"""

import dataclasses
import itertools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from estimator.backends.torch.convert import to_array
from estimator.backends.torch.packing import is_native
from estimator.model.model_graph import FrozenWeights
from estimator.run.checkpoints.frozen import Fingerprint

_LARGE_BYTES = 50_000_000
_REREAD_BYTES = 8_000_000  # At each save. It takes about a millisecond.
_SAMPLES_PER_AXIS = 8

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _History:
    """What this process knows of a parameter, which outlives a `fit` if `build` reuses its module."""

    was_trained: bool = False
    is_omitted: bool = False  # From a checkpoint, which then depends on the present value.
    has_hook: bool = False
    original: np.ndarray | None = None  # The value that such checkpoints need, once training has thawed it.
    fingerprint: Fingerprint | None = None
    stamp: Any = None  # As it was when the fingerprint was taken.


_histories = WeakIdKeyDictionary()


class FrozenParameters(FrozenWeights):
    """Leaves frozen parameters out if it `omits`. If it `suggests`, it says once that doing so would pay."""

    def __init__(self, *, omits: bool, suggests: bool) -> None:
        self._omits = omits
        self._suggests = suggests
        self._origin: dict[str, Fingerprint] = {}

    def blank(self) -> "FrozenParameters":
        return FrozenParameters(omits=self._omits, suggests=self._suggests)

    def start(self, variables: nn.Module, *, resuming: bool) -> None:
        parameters = _parameters(variables)

        def is_as_built(parameter: nn.Parameter) -> bool:
            """A reused module holds what earlier runs left in it, which `build` will not give another process."""
            return parameter not in _histories or not (resuming or _history(parameter).was_trained)

        names = [name for name, each in parameters.items() if is_as_built(each)] if self._omits else []
        self._origin = {name: Fingerprint.of(to_array(parameters[name])) for name in names}
        note_use(variables)

    def resume(self, variables: nn.Module, omitted: Mapping[str, Fingerprint]) -> None:
        self._origin = dict(omitted) if self._omits else {}
        note_use(variables)
        for name, parameter in _parameters(variables).items():
            if name in omitted:
                _watch(parameter)

    def omit(self, variables: nn.Module, *, thorough: bool) -> dict[str, Fingerprint]:
        parameters = _parameters(variables)
        omitted = {}
        if self._suggests:
            self._suggest(set(parameters.values()))
        candidates = sorted({each for name, each in parameters.items() if name in self._origin}, key=torch.numel)
        for parameter, total in zip(candidates, itertools.accumulate(p.nbytes for p in candidates), strict=True):
            if thorough or total <= _REREAD_BYTES:
                _history(parameter).stamp = None
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                _history(parameter).was_trained = True
                _history(parameter).stamp = None
            elif name in self._origin and _fingerprint(parameter) == self._origin[name]:
                omitted[name] = self._origin[name]
                _watch(parameter)
            elif self._origin.pop(name, None):
                _history(parameter).was_trained = True
        return omitted

    def originals(self, variables: nn.Module) -> dict[str, np.ndarray]:
        known = {name: _histories[each] for name, each in _parameters(variables).items() if each in _histories}
        return {name: history.original for name, history in known.items() if history.original is not None}

    def _suggest(self, parameters: set[nn.Parameter]) -> None:
        self._suggests = False
        total = sum(p.nbytes for p in parameters)
        frozen = sum(p.nbytes for p in parameters if not p.requires_grad)
        if total >= _LARGE_BYTES and frozen > total / 2:
            _log.warning(
                "%d of the model's %d MB are frozen, and every checkpoint holds them. If build gives the same values "
                "each time, as from a pretrained model, save_frozen=False leaves them out. "
                "save_frozen=True keeps them without this warning.",
                frozen // 10**6,
                total // 10**6,
            )


def note_use(module: nn.Module) -> None:
    """Remembers that a module's parameters may from now on differ from those that `build` made."""
    for parameter in module.parameters():
        _history(parameter)


def _parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """By their names in a checkpoint, where a tied parameter has several."""
    entries = module.state_dict(keep_vars=True).items()
    parameters = {name: each for name, each in entries if isinstance(each, nn.Parameter)}
    return {name: each for name, each in parameters.items() if not nn.parameter.is_lazy(each) and is_native(each)}


def _history(parameter: torch.Tensor) -> _History:
    return _histories.setdefault(parameter, _History())


def _fingerprint(parameter: nn.Parameter) -> Fingerprint | None:
    # The sample is for writes through `.data`, which torch's version counter does not see.
    sample = parameter.detach()[tuple(slice(None, None, max(1, n // _SAMPLES_PER_AXIS)) for n in parameter.shape)]
    stamp = parameter._version, parameter.data_ptr(), parameter.shape, to_array(sample).tobytes()  # noqa: SLF001
    history = _history(parameter)
    if history.stamp != stamp:
        history.stamp = stamp
        history.fingerprint = Fingerprint.of(to_array(parameter))
    return history.fingerprint


def _watch(parameter: nn.Parameter) -> None:
    """Has torch tell us if a parameter that a checkpoint leaves out ever gets a gradient."""
    history = _history(parameter)
    history.is_omitted = True
    if not history.has_hook and (parameter.is_floating_point() or parameter.is_complex()):
        history.has_hook = True
        required = parameter.requires_grad
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(_before_update)
        parameter.requires_grad_(required)


def _before_update(parameter: torch.Tensor) -> None:
    history = _history(parameter)
    if history.is_omitted:
        history.original = to_array(parameter).copy()
    history.was_trained = True
    history.is_omitted = False
    history.stamp = None
