"""One torch optimizer with its scheduler: how it is stepped, how its groups change, and what a checkpoint holds of it.

Torch's own `state_dict`s mix settings with state, so loading them would undo an edited learning rate. Here only what
was learned is saved: slots, options that changed during training, and parameter groups that were added then.
"""

import contextlib
import copy
import dataclasses
import inspect
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import LBFGS

from estimator.backends.torch import slots
from estimator.backends.torch.convert import map_leaves, to_array, to_tensor
from estimator.backends.torch.packing import is_native, pack, unpack
from estimator.backends.torch.scheduler import SCHEDULED, Schedule, options_of
from estimator.backends.torch.wrappers import own_name, parameter_named
from estimator.errors import ConfigError
from estimator.model.attributes import kinds
from estimator.model.attributes.stream import subclasses_of
from estimator.run.setup.values import registered
from monitors import BaseMonitor

# Methods that a training loop must call, beside or in place of `step`: SAM's, ASAM's, GSAM's, Sophia's, and so on.
_EXTRA_CALLS = ("first_step", "ascent_step", "set_closure", "update_hessian", "fused_backward", "pc_backward")

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _History:
    """What training has done to an optimizer's groups. It must be known, as a user's optimizer outlives a `fit`."""

    settings: list[dict[str, Any]]  # The options that the user gave.
    added: list[dict[str, Any]]  # For each group added in mid-run: its names, its options and the schedule's step.
    rates: list[list[Any]]  # For each rate set behind a scheduler's back: the schedule's step, the group and the rate.
    left: list[dict[str, Any]]  # The groups as training last saw them. A difference is the user's edit.


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


def is_managed(optimizer: Any) -> bool:
    return optimizer in _histories


def refuse_extra_calls(optimizer: Any, model: object) -> None:
    """Refuses an optimizer with a method that neither its own code nor the user's calls."""
    for name in _EXTRA_CALLS:
        if callable(getattr(optimizer, name, None)):
            classes = [*type(optimizer).__mro__, *filter(kinds.is_users, [type(model), *subclasses_of(BaseMonitor)])]
            if not any(name in kinds.names_read_by(each) for each in classes):
                raise _cannot_drive(optimizer, f"needs its {name}() to be called")


def _cannot_drive(optimizer: Any, need: str) -> ConfigError:
    return ConfigError(
        f"{type(optimizer).__name__} {need}, but a step is only backward() and then step() or step(closure). "
        "Use another optimizer, or drive this one in train_step."
    )


@registered.register(torch.optim.Optimizer)
def _settings_of(optimizer: Any) -> tuple[str, dict[str, Any]]:
    """Lists the defaults, and the other numbers that the user has given a group, less what training did to them."""
    groups = optimizer.param_groups
    if history := _histories.get(optimizer):
        given = history.settings[: len(history.settings) - len(history.added)]
        groups = [
            first | {key: value for key, value in group.items() if value is not left.get(key)}
            for first, group, left in zip(given, groups, history.left, strict=False)
        ]
    found = {key: value for key, value in optimizer.defaults.items() if key != "differentiable"}
    for index, group in enumerate(groups):
        options = group | {"lr": group.get("initial_lr", group.get("lr"))}  # From before a scheduler.
        for key, default in optimizer.defaults.items():
            if isinstance(options.get(key), float) and options[key] != default:
                found[f"param_groups.{index}.{key}"] = options[key]
    return type(optimizer).__name__, found


