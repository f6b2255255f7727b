"""tf.contrib.metrics, whose functions take the predictions first, and the MetricSpec that applies one."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from estimator.compat import metrics
from estimator.compat.unsupported import missing_from, refuse
from estimator.errors import ConfigError, listed

_LABELS, _PREDICTIONS = {"labels", "label", "targets", "target"}, {"predictions", "prediction", "logits", "logit"}


def _streaming(metric: Callable[..., Any]) -> Callable[..., Any]:
    def streaming(predictions: Any, labels: Any, weights: Any = None, **options: Any) -> Any:
        return metric(labels, predictions, weights, **options)

    return streaming


streaming_accuracy = _streaming(metrics.accuracy)
streaming_auc = _streaming(metrics.auc)
streaming_precision = _streaming(metrics.precision)
streaming_recall = _streaming(metrics.recall)
streaming_mean_absolute_error = _streaming(metrics.mean_absolute_error)
streaming_mean_squared_error = _streaming(metrics.mean_squared_error)
streaming_root_mean_squared_error = _streaming(metrics.root_mean_squared_error)
streaming_mean = metrics.mean


@dataclasses.dataclass(frozen=True)
class MetricSpec:
    """`metric_fn` is called once, with the NumPy arrays of the whole evaluation."""

    metric_fn: Callable[..., Any]
    prediction_key: str | None = None
    label_key: str | None = None
    weight_key: str | None = None

    def __call__(self, labels: Any, predictions: Any, weights: Any) -> Any:
        names = list(inspect.signature(self.metric_fn).parameters)
        options = {"weight" if "weight" in names else "weights": weights} if self.weight_key else {}
        if _LABELS.intersection(names[:1]) or _PREDICTIONS.intersection(names[1:2]):
            return self.metric_fn(labels, predictions, **options)
        if len(names) > 1 and names[1] not in ("weights", "weight"):
            return self.metric_fn(predictions, labels, **options)
        return self.metric_fn(predictions, **options)


def resolve(given: Mapping[Any, Any], keys: Sequence[str], weight_column: str | None) -> dict[str, Any]:
    """Returns our metrics for MetricSpecs, or for functions by name or by (name, prediction key)."""
    resolved = {}
    for name, spec in given.items():
        name, key = name if isinstance(name, tuple) else (name, None)
        spec = spec if isinstance(spec, MetricSpec) else MetricSpec(spec, key)
        if (key := spec.prediction_key or (keys[0] if len(keys) == 1 else None)) not in keys:
            raise ConfigError(f"The metric {name!r} needs one of {listed(keys)} as its prediction_key, not {key!r}.")
        if spec.weight_key not in (None, weight_column):
            refuse(f"the weight_key {spec.weight_key!r}", "Give it as the model's weight_column_name too")
        if spec.label_key:
            refuse("a MetricSpec's label_key", "Leave it out, as a canned model has one tensor of labels")
        resolved[name] = metrics.Collected(spec, str(key))
    return resolved


__getattr__ = missing_from("tf.contrib.metrics")
