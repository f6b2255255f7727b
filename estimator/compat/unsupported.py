"""What becomes of the rest of TensorFlow: an error that names the replacement and its page."""

import re
from collections.abc import Callable
from typing import Any, NoReturn

from estimator.errors import ConfigError

PAGE = "docs/migration.md"
OWN_MODEL = "Subclass estimator.Estimator with build, forward and loss (docs/models.md)"

# The first pattern that is found in a name wins.
_REPLACEMENTS = {
    r"BoostedTrees|boosted_trees|tensor_forest": (
        "Use estimator.BoostedTreesClassifier or estimator.BoostedTreesRegressor (docs/trees.md)"
    ),
    r"Baseline": "`estimator evaluate` prints a baseline beside a canned model's scores (docs/commands.md)",
    r"keras\.(utils|datasets)|\.datasets\b": "Download the file, and read it with estimator.read_csv (docs/data.md)",
    r"keras\.optimizers|\.optimizers|\.opt\b|Optimizer|_decay": (
        "Use one of tf.train's optimizers, or estimator.optimizers and estimator.schedules (docs/optimizers.md)"
    ),
    r"keras": "Write the network in PyTorch, as an estimator.backends.torch.TorchEstimator (docs/torch.md)",
    r"predictor|saved_model|export": "Use estimator.load_export, or `estimator serve` (docs/export.md)",
    r"distribute|tpu|Server|ClusterSpec": "Each task of a cluster takes its role from TF_CONFIG (docs/clusters.md)",
    r"Saver$|Checkpoint|checkpoint": "Training saves by itself. See estimator.load_variable (docs/checkpoints.md)",
    r"summary": "Curves are written for TensorBoard anyway; read them with estimator.read_history (docs/loggers.md)",
    r"Hook|_hook|monitors": "Write a tf.train.SessionRunHook, or use the package `monitors` (docs/monitors.md)",
    r"metrics": "Give a function or an estimator.metrics.Metric to `evaluate` of our own models (docs/optimizers.md)",
    r"\.data\.|\.io\.|Reader|queue|_producer|train\.(shuffle_)?batch": (
        "Use tf.data.Dataset's from_tensor_slices, TFRecordDataset or TextLineDataset, or estimator.Dataset "
        "(docs/data.md)"
    ),
    r"feature_column|_columns?$": f"Prepare the feature in the input_fn (docs/canned.md), or else: {OWN_MODEL}",
    r"Estimator|Classifier|Regressor|ModelFnOps|[hH]ead|SVM|KMeans": f"There is no model_fn. {OWN_MODEL}",
    r"": f"There is no graph or session. In an input_fn, use NumPy. For a model: {OWN_MODEL}",
}


class Unsupported(ConfigError, NotImplementedError):
    """A part of TensorFlow that has no counterpart under its own name."""


class UnsupportedName(Unsupported, AttributeError):
    """As an AttributeError, it lets `hasattr` probe for a name."""


def refuse(what: str, instead: str) -> NoReturn:
    raise Unsupported(f"estimator.compat does not support {what}. {instead}. See {PAGE}.")


def refuse_given(owner: str, instead: str, **arguments: Any) -> None:
    """Refuses the first of these arguments that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            refuse(f"{owner}'s {name}", instead)


def missing_from(namespace: str) -> Callable[[str], Any]:
    """Returns the `__getattr__` of a module that stands for `namespace`."""

    def missing(name: str) -> NoReturn:
        path = f"{namespace}.{name}"
        if name.startswith("_"):
            raise AttributeError(f"{namespace} has no attribute {name!r}")
        instead = next(text for pattern, text in _REPLACEMENTS.items() if re.search(pattern, path))
        raise UnsupportedName(f"estimator.compat has no {path}. {instead}. See {PAGE}.")

    return missing


class Namespace:
    """One of TensorFlow's modules, of which there is too little here for a file."""

    def __init__(self, path: str, /, **members: Any) -> None:
        vars(self).update(members, _path=path)

    def __getattr__(self, name: str) -> Any:
        return missing_from(vars(self).get("_path", "tf"))(name)

    def __repr__(self) -> str:
        return f"<{self._path} of estimator.compat>"
