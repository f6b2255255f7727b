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
        self.width = 0
        self._places: list[tuple[Column, slice]] = []
        self.categorical: list[int] = []
        for column in columns:
            if isinstance(column, CategoricalColumn) and not isinstance(column, BucketizedColumn):
                self.categorical.append(self.width)
            self._places.append((column, slice(self.width, self.width + _width(column))))
            self.width += _width(column)
        scalars = [(column, place) for column, place in self._places if _is_scalar(column)]
        self._scalar_keys = [column.features[0] for column, _ in scalars]
        self._scalar_places = np.array([place.start for _, place in scalars], np.intp)
        self._categories = [(each, place) for each, place in self._places if isinstance(each, CategoricalColumn)]
        self._vectors = [
            (each, place)
            for each, place in self._places
            if not (_is_scalar(each) or isinstance(each, CategoricalColumn))
        ]
        self._defaults = np.full(self.width, np.nan)
        for column, place in self._places:
            if isinstance(column, NumericColumn) and column.default_value is not None:
                is_mean = column.default_value == "mean"
                self._defaults[place] = scaling[column.key][0] if is_mean else column.default_value

    def __call__(self, values: Values) -> np.ndarray:
        matrix = np.full((values.size, self.width), np.nan)
        if self._scalar_keys:
            matrix[:, self._scalar_places] = values.table(self._scalar_keys)
        for column, place in self._vectors:
            _fill(matrix[:, place], column, values)
        for column, place in self._categories:
            if (only := column.id_of_cell(values.cells)) is None:
                _fill(matrix[:, place], column, values)
            else:
                matrix[0, place.start] = only
        if np.isfinite(matrix).all():
            return matrix
        np.copyto(matrix, self._defaults, where=np.isnan(matrix))
        if np.isinf(matrix).any():
            key = next(column.features[0] for column, place in self._places if np.isinf(matrix[:, place]).any())
            raise DataError(f"Feature {key!r} has an infinite value. Correct it, or drop its row.")
        return matrix


def _fill(block: np.ndarray, column: Column, values: Values) -> None:
    """Writes a column into its part of the matrix, which is all NaN."""
    if isinstance(column, NumericColumn):
        block[:] = values.numbers(column.key, column.width)
    elif isinstance(column, BucketizedColumn):
        rows, ids = column.ids(values)
        offsets, buckets = np.divmod(ids, len(column.boundaries) + 1)
        block[rows, offsets] = buckets
    elif isinstance(column, IndicatorColumn):
        rows, ids = column.categorical_column.ids(values)
        block[:] = 0
        np.add.at(block, (rows[ids >= 0], ids[ids >= 0]), 1)
    elif isinstance(column, CategoricalColumn):
        rows, ids = column.ids(values)
        if (rows[1:] == rows[:-1]).any():
            raise DataError(
                f"The column {column.name!r} has several values for one example, and trees read one category. "
                "Wrap it in an indicator_column."
            )
        block[rows, 0] = np.where(ids < 0, np.nan, ids)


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


def _is_scalar(column: Column) -> bool:
    return isinstance(column, NumericColumn) and column.width == 1


def _width(column: Column) -> int:
    if isinstance(column, BucketizedColumn):
        return column.source.width
    return column.width if isinstance(column, NumericColumn | IndicatorColumn) else 1
