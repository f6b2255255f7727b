"""read_csv and read_parquet. The modules that do the work import pyarrow, so they are loaded on first use."""

import codecs
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from estimator.data.dataset import Dataset
from estimator.data.files import BadRows, find_files, name_of
from estimator.data.sources import Rows, Split, TableSource
from estimator.data.tabular.columns import ColumnRequest, ColumnType
from estimator.data.tabular.kept_rows import KeptRows
from estimator.errors import ConfigError, check_count
from estimator.storage import PathArg


def read_csv(
    path: PathArg | list[PathArg],
    *,
    label: str | list[str] | None = None,
    batch_size: int = 128,
    shuffle: bool = False,
    num_epochs: int | None = 1,
    columns: list[str] | None = None,
    types: ColumnType | dict[str, ColumnType] | None = None,
    names: list[str] | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8",
    skip_rows: int = 0,
    na_values: list[str] | None = None,
    label_suffix: str = "",
    skip_bad_rows: bool = False,
    split: tuple[float, float] | None = None,
    max_memory_mb: float = 128,
) -> Dataset:
    """Reads CSV or TSV files, also compressed, into batches of (dict of columns, labels).

    Every row is checked before this returns. The header is the first row that holds the columns named in `label`,
    `columns` and `types`, in any case. Whole numbers come as int64, others as float64 with NaN for missing ones, and
    text as objects with "" for missing ones.

    Args:
        path: A file, a pattern, or a list of those.
        label: The column to learn. A list of columns gives labels of shape (rows, columns).
        num_epochs: None repeats without end.
        columns: The features. By default, every column that has a name and is not a label.
        types: The type of some columns, or one type for all. "verbatim" is text with its spaces and NAs left in.
        names: The names of all columns, for files that have no header.
        delimiter: By default, whichever of comma, semicolon, tab and bar reveals the header.
        decimal: The decimal mark, for files in which no number settles whether 1,234 is small or large.
        skip_rows: The number of lines to pass over before looking for the header.
        na_values: The cells that mean "missing", in place of the usual spellings. An empty cell always does.
        label_suffix: Text to remove from the end of each label, such as a full stop.
        skip_bad_rows: Leave out, and count, rows with the wrong number of cells, a word for a number, or no label.
        split: A fraction of the rows, spread evenly: (0, 0.8) and (0.8, 1) divide a table 80/20.
        max_memory_mb: A table larger than this goes to a temporary file and is shuffled by blocks.
    """
    from estimator.data.tabular import csv_reader, csv_text, spool

    check_count("batch_size", batch_size)
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise ConfigError(f"There is no encoding {encoding!r}. Common ones are utf-8, utf-16 and cp1252.") from None
    if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n'):
        raise ConfigError(f'delimiter must be one ASCII character, such as ";" or "\\t", not {delimiter!r}.')
    if decimal not in (None, ".", ","):
        raise ConfigError(f'decimal must be "." or ",", not {decimal!r}.')
    if skip_rows < 0:
        raise ConfigError(f"skip_rows cannot be negative, but it is {skip_rows}.")

    request, bad_rows, kept = ColumnRequest.of(label, columns, types), BadRows(skip_bad_rows), KeptRows()
    files = [csv_text.CsvFile(file, request.names, names, delimiter, encoding, skip_rows) for file in find_files(path)]
    request = request.with_features_from(files[0].header)
    cleaner = csv_reader.CellCleaner(request, na_values, label_suffix)
    tables = csv_reader.read(files, request, bad_rows, kept, decimal, cleaner)
    source = spool.to_source(tables, request, max_memory_mb, files[0].path)
    bad_rows.report()
    return _dataset(source, [file.path for file in files], kept, batch_size, shuffle, num_epochs, split)


def read_parquet(
    path: PathArg | list[PathArg],
    *,
    label: str | list[str] | None = None,
    batch_size: int = 128,
    shuffle: bool = False,
    num_epochs: int | None = 1,
    columns: list[str] | None = None,
    types: ColumnType | dict[str, ColumnType] | None = None,
    skip_bad_rows: bool = False,
    split: tuple[float, float] | None = None,
    max_memory_mb: float = 128,
) -> Dataset:
    """Reads Parquet files as `read_csv` reads text. List columns come as SparseTensors, dates and times as text."""
    from estimator.data.tabular import parquet_reader, spool

    check_count("batch_size", batch_size)
    files, bad_rows, kept = find_files(path), BadRows(skip_bad_rows), KeptRows()
    request = ColumnRequest.of(label, columns, types).with_features_from(parquet_reader.header(files[0]))
    source = spool.to_source(parquet_reader.read(files, request, bad_rows, kept), request, max_memory_mb, files[0])
    bad_rows.report()
    return _dataset(source, files, kept, batch_size, shuffle, num_epochs, split)


def csv_verbatim(path: Path, names: list[str], *, types: list[str], **options: Any) -> Iterator[Any]:
    """Yields columns as text with nothing trimmed. Naming the features in `types` finds the same header as for them."""
    import pyarrow as pa

    options |= {"label": None, "columns": names, "types": dict.fromkeys([*types, *names], "verbatim")}
    return (pa.table(columns) for columns, _ in read_csv(path, **options))


def parquet_verbatim(path: Path, names: list[str], **options: Any) -> Iterator[Any]:
    from estimator.data.tabular import parquet_reader

    return (table for file in find_files(path) for table in parquet_reader.chunks(file, names))


def _dataset(
    rows: Rows,
    files: list[Path],
    kept: KeptRows,
    batch_size: int,
    shuffle: bool,
    num_epochs: int | None,
    split: tuple[float, float] | None,
) -> Dataset:
    origins = functools.partial(kept.origins, files=files)
    source = TableSource(rows if split is None else Split(rows, split), name_of(files), origins)
    dataset = Dataset(source).batch(batch_size).repeat(num_epochs)
    return dataset.shuffle() if shuffle else dataset
