"""Experiments, in Python and in YAML. The YAML side needs pydantic, so it is imported by name: `experiment.config`."""

from estimator.experiment.experiment import Experiment

__all__ = ["Experiment"]
