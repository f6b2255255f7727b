"""Estimator: the model methods that a subclass writes, and `fit`, `evaluate`, `predict` and `export` to run them."""

import contextlib
import copy
import dataclasses
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from estimator import combinations, storage
from estimator.backends.numpy.graph import NumpyGraph
from estimator.backends.numpy.step import StandardSingleLossStep
from estimator.data import Batch, InputFn, as_input_fn, count_rows, records
from estimator.data.batches import normalise
from estimator.distribute import Distribution
from estimator.errors import CheckpointError, ConfigError, check_count, check_number, check_optional_counts
from estimator.inference import evaluation, export, variables, weights
from estimator.inference.predictor import Predictor
from estimator.inference.result import Result
from estimator.metrics import Metric, TorchMetric
from estimator.model import checks, restoring, tokens
from estimator.model.context import Context, Objective
from estimator.model.fixed_settings import refuse_assigned
from estimator.model.graph import create_global_step
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import live_session
from estimator.model.step import Step
from estimator.model.warm_start import Translation
from estimator.model.warm_start.settings import WarmStartSettings, as_settings
from estimator.optimizers import Adam, ByPrefix, Optimizer
from estimator.optimizers.gradients import Gradients
from estimator.run import Outcome, Run
from estimator.run.checkpoints import exports
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.readers.base import CheckpointReader
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from estimator.training.calls import Calls
from estimator.training.evaluator import Evaluator
from estimator.training.fit import fit
from estimator.training.replay.replayer import Replayer
from estimator.training.replay.result import Replay
from estimator.training.request import FitRequest
from estimator.training.session import TrainingSession
from monitors import BaseMonitor, ProgressBar
from monitors.progress_display import is_watched

Self = TypeVar("Self", bound="Estimator")

_MATHEMATICS = ("forward", "loss", "penalty", "objective")

_log = logging.getLogger(__name__)


