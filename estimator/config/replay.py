"""Replays a step of a config's run, and makes the new model_dir that stands just before it."""

import json
from collections.abc import Sequence
from pathlib import Path

from estimator import storage
from estimator.config import Config
from estimator.data.loaders import LoaderInput
from estimator.distribute import connect
from estimator.errors import ConfigError
from estimator.estimator import runner_of
from estimator.experiment import Experiment
from estimator.run.checkpoints import directory
from estimator.run_config import cluster_of
from estimator.training.replay import fork
from estimator.training.replay.replayer import recorded_run
from estimator.training.replay.result import Replay


def replay(path: str, overrides: Sequence[str], step: int, save_as: Path | None) -> Replay:
    """With `save_as`, the steps before this one are really trained there, and the replay begins where they end."""
    config = Config(path, overrides)
    source = storage.resolve(config.model_dir)
    experiment = config.experiment()
    runner_of(experiment.estimator).check_replayable()
    if save_as:
        workers = connect(cluster_of(experiment.estimator.config))
        with workers.together():
            if workers.is_chief:
                fork.copy_start(source, save_as, step)
            skips = workers.broadcast(recorded_run(source, step).skip_steps if workers.is_chief else None)
        moved = [f"model_dir={json.dumps(str(save_as))}", f"train.skip_steps={skips}", "run_config.loggers=[]"]
        experiment = Config(path, [*overrides, *moved]).experiment()
        if workers.broadcast(directory.saved_step(save_as) < step - 1):
            _train_up_to(experiment, step)
    batches = experiment.train_input_fn
    assert batches is not None
    return runner_of(experiment.estimator).replay(
        step, batches, None if isinstance(batches, LoaderInput) else 1, of=source
    )


def _train_up_to(experiment: Experiment, step: int) -> None:
    experiment.train_steps = step - 1
    experiment.train_monitors = fork.monitors_for(experiment.train_monitors, step)
    with runner_of(experiment.estimator).fitting_with(validates_last_step=False):
        outcome = experiment.train().outcome
    if outcome and outcome.step < step - 1:
        raise ConfigError(
            f"With this config, training ends at step {outcome.step} ({outcome.reason}), short of {step}."
        )
