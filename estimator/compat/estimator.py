"""tf.estimator."""

from collections.abc import Iterable
from typing import Any

from estimator import FixedLenFeature, VocabInfo, WarmStartSettings
from estimator.compat import early_stopping, export, hooks
from estimator.compat.canned import (
    DNNClassifier,
    DNNLinearCombinedClassifier,
    DNNLinearCombinedRegressor,
    DNNRegressor,
    Estimator,
    LinearClassifier,
    LinearRegressor,
)
from estimator.compat.columns import Column, parse_example_spec
from estimator.compat.config import RunConfig
from estimator.compat.feature_column import numeric_column
from estimator.compat.inputs import numpy_input_fn, pandas_input_fn
from estimator.compat.model import ModeKeys
from estimator.compat.training import (
    BestExporter,
    EvalSpec,
    Exporter,
    FinalExporter,
    LatestExporter,
    TrainSpec,
    train_and_evaluate,
)
from estimator.compat.unsupported import Namespace, missing_from

globals().update(hooks.STANDARD)
inputs = Namespace("tf.estimator.inputs", numpy_input_fn=numpy_input_fn, pandas_input_fn=pandas_input_fn)
experimental = Namespace(
    "tf.estimator.experimental", InMemoryEvaluatorHook=hooks.InMemoryEvaluatorHook, **early_stopping.HOOKS
)


def classifier_parse_example_spec(
    feature_columns: Iterable[Column],
    label_key: str,
    label_dtype: Any = "int64",
    label_default: Any = None,
    weight_column: Any = None,
) -> dict[str, Any]:
    """Returns the spec for parsing the features, the label and the weight."""
    return regressor_parse_example_spec(feature_columns, label_key, label_dtype, label_default, 1, weight_column)


def regressor_parse_example_spec(
    feature_columns: Iterable[Column],
    label_key: str,
    label_dtype: Any = "float32",
    label_default: Any = None,
    label_dimension: int = 1,
    weight_column: Any = None,
) -> dict[str, Any]:
    """Returns the spec for parsing the features, the labels and the weight."""
    weight = numeric_column(weight_column) if isinstance(weight_column, str) else weight_column
    label = FixedLenFeature((label_dimension,), label_dtype, label_default)
    return parse_example_spec([*feature_columns, *([weight] if weight else [])]) | {label_key: label}


__getattr__ = missing_from("tf.estimator")
