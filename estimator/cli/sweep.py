"""Train a config with many values from its `sweep` block, or continue doing so, and rank the trials."""

import argparse
import logging

from estimator.cli import common
from estimator.cli.common import print_table, shown, tensorboard_rows
from estimator.run import Run

_NO_TEST = "These are validation scores. Test the best on other rows."

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser)
    common.add_on_change_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from estimator.search.sweep import results, runner  # These bring pydantic, which --help does not need.
    from estimator.search.sweep.definition import Definition

    definition = Definition(arguments.config, common.overrides_of(arguments))
    report = runner.run(definition)

    table = [["trial", "state", definition.metric, "step", *results.labels(definition)]]
    for trial in report.trials:
        score = [f"{trial.metrics[definition.metric]:.4g}", str(trial.step)] if trial.metrics else ["-", "-"]
        table.append([trial.name, trial.state, *score, *results.describe(definition, trial)])
    print_table(table)
    print()
    rows = [("Best", shown(report.best_config)), ("Note", _NO_TEST)] if report.best_config else []
    rows += common.earlier_rows(Run(definition.folder.parent))
    print_table(rows + tensorboard_rows("HParams", definition.folder))

    if any(trial.state == "failed" and trial.values in definition.space for trial in report.trials):
        return common.FAILED
    if report.best_config:
        return common.OK
    _log.warning("No trial completed, so there is no best config.")
    return common.DIVERGED if any(trial.state == "diverged" for trial in report.trials) else common.FAILED
