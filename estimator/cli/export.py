"""Write a folder from which a trained model predicts without its config or its data."""

import argparse

from estimator.cli import _common
from estimator.experiment.experiment import choose_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_config_arguments(parser)
    parser.add_argument("--output", metavar="DIR", help="default: export.export_dir, or else `export` in model_dir")
    _common.add_checkpoint_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    config = _common.load_config(arguments.config, arguments.overrides)
    estimator = config.estimator()
    # The config's limit is for the config's folder.
    options = {"export_dir": arguments.output} if arguments.output else config.export_options(required=True)
    checkpoint = choose_checkpoint(estimator.model_dir, arguments.checkpoint)
    print(_common.shown(estimator.export(**options, checkpoint_path=checkpoint)))
    return _common.OK
