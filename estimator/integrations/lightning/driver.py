"""Calls a LightningModule's hooks, with a stand-in for the trainer attached to it for as long as they run."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from estimator.backends.torch.graph import TorchGraph
from estimator.data import Batch
from estimator.distribute import Distribution
from estimator.integrations.lightning import batches
from estimator.integrations.lightning.inspection import base_of, overrides
from estimator.integrations.lightning.logbook import Logbook
from estimator.integrations.lightning.trainer import Plan, Trainer
from estimator.metrics.torch_metric import is_torchmetrics

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_ABSENT = object()
_EVER = "ever"  # Among the stages that are set up. No teardown takes it away.

_stages_set_up: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class Driver:
    """Drives a module through training, or through one pass of another stage. Its attributes are what `trainer` shows.

    Args:
        model: The LightningEstimator.
        module: An empty `nn.Module` serves while only the data is being set up.
        stage: "fit", "validate", "test" or "predict".
    """

    def __init__(self, model: Any, module: Any, stage: str, plan: Plan, workers: Distribution | None = None) -> None:
        self.model = model
        self.graph: TorchGraph = model.graph
        self.module = module
        self.stage = stage
        self.plan = plan
        self.workers = workers or Distribution()
        self.epoch = 0
        self.global_step = 0
        self.batch_index = 0
        self.should_stop = False
        self.is_replay = False
        self.limits_read: dict[str, int] = {}
        self.optimization: Any = None  # Once `configure_optimizers` has been called.
        self.logbook = Logbook(module, self.workers)
        self.trainer = Trainer(self)
        self._hooks: dict[str, Callable[..., Any] | None] = {}
        self._loans = self._find_loans()
        self._transfers = list(self._find_transfers())

    def for_evaluation(self, stage: str, workers: Distribution) -> "Driver":
        """Returns a driver that is at the same point of training, with totals of its own."""
        other = Driver(self.model, self.module, stage, self.plan, workers)
        for name in ("epoch", "global_step", "is_replay", "limits_read", "optimization"):
            setattr(other, name, getattr(self, name))
        other.logbook.latest = dict(self.logbook.latest)
        return other

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Between two such blocks the module is as the user made it, so nothing of ours is saved or copied with it."""
        found = [attributes.get(name, _ABSENT) for attributes, name, _ in self._loans]
        for attributes, name, value in self._loans:
            attributes[name] = value
        try:
            yield
        finally:
            for (attributes, name, _), value in zip(self._loans, found, strict=True):
                if value is _ABSENT:
                    del attributes[name]
                else:
                    attributes[name] = value

    def call(self, hook: str, *arguments: Any) -> Any:
        """Calls a hook, if the module has its own version of it."""
        method = self.own(hook)
        return method(*arguments) if method else None

    def own(self, hook: str) -> Callable[..., Any] | None:
        if hook not in self._hooks:
            self._hooks[hook] = getattr(self.module, hook) if overrides(self.module, hook) else None
        return self._hooks[hook]

    def take(self, batch: Batch) -> Any:
        """Returns a batch as the module's steps get it, and has what they log count by its size."""
        item = batches.as_item(batch, self.graph)
        for transfer in self._transfers:
            item = transfer(item)
        self.logbook.weight = batches.size_of(item) or 1
        return item

    def set_up(self, stage: str) -> None:
        """Calls `setup` once for each stage. If it makes the layers anew, they keep their weights."""
        done = _stages_set_up.setdefault(self.module, set())
        if stage in done:
            return
        with self.attached(), self.keeping_weights(bool(done and self.own("setup"))):
            self.call("setup", stage)
            self.call("configure_model")
        done.update([stage, _EVER])
        self._loans = self._find_loans()

    def tear_down(self) -> None:
        with self.attached():
            if self.plan.datamodule is not None:
                self.plan.datamodule.teardown(self.stage)
            if self.own("teardown"):
                self.call("teardown", self.stage)
                _stages_set_up.get(self.module, set()).discard(self.stage)

    @contextlib.contextmanager
    def keeping_weights(self, is_needed: bool) -> Iterator[None]:
        weights = copy.deepcopy(self.module.state_dict()) if is_needed else None
        yield
        if weights:
            self.module.to(self.graph.device).load_state_dict(weights, strict=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Driver":
        return self  # A hook may copy the module, as for a target network.

    def _log(self, *arguments: Any, **options: Any) -> None:
        self.logbook.log(*arguments, **options)

    def _find_loans(self) -> list[tuple[dict[str, Any], str, Any]]:
        """Returns the attributes that `attached` sets, each with its owner's `vars`."""
        loans: list[tuple[dict[str, Any], str, Any]] = []
        if self.plan.datamodule is not None:
            loans.append((vars(self.plan.datamodule), "trainer", self.trainer))
        is_cluster = torch.distributed.is_available() and torch.distributed.is_initialized()
        for part in self.module.modules():
            if base_of(type(part)):
                loans += [(vars(part), name, value) for name, value in self._loans_to(part).items()]
            elif is_cluster and is_torchmetrics(part, "Metric"):  # It would wait for tasks that take no part.
                group = getattr(self.workers, "group", None)
                loans.append((vars(part), "distributed_available_fn", lambda: self.workers.num_replicas > 1))
                loans.append((vars(part), "process_group", group and group.workers))
        return loans

    def _loans_to(self, part: Any) -> dict[str, Any]:
        """A module's own `log` calls Lightning's, which checks the call and hands it to the trainer's results."""
        method = type(part).log
        if method is getattr(base_of(type(part)), "log", None) or not callable(method):
            return {"_trainer": self.trainer, "log": self._log}

        def log(*arguments: Any, **options: Any) -> Any:
            hook = "training_step" if self.logbook.is_training_batch else "validation_step"  # For its defaults.
            vars(part)["_current_fx_name"] = hook
            return method(part, *arguments, **options)

        return {"_trainer": self.trainer, "log": log, "_current_fx_name": None, "_metric_attributes": None}

    def _find_transfers(self) -> Iterator[Callable[[Any], Any]]:
        """A data module's version of one of these hooks comes before the module's."""
        owners = [each for each in (self.plan.datamodule, self.module) if each is not None]
        for hook in TRANSFER_HOOKS:
            method = next((getattr(each, hook) for each in owners if overrides(each, hook)), None)
            arguments: tuple[Any, ...] = (0,)
            if hook == "transfer_batch_to_device":
                arguments = (self.graph.device, 0)
                if not method and self.graph.device.type != "cpu":
                    method = getattr(self.module, hook, None)
            if method:
                yield lambda item, method=method, arguments=arguments: method(item, *arguments)  # type: ignore[misc]
