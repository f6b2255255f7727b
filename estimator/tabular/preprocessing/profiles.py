"""The statistics that one pass over the training data collects about a feature, in bounded memory."""

import logging
import math
from collections import Counter

import numpy as np

from estimator.errors import DataError
from estimator.tabular.columns.values import Values

_PENDING_VALUES = 4096
_SAMPLE_ROWS = 16_384
_COUNTED_TOKENS = 200_000
_FLOAT64_NOISE = 1e-15  # A spread below this fraction of the mean is a few of float64's steps.
_FAR_FROM_ZERO = 1000  # Standard deviations. From here on, float32 keeps under four digits of the spread.

_log = logging.getLogger(__name__)


class Moments:
    """The range, mean and spread of each column of a matrix that arrives in batches, ignoring NaN.

    Attributes:
        low, high: The extremes, in the input's dtype, so that whole numbers keep all their digits.
    """

    def __init__(self) -> None:
        self.count = self._mean = self._variance = np.zeros(1)
        self.low = self.high = np.empty(0)
        # Values are divided by 2 ** exponent, which is exact, so that their squares neither overflow nor vanish.
        self._exponent = np.zeros(1, np.int32)

    def add(self, matrix: np.ndarray) -> None:
        if not len(matrix):
            return
        self._widen_range(matrix)
        matrix = np.ldexp(matrix.astype(np.float64), -self._exponent)
        missing = np.isnan(matrix)
        count = len(matrix) - missing.sum(axis=0)
        matrix[missing] = 0
        mean = matrix.sum(axis=0) / np.maximum(count, 1)
        matrix -= mean
        matrix[missing] = 0
        variance = np.einsum("ij,ij->j", matrix, matrix) / np.maximum(count, 1)
        # Merging means and variances, unlike sums of squares, stays exact for values that are far from zero.
        self.count = self.count + count
        fraction = count / np.maximum(self.count, 1)
        shift = mean - self._mean
        self._mean = self._mean + fraction * shift
        self._variance = (1 - fraction) * (self._variance + fraction * shift**2) + fraction * variance

    @property
    def mean(self) -> np.ndarray:
        """Exact for a constant column: at 1e20, a sum's rounding error alone is in the thousands."""
        return np.where(self.low == self.high, self.low, np.ldexp(self._mean, self._exponent))

    @property
    def magnitude(self) -> np.ndarray:
        """The largest absolute value."""
        return np.nan_to_num(np.abs(np.array([self.low, self.high], np.float64)).max(axis=0))

    @property
    def spread(self) -> np.ndarray:
        """The standard deviation."""
        return np.where(self.low == self.high, 0, np.ldexp(np.sqrt(self._variance), self._exponent))

    @property
    def is_flat(self) -> np.ndarray:
        """Whether a column is constant, but for rounding errors."""
        return self.spread <= _FLOAT64_NOISE * np.abs(self.mean)

    @property
    def is_far_from_zero(self) -> np.ndarray:
        return np.abs(self.mean) > _FAR_FROM_ZERO * self.deviation

    @property
    def deviation(self) -> np.ndarray:
        """What to divide by: the spread, but at least 1 for a flat column, so as not to magnify rounding errors."""
        return np.where(self.is_flat, np.maximum(self.spread, 1), self.spread)

    def warn_if_float64_rounds(self, subject: str) -> None:
        """Warns of large values, such as nanoseconds since 1970, that differ only in digits which float64 lacks."""
        lost = self.is_flat & (self.low < self.high) & (self.magnitude > 2**53)
        if lost.any():
            _log.warning(
                "%s only from %s to %s, and float64 rounds much of that away. Subtract a constant first.",
                subject,
                self.low[lost][0],
                self.high[lost][0],
            )

    def _widen_range(self, matrix: np.ndarray) -> None:
        low = np.fmin.reduce(matrix)
        high = np.fmax.reduce(matrix)
        self.low = np.fmin(self.low, low) if self.low.size else low
        self.high = np.fmax(self.high, high) if self.high.size else high
        before = self._exponent
        self._exponent = np.frexp(self.magnitude)[1]
        self._mean = np.ldexp(self._mean, before - self._exponent)
        self._variance = np.ldexp(self._variance, 2 * (before - self._exponent))


class NumberProfile:
    """A numeric feature's moments and, if it is a scalar, an evenly spaced sample. Call `finish` at the end."""

    def __init__(self, key: str, shape: tuple[int, ...]) -> None:
        self.key = key
        self.shape = shape or (1,)
        self.width = math.prod(shape)
        self.rows = 0
        self.moments = Moments()
        self.sample = np.empty(0)
        self._pending: list[np.ndarray] = []
        self._stride = 1

    def observe(self, values: Values) -> None:
        self._pending.append(values.numbers(self.key, self.width).copy())  # A generator may refill its arrays.
        if len(self._pending) * values.size * self.width >= _PENDING_VALUES:
            self._flush()

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and deviation by which to standardize the feature."""
        self._flush()
        moments = self.moments
        mean = self.moments.mean
        moments.warn_if_float64_rounds(f"Feature {self.key!r} ranges")
        if moments.low.dtype == np.float32:  # It is centred in float32, and must give the same when read as float64.
            mean = np.where(moments.is_far_from_zero, mean.astype(np.float32), mean)
        return mean, moments.deviation

    def _flush(self) -> None:
        if not self._pending:
            return
        matrix = np.concatenate(self._pending)
        self._pending = []
        if np.isinf(matrix).any():
            raise DataError(f"Feature {self.key!r} has an infinite value. Correct it, or drop its row.")
        self.moments.add(matrix)
        if self.width == 1:
            self.sample = np.concatenate([self.sample, matrix[-self.rows % self._stride :: self._stride, 0]])
            while len(self.sample) > _SAMPLE_ROWS:
                self.sample = self.sample[::2]
                self._stride *= 2
        self.rows += len(matrix)

    @property
    def missing(self) -> int:
        return int(self.rows * self.width - self.moments.count.sum())

    @property
    def takes_words(self) -> bool:
        """Whether a word may be taken for one more gap. Beside only 0 and 1, "yes" is none."""
        return self.missing > 0 and (self.width > 1 or len(np.unique(self.sample[~np.isnan(self.sample)])) > 2)


class TokenProfile:
    """How often a categorical feature has each value. Past a limit, the rarest are forgotten."""

    def __init__(self, key: str, text: bool) -> None:
        self.key = key
        self._text = text
        self.counts: Counter[int | str] = Counter()
        self.total = 0
        self._forgotten = 0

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
