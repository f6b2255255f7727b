"""An Estimator-style training framework in which running the same command again is always safe."""

from estimator import metrics, optimizers, schedules
from estimator.canned import DNNClassifier, DNNRegressor
from estimator.checkpoints import latest_checkpoint, list_checkpoints, list_variables, load_variable
from estimator.context import Context, Objective
from estimator.data import (
    Dataset,
    FixedLenFeature,
    SparseTensor,
    TextLineReader,
    TFRecordReader,
    TFRecordWriter,
    VarLenFeature,
    parse_example,
    read_batch_examples,
    read_batch_features,
    read_batch_record_features,
    read_csv,
    read_keyed_batch_examples,
    read_keyed_batch_features,
    read_parquet,
)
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
    "FixedLenFeature",
    "Graph",
    "NanLossDuringTrainingError",
    "NotFittedError",
    "Objective",
    "RunConfig",
    "SparseTensor",
    "StandardInputStep",
    "StandardSingleLossStep",
    "Step",
    "TFRecordReader",
    "TFRecordWriter",
    "TextLineReader",
    "VarLenFeature",
    "create_global_step",
    "get_global_step",
    "get_or_create_global_step",
    "latest_checkpoint",
    "list_checkpoints",
    "list_variables",
    "load_variable",
    "metrics",
    "optimizers",
    "parse_example",
    "read_batch_examples",
    "read_batch_features",
    "read_batch_record_features",
    "read_csv",
    "read_keyed_batch_examples",
    "read_keyed_batch_features",
    "read_parquet",
    "schedules",
]
