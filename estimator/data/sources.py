"""Where a Dataset's examples come from. A source only finds rows by number; order and position are not its concern."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from estimator.data.batches import Batch, SparseTensor, leaves, select
from estimator.data.checksum import checksum_of
from estimator.data.containers import DenseRows, Hint, frame_columns, is_data_frame, to_array, with_hint
from estimator.errors import DataError

_WINDOW_BYTES = 1 << 20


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
    And it may have the `split` of a table that its rows are from.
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
    """The rows that were read from table files. They are a private copy, so their checksums can be kept."""

    is_converted = False  # Whether any column is not stored as it is read, so that a sample may vary by release.
    parting_copies: "TableSource | None" = None  # The same split, had it taken no heed of copies.
    read_again: Callable[..., Any]  # Calls the reader once more, with these arguments changed.

    def __init__(
        self, rows: Rows, name: str, origins: Callable[[np.ndarray], list[str] | None], hints: Mapping[str, Hint]
    ) -> None:
        """`origins` labels rows by their numbers before any split. `hints` are for features, by name."""
        self._rows = rows
        self.split = rows if isinstance(rows, Split) else None
        self.name = name
        self._origins = origins
        self._hints = hints
        self.window_rows = rows.window_rows
        self.block_rows = rows.block_rows
        self._checksums: dict[range, str] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, rows: np.ndarray) -> Batch:
        features, labels = self._rows.read(rows)
        for name, hint in self._hints.items():
            column = features[name]
            if isinstance(column, SparseTensor):
                features[name] = SparseTensor(column.indices, with_hint(column.values, hint), column.dense_shape)
            else:
                features[name] = with_hint(column, hint)
        return features, labels

    def checksum(self, rows: slice) -> str:
        numbers = range(len(self))[rows]
        if numbers not in self._checksums:
            windows = (numbers[start : start + self.window_rows] for start in range(0, len(numbers), self.window_rows))
            batches = (self.read(np.arange(each.start, each.stop, each.step)) for each in windows)
            self._checksums[numbers] = checksum_of(batches)
        return self._checksums[numbers]

    def origins(self, rows: np.ndarray) -> list[str] | None:
        return self._origins(self.split.rows[rows] if self.split else rows)


class Split:
    """Some rows of a table, which are about `fraction` of them."""

    def __init__(self, table: Rows, rows: np.ndarray, fraction: float) -> None:
        self.table = table
        self.rows = rows
        self.window_rows = max(1, int(table.window_rows * fraction))
        self.block_rows = table.block_rows and max(1, int(table.block_rows * fraction))

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, rows: np.ndarray) -> Batch:
        return self.table.read(self.rows[rows])


def _arrays(value: Any, name: str) -> Any:
    if isinstance(value, SparseTensor):
        return value
    if isinstance(value, Mapping):
        return {key: _arrays(item, f"{name}[{key!r}]") for key, item in value.items()}
    if hasattr(value, "tocsr"):
        return DenseRows(value)
    try:
        array = to_array(value)
    except ValueError as error:
        raise DataError(f"{name} is not an array: {error} For rows of unequal length, use a SparseTensor.") from error
    if array.ndim == 0:
        advice = "Pass a function, a Dataset or a stream of batches by keyword, as input_fn=."
        if isinstance(value, str | os.PathLike):
            advice = "Give the values themselves, or read a file with input_fn=read_csv(path, label=...) or its kin."
        elif hasattr(value, "collect"):
            advice = "Call its collect() first."
        raise DataError(f"{name} must have one row per example, but it is a {type(value).__name__}. {advice}")
    return array
