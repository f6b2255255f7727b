"""Train a config's model, or continue it, and then evaluate it."""

import argparse

from estimator.checkpoints import latest_checkpoint, pinned_checkpoints
from estimator.cli import _common
from estimator.cli._common import command, metric_rows, print_table, shown
from estimator.experiment.experiment import best_pin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    experiment = _common.load_config(arguments).experiment()
    metrics, exports = experiment.train_and_evaluate()
    model_dir, outcome = experiment.estimator.model_dir, experiment.estimator.outcome
    assert outcome is not None

    rows = [("Ended", f"at step {outcome.step} ({outcome.reason})")]
    if best := best_pin(model_dir):
        rows.append(("Best", shown(pinned_checkpoints(model_dir)[best])))
    if latest := latest_checkpoint(model_dir):
        rows.append(("Latest", shown(latest)))
    if metrics:
        weights = f"{best or 'latest'} weights, step {metrics['global_step']}"
        rows.append(("Evaluation", f"{', '.join(map(' '.join, metric_rows(metrics)))} ({weights})"))
    rows += [("Export", shown(path)) for path in exports]
    rows.append(("Curves", command("tensorboard", "--logdir", shown(model_dir))))
    _common.print_confusion(metrics)
    print_table(rows)
    return _common.DIVERGED if outcome.diverged else _common.OK
