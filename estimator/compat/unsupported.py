"""What becomes of the rest of `tf.estimator` and `tf.contrib`: an error that names it, and the way out."""

import re
from collections.abc import Callable
from typing import Any, NoReturn

from estimator.errors import ConfigError

_WAYS_OUT = {  # The first pattern that is found in a name wins.
    r"BoostedTrees|boosted_trees|tensor_forest": "Use estimator.BoostedTreesClassifier or Regressor (docs/trees.md)",
    r"distribute|tpu|GlobalStepWaiter": "A TensorFlow model trains in one process, on its CPU or GPU",
    r"Hook|_hook|monitors": "Write a tf.train.SessionRunHook, or use the package `monitors` (docs/monitors.md)",
    r"model_to_estimator|Estimator|Classifier|Regressor|[hH]ead": "Write a model_fn for tf.estimator.Estimator",
    r"slim": "Install tf-slim, and import tf_slim",
    r"": "Use what tensorflow.compat.v1 has in its place, such as tf.layers, tf.nn, tf.metrics or tf.data",
}


class Unsupported(ConfigError, NotImplementedError):
    """A part of TensorFlow that has no counterpart here."""


class UnsupportedName(Unsupported, AttributeError):
    """As an AttributeError, it lets `hasattr` probe for a name."""


def refuse(what: str, instead: str) -> NoReturn:
    raise Unsupported(f"estimator.compat does not support {what}. {instead}. See docs/migration.md.")


def refuse_given(owner: str, instead: str, **arguments: Any) -> None:
    """Refuses the first of these arguments that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            refuse(f"{owner}'s {name}", instead)


def missing_from(namespace: str) -> Callable[[str], Any]:
    """Returns the `__getattr__` of a module that stands for `namespace`, such as "tf.contrib.layers"."""

    def missing(name: str) -> NoReturn:
        path = f"{namespace}.{name}"
        instead = next(text for pattern, text in _WAYS_OUT.items() if re.search(pattern, path))
        raise UnsupportedName(f"estimator.compat has no {path}. {instead}. See docs/migration.md.")

    return missing
