"""Notes the settings of a model and its monitors, so that a rerun can say which have changed."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Mapping
from typing import Any

from estimator import storage

_NOT_SETTINGS = {"self", "model_dir", "config", "warm_start_from", "x", "y", "input_fn"}


def settings_of(owner: object) -> dict[str, str]:
    """Returns the constructor arguments that `owner` keeps under their own names, as text by dotted path."""
    found: dict[str, str] = {}
    for cls in type(owner).__mro__[:-1]:
        with contextlib.suppress(ValueError):  # A built-in base has no signature.
            for name in sorted(inspect.signature(cls.__init__).parameters.keys() - _NOT_SETTINGS):  # type: ignore[misc]
                for attribute in (name, f"_{name}"):
                    if attribute in vars(owner):
                        found |= _flatten(name, vars(owner)[attribute])
                        break
    return found


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [f"{key}: {before[key]} -> {value}" for key, value in now.items() if before.get(key, value) != value]


def _flatten(path: str, value: Any) -> dict[str, str]:
    """Leaves out whatever has no stable spelling: data, and objects that print as an address."""
    if isinstance(value, str) and (os.path.isabs(value) or storage.is_url(value)):
        return {}  # A checkpoint holds no absolute path, so that its folder can be moved.
    if value is None or isinstance(value, bool | int | float | str):
        return {path: str(value)}
    if isinstance(value, list | tuple) and len(value) <= 16 and all(isinstance(v, int | float) for v in value):
        return {path: str(list(value))}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {path: type(value).__name__} | _flatten(path, fields)
    if isinstance(value, Mapping) and len(value) <= 256:
        return {k: v for key, item in value.items() for k, v in _flatten(f"{path}.{key}", item).items()}
    return {path: value.__name__} if inspect.isfunction(value) or inspect.isclass(value) else {}
