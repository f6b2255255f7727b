"""An Estimator-style training framework in which running the same command again is always safe."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if (_monitors := find_spec("monitors")) and _monitors.submodule_search_locations is None:
    raise ImportError(f"{_monitors.origin} hides the package `monitors`, which is part of estimator. Rename that file.")

from estimator import metrics, optimizers, schedules
from estimator.backends.numpy.step import StandardSingleLossStep
from estimator.data import (
    Dataset,
    FixedLenFeature,
    SparseTensor,
    TextLineReader,
    TFRecordReader,
    TFRecordWriter,
    VarLenFeature,
    encode_example,
    parse_example,
    read_batch_examples,
    read_batch_features,
    read_batch_record_features,
    read_csv,
    read_excel,
    read_jsonl,
    read_keyed_batch_examples,
    read_keyed_batch_features,
    read_parquet,
)
from estimator.errors import NotFittedError
from estimator.estimator import Estimator
from estimator.experiment import Experiment
from estimator.model.context import Context, Objective
from estimator.model.graph import Graph, create_global_step, get_global_step, get_or_create_global_step
from estimator.model.registry import READY_MADE
from estimator.model.step import StandardInputStep, Step
from estimator.model.warm_start.remapping import generate_vocab_remapping, load_and_remap_matrix
from estimator.model.warm_start.settings import VocabInfo, WarmStartSettings
from estimator.run.checkpoints.directory import list_checkpoints
from estimator.run.curves import read_history
from estimator.run.inspection import latest_checkpoint, list_variables, load_variable
from estimator.run_config import RunConfig
from monitors import NanLossDuringTrainingError

if TYPE_CHECKING:
    from estimator import feature_column
    from estimator.config import load_experiment
    from estimator.search.ensemble import Ensemble
    from estimator.serving import load_export
    from estimator.sklearn import SKCompat as SKCompat
    from estimator.tabular.combined import DNNLinearCombinedClassifier, DNNLinearCombinedRegressor
    from estimator.tabular.dnn import DNNClassifier, DNNRegressor
    from estimator.tabular.linear import LinearClassifier, LinearRegressor
    from estimator.tabular.trees import BoostedTreesClassifier, BoostedTreesRegressor

# SKCompat is left out, or `from estimator import *` would need scikit-learn.
__all__ = [  # noqa: RUF022  They are by subject.
    "Estimator", "RunConfig", "Context", "Objective", "Experiment", "load_experiment", "load_export",
    "read_history",
    "NanLossDuringTrainingError", "NotFittedError",
    "feature_column", "metrics", "optimizers", "schedules",
    # Canned models.
    "LinearClassifier", "DNNClassifier", "DNNLinearCombinedClassifier",
    "BoostedTreesClassifier", "BoostedTreesRegressor",
    "LinearRegressor", "DNNRegressor", "DNNLinearCombinedRegressor",
    "Ensemble",
    # Steps of your own.
    "Step", "StandardInputStep", "StandardSingleLossStep",
    "Graph", "create_global_step", "get_global_step", "get_or_create_global_step",
    # Inputs.
    "Dataset", "SparseTensor", "read_csv", "read_parquet", "read_jsonl", "read_excel",
    "TFRecordReader", "TFRecordWriter", "TextLineReader", "FixedLenFeature", "VarLenFeature",
    "encode_example", "parse_example", "read_batch_examples", "read_batch_features", "read_batch_record_features",
    "read_keyed_batch_examples", "read_keyed_batch_features",
    # Checkpoints and warm starts.
    "latest_checkpoint", "list_checkpoints", "list_variables", "load_variable",
    "WarmStartSettings", "VocabInfo", "generate_vocab_remapping", "load_and_remap_matrix",
]  # fmt: skip


_LOADED_ON_FIRST_USE = READY_MADE | {
    "SKCompat": "estimator.sklearn",
    "load_experiment": "estimator.config",
    "load_export": "estimator.serving",
}


def __getattr__(name: str) -> Any:
    """Loads the canned models and YAML's machinery on first use. A model of your own needs neither."""
    if name == "feature_column":
        return import_module("estimator.feature_column")
    if name not in _LOADED_ON_FIRST_USE:
        raise AttributeError(f"module 'estimator' has no attribute {name!r}")
    return getattr(import_module(_LOADED_ON_FIRST_USE[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
