"""tf.contrib.learn."""

import csv
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from estimator import NanLossDuringTrainingError, NotFittedError
from estimator.compat import config, export
from estimator.compat.columns import Column
from estimator.compat.contrib import experiment, layers, monitors
from estimator.compat.contrib.experiment import Experiment, make_export_strategy
from estimator.compat.contrib.metrics import MetricSpec
from estimator.compat.contrib.models import (
    DNNClassifier,
    DNNLinearCombinedClassifier,
    DNNLinearCombinedRegressor,
    DNNRegressor,
    LinearClassifier,
    LinearRegressor,
    SKCompat,
)
from estimator.compat.export import InputFnOps
from estimator.compat.inputs import Input, numpy_input_fn, pandas_input_fn
from estimator.compat.model import ModeKeys
from estimator.compat.tensors import as_arrays
from estimator.compat.unsupported import Namespace, missing_from


class PredictionKey:
    CLASSES, PROBABILITIES, LOGITS, LOGISTIC, SCORES = "classes", "probabilities", "logits", "logistic", "scores"


class _Table(NamedTuple):
    data: np.ndarray
    target: np.ndarray


def RunConfig(
    master: str | None = None,
    num_cores: int = 0,
    log_device_placement: bool = False,
    gpu_memory_fraction: float = 1,
    tf_random_seed: int | None = None,
    *,
    evaluation_master: str = "",
    **settings: Any,
) -> config.RunConfig:
    """Returns a tf.estimator.RunConfig, which takes the other settings. Devices and addresses change nothing."""
    if settings.get("save_checkpoints_secs") == 0:  # It stood for "not given".
        del settings["save_checkpoints_secs"]
    return config.RunConfig(tf_random_seed=tf_random_seed, **settings)


def infer_real_valued_columns_from_input(x: Any) -> list[Column]:
    """Returns a column for an array, or one for each array of a dict."""
    arrays = as_arrays(x if isinstance(x, Mapping) else {"": x})
    return [layers.real_valued_column(key, int(np.prod(each.shape[1:]))) for key, each in arrays.items()]


def infer_real_valued_columns_from_input_fn(input_fn: Any) -> list[Column]:
    return infer_real_valued_columns_from_input(next(Input(input_fn, {}).batches())[0])


def _load_csv(skip: int, filename: Any, target_dtype: Any, features_dtype: Any, target_column: int = -1) -> _Table:
    with open(filename, encoding="utf-8-sig", newline="") as file:
        cells = np.array([row for row in csv.reader(file) if row][skip:])
    return _Table(
        np.delete(cells, target_column, 1).astype(features_dtype), cells[:, target_column].astype(target_dtype)
    )


def _namespace(path: str, **members: Any) -> Namespace:
    return Namespace(f"tf.contrib.learn.{path}", **members)


_serving = {
    "InputFnOps": InputFnOps,
    "build_parsing_serving_input_fn": export.build_parsing_serving_input_receiver_fn,
    "build_default_serving_input_fn": export.build_raw_serving_input_receiver_fn,
}
build_parsing_serving_input_fn = export.build_parsing_serving_input_receiver_fn
utils = _namespace(
    "utils",
    input_fn_utils=_namespace("utils.input_fn_utils", **_serving),
    saved_model_export_utils=_namespace("utils.saved_model_export_utils", make_export_strategy=make_export_strategy),
)
io = _namespace(
    "io",
    numpy_input_fn=lambda x, y=None, batch_size=128, num_epochs=1, shuffle=True, **rest: numpy_input_fn(
        x, y, batch_size, num_epochs, shuffle, **rest
    ),
    pandas_input_fn=lambda x, y=None, batch_size=128, num_epochs=1, shuffle=True, **rest: pandas_input_fn(
        x, y, batch_size, num_epochs, shuffle, **rest
    ),
)
datasets = _namespace(
    "datasets",
    base=_namespace(
        "datasets.base",
        load_csv_with_header=functools.partial(_load_csv, 1),
        load_csv_without_header=functools.partial(_load_csv, 0),
    ),
)
learn_runner = _namespace("learn_runner", run=experiment.run)
metric_spec = _namespace("metric_spec", MetricSpec=MetricSpec)
prediction_key = _namespace("prediction_key", PredictionKey=PredictionKey)

__getattr__ = missing_from("tf.contrib.learn")
