"""What a LightningModule finds as `self.trainer`. Any attribute that is not here is refused by name."""

import dataclasses
import math
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from estimator.backends.torch.convert import to_array, to_tensor
from estimator.errors import ConfigError, DataError
from estimator.integrations.epochs import epoch_length, planned_steps
from estimator.integrations.lightning.inspection import import_for, not_honoured
from estimator.integrations.lightning.logger import Logger, StandIn
from estimator.training.request import FitRequest

_PRECISIONS = {None: "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}


@dataclasses.dataclass
class Plan:
    """The data and the limits of one call.

    Attributes:
        loaders: Those that have been made so far, by stage.
        request: That of the whole run, once its input is known.
        validation: The arguments with which training is validated, as for `evaluate`.
    """

    stage: str = "fit"
    datamodule: Any = None
    loaders: dict[str, Any] = dataclasses.field(default_factory=dict)
    request: FitRequest | None = None
    validation: Mapping[str, Any] | None = None

    def limits(self, accumulate_steps: int) -> dict[str, int | None]:
        """Returns the trainer's limits by name. As in Lightning, one that was not given is -1. None is unknown."""
        request = self.request
        if request is None or request.steps is not None:
            return {}
        is_open_ended = request.has_limit or request.repeats_itself
        return {
            "max_epochs": request.num_epochs or (-1 if is_open_ended else 1),
            "max_steps": -1 if request.max_steps is None else request.max_steps,
            "estimated_stepping_batches": planned_steps(request, accumulate_steps),
        }


class Trainer(StandIn):
    shown_as = "trainer"
    cure = "docs/from-lightning.md lists what it has."

    barebones = False
    callbacks = checkpoint_callbacks = early_stopping_callbacks = ()
    checkpoint_callback = early_stopping_callback = progress_bar_callback = None
    ckpt_path = gradient_clip_algorithm = min_epochs = min_steps = None
    fast_dev_run = sanity_checking = False
    limit_train_batches = limit_val_batches = limit_test_batches = 1.0
    num_sanity_val_steps = 0

    def __init__(self, driver: Any) -> None:
        strategy = Strategy(driver)
        vars(self).update(_driver=driver, strategy=strategy, precision_plugin=strategy, logger=Logger(driver))

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "should_stop" or not (self._driver.optimization and self.training):
            raise not_honoured(f"setting trainer.{name}", "Only should_stop can be set, and only by a training hook.")
        self._driver.should_stop = bool(value)

    # Progress.

    current_epoch = property(lambda self: self._driver.epoch)
    global_step = property(lambda self: self._driver.global_step)
    should_stop = property(lambda self: self._driver.should_stop)
    training = property(lambda self: self._driver.stage == "fit")
    validating = property(lambda self: self._driver.stage == "validate")
    testing = property(lambda self: self._driver.stage == "test")
    predicting = property(lambda self: self._driver.stage == "predict")
    evaluating = property(lambda self: self.validating or self.testing)
    is_last_batch = property(lambda self: self._driver.batch_index + 1 >= self.num_training_batches)

    @property
    def state(self) -> Any:
        driver = self._driver
        states = import_for(driver.plan.datamodule or driver.module, "trainer.states")
        stage = states.RunningStage("train" if self.training else driver.stage)
        function = states.TrainerFn("fit" if driver.optimization else driver.stage)
        return states.TrainerState(states.TrainerStatus.RUNNING, function, stage)

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(float(value)) for name, value in self._driver.logbook.latest.items()}

    logged_metrics = callback_metrics

    # For `LightningModule.log`, which runs only if the module has its own version that calls it.

    _accelerator_connector = types.SimpleNamespace(is_distributed=False)  # The logbook reduces every value.
    _logger_connector = types.SimpleNamespace(should_reset_tensors=lambda hook: False)

    @property
    def _results(self) -> Any:
        def log(hook: str, name: str, value: Any, sync_dist_fn: Any, **options: Any) -> None:
            self._driver.logbook.log(name, value, **options)

        return types.SimpleNamespace(log=log)

    # Limits.

    max_epochs = property(lambda self: self._limit("max_epochs"))
    max_steps = property(lambda self: self._limit("max_steps"))
    estimated_stepping_batches = property(lambda self: self._limit("estimated_stepping_batches"))

    def _limit(self, name: str) -> int:
        value = self._driver.plan.limits(self.accumulate_grad_batches).get(name)
        if value is None:
            raise ConfigError(
                f"The module reads trainer.{name}, which is not known here. It is once `fit` has its training data, "
                "and either max_steps, or num_epochs with a loader that has a length."
            )
        self._driver.limits_read[name] = value
        return value

    # Data.

    datamodule = property(lambda self: self._driver.plan.datamodule)
    train_dataloader = property(lambda self: self._driver.plan.loaders.get("fit"))
    val_dataloaders = property(lambda self: self._driver.plan.loaders.get("validate"))
    test_dataloaders = property(lambda self: self._driver.plan.loaders.get("test"))
    predict_dataloaders = property(lambda self: self._driver.plan.loaders.get("predict"))
    num_val_batches = property(lambda self: list(_lengths(self.val_dataloaders)))
    num_test_batches = property(lambda self: list(_lengths(self.test_dataloaders)))

    @property
    def num_training_batches(self) -> float:
        request = self._driver.plan.request
        return (request and epoch_length(request)) or math.inf

    # Optimization.

    accumulate_grad_batches = property(lambda self: self._driver.model.accumulate_steps)
    gradient_clip_val = property(lambda self: self._driver.model.gradient_clip_norm)
    precision = property(lambda self: _PRECISIONS[self._driver.model.autocast])
    optimizers = property(lambda self: getattr(self._driver.optimization, "optimizers", []))
    lr_scheduler_configs = property(lambda self: getattr(self._driver.optimization, "scheduler_configs", []))

    # The run.

    lightning_module = model = property(lambda self: self._driver.module)
    default_root_dir = log_dir = property(lambda self: str(self._driver.model.model_dir))
    loggers = property(lambda self: [self.logger])
    log_every_n_steps = property(lambda self: self._driver.model.config.save_summary_steps or 100)
    global_rank = local_rank = property(lambda self: self._driver.workers.rank)
    is_global_zero = property(lambda self: self._driver.workers.is_chief)
    world_size = num_devices = property(lambda self: self._driver.workers.num_replicas)
    num_nodes = 1  # So that num_devices * num_nodes is the number of workers.
    node_rank = 0


