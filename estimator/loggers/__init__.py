"""Where a run's curves go: always to TensorBoard, and also to the loggers in `RunConfig(loggers=[...])`."""

from estimator.loggers.base import Logger, Run
from estimator.loggers.mlflow import MLflow

__all__ = ["Logger", "MLflow", "Run"]
