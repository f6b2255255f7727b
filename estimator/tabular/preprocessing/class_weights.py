"""A classifier's `class_weight`: how much each class's examples count in training."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from estimator.errors import ConfigError, DataError, listed
from estimator.tabular.preprocessing.targets import Classes

ClassWeight = Literal["balanced"] | Mapping[Any, float]


def checked(setting: Any) -> ClassWeight | None:
    def is_weight(value: Any) -> bool:
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf

    if isinstance(setting, Mapping) and all(map(is_weight, setting.values())):
        return dict(setting)
    if setting is None:
        return None
    if isinstance(setting, str) and setting == "balanced":
        return "balanced"
    raise ConfigError(
        f"class_weight must be 'balanced', or a dict that gives classes finite weights of 0 or more, not {setting!r}.",
        argument="class_weight",
    )


def by_id(setting: ClassWeight, classes: Classes, totals: Sequence[float] | None) -> np.ndarray:
    """Returns each class's weight. `totals` has the training examples' summed weight in each, if that is known."""
    weights = np.ones(len(classes.keys), np.float32)
    if isinstance(setting, Mapping):
        for key, weight in setting.items():
            try:
                weights[classes.encode(np.array([key], object))] = weight
            except DataError:
                raise ConfigError(f"class_weight names {key!r}, but the classes are {listed(classes.keys)}.") from None
        if not weights.any():
            raise ConfigError("class_weight is zero for every class, so there is nothing to learn from.")
    elif totals is None:
        raise ConfigError(
            "class_weight='balanced' needs the sizes of the classes, which this run began without recording. "
            "Give the weights as a dict, or use a new model_dir."
        )
    else:
        sizes = np.array(totals)
        present = np.flatnonzero(sizes)
        weights[present] = sizes.sum() / (len(present) * sizes[present])
    return weights
