"""What all canned models share. A model of a new kind only chooses its parts."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from estimator.canned import parameter_servers, warm_start
from estimator.canned.layers import embeddings
from estimator.canned.layers.network import Network
from estimator.canned.layers.towers import Axes, Deep, Part, Plan, Wide
from estimator.canned.preprocessing import survey
from estimator.canned.preprocessing.features import Columns, PartName, Selection
from estimator.canned.preprocessing.targets import Classes, Target
from estimator.checkpoints.readers.base import Source
from estimator.checkpoints.warm_start import Translation
from estimator.core.context import Context, Objective
from estimator.core.feed import Batch
from estimator.core.model_graph import ModelGraph
from estimator.core.step import Step
from estimator.data import InputFn, count_rows
from estimator.data.tabular.columns import ColumnType
from estimator.distribute import Distribution
from estimator.errors import DataError, listed
from estimator.estimator import Estimator
from estimator.feature_column.columns import DenseColumn, from_plain, to_plain
from estimator.optimizers import Adagrad, ByPrefix, Ftrl, Optimizer
from estimator.optimizers.updater import Gradients
from estimator.storage import PathArg

Model = TypeVar("Model", bound="CannedModel")

_PREDICTION_SETTINGS = {
    *("feature_columns", "hidden_units", "activation_fn", "label_dimension", "weight_column_name"),
    *("linear_feature_columns", "dnn_feature_columns", "dnn_hidden_units", "dnn_activation_fn"),
}
_TOUCHING_TABLES = ("build", "forward", "loss", "penalty", "objective", "gradients", "make_step")


class _QuietGraph(ModelGraph):
    """When training diverges, NanLoss says so and names the cause. NumPy's warnings on the way would only bury that."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), np.errstate(over="ignore", invalid="ignore"):
            yield


