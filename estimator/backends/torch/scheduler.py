"""A torch scheduler's place. It is not loaded but replayed under today's settings, so that an edit takes effect."""

import copy
import dataclasses
import functools
import warnings
import weakref
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from estimator import schedules
from estimator.errors import ConfigError
from estimator.model.attributes import kinds
from estimator.model.attributes.stream import subclasses_of
from monitors import BaseMonitor

SCHEDULED = ("lr", "momentum", "betas")

_USUALLY_IN_EPOCHS = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)


@dataclasses.dataclass
class _Progress:
    """A scheduler's initial state and its steps since. They must be known, as a user's scheduler outlives a `fit`."""

    state: dict[str, Any]
    groups: list[dict[str, Any]]
    steps: int = 0
    counts: list[Any] | None = None  # Those of `_counts`, as the last of these steps left them.


_progress: weakref.WeakKeyDictionary[LRScheduler, _Progress] = weakref.WeakKeyDictionary()


def is_managed(scheduler: LRScheduler) -> bool:
    return scheduler in _progress


class _OnSchedule(LRScheduler):
    """Gives the group with the highest `lr` the rate of one of our schedules. The others keep their ratio to it."""

    def __init__(self, optimizer: Any, schedule: schedules.Schedule) -> None:
        self.schedule = schedule
        self.highest = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        if not self.highest:
            raise ConfigError(f"{schedule} sets the rates in proportion to the optimizer's lr, so that cannot be 0.")
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        rate = self.schedule(self.last_epoch + 1)
        return [rate * (first / self.highest) for first in self.base_lrs]


def make_scheduler(factory: Any, optimizer: Any) -> Any:
    """Calls a function from an optimizer to its scheduler. In a partial, `schedulers` may list more such functions."""
    if type(factory) in vars(schedules).values():
        return _OnSchedule(optimizer, factory)
    if not (isinstance(factory, functools.partial) and isinstance(factory.func, type)):
        return factory(optimizer)
    if not issubclass(factory.func, lr_scheduler.SequentialLR | lr_scheduler.ChainedScheduler):
        return factory(optimizer)
    options = factory.keywords | {"optimizer": optimizer}
    if "schedulers" in options:
        parts = options["schedulers"]
        options["schedulers"] = [make_scheduler(part, optimizer) if callable(part) else part for part in parts]
    return factory.func(*factory.args, **options)


def refuse_idle(optimizer: Any, model: object) -> None:
    """Refuses a scheduler that `make_optimizer` has made for this optimizer, unless other code can step it."""
    kept = {name for name, value in vars(model).items() if getattr(value, "optimizer", None) is optimizer}
    kept = {name for name in kept if isinstance(vars(model)[name], LRScheduler)}
    if not (kept or hasattr(optimizer.step, "_wrapped_by_lr_sched")) or vars(optimizer).get(
        "_optimizer_step_post_hooks"
    ):
        return
    classes = filter(kinds.is_users, [type(model), *subclasses_of(BaseMonitor)])
    if not any(kept & kinds.names_read_by(each, but="make_optimizer") for each in classes):
        raise ConfigError(
            f"{type(model).__name__}.make_optimizer makes a scheduler that nothing would step, so the learning rate "
            "would never move. Give the Estimator a function that makes it instead, as in "
            "scheduler=lambda optimizer: LambdaLR(optimizer, ...), or assign the scheduler to self.scheduler."
        )


