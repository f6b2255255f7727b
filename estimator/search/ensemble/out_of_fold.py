"""Chooses a blend's weights, and scores it, by what each run predicts for the rows that it was not trained on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator.data import Batch, count_rows
from estimator.metrics import F1, Precision, Recall, accumulation, resolve
from estimator.metrics.charts import PR_CURVES
from estimator.metrics.thresholds import BestThreshold, with_threshold
from estimator.search.ensemble.blend import Blend, Predictions, Trained, mix
from monitors.session import BOOKKEEPING

_ROUNDS = 20
# A member is clearly losing if all three hold.
_MOST_WEIGHT = 0.1
_LEAST_EXCESS = 0.25  # Of its loss over the blend's, as a share of that.
_STANDARD_ERRORS = 2


class HeldOut(NamedTuple):
    """One batch of a fold: each member's predictions, and the encoded labels and weights of its rows."""

    predictions: list[Predictions]
    labels: Any
    weights: np.ndarray


def predict(
    blend: Blend, runs: Sequence[Trained], rows: Iterable[Batch], weight_column_name: str | None
) -> Iterator[HeldOut]:
    for features, labels in rows:
        yield HeldOut(
            [run.predict(features) for run in runs],
            blend.encode_labels(features, labels),
            np.ravel(features[weight_column_name] if weight_column_name else [1] * count_rows(features)).astype(float),
        )


def choose_weights(blend: Blend, batches: Sequence[HeldOut]) -> np.ndarray:
    """Adds, again and again, the member that lowers the loss most (Caruana et al., 2004), and keeps the best mix."""
    counts = np.zeros(len(blend.weights))
    tried = []
    for _ in range(_ROUNDS):
        candidates = counts + np.eye(len(counts))
        losses = np.nan_to_num([_loss(blend, batches, each) for each in candidates], nan=np.inf)
        counts = candidates[losses.argmin()]
        tried.append((losses.min(), counts / counts.sum()))
    return min(tried, key=lambda each: each[0])[1]


def is_last_losing(blend: Blend, batches: Sequence[HeldOut]) -> bool:
    """Tells whether the blend has little use for its last member, whose loss is much higher, and not by chance."""
    weights = choose_weights(blend, batches)
    if weights[-1] > _MOST_WEIGHT:
        return False
    blended = _losses(blend, batches, weights)
    excess = _losses(blend, batches, np.eye(len(weights))[-1]) - blended
    shares = np.concatenate([each.weights for each in batches])
    shares /= shares.sum()
    mean = excess @ shares
    error = np.linalg.norm((excess - mean) * shares)
    return bool(mean > max(_STANDARD_ERRORS * error, _LEAST_EXCESS * abs(blended @ shares)))


def choose_threshold(blend: Blend, batches: Sequence[HeldOut], metric: str) -> float:
    return _measure(blend.weights, batches, {"threshold": BestThreshold(metric)}, None)["threshold"]


def score(blend: Blend, batches: Sequence[HeldOut], metrics: Any, threshold: float | None) -> dict[str, float]:
    return {"loss": _loss(blend, batches, blend.weights)} | _measure(blend.weights, batches, metrics, threshold)


def charts(blend: Blend, batches: Sequence[HeldOut], threshold: float | None) -> dict[str, Any]:
    """Returns the confusion matrix and the baseline, if the members have them."""
    wanted = {name: chart for name, chart in blend.metadata().charts.items() if name != PR_CURVES}
    return {
        name: found for name, found in _measure(blend.weights, batches, wanted, threshold).items() if found is not None
    }


def summarize(
    found: Sequence[Mapping[str, Any]], weights: Any, folds: Sequence[Sequence[HeldOut]], metrics: Any, threshold: Any
) -> dict[str, dict[str, Any]]:
    """Returns the `mean` and `std` of each score that was `found`, over the folds for which it is defined.

    If a fold lacks a class, precision, recall and F1 are those of all folds' rows together (Forman and Scholz, 2010).
    Then the mean counts the false alarms in that fold, and no recall of 0 for a class that was not there to find.
    """
    names = [name for name in found[0] if name not in (*BOOKKEEPING, "threshold")]
    columns = {name: np.array([float(each[name]) for each in found]) for name in names}
    means = {}
    if by_class := {name: each for name, each in resolve(metrics).items() if isinstance(each, Precision | Recall | F1)}:
        classes = [{label for batch in fold for label in np.unique(batch.labels).tolist()} for fold in folds]
        if any(each != classes[0] for each in classes):
            means = _measure(weights, [batch for fold in folds for batch in fold], by_class, threshold)
            for name in means:
                columns[name][[len(each) < 2 for each in classes]] = np.nan
    return {name: _spread(values, means.get(name)) for name, values in columns.items()}


def score_kept(folds: Sequence[Mapping[str, Any]], metrics: Any, threshold: float | None) -> dict[str, dict[str, Any]]:
    """Scores the folds that a checkpoint has kept."""
    batches = [HeldOut([fold["predictions"]], fold["labels"], fold["weights"]) for fold in folds]
    found = [_measure([1], [batch], metrics, threshold) for batch in batches]
    return summarize(found, [1], [[batch] for batch in batches], metrics, threshold)


def _spread(values: np.ndarray, mean: float | None) -> dict[str, Any]:
    defined = values[~np.isnan(values)]
    if mean is None:
        mean = defined.mean() if len(defined) else np.nan
    std = defined.std(ddof=1) if len(defined) > 1 else np.nan
    return {"mean": float(mean), "std": float(std) if len(values) > 1 else None, "folds": values.tolist()}


def _measure(weights: Any, batches: Sequence[HeldOut], metrics: Any, threshold: float | None) -> dict[str, float]:
    results: dict[str, float] = {}
    mixed = [with_threshold(mix(batch.predictions, list(weights)), threshold) for batch in batches]
    for name, metric in resolve(metrics).items():
        accumulator = accumulation.start(metric)
        for predictions, batch in zip(mixed, batches, strict=True):
            accumulator.add(predictions, batch.labels, batch.weights)
        results |= accumulator.results(name, [accumulator.summary(False)])
    return results


def _loss(blend: Blend, batches: Sequence[HeldOut], weights: np.ndarray) -> float:
    of_rows = np.concatenate([each.weights for each in batches])
    return float(_losses(blend, batches, weights) @ of_rows / of_rows.sum())


def _losses(blend: Blend, batches: Sequence[HeldOut], weights: np.ndarray) -> np.ndarray:
    return np.concatenate(
        [blend.loss(mix(each.predictions, weights.tolist()), each.labels).ravel() for each in batches]
    )
