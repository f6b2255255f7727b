"""What all canned models share. A new one chooses its towers and its target, and is marked `@ready_made`."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from estimator.backends.numpy.graph import NumpyGraph
from estimator.canned import parameter_servers, warm_start
from estimator.canned.layers import embeddings
from estimator.canned.layers.heads import head_for
from estimator.canned.layers.network import Network
from estimator.canned.layers.towers import DeepTower, LinearTower, Plan, Tower
from estimator.canned.preprocessing import Preprocessor, checked_weights
from estimator.canned.preprocessing.features import Columns, FeatureSelection, TowerName
from estimator.canned.preprocessing.targets import Target
from estimator.checkpoints.readers.base import CheckpointReader
from estimator.checkpoints.warm_start import Translation
from estimator.core.context import Context, Objective
from estimator.core.model import Model, Schema, inherits
from estimator.core.step import Step
from estimator.data import Batch, InputFn, count_rows
from estimator.distribute import Distribution
from estimator.errors import DataError
from estimator.estimator import Estimator
from estimator.feature_column.columns import DenseColumn, to_plain
from estimator.optimizers import Adagrad, ByPrefix, Ftrl, Optimizer
from estimator.optimizers.gradients import Gradients

Class = TypeVar("Class", bound=type)

MODELS: dict[str, Any] = {}  # The classes that a YAML file or an export may name.

_PREDICTION_SETTINGS = {
    *("feature_columns", "hidden_units", "activation_fn", "label_dimension", "weight_column_name"),
    *("linear_feature_columns", "dnn_feature_columns", "dnn_hidden_units", "dnn_activation_fn"),
}
_TOUCHING_TABLES = ("build", "forward", "loss", "penalty", "objective", "gradients", "make_step")


def ready_made(cls: Class) -> Class:
    MODELS[cls.__name__] = cls
    return cls


class _Schema(Preprocessor):
    builds_from_batch = False
    network: Network | None = None

    def constructor_arguments(self, model: Model) -> dict[str, Any] | None:
        if type(model) not in MODELS.values():  # A subclass has code of its own.
            return None
        names = inspect.signature(type(model)).parameters.keys() & _PREDICTION_SETTINGS
        return {name: to_plain(getattr(model, name)) for name in sorted(names)}

    def warm_start(self, model: Model, source: CheckpointReader, input_fn: InputFn | None) -> Translation:
        return warm_start.inherit(model, self, self.network, source, has_surveyed=input_fn is None)


class _QuietGraph(NumpyGraph):
    """When training diverges, NanLoss says so and names the cause. NumPy's warnings on the way would only bury that."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), np.errstate(over="ignore", invalid="ignore"):
            yield


