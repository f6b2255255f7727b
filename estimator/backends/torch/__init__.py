"""TorchEstimator, and the parts that a Step of your own can use."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, cast

from estimator import combinations, schedules
from estimator.distribute import Distribution, VirtualWorkers
from estimator.errors import ConfigError, needs_extra
from estimator.estimator import Estimator
from estimator.model.attributes import kinds
from estimator.model.context import Context
from estimator.model.protocol import inherits
from estimator.model.step import Step
from estimator.model.update import GradientStep
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from estimator.training.unused_options import names_read_by_user

with needs_extra("torch"):
    import torch
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

    from estimator.backends.torch import keras_layers, tokens
    from estimator.backends.torch.compiling import compiled_by_shape
    from estimator.backends.torch.convert import Outputs
    from estimator.backends.torch.devices import check_devices, choose_device
    from estimator.backends.torch.frozen import FrozenParameters
    from estimator.backends.torch.fsdp.blocks import repeated_blocks
    from estimator.backends.torch.graph import TorchGraph
    from estimator.backends.torch.manual_checks import CheckedTrainStep
    from estimator.backends.torch.module import load_module
    from estimator.backends.torch.optimizer import Updater
    from estimator.backends.torch.parallel import ParallelTorchUpdate
    from estimator.backends.torch.scheduler import refuse_idle
    from estimator.backends.torch.step import TorchUpdate
    from estimator.backends.torch.virtual import VirtualTorchUpdate

__all__ = ["Outputs", "TorchEstimator", "Updater"]

_Optimizer = Optimizer | functools.partial[Optimizer] | Callable[..., Any]
_Schedule = schedules.Warmup | schedules.Cosine | schedules.Exponential | schedules.Piecewise
_Scheduler = LRScheduler | functools.partial[LRScheduler] | Callable[..., LRScheduler] | _Schedule | None

_PRECISIONS = {None: None, "bfloat16": torch.bfloat16, "float16": torch.float16}

_log = logging.getLogger(__name__)


class TorchEstimator(Estimator):
    """An Estimator whose `build` returns an `nn.Module`. The other methods get it as `variables`, and tensors.

    Args:
        optimizer: A torch optimizer, or a function from the module's parameters to one. Adam by default. Several,
            each with parameters of its own, go in a list.
        scheduler: A torch scheduler, a function from the optimizer to one, or one of `estimator.schedules`. For
            several optimizers, a function or a schedule serves each, or a list has one for each.
        scheduler_interval: Whether the scheduler moves on with every "step" or every "epoch". One that is usually
            counted in epochs needs it: StepLR, MultiStepLR, ExponentialLR, MultiplicativeLR,
            CosineAnnealingWarmRestarts, and CosineAnnealingLR in a run known to be longer than twice its `T_max`.
            Others move with every step.
        device: "cpu", "cuda", "cuda:N" or "mps". By default, a CUDA GPU if there is one: in a cluster, the worker's.
        autocast: The type for mixed precision. "float16" comes with loss scaling.
        compile: Whether training goes through `torch.compile`, or the name of a back end for it.
        save_frozen: With False, checkpoints hold a checksum in place of each parameter that has never been trained,
            which must then come from `build` and any warm start again. It can be switched in mid-run. By default, a
            warning suggests False if over half of a model of 50 MB or more is frozen. True keeps them without that
            warning.
        fsdp: Shards parameters, gradients and optimizer state over the workers, with the FSDP2 of torch 2.13 or
            later. See `fsdp_blocks`.
        **options: Those of Estimator.

    Attributes:
        graph: Holds the live module, and has `place` to make tensors of a batch.
    """

    _graph_type = TorchGraph
    graph: TorchGraph
    training_only_settings = (*Estimator.training_only_settings, "device", "compile", "save_frozen", "fsdp")

    def __init__(
        self,
        model_dir: PathArg | None = None,
        config: RunConfig | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        optimizer: _Optimizer | Sequence[_Optimizer] | None = None,
        scheduler: _Scheduler | Sequence[_Scheduler] = None,
        device: str | torch.device | None = None,
        autocast: Literal["bfloat16", "float16"] | None = None,
        compile: bool | str = False,
        save_frozen: bool | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        fsdp: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(fsdp, bool):
            raise ConfigError(f"fsdp must be True or False, not {fsdp!r}.", argument="fsdp")
        self.fsdp = fsdp
        if fsdp:
            from estimator.backends.torch.fsdp import graph, root  # FSDP is slow to import.

            root.check_torch()
            self._graph_type = graph.ShardedGraph
        super().__init__(model_dir, config, params, **options)
        if autocast not in _PRECISIONS:
            raise ConfigError(f"autocast must be 'bfloat16', 'float16' or None, not {autocast!r}.", argument="autocast")
        if type(self).gradients is not Estimator.gradients:
            raise ConfigError(f"{type(self).__name__} defines `gradients`, but torch derives them. Remove it.")
        if scheduler_interval not in ("step", "epoch", None):
            raise ConfigError(
                f"scheduler_interval must be 'step' or 'epoch', not {scheduler_interval!r}.",
                argument="scheduler_interval",
            )
        self.scheduler_interval = scheduler_interval
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.autocast = autocast
        self.compile = compile
        self.graph.device = choose_device(device, self.config.cluster)
        self.graph.precision = _PRECISIONS[autocast]
        if not isinstance(save_frozen, bool | None):
            raise ConfigError(f"save_frozen must be True or False, not {save_frozen!r}.", argument="save_frozen")
        self.save_frozen = save_frozen
        self.fixed_settings = {"autocast": autocast, "save_frozen": save_frozen, "fsdp": fsdp}
        if fsdp:
            combinations.check(self.options_in_use())
            vars(self.graph).update(cluster=self.config.cluster, choose_blocks=self.fsdp_blocks)
        suggests = save_frozen is None and self.config.is_chief and not fsdp
        self.graph.frozen = FrozenParameters(omits=save_frozen is False, suggests=suggests)

    def get_module(self, checkpoint_path: PathArg | None = None) -> torch.nn.Module:
        """Returns a module from `build`, in eval mode, with the weights that `evaluate` would use.

        With `ema_decay` they are the average. If `build` reuses one module, it is that one which is filled, but not
        during `fit`. `build` gets zeros shaped like the run's first batch.
        """
        return load_module(self, checkpoint_path)

    def make_optimizer(self, module: torch.nn.Module) -> _Optimizer | Sequence[_Optimizer]:
        """Returns the `optimizer` argument. Override it for parameter groups, or for a list of optimizers."""
        if self.optimizer is not None:
            return self.optimizer
        keras_layers.refuse_compiled(module)
        return torch.optim.Adam

    def train_step(
        self, module: torch.nn.Module, optimizers: list[Optimizer], features: Any, labels: Any, context: Context
    ) -> Mapping[str, Any]:
        """Define it to write the update by hand, as for a GAN. It returns a dict of outputs, with "loss".

        `optimizers` is a list of those from `make_optimizer`. Call `zero_grad`, `backward` and `step` as in any torch
        loop. Mixed precision, clipping, schedulers and the average over several workers are applied for you. To step a
        scheduler yourself, make it in `make_optimizer`, under another name than `self.scheduler`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define train_step.")

    def fsdp_blocks(self, module: torch.nn.Module) -> Sequence[torch.nn.Module]:
        """Returns the parts of the module that `fsdp` gathers one at a time. The rest is gathered for a whole step.

        By default they are the layers that a Sequential, ModuleList or ModuleDict has several of. Every worker must
        call the same blocks in the same order, and no code outside a block may read its parameters.
        """
        if inherits(self, Estimator, "penalty"):
            return repeated_blocks(module)
        _log.warning(
            "%s has a penalty, which may read any parameter, so fsdp gathers the whole module for each step. "
            "To save that memory, have fsdp_blocks return the blocks that the penalty does not read.",
            type(self).__name__,
        )
        return []

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        check_devices(self.graph.device, distribution)
        return GradientStep(dataset_fn, distribution, self.make_update(distribution), self.accumulate_steps)

    def make_update(self, distribution: Distribution) -> TorchUpdate:
        updater = self.make_updater()
        reseed = not inherits(self, Estimator, "transform")
        if not inherits(self, TorchEstimator, "train_step"):
            from estimator.backends.torch.manual import ManualUpdate

            train_step = CheckedTrainStep(self, updater.optimizers)
            return ManualUpdate(self.graph, train_step, updater, distribution, reseed=reseed)

        keras_layers.refuse_own_training(self.graph.variables, self)
        update_type: Any = ParallelTorchUpdate if distribution.num_replicas > 1 else TorchUpdate
        if isinstance(distribution, VirtualWorkers):
            update_type = VirtualTorchUpdate
        elif self.graph.is_sharded:
            from estimator.backends.torch.fsdp.step import ShardedUpdate

            update_type = ShardedUpdate
        objective: Callable[..., Any] = self.objective
        backend = "inductor" if self.compile is True else self.compile
        if backend and self.graph.deterministic:
            objective = compiled_by_shape(objective, backend, self.graph.first_shapes)
        elif backend:
            objective = torch.compile(objective, backend=backend)
        if not inherits(self, Estimator, "objective"):
            is_pooled = self.accumulate_steps > 1 or update_type is not TorchUpdate
            objective = tokens.for_training(objective, counts=is_pooled and self.graph.counts_tokens)
        objective = self.graph.with_layer_losses(objective)
        return update_type(
            self.graph, objective, updater, distribution, accumulate_steps=self.accumulate_steps, reseed=reseed
        )

    def make_updater(self) -> Updater:
        self._refuse_unused_optimizer()
        module = self.graph.variables
        updater_type: Any = Updater
        if self.graph.is_sharded:
            from estimator.backends.torch.fsdp.step import ShardedUpdater

            updater_type = ShardedUpdater
        updater = updater_type(
            module,
            self.make_optimizer(module),
            self.scheduler,
            gradient_clip_norm=self.gradient_clip_norm,
            loss_scaling=self.autocast == "float16",
        )
        if self.scheduler is None and self.optimizer is None:
            for optimizer in updater.optimizers:
                refuse_idle(optimizer, self)
        if not self.graph.steps_done:
            updater.refuse_extra_calls(self)
        updater.count_in(self.scheduler_interval or self.graph.defaults.get("scheduler_interval"))
        return updater

    def options_in_use(self) -> set[str]:
        options = {
            combinations.MANUAL_UPDATE: not inherits(self, TorchEstimator, "train_step"),
            "autocast": self.autocast,
            "compile": self.compile,
            "fsdp": self.fsdp,
            "save_frozen=False": self.save_frozen is False,
            "scheduler": self.scheduler is not None,
            "scheduler_interval": self.scheduler_interval,
        }
        return super().options_in_use() | {name for name, is_used in options.items() if is_used}

    def __sklearn_clone__(self) -> Estimator:
        return self.untrained_copy()  # scikit-learn's own way would deep-copy the user's module.

    def _refuse_unused_optimizer(self) -> None:
        author = next(each for each in type(self).mro() if "make_optimizer" in vars(each))
        if self.optimizer is None or not kinds.is_users(author):
            return
        if names_read_by_user(type(self).mro()).isdisjoint({"optimizer", "make_optimizer"}):
            raise ConfigError(
                f"{type(self).__name__}.make_optimizer makes its own optimizer and never reads self.optimizer, so that "
                "argument would have no effect. Remove it, or use it there, as in self.optimizer(parameters).",
                argument="optimizer",
            )