class Strategy(StandIn):
    """Also stands for the precision plugin. A LightningModule's own methods, such as `manual_backward`, end here."""

    shown_as = "trainer.strategy"
    cure = "It has all_gather, barrier, broadcast, root_device and the workers' ranks."

    def __init__(self, driver: Any) -> None:
        self._driver = driver

    lightning_module = property(lambda self: self._driver.module)
    root_device = property(lambda self: self._driver.graph.device)
    global_rank = property(lambda self: self._driver.workers.rank)
    is_global_zero = property(lambda self: self._driver.workers.is_chief)
    world_size = property(lambda self: self._driver.workers.num_replicas)
    _lightning_optimizers = property(lambda self: getattr(self._driver.optimization, "wrapped", []))

    def backward(self, loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._driver.optimization.backward(loss, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, closure: Any, **kwargs: Any) -> Any:
        return self._driver.optimization.step(optimizer, closure, **kwargs)

    def clip_gradients(self, optimizer: Any, limit: float, algorithm: Any) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        clip = torch.nn.utils.clip_grad_value_ if algorithm == "value" else torch.nn.utils.clip_grad_norm_
        if limit > 0:
            clip(parameters, limit)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if self.world_size > 1:
            raise not_honoured("trainer.strategy.reduce with several workers", "Reduce the result of all_gather.")
        return tensor

    def barrier(self, name: str | None = None) -> None:
        self._driver.workers.any(False, "reach the module's barrier")

    def broadcast(self, value: Any, src: int = 0) -> Any:
        if isinstance(value, torch.Tensor):
            return to_tensor(self.broadcast(to_array(value), src)).to(value.device)
        return self._driver.workers.gather(value)[src]

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        """As in Lightning, one process adds no axis."""
        workers = self._driver.workers
        if workers.num_replicas == 1:
            return tensor
        if len(shapes := {tuple(each) for each in workers.gather(list(tensor.shape))}) > 1:
            raise DataError(
                f"all_gather needs one shape on all the workers, but got {sorted(shapes)}. Use drop_last=True, and a "
                "batch size that the number of workers divides."
            )
        from torch.distributed.nn.functional import all_gather

        with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
            return torch.stack(all_gather(tensor.contiguous(), workers.group.workers))


def _lengths(loader: Any) -> Iterator[float]:
    if loader is not None:
        try:
            yield len(loader)
        except TypeError:
            yield math.inf
