"""tf.estimator, with the defaults of TensorFlow 1. Those of TensorFlow 2 are in v2.py."""

from estimator.backends.tensorflow import tf
from estimator.backends.tensorflow.spec import EstimatorSpec, ModeKeys
from estimator.compat import export
from estimator.compat.canned import (
    DNNClassifier,
    DNNLinearCombinedClassifier,
    DNNLinearCombinedRegressor,
    DNNRegressor,
    LinearClassifier,
    LinearRegressor,
    classifier_parse_example_spec,
    regressor_parse_example_spec,
)
from estimator.compat.config import RunConfig
from estimator.compat.contrib import tpu
from estimator.compat.contrib.metrics import add_metrics
from estimator.compat.exporters import BestExporter, Exporter, FinalExporter, LatestExporter
from estimator.compat.model import Estimator, WarmStartSettings
from estimator.compat.unsupported import missing_from

__path__: list[str] = []  # So that `from estimator.compat.estimator.export import ...` works.
__getattr__ = missing_from("tf.estimator")

CheckpointSaverListener = tf.train.CheckpointSaverListener
FeedFnHook = tf.train.FeedFnHook
FinalOpsHook = tf.train.FinalOpsHook
LoggingTensorHook = tf.train.LoggingTensorHook
NanLossDuringTrainingError = tf.train.NanLossDuringTrainingError
NanTensorHook = tf.train.NanTensorHook
ProfilerHook = tf.train.ProfilerHook
SecondOrStepTimer = tf.train.SecondOrStepTimer
SessionRunArgs = tf.train.SessionRunArgs
SessionRunContext = tf.train.SessionRunContext
SessionRunHook = tf.train.SessionRunHook
SessionRunValues = tf.train.SessionRunValues
StepCounterHook = tf.train.StepCounterHook
StopAtStepHook = tf.train.StopAtStepHook
SummarySaverHook = tf.train.SummarySaverHook
VocabInfo = tf.train.VocabInfo
