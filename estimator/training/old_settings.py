"""Settings as format 1 of checkpoints and exports spells them, which cannot change. `spelling` has a fuller form."""

import contextlib
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from estimator.run.setup.code import is_location

NOT_SETTINGS = {"self", "model_dir", "config", "warm_start_from", "x", "y", "input_fn"}


def kept_arguments(owner: object) -> dict[str, Any]:
    """Returns the constructor arguments that `owner` keeps under their own names."""
    found: dict[str, Any] = {}
    for cls in type(owner).__mro__[:-1]:
        with contextlib.suppress(ValueError):  # A built-in base has no signature.
            for name in sorted(inspect.signature(cls.__init__).parameters.keys() - NOT_SETTINGS):  # type: ignore[misc]
                for attribute in (name, f"_{name}"):
                    if attribute in vars(owner):
                        found[name] = vars(owner)[attribute]
                        break
    return found


def settings_of(owner: object) -> dict[str, str]:
    """Returns those of `kept_arguments` that are plain data, as text by dotted path."""
    return {path: text for name, value in kept_arguments(owner).items() for path, text in _flatten(name, value).items()}


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [f"{key}: {before[key]} -> {value}" for key, value in now.items() if before.get(key, value) != value]


def _flatten(path: str, value: Any) -> dict[str, str]:
    """Leaves out whatever has no stable spelling: data, and objects that print as an address."""
    if is_location(value):
        return {}  # A checkpoint holds no absolute path, so that its folder can be moved.
    if value is None or isinstance(value, bool | int | float | str):
        return {path: str(value)}
    if isinstance(value, list | tuple) and len(value) <= 16 and all(isinstance(v, int | float) for v in value):
        return {path: str(list(value))}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {path: type(value).__name__} | _flatten(path, fields)
    if isinstance(value, Mapping) and len(value) <= 256:
        entries = ((key, item) for key, item in value.items() if not is_location(key))
        return {k: v for key, item in entries for k, v in _flatten(f"{path}.{key}", item).items()}
    return {path: value.__name__} if inspect.isfunction(value) or inspect.isclass(value) else {}
