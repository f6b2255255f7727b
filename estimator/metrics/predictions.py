"""Finds the prediction that a metric reads, and checks that the labels fit it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from estimator.errors import ConfigError, DataError

Predictions = Mapping[str, np.ndarray]


def find_key(metric: object, predictions: Predictions, key: str | None, defaults: Sequence[str] = ()) -> str:
    """Returns `key` if given, else the first default that the model predicts, else the model's only prediction."""
    wanted = defaults if key is None else [key]
    for name in wanted:
        if name in predictions:
            return name
    if key is None and len(predictions) == 1:
        return next(iter(predictions))
    raise ConfigError(
        f"{type(metric).__name__} reads the prediction {' or '.join(map(repr, wanted))}, but the model's predictions "
        f"are {list(predictions)}. Choose one with key=."
    )


def as_rows(values: np.ndarray) -> np.ndarray:
    """Returns one row per example, so that [n] and [n, 1] are the same thing and never broadcast."""
    array = np.atleast_1d(values)
    return array.reshape(len(array), math.prod(array.shape[1:]))


def labels_like(metric: object, predicted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the labels in the shape of `predicted`, which has one row per example."""
    if labels is None:
        raise DataError(f"{type(metric).__name__} needs labels, but the input has none.")
    rows = as_rows(labels)
    if rows.shape != predicted.shape:
        raise DataError(
            f"{type(metric).__name__} needs one label for each predicted value or class, shape {predicted.shape}, "
            f"but the labels have shape {np.shape(labels)}. Give classes as ids, not one-hot, and their scores along "
            "the last axis. If an example has several labels, predict the probability of each as 'logistic'."
        )
    if rows.dtype == object:  # As pandas hands over text and nullable numbers.
        rows = np.array(rows.tolist()).reshape(rows.shape)
    if (rows.dtype.kind in "SU") != (predicted.dtype.kind in "SUO"):
        raise DataError(
            f"{type(metric).__name__} cannot compare {predicted.dtype} predictions with {rows.dtype} labels. "
            "Give classes as integer ids."
        )
    return rows