class Schedule:
    """Counts a scheduler's steps, and can take it back to its start."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.on_plateau = isinstance(scheduler, ReduceLROnPlateau)
        if self.on_plateau and scheduler.mode != "min":
            raise ConfigError("ReduceLROnPlateau follows the validation loss here, so its mode must be 'min'.")
        if scheduler not in _progress:
            _progress[scheduler] = _Progress(copy.deepcopy(scheduler.state_dict()), options_of(scheduler.optimizer))
        self.progress = _progress[scheduler]
        self.progress.counts = self._counts()

    def step(self, *metric: float | None) -> None:
        """A plateau scheduler takes a validation loss, or None to forget its best one."""
        scheduler = self.scheduler
        if self._counts() != self.progress.counts:
            raise ConfigError(
                f"Your code steps the {type(scheduler).__name__}, and so does the Estimator, as it is its `scheduler`. "
                "Remove your call of step(). Or, to step it yourself, make it in make_optimizer and keep it under "
                "another name than self.scheduler."
            )
        if isinstance(scheduler, OneCycleLR) and scheduler.last_epoch >= scheduler.total_steps:
            raise ConfigError(
                f"OneCycleLR has total_steps={scheduler.total_steps}, and the run is longer than that. Raise it to the "
                'run\'s length, and give RunConfig(on_change="continue") to go on from the last checkpoint.'
            )
        if metric == (None,):
            scheduler.best = float("inf")
            scheduler.num_bad_epochs = 0
        elif getattr(scheduler.optimizer, "_opt_called", False):
            scheduler.step(*metric)
        else:
            with warnings.catch_warnings():  # In a replay or after a skip, no update has come before.
                warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
                scheduler.step(*metric)
        self.progress.steps += 1
        self.progress.counts = self._counts()

    def replay(self, steps: int, validation_losses: list[float | None]) -> None:
        """Goes on until it has taken `steps` in all."""
        for index in range(self.progress.steps, steps):
            if self.on_plateau:
                self.step(validation_losses[index])
            else:
                self.step()

    def rewind(self) -> None:
        self.scheduler.load_state_dict(copy.deepcopy(self.progress.state))
        for group, first in zip(self.scheduler.optimizer.param_groups, self.progress.groups, strict=False):
            group.update({key: copy.deepcopy(first[key]) for key in SCHEDULED if key in first})
        self.progress.steps = 0
        self.progress.counts = self._counts()
        self.cover_groups()

    def refuse_if_in_epochs(self, total_steps: int | None) -> None:
        """For a run with no `scheduler_interval`. A cosine counts in steps unless that would take it down and up."""
        start = max(getattr(self.scheduler, "_milestones", ()), default=0)
        for part in self._parts():
            is_cosine = isinstance(part, lr_scheduler.CosineAnnealingLR)
            if isinstance(part, _USUALLY_IN_EPOCHS) or (is_cosine and (total_steps or 0) > start + 2 * part.T_max):
                raise ConfigError(
                    f"{type(part).__name__} is usually counted in epochs, and would run through its schedule far too "
                    'soon if it moved with every step. Say which you mean: scheduler_interval="epoch" or "step".',
                    argument="scheduler",
                )

    def cover_groups(self) -> None:
        """Extends the schedule to groups that were added after it was made, which torch's schedulers fail on."""
        groups = self.scheduler.optimizer.param_groups
        for group in groups[1:]:
            if "initial_lr" in groups[0]:
                group.setdefault("initial_lr", copy.copy(group["lr"]))
            for key in ("max_lr", "min_lr", "base_momentum", "max_momentum") & groups[0].keys():  # OneCycleLR's.
                group.setdefault(key, groups[0][key])
        for scheduler in self._parts():
            for name in ("base_lrs", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"):
                values = getattr(scheduler, name, None)
                if isinstance(values, list):
                    new = groups[len(values) :]
                    more = [group["initial_lr"] if name == "base_lrs" else values[-1] for group in new]
                    setattr(scheduler, name, values[: len(groups)] + more)

    def _counts(self) -> list[Any]:
        """Returns how many steps the scheduler and its parts say that they have taken."""
        return [getattr(part, "last_epoch", None) for part in self._parts()]

    def _parts(self) -> list[Any]:
        """Returns the scheduler, and all those that a SequentialLR or a ChainedScheduler joins."""
        parts = [self.scheduler]
        for part in parts:
            parts += getattr(part, "_schedulers", [])
        return parts


def options_of(optimizer: Any) -> list[dict[str, Any]]:
    """Returns the options of each parameter group, but not those that no checkpoint could hold."""
    plain = bool | int | float | str | tuple | torch.Tensor
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if isinstance(value, plain)}
        for group in optimizer.param_groups
    ]
