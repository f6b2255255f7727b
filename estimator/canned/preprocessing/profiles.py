"""The statistics that one pass over the training data collects about a feature, in bounded memory."""

import math
from collections import Counter

import numpy as np

from estimator.errors import DataError
from estimator.feature_column.values import Values

_PENDING_VALUES = 4096
_SAMPLE_ROWS = 16_384
_COUNTED_TOKENS = 200_000


class Moments:
    """The mean and variance of each column of a matrix that arrives in batches, ignoring NaN."""

    def __init__(self) -> None:
        self.count = self.mean = self.variance = np.zeros(1)

    def add(self, matrix: np.ndarray) -> None:
        matrix = matrix.astype(np.float64)
        missing = np.isnan(matrix)
        count = len(matrix) - missing.sum(axis=0)
        matrix[missing] = 0
        mean = matrix.sum(axis=0) / np.maximum(count, 1)
        matrix -= mean
        matrix[missing] = 0
        variance = np.einsum("ij,ij->j", matrix, matrix) / np.maximum(count, 1)
        # Merging means and variances, unlike sums of squares, stays exact for values that are far from zero.
        self.count = self.count + count
        fraction, shift = count / np.maximum(self.count, 1), mean - self.mean
        self.mean = self.mean + fraction * shift
        self.variance = (1 - fraction) * (self.variance + fraction * shift**2) + fraction * variance

    @property
    def deviation(self) -> np.ndarray:
        """The standard deviation, or 1 for a constant column, where dividing would only magnify rounding errors."""
        deviation = np.sqrt(self.variance)
        return np.where(deviation <= 1e-12 * np.abs(self.mean), 1, deviation)


class NumberProfile:
    """A numeric feature's moments and, if it is a scalar, an evenly spaced sample. Call `flush` at the end."""

    def __init__(self, key: str, shape: tuple[int, ...]) -> None:
        self.key, self.shape, self.width = key, shape or (1,), math.prod(shape)
        self.rows, self.moments, self.sample = 0, Moments(), np.empty(0)
        self._pending: list[np.ndarray] = []
        self._stride = 1

    def observe(self, values: Values) -> None:
        self._pending.append(values.numbers(self.key, self.width).copy())  # A generator may refill its arrays.
        if len(self._pending) * values.size * self.width >= _PENDING_VALUES:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        matrix, self._pending = np.concatenate(self._pending), []
        if np.isinf(matrix).any():
            raise DataError(f"Feature {self.key!r} has an infinite value. Correct it, or drop its row.")
        self.moments.add(matrix)
        if self.width == 1:
            self.sample = np.concatenate([self.sample, matrix[-self.rows % self._stride :: self._stride, 0]])
            while len(self.sample) > _SAMPLE_ROWS:
                self.sample, self._stride = self.sample[::2], self._stride * 2
        self.rows += len(matrix)

    @property
    def missing(self) -> int:
        return int(self.rows * self.width - self.moments.count.sum())


class TokenProfile:
    """How often a categorical feature has each value. Past a limit, the rarest are forgotten."""

    def __init__(self, key: str, text: bool) -> None:
        self.key, self._text = key, text
        self.counts: Counter[int | str] = Counter()
        self.total = self._forgotten = 0

    def observe(self, values: Values) -> None:
        tokens = values.tokens(self.key, text=self._text).values.tolist()
        self.total += len(tokens)
        self.counts.update(tokens)
        if len(self.counts) > _COUNTED_TOKENS:
            self._forgotten += len(self.counts) - _COUNTED_TOKENS // 2
            self.counts = Counter(dict(self.counts.most_common(_COUNTED_TOKENS // 2)))

    @property
    def distinct(self) -> int:
        """The number of distinct values. It is an overestimate if a forgotten value occurred again."""
        return len(self.counts) + self._forgotten