class CannedModel(Estimator):
    """Features pass through a linear part, a network or both to logits, which the target's head interprets.

    The mathematics gets batches as `transform` leaves them: the network's numbers in `features["input_layer"]`, the
    linear part's in `features["linear_input"]`, each table's ids under the table's name, the weight column, and
    classes as ids. A subclass may change any of it, and then trains with gradients from autograd.
    """

    _graph_type = _QuietGraph
    _builds_from_batch = False

    def __init__(
        self, columns: Mapping[PartName, Columns | None], network: Network | None, target: Target, **settings: Any
    ) -> None:
        self._selection = Selection(columns, excluded=settings["weight_column_name"])
        super().__init__(**settings)
        self._network, self._target = network, target
        self._parts: list[Part] = []
        self._chosen_optimizer: Optimizer | ByPrefix | None = None

    def build(self, features: Any, context: Context) -> dict[str, np.ndarray]:
        planned = self._plan(context)
        return {
            name: value.whole() if isinstance(value, embeddings.Initial) else value for name, value in planned.items()
        }

    def forward(self, variables: Any, features: Any, context: Context) -> dict[str, Any]:
        variables = parameter_servers.for_batch(variables, features)
        first, *others = (part.logits(variables, features, context) for part in self._parts)
        return self._target.head.predictions(sum(others, first))

    def loss(self, predictions: Any, labels: Any) -> Any:
        return self._target.head.loss(predictions, labels)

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
        logits, *others = (part.forward(variables, features, context) for part in self._parts)
        for other in others:
            logits += other
        rows = len(logits)
        losses = self._target.head.differentiate(logits, labels)
        if self.weight_column_name is not None:
            weights = features[self.weight_column_name]
            losses *= weights
            logits *= weights[:, None]
        logits /= rows
        gradients: dict[str, Any] = {}
        for part in self._parts:
            gradients |= part.backward(variables, features, logits)
        return Objective(losses.sum() / rows, weight=rows), gradients

    def default_metrics(self) -> Sequence[str] | Mapping[str, Any]:
        return self._target.head.metrics()

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        if self._network:
            self._network.release()
        return super().make_step(dataset_fn, distribution)

    def prepare(self, input_fn: InputFn) -> None:
        self._selection.reset()
        self._target.reset()
        examples = 0
        for features, labels in survey(input_fn):
            self._selection.observe(features)
            self._target.observe(labels)
            examples += count_rows(features)
        if not examples:
            raise DataError("The training input has no examples.")
        self._selection.settle()
        self._target.settle(rescale=self._selection.is_inferred)
        self._assemble()

    def transform(self, features: Any, labels: Any) -> Batch:
        values = self._selection.values(features)
        changed: dict[str, Any] = {}
        for part in self._parts:
            changed |= part.encode(values)
        if labels is None:
            return changed, None
        labels = self._target.encode(labels)
        if len(labels) != values.size:
            raise DataError(f"A batch has {values.size} rows of features, but {len(labels)} labels.")
        if self.weight_column_name is not None:
            changed[self.weight_column_name] = _checked_weights(features, self.weight_column_name, values.size)
        return changed, labels

    def state_dict(self) -> dict[str, Any]:
        return {"columns": self._selection.state_dict(), "target": self._target.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._selection.load_state_dict(state["columns"])
        self._target.load_state_dict(state["target"])
        self._assemble()

    def _plan(self, context: Context) -> Plan:
        built = [part.build(self._target.head.units, context.rng) for part in self._parts]
        return {name: value for variables in built for name, value in variables.items()}

    def _obstacle_to_servers(self) -> str | None:
        for name in _TOUCHING_TABLES:
            if getattr(getattr(self, name), "__func__", None) is not getattr(CannedModel, name):
                return f"it redefines {name}, and so may need whole tables on every worker"
        return None

    def _fit_with_servers(self, train: Callable[[], None]) -> None:
        parameter_servers.fit(self, train)

    # What export and warm start need to know.

    def _spec(self) -> dict[str, Any]:
        """Returns the constructor's arguments that prediction needs, as data that JSON can hold."""
        names = inspect.signature(self._canned_class().__init__).parameters.keys() & _PREDICTION_SETTINGS
        return {name: to_plain(getattr(self, name)) for name in sorted(names)}

    @classmethod
    def _from_spec(cls: type[Model], spec: Mapping[str, Any], model_dir: PathArg) -> Model:
        """Undoes `_spec`. A subclass whose constructor takes other arguments overrides both."""
        return cls(model_dir=model_dir, **{name: from_plain(value) for name, value in spec.items()})

    @classmethod
    def _canned_class(cls) -> type["CannedModel"]:
        """Returns the ready-made model that this class is, or is derived from."""
        return next(base for base in cls.__mro__ if base.__module__.startswith("estimator.canned."))

    def _inherit(self, source: Source, input_fn: InputFn | None) -> Translation:
        return warm_start.inherit(self, source, has_surveyed=input_fn is None)

    def _input_types(self) -> dict[str, ColumnType]:
        """Returns the features that prediction reads, each with the type to ask a table reader for."""
        self._require_parts()
        return self._selection.types()

    def _axes(self) -> Axes:
        """Returns, for each axis of each variable, what its places stand for, or None if only their number does.

        Labels are tokens, `("oov", bucket, buckets)`, classes, and for a network's inputs `(column name, label)`.
        """
        parts = self._require_parts()
        return {name: axes for part in parts for name, axes in part.axes(self._target.labels()).items()}

    def _require_parts(self) -> list[Part]:
        if not self._parts:
            self._weights.recall()
        return self._parts

    def _assemble(self) -> None:
        """Makes the parts, once the columns are known."""
        scaling, self._parts = self._selection.scaling, []
        if self._network:
            self._parts.append(Deep(cast(list[DenseColumn], self._selection.columns("dnn")), scaling, self._network))
        if linear := self._selection.columns("linear"):
            self._parts.append(Wide(linear, scaling))
        if self.optimizer is None or self.optimizer is self._chosen_optimizer:  # The default depends on the columns.
            self.optimizer = self._chosen_optimizer = self._default_optimizer()

    def _default_optimizer(self) -> Optimizer | ByPrefix:
        return Adagrad() if self._network else self._linear_optimizer()

    def _linear_optimizer(self) -> Optimizer:
        return Ftrl(min(0.2, 1 / math.sqrt(len(self._selection.columns("linear")))))

    def _predict_one(self, output: str, x: Any, input_fn: InputFn | None, **options: Any) -> Iterator[Any]:
        return (predictions[output] for predictions in self.predict(x, input_fn, outputs=[output], **options))


class Classifier(CannedModel):
    """Predicts `classes`, `probabilities` and `logits`, and for two classes `logistic`."""

    _target: Classes

    def predict_classes(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[Any]:
        """Yields each example's likeliest class, spelled as in the labels. The options are those of `predict`."""
        return self._predict_one("classes", x, input_fn, **options)

    def predict_proba(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[np.ndarray]:
        """Yields each example's probabilities, in the order of `label_keys` or else of the sorted classes."""
        return self._predict_one("probabilities", x, input_fn, **options)

    def _classes(self) -> list[Any]:
        return self._target.keys

    def _present(self, predictions: Mapping[str, Any]) -> Mapping[str, Any]:
        return {key: self._target.decode(value) if key == "classes" else value for key, value in predictions.items()}


class Regressor(CannedModel):
    """Predicts `scores`."""

    def predict_scores(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[Any]:
        """Yields a number for each example, or `label_dimension` of them. The options are those of `predict`."""
        return self._predict_one("scores", x, input_fn, **options)


def _checked_weights(features: Mapping[str, Any], name: str, rows: int) -> np.ndarray:
    if name not in features:
        raise DataError(f"weight_column_name is {name!r}, but the input has only {listed(features)}.")
    weights = np.asarray(features[name]).reshape(-1)
    if weights.dtype.kind not in "biuf" or len(weights) != rows or not (np.isfinite(weights) & (weights >= 0)).all():
        raise DataError(f"The weight column {name!r} must hold one finite number, 0 or more, for each example.")
    return weights.astype(np.float32, copy=False)
