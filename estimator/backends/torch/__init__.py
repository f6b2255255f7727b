"""TorchEstimator, and the parts that a Step of your own can use."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

from estimator.core.model import inherits
from estimator.core.step import Step
from estimator.core.update import GradientStep
from estimator.distribute import Distribution
from estimator.errors import ConfigError, needs_extra
from estimator.estimator import Estimator, untrained_copy
from estimator.run_config import RunConfig, cluster_of
from estimator.storage import PathArg

with needs_extra("torch"):
    import torch
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

    from estimator.backends.torch.convert import Outputs
    from estimator.backends.torch.devices import check_devices, choose_device
    from estimator.backends.torch.graph import TorchGraph
    from estimator.backends.torch.optimizer import FullUpdater, Updater
    from estimator.backends.torch.parallel import ParallelTorchUpdate
    from estimator.backends.torch.step import TorchUpdate

__all__ = ["Outputs", "TorchEstimator", "Updater"]

_PRECISIONS = {None: None, "bfloat16": torch.bfloat16, "float16": torch.float16}


class TorchEstimator(Estimator):
    """An Estimator whose `build` returns an `nn.Module`. The other methods get it as `variables`, and tensors.

    Args:
        optimizer: A torch optimizer, or a function from the module's parameters to one. Adam by default.
        scheduler: A torch scheduler, or a function from the optimizer to one. It moves on with every step.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one: in a cluster, this worker's own.
        autocast: The type for mixed precision. "float16" comes with loss scaling.
        compile: Whether training goes through `torch.compile`, or the name of a back end for it.
        **options: Those of Estimator.
    """

    _graph_type = TorchGraph
    graph: TorchGraph

    def __init__(
        self,
        model_dir: PathArg | None = None,
        config: RunConfig | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        optimizer: Optimizer | functools.partial[Optimizer] | Callable[..., Optimizer] | None = None,
        scheduler: LRScheduler | functools.partial[LRScheduler] | Callable[..., LRScheduler] | None = None,
        device: str | torch.device | None = None,
        autocast: Literal["bfloat16", "float16"] | None = None,
        compile: bool | str = False,
        **options: Any,
    ) -> None:
        super().__init__(model_dir, config, params, **options)
        if autocast not in _PRECISIONS:
            raise ConfigError(f"autocast must be 'bfloat16', 'float16' or None, not {autocast!r}.")
        if type(self).gradients is not Estimator.gradients:
            raise ConfigError(f"{type(self).__name__} defines `gradients`, but torch derives them. Remove it.")
        self.optimizer, self.scheduler, self.autocast, self.compile = optimizer, scheduler, autocast, compile
        self.graph.device, self.graph.precision = choose_device(device, cluster_of(self.config)), _PRECISIONS[autocast]

    def make_optimizer(self, module: torch.nn.Module) -> Optimizer | Callable[..., Optimizer]:
        """Returns the `optimizer` argument. Override it to give parts of the module settings of their own."""
        return self.optimizer or torch.optim.Adam

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        check_devices(self.graph.device, distribution)
        module, objective = self.graph.variables, self.objective
        updater = FullUpdater(
            module,
            self.make_optimizer(module),
            self.scheduler,
            gradient_clip_norm=self.gradient_clip_norm,
            loss_scaling=self.autocast == "float16",
        )
        if self.compile:
            objective = torch.compile(objective, backend="inductor" if self.compile is True else self.compile)
        update_type = ParallelTorchUpdate if distribution.num_replicas > 1 else TorchUpdate
        options: Any = {"accumulate_steps": self.accumulate_steps, "reseed": not inherits(self, Estimator, "transform")}
        update = update_type(self.graph, objective, updater, distribution, **options)
        return GradientStep(dataset_fn, distribution, update, self.accumulate_steps)

    def __sklearn_clone__(self) -> Estimator:
        return untrained_copy(self)  # scikit-learn's own way would deep-copy the user's module.
