"""A torch optimizer with its scheduler, loss scaling and clipping, and what of them a checkpoint holds.

Torch's own `state_dict`s mix settings with state, so loading them would undo an edited learning rate. Here only what
was learned is saved, and a scheduler is brought to its place by taking its steps again under today's settings.
"""

import copy
import dataclasses
import logging
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from estimator import schedules
from estimator.backends.torch.convert import map_leaves, to_array, to_host, to_tensor
from estimator.distribute import Distribution
from estimator.errors import ConfigError
from monitors.announcing import announce

_SCHEDULED = ("lr", "momentum", "betas")
_SPARSE = "sparse_coo"

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Progress:
    """A scheduler's initial state and its steps since. They must be known, as a user's scheduler outlives a `fit`."""

    state: dict[str, Any]
    groups: list[dict[str, Any]]
    steps: int = 0


_progress: weakref.WeakKeyDictionary[LRScheduler, _Progress] = weakref.WeakKeyDictionary()


class Updater:
    """Updates the parameters that one optimizer holds, all of which belong to `module`.

    Args:
        optimizer: An optimizer, or a function from the module's parameters to one.
        scheduler: A scheduler, or a function from the optimizer to one. It takes one step with each update.
        loss_scaling: Keeps float16 gradients in range.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer | Callable[..., Optimizer],
        scheduler: LRScheduler | Callable[..., LRScheduler] | None = None,
        *,
        gradient_clip_norm: float | None = None,
        loss_scaling: bool = False,
    ) -> None:
        self.optimizer: Optimizer = _made(optimizer, module.parameters(), "optimizer", Optimizer, "AdamW, lr=1e-3")
        self._parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        names = {parameter: name for name, parameter in module.named_parameters()}
        if strays := sum(parameter not in names for parameter in self._parameters):
            raise ConfigError(
                f"{strays} of the optimizer's {len(self._parameters)} parameters are not in the module that build "
                "returned, so they would never be saved. Return the module that has them, or give a factory such as "
                "functools.partial(torch.optim.AdamW, lr=1e-3)."
            )
        self._names = [names[parameter] for parameter in self._parameters]
        self._settings = self._groups()
        self.scheduler: Any = None
        self._steps = 0
        if scheduler is not None:
            if not isinstance(scheduler, LRScheduler):  # An earlier fit's scheduler may have moved this optimizer on.
                for group in self.optimizer.param_groups:
                    group["lr"] = copy.copy(group.get("initial_lr", group["lr"]))
            self.scheduler = _made(scheduler, self.optimizer, "scheduler", LRScheduler, "StepLR, step_size=1000")
            if self.scheduler.optimizer is not self.optimizer:
                raise ConfigError("The scheduler belongs to another optimizer. Give both as objects or as factories.")
            _progress.setdefault(self.scheduler, _Progress(copy.deepcopy(self.scheduler.state_dict()), self._groups()))
            self._settings, self._steps = _progress[self.scheduler].groups, _progress[self.scheduler].steps
        self._on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        if self._on_plateau and self.scheduler.mode != "min":
            raise ConfigError("ReduceLROnPlateau follows the validation loss here, so its mode must be 'min'.")
        if isinstance(self.optimizer, LBFGS) and (gradient_clip_norm or loss_scaling):
            raise ConfigError("LBFGS needs the true gradients, so it cannot go with gradient_clip_norm or float16.")
        self._clip_norm = gradient_clip_norm
        self._scaler = torch.amp.GradScaler(self._parameters[0].device.type) if loss_scaling else None
        self._validation_losses: list[float | None] = []

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def backward(self, loss: torch.Tensor) -> None:
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def average(self, distribution: Distribution, weight: float) -> None:
        """Replaces the gradients by the workers' mean, in which this worker's count by `weight`, such as its rows."""
        if distribution.num_replicas > 1:
            gradients = self._gradients()
            for name, mean in distribution.mean(map_leaves(to_host, gradients), weight).items():
                gradients[name].copy_(torch.from_numpy(mean))

    def apply(self, recompute: Callable[[], torch.Tensor] | None = None) -> None:
        """Clips the gradients, updates the parameters and moves the schedule on.

        `recompute` is for LBFGS, which tries several points: it renews the gradients and returns the loss.
        """
        if self._clip_norm:
            if self._scaler:
                self._scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)
        if self._scaler:
            self._scaler.step(self.optimizer)
            self._scaler.update()
        elif isinstance(self.optimizer, LBFGS):
            self.optimizer.step(recompute)
        else:
            self.optimizer.step()
        self._advance()

    def state_dict(self) -> dict[str, Any]:
        slots = self.optimizer.state_dict()["state"]
        state = {
            "optimizer": type(self.optimizer).__name__,
            "slots": {self._names[index]: map_leaves(_packed, values) for index, values in slots.items()},
            "dtypes": self._dtypes(),
            "settings": self._settings,
            "groups": self._groups(),
            "steps": self._steps,
            "validation_losses": self._validation_losses,
            "scaler": self._scaler.state_dict() if self._scaler else None,
        }
        return map_leaves(to_array, state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps, self._validation_losses = state["steps"], list(state["validation_losses"])
        if state["optimizer"] == (name := type(self.optimizer).__name__):
            self._load_slots(state["slots"], keep_dtypes=state["dtypes"] == self._dtypes())
            self._load_groups(state["settings"], state["groups"])
        else:
            _log.warning("The optimizer was %s and is now %s, whose state starts afresh.", state["optimizer"], name)
        if self._scaler and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        if self.scheduler:
            self._replay()

    def _gradients(self) -> dict[str, torch.Tensor]:
        return {name: p.grad for name, p in zip(self._names, self._parameters, strict=True) if p.grad is not None}

    def _advance(self) -> None:
        self._steps += 1
        if self.scheduler and not self._on_plateau:
            self._schedule()

    def _groups(self) -> list[dict[str, Any]]:
        """Returns the options of each parameter group, but not those that no checkpoint could hold."""
        plain = bool | int | float | str | tuple | torch.Tensor
        return [
            {key: copy.deepcopy(value) for key, value in group.items() if isinstance(value, plain)}
            for group in self.optimizer.param_groups
        ]

    def _dtypes(self) -> list[str]:
        return sorted({str(parameter.dtype) for parameter in self._parameters})

    def _load_slots(self, saved: Mapping[str, Any], *, keep_dtypes: bool) -> None:
        slots = {}
        for index, (name, parameter) in enumerate(zip(self._names, self._parameters, strict=True)):
            if name in saved:
                slots[index] = {key: _unpacked(value, parameter) for key, value in saved[name].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": slots})
        for index, values in slots.items() if keep_dtypes else ():  # Torch has cast each to its parameter's type.
            loaded = self.optimizer.state[self._parameters[index]]
            for key, value in values.items():
                if isinstance(value, torch.Tensor) and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)

    def _load_groups(self, settings: list[Any], groups: list[Any]) -> None:
        """Some optimizers keep state among their options. That comes back, unless the user has edited the option."""
        if len(groups) != len(self._settings):
            return
        today, edits = map_leaves(to_array, self._settings), []
        for group, before, now, saved in zip(self.optimizer.param_groups, settings, today, groups, strict=True):
            for key, value in saved.items():
                if not np.array_equal(before.get(key), now.get(key)):
                    is_edit = key in before and key in now and key != "initial_lr"  # A scheduler's copy of lr.
                    edits += [f"{key}: {before[key]} -> {now[key]}"] if is_edit else []
                elif not np.array_equal(value, before.get(key)) and not (self.scheduler and key in _SCHEDULED):
                    group[key] = map_leaves(to_tensor, value)
        for edit in dict.fromkeys(edits):
            announce(_log, f"Changed in the optimizer: {edit}. This holds from now on.")

    def _replay(self) -> None:
        progress = _progress[self.scheduler]
        due = len(self._validation_losses) if self._on_plateau else self._steps
        if progress.steps > due:  # It ran on past the checkpoint, in a `fit` that failed.
            self.scheduler.load_state_dict(copy.deepcopy(progress.state))
            for group, first in zip(self.optimizer.param_groups, progress.groups, strict=True):
                group.update({key: copy.deepcopy(first[key]) for key in _SCHEDULED if key in first})
            progress.steps = 0
        for index in range(progress.steps, due):
            self._schedule(*self._validation_losses[index : index + self._on_plateau])

    def _schedule(self, *metric: float | None) -> None:
        if metric == (None,):
            self.scheduler.best, self.scheduler.num_bad_epochs = float("inf"), 0
        elif getattr(self.optimizer, "_opt_called", False):
            self.scheduler.step(*metric)
        else:
            with warnings.catch_warnings():  # In a replay or after a skip, no update has come before.
                warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
                self.scheduler.step(*metric)
        _progress[self.scheduler].steps += 1


class FullUpdater(Updater):
    """Adds the methods that TorchUpdate needs. They are kept off Updater, whose members are public."""

    def gradients(self) -> dict[str, torch.Tensor]:
        return self._gradients()

    @property
    def scales_loss(self) -> bool:
        """If so, a gradient that overflows is routine: the update is left out and the scale is lowered."""
        return self._scaler is not None

    def rates(self) -> dict[str, Any]:
        """Returns the rates of the coming update, by summary tag."""
        rates = [group["lr"] for group in self.optimizer.param_groups if "lr" in group]
        return {f"learning_rate/{i}" if len(rates) > 1 else "learning_rate": rate for i, rate in enumerate(rates)}

    def skip(self) -> None:
        """Moves the schedule on without an update, so that the rate depends on the step alone."""
        self._advance()

    def note_validation(self, loss: float | None) -> None:
        """Moves a ReduceLROnPlateau on, or with None has it forget its best loss. Others follow the updates."""
        if self._on_plateau:
            self._validation_losses.append(loss)
            self._schedule(loss)


def _made(given: Any, argument: Any, name: str, kind: type, example: str) -> Any:
    is_factory = callable(given) and not isinstance(given, kind) and type(given) not in vars(schedules).values()
    made = given(argument) if is_factory else given
    if not isinstance(made, kind):
        raise ConfigError(
            f"{name} must be a torch {kind.__name__} or a function that makes one, such as "
            f"functools.partial({example}), not {given!r}."
        )
    return made


def _packed(slot: Any) -> Any:
    """A sparse slot keeps its very entries, since a dense one would add them up in another order."""
    if isinstance(slot, torch.Tensor) and slot.is_sparse:
        return {_SPARSE: (slot._indices(), slot._values(), slot.is_coalesced())}  # noqa: SLF001
    return slot


def _unpacked(saved: Any, parameter: torch.Tensor) -> Any:
    slot = map_leaves(to_tensor, saved)
    if isinstance(slot, dict) and _SPARSE in slot:
        indices, values, coalesced = slot[_SPARSE]
        return torch.sparse_coo_tensor(indices, values, parameter.shape, is_coalesced=coalesced, check_invariants=True)
    # Files are in C order, but fused kernels take a slot to have its parameter's strides, such as channels_last.
    if isinstance(slot, torch.Tensor) and slot.shape == parameter.shape and not parameter.is_contiguous():
        return torch.empty_like(parameter, dtype=slot.dtype).copy_(slot)
    return slot