class CannedModel(Estimator):
    """Features pass through a linear tower, a network or both to logits, which the target's head interprets.

    The mathematics gets batches as `transform` leaves them: the network's numbers in `features["input_layer"]`, the
    linear tower's in `features["linear_input"]`, each table's ids under the table's name, the weight column, and
    classes as ids. A subclass may change any of it, and then trains with gradients from autograd.
    """

    _graph_type = _QuietGraph

    def __init__(
        self,
        columns: Mapping[TowerName, Columns | None],
        network: Network | None,
        target: Target,
        given: Mapping[str, Any],
    ) -> None:
        """`given` holds the arguments of a subclass's constructor, of which Estimator's are passed on."""
        self._preprocessor = _Schema(FeatureSelection(columns, excluded=given["weight_column_name"]), target)
        self._network = self._preprocessor.network = network
        super().__init__(**{name: given[name] for name in inspect.signature(Estimator).parameters if name in given})
        self._runner.servers = parameter_servers.TableServers(self, self._plan, self._overridden_method)
        self._towers: list[Tower] = []
        self._chosen_optimizer: Optimizer | ByPrefix | None = None

    def build(self, features: Any, context: Context) -> dict[str, np.ndarray]:
        planned = self._plan(context)
        return {
            name: value.whole() if isinstance(value, embeddings.LazyTable) else value for name, value in planned.items()
        }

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
        objective = super().objective(variables, features, labels, context)
        if self.weight_column_name is None or not context.training:
            return objective
        rows, penalty = count_rows(features), self.penalty(variables)
        share = objective.weight / rows
        loss = objective.loss * share if penalty is None else (objective.loss - penalty) * share + penalty
        return Objective(loss, weight=rows, predictions=objective.predictions)

    def gradients(self, variables: Any, features: Any, labels: Any, context: Context) -> tuple[Objective, Gradients]:
        """The gradients lie in buffers that the next call overwrites."""
        variables = parameter_servers.for_batch(variables, features)
        logits, *others = (tower.forward(variables, features, context) for tower in self._towers)
        for other in others:
            logits += other
        rows = len(logits)
        losses = self._head.differentiate(logits, labels)
        if self.weight_column_name is not None:
            weights = features[self.weight_column_name]
            losses *= weights
            logits *= weights[:, None]
        logits /= rows
        gradients: dict[str, Any] = {}
        for tower in self._towers:
            gradients |= tower.backward(variables, features, logits)
        return Objective(losses.sum() / rows, weight=rows), gradients

    def default_metrics(self) -> Sequence[str] | Mapping[str, Any]:
        return self._head.metrics()

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        if self._network:
            self._network.release()
        return super().make_step(dataset_fn, distribution)

    def prepare(self, input_fn: InputFn) -> None:
        self._preprocessor.fit(input_fn)
        self._assemble()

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
        return self._preprocessor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._preprocessor.load_state_dict(state)
        self._assemble()

    def _make_schema(self) -> Schema:
        return self._preprocessor

    def _plan(self, context: Context) -> Plan:
        """Returns the initial variables, with the tables not yet drawn."""
        built = [tower.build(self._head.units, context.rng) for tower in self._towers]
        return {name: value for variables in built for name, value in variables.items()}

    def _overridden_method(self) -> str | None:
        """Names a method that a subclass has redefined, and that may therefore read whole tables."""
        return next((name for name in _TOUCHING_TABLES if not inherits(self, CannedModel, name)), None)

    def _assemble(self) -> None:
        """Makes the towers and the head, once the columns are known."""
        scaling, self._towers = self._preprocessor.features.scaling, []
        self._head = head_for(self._preprocessor.target)
        if self._network:
            self._towers.append(
                DeepTower(cast(list[DenseColumn], self._preprocessor.features.columns("dnn")), scaling, self._network)
            )
        if linear := self._preprocessor.features.columns("linear"):
            self._towers.append(LinearTower(linear, scaling))
        if self.optimizer is None or self.optimizer is self._chosen_optimizer:  # The default depends on the columns.
            self.optimizer = self._chosen_optimizer = self._default_optimizer()

    def _default_optimizer(self) -> Optimizer | ByPrefix:
        return Adagrad() if self._network else self._linear_optimizer()

    def _linear_optimizer(self) -> Optimizer:
        return Ftrl(min(0.2, 1 / math.sqrt(len(self._preprocessor.features.columns("linear")))))

    def _predict_one(self, output: str, x: Any, input_fn: InputFn | None, **options: Any) -> Iterator[Any]:
        return (predictions[output] for predictions in self.predict(x, input_fn, outputs=[output], **options))


class Classifier(CannedModel):
    """Predicts `classes`, `probabilities` and `logits`, and for two classes `logistic`."""

    def predict_classes(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[Any]:
        """Yields each example's likeliest class, spelled as in the labels. The options are those of `predict`."""
        return self._predict_one("classes", x, input_fn, **options)

    def predict_proba(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[np.ndarray]:
        """Yields each example's probabilities, in the order of `label_keys` or else of the sorted classes."""
        return self._predict_one("probabilities", x, input_fn, **options)


class Regressor(CannedModel):
    """Predicts `scores`."""

    def predict_scores(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[Any]:
        """Yields a number for each example, or `label_dimension` of them. The options are those of `predict`."""
        return self._predict_one("scores", x, input_fn, **options)
