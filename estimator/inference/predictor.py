"""Predictor: a model with weights. It serves `evaluate`, `predict`, exports, an Ensemble's blend and the server."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from estimator.data import Batch, Cursor, InputFn, count_rows
from estimator.data.dataset import split_as_recorded
from estimator.data.records import unpack_records
from estimator.distribute import Distribution
from estimator.errors import ConfigError
from estimator.inference import evaluation
from estimator.inference.weights import Weights
from estimator.metrics import resolve
from estimator.model.attributes.history import no_edits
from estimator.model.checks import check_predictions, explaining_batch_errors
from estimator.model.feed import Feed
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import Model
from estimator.run.checkpoints import format
from estimator.run.checkpoints.attachments import Attach
from estimator.run.leakage import refuse_trained_rows

Predictions = Mapping[str, Any]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Metadata:
    """What a trained model knows of its features and labels. A model of the user's knows none of it.

    Attributes:
        input_types: The features that it reads, each with the type to ask a table reader for.
        input_widths: How many numbers an example has of each feature that is a vector.
        classes: A classifier's class for each column of `probabilities`.
        classes_by_id: The same in the order that the model computes in. Of two, the second is the positive one.
        threshold: The probability above which it predicts the positive class.
        charts: What each evaluation works out beside its metrics, such as a confusion matrix.
        training_data: What the training data looked like, as `Export.training_data`.
    """

    input_types: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    input_widths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    classes: Sequence[Any] = ()
    classes_by_id: Sequence[Any] = ()
    threshold: float | None = None
    charts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    training_data: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """It writes nothing. The model must keep the state that goes with the weights for as long as this is used."""

    model: Model
    weights: Weights
    metadata: Metadata = dataclasses.field(default_factory=Metadata)
    reads_records: bool = False  # Whether the model takes a `Record` for features, as no code of the user's sees them.

    def forward(self, features: Any) -> Predictions:
        """Returns what the model computes for one batch, before `decode`."""
        features = self.model.transform(features, None)[0]
        return self._infer(self.weights.graph_for(features), features, 0)

    def decode(self, predictions: Predictions) -> Predictions:
        """Turns what `forward` computed into what `predict` yields."""
        return predictions

    def observe(self, features: Any) -> None:
        """Hears of a batch that was given to `forward` as a whole input."""

    def predict(self, input_fn: InputFn, outputs: Sequence[str] | None, *, by_batch: bool) -> Iterator[dict[str, Any]]:
        """Reads the input only as predictions are asked for."""
        feed = Feed(split_as_recorded(input_fn, self.weights.setup.defaults), seed=0, as_batch=self.model.item_as_batch)
        with contextlib.closing(feed), contextlib.closing(self._predict_batches(feed)) as batches:
            _check_order(feed.preview())
            for _, features, predictions in batches:
                selected = evaluation.select(self.decode(predictions), outputs)
                if by_batch:
                    yield selected
                else:
                    yield from evaluation.split_rows(selected, count_rows(features, outputs=selected))

    def evaluate(self, input_fn: InputFn, steps: int | None, metrics: Any, **options: Any) -> dict[str, Any]:
        """Like `measure`, with the model's default metrics and its charts too."""
        chosen = resolve(self.model.default_metrics()) | resolve(metrics) | dict(self.metadata.charts)
        return self.measure(input_fn, steps, chosen, **options)

    def measure(
        self,
        input_fn: InputFn,
        steps: int | None,
        metrics: Mapping[str, Any],
        workers: Distribution | None = None,
        on_open: Callable[[Cursor], None] | None = None,
    ) -> dict[str, Any]:
        """Returns the loss and these metrics, over `steps` batches or all. Several `workers` share the live weights."""
        model = self.model
        graph = model.graph
        workers = workers or Distribution()
        before_fetch = graph.before_evaluation_fetch
        input_fn = split_as_recorded(input_fn, self.weights.setup.defaults)
        feed = Feed(
            input_fn,
            seed=0,
            transform=model.transform,
            before_fetch=before_fetch,
            distribution=workers,
            as_batch=model.item_as_batch,
        )
        own = feed.own_batches(steps or None, dummies=graph.is_sharded)
        with (
            graph.running(),
            graph.own_generators(),
            no_edits(model),
            contextlib.closing(feed),
            contextlib.closing(own),
        ):
            cursor = feed.preview()
            evaluation.refuse_endless(cursor, steps)
            refuse_trained_rows(self.weights.setup, cursor)
            if on_open:
                on_open(cursor)
            batches = own if steps or cursor.remaining is not None else evaluation.warn_if_endless(own)
            if workers.num_replicas == 1:  # One of several may have no rows.
                first, batches = evaluation.peek(batches)
                graph = self.weights.graph_for(first[0])
            with self.weights.running(graph):
                return self.score(graph, batches, metrics, workers)

    def score(
        self, graph: ModelGraph, batches: Iterable[Batch], metrics: Mapping[str, Any], workers: Distribution
    ) -> dict[str, Any]:
        """Goes through this worker's batches, with the weights in place."""
        return evaluation.evaluate(graph, self.objective, batches, metrics, self.model.weight_column_name, workers)

    @property
    def objective(self) -> Callable[..., Any]:
        return self.model.objective

    def export_state(self) -> dict[str, Any]:
        """Returns the model's state as an export keeps it."""
        assert self.weights.checkpoint
        part = self.weights.checkpoint.parts.get(format.MODEL)
        return part.state() if part else {}

    def export_attachments(self) -> Attach | None:
        """Returns what adds another library's files to an export, if anything does."""
        return None

    def _predict_batches(self, feed: Feed) -> Any:
        """Yields each batch's features as they came and as the model got them, and its predictions."""
        graph = None
        for index, (given, _) in enumerate(feed()):
            with no_edits(self.model):
                features = self.model.transform(self._unpacked(given), None)[0]
                graph = graph or self.weights.graph_for(features)
                predictions = self._infer(graph, features, index)
            yield given, features, predictions

    def _unpacked(self, features: Any) -> Any:
        """A model that knows its columns unpacks records by itself. Its `transform` may replace features in a copy."""
        return copy.copy(features) if self.metadata.input_types else unpack_records(features, stack=True)

    def _infer(self, graph: ModelGraph, features: Any, batch_index: int) -> Predictions:
        with self.weights.running(graph), explaining_batch_errors(features, graph.trained_shapes):
            return check_predictions(graph.infer(self.model.forward, features, batch_index=batch_index))


def _check_order(cursor: Cursor) -> None:
    """A DataLoader is let through, as its examples may carry their own ids."""
    settings = cursor.settings()
    if str(settings.get("sampler")).endswith("RandomSampler"):
        _log.warning("The DataLoader shuffles, so the predictions are not in the order of its dataset.")
    if settings.get("shuffle"):
        raise ConfigError(
            f"The input ({cursor.description}) is shuffled, so predictions would not line up with its rows. "
            "Predict on one without shuffling. A file reader is shuffled for training without being asked."
        )
