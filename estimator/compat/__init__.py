"""`tensorflow.compat.v1` with `tf.estimator` put back: `import estimator.compat as tf`. See docs/migration.md."""

from typing import Any

from estimator.backends.tensorflow import tf
from estimator.compat import estimator


def __getattr__(name: str) -> Any:
    return getattr(tf, name)
