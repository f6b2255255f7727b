"""Writes pyarrow Tables to CSV, Parquet or JSON lines, one at a time."""

import contextlib
import csv
import filecmp
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from estimator import storage
from estimator.errors import ConfigError, EstimatorError
from estimator.storage import scratch

_NUMBER = re.compile(r" *-[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)? *")


def write(path: Path, writer: Callable[[Path, Iterable[Any]], None], tables: Iterable[Any]) -> None:
    """Has `writer` write a file, which replaces `path` only once it is complete, and only if it differs."""
    is_local = not storage.is_url(path)
    rest = iter(tables)
    try:
        first = list(itertools.islice(rest, 1))  # Most bad input shows here, before the folder is touched.
        with scratch.folder(path.name, path.parent if is_local else None) as folder:
            draft = folder / path.name
            writer(draft, itertools.chain(first, rest))
            if not (is_local and path.is_file() and filecmp.cmp(draft, path, shallow=False)):
                storage.publish(draft, path)
    except OSError as error:
        raise EstimatorError(f"{path} was not written: {error}") from error


def write_csv(path: Path, tables: Iterable[Any]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, table in enumerate(_same_schema(tables)):
            if not number:
                writer.writerow(map(_escape_formula, table.column_names))
            writer.writerows(zip(*map(_cells, table.columns), strict=True))


def write_parquet(path: Path, tables: Iterable[Any]) -> None:
    import pyarrow.parquet as pq

    with contextlib.ExitStack() as stack:
        writer = None
        for table in _same_schema(tables):
            writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema))
            writer.write_table(table)


def write_json_lines(path: Path, tables: Iterable[Any]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for table in tables:
            file.writelines(json.dumps(_plain(row), default=str) + "\n" for row in table.to_pylist())


def _same_schema(tables: Iterable[Any]) -> Iterator[Any]:
    schema = None
    for table in tables:
        if (schema := schema or table.schema) != table.schema:
            raise ConfigError("The columns change between batches, which a table cannot hold. Write .jsonl.")
        yield table


def _cells(column: Any) -> Iterable[str]:
    import pyarrow as pa

    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return column.cast(pa.string()).fill_null("").to_pylist()  # The shortest digits that give the number back.
    return ("" if value is None else _escape_formula(str(_plain(value))) for value in column.to_pylist())


def _escape_formula(text: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula. A negative number is left as it is."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return "'" + text if is_formula or text.startswith(("\t", "\r")) else text


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float | np.floating) and not math.isfinite(value):
        return None
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
