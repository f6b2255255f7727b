"""The file formats that configs and `estimator predict` know. A new one is a reader and a line in `FORMATS`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from estimator.data import tabular
from estimator.data.dataset import Dataset
from estimator.data.tabular import read_csv, read_excel, read_jsonl, read_parquet, writers
from estimator.data.tfrecord import inputs


@dataclasses.dataclass(frozen=True)
class Format:
    """One format. TFRecord and text files have no standard suffix, so only tables list theirs.

    Attributes:
        read: Takes a path, and the other keys of the YAML block whose `type` is this format's name.
        read_verbatim: Takes a path, column names and `read`'s options, and yields the columns as the file has them.
        write: Takes a local path and pyarrow Tables.
        kept_options: The options of `read` that a model keeps, to read the files that it predicts on.
        is_nested: Whether a cell that is written may hold a list.
    """

    suffixes: tuple[str, ...] = ()
    read: Callable[..., Dataset] | None = None
    read_verbatim: Callable[..., Iterator[Any]] | None = None
    write: Callable[[Path, Iterable[Any]], None] | None = None
    kept_options: tuple[str, ...] = ("label",)
    is_nested: bool = False


# skip_bad_rows is never kept, as it would put the predictions out of line with the rows.
_TABLE_OPTIONS = ("label", "types", "batch_size", "columns", "exclude")
_TEXT_OPTIONS = (*_TABLE_OPTIONS, "names", "decimal", "skip_rows", "na_values")

FORMATS = {
    "csv": Format(
        (".csv", ".tsv"),
        read_csv,
        functools.partial(tabular.text_verbatim, read_csv),
        writers.write_csv,
        (*_TEXT_OPTIONS, "delimiter", "encoding"),
    ),
    "parquet": Format(
        (".parquet", ".pq"), read_parquet, tabular.parquet_verbatim, writers.write_parquet, _TABLE_OPTIONS
    ),
    "jsonl": Format(
        (".jsonl", ".ndjson"),
        read_jsonl,
        tabular.jsonl_verbatim,
        writers.write_json_lines,
        _TABLE_OPTIONS,
        is_nested=True,
    ),
    "excel": Format(
        (".xlsx", ".xlsm", ".xls"),
        read_excel,
        functools.partial(tabular.text_verbatim, read_excel),
        kept_options=(*_TEXT_OPTIONS, "sheet"),
    ),
    "tfrecord": Format(read=inputs.tfrecord),
    "text": Format(read=inputs.text),
}


def format_read_by(reader: Callable[..., Any]) -> Format | None:
    return next((each for each in FORMATS.values() if each.read is reader), None)


def table_format(path: Path) -> Format | None:
    """Returns the readable format that a file's name gives, even before a suffix such as .gz. A folder is Parquet."""
    if path.is_dir():
        return FORMATS["parquet"]
    by_suffix = {suffix: each for each in FORMATS.values() if each.read for suffix in each.suffixes}
    return next(filter(None, (by_suffix.get(suffix.lower()) for suffix in reversed(path.suffixes))), None)


def output_formats() -> dict[str, Format]:
    """Returns the formats that can be written, by suffix. A .tsv file would get commas, so it is not among them."""
    return {s: each for each in FORMATS.values() if each.write for s in each.suffixes if s != ".tsv"}
