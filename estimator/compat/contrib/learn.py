"""tf.contrib.learn."""

import collections
import csv
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator.backends.tensorflow import inputs as graph_inputs
from estimator.backends.tensorflow import spec, tf
from estimator.compat import export, inputs
from estimator.compat.config import RunConfig as _RunConfig
from estimator.compat.contrib import experiment, monitors, preprocessing
from estimator.compat.contrib.columns import real_valued_column
from estimator.compat.contrib.experiment import Experiment, make_export_strategy
from estimator.compat.contrib.metrics import MetricSpec
from estimator.compat.contrib.models import (
    DNNClassifier,
    DNNLinearCombinedClassifier,
    DNNLinearCombinedRegressor,
    DNNRegressor,
    Estimator,
    LinearClassifier,
    LinearRegressor,
    SKCompat,
    input_fn_for,
)
from estimator.compat.modules import module
from estimator.compat.unsupported import missing_from
from estimator.errors import NotFittedError
from monitors import NanLossDuringTrainingError

__path__: list[str] = []
_Table = collections.namedtuple("_Table", ["data", "target"])

ModelFnOps = spec.EstimatorSpec
build_parsing_serving_input_fn = export.build_parsing_serving_input_receiver_fn


class ModeKeys(spec.ModeKeys):
    INFER = spec.ModeKeys.PREDICT


class PredictionKey:
    CLASSES = "classes"
    LOGISTIC = "logistic"
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    SCORES = "scores"


def RunConfig(
    master: str | None = None,
    num_cores: int = 0,
    log_device_placement: bool = False,
    gpu_memory_fraction: float = 1,
    tf_random_seed: int | None = None,
    *,
    evaluation_master: str = "",
    **settings: Any,
) -> _RunConfig:
    """Returns a tf.estimator.RunConfig, which takes the other settings. Devices and addresses change no result."""
    if settings.get("save_checkpoints_secs") == 0:  # It stood for "not given".
        del settings["save_checkpoints_secs"]
    return _RunConfig(tf_random_seed=tf_random_seed, **settings)


def InputFnOps(features: Any, labels: Any, default_inputs: Any) -> Any:
    return export.TensorServingInputReceiver(features, default_inputs)


def infer_real_valued_columns_from_input(x: Any) -> list[Any]:
    return infer_real_valued_columns_from_input_fn(input_fn_for(x, None, None, None))


def infer_real_valued_columns_from_input_fn(input_fn: Any) -> list[Any]:
    """Returns a column for a tensor, or one for each tensor of a dict."""
    with tf.Graph().as_default():
        features = graph_inputs.build_input(input_fn)[0]
    named = features if isinstance(features, Mapping) else {"": features}
    return [real_valued_column(key, each.shape[1:].num_elements()) for key, each in named.items()]


def _load_csv(skip: int, filename: Any, target_dtype: Any, features_dtype: Any, target_column: int = -1) -> _Table:
    with open(filename, encoding="utf-8-sig", newline="") as file:
        cells = np.array([row for row in csv.reader(file) if row][skip:])
    features = np.delete(cells, target_column, 1)
    return _Table(features.astype(features_dtype), cells[:, target_column].astype(target_dtype))


def _module(path: str, **members: Any) -> Any:
    return module(f"tf.contrib.learn.{path}", **members)


def _shuffling(make: Any) -> Any:
    return lambda x, y=None, batch_size=128, num_epochs=1, shuffle=True, **rest: make(
        x, y, batch_size, num_epochs, shuffle, **rest
    )


_serving = _module(
    "utils.input_fn_utils",
    InputFnOps=InputFnOps,
    build_parsing_serving_input_fn=build_parsing_serving_input_fn,
    build_default_serving_input_fn=export.build_raw_serving_input_receiver_fn,
)
_exports = _module("utils.saved_model_export_utils", make_export_strategy=make_export_strategy)
_files = _module(
    "datasets.base",
    load_csv_with_header=functools.partial(_load_csv, 1),
    load_csv_without_header=functools.partial(_load_csv, 0),
)
utils = _module("utils", input_fn_utils=_serving, saved_model_export_utils=_exports)
datasets = _module("datasets", base=_files)
io = _module("io", numpy_input_fn=_shuffling(inputs.numpy_input_fn), pandas_input_fn=_shuffling(inputs.pandas_input_fn))
learn_runner = _module("learn_runner", run=experiment.run)
metric_spec = _module("metric_spec", MetricSpec=MetricSpec)
prediction_key = _module("prediction_key", PredictionKey=PredictionKey)

__getattr__ = missing_from("tf.contrib.learn")
