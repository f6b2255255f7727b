"""TensorFlow 2's names, and a `tf.estimator` with its defaults: `import estimator.compat.v2 as tf`."""

import functools
import sys
from typing import Any

from estimator.backends.tensorflow import tf, tf_keras
from estimator.compat import canned
from estimator.compat import estimator as _v1
from estimator.compat.modules import keras_module, module

__path__: list[str] = []
keras = keras_module(tf_keras)
_FROM_KERAS = ("initializers", "losses", "metrics", "optimizers")


class Estimator(_v1.Estimator):
    """Its graphs have the shapes and the control flow of TensorFlow 2."""

    _version = 2


estimator = module(
    "tf.v2.estimator",
    functools.partial(getattr, _v1),
    Estimator=Estimator,
    **canned.VERSION_2,
)
compat = module(
    "tf.compat", functools.partial(getattr, tf.compat), v1=sys.modules[__package__], v2=sys.modules[__name__]
)


def __getattr__(name: str) -> Any:
    return getattr(keras if name in _FROM_KERAS else sys.modules["tensorflow"], name)
