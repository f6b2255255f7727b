"""The best value of a metric so far, for the monitors that stop early."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from monitors.errors import SettingError


def check_metric(owner: object, names: Collection[str] | None, name: str) -> None:
    if names is not None and name not in names:
        raise SettingError(
            f"{type(owner).__name__} watches the metric {name!r}, but the evaluation gives: {', '.join(names)}."
        )


def read_metric(owner: object, metrics: Mapping[str, Any], name: str) -> float:
    check_metric(owner, metrics, name)
    return float(metrics[name])


def improves(value: float, best: float | None, minimize: bool, min_delta: float = 0) -> bool:
    """Ties do not improve, and neither does a value that is not finite."""
    if not math.isfinite(value):
        return False
    return best is None or (best - value if minimize else value - best) > min_delta
