"""`tensorflow.compat.v1` with `tf.estimator` put back: `import estimator.compat as tf`. See docs/migration.md."""

import functools
import importlib
import sys
from typing import Any

from estimator.backends.tensorflow import tf
from estimator.compat import estimator, modules, towers, v2
from estimator.compat.v2 import compat

v1 = sys.modules[__name__]
config = tf.config  # And not our file of that name.
keras = modules.keras_module(importlib.import_module("tf_keras.api._v1.keras"))  # TensorFlow may have chosen Keras 3.
layers = keras.__internal__.legacy.layers
train = modules.module(
    "tf.train", functools.partial(getattr, tf.train), CheckpointSaverHook=estimator.CheckpointSaverHook
)
sys.meta_path.insert(0, modules.AttributeImporter())


def __getattr__(name: str) -> Any:
    return importlib.import_module(f"{__name__}.contrib") if name == "contrib" else getattr(tf, name)


def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Any:
    """Outside any graph it gets one of its own, where it can still describe a serving input."""
    with (tf.Graph() if tf.executing_eagerly() else tf.get_default_graph()).as_default():
        return tf.placeholder(dtype, shape, name)


def install() -> None:
    """Puts `estimator` and `contrib` back on TensorFlow's own modules. Call it before importing what needs them."""
    tf.train.CheckpointSaverHook = estimator.CheckpointSaverHook
    versions = {"tensorflow": v2, "tensorflow.compat.v2": v2, "tensorflow.compat.v1": v1}
    for name, ours in versions.items():
        for part, module in {"estimator": ours.estimator, "contrib": v1.contrib}.items():
            setattr(importlib.import_module(name), part, module)
            sys.modules[f"{name}.{part}"] = module
    # DeepCTR imports these.
    private: dict[str, Any] = {"head": {"_Head": object}, "optimizers": {"get_optimizer_instance": _optimizer}}
    for name, members in private.items():
        path = f"python.estimator.canned.{name}"
        sys.modules[f"tensorflow.{path}"] = modules.module(f"tf.{path}", **members)


def _optimizer(opt: Any, learning_rate: float | None = None) -> Any:
    return towers.Tower([], opt, learning_rate).new_optimizer(version=1)
