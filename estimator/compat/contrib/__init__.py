"""tf.contrib."""

import types
from typing import Any

from estimator.compat import data as _data
from estimator.compat import early_stopping, hooks, optimizers
from estimator.compat.contrib import layers, learn, metrics
from estimator.compat.unsupported import Namespace, missing_from


class HParams(types.SimpleNamespace):
    """Settings as attributes."""

    def values(self) -> dict[str, Any]:
        return dict(vars(self))


data = _data.experimental
estimator = Namespace(
    "tf.contrib.estimator",
    clip_gradients_by_norm=optimizers.Clipped,
    InMemoryEvaluatorHook=hooks.InMemoryEvaluatorHook,
    **early_stopping.HOOKS,
)
training = Namespace("tf.contrib.training", HParams=HParams)

__getattr__ = missing_from("tf.contrib")
