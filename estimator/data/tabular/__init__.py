"""The table readers. The modules that do the work import pyarrow, so they are loaded on first use."""

import codecs
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, ParamSpec

from estimator.data.dataset import Dataset, Epochs
from estimator.data.files import BadRows, find_files
from estimator.data.tabular.columns import ColumnRequest, ColumnType
from estimator.errors import ConfigError
from estimator.storage import PathArg

P = ParamSpec("P")


def _repeatable(read: Callable[P, Dataset]) -> Callable[P, Dataset]:
    """Gives a reader's source its `read_again`, by which folds can follow a column that was left out."""

    @functools.wraps(read)
    def reader(*paths: P.args, **options: P.kwargs) -> Dataset:
        dataset = read(*paths, **options)
        source: Any = dataset.spec.source
        source.read_again = functools.partial(reader, *paths, **options)
        return dataset

    return reader


@_repeatable
def read_csv(
    path: PathArg | list[PathArg],
    *,
    label: str | list[str] | None = None,
    batch_size: int = 128,
    shuffle: bool | None = None,
    num_epochs: Epochs = "auto",
    columns: list[str] | None = None,
    exclude: list[str] | None = None,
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
    split_group: str | None = None,
    split_time: str | None = None,
    max_memory_mb: float = 128,
) -> Dataset:
    """Reads CSV or TSV files, also compressed, into batches of (dict of columns, labels).

    Every row is checked before this returns. The header is the first row that holds the columns named in `label`,
    `columns` and `types`, in any case. Whole numbers come as int64, others as float64 with NaN for missing ones, and
    text as objects with "" for missing ones.

    Args:
        path: A file, a pattern, or a list of those.
        label: The column to learn. A list of columns gives labels of shape (rows, columns).
        shuffle: By default, the rows are shuffled for training, and in order for all else.
        num_epochs: By default, training repeats up to its limit, and all else is one pass. None repeats without end.
        columns: The features. By default, every column that has a name and is not a label.
        exclude: Columns that are not to be features, such as an id or one that gives the label away.
        types: The type of some columns, or one type for all. "verbatim" is text with its spaces and NAs left in. As
            numbers, TRUE and FALSE are 1 and 0.
        names: The names of all columns, for files that have no header.
        delimiter: By default, whichever of comma, semicolon, tab and bar reveals the header.
        decimal: The decimal mark, for files in which no number settles whether 1,234 is small or large.
        skip_rows: The number of lines to pass over before looking for the header.
        na_values: The cells that mean "missing", in place of the usual spellings. An empty cell always does.
        label_suffix: Text to remove from the end of each label, such as a full stop.
        skip_bad_rows: Leave out, and count, rows with the wrong number of cells, a stray word, or no label.
        split: A fraction of the rows, spread evenly: (0, 0.8) and (0.8, 1) divide a table 80/20.
            The copies of a row stay on one side. Finding them takes one more pass, or three if any rows are equal.
        split_group: A column, such as a customer's id. Rows with the same value stay on one side of `split`. Missing
            values are one group, as are 007 and 7.
        split_time: A column of dates or numbers that orders `split`, so that (0.8, 1) is the latest fifth of the rows.
            A missing time is an error, as are dates whose order of day and month is unclear.
        max_memory_mb: A table larger than this goes to a temporary file and is shuffled by blocks.
    """
    from estimator.data.tabular.csv_text import CsvFile
    from estimator.data.tabular.table_reader import TableReader

    try:
        codecs.lookup(encoding)
    except LookupError:
        raise ConfigError(
            f"There is no encoding {encoding!r}. Common ones are utf-8, utf-16 and cp1252.", argument="encoding"
        ) from None
    if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n'):
        raise ConfigError(
            f'delimiter must be one ASCII character, such as ";" or "\\t", not {delimiter!r}.', argument="delimiter"
        )
    _check_layout(decimal, skip_rows)

    reader = TableReader(label, columns, exclude, types, skip_bad_rows, split, split_group, split_time, max_memory_mb)
    files = [CsvFile(file, reader.request.names, names, delimiter, encoding, skip_rows) for file in find_files(path)]
    return reader.dataset(reader.text(files, decimal, na_values, label_suffix), batch_size, shuffle, num_epochs)


@_repeatable
def read_parquet(
    path: PathArg | list[PathArg],
    *,
    label: str | list[str] | None = None,
    batch_size: int = 128,
    shuffle: bool | None = None,
    num_epochs: Epochs = "auto",
    columns: list[str] | None = None,
    exclude: list[str] | None = None,
    types: ColumnType | dict[str, ColumnType] | None = None,
    skip_bad_rows: bool = False,
    split: tuple[float, float] | None = None,
    split_group: str | None = None,
    split_time: str | None = None,
    max_memory_mb: float = 128,
) -> Dataset:
    """Reads Parquet files or folders as `read_csv` reads text.

    Folders such as `town=Oslo/` below `path` give partition columns. One higher up does so only if an option names it.
    Files such as `_SUCCESS` are ignored. List columns come as SparseTensors, dates and times as text.
    """
    from estimator.data.tabular import parquet_files
    from estimator.data.tabular.table_reader import TableReader

    reader = TableReader(label, columns, exclude, types, skip_bad_rows, split, split_group, split_time, max_memory_mb)
    files = parquet_files.find(path, [*reader.request.names, *reader.request.exclude])
    return reader.dataset(reader.typed(files), batch_size, shuffle, num_epochs)


