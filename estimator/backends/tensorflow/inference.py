"""Evaluation and prediction, each in a graph of its own that the caller has made the default."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from estimator.backends.tensorflow import tf
from estimator.errors import ConfigError, DataError

_END = (tf.errors.OutOfRangeError, StopIteration)


def metric_ops(loss: Any, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Returns each metric's value, and the operations that update them. The loss is the mean of the batches'."""
    if "loss" in given:
        raise ConfigError("A metric cannot be called 'loss', which is the model's own. Give it another name.")
    pairs = {"loss": tf.metrics.mean(loss)}
    for name, metric in given.items():
        if hasattr(metric, "result"):  # One of Keras', on which update_state has been called.
            for variable in metric.variables:
                tf.add_to_collection(tf.GraphKeys.LOCAL_VARIABLES, variable)
            metric = metric.result(), metric.updates
        if not (isinstance(metric, tuple | list) and len(metric) == 2):
            raise ConfigError(f"The metric {name!r} must be a value and an update, as from tf.metrics: {metric!r}.")
        pairs[name] = metric
    return {name: value for name, (value, _) in pairs.items()}, [update for _, update in pairs.values()]


def evaluate(session: Any, values: Mapping[str, Any], updates: list[Any], steps: int | None) -> dict[str, Any]:
    if not sum(1 for _ in batches(session, updates, steps)):
        raise DataError("The evaluation input has no batches.")
    return session.raw_session().run(values)


def batches(session: Any, fetches: Any, limit: int | None) -> Iterator[Any]:
    """Runs until the input ends, a hook stops it, or it has run `limit` times."""
    with contextlib.suppress(*_END):
        for _ in itertools.islice(iter(session.should_stop, True), limit):
            yield session.run(fetches)


def select(predictions: Any, keys: Any) -> Any:
    if keys is None:
        return predictions
    if not isinstance(predictions, Mapping):
        raise ConfigError("predict_keys chooses among a dict of predictions, but the model has only one.")
    chosen = {key: value for key, value in predictions.items() if key in keys}
    if not chosen:
        raise ConfigError(
            f"None of predict_keys, {keys!r}, is among the predictions: {', '.join(map(str, predictions))}."
        )
    return chosen


def examples_of(batch: Any) -> Iterator[Any]:
    if not isinstance(batch, Mapping):
        return iter(batch)
    lengths = {key: np.shape(value)[:1] for key, value in batch.items()}
    if len(set(lengths.values())) > 1 or () in lengths.values():
        raise ConfigError(
            f"The predictions do not all have a row for each example: their first axes are {lengths}. "
            "Choose some with predict_keys, or give yield_single_examples=False."
        )
    return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
