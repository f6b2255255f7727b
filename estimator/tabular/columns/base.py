"""The base classes of feature columns, the dense columns, and their JSON form."""

import bisect
import dataclasses
import functools
import itertools
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, cast

import numpy as np

from estimator.errors import ConfigError, is_count
from estimator.tabular.columns.values import Ragged, Values


class Column(ABC):
    """Describes how features become a model's input. It holds settings only, and is the same in every run."""

    kind: ClassVar[str]  # Its name in checkpoints.

    @property
    @abstractmethod
    def name(self) -> str:
        """Names the column's variables, and orders the input layer."""

    @property
    @abstractmethod
    def features(self) -> tuple[str, ...]:
        """The features that it reads."""

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)  # A column is frozen.

    def _require(self, holds: object, field: str, expected: str) -> None:
        if not holds:
            value = getattr(self, field)
            raise ConfigError(
                f"The {self.kind} column's {field} must be {expected}, not {value!r:.200}.", argument=field
            )

    def _require_count(self, field: str, least: int = 1) -> None:
        self._require(is_count(getattr(self, field), least), field, f"a whole number, {least} or more")
        self._set(**{field: int(getattr(self, field))})


@dataclass(frozen=True)
class FeatureColumn(Column):
    """A column that reads the one feature `key`."""

    key: str

    def __post_init__(self) -> None:
        self._require(isinstance(self.key, str), "key", "the name of a feature")

    @property
    def name(self) -> str:
        return self.key

    @property
    def features(self) -> tuple[str, ...]:
        return (self.key,)


class DenseColumn(Column):
    """Gives each example `width` numbers, so a network can read it."""

    @property
    @abstractmethod
    def width(self) -> int: ...


