"""Permutation importance: how much worse a model does on held-out rows when one column's values are shuffled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.data import Batch, InputFn, count_rows
from estimator.data.batches import select, stack
from estimator.inference.predictor import Predictions, Predictor
from estimator.metrics.baselines import BASELINE
from estimator.model.feed import Feed

_MAX_COLUMNS = 200
_MAX_PREDICTIONS = 20_000  # For all columns together.
_MAX_ROWS = 2000  # For each.


class HeldOut(NamedTuple):
    """Rows that `forward` was not trained on, of which the first `examples` count."""

    forward: Callable[[Any], Predictions]
    input_fn: InputFn
    examples: int


def permutation_importance(
    judge: Predictor, parts: Sequence[HeldOut], names: Sequence[str], charts: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the `metric`, and its `rises` for each of these columns, largest first.

    `judge` encodes the labels and has the loss. The metric is "rmse" if the `charts` are a regressor's, or else "loss".
    There are no rises for one column or too many, or if the rows do not make a batch or cannot be read again.
    """
    metric = "rmse" if "model" in charts.get(BASELINE, {}) else "loss"
    totals = np.zeros(len(names) + 1)  # The last has nothing shuffled.
    weight = 0.0
    for part in parts:
        sample = _sample(part, len(names), len(parts))
        if sample is None:
            return {"metric": metric, "rises": {}}
        errors, weights = _errors(judge, part.forward, _shuffled_copies(sample, names), metric)
        totals += (errors * weights).reshape(len(totals), -1).sum(axis=1)
        weight += weights.sum() / len(totals)

    with np.errstate(invalid="ignore"):
        *scores, usual = (np.sqrt(totals / weight) if metric == "rmse" else totals / weight).tolist()
    rises = {name: score - usual for name, score in zip(names, scores, strict=True)}
    return {"metric": metric, "rises": dict(sorted(rises.items(), key=lambda item: -item[1]))}


def _sample(part: HeldOut, columns: int, parts: int) -> Batch | None:
    """Returns an even sample of the rows. All `parts` share the allowance."""
    if not 2 <= columns <= _MAX_COLUMNS or part.examples < 2:
        return None
    rows = min(part.examples, max(2, min(_MAX_ROWS, _MAX_PREDICTIONS // columns) // parts))
    wanted = np.linspace(0, part.examples - 1, rows).astype(int)
    found: list[Batch] = []
    start = 0
    for batch in Feed(part.input_fn, seed=0)():
        stop = start + count_rows(*batch)
        found += [select(batch, row - start) for row in wanted[len(found) : wanted.searchsorted(stop)].tolist()]
        start = stop
        if start > wanted[-1]:
            break
    if len(found) < len(wanted) or not isinstance(found[0][0], Mapping):
        return None
    try:
        features, labels = stack(found)
    except ValueError:  # Each batch is padded to a length of its own.
        return None
    blank = np.full(rows, None)  # A column whose sampled cells are all missing.
    return {name: blank if column is None else column for name, column in features.items()}, labels


def _shuffled_copies(sample: Batch, names: Sequence[str]) -> Batch:
    """Returns one batch, as a call costs more than its rows: a copy for each column, and then an untouched one."""
    rows = count_rows(*sample)
    copies = np.tile(np.arange(rows), (len(names) + 1, 1))
    features, labels = select(sample, copies.ravel())
    for block, name in enumerate(names):
        if name in features:  # A subclass's `transform` may supply it.
            order = copies.copy()
            order[block] = np.random.default_rng(0).permutation(rows)
            features[name] = select(sample[0][name], order.ravel())
    return features, labels


def _errors(judge: Predictor, forward: Callable[[Any], Predictions], batch: Batch, metric: str) -> tuple[Any, Any]:
    """Returns each row's loss or squared error, and its weight."""
    model: Any = judge.model
    predictions = forward(dict(batch[0]))
    features, labels = model.transform(*batch)
    if metric == "rmse":
        scores = np.asarray(predictions["scores"], np.float64).reshape(len(labels), -1)
        errors = np.square(scores - labels.reshape(scores.shape)).mean(axis=1)
    else:
        errors = np.ravel(model.loss(predictions, labels)).astype(np.float64)
    name = model.weight_column_name
    return errors, np.ravel(features[name]).astype(np.float64) if name else np.ones(len(errors))
