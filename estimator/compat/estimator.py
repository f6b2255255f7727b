"""tf.estimator, with the defaults of TensorFlow 1. Those of TensorFlow 2 are in v2.py."""

from estimator.backends.tensorflow import tf
from estimator.backends.tensorflow.hooks import CheckpointSaverHook
from estimator.backends.tensorflow.spec import EstimatorSpec, ModeKeys
from estimator.compat import early_stopping, export, inputs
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
from estimator.compat.exporters import BestExporter, Exporter, FinalExporter, LatestExporter
from estimator.compat.model import Estimator, NanLossDuringTrainingError, WarmStartSettings
from estimator.compat.modules import module
from estimator.compat.training import EvalSpec, InMemoryEvaluatorHook, TrainSpec, add_metrics, train_and_evaluate
from estimator.compat.unsupported import missing_from

__path__: list[str] = []  # So that `from estimator.compat.estimator.export import ...` works.
__getattr__ = missing_from("tf.estimator")

experimental = module("tf.estimator.experimental", InMemoryEvaluatorHook=InMemoryEvaluatorHook, **early_stopping.HOOKS)

CheckpointSaverListener = tf.train.CheckpointSaverListener
FeedFnHook = tf.train.FeedFnHook
FinalOpsHook = tf.train.FinalOpsHook
LoggingTensorHook = tf.train.LoggingTensorHook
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
