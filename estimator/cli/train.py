"""Train a config's model, or continue it, and then evaluate it."""

import argparse
from typing import Any

from estimator.cli import common, report
from estimator.cli.common import print_table, shown, tensorboard_rows
from estimator.distribute import launcher
from estimator.errors import ConfigError, check_count
from estimator.estimator import runner_of
from estimator.metrics.charts import Results, class_names
from estimator.run.checkpoints.directory import best_pin, pinned_checkpoints
from estimator.run.inspection import latest_checkpoint
from estimator.tabular.importance import final_importance

_SCORES_ON_A_LINE = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser)
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="train in N processes on this machine")


def run(arguments: argparse.Namespace) -> int:
    check_count("--workers", arguments.workers)
    launcher.end_with_launcher()
    config = common.load_config(arguments.config, arguments.overrides)
    if arguments.workers > 1:
        return _run_workers(arguments)
    experiment = config.experiment()
    metrics, exports = experiment.train_and_evaluate()
    model = experiment.estimator
    model_dir = model.model_dir
    outcome = model.outcome
    status = common.DIVERGED if outcome and outcome.diverged else common.OK
    if outcome is None or not (model.config.is_chief or metrics):
        return status

    from estimator.search.ensemble import Ensemble

    rows = [("Ended", f"at step {outcome.step} ({outcome.reason})")]
    if best := best_pin(model_dir):
        rows.append(("Best", shown(pinned_checkpoints(model_dir)[best])))
    if latest := latest_checkpoint(model_dir):
        rows.append(("Latest", shown(latest)))
    if metrics:
        weights = f"{best if best and model.config.is_chief else 'latest'} weights, step {metrics['global_step']}"
        scores = list(map(" ".join, report.scores(metrics)))
        if len(scores) <= _SCORES_ON_A_LINE:
            rows.append(("Evaluation", f"{', '.join(scores)} ({weights})"))
        else:
            rows += [("Evaluation", weights), *(("", score) for score in scores)]
    charted = metrics
    importance = None
    if isinstance(model, Ensemble):
        report.print_cross_validation(model.cross_validation, class_names(runner_of(model).schema.classes()))
    if isinstance(model, Ensemble) and not metrics:
        charted, importance = _out_of_fold(model)
    elif metrics and model.config.is_chief:
        importance = final_importance(experiment, metrics)
    rows += report.notes(charted)
    rows += [("Export", shown(path)) for path in exports]
    rows += tensorboard_rows("Curves", model_dir)
    report.print_classes(charted)
    if importance:
        report.print_importance(importance)
    print_table(rows)
    return status


def _out_of_fold(ensemble: Any) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Returns the charts and the column importance that stand in for an evaluation's, once the blend is loaded."""
    schema: Any = runner_of(ensemble).schema
    findings = schema.blend.findings
    charted = Results({} if findings.get("threshold") is None else {"threshold": findings["threshold"]})
    charted.charts = findings.get("charts", {})
    return charted, findings.get("importance")


def _run_workers(arguments: argparse.Namespace) -> int:
    if common.cluster().jobs:
        raise ConfigError("--workers starts a cluster, but TF_CONFIG or torchrun has made one already. Leave one out.")
    return common.run_workers(["train", "--", arguments.config, *arguments.overrides], arguments.workers)
