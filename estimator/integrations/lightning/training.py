"""Training a LightningModule. Its hooks run inside the Step, as a replay runs no monitors.

The end of an epoch comes after its validation, which is a monitor's work. So in `fit` the last monitor ends the epoch,
and in a replay the next step does.
"""

import logging
import types
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch

from estimator.backends.torch.convert import map_leaves
from estimator.backends.torch.manual import ManualUpdate
from estimator.backends.torch.optimizer import Updater
from estimator.backends.torch.packing import pack, unpack
from estimator.data import Batch
from estimator.distribute import Distribution
from estimator.errors import TO_RESTART, ConfigError, VariablesChanged, listed
from estimator.integrations.epochs import EpochStep
from estimator.integrations.lightning.driver import Driver
from estimator.integrations.lightning.inspection import not_honoured, takes
from estimator.integrations.lightning.optimization import Optimization
from estimator.model.attributes.history import History
from estimator.model.context import Context, Objective
from monitors.session import BOOKKEEPING

_START_HOOKS = ("on_fit_start", "on_train_start")
_END_HOOKS = ("on_train_end", "on_fit_end")

_log = logging.getLogger(__name__)


class LightningUpdate(ManualUpdate):
    """Takes a step as Lightning's loop does, under automatic or manual optimization.

    Attributes:
        dummies: For each batch of the coming step, whether this worker is idle in it.
        revalidate: In a replay, returns the results of the validation that followed the last step.
    """

    def __init__(self, driver: Driver, distribution: Distribution, *, reseed: bool) -> None:
        model = driver.model
        module = driver.module
        self.driver = driver
        self.dummies: list[bool] = []
        self.revalidate: Callable[[], Mapping[str, Any]] | None = None
        self.keeps_gradients = not module.automatic_optimization
        self._has_started = False
        self._is_in_epoch = False
        self._next_index = 0
        self._takes_index = takes(module.training_step, 2)

        driver.graph.context(training=True)  # Puts the layers in train mode. From here on, the hooks may change that.
        with driver.attached():
            _check_for_training(driver)
            self._optimization = driver.optimization = Optimization(driver)
        clips_itself = module.automatic_optimization and driver.own("configure_gradient_clipping")
        updater = Updater(
            module,
            self._optimization.optimizers,
            gradient_clip_norm=None if clips_itself else model.gradient_clip_norm,
            loss_scaling=model.autocast == "float16",
        )
        super().__init__(driver.graph, self._run_batch, updater, distribution, reseed=reseed)

    # The step.

    def compute(self, microbatches: list[Batch], guarded: bool) -> bool:
        self._microbatches = microbatches
        with self.driver.attached():
            self._reach_epoch()
            return super().compute(microbatches, guarded)

    def skip(self) -> None:
        super().skip()
        driver = self.driver
        with driver.attached():
            self._reach_epoch()
            self._next_index += driver.model.accumulate_steps
            driver.global_step += 1 if self._optimization.is_automatic else len(self._optimization.optimizers)
            self._optimization.step_schedulers("step", self._next_index - 1, on_plateau=False)

    def _backward(self) -> tuple[torch.Tensor, dict[str, Any]]:
        losses = []
        logbook = self.driver.logbook
        logbook.is_training_batch = True
        for self._place, batch in enumerate(self._microbatches):  # noqa: B020
            if self.dummies:
                self.distribution.idle = self.dummies[self._place]
            self._batches = [batch]
            losses.append(super()._backward()[0])
        logbook.is_training_batch = False
        logbook.weight = 1
        logged = logbook.settle()
        logged.pop("loss", None)  # The step's own has that name.
        self._optimization.step_schedulers("step", self.driver.batch_index, on_plateau=True)
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean(), logged

    def _forward(self, batch: Batch, index: int) -> tuple[Objective, Context]:
        """Leaves the batch and the layers' modes as they are."""
        graph = self.graph
        context = cast(Context, types.SimpleNamespace(logged={}))
        graph.reseed(True, graph.steps_done + 1, self.distribution.rank, self._place)
        with graph.autocast():
            return self._call_user(self._module, *batch, context), context

    def _run_batch(self, module: Any, optimizers: Any, features: Any, labels: Any, context: Context) -> dict[str, Any]:
        driver = self.driver
        index = driver.batch_index = self._next_index
        self._next_index += 1
        item = driver.take((features, labels))
        if self.distribution.idle:
            driver.logbook.weight = 0
        if driver.call("on_train_batch_start", item, index) == -1:
            raise not_honoured("ending an epoch by returning -1 from on_train_batch_start", "Shorten the loader.")

        arguments = (item, index) if self._takes_index else (item,)
        self._optimization.losses = []
        if self._optimization.is_automatic:
            outputs, loss = self._optimize(arguments)
        else:
            outputs = _as_outputs(module.training_step(*arguments))
            loss = outputs.get("loss")
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                loss = sum(each.sum() for each in self._optimization.losses)
        if driver.own("on_train_batch_end"):
            driver.call("on_train_batch_end", {name: _detached(each) for name, each in outputs.items()}, item, index)
        return {"loss": loss.reshape(()) if isinstance(loss, torch.Tensor) else 0.0}

    def _optimize(self, arguments: tuple[Any, ...]) -> tuple[dict[str, Any], Any]:
        """Returns the outputs of `training_step` and its loss. Each batch counts alike, however short it is."""
        driver = self.driver
        module = driver.module
        optimization = self._optimization
        count = driver.model.accumulate_steps
        results = []

        def closure() -> torch.Tensor | None:
            with torch.enable_grad():
                returned = module.training_step(*arguments)
                outputs = _as_outputs(returned)
                loss = outputs.get("loss")
                if returned is not None and not isinstance(loss, torch.Tensor):
                    raise ConfigError(
                        f"training_step must return a loss, a dict with 'loss' or None, not {returned!r}."
                    )
                results.append((outputs, loss))
                if not self._place:
                    driver.call("on_before_zero_grad", optimization.optimizers[0])
                    module.optimizer_zero_grad(driver.epoch, driver.batch_index, optimization.optimizers[0])
                if loss is None:
                    return None
                outputs["loss"] = loss / count if count > 1 else loss
                optimization.backward(outputs["loss"])
                return outputs["loss"]

        if self._place < len(self._microbatches) - 1:
            closure()
            return results[0]
        module.optimizer_step(driver.epoch, driver.batch_index, optimization.wrapped[0], closure)
        if not results:
            raise ConfigError("Neither optimizer_step nor the optimizer's step has called the closure that it got.")
        driver.global_step += 1
        optimization.step_schedulers("step", driver.batch_index, on_plateau=False)
        return results[0]

    def find_non_finite(self, microbatches: list[Batch]) -> str | None:
        """A batch may be nested in any way, so its tensors are looked at one by one."""
        flat: list[Batch] = []
        for features, labels in microbatches:
            for name, value in features.items():
                found: list[Any] = []
                map_leaves(found.append, value)
                flat += [({name: each}, labels) for each in found if isinstance(each, torch.Tensor | np.ndarray)]
        return super().find_non_finite(flat)

    # Epochs.

    def _reach_epoch(self) -> None:
        driver = self.driver
        if self._is_in_epoch and driver.epoch == self.graph.epoch:
            return
        self.end_epoch()
        driver.epoch = self.graph.epoch
        if not self._has_started:
            self._start()
        self._is_in_epoch = True
        self._next_index = 0
        self.graph.reseed("epoch start", driver.epoch)
        driver.call("on_train_epoch_start")

    def end_epoch(self) -> dict[str, float]:
        """Returns what was logged by epoch."""
        if not self._is_in_epoch:
            return {}
        self._is_in_epoch = False
        driver = self.driver
        self.graph.reseed("epoch end", driver.epoch)
        with driver.attached():
            self._optimization.step_schedulers("epoch", driver.epoch, on_plateau=False)
            driver.logbook.sum_up()
            driver.call("on_train_epoch_end")
            results = driver.logbook.end_epoch()
            self._optimization.step_schedulers("epoch", driver.epoch, on_plateau=True)
        if "loss" in results:  # The curve of that name has every step's.
            results["loss_epoch"] = results.pop("loss")
        return results

    def note_validation(self, results: Mapping[str, Any]) -> None:
        self.driver.logbook.latest |= {name: value for name, value in results.items() if name not in BOOKKEEPING}

    def validation_end(self, loss: float) -> None:
        if self.revalidate:
            self.note_validation(self.revalidate())

    # The start and the end.

    def _start(self) -> None:
        """In a new run this is part of the first step, so that checkpoints hold whatever the hooks change."""
        self._has_started = True
        driver = self.driver
        if hooks := [each for each in _START_HOOKS if driver.own(each)]:
            names = set(self._module.state_dict())
            self.graph.reseed("training start")
            for hook in hooks:
                driver.call(hook)
            if changed := sorted(names ^ set(self._module.state_dict())):
                cure = "Make all layers in __init__, setup or configure_model."
                raise not_honoured(f"adding or removing {listed(changed)} in {' or '.join(hooks)}", cure)

    def _start_again(self) -> None:
        """The hooks may open what no checkpoint holds. All else that they change is then restored."""
        driver = self.driver
        History.of(driver.model).rewind_layers(self.graph.named_parts().values())
        with driver.attached(), driver.keeping_weights(any(map(driver.own, _START_HOOKS))):
            self._start()

    def finish(self) -> None:
        """Follows the last checkpoint, on the chief alone."""
        driver = self.driver.for_evaluation("fit", Distribution())
        if hooks := [each for each in _END_HOOKS if driver.own(each)]:
            versions = [each._version for each in self._all_parameters]  # noqa: SLF001
            with driver.attached():
                for hook in hooks:
                    driver.call(hook)
            if versions != [each._version for each in self._all_parameters]:  # noqa: SLF001
                _log.warning(
                    "%s has changed the weights after the last checkpoint, so evaluate, predict and export do not "
                    "see that. Do it in on_train_epoch_end.",
                    " or ".join(hooks),
                )

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        driver = self.driver
        added = self._added_by_hook()
        storable = {key: value for key, value in added.items() if _can_pack(value)}
        own = {
            "epoch": driver.epoch,
            "global_step": driver.global_step,
            "next_index": self._next_index,
            "is_in_epoch": self._is_in_epoch,
            "limits_read": dict(driver.limits_read),
            "logbook": driver.logbook.state_dict(),
            "schedulers": self._optimization.state_dict(),
            "of_hook": pack(storable),
            "needs_pickle": len(storable) < len(added),
            "datamodule": None,
        }
        if driver.plan.datamodule is not None:
            own["datamodule"] = _packed(driver.plan.datamodule.state_dict(), "The data module's state_dict")
        return super().state_dict() | {"lightning": own}

    def attend_save(self) -> None:
        """Lightning calls these on every worker, so they may exchange values."""
        self._added_by_hook()
        if self.driver.plan.datamodule is not None:
            self.driver.plan.datamodule.state_dict()
        super().attend_save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        driver = self.driver
        own = state["lightning"]
        self._check_limits(own["limits_read"])
        driver.epoch = own["epoch"]
        driver.global_step = own["global_step"]
        self._next_index = own["next_index"]
        self._is_in_epoch = own["is_in_epoch"]
        entries = unpack(own["of_hook"])
        if own["needs_pickle"]:  # Such as a scaler. Today's serves, and its changes are restored as attributes.
            self._start_again()  # A start hook may make it.
            self._call_load_hook(self._added_by_hook() | entries)
        else:
            self._call_load_hook(entries)
            self._start_again()
        super().load_state_dict(state)
        self._optimization.load_state_dict(own["schedulers"])
        driver.logbook.load_state_dict(own["logbook"])
        if driver.plan.datamodule is not None and (saved := unpack(own["datamodule"])):
            driver.plan.datamodule.load_state_dict(saved)

    def _call_load_hook(self, entries: dict[str, Any]) -> None:
        if self.driver.own("on_load_checkpoint"):
            with self.driver.attached():
                self.driver.call("on_load_checkpoint", _Checkpoint(self._checkpoint() | entries))

    def _checkpoint(self) -> dict[str, Any]:
        driver = self.driver
        return {
            "epoch": driver.epoch,
            "global_step": driver.global_step,
            "state_dict": self._module.state_dict(),
            "hyper_parameters": dict(driver.module.hparams),
        }

    def _added_by_hook(self) -> dict[str, Any]:
        """Returns the entries that `on_save_checkpoint` adds."""
        added = {}
        if self.driver.own("on_save_checkpoint"):
            given = self._checkpoint()
            checkpoint = _Checkpoint(given)
            with self.driver.attached():
                self.driver.call("on_save_checkpoint", checkpoint)
            added = {key: value for key, value in checkpoint.items() if key not in given}
        return added

    def _check_limits(self, read: Mapping[str, int]) -> None:
        """Catches the use of a limit that could not be seen in the code, and so is no part of the run's setup."""
        driver = self.driver
        today = driver.plan.limits(driver.model.accumulate_steps)
        changes = [
            f"trainer.{name}: {old} -> {today.get(name)}" for name, old in read.items() if today.get(name) != old
        ]
        if changes and not driver.is_replay and driver.model.config.on_change != "continue":
            raise VariablesChanged.listing("The module has computed with another limit:", changes, [TO_RESTART])
        driver.limits_read |= {name: value for name in read if (value := today.get(name)) is not None}


