"""What all canned models share. A new one chooses its towers and its target, and is listed in `model.registry`."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from estimator import combinations
from estimator.backends.numpy.graph import NumpyGraph
from estimator.data import Batch, InputFn, count_rows
from estimator.distribute import Distribution
from estimator.errors import ConfigError, DataError
from estimator.estimator import Estimator
from estimator.inference.predictor import Predictor
from estimator.inference.weights import Weights
from estimator.model.context import Context, Objective
from estimator.model.fixed_settings import own_list
from estimator.model.protocol import inherits
from estimator.model.registry import is_ready_made
from estimator.model.row_wise import row_wise
from estimator.model.step import Step
from estimator.model.warm_start import Translation
from estimator.optimizers import SGD, Adagrad, ByPrefix, Ftrl, Optimizer
from estimator.optimizers.gradients import Gradients
from estimator.run.readers.base import CheckpointReader
from estimator.run.setup.settings import arguments_of, flatten, given_arguments
from estimator.tabular import memory, parameter_servers
from estimator.tabular.columns.base import DenseColumn, to_plain
from estimator.tabular.layers import embeddings
from estimator.tabular.layers.heads import BinaryHead, StandardizedHead, head_for
from estimator.tabular.layers.network import Network
from estimator.tabular.layers.numeric_embeddings import ADDED_INPUTS, deep_tower, standardized
from estimator.tabular.layers.towers import LINEAR_BIAS, InitialValues, LinearTower, Tower
from estimator.tabular.predictor import TablePredictor
from estimator.tabular.preprocessing import Preprocessor, checked_weights, class_weights
from estimator.tabular.preprocessing.class_weights import ClassWeight
from estimator.tabular.preprocessing.defaults import Defaults
from estimator.tabular.preprocessing.features import FeatureSelection, TowerColumns
from estimator.tabular.preprocessing.targets import Classes, Target
from estimator.tabular.threshold import Threshold
from estimator.tabular.warm_start.from_canned import FromCanned
from estimator.tabular.warm_start.state import CannedState, for_prediction, for_training, state_of
from estimator.tabular.warm_start.tensorflow import FromTensorFlow
from estimator.training.request import FitRequest

_PREDICTION_SETTINGS = {
    *("feature_columns", "hidden_units", "activation_fn", "label_dimension", "weight_column_name"),
    *("linear_feature_columns", "dnn_feature_columns", "dnn_hidden_units", "dnn_activation_fn"),
}
_FIXED_SETTINGS = _PREDICTION_SETTINGS | {
    *("dropout", "dnn_dropout", "numeric_embeddings", "infer_dates", "infer_text", "standardize_labels"),
    *("n_classes", "label_keys", "class_weight", "threshold", "objective", "quantile"),
}
_METHODS_THAT_READ_TABLES = ("build", "forward", "loss", "penalty", "objective", "gradients", "make_step")


class _QuietGraph(NumpyGraph):
    """Silences NumPy's overflow warnings, which would bury the NanLoss monitor's report of a divergence."""

    seeds_calls = False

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
    builds_from_batch = False
    adjustable_settings = ("threshold",)
    # Predictions follow the saved state, which refuses any of these that contradicts it.
    training_only_settings = (
        *Estimator.training_only_settings,
        *("feature_columns", "infer_dates", "infer_text", "label_keys", "n_classes", "standardize_labels"),
    )

    def __init__(
        self,
        columns: TowerColumns,
        network: Network | None,
        target: Target,
        *,
        infer_dates: bool | None,
        infer_text: bool | None,
        numeric_embeddings: bool = False,
        class_weight: ClassWeight | None = None,
        threshold: float | str | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of Estimator."""
        if not isinstance(numeric_embeddings, bool | np.bool_):
            raise ConfigError(
                f"numeric_embeddings must be True or False, not {numeric_embeddings!r}.", argument="numeric_embeddings"
            )
        if numeric_embeddings:
            columns = {**columns, "dnn": standardized(columns["dnn"])}
        selection = FeatureSelection(
            columns, options["weight_column_name"], infer_dates=infer_dates, infer_text=infer_text
        )
        self._preprocessor = Preprocessor(selection, target, numeric_embeddings=bool(numeric_embeddings))
        self._preprocessor.class_weight = class_weights.checked(class_weight)
        self.infers_columns = None in columns.values()
        self._network = network
        self._towers: list[Tower] = []
        self.threshold_keeper = Threshold(threshold)
        super().__init__(**options)
        if is_ready_made(type(self)):  # A subclass may have attributes of its own under these names.
            given = given_arguments(self)
            self.fixed_settings = {name: own_list(given[name]) for name in _FIXED_SETTINGS & given.keys()}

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
        head = getattr(self, "_head", None) or BinaryHead(1)  # Before the labels are seen, all that there may be.
        return self.threshold_keeper.metrics(head.metrics())

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        if self._network:
            self._network.release()
        if isinstance(self._head, StandardizedHead) and not inherits(self, CannedModel, "loss"):
            self._head.calibrate(self.loss)
        self._check_training_memory()  # A resumed run skips `prepare`, and may have a new optimizer or machine.
        return super().make_step(dataset_fn, distribution)

    def prepare(self, input_fn: InputFn) -> None:
        self._check_training_memory(none_allocated=True)  # What is declared may be too large already.
        self._study(input_fn)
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
        decision = self.threshold_keeper
        return self._preprocessor.state_dict() | decision.state(decision.of(None))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._preprocessor.load_state_dict(state)
        self.threshold_keeper.check(self._preprocessor.classes())
        self._assemble()

    def run_fit(self, request: FitRequest) -> None:
        train = functools.partial(super().run_fit, request)
        with self.threshold_keeper.chosen_during_fit(self, request.monitors):
            if not self.config.num_ps_replicas:
                return train()
            combinations.check(self.options_in_use())  # Before it joins the other tasks, so that none waits in vain.
            hooks = parameter_servers.Hooks(self._initial_values, self._bind_optimizer, self._check_training_memory)
            parameter_servers.fit(self, hooks, train)

    def options_in_use(self) -> set[str]:
        """A subclass that redefines the computation may read whole tables, as a model of the user's own does."""
        is_ours = all(inherits(self, CannedModel, name) for name in _METHODS_THAT_READ_TABLES)
        return super().options_in_use() - ({combinations.OWN_MODEL} if is_ours else set())

    def make_predictor(self, held: Weights) -> Predictor:
        decision = self.threshold_keeper
        metadata = self._preprocessor.metadata(decision.of(held.checkpoint))
        return TablePredictor(
            self,
            held,
            metadata,
            reads_records=is_ready_made(type(self)) and "transform" not in vars(self),
            drift=self._preprocessor.drift(),
            threshold_metric=decision.metric,
        )

    def translate_warm_start(self, source: CheckpointReader, input_fn: InputFn | None) -> Translation:
        """Gives the model the source's scaling and columns, and returns how to carry the weights over."""
        preprocessor = self._preprocessor
        state_for = for_training if input_fn is None else for_prediction
        self.load_state_dict(state_for(self, preprocessor, source))
        new = CannedState.of(preprocessor.state_dict())
        if old := state_of(source):
            return FromCanned(new, self._network, source, old)
        if source.is_from_tensorflow:
            return FromTensorFlow(new, self._network, source, preprocessor.features.declared("dnn"))
        return Translation(source)

    def export_arguments(self) -> dict[str, Any] | None:
        if not is_ready_made(type(self)):
            return None
        names = inspect.signature(type(self)).parameters.keys() & _PREDICTION_SETTINGS
        given = {name: getattr(self, name) for name in sorted(names)}
        features = self._preprocessor.features
        for tower in features.names:
            name = "feature_columns" if "feature_columns" in given else f"{tower}_feature_columns"
            given[name] = features.settled(tower, given[name])
        arguments = {name: to_plain(value) for name, value in given.items()}
        return arguments if self._preprocessor.robust is None else arguments | {"numeric_embeddings": True}

    def join_ensemble(self, labels: np.ndarray | None = None, label_keys: list[Any] | None = None) -> None:
        """Readies a copy for one fold, whose rows may lack a class that `labels` has. The threshold is the blend's."""
        self.threshold_keeper = Threshold()
        target = self._preprocessor.target
        if isinstance(target, Classes):
            target.also_expected = labels
            target.label_keys = target.label_keys or label_keys

    def announce_columns(self, input_fn: InputFn) -> None:
        """Says of a whole input what `prepare` would say of one fold, unless a subclass or a warm start has a say."""
        if is_ready_made(type(self)) and not self.warm_start_from:
            self._study(input_fn)

    def declared_label_keys(self) -> list[Any] | None:
        target = self._preprocessor.target
        return target.label_keys if isinstance(target, Classes) else None

    def labels_as_targets(self, labels: Any, rows: int) -> np.ndarray:
        return self._preprocessor.encode_labels(labels, rows)

    @property
    def feature_derivations(self) -> Any:
        return self._preprocessor.features.derivations

    def _study(self, input_fn: InputFn) -> None:
        defaults = Defaults.of(self.defaults_of_parent)
        if inherits(self, CannedModel, "prepare") and not inherits(self, CannedModel, "transform"):
            # The statistics are of the input, and say nothing of the numbers that a subclass makes of it.
            defaults = dataclasses.replace(defaults, standardize=False)
        if self.warm_start_from:  # Its source may have settled the order of day and month.
            defaults = dataclasses.replace(defaults, guess_dates=True)
        uses_sgd = any(isinstance(value, SGD) for _, _, value in flatten(arguments_of(self)))
        self._preprocessor.fit(input_fn, defaults, uses_sgd=uses_sgd)
        self.threshold_keeper.check(self._preprocessor.classes())

    def _bind_optimizer(self, variables: Any) -> Any:
        return (self.optimizer or self._default_optimizer()).bind(variables)

    def _training_weights(self, features: Any, labels: Any) -> np.ndarray | None:
        own = None if self.weight_column_name is None else features[self.weight_column_name]
        return self._preprocessor.training_weights(own, labels)

    def _initial_values(self, context: Context) -> InitialValues:
        """Returns the initial variables, with the tables not yet allocated."""
        built = [tower.build(self._head.units, context.rng) for tower in self._towers]
        return {name: value for variables in built for name, value in variables.items()}

    def _assemble(self) -> None:
        """Makes the towers and the head, once the columns are known."""
        features = self._preprocessor.features
        self._towers = []
        self._head = head_for(self._preprocessor.target)
        if self._network:
            dense = cast(list[DenseColumn], features.columns("dnn"))
            self._towers.append(deep_tower(dense, features.scaling, self._network, self._preprocessor.robust))
        if linear := features.columns("linear"):
            self._towers.append(LinearTower(linear, features.scaling))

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
        optimizer = self.optimizer or self._default_optimizer()
        is_server = config.task_type == "ps"
        share = is_server / servers if servers else 1
        averages = self.ema_decay is not None
        needs = self._layout().for_training(
            optimizer, self._preprocessor.batch_size, saves=config.is_chief, averages=averages, table_share=share
        )
        memory.require(
            [each for each in needs if each.is_table or not is_server],
            "to train, counting the optimizer's slots" + (" and a checkpoint's copy" if config.is_chief else ""),
            none_allocated=none_allocated,
        )

    def _default_optimizer(self) -> Optimizer | ByPrefix:
        return Adagrad() if self._network else self._linear_optimizer()

    def _linear_optimizer(self) -> Optimizer:
        return Ftrl(min(0.2, 1 / math.sqrt(len(self._preprocessor.features.columns("linear")) or 1)))

    def _predict_one(self, output: str, x: Any, input_fn: InputFn | None, **options: Any) -> Iterator[Any]:
        return (predictions[output] for predictions in self.predict(x, input_fn, outputs=[output], **options))


class Classifier(CannedModel):
    """Predicts `classes`, `probabilities` and `logits`, and for two classes `logistic`."""

    task_of_class = "classification"

    def predict_classes(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[Any]:
        """Yields each example's predicted class, spelled as in the labels. The options are those of `predict`."""
        return self._predict_one("classes", x, input_fn, **options)

    def predict_proba(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[np.ndarray]:
        """Yields each example's probabilities, in the order of `label_keys` or else of the sorted classes."""
        return self._predict_one("probabilities", x, input_fn, **options)


class Regressor(CannedModel):
    """Predicts `scores`."""

    task_of_class = "regression"

    def predict_scores(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[Any]:
        """Yields a number for each example, or `label_dimension` of them. The options are those of `predict`."""
        return self._predict_one("scores", x, input_fn, **options)
