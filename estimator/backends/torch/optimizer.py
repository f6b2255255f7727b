"""The update of a torch module: its optimizers and schedulers, with loss scaling and gradient clipping."""

import contextlib
import copy
import logging
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from estimator.backends.torch.convert import map_leaves, to_array, to_host
from estimator.backends.torch.determinism import make_attention_strict
from estimator.backends.torch.graph import TorchGraph
from estimator.backends.torch.keras_layers import refuse_keras_optimizer
from estimator.backends.torch.managed_optimizer import ManagedOptimizer, refuse_extra_calls
from estimator.backends.torch.scheduler import make_scheduler
from estimator.backends.torch.trainable import Trainable
from estimator.distribute import Distribution
from estimator.errors import ConfigError
from estimator.model.graph import get_default_graph

_log = logging.getLogger(__name__)


class Updater:
    """Updates the parameters that its optimizers hold, all of which belong to `module`.

    Args:
        optimizer: An optimizer, a function from the module's parameters to one, or a list that shares them out.
        scheduler: A scheduler, a function from an optimizer to one, or a list with one for each optimizer. It takes
            one step with each update.
        loss_scaling: Keeps float16 gradients in range.

    Attributes:
        optimizer: The optimizer, or the first of a list. `scheduler` is its scheduler.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer | Callable[..., Any] | Sequence[Any],
        scheduler: LRScheduler | Callable[..., LRScheduler] | Sequence[Any] | None = None,
        *,
        gradient_clip_norm: float | None = None,
        loss_scaling: bool = False,
    ) -> None:
        optimizers = _make_optimizers(optimizer, module)
        schedulers = _make_schedulers(scheduler, optimizers)
        self.optimizers = optimizers
        self.optimizer: Optimizer = optimizers[0]
        self.scheduler: Any = schedulers[0]
        self._managed = [ManagedOptimizer(module, *pair) for pair in zip(optimizers, schedulers, strict=True)]
        self._on_plateau = [each for each in self._managed if each.schedule and each.schedule.on_plateau]
        self._on_clock = [each for each in self._managed if each.schedule and not each.schedule.on_plateau]
        for each in self._managed:
            if (each.needs_closure and loss_scaling) or (isinstance(each.optimizer, LBFGS) and gradient_clip_norm):
                other = "float16" if loss_scaling else "gradient_clip_norm"
                raise ConfigError(
                    f"{type(each.optimizer).__name__} needs the true gradients, so it cannot go with {other}."
                )
        graph = get_default_graph()
        if isinstance(graph, TorchGraph):
            graph.optimizers_with_modes += [each for each in self._managed if each.has_modes]
        first = next(iter(self._managed[0].parameters.values()))
        self._trainable = Trainable(module)
        self._clip_norm = gradient_clip_norm
        self._scaler = torch.amp.GradScaler(first.device.type) if loss_scaling else None
        self._unscaled: list[Any] = []
        self._interval: str | None = None
        self._steps = 0
        self._epochs = 0
        self._validation_losses: list[float | None] = []
        self._epochs_loss: float | None = None  # The latest validation loss, until its epoch ends.

    def clear(self) -> None:
        """Drops the parameters' gradients."""
        for parameter in self._parameters().values():
            parameter.grad = None

    def backward(self, loss: torch.Tensor) -> None:
        """Adds the gradients of `loss` to the parameters, with loss scaling under float16."""
        if not loss.requires_grad:
            raise ConfigError(
                "The loss depends on no trainable parameter. Look for a module in which every parameter is frozen, "
                "and for detach(), item(), argmax() or torch.no_grad() between the module and the loss."
            )
        if loss.is_cuda:
            make_attention_strict(loss)
        self.scaled(loss).backward()

    def average(self, distribution: Distribution, weight: float) -> None:
        """Replaces the gradients by the workers' mean, in which this worker's count by `weight`, such as its rows."""
        if distribution.num_replicas > 1:
            gradients = self.gradients()
            for name, mean in distribution.mean(map_leaves(to_host, gradients), weight).items():
                gradients[name].copy_(torch.from_numpy(mean))

    def apply(self, recompute: Callable[[], torch.Tensor] | None = None) -> None:
        """Clips the gradients, updates the parameters and moves the schedule on.

        `recompute` is the closure for an optimizer that tries several points, such as LBFGS: it renews the gradients
        and returns the loss.
        """

        def closure() -> torch.Tensor:
            assert recompute is not None
            with torch.enable_grad():
                loss = recompute()
            self._clip()
            return loss

        if self._scaler:
            self._step_scaled(self._scaler)
        else:
            self._clip()
            for each in self._managed:
                each.step(closure if recompute else None)
        self.advance()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of the optimizers, their schedulers and the loss scaler, for a Step's `state_dict`."""
        parts = [each.state_dict() for each in self._managed]
        state = parts[0]
        if len(parts) > 1:
            named = [
                part | {"parameters": list(each.parameters)} for each, part in zip(self._managed, parts, strict=True)
            ]
            state = {"optimizer": " and ".join(part["optimizer"] for part in parts), "optimizers": named}
        state |= {
            "steps": self._steps,
            "validation_losses": self._validation_losses,
            "scaler": self._scaler.state_dict() if self._scaler else None,
        }
        if self._by_epoch:
            state |= {"epochs": self._epochs, "epochs_loss": self._epochs_loss}
        if changes := self._trainable.changes():
            state["requires_grad"] = changes
        return map_leaves(to_array, state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` returned. Schedulers retake their steps under today's settings."""
        self._steps = state["steps"]
        self._validation_losses = list(state["validation_losses"])
        self._epochs = state.get("epochs", 0)
        self._epochs_loss = state.get("epochs_loss")
        self._trainable.restore(state.get("requires_grad", {}))
        for place, each in enumerate(self._managed):
            saved = _state_for(each, place, state) if len(self._managed) > 1 or "optimizers" in state else state
            each.load_state_dict(saved, self._epochs if self._by_epoch else self._steps, self._validation_losses)
        if self._scaler and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    # What TorchEstimator's own Step needs besides.

    def count_in(self, interval: str | None) -> None:
        """With "epoch", the schedulers take a step with each epoch, in `reach_epoch`, and not with each update."""
        if interval == "epoch" and not (self._on_clock or self._on_plateau):
            raise ConfigError("scheduler_interval is 'epoch', but there is no scheduler. Give one, or remove it.")
        self._interval = interval

    def settle_groups(self) -> None:
        for each in self._managed:
            each.settle_groups()

    def refuse_extra_calls(self, model: object) -> None:
        for each in self._managed:
            refuse_extra_calls(each.optimizer, model)

    def check_run(self, total_steps: int | None, *, validates: bool) -> None:
        """Refuses a schedule that does not suit the run. One that is under way may go on without its validator."""
        for each in self._on_clock:
            if each.schedule and not self._interval:
                each.schedule.refuse_if_in_epochs(total_steps)
        if self._on_plateau and not validates:
            problem = (
                "ReduceLROnPlateau follows the loss of a ValidationMonitor that has no name, and fit has none, so the "
                "learning rate would never move. Add one, or remove the scheduler."
            )
            if not self._steps:
                raise ConfigError(problem)
            _log.warning(problem)

    def without_gradient(self) -> list[str]:
        """Returns the trainable parameters that the optimizers hold, and that have no gradient now."""
        return [name for name, each in self._parameters().items() if each.requires_grad and each.grad is None]

    @property
    def _by_epoch(self) -> bool:
        return self._interval == "epoch"

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: each.grad for name, each in self._parameters().items() if each.grad is not None}

    @property
    def may_recompute(self) -> bool:
        """Whether an optimizer may call its closure, and so use the step's batches again."""
        return {each.needs_closure for each in self._managed} != {False}

    @property
    def scales_loss(self) -> bool:
        """If so, a gradient that overflows is routine: the update is left out and the scale is lowered."""
        return self._scaler is not None

    def loss_scale(self) -> float:
        """Returns the factor by which the gradients are too large between `backward` and `apply`."""
        return self._scaler.get_scale() if self._scaler else 1.0

    def rates_by_tag(self) -> dict[str, Any]:
        """Returns the rates of the coming update, by summary tag."""
        rates = [group["lr"] for each in self._managed for group in each.optimizer.param_groups if "lr" in group]
        return {f"learning_rate/{i}" if len(rates) > 1 else "learning_rate": rate for i, rate in enumerate(rates)}

    def advance(self) -> None:
        """Moves the schedule on. A step without an update does so too, so that the rate depends on the step alone."""
        self._steps += 1
        if not self._by_epoch:
            for each in self._on_clock:
                each.advance()

    def reach_epoch(self, epoch: int) -> None:
        """Has a schedule in epochs take one step for each that has ended."""
        while self._by_epoch and self._epochs < epoch:
            self._epochs += 1
            for each in self._on_clock:
                each.advance()
            if self._epochs_loss is not None:
                self._follow_validation(self._epochs_loss)

    def note_validation(self, loss: float | None) -> None:
        """Moves a ReduceLROnPlateau on, or with None has it forget its best loss. Others follow the updates."""
        if self._on_plateau and self._by_epoch and loss is not None:
            self._epochs_loss = loss
        elif self._on_plateau:
            self._follow_validation(loss)

    # What an update that is written by hand needs besides.

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return self._scaler.scale(loss) if self._scaler else loss

    def unscale(self, parameters: Sequence[torch.Tensor]) -> None:
        """Takes the loss scale out of gradients that one backward pass has made. `update_scale` must follow."""
        if self._scaler:
            self._unscaled.append(types.SimpleNamespace(param_groups=[{"params": parameters}]))
            self._scaler.unscale_(self._unscaled[-1])  # It takes each optimizer only once between two updates.

    def update_scale(self) -> None:
        """Lowers the loss scale if any backward pass has overflowed, and now and then raises it."""
        if self._scaler and self._unscaled:
            self._scaler.update()
            self._unscaled = []

    def clip(self, parameters: list[torch.Tensor]) -> None:
        if self._clip_norm:
            _clip_by_global_norm(parameters, self._clip_norm)

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that gives the optimizers their present state back."""
        undo = contextlib.ExitStack()
        for each in self._managed:
            undo.callback(each.snapshot())
        return undo.close

    def _parameters(self) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for each in self._managed:
            each.notice_groups()
            if shared := found.keys() & each.parameters.keys():
                raise ConfigError(
                    f"{min(shared)!r} is in two optimizers, so it would be updated twice. Give each optimizer its own "
                    "parameters, for instance by returning the list from make_optimizer(module)."
                )
            found |= each.parameters
        return found

    def _clip(self) -> None:
        if self._clip_norm:
            self.clip(list(self._parameters().values()))

    def _step_scaled(self, scaler: torch.amp.GradScaler) -> None:
        """An overflow leaves out the whole update, where the scaler would step the optimizers that had none."""
        held = [each for each in self._managed if any(p.grad is not None for p in each.parameters.values())]
        optimizers = [each.optimizer for each in held]
        if self._clip_norm or len(optimizers) > 1:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            self._clip()
        if len(optimizers) == 1 or all_finite(self.gradients().values()):
            for optimizer in optimizers:
                scaler.step(optimizer)
        scaler.update()

    def _follow_validation(self, loss: float | None) -> None:
        self._epochs_loss = None
        self._validation_losses.append(loss)
        for each in self._on_plateau:
            each.advance(loss)


def entries_of(gradient: torch.Tensor) -> torch.Tensor:
    """Returns a dense gradient, or the values of a sparse one with those of a repeated row added up."""
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Waits for the device only once."""
    flags = [entries_of(each).isfinite().all() for each in tensors]
    return not flags or bool(torch.stack(flags).all())


def norms_of(gradients: Mapping[str, torch.Tensor]) -> dict[str, float]:
    norms = []
    for entries in map(entries_of, gradients.values()):
        dtype = torch.float32 if entries.is_mps else torch.float64  # Where no square overflows.
        norms.append(torch.linalg.vector_norm(entries.abs() if entries.is_complex() else entries, dtype=dtype))
    return dict(zip(gradients, torch.stack(norms).tolist() if norms else [], strict=True))


def _clip_by_global_norm(parameters: list[torch.Tensor], max_norm: float) -> None:
    """Torch's `clip_grad_norm_`, for sparse gradients too."""
    gradients = {each: each.grad for each in parameters if each.grad is not None}
    sparse = {each: gradient.coalesce() for each, gradient in gradients.items() if gradient.is_sparse}
    norm = nn.utils.get_total_norm([entries_of(gradient) for gradient in (gradients | sparse).values()])
    for parameter, gradient in sparse.items():  # Not in place: its memory may also be a dense gradient's.
        parameter.grad = gradient * (max_norm / (norm + 1e-6)).clamp(max=1.0).to(gradient.device)
    nn.utils.clip_grads_with_norm_([each for each in gradients if each not in sparse], max_norm, norm)


def _make_optimizers(given: Any, module: nn.Module) -> list[Any]:
    refuse_keras_optimizer(given)
    made = given(module.parameters()) if _is_factory(given, Optimizer) else given
    if type(made).__module__.startswith(("optax", "estimator.")):
        raise ConfigError(
            f"A TorchEstimator cannot drive {type(made).__module__}.{type(made).__name__}, which is not for torch. "
            "Give a torch Optimizer or a function that makes one, such as functools.partial(AdamW, lr=1e-3)."
        )
    if isinstance(made, list | tuple) and made:
        return [optimizer for each in made for optimizer in _make_optimizers(each, module)]
    if isinstance(made, Mapping | LRScheduler):
        raise ConfigError(
            f"The optimizers must be one or a list, with nothing else in it, but there is a {type(made).__name__}. "
            "Return them as [first, second], which is how train_step gets them, and give a scheduler as `scheduler`."
        )
    # A wrapper, such as ScheduleFreeWrapper, need not inherit from Optimizer.
    if not all(hasattr(made, name) for name in ("param_groups", "state", "step", "state_dict", "load_state_dict")):
        raise _not_made(given, "optimizer", Optimizer, "AdamW, lr=1e-3")
    return [made]


def _make_schedulers(given: Any, optimizers: list[Any]) -> list[Any]:
    """Returns each optimizer's scheduler, or None. Objects say whose they are, and functions go by their places."""
    if not isinstance(given, list | tuple):
        given = [given] if isinstance(given, LRScheduler) else [given] * len(optimizers)
    if len(given) != len(optimizers) and not all(isinstance(each, LRScheduler) for each in given):
        raise ConfigError(
            f"scheduler lists {len(given)} for {len(optimizers)} optimizers. Give one for each, or None in its place."
        )
    found: dict[int, Any] = {}
    for index, each in enumerate(given):
        if each is None:
            continue
        made = each
        if _is_factory(each, LRScheduler):
            for group in optimizers[index].param_groups:  # An earlier fit's scheduler may have moved this optimizer on.
                group["lr"] = copy.copy(group.get("initial_lr", group["lr"]))
            made = make_scheduler(each, optimizers[index])
        if not isinstance(made, LRScheduler):
            raise _not_made(each, "scheduler", LRScheduler, "StepLR, step_size=1000")
        owners = [i for i, optimizer in enumerate(optimizers) if optimizer.param_groups is made.optimizer.param_groups]
        if not owners:
            raise ConfigError("The scheduler belongs to another optimizer. Give both as objects or as factories.")
        if found.setdefault(owners[0], made) is not made:
            raise ConfigError(
                "Two schedulers belong to one optimizer. Join them in a ChainedScheduler or SequentialLR."
            )
    return [found.get(index) for index in range(len(optimizers))]


def _is_factory(given: Any, kind: type) -> bool:
    return callable(given) and not isinstance(given, kind)


def _not_made(given: Any, name: str, kind: type, example: str) -> ConfigError:
    return ConfigError(
        f"{name} must be a torch {kind.__name__} or a function that makes one, such as "
        f"functools.partial({example}), not {given!r}."
    )


def _state_for(managed: ManagedOptimizer, place: int, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Finds an optimizer's state by its class and its parameters, so that a list may be edited between runs."""
    parts = state.get("optimizers", [state])
    name = type(managed.optimizer).__name__
    held = managed.parameters.keys()

    def likeness(part: Mapping[str, Any]) -> tuple[int, int, bool]:
        saved = part.get("parameters", ())
        return len(held & saved), -len(saved), place < len(parts) and part is parts[place]

    return max(
        (part for part in parts if part["optimizer"] == name),
        key=likeness,
        default={"optimizer": state["optimizer"]},
    )
