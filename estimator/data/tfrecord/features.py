"""What to take from an Example: the type of each feature, and whether its length is fixed."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.errors import ConfigError, is_count

ARRAY_TYPES: dict[str, Any] = {"int64": np.int64, "float32": np.float32, "string": object}


@dataclasses.dataclass(frozen=True)
class FixedLenFeature:
    """Exactly as many values as `shape` holds, in an array of shape (batch, *shape).

    `default_value`, of the same size, is used where a record lacks the feature, but not where its list is empty.
    """

    shape: Sequence[int]
    dtype: Any
    default_value: Any = None

    def __post_init__(self) -> None:
        shape = tuple(self.shape) if np.iterable(self.shape) else (self.shape,)
        if not all(is_count(size, 0) for size in shape):
            raise ConfigError(
                f"A shape is a list of sizes, such as [] or [28, 28], not {self.shape!r}. "
                "For a length that varies, use VarLenFeature."
            )
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", _type_name(self.dtype))
        if self.default_value is not None and (size := default_values(self).size) != math.prod(shape):
            raise ConfigError(
                f"The shape {list(shape)} holds {math.prod(shape)} values, but default_value has {size}. Give them all."
            )


@dataclasses.dataclass(frozen=True)
class VarLenFeature:
    """Any number of values, in a SparseTensor of shape (batch, longest row)."""

    dtype: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _type_name(self.dtype))


FeatureSpec = FixedLenFeature | VarLenFeature


def checked(features: Mapping[str, FeatureSpec]) -> dict[str, FeatureSpec]:
    if not isinstance(features, Mapping) or not features:
        raise ConfigError(f"features must map at least one name to its description, but it is {features!r}.")
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, FeatureSpec):
            raise ConfigError(f"features maps names to a FixedLenFeature or VarLenFeature, not {name!r}: {feature!r}.")
    return dict(features)


def default_values(feature: FixedLenFeature) -> np.ndarray:
    dtype, values = flatten(feature.default_value, "default_value")
    if len(values) and dtype != feature.dtype and (dtype, feature.dtype) != ("int64", "float32"):
        raise ConfigError(
            f"default_value is {feature.default_value!r}, but the feature's type is {feature.dtype}.",
            argument="default_value",
        )
    return values.astype(ARRAY_TYPES[feature.dtype])


def flatten(value: Any, what: str) -> tuple[str | None, np.ndarray]:
    """Returns the type in which an Example stores `value`, and its values in a row. An empty list has no type."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "bif":
        dtype = "float32" if value.dtype.kind == "f" else "int64"
        return dtype, value.astype(ARRAY_TYPES[dtype]).ravel()
    # As objects, since NumPy's own strings lose their trailing zero bytes.
    items = np.asarray(value, object).ravel().tolist()
    if not items:
        return None, np.empty(0)
    if all(isinstance(item, str | bytes) for item in items):
        return "string", np.array([item.encode() if isinstance(item, str) else bytes(item) for item in items], object)
    if all(isinstance(item, int | np.integer | np.bool_) for item in items):
        if all(-(2**63) <= int(item) < 2**63 for item in items):
            return "int64", np.array(items, np.int64)
    elif all(isinstance(item, int | float | np.integer | np.floating) for item in items):
        return "float32", np.array(items, np.float32)
    raise ConfigError(f"{what} must hold only 64-bit integers, only floats, or only text and bytes, not {value!r:.80}.")


def _type_name(dtype: Any) -> str:
    try:
        name = "string" if dtype == "string" or np.dtype(dtype).kind in "OSUT" else np.dtype(dtype).name
    except TypeError:
        name = None
    if name not in ARRAY_TYPES:
        raise TypeError(f"An Example holds int64, float32 or string, not {dtype!r}. Convert after reading, with map.")
    return name