class LightningStep(EpochStep):
    def __init__(self, dataset_fn: Callable[[], Any], update: LightningUpdate) -> None:
        super().__init__(dataset_fn, update.distribution, update, update.driver.model.accumulate_steps)
        self._update = update

    def _next_microbatches(self) -> list[Batch]:
        """Keeps an idle worker's dummies, as the workers average the gradients of each batch."""
        taken = self._take_each(lambda _: (self.next_batch(), self.distribution.idle))
        self._update.dummies = [is_dummy for _, is_dummy in taken]
        return [batch for batch, _ in taken]


class _Checkpoint(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise not_honoured(f"checkpoint[{key!r}] in a checkpoint hook", f"It has {listed(list(self))}.")


def _check_for_training(driver: Driver) -> None:
    name = type(driver.module).__name__
    if not driver.own("training_step"):
        raise ConfigError(f"{name} has no training_step.")
    if driver.call("configure_callbacks"):
        raise not_honoured(f"the callbacks of {name}.configure_callbacks", "Give fit monitors in their place.")
    if not driver.module.automatic_optimization and driver.model.accumulate_steps > 1:
        raise ConfigError(
            f"accumulate_steps cannot go with the manual optimization of {name}, which steps its own optimizers.",
            argument="accumulate_steps",
        )


def _as_outputs(returned: Any) -> dict[str, Any]:
    if isinstance(returned, Mapping):
        return dict(returned)
    return {} if returned is None else {"loss": returned}


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _can_pack(value: Any) -> bool:
    try:
        pack(value)
    except TypeError:
        return False
    return True


def _packed(value: Any, title: str) -> Any:
    try:
        return pack(value)
    except TypeError as error:
        raise ConfigError(
            f"{title} cannot be saved without pickle: {error}. Keep to tensors, numbers and text, in dicts and lists."
        ) from None
