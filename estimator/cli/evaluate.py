"""Evaluate a trained model on the config's eval.input."""

import argparse

from estimator.cli import common, report
from estimator.tabular.importance import importance_of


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
        report.print_classes(metrics)
        report.print_importance(importance_of(experiment, metrics, arguments.checkpoint))
        common.print_table([*report.scores(metrics), ("global_step", str(metrics["global_step"]))])
        if notes := report.notes(metrics):
            print()
            common.print_table(notes)
    return common.OK