class CategoricalColumn(Column):
    """Gives each example any number of ids below `size`. A linear model has a weight for each id."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def ids(self, values: Values) -> Ragged:
        """Returns int64 ids, with -1 for a value that is present but unknown."""

    def id_of_cell(self, cells: Mapping[str, Any]) -> int | None:
        """A shortcut for `Values.cells`: the one known id that `ids` would give, or None if it takes `ids` to tell."""
        return None

    def labels(self) -> Sequence[Hashable] | None:
        """Returns what each id stands for, or None if ids mean nothing beyond their number."""
        return None


@dataclass(frozen=True)
class NumericColumn(FeatureColumn, DenseColumn):
    """Numbers.

    Args:
        shape: The shape of one example's values.
        default_value: What replaces a missing value: a number, or "mean" for the mean of the training data.
            Without it, a missing value is an error.
        standardize: Whether to shift and scale the values to mean 0 and standard deviation 1 on the training data.
            By default they are, except after a warm start from TensorFlow. Buckets go by the values as they are.
    """

    kind = "numeric"

    shape: int | Sequence[int] = (1,)
    default_value: float | Literal["mean"] | None = None
    _: KW_ONLY
    standardize: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.shape if isinstance(self.shape, Sequence) else [self.shape]
        self._require(all(map(is_count, sizes)), "shape", "a size or a list of sizes")
        self._set(shape=tuple(map(int, sizes)))
        self._require(self.standardize in (None, True, False), "standardize", "True or False")
        if self.default_value not in (None, "mean"):
            self._require(_is_finite(self.default_value), "default_value", "a number or 'mean'")
            self._set(default_value=float(self.default_value))

    @functools.cached_property
    def width(self) -> int:
        return math.prod(cast(Sequence[int], self.shape))

    @property
    def needs_statistics(self) -> bool:
        return self.standardize or self.default_value == "mean"


@dataclass(frozen=True)
class BucketizedColumn(DenseColumn, CategoricalColumn):
    """The range in which a number lies; a range includes its lower boundary. A network reads it one-hot.

    `source_column` is a numeric column, or the name of a feature. A missing value falls in no range, unless the
    source has a `default_value`.
    """

    kind = "bucketized"

    source_column: str | NumericColumn
    boundaries: Sequence[float]

    def __post_init__(self) -> None:
        self._require(isinstance(self.source_column, str | NumericColumn), "source_column", "a numeric column or name")
        self._set(source_column=self.source)
        self._require(not self.source.needs_statistics, "source_column", "without standardize or default_value='mean'")
        is_numbers = is_list(self.boundaries) and len(self.boundaries) and all(map(_is_finite, self.boundaries))
        self._require(is_numbers and (np.diff(self.boundaries) > 0).all(), "boundaries", "a list of rising numbers")
        self._set(boundaries=tuple(map(float, self.boundaries)))

    @functools.cached_property
    def source(self) -> NumericColumn:
        given = NumericColumn(self.source_column) if isinstance(self.source_column, str) else self.source_column
        return cast(NumericColumn, with_standardize(given, default=False))

    @property
    def name(self) -> str:
        return f"{self.source.key}_bucketized"

    @property
    def features(self) -> tuple[str, ...]:
        return self.source.features

    @property
    def size(self) -> int:
        return self.source.width * (len(self.boundaries) + 1)

    @property
    def width(self) -> int:
        return self.size

    def labels(self) -> Sequence[Hashable]:
        ranges = itertools.pairwise([-math.inf, *self.boundaries, math.inf])
        return list(itertools.product(range(self.source.width), ranges))

    def ids(self, values: Values) -> Ragged:
        source = self.source
        matrix = values.numbers(source.key, source.width)
        if source.default_value is not None:
            matrix = np.where(np.isnan(matrix), source.default_value, matrix)
        # In the values' own precision, or a float32 0.7 would lie below the boundary 0.7.
        boundaries = np.array(self.boundaries, np.float32 if matrix.dtype == np.float32 else np.float64)
        ids = boundaries.searchsorted(matrix, "right") + np.arange(0, self.size, len(boundaries) + 1)
        return Ragged(np.arange(values.size).repeat(source.width), ids.ravel()).where(~np.isnan(matrix.ravel()))

    def id_of_cell(self, cells: Mapping[str, Any]) -> int | None:
        cell = cells.get(self.source.key)
        if isinstance(cell, int | float) and self.source.width == 1 and not math.isnan(cell):
            return bisect.bisect_right(self.boundaries, float(cell))
        return None


@dataclass(frozen=True)
class _Wrapper(DenseColumn):
    categorical_column: CategoricalColumn

    def __post_init__(self) -> None:
        self._require(isinstance(self.categorical_column, CategoricalColumn), "categorical_column", "categorical")

    @property
    def name(self) -> str:
        return f"{self.categorical_column.name}_{self.kind}"

    @property
    def features(self) -> tuple[str, ...]:
        return self.categorical_column.features


@dataclass(frozen=True)
class IndicatorColumn(_Wrapper):
    """How often an example has each id: one-hot, for a feature with one value."""

    kind = "indicator"

    @property
    def width(self) -> int:
        return self.categorical_column.size


@dataclass(frozen=True)
class EmbeddingColumn(_Wrapper):
    """A trained vector of `dimension` for each id. `combiner` pools an example's vectors; no id gives zeros."""

    kind = "embedding"

    dimension: int
    combiner: Literal["mean", "sqrtn", "sum"] = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("dimension")
        self._require(self.combiner in ("mean", "sqrtn", "sum"), "combiner", "mean, sqrtn or sum")

    @property
    def width(self) -> int:
        return self.dimension


def categorical_of(column: Column) -> CategoricalColumn | None:
    """Returns the column whose ids lie behind `column`, if there is one."""
    if isinstance(column, _Wrapper):
        return column.categorical_column
    return column if isinstance(column, CategoricalColumn) else None


def with_standardize(column: Column, *, default: bool) -> Column:
    """Settles the `standardize` of a numeric column that leaves it open."""
    is_open = isinstance(column, NumericColumn) and column.standardize is None
    return dataclasses.replace(cast(NumericColumn, column), standardize=default) if is_open else column


def to_plain(value: Any) -> Any:
    """Converts columns, alone or in a list, to data that JSON can hold."""
    if isinstance(value, Column) and dataclasses.is_dataclass(value):
        fields = {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"column": value.kind, **fields}
    if is_list(value):
        return [item if type(item) in (str, int) else to_plain(item) for item in value]  # A vocabulary has millions.
    return value.item() if isinstance(value, np.generic) else value


def from_plain(value: Any) -> Any:
    """Undoes `to_plain`."""
    if isinstance(value, dict):
        fields = {name: from_plain(item) for name, item in value.items()}
        return _classes_by_kind(Column)[fields.pop("column")](**fields)
    return [from_plain(item) for item in value] if isinstance(value, list) else value


def is_list(value: object) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _classes_by_kind(base: Any) -> dict[str, type]:
    below = {kind: cls for subclass in base.__subclasses__() for kind, cls in _classes_by_kind(subclass).items()}
    return below | ({vars(base)["kind"]: base} if "kind" in vars(base) else {})
