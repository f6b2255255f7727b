"""Write a folder from which a trained model predicts without its config or its data."""

import argparse

from estimator.cli import common
from estimator.experiment import choose_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser)
    parser.add_argument("--output", metavar="DIR", help="default: export.export_dir, or else `export` in model_dir")
    common.add_checkpoint_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    config = common.load_config(arguments.config, arguments.overrides)
    estimator = config.estimator()
    # The config's limit is for the config's folder.
    options = {"export_dir": arguments.output} if arguments.output else config.export_options(required=True)
    checkpoint = choose_checkpoint(estimator.stored_run, arguments.checkpoint)
    print(common.shown(estimator.export(**options, checkpoint_path=checkpoint)))
    return common.OK
