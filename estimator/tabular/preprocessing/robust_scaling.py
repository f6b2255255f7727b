"""Scales numbers by their median and interquartile range, which outliers do not move, and clips them smoothly."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from estimator.tabular.columns.base import NumericColumn
from estimator.tabular.columns.values import Values
from estimator.tabular.preprocessing.numeric import Scaling

_MAX_SAMPLE_ROWS = 16_384
_MIN_SAMPLE_ROWS = 512
_MAX_SAMPLE_VALUES = 4 << 20
_FLOAT64_NOISE = 1e-15
_LIMIT = 3
_STATE = "robust_scaling"


def fit(columns: Sequence[NumericColumn], batches: Iterable[Values]) -> Scaling:
    """Returns each feature's centre and spread, from an evenly spaced sample of the rows."""
    if not columns:
        return {}
    widths = [column.width for column in columns]
    limit = np.clip(_MAX_SAMPLE_VALUES // sum(widths), _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS)
    parts = []
    rows = 0
    stride = 1
    for values in batches:
        blocks = [values.numbers(column.key, column.width)[-rows % stride :: stride] for column in columns]
        parts.append(np.concatenate(blocks, axis=1, dtype=np.float64))
        rows += values.size
        while math.ceil(rows / stride) > limit:
            parts = [np.concatenate(parts)[::2]]
            stride = 2 * stride
    statistics = np.array([_centre_and_spread(each) for each in np.concatenate(parts).T])
    by_column = np.split(statistics, np.cumsum(widths)[:-1])
    return {column.key: (each[:, 0], each[:, 1]) for column, each in zip(columns, by_column, strict=True)}


def to_state(scaling: Scaling | None) -> dict[str, Any]:
    """Returns what a model adds to its `state_dict`, which is nothing if it does not scale robustly."""
    return {} if scaling is None else {_STATE: {key: np.array(pair).tolist() for key, pair in scaling.items()}}


def from_state(state: Mapping[str, Any]) -> Scaling | None:
    if _STATE not in state:
        return None
    return {key: (np.array(centre), np.array(spread)) for key, (centre, spread) in state[_STATE].items()}


def clip_smoothly(x: np.ndarray) -> np.ndarray:
    """Leaves values near zero as they are, keeps the order of all, and tends to -3 and 3."""
    x = x.clip(-1e9, 1e9)  # The square must not overflow.
    return x / np.sqrt(1 + np.square(x / _LIMIT))


def _centre_and_spread(sample: np.ndarray) -> tuple[float, float]:
    sample = sample[np.isfinite(sample)]
    if not len(sample):
        return 0, 1
    # Values of the sample, and none between two, so that float32 input is centred exactly.
    low, median, high = np.quantile(sample, [0.25, 0.5, 0.75], method="nearest")
    noise = _FLOAT64_NOISE * abs(median)
    if high - low > noise:
        return median, high - low
    # One value fills the middle half, such as the zero of an amount. The others then set the scale.
    distances = np.abs(sample - median)
    others = distances[distances > noise]
    return median, np.median(others) if len(others) else max(1, noise)
