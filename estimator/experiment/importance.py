"""Which columns matter: how much worse a model does on held-out rows when one column's values are shuffled."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator.checkpoints import RunRecord
from estimator.checkpoints.directory import best_pin
from estimator.core.feed import Feed
from estimator.data import Batch, InputFn, count_rows
from estimator.data.batches import select, stack
from estimator.data.loaders import callable_input
from estimator.errors import failing_to
from estimator.estimator import Estimator, runner_of
from estimator.experiment.experiment import Experiment
from estimator.metrics import resolve
from estimator.metrics.baselines import BASELINE
from estimator.metrics.charts import charts_of
from estimator.storage import PathArg

MAX_COLUMNS = 200

_ACTION = "importance"
_PREDICTIONS, _MAX_ROWS = 20_000, 2000  # For all columns together, and for each.


def importance_of(experiment: Experiment, metrics: Mapping[str, Any], which: PathArg | None = None) -> dict[str, Any]:
    """Returns the `metric` and its `rises` by column, for the weights and rows that `evaluate` gave `metrics` for."""
    model, input_fn = experiment.estimator, callable_input(experiment.eval_input_fn)
    metric = "rmse" if "model" in charts_of(metrics).get(BASELINE, {}) else "loss"
    which = which or best_pin(model.model_dir) or "latest"
    return {
        "metric": metric,
        "rises": permutation_importance(model, input_fn, which, metrics.get("examples", 0), metric),
    }


def final_importance(experiment: Experiment, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """As `importance_of`, for `train_and_evaluate`'s result. It is kept in run.json for as long as that one holds."""
    record = RunRecord(model_dir := experiment.estimator.model_dir)
    key = record.key_of("evaluation")
    is_known = key.get("checksum") is not None  # A run that the first release finished has none, and stays as it is.
    if is_known and (kept := record.done(_ACTION, key)):
        return dict(kept)
    found = importance_of(experiment, metrics)
    if is_known and found["rises"]:
        with failing_to(f"write to the model_dir {model_dir}"):
            record.mark_done(_ACTION, key, found)
    return found


def permutation_importance(
    model: Estimator, input_fn: InputFn, which: PathArg | None, examples: int, metric: str
) -> dict[str, float]:
    """Returns the rise in `metric` for each column that the model reads, largest first. It depends on no seed.

    Features that are derived from a column, such as a date's parts, are shuffled with it. The rows are an even sample
    of the input's first `examples`. The result is empty for a model with one column, or more than `MAX_COLUMNS`.
    """
    inference = runner_of(model).inference
    names = inference.features(which)
    if not 2 <= len(names) <= MAX_COLUMNS or examples < 2:
        return {}
    rows = min(examples, _MAX_ROWS, _PREDICTIONS // len(names))
    if (sample := _sample(input_fn, np.linspace(0, examples - 1, rows).astype(int))) is None:
        return {}
    features, labels = sample
    metrics, order = resolve(None if metric == "loss" else metric), np.random.default_rng(0).permutation(rows)

    def score(changed: dict[str, Any]) -> float:
        return float(inference.measure(lambda: [(features | changed, labels)], which, None, metrics)[metric])

    usual = score({})
    rises = {name: score({name: select(features[name], order)}) - usual for name in names if name in features}
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


def _sample(input_fn: InputFn, wanted: np.ndarray) -> Batch | None:
    """Returns these rows as one batch, or None if they do not make one, or the input cannot be read again."""
    found: list[Batch] = []
    start = 0
    for batch in Feed(input_fn, seed=0)():
        stop = start + count_rows(*batch)
        found += [select(batch, row - start) for row in wanted[len(found) : wanted.searchsorted(stop)].tolist()]
        if (start := stop) > wanted[-1]:
            break
    try:
        return stack(found) if len(found) == len(wanted) else None
    except ValueError:  # Each batch is padded to a length of its own.
        return None
