"""Running a model outside training: metrics over an input, and predictions row by row."""

import itertools
import logging
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.data import Batch, Cursor, count_rows
from estimator.distribute import Distribution
from estimator.errors import ConfigError, DataError
from estimator.inference.logged import LoggedMeans, WithLogged
from estimator.loggers import Logger
from estimator.metrics import Metric, TorchMetric, accumulation, charts, resolve
from estimator.model import tokens
from estimator.model.checks import example_weights, explaining_batch_errors, with_row_axis
from estimator.model.feed import worker_of
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import Model, is_overridden
from monitors.session import BOOKKEEPING

_WARN_EVERY_SECS = 30

_log = logging.getLogger(__name__)


def evaluate(
    graph: ModelGraph,
    objective_fn: Callable[..., Any],
    batches: Iterable[Batch],
    metrics: Mapping[str, Metric | TorchMetric],
    weight_column_name: str | None,
    distribution: Distribution,
) -> dict[str, Any]:
    """Returns the loss, the metrics and the logged means that one batch of all the workers' rows would give."""
    tallies = {worker: _Tally(metrics) for worker in distribution.own_workers}
    with_logged = WithLogged(graph.counting_tokens(objective_fn), keeps_predictions=bool(metrics))
    for batch in batches:
        if graph.is_sharded and distribution.idle:  # It has no rows, but the others need its slices.
            graph.infer(with_logged, *batch)
            continue
        tallies[worker_of(batch, distribution.rank)].add(graph, with_logged, batch, weight_column_name)
    ours = [tally.summary(shared=distribution.num_workers > 1) for tally in tallies.values()]
    by_worker = itertools.chain(*distribution.gather(ours, "finish evaluating"))
    losses, weights, counts, everyone, sums, guesses = zip(*by_worker, strict=True)
    if any(map(any, guesses)) and sum(map(len, guesses)) > 1:
        raise tokens.unknown_weight()
    loss_sum = sum(losses)
    weight_sum = sum(weights)
    examples = sum(counts)
    if not examples:
        raise DataError("The input has no examples.")
    results = {"loss": loss_sum / weight_sum if weight_sum else math.nan}
    for name, accumulator in next(iter(tallies.values())).accumulators.items():
        results |= accumulator.results(name, [theirs[name] for theirs in everyone])
    results |= {name: mean for name, mean in LoggedMeans.results(sums).items() if name not in results}
    return charts.set_apart({**results, "global_step": graph.steps_done, "examples": examples}, metrics)


class _Tally:
    """What one worker, real or virtual, has added up over its batches."""

    def __init__(self, metrics: Mapping[str, Metric | TorchMetric]) -> None:
        self.accumulators = {name: accumulation.start(metric) for name, metric in metrics.items()}
        self._loss = 0.0
        self._weight = 0.0
        self._examples = 0
        self._guesses: list[bool] = []  # For each batch, whether its rows stand in for an unknown number of tokens.
        self._means = LoggedMeans()

    def add(self, graph: ModelGraph, objective: WithLogged, batch: Batch, weight_column_name: str | None) -> None:
        features, labels = batch
        with explaining_batch_errors(features, graph.trained_shapes, lacks_labels=labels is None):
            loss, weight, predictions, logged = graph.infer(objective, features, labels, batch_index=len(self._guesses))
        rows = count_rows(features, labels, predictions)
        weights = example_weights(features, weight_column_name, rows) if weight_column_name else np.ones(rows)
        self._guesses.append(weight is None and graph.counts_tokens and tokens.is_padded(features, labels))
        weight = float(rows if weight is None else weight)
        self._loss += float(loss) * weight if weight else 0.0
        self._weight = self._weight + weight
        self._examples = self._examples + rows
        self._means.add(logged, rows)
        if not self.accumulators:
            return
        if predictions is None:
            raise ConfigError("Metrics need predictions. Return Objective(loss, predictions=...) from `objective`.")
        host_labels = graph.to_host(labels)
        weights = np.asarray(graph.to_host(weights), np.float64).ravel()
        for accumulator in self.accumulators.values():
            accumulator.add(predictions, host_labels, weights)

    def summary(self, *, shared: bool) -> tuple[Any, ...]:
        summaries = {name: each.summary(shared) for name, each in self.accumulators.items()}
        return self._loss, self._weight, self._examples, summaries, self._means.sums, self._guesses


def metric_names(model: Model, metrics: Any) -> list[str] | None:
    """Returns the keys that a prepared model's `evaluate` would give, or None if only evaluating can tell."""
    if is_overridden(model, "evaluate"):
        return None
    chosen = resolve(model.default_metrics()) | resolve(metrics)
    if any(isinstance(metric, TorchMetric) for metric in chosen.values()):  # It may give a dict or a vector.
        return None
    return ["loss", *chosen, *BOOKKEEPING]


def refuse_endless(cursor: Cursor, steps: int | None) -> None:
    if cursor.endless and not steps:
        raise ConfigError("The evaluation input repeats for ever. Make it a single pass, or give `steps`.")


def warn_if_endless(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Passes on an input of unknown length, and warns now and then that it may never end."""
    due = time.monotonic() + _WARN_EVERY_SECS
    for count, batch in enumerate(batches, 1):
        if time.monotonic() > due:
            due = time.monotonic() + _WARN_EVERY_SECS
            _log.warning("Still evaluating after %d batches. If this input repeats for ever, give `steps`.", count)
        yield batch


def check_name(name: str | None) -> None:
    if name is not None and not re.fullmatch(r"[\w .+=-]+", name):
        raise ConfigError(f"An evaluation's name becomes part of a folder's, so it cannot be {name!r}.")


def log_results(logger: Logger, name: str | None, results: Mapping[str, Any]) -> None:
    """Writes results beside the training curves, under the same tags, so that TensorBoard overlays them."""
    scalars = {tag: value for tag, value in results.items() if tag not in BOOKKEEPING}
    step = results["global_step"]
    run = f"eval_{name}" if name else "eval"
    logger.scalars(step, scalars, run)
    for label, curve in charts.charts_of(results).get(charts.PR_CURVES, {}).items():
        logger.pr_curve(step, f"precision_recall/{label}", np.asarray(curve), run)


def select(predictions: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Any]:
    if unknown := [name for name in outputs or () if name not in predictions]:
        raise ConfigError(f"There is no output {unknown[0]!r}. The model predicts: {', '.join(predictions)}.")
    return {name: predictions[name] for name in outputs or predictions}


def split_rows(predictions: Mapping[str, Any], rows: int) -> Iterator[dict[str, Any]]:
    predictions = with_row_axis(predictions) if rows == 1 else predictions
    for name, values in predictions.items():
        if np.shape(values)[:1] != (rows,):
            raise ConfigError(
                f"The prediction {name!r} has shape {np.shape(values)}, so it has no value for each of {rows} rows. "
                "Leave it out with outputs=, or pass iterate_batches=True."
            )
    return (dict(zip(predictions, row, strict=True)) for row in zip(*predictions.values(), strict=True))


def peek(batches: Iterator[Batch]) -> tuple[Batch, Iterator[Batch]]:
    """Returns the first batch, and all of them."""
    if (first := next(batches, None)) is None:
        raise DataError("The input has no batches.")
    return first, itertools.chain([first], batches)
