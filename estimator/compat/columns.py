"""TensorFlow's feature columns hold more than ours do: types for parsing, and functions. This takes them apart."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator import FixedLenFeature, SparseTensor, VarLenFeature
from estimator.compat.tensors import as_array
from estimator.compat.unsupported import OWN_MODEL, refuse
from estimator.errors import ConfigError, DataError, listed

BARE = "x"  # Our name for features that come as one array, which tf.contrib.learn called "".


class Read(NamedTuple):
    """One use of a feature: after `function`, if there is one. Numbers have a `shape`, and ids have none."""

    key: str
    dtype: str
    function: Callable[[Any], Any] | None = None
    shape: tuple[int, ...] | None = None
    default: Any = None

    def spec(self) -> FixedLenFeature | VarLenFeature:
        if self.shape is None:
            return VarLenFeature(self.dtype)
        default = None if self.default is None else np.broadcast_to(self.default, self.shape).ravel().tolist()
        return FixedLenFeature(self.shape, self.dtype, default)


@dataclasses.dataclass(frozen=True)
class Modulo:
    """Brings ids into range. An export does without it, and refuses an id that would need it."""

    size: int

    def __call__(self, ids: Any) -> Any:
        if isinstance(ids, SparseTensor):
            return SparseTensor(ids.indices, ids.values % self.size, ids.dense_shape)
        return np.where(ids == -1, ids, ids % self.size)


Rename = Callable[[Read], str]


class Column:
    """A feature column, with its arguments as attributes. `make(rename)` gives ours, over the renamed features."""

    combiner = "sum"
    scales_by_dimension = False

    def __init__(self, make: Callable[[Rename], Any], reads: Iterable[Read], **arguments: Any) -> None:
        self.make, self.reads, self._arguments = make, list(reads), arguments
        self.name: str = make(lambda read: read.key or BARE).name  # Which also checks the arguments.
        vars(self).update(arguments)

    def __repr__(self) -> str:
        return f"Column({self.name}, {', '.join(f'{name}={value!r}' for name, value in self._arguments.items())})"


def checked(column: Any) -> Column:
    if not isinstance(column, Column):
        raise ConfigError(f"Expected a column made by tf.feature_column or tf.contrib.layers, not {column!r:.80}.")
    return column


def parse_example_spec(feature_columns: Iterable[Column]) -> dict[str, Any]:
    """Returns the FixedLenFeature or VarLenFeature of each feature that the columns read."""
    specs: dict[str, Any] = {}
    for read in (read for column in feature_columns for read in checked(column).reads):
        if specs.setdefault(read.key, spec := read.spec()) != spec:
            raise ConfigError(f"The columns describe the feature {read.key!r} as both {specs[read.key]} and {spec}.")
    return specs


class Towers:
    """A model's columns. A feature that is read through several functions gets a further name for each.

    Attributes:
        ours: Each tower's columns, as our models take them.
    """

    def __init__(self, linear: Any, dnn: Any, sparse_combiner: str = "sum") -> None:
        self.given = {tower: list(map(checked, each or ())) for tower, each in (("linear", linear), ("dnn", dnn))}
        reads = [read for columns in self.given.values() for column in columns for read in column.reads]
        if not reads:
            raise ConfigError("The model needs at least one feature column.")
        functions: dict[str, list[Any]] = collections.defaultdict(list)
        for read in sorted(reads, key=lambda read: read.function is not None):
            if read.function not in functions[read.key]:
                functions[read.key].append(read.function)

        def rename(read: Read) -> str:
            number = functions[read.key].index(read.function)
            return (read.key or BARE) + (f"_normalized_{number}" if number else "")

        self._reads = {rename(read): read for read in reads}
        self.ours = {tower: [column.make(rename) for column in columns] for tower, columns in self.given.items()}
        self.renamed = [read.key for name, read in self._reads.items() if name != (read.key or BARE)]
        self.keys = sorted({read.key or BARE for read in reads})
        self.normalized = sorted(
            {*self.renamed, *(read.key for read in reads if read.function and not isinstance(read.function, Modulo))}
        )
        self._single = {
            rename(read)
            for column in self.given["linear"]
            for read in column.reads
            if {sparse_combiner, column.combiner} != {"sum"} and hasattr(column.make(rename), "ids")
        }

    def features(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what our columns read, from a batch as the input_fn gave it."""
        return {name: self._feature(given, name, read) for name, read in self._reads.items()}

    def _feature(self, given: Mapping[str, Any], name: str, read: Read) -> Any:
        key = read.key if read.key in given else read.key or BARE
        if key not in given:
            raise DataError(f"The model reads the feature {read.key!r}, but the input has only {listed(given)}.")
        value = as_array(given[key])
        if not getattr(value, "ndim", 1):
            raise DataError(f"Feature {key!r} is a single value, but a model takes batches. Add .batch(size).")
        if read.function:
            value = as_array(read.function(value.copy() if isinstance(value, np.ndarray) else value))
        if name in self._single and _has_several(value):
            refuse(f"a linear combiner other than 'sum' over several values of {key!r}", f"Use 'sum', or: {OWN_MODEL}")
        return value.astype(np.float32) if read.shape is not None and getattr(value, "dtype", None) == "f8" else value


def _has_several(value: Any) -> bool:
    if isinstance(value, SparseTensor):
        return len(np.unique(value.indices[:, 0])) < len(value.values)
    return value.size > len(value)