class ManagedOptimizer:
    """Wraps an optimizer whose parameters all belong to `module`.

    Attributes:
        parameters: Those of all its groups, by name, as of the last `notice_groups`.
        has_modes: Whether it has `train` and `eval`, which move the weights, as schedule-free optimizers do.
        needs_closure: Whether `step` must be able to compute the gradients again. None until a step has shown it.
    """

    def __init__(self, module: nn.Module, optimizer: Any, scheduler: Any) -> None:
        self._module = module
        self.optimizer = optimizer
        self.schedule = None if scheduler is None else Schedule(scheduler)
        self._list_parameters()
        slots.move_to_parameters(optimizer)
        self._history = self._continued_history()
        _histories[optimizer] = self._history
        self.needs_closure = _needs_closure(optimizer)
        self.has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
        if self.has_modes:
            optimizer.train()

    def step(self, closure: Callable[[], torch.Tensor] | None) -> None:
        """Passes `closure` only if it is needed, as any other optimizer would pay for a second pass with it."""
        self.notice_groups()
        if self.needs_closure is None and closure:
            self.needs_closure = not self._try_plain_step()
            if self.needs_closure:
                self.optimizer.step(closure)
        elif self.needs_closure:
            self.optimizer.step(closure)
        else:
            self.optimizer.step()
        if not self.schedule:
            self._remember_groups()

    def notice_groups(self) -> None:
        """Takes in what has been done to the groups since the last call."""
        groups = self.optimizer.param_groups
        history = self._history
        step = self.schedule.progress.steps if self.schedule else 0
        held = 0
        for index, (group, left) in enumerate(zip(groups, history.left, strict=False)):
            held += len(group["params"])
            if self.schedule and group["lr"] is not left["lr"] and group["lr"] != left["lr"]:
                history.rates.append([step, index, float(group["lr"])])
                left["lr"] = group["lr"]
        if held != len(self._names):
            raise ConfigError(
                f"Parameters were taken out of {type(self.optimizer).__name__}, or put into one of its groups, which a "
                "rerun could not repeat. Freeze them with requires_grad_(False), and add them with add_param_group."
            )
        if len(groups) != len(history.left):
            self._list_parameters()
            if self.schedule:
                self.schedule.cover_groups()
            names = {parameter: name for name, parameter in self.parameters.items()}
            for group, options in list(zip(groups, options_of(self.optimizer), strict=True))[len(history.left) :]:
                history.added.append({"names": [names[p] for p in group["params"]], "options": options, "step": step})
                history.settings.append(options)
            self._remember_groups()

    def advance(self, *metric: float | None) -> None:
        """Takes a step of the scheduler. `metric` is for one that follows a plateau."""
        assert self.schedule is not None
        self.notice_groups()
        self.schedule.step(*metric)
        self._remember_groups()

    def moved_by_modes(self) -> dict[str, torch.Tensor]:
        """Returns the parameters that `train` and `eval` may change: all but those that were never trained."""
        return {name: p for name, p in self.parameters.items() if p.requires_grad or self.optimizer.state.get(p)}

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts the optimizer in eval mode. Going there and back rounds the weights, so they return from a copy."""
        undo = undo_for(list(self.moved_by_modes().values()))
        try:
            self.optimizer.eval()
            yield
        finally:
            self.optimizer.train()
            undo()

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that gives the optimizer its present slots and options back."""
        state = map_leaves(copy.copy, slots.save(self.optimizer, self._names))
        groups = [group.copy() for group in self.optimizer.param_groups]

        def undo() -> None:
            slots.load(self.optimizer, self._names, state, keep_dtypes=True)
            for group, before in zip(self.optimizer.param_groups, groups, strict=False):
                group.update(before)

        return undo

    def settle_groups(self) -> None:
        """Takes the groups as they are now for training's work, and not for the user's edit. Each save does so."""
        self.notice_groups()
        self._remember_groups()

    def state_dict(self) -> dict[str, Any]:
        self.settle_groups()
        state = {
            "optimizer": type(self.optimizer).__name__,
            **slots.save(self.optimizer, self._names),
            "dtypes": self._dtypes(),
            "settings": self._history.settings,
            "groups": options_of(self.optimizer),
        }
        state |= {key: events for key in ("added", "rates") if (events := list(getattr(self._history, key)))}
        if self.has_modes:  # The checkpoint's variables are those of eval mode.
            state["weights"] = {name: p if is_native(p) else pack(p) for name, p in self.moved_by_modes().items()}
        return map_leaves(to_array, state)

    def load_state_dict(self, state: Mapping[str, Any], steps: int, validation_losses: list[float | None]) -> None:
        """Also brings the scheduler to where `steps`, or for a plateau the losses, had taken it."""
        schedule = self.schedule
        history = self._history
        due = len(validation_losses) if schedule and schedule.on_plateau else steps
        if history.added or history.rates or (schedule and schedule.progress.steps > due):  # It may have run on.
            kept = len(history.settings) - len(history.added)
            for parameter in (each for group in self.optimizer.param_groups[kept:] for each in group["params"]):
                self.optimizer.state.pop(parameter, None)
            del self.optimizer.param_groups[kept:], history.settings[kept:], history.added[:], history.rates[:]
            self._list_parameters()
            if schedule:
                schedule.rewind()
            self._remember_groups()
        is_same_class = state["optimizer"] == type(self.optimizer).__name__
        events = [(each["step"], each) for each in state.get("added", ())]
        events += [(each[0], each) for each in state.get("rates", ()) if schedule and is_same_class]
        for step, event in sorted(events, key=lambda pair: pair[0]):
            if schedule:
                schedule.replay(min(step, due), validation_losses)
                self._remember_groups()
            if isinstance(event, Mapping):
                self._add_again(event, with_options=is_same_class)
            elif event[1] < len(self.optimizer.param_groups):
                self.optimizer.param_groups[event[1]]["lr"] = event[2]
            self.notice_groups()
        if is_same_class:
            saved = {**state, "slots": {own_name(name): each for name, each in state["slots"].items()}}
            keep_dtypes = state["dtypes"] == self._dtypes()
            slots.load(self.optimizer, list(map(own_name, self._names)), saved, keep_dtypes=keep_dtypes)
            self._load_options(state["settings"], state["groups"])
            for key in state.get("weights", {}).keys() & self.parameters.keys():
                self.parameters[key].detach().copy_(unpack(state["weights"][key]))
        else:
            names = state["optimizer"], type(self.optimizer).__name__
            _log.warning("The optimizer was %s and is now %s, whose state starts afresh.", *names)
        if schedule:
            schedule.replay(due, validation_losses)
        self._remember_groups()

    def _remember_groups(self) -> None:
        self._history.left = [group.copy() for group in self.optimizer.param_groups]

    def _list_parameters(self) -> None:
        held = slots.parameters_of(self.optimizer)
        names: dict[torch.Tensor, str] = {parameter: name for name, parameter in self._module.named_parameters()}
        if strays := sum(parameter not in names for parameter in held):
            raise ConfigError(
                f"{strays} of the optimizer's {len(held)} parameters are not in the module that build "
                "returned, so they would never be saved. Return the module that has them, or give a factory such as "
                "functools.partial(torch.optim.AdamW, lr=1e-3)."
            )
        self._names = [names[parameter] for parameter in held]
        self.parameters = dict(zip(self._names, held, strict=True))

    def _continued_history(self) -> _History:
        groups = self.optimizer.param_groups
        settings = options_of(self.optimizer)
        if self.schedule:
            settings[: len(self.schedule.progress.groups)] = map(dict, self.schedule.progress.groups[: len(groups)])
        history = _History(settings, [], [], [group.copy() for group in groups])
        if (earlier := _histories.get(self.optimizer)) and len(earlier.left) == len(groups):
            history.added = earlier.added
            history.rates = earlier.rates
            for now, group, first, left in zip(settings, groups, earlier.settings, earlier.left, strict=True):
                for key in [key for key in now if not self._is_scheduled(key) and _same(group[key], left.get(key))]:
                    del now[key]
                    if key in first:
                        now[key] = first[key]
        return history

    def _is_scheduled(self, key: str) -> bool:
        return self.schedule is not None and key in SCHEDULED

    def _dtypes(self) -> list[str]:
        return sorted({str(parameter.dtype) for parameter in self.parameters.values()})

    def _add_again(self, addition: Mapping[str, Any], *, with_options: bool) -> None:
        """Adds a saved group, since the code that added it may never run again. If it does, that is not an error."""
        if not (names := [name for name in addition["names"] if name not in self.parameters]):
            return
        options = map_leaves(to_tensor, addition["options"]) if with_options else {}
        type(self.optimizer).add_param_group(
            self.optimizer, options | {"params": [parameter_named(self._module, name) for name in names]}
        )
        optimizer: Any = weakref.proxy(self.optimizer)

        def add_param_group(group: dict[str, Any]) -> None:
            given = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
            if not any(set(given) == set(each["params"]) for each in optimizer.param_groups):
                optimizer.__class__.add_param_group(optimizer, group | {"params": given})

        self.optimizer.add_param_group = add_param_group

    def _load_options(self, settings: list[Any], groups: list[Any]) -> None:
        """Some optimizers keep state among their options. That comes back, unless the user has edited the option."""
        if len(groups) != len(self._history.settings):
            return
        today = map_leaves(to_array, self._history.settings)
        for group, before, now, saved in zip(self.optimizer.param_groups, settings, today, groups, strict=True):
            for key, value in saved.items():
                is_unedited = _same(before.get(key), now.get(key))
                if is_unedited and not _same(value, group.get(key)) and not self._is_scheduled(key):
                    group[key] = map_leaves(to_tensor, value)

    def _try_plain_step(self) -> bool:
        """Steps without a closure. If the optimizer fails, undoes whatever it had done by then and returns False."""
        optimizer = self.optimizer
        parameters = list(self.parameters.values())
        undo_state = self.snapshot()
        gradients = [each.grad for each in parameters]
        undo = undo_for([*parameters, *(each for each in gradients if each is not None)])
        try:
            optimizer.step()
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, NotImplementedError):
                raise _cannot_drive(optimizer, f"refuses step() with {error!r}") from error
            if "create_graph" in str(error) or "does not have a grad_fn" in str(error):
                raise _cannot_drive(optimizer, "needs backward(create_graph=True)") from error
            if not any(clue in str(error).lower() for clue in ("closure", "nonetype")) and str(error):
                raise
            undo()
            undo_state()
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            return False
        return True


def _needs_closure(optimizer: Any) -> bool | None:
    """A signature cannot always tell: SAM, for one, declares `closure=None` and then insists on it."""
    arguments = list(inspect.signature(type(optimizer).step).parameters.values())[1:]
    for each in arguments:
        is_required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if is_required and each.name != "closure":
            raise _cannot_drive(optimizer, f"needs {each.name!r} as an argument of its step")
    if isinstance(optimizer, LBFGS) or any(each.name == "closure" and each.default is each.empty for each in arguments):
        return True
    return None if arguments and type(optimizer) not in vars(torch.optim).values() else False


def _same(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(map_leaves(to_array, first), map_leaves(to_array, second))


def undo_for(tensors: list[torch.Tensor]) -> Callable[[], None]:
    """Returns a function that gives the tensors their present values back. The copies take no memory on a GPU."""
    copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    @torch.no_grad()
    def undo() -> None:
        for tensor, value in zip(tensors, copies, strict=True):
            tensor.copy_(value)

    return undo
