"""LightningEstimator, which trains an unaltered LightningModule."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from estimator.data import InputFn, as_input_fn
from estimator.data.containers import is_loader
from estimator.data.loaders import LoaderInput
from estimator.distribute import Distribution, connect
from estimator.errors import ConfigError, check_count, needs_extra
from estimator.estimator import Estimator
from estimator.inference.weights import Weights
from estimator.model import generators
from estimator.model.context import Context, Objective
from estimator.model.feed import Feed
from estimator.model.protocol import inherits
from estimator.model.step import Step
from estimator.run import curves
from estimator.run.setup.changes import FIT, INPUT
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from estimator.training.replay.replayer import Replayer, check_replayable, recorded_setup
from estimator.training.replay.result import Replay
from estimator.training.request import FitRequest
from monitors import ValidationMonitor
from monitors.validation import validators

with needs_extra("lightning"):
    import torch

    from estimator.backends.torch import TorchEstimator
    from estimator.backends.torch.devices import check_devices
    from estimator.integrations.lightning import batches, data, inference, limits
    from estimator.integrations.lightning.data import DataInput, DataSource
    from estimator.integrations.lightning.driver import Driver
    from estimator.integrations.lightning.inspection import check_module, overrides, takes
    from estimator.integrations.lightning.monitor import LightningHooks
    from estimator.integrations.lightning.trainer import Plan
    from estimator.integrations.lightning.training import LightningStep, LightningUpdate

__all__ = ["LightningEstimator"]

_REFUSED_OPTIONS = {
    "optimizer": "configure_optimizers makes it",
    "scheduler": "configure_optimizers makes it",
    "scheduler_interval": "configure_optimizers gives it, as 'interval'",
    "weight_column_name": "training_step computes the loss",
    "params": "the module has its own hparams",
    "compile": "its steps call the trainer. Call compile() on the networks inside it",
    "fsdp": "it steps its own optimizer",
}

_inference_plan: contextvars.ContextVar[Plan | None] = contextvars.ContextVar("plan", default=None)


class LightningEstimator(TorchEstimator):
    """Trains a LightningModule as Lightning's Trainer would, through its own steps and hooks.

    `fit` and `replay` take a LightningDataModule, a DataLoader, or a training and a validation DataLoader. With none,
    the module's own loaders serve. Validation runs after each epoch, unless a ValidationMonitor without a name says
    otherwise. A hook or an attribute of `trainer` that is not supported is refused by name.

    Args:
        module: The LightningModule, or a function that makes it. A function runs under the run's seed, which so
            decides the first weights too.
        **options: Those of TorchEstimator that the module does not settle itself: `accumulate_steps`,
            `gradient_clip_norm`, `autocast`, `ema_decay`, `warm_start_from`, `device` and `save_frozen`.
    """

    item_as_batch = staticmethod(batches.as_batch)
    builds_from_batch = False
    adds_validator = True
    live_update: LightningUpdate | None = None  # That of the `fit` or replay under way.
    _plan: Plan | None = None  # Likewise.
    _made_sample: Any = None

    def __init__(
        self,
        module: torch.nn.Module | functools.partial[torch.nn.Module] | Callable[[], torch.nn.Module],
        model_dir: PathArg | None = None,
        config: RunConfig | None = None,
        **options: Any,
    ) -> None:
        if isinstance(module, torch.nn.Module) or not callable(module):
            check_module(module)
        for name, reason in _REFUSED_OPTIONS.items():
            if options.get(name):
                raise ConfigError(f"A LightningModule takes no {name}: {reason}.", argument=name)
        super().__init__(model_dir, config, **options)
        if self.config.virtual_workers:
            raise ConfigError(
                "A LightningModule cannot go with virtual_workers: they take turns, and each would see what the "
                "last one's hooks have changed. Remove virtual_workers.",
                argument="virtual_workers",
            )
        self.module = module

    # The mathematics.

    def build(self, features: Any, context: Context) -> torch.nn.Module:
        module = self._made()
        plan = self._plan or _inference_plan.get() or Plan("predict")
        workers = self._workers() if plan is self._plan else None
        Driver(self, module, plan.stage, plan, workers).set_up(plan.stage)
        return module

    def forward(self, module: Any, features: Any, context: Context) -> dict[str, Any]:
        """Serves an export's single batches."""
        driver = Driver(self, module, "predict", Plan("predict"))
        driver.epoch = context.epoch
        driver.global_step = context.step
        with driver.attached():
            return inference.predict_batch(driver, self.graph, (features, None), 0)

    def objective(self, module: Any, features: Any, labels: Any, context: Context) -> Objective:
        """Gives a replay the loss of single examples. In `fit`, where no step may run out of turn, it gives NaN."""
        if self.fit_session:
            return Objective(math.nan)
        if not (self.live_update and module.automatic_optimization):
            raise NotImplementedError("Only training_step knows the loss, and it makes an update too.")
        driver = self.live_update.driver
        with driver.attached():
            arguments = driver.take((features, labels)), driver.batch_index
            loss = module.training_step(*arguments[: 2 if takes(module.training_step, 2) else 1])
        if loss is None:
            raise NotImplementedError("training_step has passed over this batch.")
        return Objective(loss["loss"] if isinstance(loss, Mapping) else loss, weight=1)

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        check_devices(self.graph.device, distribution)
        driver = Driver(self, self.graph.variables, "fit", self._plan or Plan(), distribution)
        driver.is_replay = self.fitting_thread is None
        update = LightningUpdate(driver, distribution, reseed=not inherits(self, Estimator, "transform"))
        if driver.is_replay:
            recorded = curves.scalars(self.stored_run.path / "eval") if distribution.is_chief else {}
            update.revalidate = functools.partial(self._revalidate, driver, distribution.broadcast(recorded))
        self.live_update = update
        return LightningStep(dataset_fn, update)

    # Running the model. Each method is Estimator's, with a data module's loader found first.

    def fit(self, x: Any = None, y: Any = None, input_fn: InputFn | None = None, **options: Any) -> Any:
        with self._training():
            return super().fit(*self._training_input(x, y, input_fn), **options)

    def partial_fit(self, x: Any = None, y: Any = None, input_fn: InputFn | None = None, **options: Any) -> Any:
        with self._training():
            return super().partial_fit(*self._training_input(x, y, input_fn), **options)

    def replay(
        self,
        step: int,
        x: Any = None,
        y: Any = None,
        input_fn: InputFn | None = None,
        *,
        batch_size: int | None = None,
        num_epochs: int | None = None,
    ) -> Replay:
        check_count("step", step)
        model: Estimator = self
        check_replayable(model)
        workers = connect(self.config.cluster)
        with workers.together():
            recorded = workers.broadcast(recorded_setup(self.stored_run, step).settings if workers.is_chief else None)
        assert recorded is not None
        epochs = recorded.get(INPUT, {}).get("num_epochs", recorded[FIT]["num_epochs"])
        max_steps = recorded[FIT]["max_steps"]
        request = FitRequest.of(
            *self._training_input(x, y, input_fn),
            batch_size,
            max_steps=None if max_steps == "None" else int(max_steps),
            num_epochs=num_epochs or (None if epochs == "None" else int(epochs)),
        )
        with self._training():
            request = self.complete_request(request)
            return Replayer(model).replay(step, request.input_fn, request.passes)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: InputFn | None = None,
        *,
        stage: Literal["validate", "test"] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Returns what the module logs by epoch, and as `loss` the value that is named such as "val_loss".

        `stage` chooses between `validation_step` and `test_step`. By default a data module is tested if it and the
        module are made for that, and all else is validated. The other arguments are those of `Estimator.evaluate`.
        """
        if stage not in ("validate", "test", None):
            raise ConfigError(f"stage must be 'validate' or 'test', not {stage!r}.", argument="stage")
        source = self._source(x, input_fn)
        if not stage:
            can_test = overrides(self._sample, "test_step") and not self.fit_session
            has_test_data = source is not None and data.has_loader(source, "test")
            stage = (
                "test" if can_test and (has_test_data or not overrides(self._sample, "validation_step")) else "validate"
            )
        with self._inferring(stage, source, x) as loader:
            return super().evaluate(*((x, y, input_fn) if source is None else (None, y, loader)), **options)

    def predict(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        """Yields what `predict_step` returns, or else `forward`. A bare tensor is named "predictions"."""
        source = self._source(x, input_fn)
        with self._inferring("predict", source, x) as loader:
            return super().predict(*((x, input_fn) if source is None else (None, loader)), **options)

    # For the rest of this package.

    def complete_request(self, request: FitRequest) -> FitRequest:
        """Takes the loaders out of a data module, adds its validation, and notes the limits that the module reads."""
        plan = self._plan = Plan(request=request)
        given = request.input_fn
        if isinstance(given, DataInput):
            if given.held_out is None:
                plan.request = dataclasses.replace(request, input_fn=LoaderInput(iter(())))  # Its length is unknown.
                stages = ["fit", "validate"] if overrides(self._sample, "validation_step") else ["fit"]
                has_validators = bool(validators(request.monitors))
                data.open_source(self, given.source, stages, self._workers(), plan, has_validators=has_validators)
            else:
                plan.loaders = {"fit": given.source, "validate": given.held_out}
            request = dataclasses.replace(request, input_fn=LoaderInput(plan.loaders["fit"]))
        elif isinstance(given, LoaderInput):
            plan.loaders["fit"] = given.loader

        monitors = list(request.monitors)
        if "validate" in plan.loaders and None not in validators(monitors):
            monitors.append(ValidationMonitor(input_fn=_as_input(plan.loaders["validate"]), every_n_epochs=1))
        for validator in validators(monitors).values():
            self._prepare_validator(validator, plan)
        plan.request = request

        deciding = data.code_of_hooks(plan.datamodule) | self._deciding_limits(plan)
        return dataclasses.replace(request, monitors=[*monitors, LightningHooks(monitors)], deciding=deciding)

    def make_predictor(self, held: Weights) -> inference.LightningPredictor:
        return inference.LightningPredictor(self, held)

    def load_predictor(self, *args: Any, **kwargs: Any) -> Any:
        predictor: Any = super().load_predictor(*args, **kwargs)
        plan = _inference_plan.get()
        return dataclasses.replace(predictor, plan=plan) if plan else predictor

    def _made(self) -> Any:
        return self.module if isinstance(self.module, torch.nn.Module) else check_module(self.module())

    @property
    def _sample(self) -> Any:
        """The module, or else one that is made only to be looked at, as batches come before `build`."""
        if self._made_sample is None:
            with generators.kept(()):
                generators.seed(generators.seed_for("sample"), ())
                self._made_sample = self._made()
        return self._made_sample

    def _workers(self) -> Distribution:
        return connect(self.config.cluster) if self.config.task_type != "evaluator" else Distribution()

    def _source(self, x: Any, input_fn: Any) -> Any:
        """Returns the data module or the module that is to give the loader, or None if there is other data."""
        if x is None and input_fn is None:
            return self._sample
        given = input_fn if x is None else x
        if isinstance(given, DataInput):
            return given.source
        return given if isinstance(given, DataSource) else None

    def _training_input(self, x: Any, y: Any, input_fn: Any) -> tuple[Any, Any, Any]:
        if is_loader(x) and is_loader(y):
            if not overrides(self._sample, "validation_step"):
                raise ConfigError(
                    f"There is a validation loader, but {type(self._sample).__name__} has no validation_step."
                )
            return None, None, DataInput(x, held_out=y)
        if (source := self._source(x, input_fn)) is not None:
            return None, y, DataInput(source)
        data.single(x, "fit")  # Which refuses several loaders.
        return x, y, input_fn

    def _deciding_limits(self, plan: Plan) -> dict[str, Any]:
        read = limits.read_by(type(self._sample), type(plan.datamodule))
        today = {name: value for name, value in plan.limits(self.accumulate_steps).items() if name in read}
        idle: list[str] = []
        if today and self.config.on_change != "continue":
            workers = self._workers()
            idle = workers.broadcast(limits.changed_but_unread(self.stored_run, today) if workers.is_chief else [])
        return {limits.as_setting(name): value for name, value in today.items() if name not in idle}

    def _prepare_validator(self, validator: ValidationMonitor, plan: Plan) -> None:
        """A run reads its validators' data by itself too, so a data module gives way to its loader."""
        inference.refuse_metrics(validator.metrics)
        if (source := self._source(validator.x, validator.input_fn)) is not None:
            own = Plan("validate")
            data.open_source(self, source, ["validate"], Distribution(), own)
            validator.x = None
            validator.input_fn = _as_input(own.loaders["validate"])
        if validator.name is None:
            plan.validation = validator.evaluation_arguments()
            given = validator.x if validator.input_fn is None else getattr(validator.input_fn, "loader", None)
            if is_loader(given):
                plan.loaders["validate"] = given

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        try:
            yield
            if plan := self._plan:
                Driver(self, self.graph.variables if self.live_update else torch.nn.Module(), "fit", plan).tear_down()
        finally:
            self._plan = None
            self.live_update = None

    @contextlib.contextmanager
    def _inferring(self, stage: str, source: Any, given: Any) -> Iterator[InputFn | None]:
        """Yields the source's loader. A Predictor that is loaded meanwhile is for this stage and this data."""
        plan = Plan(stage, loaders={stage: given} if is_loader(given) else {})
        if source is not None:
            data.open_source(self, source, [stage], Distribution(), plan)
        token = _inference_plan.set(plan)
        try:
            yield None if source is None else _as_input(plan.loaders[stage])
        finally:
            _inference_plan.reset(token)

    def _revalidate(self, driver: Driver, recorded: Mapping[str, Mapping[int, float]]) -> dict[str, float]:
        """Repeats a validation for what its hooks change, if the data is at hand. Returns its recorded results."""
        graph = self.graph
        if (given := driver.plan.validation) and self.ema_decay is None:  # A replay keeps no average.
            source = as_input_fn(
                given["x"], given["y"], given["input_fn"], batch_size=given["batch_size"], training=False
            )
            feed = Feed(
                source,
                seed=0,
                transform=self.transform,
                before_fetch=graph.before_evaluation_fetch,
                distribution=driver.workers,
                as_batch=self.item_as_batch,
            )
            with graph.own_generators(), graph.evaluating(), contextlib.closing(feed):
                own = feed.own_batches(given["steps"] or None)
                inference.evaluate(driver.for_evaluation("validate", driver.workers), graph, own)
        return {name: curve[graph.steps_done] for name, curve in recorded.items() if graph.steps_done in curve}


def _as_input(loader: Any) -> InputFn:
    return LoaderInput(loader) if is_loader(loader) else lambda: loader
