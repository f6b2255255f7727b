"""What all canned models share. A model of a new kind only chooses its parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from estimator.canned.input_layer import NumericInputLayer
from estimator.canned.network import Network
from estimator.canned.survey import Rewindable, survey
from estimator.canned.targets import Classes, Target
from estimator.canned.wording import listed
from estimator.context import Context, Objective
from estimator.data import InputFn, count_rows
from estimator.distribute import Distribution
from estimator.errors import DataError
from estimator.estimator import Estimator
from estimator.feed import Batch
from estimator.steps import Step
from estimator.updater import Gradients

Model = TypeVar("Model", bound="CannedModel")

INPUT_LAYER = "input_layer"


class CannedModel(Estimator):
    """Features pass through an input layer and a network to logits, which the target's head interprets.

    The mathematics gets batches as `transform` leaves them: the matrix `features["input_layer"]` beside the weight
    column, and classes as ids. A subclass may change any of it, and then trains with gradients from autograd.
    """

    def __init__(self, input_layer: NumericInputLayer, network: Network, target: Target, **settings: Any) -> None:
        super().__init__(**settings)
        self._input_layer, self._network, self._target = input_layer, network, target

    def build(self, features: Any, context: Context) -> dict[str, np.ndarray]:
        return self._network.build(features[INPUT_LAYER].shape[1], self._target.head.units, context.rng)

    def forward(self, variables: Any, features: Any, context: Context) -> dict[str, Any]:
        return self._target.head.predictions(self._network.logits(variables, features[INPUT_LAYER], context))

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
        inputs = features[INPUT_LAYER]
        rows = len(inputs)
        logits = self._network.forward(variables, inputs, context)
        losses = self._target.head.differentiate(logits, labels)
        if self.weight_column_name is not None:
            weights = features[self.weight_column_name]
            losses *= weights
            logits *= weights[:, None]
        logits /= rows
        return Objective(losses.sum() / rows, weight=rows), self._network.backward(variables, inputs, logits)

    def default_metrics(self) -> Sequence[str] | Mapping[str, Any]:
        return self._target.head.metrics()

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        self._network.release()
        return super().make_step(dataset_fn, distribution)

    def prepare(self, input_fn: InputFn) -> None:
        self._input_layer.reset()
        self._target.reset()
        examples = 0
        for features, labels in survey(input_fn):
            self._input_layer.observe(features)
            self._target.observe(labels)
            examples += count_rows(features)
        if not examples:
            raise DataError("The training input has no examples.")
        self._target.settle()

    def transform(self, features: Any, labels: Any) -> Batch:
        inputs = self._input_layer(features)
        changed = {INPUT_LAYER: inputs}
        if labels is None:
            return changed, None
        labels = self._target.encode(labels)
        if len(labels) != len(inputs):
            raise DataError(f"A batch has {len(inputs)} rows of features, but {len(labels)} labels.")
        if self.weight_column_name is not None:
            changed[self.weight_column_name] = _checked_weights(features, self.weight_column_name, len(inputs))
        return changed, labels

    def state_dict(self) -> dict[str, Any]:
        return {"input_layer": self._input_layer.state_dict(), "target": self._target.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._input_layer.load_state_dict(state["input_layer"])
        self._target.load_state_dict(state["target"])

    def fit(self: Model, x: Any = None, y: Any = None, input_fn: InputFn | None = None, **options: Any) -> Model:
        """As `Estimator.fit`. A new run first reads the data once, to learn its scaling and its classes."""
        return super().fit(x, y, Rewindable(input_fn) if callable(input_fn) else input_fn, **options)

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
