"""Write a trained model's predictions for each row of a file."""

import argparse
import contextlib
import csv
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from estimator import storage
from estimator.cli import _common
from estimator.errors import ConfigError, EstimatorError
from estimator.experiment.experiment import choose_checkpoint

_log = logging.getLogger(__name__)

Batch = Mapping[str, np.ndarray]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_config_arguments(parser)
    parser.add_argument("--input", required=True, metavar="FILE", help="rows like those of training; labels optional")
    parser.add_argument("--output", required=True, metavar="FILE", help="a .csv or .jsonl file to write")
    _common.add_checkpoint_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    source, output = storage.resolve(arguments.input), storage.resolve(arguments.output)
    write = {".csv": _write_csv, ".jsonl": _write_json_lines}.get(output.suffix.lower())
    if write is None:
        raise ConfigError(f"--output must end in .csv or .jsonl, but is {arguments.output}.")
    if not output.parent.is_dir() or output.is_dir():
        raise ConfigError(f"--output must be a file in a folder that exists, but is {arguments.output}.")
    if output.exists() and source.exists() and output.samefile(source):
        raise ConfigError(f"--output would replace the input, {arguments.input}. Choose another name.")

    config = _common.load_config(arguments)
    estimator, input_fn = config.estimator(), config.prediction_input(source)
    checkpoint = choose_checkpoint(estimator.model_dir, arguments.checkpoint)
    batches = estimator.predict(input_fn=input_fn, checkpoint_path=checkpoint, iterate_batches=True)
    with _replacing(output) as file:
        rows = write(batches, file)
    _log.info("Wrote %s predictions to %s.", f"{rows:,}", arguments.output)
    return _common.OK


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """Yields a file that takes the place of `path` only once it is complete."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}{storage.TEMPORARY_SUFFIX}")
    try:
        with temporary.open("w", encoding="utf-8", newline="") as file:
            yield file
        storage.sync(temporary)
        os.replace(temporary, path)
    except OSError as error:
        raise EstimatorError(f"{path} was not written: {error}") from error
    finally:
        temporary.unlink(missing_ok=True)


def _write_csv(batches: Iterable[Batch], file: TextIO) -> int:
    """An output with several values an example becomes the columns `name_0`, `name_1` and so on."""
    writer, rows = csv.writer(file), 0
    header: list[str] = []
    for batch in batches:
        columns = {}
        for name, values in batch.items():
            for index, column in enumerate(values.reshape(len(values), math.prod(values.shape[1:])).T):
                columns[_as_text(f"{name}_{index}" if values.ndim > 1 else name)] = _cells(column)
        if not header:
            writer.writerow(header := list(columns))
        if header != list(columns):
            raise ConfigError("The predictions change shape between batches, which CSV cannot hold. Write .jsonl.")
        writer.writerows(zip(*columns.values(), strict=True))
        rows += len(columns[header[0]])
    return rows


def _cells(column: np.ndarray) -> list[str]:
    if column.dtype.kind in "biuf":
        return column.astype(str).tolist()  # The shortest digits that give the same float32 back.
    return [_as_text(str(value)) for value in _plain(column.tolist())]


def _as_text(text: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula."""
    return "'" + text if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text


def _write_json_lines(batches: Iterable[Batch], file: TextIO) -> int:
    rows = 0
    for batch in batches:
        for values in zip(*(_plain(array.tolist()) for array in batch.values()), strict=True):
            print(_common.to_json(dict(zip(batch, values, strict=True))), file=file)
            rows += 1
    return rows


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
