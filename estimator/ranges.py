"""Checks that a numeric argument is in its range. NumPy's scalars count as numbers, and True and False do not."""

import math
from numbers import Integral, Real
from typing import Any, TypeGuard

from estimator.errors import ConfigError


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def check_count(what: str, value: Any, least: int = 1) -> int:
    if not is_count(value, least):
        raise ConfigError(f"{what} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def check_optional_counts(least: int, **counts: Any) -> None:
    for name, value in counts.items():
        if value is not None:
            check_count(name, value, least)


def check_number(what: str, value: object, *, positive: bool = False, below: float = math.inf) -> None:
    """Raises ConfigError unless `value` is a number from 0 (excluded if `positive`) up to, but not at, `below`."""
    number = float(value) if is_number(value) else math.nan
    if not 0 <= number < below or (positive and number == 0):
        bounds = ("above 0" if positive else "0 or more") + (f" and below {below}" if below < math.inf else "")
        raise ConfigError(f"{what} must be a finite number, {bounds}, not {value!r}.")
