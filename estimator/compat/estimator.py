"""tf.estimator."""

from estimator.backends.tensorflow.spec import EstimatorSpec, ModeKeys
from estimator.compat.config import RunConfig
from estimator.compat.model import Estimator, WarmStartSettings
