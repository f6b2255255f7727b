"""What all canned models share. A new one chooses its towers and its target, and is listed in `model.registry`."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from estimator.backends.numpy.graph import NumpyGraph
from estimator.data import Batch, InputFn, count_rows
from estimator.distribute import Distribution
from estimator.errors import ConfigError, DataError
from estimator.estimator import Estimator
from estimator.model.context import Context, Objective
from estimator.model.protocol import Model, Schema, inherits
from estimator.model.registry import is_ready_made
from estimator.model.row_wise import row_wise
from estimator.model.step import Step
from estimator.model.warm_start import Translation
from estimator.optimizers import Adagrad, ByPrefix, Ftrl, Optimizer
from estimator.optimizers.gradients import Gradients
from estimator.run.readers.base import CheckpointReader
from estimator.run.readers.tensorflow import TensorFlowCheckpoint
from estimator.tabular import memory, parameter_servers
from estimator.tabular.columns.base import DenseColumn, to_plain
from estimator.tabular.layers import embeddings
from estimator.tabular.layers.heads import StandardizedHead, head_for
from estimator.tabular.layers.network import Network
from estimator.tabular.layers.numeric_embeddings import ADDED_INPUTS, deep_tower, standardized
from estimator.tabular.layers.towers import LINEAR_BIAS, InitialValues, LinearTower, Tower
from estimator.tabular.preprocessing import Preprocessor, checked_weights, class_weights
from estimator.tabular.preprocessing.features import FeatureSelection, TowerColumns
from estimator.tabular.preprocessing.targets import Classes, Target
from estimator.tabular.threshold import Threshold, ThresholdRunner, ThresholdSchema
from estimator.tabular.warm_start.from_canned import FromCanned
from estimator.tabular.warm_start.state import CannedState, for_prediction, for_training, state_of
from estimator.tabular.warm_start.tensorflow import FromTensorFlow

_PREDICTION_SETTINGS = {
    *("feature_columns", "hidden_units", "activation_fn", "label_dimension", "weight_column_name"),
    *("linear_feature_columns", "dnn_feature_columns", "dnn_hidden_units", "dnn_activation_fn"),
}
_METHODS_THAT_READ_TABLES = ("build", "forward", "loss", "penalty", "objective", "gradients", "make_step")


class _Schema(ThresholdSchema, Preprocessor):
    builds_from_batch = False
    network: Network | None = None

    def fit(self, input_fn: InputFn) -> None:
        super().fit(input_fn)
        self.decision.check(self.classes())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.decision.check(self.classes())

    def constructor_arguments(self, model: Model) -> dict[str, Any] | None:
        if not is_ready_made(type(model)):  # An export cannot rebuild a user's subclass.
            return None
        names = inspect.signature(type(model)).parameters.keys() & _PREDICTION_SETTINGS
        arguments = {name: to_plain(getattr(model, name)) for name in sorted(names)}
        return arguments if self.robust is None else arguments | {"numeric_embeddings": True}

    def warm_start(self, model: Model, source: CheckpointReader, input_fn: InputFn | None) -> Translation:
        """Gives the model the source's scaling and columns, and returns how to carry the weights over."""
        state_for = for_training if input_fn is None else for_prediction
        model.load_state_dict(state_for(model, self, source))
        new = CannedState.of(self.state_dict())
        if old := state_of(source):
            return FromCanned(new, self.network, source, old)
        if isinstance(source, TensorFlowCheckpoint):
            return FromTensorFlow(new, self.network, source, self.features.declared("dnn"))
        return Translation(source)


