"""Features for `build`, for a call that has no input. A checkpoint records their shapes and integer types."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from estimator.errors import ConfigError, EstimatorError, listed
from estimator.training.run_info import RunInfo

_ROWS = 2  # Batch norm refuses one.
_TYPES = {"bool": "bool", "uint8": "uint8", "int": "int64", "uint": "int64"}  # By how the name of a type begins.
_TYPES |= dict.fromkeys(["object", "<U", "|S", "String"], "object")


def types_of(features: Any) -> dict[str, str]:
    """Returns NumPy's name for the type of each feature that holds integers, booleans or text."""
    types = {}
    for name, value in features.items() if isinstance(features, Mapping) else ():
        dtype = str(getattr(value, "dtype", "")).rpartition(".")[2]
        if found := next((_TYPES[start] for start in _TYPES if dtype.startswith(start)), None):
            types[name] = found
    return types


@contextlib.contextmanager
def features(info: RunInfo) -> Iterator[dict[str, np.ndarray]]:
    """Yields zeros in the form of the run's first batch, and explains the failure of a `build` that needs more."""
    types = info.feature_types
    zeros = {name: np.zeros((_ROWS, *shape), types.get(name, "float32")) for name, shape in info.features.items()}
    try:
        yield zeros
    except EstimatorError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"This call has no input, so build was given zeros for the features ({listed(zeros) or 'none'}), and "
            f"failed with: {error}. If it needs more than their shapes, find that in prepare and keep it in state_dict."
        ) from error
