"""One call of `evaluate` or `predict`: finds the weights, opens the input, and passes the results on."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from estimator.core import batch_errors, evaluation
from estimator.core.feed import Feed
from estimator.data import InputFn, count_rows
from estimator.distribute import Distribution
from estimator.errors import CheckpointError, ConfigError
from estimator.loggers.tensorboard import Summaries
from estimator.metrics import charts, resolve
from estimator.storage import PathArg
from estimator.training.weights import Weights

if TYPE_CHECKING:
    from estimator.estimator import Estimator

_log = logging.getLogger(__name__)


def evaluate(
    model: "Estimator",
    weights: Weights,
    input_fn: InputFn,
    checkpoint_path: PathArg | None,
    steps: int | None,
    metrics: Any,
    name: str | None,
) -> dict[str, Any]:
    graph_for = weights.for_inference(checkpoint_path, input_fn)  # First, as the model's state decides its metrics.
    chosen = resolve(model.default_metrics()) | resolve(metrics) | charts.for_classes(model._classes())
    session, graph = weights.live, model.graph
    sharing = session.sharing if session and checkpoint_path is None else Distribution()
    feed = Feed(input_fn, seed=0, transform=model.transform, before_fetch=graph.before_fetch, distribution=sharing)
    with graph.running(), contextlib.closing(feed), contextlib.closing(feed.own_batches(steps or None)) as own:
        if feed.preview().endless and not steps:
            raise ConfigError("The evaluation input repeats for ever. Make it a single pass, or give `steps`.")
        known = steps or feed.preview().remaining is not None
        batches, trained_on = own if known else evaluation.with_warnings(own), graph.layout
        if sharing.num_replicas == 1:  # One of several workers has the live graph, and perhaps no rows.
            first, batches = evaluation.peek(batches)
            graph, trained_on = weights.fitted(graph_for, first[0])
        results = evaluation.evaluate(
            graph, model.objective, batches, chosen, model.weight_column_name, trained_on, sharing
        )

    if session:
        if checkpoint_path is None:
            session.report(name, results)
    elif model._charts_evaluations and (model.config.is_chief or model.config.task_type == "evaluator"):
        _chart(model, name, results)
    return results


def predict(
    model: "Estimator",
    weights: Weights,
    input_fn: InputFn,
    checkpoint_path: PathArg | None,
    outputs: Sequence[str] | None,
    iterate_batches: bool,
) -> Iterator[dict[str, Any]]:
    """Finds the weights now, and reads the input only as predictions are asked for."""
    graph_for = weights.for_inference(checkpoint_path, input_fn)
    feed = Feed(input_fn, seed=0, transform=lambda features, labels: model.transform(features, None))

    def generate() -> Iterator[dict[str, Any]]:
        graph = None
        for piece, (features, _) in enumerate(feed()):
            if graph is None:
                graph, trained_on = weights.fitted(graph_for, features)
            with graph.running(), batch_errors.explained(features, trained_on):
                predictions = evaluation.check_predictions(graph.infer(model.forward, features, piece=piece))
            selected = evaluation.select(model._present(predictions), outputs)
            yield from [selected] if iterate_batches else evaluation.split_rows(selected, count_rows(features))

    return generate()


def _chart(model: "Estimator", name: str | None, results: Mapping[str, Any]) -> None:
    try:
        with contextlib.closing(Summaries(model.model_dir, None)) as summaries:
            evaluation.chart(summaries, name, results)
    except CheckpointError as error:  # A read-only model_dir can still be evaluated.
        _log.warning("The evaluation is not in TensorBoard. %s", error)
