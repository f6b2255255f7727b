"""What every table reader does, from its arguments to a Dataset. A format only has to open its files."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from estimator.data.dataset import Dataset, Epochs, from_reader
from estimator.data.files import BadRows, name_of
from estimator.data.sources import Rows, TableSource
from estimator.data.tabular import csv_reader, spool, typed_reader
from estimator.data.tabular.columns import ColumnRequest, ColumnType
from estimator.data.tabular.csv_text import CsvFile
from estimator.data.tabular.kept_rows import KeptRows
from estimator.data.tabular.row_selection import RowSelection
from estimator.data.tabular.schema_hints import hints_in
from estimator.errors import DataError, check_count


class TableReader:
    """One call of a `read_` function. Give the files to `text` or `typed`, and what that returns to `dataset`."""

    _is_converted = False

    def __init__(
        self,
        label: str | list[str] | None,
        columns: list[str] | None,
        exclude: list[str] | None,
        types: ColumnType | Mapping[str, ColumnType] | None,
        skip_bad_rows: bool,
        split: tuple[float, float] | None,
        split_group: str | None,
        split_time: str | None,
        max_memory_mb: float,
    ) -> None:
        self._max_memory_mb = max_memory_mb
        self._selection = RowSelection(split, split_group, split_time)
        self.request = ColumnRequest.of(label, columns, types, exclude, self._selection.column)
        self._bad_rows = BadRows(skip_bad_rows)
        self._kept = KeptRows()
        self._paths: list[Path] = []
        self._schema = pa.schema([])  # Text files declare nothing.

    def text(
        self, files: Sequence[CsvFile], decimal: str | None, na_values: Sequence[str] | None, label_suffix: str
    ) -> Iterator[pa.Table]:
        """Reads files whose columns' types have to be inferred."""
        files[0].report_repeated_headings(self.request)
        self._paths = [file.path for file in files]
        self.request = self.request.with_features_from(files[0].header)
        cleaner = csv_reader.CellCleaner(self.request, na_values, label_suffix)
        return csv_reader.read(files, self.request, self._bad_rows, self._kept, decimal, cleaner, self._max_memory_mb)

    def typed(self, files: Sequence[typed_reader.TypedFile]) -> Iterator[pa.Table]:
        """Reads files whose columns have types of their own."""
        self._paths = [file.path for file in files]
        self._schema = files[0].schema
        self._is_converted = hasattr(files[0], "partitions") and bool(
            files[0].partitions or any(map(pa.types.is_decimal, self._schema.types))
        )
        self.request = self.request.with_features_from(typed_reader.header(files[0]))
        return typed_reader.read(files, self.request, self._bad_rows, self._kept)

    def dataset(self, tables: Iterator[pa.Table], batch_size: int, shuffle: bool | None, num_epochs: Epochs) -> Dataset:
        check_count("batch_size", batch_size)
        tables = self._selection.watch(tables, self.request)
        rows = spool.to_source(tables, self.request, self._max_memory_mb, self._paths[0])
        self._bad_rows.report()
        source = self._source(rows, keeps_copies=True)
        if source.split:
            with contextlib.suppress(DataError):  # If that split is empty, no run has used it.
                source.parting_copies = self._source(rows, keeps_copies=False)
        return from_reader(source, "table", batch_size, shuffle, num_epochs)

    def _source(self, rows: Rows, *, keeps_copies: bool) -> TableSource:
        origins = functools.partial(self._kept.origins, files=self._paths)
        hints = hints_in(self._schema, self.request)
        source = TableSource(
            self._selection.apply(rows, keeps_copies=keeps_copies), name_of(self._paths), origins, hints
        )
        source.is_converted = self._is_converted
        return source
