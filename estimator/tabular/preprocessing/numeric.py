"""From a batch's numeric features to one float32 matrix."""

from collections.abc import Mapping, Sequence

import numpy as np

from estimator.errors import DataError
from estimator.optimizers.gradients import is_finite
from estimator.tabular.columns.base import NumericColumn
from estimator.tabular.columns.values import Values

Scaling = Mapping[str, tuple[np.ndarray, np.ndarray]]  # The mean and standard deviation of each feature.


class NumericBlock:
    """Concatenates numeric columns, then standardizes and imputes them all at once, as a table may have hundreds."""

    def __init__(self, columns: Sequence[NumericColumn], scaling: Scaling) -> None:
        self._widths = {column.key: column.width for column in columns}
        self._keys = [column.key for column in columns for _ in range(column.width)]
        self._standardizes = any(column.standardize for column in columns)
        blocks = [np.empty((3, 0)), *(scaling_terms(column, scaling) for column in columns)]
        shift, factor, self._fill = np.concatenate(blocks, axis=1)
        terms = np.array([shift, factor])
        self._double = terms
        self._single = terms
        if (np.abs(terms) <= np.finfo(np.float32).max).all():
            self._single = terms.astype(np.float32)

    def __call__(self, values: Values) -> np.ndarray:
        """Returns a matrix that may share memory with the input."""
        matrix = self._gather(values)
        if self._standardizes:
            # Values that need float64 are centred before they are rounded to float32.
            shift, factor = self._single if np.can_cast(matrix.dtype, np.float32) else self._double
            matrix = matrix - shift
            matrix *= factor
        matrix = matrix.astype(np.float32, copy=False)
        return matrix if is_finite(matrix.ravel("K")) else self._filled(matrix)

    def _gather(self, values: Values) -> np.ndarray:
        if not self._widths:
            return np.empty((values.size, 0), np.float32)
        if len(self._keys) == len(self._widths) > 1:
            return values.table(self._keys)
        blocks = [values.numbers(key, width) for key, width in self._widths.items()]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)

    def _filled(self, matrix: np.ndarray) -> np.ndarray:
        matrix = np.where(np.isnan(matrix), self._fill.astype(np.float32), matrix)
        finite = np.isfinite(matrix).all(axis=0)
        if finite.all():
            return matrix
        place = finite.argmin()
        key = self._keys[place]
        if np.isinf(matrix[:, place]).any():
            raise DataError(f"Feature {key!r} has an infinite value, or one too large. Correct it, or drop its row.")
        raise DataError(
            f"Feature {key!r} has a missing value. Give its numeric_column a default_value: a number, or 'mean'."
        )


def scaling_terms(column: NumericColumn, scaling: Scaling) -> np.ndarray:
    """Returns three rows: what to subtract, what to multiply by, and the scaled value for a missing one."""
    mean, deviation = scaling[column.key] if column.needs_statistics else (0, 1)
    shift, factor = (mean, 1 / deviation) if column.standardize else (0, 1)
    default = mean if column.default_value == "mean" else np.array(column.default_value, float)  # None is NaN.
    return np.array([np.broadcast_to(term, column.width) for term in (shift, factor, (default - shift) * factor)])
