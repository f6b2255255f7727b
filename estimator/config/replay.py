"""Replays a step of a config's run, and makes the new model_dir that stands just before it."""

import dataclasses
import json
from collections.abc import Sequence

from estimator.config import Config
from estimator.distribute import connect
from estimator.errors import ConfigError
from estimator.experiment import Experiment
from estimator.run import Run
from estimator.training.replay import fork
from estimator.training.replay.replayer import Replayer, check_replayable, recorded_setup
from estimator.training.replay.result import Replay
from estimator.training.request import FitRequest


def replay(path: str, overrides: Sequence[str], step: int, save_as: Run | None) -> Replay:
    """With `save_as`, the steps before this one are really trained there, and the replay begins where they end."""
    experiment = Config(path, overrides).experiment()
    source = experiment.estimator.stored_run
    check_replayable(experiment.estimator)
    if save_as:
        workers = connect(experiment.estimator.config.cluster)
        with workers.together():
            if workers.is_chief:
                fork.copy_start(source, save_as, step)
            skips = workers.broadcast(list(recorded_setup(source, step).skip_steps) if workers.is_chief else None)
        moved = [f"model_dir={json.dumps(str(save_as.path))}", f"train.skip_steps={skips}", "run_config.loggers=[]"]
        moved.append("run_config.on_change=continue")  # The replay says what has changed.
        experiment = Config(path, [*overrides, *moved]).experiment()
        if workers.broadcast(save_as.saved_step() < step - 1):
            _train_up_to(experiment, step)
    request = _request(experiment, step)
    return Replayer(experiment.estimator, source=source).replay(step, request.input_fn, request.passes)


def _request(experiment: Experiment, step: int) -> FitRequest:
    """Returns the `fit` that ends just before the step."""
    assert experiment.train_input_fn is not None
    monitors = fork.monitors_for(experiment.train_monitors, step)
    whole = FitRequest(
        experiment.train_input_fn,
        monitors,
        max_steps=experiment.train_steps,
        skip_steps=experiment.skip_steps,
        validates_last_step=False,
    )
    return dataclasses.replace(experiment.estimator.complete_request(whole), max_steps=step - 1)


def _train_up_to(experiment: Experiment, step: int) -> None:
    experiment.estimator.run_fit(_request(experiment, step))
    outcome = experiment.estimator.outcome
    if outcome and outcome.step < step - 1:
        raise ConfigError(
            f"With this config, training ends at step {outcome.step} ({outcome.reason}), short of {step}."
        )
