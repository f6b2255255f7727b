"""Evaluate a trained model on the config's eval.input."""

import argparse

from estimator.cli import _common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_config_arguments(parser)
    _common.add_checkpoint_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the metrics as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    experiment = _common.load_config(arguments.config, arguments.overrides).experiment(training=False)
    metrics = experiment.evaluate(checkpoint_path=arguments.checkpoint)
    if arguments.json:
        print(_common.to_json(metrics))
    else:
        _common.print_confusion(metrics)
        _common.print_table([*_common.metric_rows(metrics), ("global_step", str(metrics["global_step"]))])
    return _common.OK
