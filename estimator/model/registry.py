"""The ready-made models, which a YAML file or an export may name. Each is imported only once it is asked for."""

import importlib
from typing import Any

READY_MADE = {
    "LinearClassifier": "estimator.tabular.linear",
    "LinearRegressor": "estimator.tabular.linear",
    "DNNClassifier": "estimator.tabular.dnn",
    "DNNRegressor": "estimator.tabular.dnn",
    "DNNLinearCombinedClassifier": "estimator.tabular.combined",
    "DNNLinearCombinedRegressor": "estimator.tabular.combined",
    "BoostedTreesClassifier": "estimator.tabular.trees",
    "BoostedTreesRegressor": "estimator.tabular.trees",
    "Ensemble": "estimator.search.ensemble",
}


def ready_made(name: str) -> Any:
    """Returns the class of one of `READY_MADE`."""
    return getattr(importlib.import_module(READY_MADE[name]), name)


def is_ready_made(cls: type) -> bool:
    """Tells one of our own classes from a user's subclass, which may have the same name."""
    return READY_MADE.get(cls.__name__) == cls.__module__