class Estimator:
    """A model, and the folder in which its run lives. Subclasses write `build`, `forward` and `loss`.

    Args:
        model_dir: Where checkpoints and summaries go. With none here or in `config`, `fit` makes a temporary folder.
        params: Settings of your own, kept as `self.params`.
        optimizer: Adam by default.
        weight_column_name: The feature that weighs each example, in the loss and in metrics.
        warm_start_from: Where the variables get their first values, until `model_dir` has a checkpoint.
        gradient_clip_norm: The largest global norm that a gradient may have.
        accumulate_steps: How many batches make one step.
        ema_decay: Keeps an exponential moving average of the weights, with this decay for each update. Validation,
            `evaluate`, `predict`, exports and warm starts use the average, and `get_variable_value` the weights. It is
            corrected for bias. Counters, infinities and whatever has changed shape keep their latest values.

    Attributes:
        outcome: How the last `fit` ended, or None before the first.
        graph: Holds the live variables and the global step.
    """

    _graph_type: type[ModelGraph] = NumpyGraph

    # For the rest of this package, like the methods at the end of the class. The names are long, so that none is a
    # subclass's own.
    fit_session: TrainingSession | None = None  # The `fit` in progress, in any thread.
    fitting_thread: int | None = None  # It is set from before the session opens until after it closes.
    calls_of_fit = Calls()
    loaded_predictor: tuple[Any, Predictor] | None = None  # The last one, with the version of its weights.
    resolved_yaml: str | None = None  # The config that the model is trained from.
    config_read_options: Mapping[str, Any] = {}  # How that config reads files, so that `estimator predict` reads alike.
    changed_by_training: Mapping[tuple[str, str], tuple[Any, Any]] = {}  # See `loading.noting_own_changes`.
    defaults_of_parent: Mapping[str, Any] = {}  # The `Setup.defaults` of the Ensemble or sweep that it is a run of.
    findings_of_prepare: Mapping[str, Any] = {}  # See `restoring.prepare`.
    infers_columns = False  # Whether it reads every column that its first input had, and no other.
    step_of_new_run = 0  # Of a run that has no checkpoint yet.
    builds_from_batch = True  # Whether `build` needs features to look at.
    reads_tensorflow_checkpoints = False  # Whether it goes on from those in its model_dir.
    steps_per_validation: int | None = None  # In an Ensemble. None is once an epoch.
    task_of_class: str | None = None  # "classification" or "regression", if the class decides it.
    validates_itself = False  # Whether it scores and stops its own training, on rows that it holds out.
    adds_validator = False  # Whether `complete_request` may add a ValidationMonitor.
    fixed_settings: Mapping[str, Any] = {}  # Those that the constructor has made into the model's parts.
    adjustable_settings: tuple[str, ...] = ()  # Those that apply to trained weights as they are.
    training_only_settings: tuple[str, ...] = (  # The endings of the names of those that bear on no prediction.
        *("optimizer", "scheduler", "scheduler_interval", "learning_rate", "lr", "weight_decay", "dropout"),
        *("ema_decay", "gradient_clip_norm", "accumulate_steps", "weight_column_name", "class_weight"),
        *("warm_start_from", "warmup_steps", "batch_size", "momentum", "epochs", "label_smoothing"),
    )

    def __init__(
        self,
        model_dir: PathArg | None = None,
        config: RunConfig | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        optimizer: Optimizer | ByPrefix | None = None,
        weight_column_name: str | None = None,
        warm_start_from: PathArg | WarmStartSettings | None = None,
        gradient_clip_norm: float | None = None,
        accumulate_steps: int = 1,
        ema_decay: float | None = None,
    ) -> None:
        if isinstance(model_dir, RunConfig) or not isinstance(config, RunConfig | None):
            raise ConfigError("Give the run's settings as config=RunConfig(...). The first argument is model_dir.")
        config = config or RunConfig()
        self._move_to(config, _given_model_dir(model_dir, config))
        self.params = dict(params or {})
        if gradient_clip_norm is not None:
            check_number("gradient_clip_norm", gradient_clip_norm, positive=True)
        check_count("accumulate_steps", accumulate_steps)
        if ema_decay is not None:
            check_number("ema_decay", ema_decay, below=1)
        self.ema_decay = None if ema_decay is None else float(ema_decay)
        self.optimizer: Any = optimizer
        self.weight_column_name = weight_column_name
        self.warm_start_from = as_settings(warm_start_from)
        self.gradient_clip_norm = gradient_clip_norm
        self.accumulate_steps = accumulate_steps
        self.graph: ModelGraph = self._graph_type(settings=config.tf_config)
        self.graph.deterministic = config.deterministic is not False
        create_global_step(self.graph)
        self.outcome: Outcome | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Keeps the arguments as given, whatever a subclass makes of them. They are the model's settings."""
        model = super().__new__(cls)
        vars(model)["constructor_call"] = args, kwargs
        return model

    vars(__new__)["__wrapped__"] = __init__  # Keeps the class's signature that of __init__.

    def __repr__(self) -> str:
        where = f" in {self.model_dir}" if "model_dir" in vars(self) else ""  # A debugger may ask before __init__.
        return f"<{type(self).__name__}{where}>"

    # The mathematics.

    def build(self, features: Any, context: Context) -> Any:
        """Returns the initial variables by name, shaped from the first batch."""
        raise NotImplementedError(f"{type(self).__name__} must define build(self, features, context).")

    def forward(self, variables: Any, features: Any, context: Context) -> Mapping[str, Any]:
        """Returns predictions by name, each with one row per example."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, variables, features, context).")

    def loss(self, predictions: Any, labels: Any) -> Any:
        """Returns one loss per example, or one per token. A token whose label is -100 does not count."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, predictions, labels).")

    def penalty(self, variables: Any) -> Any:
        """Returns a term that is added to the loss in training only."""
        return None

    def objective(self, variables: Any, features: Any, labels: Any, context: Context) -> Objective:
        """Composes `forward`, `loss` and `penalty`. A model that computes its own loss overrides this instead."""
        predictions = checks.check_predictions(self.forward(variables, features, context))
        losses = self.loss(predictions, labels)
        rows = count_rows(features, labels, losses)
        shape = tuple(getattr(losses, "shape", ()))
        name = self.weight_column_name
        by_example = None if name is None else checks.example_weights(features, name, rows)
        if rows == 1 and hasattr(losses, "shape") and not shape:  # `squeeze()` takes a lone row's axis too.
            losses = losses.reshape(1)
            shape = (1,)
            predictions = checks.with_row_axis(predictions)
        if shape not in ((rows,), (rows, 1)):
            total, weight = tokens.sum_over_tokens(losses, features, labels, by_example)
            loss = total / (weight + (weight == 0))
        elif by_example is None:
            loss = losses.mean()
            weight = rows
        else:
            weight = by_example.sum()
            loss = (losses.reshape(-1) * by_example).sum() / (weight + (weight == 0))
        if context.training and (penalty := self.penalty(variables)) is not None:
            loss = loss + penalty
        return Objective(loss, weight=weight, predictions=predictions)

    def gradients(self, variables: Any, features: Any, labels: Any, context: Context) -> tuple[Objective, Gradients]:
        """Returns the objective and its gradient for each variable, as an array or as SparseRows.

        The default uses autograd. An override is used only while no class further down redefines `forward`, `loss`,
        `penalty` or `objective`, so a subclass that changes the mathematics never trains on the old gradients.
        """
        from estimator.backends.numpy.autodiff import differentiate

        return differentiate(lambda traced: self.objective(traced.variables, features, labels, traced), context)

    def default_metrics(self) -> Sequence[str] | Mapping[str, Any]:
        """Returns the metrics that every evaluation reports beside the loss."""
        return {}

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        """Returns the Step that `fit` repeats. Override it for an algorithm that is not one loss and one optimizer."""
        optimizer = self.optimizer or self._default_optimizer()
        if not isinstance(optimizer, Optimizer | ByPrefix):
            raise ConfigError(
                f"optimizer must be an object such as estimator.optimizers.Adam(), not {optimizer!r}. "
                f"For TensorFlow's optimizers and their names, see docs/migration.md."
            )
        gradients = type(self).gradients if self._gradients_are_current() else Estimator.gradients

        def gradients_fn(context: Context, batch: Batch) -> tuple[Objective, Gradients]:
            features, labels = batch
            with checks.explaining_batch_errors(features, self.graph.trained_shapes, lacks_labels=labels is None):
                return gradients(self, context.variables, checks.checked_features(features), labels, context)

        return StandardSingleLossStep(
            dataset_fn,
            lambda context, batch: self.objective(context.variables, *batch, context),
            optimizer,
            distribution,
            gradient_clip_norm=self.gradient_clip_norm,
            accumulate_steps=self.accumulate_steps,
            gradients_fn=gradients_fn,
        )

    # What a model learns from its data, other than by gradients.

    def prepare(self, input_fn: InputFn) -> None:
        """Called once in a run's life, before `build`, to study the training data. Keep findings in attributes."""

    def transform(self, features: Any, labels: Any) -> Batch:
        """Changes each batch before the methods above see it. `labels` is None when predicting."""
        return features, labels

    def state_dict(self) -> dict[str, Any]:
        """Returns what `prepare` has found, by default the attributes that it set. Checkpoints and exports keep it."""
        return dict(self.findings_of_prepare)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` returned, in place of `prepare`."""
        restoring.load_findings(self, state)

    # Running the model.

    def fit(
        self: Self,
        x: Any = None,
        y: Any = None,
        input_fn: InputFn | None = None,
        *,
        steps: int | None = None,
        batch_size: int | None = None,
        monitors: Sequence[BaseMonitor] | None = None,
        max_steps: int | None = None,
        num_epochs: int | None = None,
        skip_steps: Collection[int] | None = None,
    ) -> Self:
        """Trains on from the latest checkpoint, and leaves the reason for ending in `outcome`.

        `max_steps` and `num_epochs` are totals, so repeating the call is safe. `steps` adds to the steps done, but a
        call that repeats one which was cut short only finishes that. A later call on the same object starts an input
        that is used up again, so a loop may train an epoch at a time. If the program is run again, its calls repeat
        no pass that is done. In a notebook, each execution of a cell counts as a program of its own.
        Without `num_epochs`, arrays repeat for ever. A bare DataLoader and a file reader's Dataset repeat up to
        `max_steps` or `steps`, the latter also until it is stopped early. Any other input is read once.
        The steps in `skip_steps` read their batch, and make no forward pass and no update.
        """
        request = FitRequest.of(
            x, y, input_fn, batch_size, monitors, skip_steps, steps=steps, max_steps=max_steps, num_epochs=num_epochs
        )
        request = self.complete_request(request)
        if self.config.task_type == "evaluator":
            Evaluator(self, request.monitors).run(max_steps)
            return self
        has_bar = any(isinstance(each, ProgressBar) for each in request.monitors)
        if self.config.progress and is_watched() and not has_bar:
            request = dataclasses.replace(request, monitors=[*request.monitors, ProgressBar()])
        self.run_fit(request)
        return self

    def partial_fit(
        self: Self,
        x: Any = None,
        y: Any = None,
        input_fn: InputFn | None = None,
        *,
        steps: int = 1,
        batch_size: int | None = None,
        monitors: Sequence[BaseMonitor] | None = None,
    ) -> Self:
        """Takes `steps` more steps, usually on data that has just arrived."""
        request = self.complete_request(FitRequest.of(x, y, input_fn, batch_size, monitors, steps=steps))
        self.run_fit(dataclasses.replace(request, validates_last_step=False))
        return self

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
        """Takes a past step again, and returns its batch, each example's loss, the gradient norms and the first NaN.

        Give it the input that `fit` had. It trains up to that step from the nearest earlier checkpoint, or from the
        start, and checks each loss against the record. It writes nothing, so it is safe beside the live run.
        """
        request = FitRequest.of(x, y, input_fn, batch_size, max_steps=check_count("step", step), num_epochs=num_epochs)
        return Replayer(self).replay(step, request.input_fn, request.passes)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: InputFn | None = None,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        metrics: Sequence[str] | Mapping[str, Metric | TorchMetric | str | Callable[..., Any]] | None = None,
        name: str | None = None,
        checkpoint_path: PathArg | None = None,
    ) -> dict[str, Any]:
        """Returns `loss`, the metrics, `global_step` and `examples`, and charts them under `eval` or `eval_<name>`.

        It reads `steps` batches, or by default all. `checkpoint_path` is a path, "best" or "latest". The default is the
        best if a ValidationMonitor has pinned one, and else the latest, here and in `predict` and `export`. Features
        may have any shapes for which `build` gives the trained variables, so sequences may differ in length.
        """
        check_optional_counts(0, steps=steps)
        evaluation.check_name(name)
        source = as_input_fn(x, y, input_fn, batch_size=batch_size, training=False)
        predictor = self.load_predictor(checkpoint_path, source)
        if isinstance(predictor.weights, weights.LiveWeights):
            return live_session(self).validate(predictor, source, steps, metrics, name)
        results = predictor.evaluate(source, steps, metrics)
        is_writer = self.config.is_chief or self.config.task_type == "evaluator"
        is_for_chief = getattr(checkpoint_path, "parent", None) == self.stored_run.validation_dir  # It logs those.
        if is_writer and not is_for_chief and not live_session(self):
            self._log_results(name, results)
        return results

    def predict(
        self,
        x: Any = None,
        input_fn: InputFn | None = None,
        *,
        batch_size: int | None = None,
        outputs: Sequence[str] | None = None,
        checkpoint_path: PathArg | None = None,
        iterate_batches: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """Yields a dict of predictions for each example, or for each batch, with the weights as they are now.

        `x` may also be one record (a dict of single values, or a DataFrame's row) or a list of them.
        """
        if records.is_labelled_series(x):  # Only the model's features tell a row from a column.
            known = () if self.builds_from_batch else self.load_predictor(checkpoint_path).metadata.input_types
            x = records.series_as_input(x, list(known))
        source = records.input_to_predict(x, input_fn, batch_size)
        names = [outputs] if isinstance(outputs, str) else outputs
        return self.load_predictor(checkpoint_path, source).predict(source, names, by_batch=iterate_batches)

    def export(
        self, export_dir: PathArg, *, checkpoint_path: PathArg | None = None, exports_to_keep: int | None = None
    ) -> Path:
        """Writes all that `load_export` needs to a new numbered folder in `export_dir`, and returns that folder.

        If the newest one there holds this very model, it is returned instead. `exports_to_keep=None` keeps all.
        In a cluster only the chief writes, and the other tasks return `export_dir`.
        """
        check_optional_counts(1, exports_to_keep=exports_to_keep)
        exports.check_folder(export_dir, self.model_dir)
        if not self.config.is_chief:
            _log.info("Leaving the export to the chief.")
            return storage.resolve(export_dir)
        predictor = self.load_predictor(checkpoint_path, stored=True)
        content = restoring.for_predictions(export.content_of(predictor))
        return exports.write(storage.resolve(export_dir), content, exports_to_keep, predictor.export_attachments())

    def get_variable_names(self) -> list[str]:
        """Returns the names that `get_variable_value` accepts, sorted."""
        return sorted(variables.names(self))

    def get_variable_value(self, name: str) -> np.ndarray:
        """Returns a copy of a variable's latest value."""
        return np.array(variables.value(self, name))

    # For the rest of this package. A ready-made model or a back end may override these.

    item_as_batch = staticmethod(normalise)  # Makes features and labels of what an iterable yields.

    def complete_request(self, request: FitRequest) -> FitRequest:
        """Adds what the model itself brings to a `fit`. The request still has the limits of the whole run."""
        return request

    def run_fit(self, request: FitRequest) -> None:
        """Carries out `fit`, and sets `outcome`."""
        refuse_assigned(self.fixed_settings, vars(self))
        combinations.check(self.options_in_use() | request.options_in_use())
        may_be_stopped = not all(each.is_passive for each in request.monitors)
        if request.repeats_itself and not (may_be_stopped or request.has_limit or request.num_epochs):
            _log.warning("fit has no max_steps, steps, num_epochs or monitors, so it trains until it is interrupted.")
        with self._while_fitting():
            fit(self, request)

    def options_in_use(self) -> set[str]:
        """Returns those of the model's and the config's options that `combinations` knows of."""
        options = {
            combinations.OWN_MODEL: True,
            "ema_decay": self.ema_decay is not None,
            "optimizer": self.optimizer is not None,
            "gradient_clip_norm": self.gradient_clip_norm is not None,
            "accumulate_steps": self.accumulate_steps > 1,
            "warm_start_from": self.warm_start_from is not None,
        }
        return self.config.options_in_use() | {name for name, is_used in options.items() if is_used}

    def load_predictor(
        self, checkpoint_path: PathArg | None = None, input_fn: InputFn = list, *, stored: bool = False
    ) -> Predictor:
        """Returns the model with the weights that `checkpoint_path` means. See `weights.load` for `input_fn`.

        By default they are the best, if one is pinned, and else the latest. Inside `fit` they are the latest, and those
        are the live ones unless they must be `stored`.
        """
        which = checkpoint_path
        if session := live_session(self):
            which = which or "latest"
            if which == "latest" and not stored:
                return self.make_predictor(weights.LiveWeights(self.graph, session))
            session.wait_for_saves()
        loaded = self.loaded_predictor  # Another thread may replace the attribute.
        if loaded and loaded[0] is None:
            return loaded[1]
        which, version = (which, self.stored_run.version(which)) if which else self.stored_run.default_weights()
        if not loaded or loaded[0] != version:
            loaded = self.loaded_predictor = None  # Frees its memory first.
            loaded = self.loaded_predictor = version, self.make_predictor(weights.load(self, which, input_fn))
        return loaded[1]

    def unload_predictor(self) -> None:
        """Frees the weights that were loaded last, unless they are an export's, which could not be loaded again."""
        loaded = self.loaded_predictor
        if loaded and loaded[0] is not None:
            self.loaded_predictor = None

    def load_exported(self, content: Checkpoint) -> Predictor:
        """Makes an export's weights the model's only ones."""
        self.config_read_options = content.manifest.sections[exports.SECTION]["reading"]
        self.loaded_predictor = None, self.make_predictor(weights.of_export(self, export.as_checkpoint(content)))
        return self.loaded_predictor[1]

    def make_predictor(self, held: weights.Weights) -> Predictor:
        """The model has the state that goes with the weights."""
        return Predictor(self, held)

    def translate_warm_start(self, source: CheckpointReader, input_fn: InputFn | None) -> Translation:
        """Readies the model to take the weights of `source`. `input_fn` is given only if `prepare` has not run."""
        if input_fn and source.state and any(cls.__name__ == source.model_type for cls in type(self).__mro__):
            self.load_state_dict(source.state)
        elif input_fn:
            restoring.prepare(self, input_fn)
        return Translation(source)

    def export_arguments(self) -> dict[str, Any] | None:
        """Returns JSON data from which an export can rebuild the model, or None if that takes the user's code."""
        return None

    def own_result(self, metrics: Any = None) -> Result:
        """Returns how the last `fit` ended. A model that validates itself adds its scores, with these `metrics` too."""
        return Result(self.outcome)

    def untrained_copy(self: Self, config: RunConfig | None = None) -> Self:
        """Returns a model with the same settings, and perhaps with another config and that config's model_dir."""
        left_out = {id(self.loaded_predictor): None, id(self.stored_run): None, id(self.graph): self.graph.blank()}
        twin = copy_sharing_modules(self, self.graph, left_out)  # Loaded weights cannot always be copied.
        create_global_step(twin.graph)
        twin.stored_run = Run(twin.model_dir)
        twin.outcome = None
        twin.calls_of_fit = Calls()
        if config:
            twin._move_to(config, storage.resolve(config.model_dir or ""))  # noqa: SLF001
            twin.graph.settings = config.tf_config
            twin.graph.deterministic = config.deterministic is not False
        return twin

    def _move_to(self, config: RunConfig, model_dir: Path | None) -> None:
        self.has_temporary_dir = model_dir is None
        self.model_dir = model_dir or Path(tempfile.gettempdir(), f"estimator-{os.urandom(8).hex()}")
        self.config = config.replace(model_dir=self.model_dir)
        self.stored_run = Run(self.model_dir)

    @contextlib.contextmanager
    def _while_fitting(self) -> Iterator[None]:
        """Training changes the model's state, so no Predictor outlasts its start or its end."""
        if self.has_temporary_dir:
            self.model_dir.mkdir(mode=0o700, parents=True, exist_ok=True)  # Its parent is open to all users.
        with weights.LOADING:
            self.fitting_thread = threading.get_ident()
            self.loaded_predictor = None
        try:
            yield
        finally:
            self.loaded_predictor = None
            self.fitting_thread = None

    def _default_optimizer(self) -> Optimizer | ByPrefix:
        return Adam()

    def _log_results(self, name: str | None, results: Mapping[str, Any]) -> None:
        loggers = self.config.loggers if self.config.is_chief else ()
        try:
            with contextlib.closing(self.stored_run.open_logger(loggers)) as logger:
                evaluation.log_results(logger, name, results)
        except CheckpointError as error:  # A read-only model_dir can still be evaluated.
            _log.warning("The evaluation is not in TensorBoard. %s", error)

    def _gradients_are_current(self) -> bool:
        """Tells whether no subclass has overridden the loss's methods since `gradients` was written for them."""
        author = next(cls for cls in type(self).__mro__ if "gradients" in vars(cls))
        changed = [
            name
            for name in _MATHEMATICS
            if name in vars(self) or getattr(type(self), name) is not getattr(author, name, None)
        ]
        if changed and author is not Estimator:
            _log.info("%s redefines %s, so its gradients come from autograd.", type(self).__name__, changed[0])
        return not changed


def copy_sharing_modules(value: Any, graph: ModelGraph, replaced: Mapping[int, Any] | None = None) -> Any:
    """Returns a deep copy in which the user's torch modules are the same objects. `replaced` is by `id`."""
    return copy.deepcopy(value, {**{id(each): each for each in graph.modules_in(value)}, **(replaced or {})})


def _given_model_dir(model_dir: PathArg | None, config: RunConfig) -> Path | None:
    given = [storage.resolve(path) for path in (model_dir, config.model_dir) if path is not None]
    if len(set(given)) > 1:
        raise ConfigError(f"model_dir is {given[0]} here but {given[1]} in the RunConfig. Give only one of them.")
    return given[0] if given else None
