"""Which columns matter to an experiment's model, on its evaluation input."""

from collections.abc import Mapping
from typing import Any

from estimator.data import InputFn, count_rows
from estimator.data.batches import select
from estimator.data.loaders import callable_input
from estimator.errors import failing_to
from estimator.estimator import Estimator, runner_of
from estimator.experiment import Experiment
from estimator.metrics import resolve
from estimator.metrics.charts import charts_of
from estimator.run.checkpoints.directory import best_pin
from estimator.run.record import RunRecord
from estimator.storage import PathArg
from estimator.training import importance

_ACTION = "importance"


def importance_of(experiment: Experiment, metrics: Mapping[str, Any], which: PathArg | None = None) -> dict[str, Any]:
    """Returns the `metric` and its `rises` by column, for the weights and rows that `evaluate` gave `metrics` for."""
    model = experiment.estimator
    input_fn = callable_input(experiment.eval_input_fn)
    metric = importance.metric_for(charts_of(metrics))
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
    """Returns the rise in `metric` for each column that the model reads. A date's parts are shuffled with it."""
    inference = runner_of(model).inference
    names = inference.features(which)
    if (sample := importance.sample(input_fn, examples, len(names))) is None:
        return {}
    features, labels = sample
    metrics = resolve(None if metric == "loss" else metric)
    order = importance.shuffled(count_rows(*sample))

    def score(changed: dict[str, Any]) -> float:
        return float(inference.measure(lambda: [(features | changed, labels)], which, None, metrics)[metric])

    scores = {name: score({name: select(features[name], order)}) for name in names if name in features}
    return importance.rises(score({}), scores)
