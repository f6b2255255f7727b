"""The optimizers and schedulers of `configure_optimizers`, stepped in Lightning's order and with its hooks."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from estimator.backends.torch.packing import pack, unpack
from estimator.errors import ConfigError, listed
from estimator.integrations.lightning.driver import Driver
from estimator.integrations.lightning.inspection import import_for


class Optimization:
    """Calls `configure_optimizers`.

    Attributes:
        wrapped: The optimizers as `self.optimizers()` gives them. Their `step` leads to the one here.
        losses: Those that `backward` has been given since the caller last emptied this list.
    """

    def __init__(self, driver: Driver) -> None:
        module = driver.module
        tools = import_for(module, "core.optimizer")
        name = type(module).__name__
        self._driver = driver
        self.is_automatic = module.automatic_optimization
        configured = driver.call("configure_optimizers")
        if configured is None:
            raise ConfigError(f"{name}.configure_optimizers must return an optimizer, or there is nothing to train.")
        self.optimizers, schedulers, monitor = tools._configure_optimizers(configured)  # noqa: SLF001
        if not self.is_automatic:
            self.scheduler_configs = tools._configure_schedulers_manual_opt(schedulers)  # noqa: SLF001
        elif len(self.optimizers) == 1:
            self.scheduler_configs = tools._configure_schedulers_automatic_opt(schedulers, monitor)  # noqa: SLF001
        else:
            raise ConfigError(f"{name} has several optimizers, so it must set automatic_optimization = False.")
        wrap = tools.LightningOptimizer._to_lightning_optimizer  # noqa: SLF001
        self.wrapped = [wrap(each, driver.trainer.strategy) for each in self.optimizers]
        self.losses: list[torch.Tensor] = []
        self._as_made = [_packed_leaves(each) for each in self._states()]

    def backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        driver = self._driver
        self.losses.append(loss.detach())
        driver.call("on_before_backward", loss)
        if driver.graph.precision:
            with torch.autocast(driver.graph.device.type, enabled=False):
                driver.module.backward(loss, *args, **kwargs)
        else:
            driver.module.backward(loss, *args, **kwargs)
        driver.call("on_after_backward")

    def step(self, optimizer: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        driver = self._driver

        def find_gradients() -> Any:
            loss = closure()
            driver.call("on_before_optimizer_step", optimizer)
            if self.is_automatic:
                driver.call("configure_gradient_clipping", optimizer, driver.trainer.gradient_clip_val, None)
            return loss

        result = optimizer.step(closure=find_gradients, **kwargs)
        if not self.is_automatic:
            driver.global_step += 1
        return result

    def step_schedulers(self, interval: str, index: int, *, on_plateau: bool) -> None:
        """`index` is that of the batch within its epoch, or of the epoch, which has just ended."""
        for config in self.scheduler_configs if self.is_automatic else ():
            is_due = config.interval == interval and (index + 1) % config.frequency == 0
            if is_due and config.reduce_on_plateau == on_plateau:
                metric = self._monitored(config) if on_plateau else None
                if metric is not None or not on_plateau:
                    self._driver.module.lr_scheduler_step(config.scheduler, metric)

    def state_dict(self) -> list[dict[str, Any]]:
        """Holds only what training has changed in each scheduler, so that an edited setting takes effect."""
        return [
            {"type": type(config.scheduler).__name__, "changes": pack(_changes(now, first))}
            for config, now, first in zip(self.scheduler_configs, self._states(), self._as_made, strict=True)
        ]

    def load_state_dict(self, saved: list[Mapping[str, Any]]) -> None:
        for config, state, part in zip(self.scheduler_configs, self._states(), saved, strict=False):
            if part["type"] == type(config.scheduler).__name__:
                config.scheduler.load_state_dict(_with_changes(state, unpack(part["changes"])))

    def _states(self) -> list[Any]:
        return [config.scheduler.state_dict() for config in self.scheduler_configs]

    def _monitored(self, config: Any) -> torch.Tensor | None:
        metrics = self._driver.trainer.callback_metrics
        if config.strict and config.monitor not in metrics:
            raise ConfigError(
                f"{type(config.scheduler).__name__} monitors {config.monitor!r}, but the module has logged only "
                f"{listed(sorted(metrics)) or 'nothing'}. If validation logs it, give fit the data for that."
            )
        return metrics.get(config.monitor)


def _parts(state: Any) -> dict[Any, Any] | None:
    """Returns what is inside a scheduler's state, or inside a list of those, as a SequentialLR has."""
    if type(state) is list and any(type(each) is dict for each in state):
        return dict(enumerate(state))
    if isinstance(state, LRScheduler):  # A warm-up may hold the scheduler that follows it.
        return state.state_dict()
    return state if type(state) is dict else None


def _changes(now: Any, first: Any) -> dict[Any, Any]:
    """Returns a tree of dicts, with each changed value as a tuple of one. `first` is from `_packed_leaves`."""
    before = _parts(first) or {}
    found: dict[Any, Any] = {}
    for key, value in (_parts(now) or {}).items():
        if _parts(value) is not None and _parts(before.get(key)) is not None:
            found[key] = _changes(value, before[key])
        elif (packed := _packed(value)) is not None and packed != before.get(key):
            found[key] = (value,)
    return found


def _packed_leaves(state: Any) -> Any:
    parts = _parts(state)
    return _packed(state) if parts is None else {key: _packed_leaves(value) for key, value in parts.items()}


def _packed(value: Any) -> bytes | None:
    """What no checkpoint could hold, such as a function, is taken for a setting."""
    try:
        return pack(value).tobytes()
    except TypeError:
        return None


def _with_changes(state: Any, changes: Mapping[Any, Any]) -> Any:
    if isinstance(state, LRScheduler):
        state.load_state_dict(_with_changes(state.state_dict(), changes))
        return state
    state = copy.copy(state)
    parts = _parts(state) or {}
    for key, change in changes.items():
        if isinstance(change, tuple):
            state[key] = change[0]
        elif _parts(parts.get(key)) is not None:
            state[key] = _with_changes(state[key], change)
    return state
