"""tf.contrib.metrics, whose functions take the predictions first, and MetricSpec."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from estimator.backends.tensorflow import tf
from estimator.compat.unsupported import missing_from
from estimator.errors import ConfigError, listed


def _streaming(metric: Callable[..., Any], predictions: Any, labels: Any, weights: Any = None, **options: Any) -> Any:
    return metric(labels, predictions, weights, **options)


streaming_accuracy = functools.partial(_streaming, tf.metrics.accuracy)
streaming_auc = functools.partial(_streaming, tf.metrics.auc)
streaming_precision = functools.partial(_streaming, tf.metrics.precision)
streaming_recall = functools.partial(_streaming, tf.metrics.recall)
streaming_mean_absolute_error = functools.partial(_streaming, tf.metrics.mean_absolute_error)
streaming_mean_squared_error = functools.partial(_streaming, tf.metrics.mean_squared_error)
streaming_root_mean_squared_error = functools.partial(_streaming, tf.metrics.root_mean_squared_error)
streaming_mean = tf.metrics.mean


class MetricSpec(NamedTuple):
    """`metric_fn` takes the predictions and then the labels, unless its arguments' names say otherwise."""

    metric_fn: Callable[..., Any]
    prediction_key: str | None = None
    label_key: str | None = None
    weight_key: str | None = None

    def __call__(self, features: Any, labels: Any, predictions: Any) -> Any:
        first, second, *_ = names = [*inspect.signature(self.metric_fn).parameters, "weights"]
        given = [_chosen(predictions, self.prediction_key, "prediction_key")]
        if not second.startswith("weight"):
            given.append(_chosen(labels, self.label_key, "label_key"))
        if first.startswith(("label", "target")) or second.startswith(("prediction", "logit")):
            given.reverse()
        weights = {"weight" if "weight" in names else "weights": features[self.weight_key]} if self.weight_key else {}
        result = self.metric_fn(*given, **weights)
        return result if isinstance(result, tuple) else tf.metrics.mean(result)


def as_specs(metrics: Any) -> dict[str, MetricSpec]:
    """A metric may also be a function, under its name or under (name, prediction key)."""
    specs = {}
    for label, metric in (metrics or {}).items():
        name, key = label if isinstance(label, tuple) else (label, None)
        specs[name] = metric if isinstance(metric, MetricSpec) else MetricSpec(metric, key)
    return specs


def _chosen(values: Any, key: str | None, argument: str) -> Any:
    named = values if isinstance(values, dict) else {None: values}
    if key is None and len(named) == 1:
        return next(iter(named.values()))
    if key not in named:
        raise ConfigError(f"A MetricSpec needs one of {listed(named)} as its {argument}, not {key!r}.")
    return named[key]


__getattr__ = missing_from("tf.contrib.metrics")
