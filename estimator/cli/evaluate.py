"""Evaluate a trained model on the config's eval.input."""

import argparse

from estimator.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser)
    common.add_checkpoint_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the metrics as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    experiment = common.load_config(arguments.config, arguments.overrides).experiment(training=False)
    metrics = experiment.evaluate(checkpoint_path=arguments.checkpoint)
    if arguments.json:
        print(common.to_json(metrics))
    else:
        common.print_confusion(metrics)
        common.print_table([*common.metric_rows(metrics), ("global_step", str(metrics["global_step"]))])
    return common.OK