@_repeatable
def read_jsonl(
    path: PathArg | list[PathArg],
    *,
    label: str | list[str] | None = None,
    batch_size: int = 128,
    shuffle: bool | None = None,
    num_epochs: Epochs = "auto",
    columns: list[str] | None = None,
    exclude: list[str] | None = None,
    types: ColumnType | dict[str, ColumnType] | None = None,
    skip_bad_rows: bool = False,
    split: tuple[float, float] | None = None,
    split_group: str | None = None,
    split_time: str | None = None,
    max_memory_mb: float = 128,
) -> Dataset:
    """Reads JSON Lines files, also compressed, as `read_parquet` reads its own. Each line is an object in UTF-8.

    A key that a line lacks is a missing value. A line is bad if it is no object, has no label, or gives a column
    another kind of value than the other lines do.
    """
    from estimator.data.tabular import json_lines
    from estimator.data.tabular.table_reader import TableReader

    reader = TableReader(label, columns, exclude, types, skip_bad_rows, split, split_group, split_time, max_memory_mb)
    files = json_lines.open_all(find_files(path), reader.request)
    return reader.dataset(reader.typed(files), batch_size, shuffle, num_epochs)


@_repeatable
def read_excel(
    path: PathArg | list[PathArg],
    *,
    label: str | list[str] | None = None,
    batch_size: int = 128,
    shuffle: bool | None = None,
    num_epochs: Epochs = "auto",
    columns: list[str] | None = None,
    exclude: list[str] | None = None,
    types: ColumnType | dict[str, ColumnType] | None = None,
    sheet: str | None = None,
    names: list[str] | None = None,
    decimal: Literal[".", ","] | None = None,
    skip_rows: int = 0,
    na_values: list[str] | None = None,
    label_suffix: str = "",
    skip_bad_rows: bool = False,
    split: tuple[float, float] | None = None,
    split_group: str | None = None,
    split_time: str | None = None,
    max_memory_mb: float = 128,
) -> Dataset:
    """Reads a sheet of each Excel workbook as `read_csv` reads text. It needs the extra `excel`.

    A formula gives the value that was saved with it, and an error such as #DIV/0! is missing. Dates come as ISO 8601
    text, and durations as seconds. A sheet must fit in memory.

    Args:
        sheet: Its name. It may be left out if just one visible sheet has anything in it.
        decimal: The decimal mark of numbers that are stored as text.
    """
    from estimator.data.tabular.excel_sheet import ExcelSheet
    from estimator.data.tabular.table_reader import TableReader

    _check_layout(decimal, skip_rows)
    reader = TableReader(label, columns, exclude, types, skip_bad_rows, split, split_group, split_time, max_memory_mb)
    files = [
        ExcelSheet(file, reader.request.names, names, sheet, skip_rows, decimal or ".") for file in find_files(path)
    ]
    if decimal is None and any(file.has_fractions for file in files):
        decimal = "."
    return reader.dataset(reader.text(files, decimal, na_values, label_suffix), batch_size, shuffle, num_epochs)


def text_verbatim(
    read: Callable[..., Dataset], path: Path, kept: list[str], *, types: list[str], **options: Any
) -> Iterator[Any]:
    """Yields columns as text with nothing trimmed. Naming the features in `types` finds the same header as for them."""
    import pyarrow as pa

    options |= {"label": None, "columns": kept, "exclude": None, "types": dict.fromkeys([*types, *kept], "verbatim")}
    return (pa.table(columns) for columns, _ in read(path, **options))


def parquet_verbatim(path: Path, kept: list[str], **options: Any) -> Iterator[Any]:
    from estimator.data.tabular import parquet_files

    return (table for file in parquet_files.find(path, kept) for _, table in file.chunks(kept, BadRows(skip=False)))


def jsonl_verbatim(path: Path, kept: list[str], **options: Any) -> Iterator[Any]:
    from estimator.data.tabular import json_lines

    files = json_lines.open_all(find_files(path), ColumnRequest.of(None, kept, None))
    return (table for file in files for _, table in file.chunks(kept, BadRows(skip=False)))


def _check_layout(decimal: str | None, skip_rows: int) -> None:
    if decimal not in (None, ".", ","):
        raise ConfigError(f'decimal must be "." or ",", not {decimal!r}.', argument="decimal")
    if skip_rows < 0:
        raise ConfigError(f"skip_rows cannot be negative, but it is {skip_rows}.", argument="skip_rows")
