"""The Update behind `train_step`, in which the user's code calls `backward` and steps plain optimizers.

All that a TorchEstimator adds to an update hangs on those two calls: loss scaling and the workers' average on
`backward`, and gradient norms, the NaN guard and clipping on each optimizer's step hooks.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from estimator.backends.torch import attributes, slots
from estimator.backends.torch.backward import GradientAverager, InterceptedBackward
from estimator.backends.torch.buffers import BufferExchange
from estimator.backends.torch.convert import map_leaves
from estimator.backends.torch.determinism import make_attention_strict
from estimator.backends.torch.graph import TorchGraph
from estimator.backends.torch.managed_optimizer import undo_for
from estimator.backends.torch.optimizer import Updater, all_finite, norms_of
from estimator.backends.torch.step import TorchUpdate
from estimator.data import Batch, count_rows
from estimator.distribute import Distribution
from estimator.errors import ConfigError
from estimator.model.context import Context, Objective
from estimator.model.update import first_non_finite

TrainStep = Callable[[Any, list[Any], Any, Any, Context], Mapping[str, Any]]

_ORDER_HASHES = 10007  # The workers compare the order in which they stepped their optimizers by a hash below this.


class ManualUpdate(TorchUpdate):
    """Calls `train_step(module, optimizers, features, labels, context)`, which returns a dict with "loss".

    The weights have changed by the time that `compute` returns, so a guarded step first copies them for `discard`.
    """

    distribution: Any
    keeps_gradients = True  # Whether the user's code may add gradients up over several steps.

    def __init__(
        self, graph: TorchGraph, train_step: TrainStep, updater: Updater, distribution: Distribution, *, reseed: bool
    ) -> None:
        super().__init__(graph, self._call_user, updater, distribution, accumulate_steps=1, reseed=reseed)
        self._train_step = train_step
        self._names = {parameter: name for name, parameter in self._module.named_parameters()}
        self._hooked = [each for optimizer in updater.optimizers for each in _innermost(optimizer)]
        self._is_parallel = distribution.num_replicas > 1
        needs_strict_attention = graph.device.type == "cuda" and graph.deterministic
        self._intercepts = self._is_parallel or updater.scales_loss or needs_strict_attention
        self._wants_norms = False
        if self.keeps_gradients:
            attributes.keep_unapplied_gradients(self._all_parameters)

    def compute(self, microbatches: list[Batch], guarded: bool) -> bool:
        self._is_guarded = guarded
        self._norms: dict[str, float] = {}
        self._withheld: dict[str, torch.Tensor] = {}  # The gradients that were not finite.
        self._stepped: list[int] = []  # The places of the optimizers that have made an update.
        if guarded:
            self._undo_update = self._snapshot()
        self._rates = self.updater.rates_by_tag()
        is_finite = super().compute(microbatches, guarded)
        self._wants_norms = False
        return is_finite

    def expect_gradient_norms(self) -> None:
        self._wants_norms = True

    def gradient_norms(self) -> dict[str, float]:
        """Each is the norm that the variable's optimizer met, or else, if none has stepped, that of now."""
        return self._norms or norms_of(self._gradients_of(self._all_parameters))

    def find_non_finite(self, microbatches: list[Batch]) -> str | None:
        suspects = microbatches, dict(self._module.named_parameters()), self._withheld
        return first_non_finite(*self.graph.to_host(suspects))

    def apply(self) -> None:
        self.updater.update_scale()
        self.updater.advance()

    def overflowed(self) -> bool:
        return bool(self._withheld) and not self._stepped

    def discard(self) -> None:
        self._undo_update()
        self.updater.update_scale()
        super().discard()

    def outputs(self, extras: dict[str, Any]) -> Mapping[str, Any]:
        return super().outputs(self._rates | extras)

    # The step.

    def _backward(self) -> tuple[torch.Tensor, dict[str, Any]]:
        """Gradients are left as they are from step to step, as the user's code may be adding them up."""
        (batch,) = self._batches
        if not self._is_parallel:
            objective, context = self._forward(batch, 0)
            return objective.loss, context.logged
        self._rows = 0 if self.distribution.idle else count_rows(*batch)
        self._averager = GradientAverager(self._all_parameters, self.distribution, self._rows)
        self._averaged: set[torch.Tensor] = set()
        buffers = BufferExchange(self.graph, self.distribution)
        objective, context = self._forward(batch, 0)
        self._averager.meet(2 + hash(tuple(self._stepped)) % _ORDER_HASHES)
        losses = objective.loss.to(torch.promote_types(objective.loss.dtype, torch.float32))[None]
        _, loss = buffers.exchange(torch.full_like(losses, self._rows), losses)
        buffers.share(counters_too=False)
        return loss, context.logged

    def _call_user(self, module: Any, features: Any, labels: Any, context: Context) -> Objective:
        with self._hooks():
            outputs = self._train_step(module, list(self.updater.optimizers), features, labels, context)
        if not (isinstance(outputs, Mapping) and "loss" in outputs):
            raise ConfigError(f"train_step must return a dict with 'loss', not {outputs!r}.")
        loss = torch.as_tensor(outputs["loss"], device=self.graph.device).detach()
        if loss.ndim:
            raise ConfigError(f"The 'loss' of train_step must be a scalar, but its shape is {tuple(loss.shape)}.")
        context.logged.update((name, value) for name, value in outputs.items() if name != "loss")
        return Objective(loss)

    def _is_finite(self, loss: torch.Tensor, *, gradients_too: bool) -> bool:
        return math.isfinite(loss.item()) and (self.updater.scales_loss or not self._withheld)

    def _snapshot(self) -> Callable[[], None]:
        undo_weights = undo_for(list(self._all_parameters))
        undo_optimizers = self.updater.snapshot()
        gradients = [None if each.grad is None else each.grad.clone() for each in self._all_parameters]

        def undo() -> None:
            undo_weights()
            undo_optimizers()
            for parameter, gradient in zip(self._all_parameters, gradients, strict=True):
                parameter.grad = gradient

        return undo

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        """They last only for a step, as the user may keep an optimizer."""
        with contextlib.ExitStack() as stack:
            for optimizer in self._hooked:
                stack.callback(optimizer.register_step_pre_hook(self._before_update).remove)
            if self.graph.precision:
                torch.set_autocast_cache_enabled(False)  # It would hold the weights from before an update.
                self._full_precision = stack.enter_context(contextlib.ExitStack())
                for optimizer in self._hooked:
                    stack.callback(optimizer.register_step_post_hook(lambda *_: self._full_precision.close()).remove)
            if self._intercepts:
                stack.enter_context(InterceptedBackward(self._backward_from))
            yield

    # `loss.backward()`.

    def _backward_from(self, backward: Callable[..., None], losses: Any, *args: Any, **kwargs: Any) -> None:
        """Unscales and averages only what this call adds, so the earlier gradients stand aside meanwhile."""
        earlier = {each: each.grad for each in self._all_parameters if each.grad is not None}
        self._clear_gradients()
        if self.graph.device.type == "cuda":
            map_leaves(make_attention_strict, losses)
        with torch.autocast(self.graph.device.type, enabled=False):
            backward(map_leaves(self.updater.scaled, losses), *args, **kwargs)
        if self._is_parallel:
            self._averager.average(self._all_parameters)
            self._averaged.update(each for each in self._all_parameters if each.grad is not None)
        self.updater.unscale(self._all_parameters)
        for parameter, gradient in earlier.items():
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad

    # `optimizer.step()`.

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.graph.precision:
            self._full_precision.enter_context(torch.autocast(self.graph.device.type, enabled=False))
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._prepare_gradients(optimizer)
            return None
        wrapped = functools.partial(self._call_closure, optimizer, closure)
        return (args[:1], kwargs | {"closure": wrapped}) if len(args) < 2 else ((args[0], wrapped, *args[2:]), kwargs)

    def _call_closure(self, optimizer: Any, closure: Callable[[], Any]) -> Any:
        with self.graph.autocast():
            loss = closure()
        self._prepare_gradients(optimizer)
        if self._is_parallel and loss is not None:  # A line search must go the same way on every worker.
            loss = torch.as_tensor(loss).detach()
            means = self.distribution.mean({"loss": np.float64(loss.item())}, self._rows)
            loss = loss.new_tensor(float(means["loss"]))
        return loss

    def _prepare_gradients(self, optimizer: Any) -> None:
        """An optimizer passes over a parameter that has no gradient, which is how an update is withheld."""
        parameters = slots.parameters_of(optimizer)
        if self._is_parallel and self._averaged.isdisjoint(parameters):  # As after `torch.autograd.grad`.
            self._averager.average(parameters)
        if self._is_guarded or self._wants_norms:
            self._norms |= norms_of(self._gradients_of(parameters))
        if self._is_guarded or self.updater.scales_loss:
            gradients = self._gradients_of(parameters)
            if not all_finite(gradients.values()):
                self._withheld |= gradients
                optimizer.zero_grad(set_to_none=True)
                return
        self.updater.clip(parameters)
        self._stepped.append(self._hooked.index(optimizer))

    def _gradients_of(self, parameters: Any) -> dict[str, torch.Tensor]:
        return {self._names[each]: each.grad for each in parameters if each.grad is not None}


def _innermost(optimizer: Any) -> list[torch.optim.Optimizer]:
    """A wrapper, such as SAM or Lookahead, makes its update through the optimizer that it holds."""
    inner = [each for held in slots.inner_optimizers(optimizer).values() for each in _innermost(held)]
    return inner or [optimizer]
