"""Estimator: the model methods that a subclass writes, and `fit`, `evaluate`, `predict` and `export` to run them."""

import copy
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from estimator import habits, storage
from estimator.backends.numpy.graph import NumpyGraph
from estimator.backends.numpy.step import StandardSingleLossStep
from estimator.data import Batch, InputFn, as_input_fn, count_rows, records
from estimator.data.loaders import LoaderInput
from estimator.distribute import Distribution
from estimator.errors import ConfigError, check_count, check_number, check_optional_counts
from estimator.inference import evaluation
from estimator.metrics import Metric, TorchMetric
from estimator.model.batch_errors import checked_features, explaining_batch_errors
from estimator.model.context import Context, Objective
from estimator.model.feed import Rewindable
from estimator.model.graph import create_global_step
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import Schema
from estimator.model.step import Step
from estimator.model.warm_start.settings import WarmStartSettings, as_settings
from estimator.optimizers import Adam, ByPrefix, Optimizer
from estimator.optimizers.gradients import Gradients
from estimator.run.checkpoints import exports
from estimator.run.outcome import Outcome
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from estimator.training import epochs, skipping
from estimator.training.replay.result import Replay
from estimator.training.runner import Runner
from monitors import BaseMonitor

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
            `evaluate`, `predict`, exports and warm starts use the average, and `get_variable_value` the weights.

    Attributes:
        outcome: How the last `fit` ended, or None before the first.
        graph: Holds the live variables and the global step.
    """

    _graph_type: type[ModelGraph] = NumpyGraph
    _runner_type: type[Runner] = Runner
    ema_decay: float | None = None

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
        given = _given_model_dir(model_dir, config)
        self.model_dir = given or Path(tempfile.gettempdir(), f"estimator-{os.urandom(8).hex()}")
        self.config = config.replace(model_dir=self.model_dir)
        self.params = dict(params or {})
        if gradient_clip_norm is not None:
            check_number("gradient_clip_norm", gradient_clip_norm, positive=True)
        check_count("accumulate_steps", accumulate_steps)
        if ema_decay is not None:  # Otherwise an attribute of this name is the subclass's own.
            check_number("ema_decay", ema_decay, below=1)
            self.ema_decay = ema_decay = float(ema_decay)
        self.optimizer: Any = optimizer
        self.weight_column_name = weight_column_name
        self.warm_start_from = as_settings(warm_start_from)
        self.gradient_clip_norm = gradient_clip_norm
        self.accumulate_steps = accumulate_steps
        self.graph: ModelGraph = self._graph_type(settings=config.tf_config)
        create_global_step(self.graph)
        self.outcome: Outcome | None = None
        self._runner = self._runner_type(self, self._make_schema(), is_temporary=given is None, ema_decay=ema_decay)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Keeps the arguments as given, whatever a subclass makes of them, for SKCompat to build another model."""
        habits.check_arguments(cls.__init__, cls.__name__, kwargs)
        model = super().__new__(cls)
        vars(model)["_arguments"] = args, kwargs
        return model

    vars(__new__)["__wrapped__"] = __init__  # Keeps the class's signature that of __init__.

    def __repr__(self) -> str:
        where = f" in {self.model_dir}" if "model_dir" in vars(self) else ""  # A debugger may ask before __init__.
        return f"<{type(self).__name__}{where}>"

    if not TYPE_CHECKING:  # With it, mypy would take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            if inherited := getattr(super(), "__getattr__", None):
                return inherited(name)
            if habits.is_habit(name) and not hasattr(type(self), name):
                habits.no_attribute(f"{type(self).__name__!r} object", name)
            return object.__getattribute__(self, name)  # Raises Python's error, or a property's own.

    # The mathematics.

    def build(self, features: Any, context: Context) -> Any:
        """Returns the initial variables by name, shaped from the first batch."""
        raise NotImplementedError(f"{type(self).__name__} must define build(self, features, context).")

    def forward(self, variables: Any, features: Any, context: Context) -> Mapping[str, Any]:
        """Returns predictions by name, each with one row per example."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, variables, features, context).")

    def loss(self, predictions: Any, labels: Any) -> Any:
        """Returns one loss per example."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, predictions, labels).")

    def penalty(self, variables: Any) -> Any:
        """Returns a term that is added to the loss in training only."""
        return None

    def objective(self, variables: Any, features: Any, labels: Any, context: Context) -> Objective:
        """Composes `forward`, `loss` and `penalty`. A model that computes its own loss overrides this instead."""
        predictions = evaluation.check_predictions(self.forward(variables, features, context))
        losses = self.loss(predictions, labels)
        rows = count_rows(features, labels, losses)
        shape = tuple(getattr(losses, "shape", ()))
        if rows == 1 and hasattr(losses, "shape") and not shape:  # `squeeze()` takes a lone row's axis too.
            losses = losses.reshape(1)
            predictions = evaluation.with_row_axis(predictions)
        elif shape not in ((rows,), (rows, 1)):
            raise ConfigError(
                f"loss must return one value for each of {rows} examples, but returned shape {shape}. "
                "Do not average over the batch, and mind that shapes [n] and [n, 1] broadcast to [n, n]."
            )
        if self.weight_column_name is None:
            loss = losses.mean()
            weight = rows
        else:
            weights = evaluation.example_weights(features, self.weight_column_name, rows)
            weight = weights.sum()
            loss = (losses.reshape(-1) * weights).sum() / (weight + (weight == 0))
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
        optimizer = self.optimizer or Adam()
        if not isinstance(optimizer, Optimizer | ByPrefix):
            raise ConfigError(
                f"optimizer must be an object such as estimator.optimizers.Adam(), not {optimizer!r}. "
                f"For TensorFlow's optimizers and their names, see {habits.PAGE}."
            )
        gradients = type(self).gradients if self._gradients_are_current() else Estimator.gradients

        def gradients_fn(context: Context, batch: Batch) -> tuple[Objective, Gradients]:
            features, labels = batch
            with explaining_batch_errors(features, self.graph.trained_shapes, lacks_labels=labels is None):
                return gradients(self, context.variables, checked_features(features), labels, context)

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
        """Called once in a run's life, before `build`, to study the training data. Keep findings in `state_dict`."""

    def transform(self, features: Any, labels: Any) -> Batch:
        """Changes each batch before the methods above see it. `labels` is None when predicting."""
        return features, labels

    def state_dict(self) -> dict[str, Any]:
        """Returns what the model has learned beside its variables, as in `prepare`. Checkpoints and exports keep it."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` returned, in place of `prepare`."""

    # Running the model.

    @habits.explained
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

        `max_steps` and `num_epochs` are totals, so repeating the call is safe; `steps` adds to the steps done.
        Without `num_epochs`, arrays repeat for ever and an `input_fn` is read once. A DataLoader, given as `x` or as
        `input_fn`, repeats until `max_steps` or `steps`, and without those is read once.
        The steps in `skip_steps` read their batch, and make no forward pass and no update.
        """
        if steps is not None and max_steps is not None:
            raise ConfigError(f"fit got both steps={steps} and max_steps={max_steps}. Give only one of them.")
        check_optional_counts(0, steps=steps, max_steps=max_steps)
        check_optional_counts(1, num_epochs=num_epochs)
        monitors = [monitors] if isinstance(monitors, BaseMonitor) else list(monitors or ())
        if self.config.task_type == "evaluator":
            self._runner.evaluator(monitors).run(max_steps)
            return self
        source = as_input_fn(x, y, input_fn, batch_size=batch_size, training=True, num_epochs=num_epochs)
        has_limit = steps is not None or max_steps is not None
        is_loader = isinstance(source, LoaderInput)
        passes: int | None = num_epochs or (None if is_loader and has_limit else 1)
        if input_fn is None and not is_loader:
            passes = 1  # The Dataset over the arrays repeats them itself.
            if not (monitors or has_limit or num_epochs or self._runner.stops_by_itself):
                _log.warning(
                    "fit has no max_steps, steps, num_epochs or monitors, so it trains until it is interrupted."
                )
        skips = {} if skip_steps is None else {"skip_steps": skipping.checked(skip_steps)}
        self._runner.fit(monitors, Rewindable(source), steps=steps, max_steps=max_steps, num_epochs=passes, **skips)
        if has_limit and not (input_fn is None or is_loader or num_epochs) and self.config.is_chief:
            epochs.warn_if_short(self.outcome, f"steps={steps}" if max_steps is None else f"max_steps={max_steps}")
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
        with self._runner.fitting_with(validates_last_step=False):
            return self.fit(x, y, input_fn, steps=steps, batch_size=batch_size, monitors=monitors)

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
        check_optional_counts(1, num_epochs=num_epochs)
        source = as_input_fn(x, y, input_fn, batch_size=batch_size, training=True, num_epochs=num_epochs)
        passes = num_epochs if isinstance(source, LoaderInput) else 1 if input_fn is None else num_epochs or 1
        return self._runner.replay(check_count("step", step), source, passes)

    @habits.explained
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

        It reads `steps` batches, or by default all. `checkpoint_path` is a path or "best"; the default is the latest.
        """
        check_optional_counts(0, steps=steps)
        evaluation.check_name(name)
        source = as_input_fn(x, y, input_fn, batch_size=batch_size, training=False)
        return self._runner.inference.evaluate(source, checkpoint_path, steps, metrics, name)

    @habits.explained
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
            x = records.series_as_input(x, self._runner.inference.features(checkpoint_path))
        source = as_input_fn([x] if records.is_record(x) else x, None, input_fn, batch_size=batch_size, training=False)
        names = [outputs] if isinstance(outputs, str) else outputs
        return self._runner.inference.predict(source, checkpoint_path, names, iterate_batches)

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
        if checkpoint_path is None:
            self._runner.inference.mention_best("export")
        return exports.write(storage.resolve(export_dir), self._runner.export_content(checkpoint_path), exports_to_keep)

    def get_variable_names(self) -> list[str]:
        """Returns the names that `get_variable_value` accepts, sorted."""
        return sorted(self._runner.inference.variable_names())

    def get_variable_value(self, name: str) -> np.ndarray:
        """Returns a copy of a variable's latest value."""
        return np.array(self._runner.inference.variable(name))

    def _make_schema(self) -> Schema:
        return Schema()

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


