"""An Estimator-style training framework in which running the same command again is always safe."""

from estimator import metrics, optimizers, schedules
from estimator.canned import DNNClassifier, DNNRegressor
from estimator.checkpoints import latest_checkpoint, list_checkpoints, list_variables, load_variable
from estimator.context import Context, Objective
from estimator.data import Dataset
from estimator.errors import NotFittedError
from estimator.estimator import Estimator
from estimator.experiment import Experiment
from estimator.graph import Graph, create_global_step, get_global_step, get_or_create_global_step
from estimator.run_config import RunConfig
from estimator.steps import StandardInputStep, StandardSingleLossStep, Step
from monitors import NanLossDuringTrainingError

__all__ = [
    "Context",
    "DNNClassifier",
    "DNNRegressor",
    "Dataset",
    "Estimator",
    "Experiment",
    "Graph",
    "NanLossDuringTrainingError",
    "NotFittedError",
    "Objective",
    "RunConfig",
    "StandardInputStep",
    "StandardSingleLossStep",
    "Step",
    "create_global_step",
    "get_global_step",
    "get_or_create_global_step",
    "latest_checkpoint",
    "list_checkpoints",
    "list_variables",
    "load_variable",
    "metrics",
    "optimizers",
    "schedules",
]