class _QuietGraph(NumpyGraph):
    """Silences NumPy's overflow warnings, which would bury the NanLoss monitor's report of a divergence."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), np.errstate(over="ignore", invalid="ignore"):
            yield


class CannedModel(Estimator):
    """Features pass through a linear tower, a network or both to logits, which the target's head interprets.

    `forward`, `loss` and `gradients` get batches as `transform` encodes them: the network's dense input in
    `features["input_layer"]`, the linear tower's in `features["linear_input"]`, each table's ids under its name, the
    weight column, and labels as class ids. `numeric_embeddings` adds `features["clipped_numbers"]`. A subclass that
    overrides the model's computation is trained with autograd.
    """

    _graph_type = _QuietGraph
    _hidden_units_setting = "hidden_units"

    def __init__(
        self, columns: TowerColumns, network: Network | None, target: Target, given: Mapping[str, Any]
    ) -> None:
        """`given` holds the arguments of a subclass's constructor. Those that Estimator takes are passed on to it."""
        options = {name: given.get(name, False) for name in ("infer_dates", "infer_text")}
        if not isinstance(embeds := given.get("numeric_embeddings", False), bool | np.bool_):
            raise ConfigError(f"numeric_embeddings must be True or False, not {embeds!r}.")
        if embeds:
            columns = {**columns, "dnn": standardized(columns["dnn"])}
            self._numeric_embeddings = True
        selection = FeatureSelection(columns, given["weight_column_name"], **options)
        self._preprocessor = _Schema(selection, target, numeric_embeddings=bool(embeds))
        self._network = self._preprocessor.network = network
        self._preprocessor.decision = Threshold(given.get("threshold"))
        self._preprocessor.class_weight = class_weights.checked(given.get("class_weight"))
        super().__init__(**{name: given[name] for name in inspect.signature(Estimator).parameters if name in given})
        self._runner.servers = parameter_servers.TableServers(
            self, self._initial_values, self._overridden_method, self._check_training_memory
        )
        self._towers: list[Tower] = []
        self._chosen_optimizer: Optimizer | ByPrefix | None = None

    def build(self, features: Any, context: Context) -> dict[str, np.ndarray]:
        memory.require(list(self._layout().weights()), "for its weights")
        initial = self._initial_values(context).items()
        return {name: each.materialize() if isinstance(each, embeddings.LazyTable) else each for name, each in initial}

    def forward(self, variables: Any, features: Any, context: Context) -> dict[str, Any]:
        variables = parameter_servers.for_batch(variables, features)
        first, *others = (tower.logits(variables, features, context) for tower in self._towers)
        return self._head.predictions(sum(others, first))

    def loss(self, predictions: Any, labels: Any) -> Any:
        return self._head.loss(predictions, labels)

    def objective(self, variables: Any, features: Any, labels: Any, context: Context) -> Objective:
        """With example weights, training divides the weighted sum by the rows, and evaluation by the total weight."""
        if labels is None:
            raise DataError("The input has no labels. Give y, or name the label column.")
        if context.training and self._preprocessor.class_weight is not None:
            predictions = self.forward(variables, features, context)
            penalty = self.penalty(variables)
            loss = (self.loss(predictions, labels).reshape(-1) * self._training_weights(features, labels)).mean()
            return Objective(loss if penalty is None else loss + penalty, weight=len(labels), predictions=predictions)
        objective = super().objective(variables, features, labels, context)
        if self.weight_column_name is None or not context.training:
            return objective
        rows = count_rows(features)
        penalty = self.penalty(variables)
        mean_weight = objective.weight / rows
        loss = objective.loss * mean_weight if penalty is None else (objective.loss - penalty) * mean_weight + penalty
        return Objective(loss, weight=rows, predictions=objective.predictions)

    def gradients(self, variables: Any, features: Any, labels: Any, context: Context) -> tuple[Objective, Gradients]:
        """Backpropagates by hand. The next call overwrites the returned gradients."""
        variables = parameter_servers.for_batch(variables, features)
        logits, *others = (tower.forward(variables, features, context) for tower in self._towers)
        for other in others:
            logits += other
        rows = len(logits)
        losses = self._head.differentiate(logits, labels)
        if (weights := self._training_weights(features, labels)) is not None:
            losses *= weights
            logits *= weights[:, None]
        logits /= rows
        gradients: dict[str, Any] = {}
        for tower in self._towers:
            gradients |= tower.backward(variables, features, logits)
        if isinstance(self._head, StandardizedHead):  # Workers average the loss in the widest of the gradients' types.
            bias = self._network.layers[-1][1] if self._network else LINEAR_BIAS
            gradients[bias] = gradients[bias].astype(np.float64)
        return Objective(losses.sum() / rows, weight=rows), gradients

    def default_metrics(self) -> Sequence[str] | Mapping[str, Any]:
        return self._preprocessor.decision.metrics(self._head.metrics())

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        if self._network:
            self._network.release()
        if isinstance(self._head, StandardizedHead) and not inherits(self, CannedModel, "loss"):
            self._head.calibrate(self.loss)
        self._check_training_memory()  # A resumed run skips `prepare`, and may have a new optimizer or machine.
        return super().make_step(dataset_fn, distribution)

    def prepare(self, input_fn: InputFn) -> None:
        self._check_training_memory(none_allocated=True)  # What is declared may be too large already.
        self._preprocessor.fit(input_fn)
        self._check_training_memory(none_allocated=True)
        self._assemble()

    @row_wise
    def transform(self, features: Any, labels: Any) -> Batch:
        values = self._preprocessor.features.values(features)
        encoded: dict[str, Any] = {}
        for tower in self._towers:
            encoded |= tower.encode(values)
        if labels is None:
            return encoded, None
        labels = self._preprocessor.encode_labels(labels, values.size)
        if self.weight_column_name is not None:
            encoded[self.weight_column_name] = checked_weights(features, self.weight_column_name, values.size)
        return encoded, labels

    def state_dict(self) -> dict[str, Any]:
        decision = self._preprocessor.decision
        return self._preprocessor.state_dict() | decision.state(decision.of(None))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._preprocessor.load_state_dict(state)
        self._assemble()

    def _make_schema(self) -> Schema:
        return self._preprocessor

    def _training_weights(self, features: Any, labels: Any) -> np.ndarray | None:
        own = None if self.weight_column_name is None else features[self.weight_column_name]
        return self._preprocessor.training_weights(own, labels)

    def _initial_values(self, context: Context) -> InitialValues:
        """Returns the initial variables, with the tables not yet allocated."""
        built = [tower.build(self._head.units, context.rng) for tower in self._towers]
        return {name: value for variables in built for name, value in variables.items()}

    def _overridden_method(self) -> str | None:
        """Names a method that a subclass has redefined, and that may therefore read whole tables."""
        return next((name for name in _METHODS_THAT_READ_TABLES if not inherits(self, CannedModel, name)), None)

    def _assemble(self) -> None:
        """Makes the towers and the head, once the columns are known."""
        features = self._preprocessor.features
        self._towers = []
        vars(self).update({f"_{name}": True for name in features.options})  # Saved columns keep their settings.
        self._head = head_for(self._preprocessor.target)
        if self._network:
            dense = cast(list[DenseColumn], features.columns("dnn"))
            self._towers.append(deep_tower(dense, features.scaling, self._network, self._preprocessor.robust))
        if linear := features.columns("linear"):
            self._towers.append(LinearTower(linear, features.scaling))
        if self._uses_default_optimizer():  # It depends on the columns.
            self.optimizer = self._chosen_optimizer = self._default_optimizer()

    def _layout(self) -> memory.Layout:
        features = self._preprocessor.features
        target = self._preprocessor.target
        network = self._network
        if isinstance(target, Classes):
            classes = memory.Size(target.count, "n_classes")
            outputs = memory.Size(1) if target.count == 2 else classes
        else:
            classes = memory.Size(0)
            outputs = memory.Size(target.units, "label_dimension" if target.units > 1 else "")
        layers = [memory.Size(units, self._hidden_units_setting) for units in network.hidden_units] if network else None
        per_number = 1 if self._preprocessor.robust is None else 1 + ADDED_INPUTS
        return memory.Layout(features.columns("linear"), features.columns("dnn"), layers, outputs, classes, per_number)

    def _check_training_memory(self, *, none_allocated: bool = False) -> None:
        config = self.config
        servers = self.config.num_ps_replicas
        optimizer = self._default_optimizer() if self._uses_default_optimizer() else self.optimizer
        is_server = config.task_type == "ps"
        share = is_server / servers if servers else 1
        averages = self._runner.ema_decay is not None
        needs = self._layout().for_training(
            optimizer, self._preprocessor.batch_size, saves=config.is_chief, averages=averages, table_share=share
        )
        memory.require(
            [each for each in needs if each.is_table or not is_server],
            "to train, counting the optimizer's slots" + (" and a checkpoint's copy" if config.is_chief else ""),
            none_allocated=none_allocated,
        )

    def _uses_default_optimizer(self) -> bool:
        return self.optimizer is None or self.optimizer is self._chosen_optimizer

    def _default_optimizer(self) -> Optimizer | ByPrefix:
        return Adagrad() if self._network else self._linear_optimizer()

    def _linear_optimizer(self) -> Optimizer:
        return Ftrl(min(0.2, 1 / math.sqrt(len(self._preprocessor.features.columns("linear")) or 1)))

    def _predict_one(self, output: str, x: Any, input_fn: InputFn | None, **options: Any) -> Iterator[Any]:
        return (predictions[output] for predictions in self.predict(x, input_fn, outputs=[output], **options))


class Classifier(CannedModel):
    """Predicts `classes`, `probabilities` and `logits`, and for two classes `logistic`."""

    _runner_type = ThresholdRunner
    _applied_after_training = ("threshold",)

    def predict_classes(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[Any]:
        """Yields each example's predicted class, spelled as in the labels. The options are those of `predict`."""
        return self._predict_one("classes", x, input_fn, **options)

    def predict_proba(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[np.ndarray]:
        """Yields each example's probabilities, in the order of `label_keys` or else of the sorted classes."""
        return self._predict_one("probabilities", x, input_fn, **options)


class Regressor(CannedModel):
    """Predicts `scores`."""

    def predict_scores(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[Any]:
        """Yields a number for each example, or `label_dimension` of them. The options are those of `predict`."""
        return self._predict_one("scores", x, input_fn, **options)