def runner_of(model: Estimator) -> Runner:
    """Gives the rest of this package what it needs of a model beyond the public methods."""
    return model._runner  # noqa: SLF001


def copy_sharing_modules(value: Any, graph: ModelGraph, replaced: Mapping[int, Any] | None = None) -> Any:
    """Returns a deep copy in which the user's torch modules are the same objects. `replaced` is by `id`."""
    return copy.deepcopy(value, {**{id(each): each for each in graph.modules_in(value)}, **(replaced or {})})


def untrained_copy(model: Estimator) -> Estimator:
    """Returns a model with the same settings. Loaded weights are left out, as they cannot always be copied."""
    runner = runner_of(model)
    loaded = {id(part): None for part in (runner.finder, runner.loader, runner.inference)}
    twin = copy_sharing_modules(model, model.graph, loaded | {id(model.graph): model.graph.blank()})
    create_global_step(twin.graph)
    runner_of(twin).forget_weights()
    return twin


def _given_model_dir(model_dir: PathArg | None, config: RunConfig) -> Path | None:
    given = [storage.resolve(path) for path in (model_dir, config.model_dir) if path is not None]
    if len(set(given)) > 1:
        raise ConfigError(f"model_dir is {given[0]} here but {given[1]} in the RunConfig. Give only one of them.")
    return given[0] if given else None
