"""The `split`, `split_group` and `split_time` arguments of a table reader."""

import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from estimator.data import copies, splits
from estimator.data.sources import Rows
from estimator.data.table_split import TableSplit
from estimator.data.tabular.columns import ColumnRequest
from estimator.data.tabular.encoded_text import decoded
from estimator.errors import ConfigError, DataError


class RowSelection:
    """Pass a table's chunks through `watch`, and then its rows to `apply`."""

    def __init__(self, split: tuple[float, float] | None, group: str | None, time: str | None) -> None:
        self._split = split
        self._by_group = group is not None
        self.column = group if self._by_group else time
        self._option = f"{'split_group' if self._by_group else 'split_time'} {self.column!r}"
        self._keys: list[np.ndarray] = []
        if group is not None and time is not None:
            raise ConfigError("A group's rows may be both early and late, so give split_group or split_time, not both.")
        if split is not None:
            splits.check_split(split)
        elif self.column is not None:
            raise ConfigError(f"{self._option} has no effect without split. Add one, such as split: [0, 0.8].")

    def watch(self, tables: Iterator[pa.Table], request: ColumnRequest) -> Iterator[pa.Table]:
        """Notes the column to split by, and drops it unless it is also a feature or a label."""
        for table in tables:
            if self.column is not None:
                self._keys.append(self._keys_of(decoded(table[self.column])))
                if self.column not in (*(request.features or ()), *request.labels):
                    table = table.drop_columns(self.column)
            yield table

    def apply(self, rows: Rows, *, keeps_copies: bool) -> Rows:
        if self._split is None:
            return rows
        find_positions = functools.partial(self._positions, rows, keeps_copies=keeps_copies)
        positions = find_positions()
        chosen = splits.rows_within(positions, self._split)
        if not len(chosen):
            cause = f", as {self._option} has only {len(np.unique(positions)):,} different values" if self._keys else ""
            raise DataError(f"split {self._split} holds none of the table's {len(rows)} rows{cause}. Widen it.")
        return TableSplit(rows, chosen, self._split[1] - self._split[0], find_positions)

    def _keys_of(self, column: pa.ChunkedArray) -> np.ndarray:
        """Returns a few bytes for each row: its time, or its group's position with and without `merge_spellings`."""
        if pa.types.is_nested(column.type):
            raise DataError(f"{self._option} holds lists, but a split needs one value in each row.")
        values = column.to_numpy()
        if not self._by_group:
            return splits.parse_times(values, str(self.column))
        return np.column_stack([splits.group_positions(values, merge_spellings=each) for each in (True, False)])

    def _positions(self, rows: Rows, *, keeps_copies: bool) -> np.ndarray:
        if self.column is None:
            positions = splits.even_positions(len(rows))
            return positions[copies.originals(rows, np.arange(len(rows)))] if keeps_copies else positions
        keys = np.concatenate(self._keys)
        if self._by_group:
            return keys[:, 0] if keeps_copies else keys[:, 1]
        times = splits.settle_times(keys, self.column)
        try:
            return splits.time_positions(times)
        except DataError as error:
            raise DataError(f"Cannot order the rows by {self._option}: {error}") from None
