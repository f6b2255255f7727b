"""Runs torchmetrics objects, which unlike ours keep state. Torch is imported only once one is met."""

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from estimator.errors import ConfigError, DataError
from estimator.metrics.classification import softmax
from estimator.metrics.predictions import Predictions, find_key

_MAX_VALUES = 1024  # Of one metric. Each becomes a curve in TensorBoard.


def is_torchmetrics(value: object, class_name: str) -> bool:
    """Tells whether `value` is of that class of torchmetrics. Whoever has made one has imported the library."""
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), class_name, ()))


@dataclass(frozen=True)
class TorchMetric:
    """A torchmetrics `Metric` or `MetricCollection` that reads the prediction `key`.

    Without a `key`, the bare object does the same. It is never changed: each evaluation resets and updates a copy.
    """

    metric: Any
    key: str | None = None

    def __post_init__(self) -> None:
        name = type(self.metric).__name__
        if not (is_torchmetrics(self.metric, "Metric") or is_torchmetrics(self.metric, "MetricCollection")):
            raise ConfigError(f"TorchMetric needs a Metric or a MetricCollection of torchmetrics, not a {name}.")
        if isinstance(self.metric, sys.modules["torchmetrics.aggregation"].BaseAggregator):
            raise ConfigError(
                f"torchmetrics' {name} aggregates values, and does not compare predictions with labels. "
                "For the mean of a value, give it to context.log."
            )

    @property
    def higher_is_better(self) -> bool | None:
        return self.metric.higher_is_better


def describe(given: TorchMetric) -> list[Any]:
    """Returns the classes and settings of a metric and of those that it wraps, to tell it from another on a rerun."""
    described: list[Any] = [given.key]
    for each in given.metric.modules():
        hidden = {"training", *getattr(each, "metric_state", ())}
        settings = {name: value for name, value in vars(each).items() if name[0] != "_" and name not in hidden}
        described.append([type(each).__name__, {name: _spelled(value) for name, value in settings.items()}])
    return described


def _spelled(setting: Any) -> str:
    """Of a function or an object, only the name is the same in every process."""
    if setting is None or isinstance(setting, int | float | str | list | tuple):
        return repr(setting)
    return getattr(setting, "__name__", type(setting).__name__)


class TorchAccumulator:
    """One worker's copy of a torchmetrics `Metric`, for the length of one evaluation."""

    def __init__(self, given: TorchMetric) -> None:
        self._given = given
        self._metric = copy.deepcopy(given.metric)
        self._metric.reset()
        self._members = [each for each in self._metric.modules() if is_torchmetrics(each, "Metric")]  # Of a wrapper.
        for member in self._members:
            member.distributed_available_fn = lambda: False  # Its own sync would wait for tasks that do not evaluate.
        self._is_multiclass = any(getattr(each, "num_classes", None) for each in self._members)
        self._has_thresholds = any(hasattr(each, "threshold") or hasattr(each, "thresholds") for each in self._members)
        self._has_rows = False

    def add(self, predictions: Predictions, labels: Any, weights: np.ndarray) -> None:
        name = type(self._metric).__name__
        if labels is None or isinstance(labels, Mapping):
            raise DataError(f"torchmetrics' {name} needs one array of labels, but the input has no such array.")
        if not np.isin(weights, (0, 1)).all():
            raise ConfigError(
                f"torchmetrics' {name} takes no example weights, so with weight_column_name they must all be 0 or 1. "
                "Use a metric of estimator.metrics, which all take weights."
            )
        if weights.any():
            arguments = self._arguments(predictions, np.asarray(labels))
            rows = slice(None) if weights.all() else weights != 0
            self._metric.update(*(_to_torch(each[rows], self._metric.device) for each in arguments))
            self._has_rows = True

    def summary(self, shared: bool) -> Any:
        if not (shared and self._has_rows):
            return self._has_rows
        return [{name: _to_numpy(state) for name, state in each.metric_state.items()} for each in self._members]

    def results(self, name: str, summaries: Sequence[Any]) -> dict[str, Any]:
        if not any(summaries):
            return {name: np.nan}
        if len(summaries) > 1:
            for member, *states in zip(self._members, *filter(None, summaries), strict=True):
                _merge(member, states)
        results = dict(_flattened(name, _to_numpy(self._metric.compute())))
        if len(results) > _MAX_VALUES:
            raise ConfigError(
                f"The metric {name!r} gives {len(results)} numbers, and an evaluation reports at most {_MAX_VALUES} "
                "for one metric. Use one that averages them, or compute it from what predict returns."
            )
        return results

    def _arguments(self, predictions: Predictions, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the prediction and the labels in the layout that torchmetrics expects."""
        if self._is_multiclass:
            usual = ["probabilities", "logits", "scores", "classes"]
        elif self._has_thresholds:
            usual = ["logistic", "probabilities", "logits", "scores", "classes"]
        else:
            usual = ["scores", "logistic", "logits", "probabilities", "classes"]
        key = find_key(self._given, predictions, self._given.key, usual)
        values = np.asarray(predictions[key])
        if labels.shape[1:] == (1,) and values.ndim <= 2:
            labels = labels[:, 0]
        has_class_axis = values.shape[:-1] == labels.shape and values.shape[-1] > 1
        if self._has_thresholds and key == "logits":  # Left to guess, it takes logits within 0..1 for probabilities.
            values = softmax(values) if has_class_axis else np.exp(-np.logaddexp(0, -values))
        if values.shape == (*labels.shape, 1):
            values = values[..., 0]
        elif has_class_axis and self._is_multiclass:
            values = np.moveaxis(values, -1, 1)
        elif has_class_axis and self._has_thresholds and values.shape[-1] == 2:
            values = values[..., 1]
        if (self._is_multiclass or self._has_thresholds) and labels.dtype.kind == "f" and not (labels % 1).any():
            labels = labels.astype(np.int64)  # A loss such as binary cross-entropy wanted them as floats.
        return values, labels


def _merge(metric: Any, states: list[dict[str, Any]]) -> None:
    """Gives `metric` the state of all the workers, reduced as torchmetrics' own sync would reduce it."""
    import torch

    for name, reduce in metric._reductions.items():  # noqa: SLF001  `merge_state` refuses many metrics.
        parts = [_to_torch(state[name], metric.device) for state in states]
        joined = [item for part in parts for item in part] if isinstance(parts[0], list) else torch.stack(parts)
        setattr(metric, name, reduce(joined) if reduce and len(joined) else joined)
    metric._update_count += 1  # noqa: SLF001  A worker without rows would warn that it has seen none.


def _to_torch(value: Any, device: Any) -> Any:
    import torch

    if isinstance(value, list):
        return [_to_torch(item, device) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind not in "biuf":
        return value.tolist()  # Metrics of text take lists.
    return torch.from_numpy(value.astype(np.int64 if value.dtype.kind == "i" else value.dtype, order="C")).to(device)


def _to_numpy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_numpy(item) for item in value]
    return value.numpy(force=True) if hasattr(value, "numpy") else value


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Names each number in a result by its keys and indices, as in `recall/2`."""
    if isinstance(value, Mapping | list) or np.ndim(value):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}/{key}", item)
    else:
        yield name, float(value)
