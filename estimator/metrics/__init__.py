"""Evaluation metrics whose result does not depend on how the examples were split into batches or among workers.

A metric holds no state, so one object can serve any number of evaluations at once.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from estimator.errors import ConfigError
from estimator.metrics.base import Mean, Metric
from estimator.metrics.classification import AUC, F1, Accuracy, Precision, Recall
from estimator.metrics.regression import R2, MeanAbsoluteError, MeanSquaredError, RootMeanSquaredError
from estimator.metrics.torch_metric import TorchMetric, is_torchmetrics
from monitors.session import BOOKKEEPING

__all__ = [
    "AUC",
    "F1",
    "R2",
    "Accuracy",
    "Mean",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Metric",
    "Precision",
    "Recall",
    "RootMeanSquaredError",
    "TorchMetric",
]

_BY_NAME: dict[str, Metric] = {
    "accuracy": Accuracy(),
    "precision": Precision(),
    "recall": Recall(),
    "f1": F1(),
    "macro_f1": F1(average="macro"),
    "auc": AUC(),
    "mse": MeanSquaredError(),
    "rmse": RootMeanSquaredError(),
    "mae": MeanAbsoluteError(),
    "r2": R2(),
}


def resolve(metrics: Any) -> dict[str, Metric | TorchMetric]:
    """Turns whatever `metrics=` may be into named metrics: a list of names, a dict, or a MetricCollection."""
    if metrics is None:
        return {}
    resolved: dict[str, Metric | TorchMetric] = {}
    for name, metric in _named(metrics):
        if name in ("loss", *BOOKKEEPING):
            raise ConfigError(f"Every evaluation reports {name!r} itself. Give this metric another name.")
        if resolved.setdefault(name, metric) is not metric:
            raise ConfigError(f"Two metrics are called {name!r}. Give them in a dict, each under a name of its own.")
    return resolved


def is_minimized(name: str, metrics: Mapping[str, Metric | TorchMetric]) -> bool | None:
    """Tells whether less is better of the result `name` of an evaluation with these metrics, or None if unknown."""
    if name == "loss":
        return True
    known = {**_BY_NAME, **metrics}
    while name not in known and "/" in name:  # An entry of a vector or a dict, such as `recall/2`.
        name = name.rpartition("/")[0]
        known = {key: each for key, each in known.items() if isinstance(each, TorchMetric)}
    higher_is_better = known[name].higher_is_better if name in known else None
    return None if higher_is_better is None else not higher_is_better


def _named(metrics: Any) -> Iterator[tuple[str, Metric | TorchMetric]]:
    if isinstance(metrics, Mapping):
        for name, given in metrics.items():
            metric = _resolve_one(given)
            members: Sequence[tuple[str, Metric | TorchMetric]] = _members(metric, f"{name}/")
            yield from members or [(name, metric)]
        return
    for given in metrics if isinstance(metrics, Sequence) and not isinstance(metrics, str) else [metrics]:
        metric = _from_torchmetrics(given)
        if isinstance(given, str):
            yield given, _resolve_one(given)
        elif isinstance(metric, TorchMetric):
            yield from _members(metric, "") or [(type(metric.metric).__name__, metric)]
        else:
            raise ConfigError(f"metrics must be a list of names or a dict such as {{'auc': AUC()}}, not {metrics!r}.")


def _members(metric: Metric | TorchMetric, prefix: str) -> list[tuple[str, TorchMetric]]:
    """Takes a MetricCollection apart. Together, metrics that agree on the first batch would share their state."""
    if not (isinstance(metric, TorchMetric) and is_torchmetrics(metric.metric, "MetricCollection")):
        return []
    return [(prefix + name, TorchMetric(each, metric.key)) for name, each in metric.metric.items(copy_state=False)]


def _from_torchmetrics(given: Any) -> Any:
    is_theirs = is_torchmetrics(given, "Metric") or is_torchmetrics(given, "MetricCollection")
    return TorchMetric(given) if is_theirs else given


def _resolve_one(given: Any) -> Metric | TorchMetric:
    metric = _from_torchmetrics(given)
    if isinstance(metric, Metric | TorchMetric):
        return metric
    if isinstance(metric, str) and metric in _BY_NAME:
        return _BY_NAME[metric]
    if isinstance(metric, type):
        raise ConfigError(f"A metric must be an object, not a class: write {metric.__name__}().")
    if callable(metric):
        return Mean(metric)
    raise ConfigError(f"{metric!r} is not a metric. Give a Metric, a function or one of {', '.join(_BY_NAME)}.")
