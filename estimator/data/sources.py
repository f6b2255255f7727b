"""Where a Dataset's examples come from. A source only finds rows by number; order and position are not its concern."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from estimator.data.batches import Batch, SparseTensor, frame_columns, is_data_frame, leaves, select, series_values
from estimator.data.checksum import checksum_by_reading, checksum_of
from estimator.errors import ConfigError, DataError

_WINDOW_BYTES = 1 << 20
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Rows(Protocol):
    """A fixed number of examples that can be read in any order.

    Attributes:
        window_rows: About how many rows to ask for at once.
        block_rows: How many neighbouring rows cost no more to read than one, or None if neighbours gain nothing.
            A shuffle keeps the rows of a block within one window.
    """

    window_rows: int
    block_rows: int | None

    def __len__(self) -> int: ...

    def read(self, rows: np.ndarray) -> Batch:
        """Returns these rows, in this order, in arrays that the caller may change. Any thread may call it."""


class RowSource(Rows, Protocol):
    """Rows that a run can recognise, and call by `name` in its messages.

    A source may also have `origins(rows)`, which returns a label such as "train.csv:123" for each of these rows, or
    None if it cannot tell. Only a replay calls it, so it may be slow.
    """

    name: str

    def checksum(self, rows: slice) -> str:
        """Returns a checksum of all that these rows hold."""


class ArraySource:
    """Examples that are in memory, or mapped into it."""

    name = "arrays"
    block_rows: int | None = None

    def __init__(self, x: Any, y: Any = None) -> None:
        if is_data_frame(x):
            x = frame_columns(x)
        self._features = _arrays(x, "x") if isinstance(x, Mapping) else {"x": _arrays(x, "x")}
        self._labels = None if y is None else _arrays(y, "y")

        lengths = {name: len(leaf) for name, tree in self._features.items() for leaf in leaves(tree)}
        if not lengths:
            raise DataError("x has no columns.")
        self._length = next(iter(lengths.values()))
        label_lengths = [("y", len(leaf)) for leaf in leaves(self._labels)]
        for name, length in [*lengths.items(), *label_lengths]:
            if length != self._length:
                raise DataError(
                    f"{next(iter(lengths))!r} has {self._length} rows, but {name!r} has {length}. "
                    "Every feature and label needs one row per example."
                )
        if not self._length:
            raise DataError("x has no rows.")
        size = sum(getattr(leaf, "values", leaf).nbytes for leaf in leaves((self._features, self._labels)))
        self.window_rows = max(1, min(8192, _WINDOW_BYTES * self._length // max(size, 1)))

    def __len__(self) -> int:
        return self._length

    def read(self, rows: np.ndarray) -> Batch:
        return select(self._features, rows), select(self._labels, rows)

    def checksum(self, rows: slice) -> str:
        """Reads the arrays anew at each call, as their owner may have changed them in place."""
        return checksum_of([(self._features, self._labels)], rows)

    def origins(self, rows: np.ndarray) -> list[str]:
        return [f"index {row}" for row in rows.tolist()]


class TableSource:
    """The rows that were read from CSV or Parquet files. They are a private copy, so their checksums can be kept."""

    def __init__(self, rows: Rows, name: str, origins: Callable[[np.ndarray], list[str] | None]) -> None:
        """`origins` labels rows by their numbers in the whole table, before any split."""
        self._rows, self.name, self._origins = rows, name, origins
        self.window_rows, self.block_rows = rows.window_rows, rows.block_rows
        self._checksums: dict[range, str] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, rows: np.ndarray) -> Batch:
        return self._rows.read(rows)

    def checksum(self, rows: slice) -> str:
        numbers = range(len(self))[rows]
        if numbers not in self._checksums:
            self._checksums[numbers] = checksum_by_reading(self.read, numbers, self.window_rows)
        return self._checksums[numbers]

    def origins(self, rows: np.ndarray) -> list[str] | None:
        return self._origins(self._rows.source_rows(rows) if isinstance(self._rows, Split) else rows)


class Split:
    """A train/validation split: the rows `i` for which `i * golden ratio % 1` lies within `split`.

    This spreads any fraction evenly, even over a sorted file. It depends on no seed, and a row stays in its split
    when the file grows.
    """

    def __init__(self, source: Rows, split: tuple[float, float]) -> None:
        if np.shape(split) != (2,) or not 0 <= split[0] < split[1] <= 1:
            raise ConfigError(f"split must be a start and a stop between 0 and 1, such as (0, 0.8), not {split!r}.")
        points = np.arange(len(source)) * _GOLDEN_RATIO % 1
        self._source, self._rows = source, np.flatnonzero((split[0] <= points) & (points < split[1]))
        if not len(self._rows):
            raise DataError(f"split {split} holds none of the table's {len(source)} rows. Widen it.")
        fraction = split[1] - split[0]
        self.window_rows = max(1, int(source.window_rows * fraction))
        self.block_rows = source.block_rows and max(1, int(source.block_rows * fraction))

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, rows: np.ndarray) -> Batch:
        return self._source.read(self.source_rows(rows))

    def source_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._rows[rows]


def _arrays(value: Any, name: str) -> Any:
    if isinstance(value, SparseTensor):
        return value
    if isinstance(value, Mapping):
        return {key: _arrays(item, f"{name}[{key!r}]") for key, item in value.items()}
    try:
        array = series_values(value) if hasattr(value, "to_numpy") else np.asarray(value)
    except ValueError as error:
        raise DataError(f"{name} is not an array: {error} For rows of unequal length, use a SparseTensor.") from error
    if array.ndim == 0:
        raise DataError(
            f"{name} must have one row per example, but it is a {type(value).__name__}. "
            "Pass a function, a Dataset or a stream of batches as input_fn."
        )
    return array
