"""Checks what goes into a model and what comes out, and explains a failure whose cause is the batch."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from estimator.errors import ConfigError, DataError, EstimatorError

FeatureShapes = frozenset[tuple[str, tuple[int, ...]]]  # Each feature's name, and its shape for one example.


class MissingFeatureError(DataError, KeyError):
    """A DataError that code which looks features up can catch as a KeyError."""


class _Features(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise MissingFeatureError(
            f"The model reads the feature {name!r}, but the input has: {', '.join(map(str, self))}."
        )


def checked_features(features: Any) -> Any:
    """Returns the features as a dict that, asked for one it lacks, lists those it has."""
    return _Features(features) if type(features) is dict else features


def feature_shapes(features: Any) -> FeatureShapes:
    items = features.items() if isinstance(features, Mapping) else ()
    return frozenset((name, tuple(getattr(value, "shape", ()))[1:]) for name, value in items)


def describe_shape_changes(features: Any, trained_shapes: FeatureShapes | None) -> str:
    """Names the features whose shape has changed. That alone is no fault: sequences may differ in length."""
    before = dict(trained_shapes or ())
    return "; ".join(
        f"{name!r} has shape {shape} for each example, but had {before[name]} in training"
        for name, shape in sorted(feature_shapes(features), key=str)
        if before.get(name, shape) != shape
    )


def example_weights(features: Mapping[str, Any], name: str, rows: int) -> Any:
    if name not in features:
        raise DataError(f"weight_column_name is {name!r}, but the features are: {', '.join(features)}.")
    weights = features[name].reshape(-1)
    if len(weights) != rows:
        raise DataError(f"The weight column {name!r} has {len(weights)} values in a batch of {rows}. Give one a row.")
    if isinstance(weights, np.ndarray) and weights.min(initial=0) < 0:  # On a device, looking would stall the step.
        raise DataError(f"The weight column {name!r} holds {weights.min()}, but weights are 0 or more.")
    return weights


def check_predictions(predictions: Any) -> Mapping[str, Any]:
    if not isinstance(predictions, Mapping):
        raise ConfigError(f"forward must return a dict such as {{'scores': ...}}, not {type(predictions).__name__}.")
    return predictions


def with_row_axis(predictions: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the scalars among the predictions for a batch of one row the axis that `squeeze()` has taken."""
    return {name: each.reshape(1) if getattr(each, "shape", None) == () else each for name, each in predictions.items()}


@contextlib.contextmanager
def explaining_batch_errors(
    features: Any, trained_shapes: FeatureShapes | None, *, lacks_labels: bool = False
) -> Iterator[None]:
    """Raises a DataError from a failure that a changed shape or absent labels account for."""
    try:
        yield
    except EstimatorError:
        raise
    except (ValueError, TypeError, IndexError, AttributeError, RuntimeError) as error:
        if "more than 1 value per channel" in str(error):
            raise DataError(
                f"Batch norm cannot train on a batch of one row, such as the last of an epoch ({error}). Leave that "
                "row out with a DataLoader's drop_last=True or Dataset.batch(size, drop_remainder=True), or choose "
                "a batch_size that leaves a longer remainder."
            ) from error
        if lacks_labels and "NoneType" in str(error):
            raise DataError(
                f"The input has no labels, and the model fails without them ({error}). "
                "Give y, or name the label column."
            ) from error
        if changes := describe_shape_changes(features, trained_shapes):
            raise DataError(f"The model cannot take this input: {changes}. It failed with: {error}") from error
        raise
