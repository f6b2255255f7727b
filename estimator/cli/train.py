"""Train a config's model, or continue it, and then evaluate it."""

import argparse
from typing import Any

from estimator.cli import common, report
from estimator.cli.common import print_table, shown, tensorboard_rows
from estimator.distribute import launcher
from estimator.errors import ConfigError, check_count
from estimator.inference.result import Result
from estimator.run import Outcome, Run

_SCORES_ON_A_LINE = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser)
    common.add_on_change_argument(parser)
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="train in N processes on this machine")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    check_count("--workers", arguments.workers)
    launcher.end_with_launcher()
    config = common.load_config(arguments.config, common.overrides_of(arguments))
    if arguments.workers > 1:
        return _run_workers(arguments)
    experiment = config.experiment()
    result = experiment.run(with_importance=not arguments.json)
    outcome = result.outcome
    is_chief = experiment.estimator.config.is_chief
    status = common.DIVERGED if outcome and outcome.diverged else common.OK
    if outcome is None or not (is_chief or result.metrics):
        return status

    trained = experiment.estimator.stored_run
    if arguments.json:
        print(common.to_json(_summary(result, outcome, trained)))
        return status
    rows = [("Ended", f"at step {outcome.step} ({outcome.reason})")]
    if best := trained.best_pin():
        rows.append(("Best", shown(trained.pins()[best])))
    if latest := trained.latest():
        rows.append(("Latest", shown(latest)))
    if result.metrics:
        weights = f"{best if best and is_chief else 'latest'} weights, step {result.metrics['global_step']}"
        scores = list(map(" ".join, report.scores(result)))
        title = "Validation" if result.is_validation else "Evaluation"
        if len(scores) <= _SCORES_ON_A_LINE:
            rows.append((title, f"{', '.join(scores)} ({weights})"))
        else:
            rows += [(title, weights), *(("", score) for score in scores)]
    rows += report.notes(result)
    rows += [("Export", shown(path)) for path in result.exports]
    rows += common.earlier_rows(trained)
    rows += tensorboard_rows("Curves", trained.path)
    report.print_details(result)
    print_table(rows)
    return status


def _summary(result: Result, outcome: Outcome, trained: Run) -> dict[str, Any]:
    return {
        "model_dir": str(trained.path),
        "step": outcome.step,
        "ended": outcome.reason,
        "metrics": result.scores,
        "is_validation": result.is_validation if result.metrics else bool(result.cross_validation),
        "cross_validation": result.cross_validation,
        "exports": list(map(str, result.exports)),
    }


def _run_workers(arguments: argparse.Namespace) -> int:
    if common.cluster().jobs:
        raise ConfigError("--workers starts a cluster, but TF_CONFIG or torchrun has made one already. Leave one out.")
    command = ["train", "--json"] if arguments.json else ["train"]
    return common.run_workers([*command, "--", arguments.config, *common.overrides_of(arguments)], arguments.workers)
