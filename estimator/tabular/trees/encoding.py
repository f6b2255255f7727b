"""From a batch's features to the matrix that trees split: float64, with NaN for a missing value."""

from collections.abc import Sequence

import numpy as np

from estimator.errors import ConfigError, DataError
from estimator.tabular.columns.base import (
    BucketizedColumn,
    CategoricalColumn,
    Column,
    EmbeddingColumn,
    IndicatorColumn,
    NumericColumn,
)
from estimator.tabular.columns.values import Values
from estimator.tabular.preprocessing.numeric import Scaling

_MAX_CATEGORIES = 100_000  # Each split on categories stores a bit for every id.
_MAX_INDICATORS = 10_000


class Encoder:
    """Numbers are not scaled, which would change no split.

    Attributes:
        categorical: The places in a row that hold ids, whose order means nothing.
    """

    def __init__(self, columns: Sequence[Column], scaling: Scaling) -> None:
        self._scaling = scaling
        self.width = 0
        self._places: list[tuple[Column, slice]] = []
        self.categorical: list[int] = []
        for column in columns:
            if isinstance(column, CategoricalColumn) and not isinstance(column, BucketizedColumn):
                self.categorical.append(self.width)
            self._places.append((column, slice(self.width, self.width + _width(column))))
            self.width += _width(column)

    def __call__(self, values: Values) -> np.ndarray:
        matrix = np.full((values.size, self.width), np.nan)
        for column, place in self._places:
            if isinstance(column, NumericColumn):
                matrix[:, place] = self._numbers(column, values)
            elif isinstance(column, BucketizedColumn):
                rows, ids = column.ids(values)
                offsets, buckets = np.divmod(ids, len(column.boundaries) + 1)
                matrix[rows, place.start + offsets] = buckets
            elif isinstance(column, IndicatorColumn):
                rows, ids = column.categorical_column.ids(values)
                matrix[:, place] = 0
                np.add.at(matrix, (rows[ids >= 0], place.start + ids[ids >= 0]), 1)
            elif isinstance(column, CategoricalColumn):
                rows, ids = column.ids(values)
                if (rows[1:] == rows[:-1]).any():
                    raise DataError(
                        f"The column {column.name!r} has several values for one example, and trees read one category. "
                        "Wrap it in an indicator_column."
                    )
                matrix[rows, place.start] = np.where(ids < 0, np.nan, ids)
        if np.isinf(matrix).any():
            key = next(column.features[0] for column, place in self._places if np.isinf(matrix[:, place]).any())
            raise DataError(f"Feature {key!r} has an infinite value. Correct it, or drop its row.")
        return matrix

    def _numbers(self, column: NumericColumn, values: Values) -> np.ndarray:
        numbers = values.numbers(column.key, column.width)
        if column.default_value is None or not (missing := np.isnan(numbers)).any():
            return numbers
        default = self._scaling[column.key][0] if column.default_value == "mean" else column.default_value
        return np.where(missing, default, numbers.astype(np.float64))


def check_columns(columns: Sequence[Column]) -> None:
    for column in columns:
        if isinstance(column, EmbeddingColumn):
            raise ConfigError(f"Trees cannot train the embedding {column.name!r}. Give them the categorical column.")
        if not isinstance(column, NumericColumn | IndicatorColumn | CategoricalColumn):
            raise ConfigError(f"Trees read numeric, categorical and indicator columns, and {column.name!r} is none.")
        if isinstance(column, IndicatorColumn):
            size = column.width
            most = _MAX_INDICATORS
        else:
            size = column.size if isinstance(column, CategoricalColumn) else 0
            most = _MAX_CATEGORIES
        if size > most:
            raise ConfigError(
                f"The column {column.name!r} has {size:,} ids, and trees read at most {most:,} in a column of its "
                "kind. Give it fewer buckets, or a shorter vocabulary."
            )


def _width(column: Column) -> int:
    if isinstance(column, BucketizedColumn):
        return column.source.width
    return column.width if isinstance(column, NumericColumn | IndicatorColumn) else 1
