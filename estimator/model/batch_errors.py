"""Turns a failure in a model's code into a clear DataError when the batch is its cause."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from estimator.errors import DataError, EstimatorError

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
