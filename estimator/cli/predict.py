"""Write a trained model's predictions for each row of a file."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from estimator import storage
from estimator.cli import common
from estimator.data import formats
from estimator.errors import ConfigError
from estimator.estimator import Estimator
from estimator.experiment import choose_checkpoint
from estimator.metrics.charts import class_names
from estimator.run import Run
from estimator.serving import load_export

if TYPE_CHECKING:
    from estimator.config import Config

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG|EXPORT", help="the experiment's YAML file, or an export's folder")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="dotted.key=value",
        help="changes to the config, or to how an export reads its input, such as encoding=cp1252",
    )
    parser.add_argument("--input", required=True, metavar="FILE", help="rows like those of training; labels optional")
    parser.add_argument("--output", required=True, metavar="FILE", help="a .csv, .parquet or .jsonl file to write")
    parser.add_argument(
        "--keep", action="append", default=[], metavar="COLUMN", help="copy this column to the output; repeat for more"
    )
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="[NEW=]NAME",
        help="write only this prediction, under a new name if one is given; repeat for more",
    )
    parser.add_argument("--model", metavar="CONFIG", help="for an export of your own class: a config that names it")
    common.add_checkpoint_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from estimator.config import batch_prediction, read_files, read_options
    from estimator.data.tabular import writers  # These bring pyarrow, which --help does not need.

    source = storage.resolve(arguments.input)
    output = storage.resolve(arguments.output)
    if (output_format := formats.output_formats().get(output.suffix.lower())) is None or not output_format.write:
        raise ConfigError(f"--output must end in .csv, .parquet or .jsonl, but is {arguments.output}.")
    if not (storage.is_url(output) or output.parent.is_dir()) or output.is_dir():
        raise ConfigError(f"--output must be a file in a folder that exists, but is {arguments.output}.")
    if read_files.is_among(output, source):
        raise ConfigError(f"--output would replace the input, {arguments.input}, or add to it. Choose another name.")

    given = storage.resolve(arguments.config)
    is_export = not given.is_file() if storage.is_url(given) else given.is_dir()
    model, config, checkpoint = (_from_export if is_export else _from_config)(arguments)
    if any(read_files.is_named_in(output, *each) for each in _configs(config, given)):
        raise ConfigError(f"--output would change the data that the config reads, at {output}. Choose another name.")
    predictor = model.load_predictor(checkpoint)  # It tells which columns to read.
    own_reader = read_options.own_reader(config.inputs() if config else [], source)
    if own_reader and is_export and arguments.overrides:
        raise ConfigError(f"The input in {arguments.model} reads this file, so set {arguments.overrides[0]} there.")
    input_fn = own_reader() if own_reader else batch_prediction.read_features(source, predictor)
    batches = model.predict(input_fn=input_fn, checkpoint_path=checkpoint, iterate_batches=True)
    kept = batch_prediction.read_verbatim(source, predictor, arguments.keep) if arguments.keep else None
    tables = batch_prediction.Tables(
        batches, kept, class_names(predictor.metadata.classes), flat=not output_format.is_nested
    )
    chosen = (batch_prediction.choose(table, arguments.column, arguments.keep) for table in tables)
    writers.write(output, output_format.write, chosen if arguments.column else tables)
    _log.info("Wrote %s predictions to %s.", f"{tables.rows:,}", arguments.output)
    return common.OK


def _configs(config: "Config | None", given: Path) -> Iterator[tuple[str, Path]]:
    """Yields the text and the model_dir of this config, and of any run that an export is inside."""
    if config:
        yield config.to_yaml(), config.model_dir
    for run in map(Run, () if storage.is_url(given) else given.parents[:2]):
        if run.config_file.is_file():
            yield run.config_file.read_text("utf-8"), run.path


def _from_config(arguments: argparse.Namespace) -> tuple[Estimator, "Config | None", Any]:
    if arguments.model:
        raise ConfigError(f"--model is for an export, and {arguments.config} is not a folder.")
    config = common.load_config(arguments.config, arguments.overrides)
    model = config.estimator()
    checkpoint = choose_checkpoint(model.stored_run, arguments.checkpoint)
    return model, config, checkpoint


def _from_export(arguments: argparse.Namespace) -> tuple[Estimator, "Config | None", Any]:
    from estimator.config import read_options

    if arguments.checkpoint:
        raise ConfigError("An export holds one set of weights, so --checkpoint cannot choose. Name another export.")
    config = common.load_config(arguments.model) if arguments.model else None
    export = load_export(arguments.config, model=config.estimator() if config else None)
    _log.info("Using the export %s, of step %d.", common.shown(export.path or ""), export.global_step)
    read_options.override(export.predictor, arguments.overrides)
    return export.model, config, None
