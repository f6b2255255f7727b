"""Evaluate a trained model on the config's eval.input."""

import argparse
import sys

from estimator.cli import common, report
from estimator.inference.result import NO_TEST


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser)
    common.add_checkpoint_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the metrics as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    experiment = common.load_config(arguments.config, arguments.overrides).experiment(training=False)
    result = experiment.report(arguments.checkpoint, with_importance=not arguments.json)
    if arguments.json:
        print(common.to_json(result.metrics))
        if result.is_validation:
            print(NO_TEST, file=sys.stderr)
        return common.OK
    report.print_details(result)
    common.print_table([*report.scores(result), ("global_step", str(result.metrics["global_step"]))])
    if notes := report.notes(result):
        print()
        common.print_table(notes)
    return common.OK
