"""Experiments, in Python and in YAML. The YAML side needs pydantic, so it is imported by name: `experiment.config`."""

from collections.abc import Sequence

from estimator.experiment.experiment import Experiment
from estimator.storage import PathArg


def load_experiment(path: PathArg, overrides: Sequence[str] = ()) -> Experiment:
    """Returns the Experiment that a YAML file describes. Each override is a "dotted.key=value"."""
    from estimator.experiment.config import Config  # Which loads pydantic.

    return Config(path, overrides).experiment()
