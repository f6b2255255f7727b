"""Refusing a monitor's settings."""

from numbers import Integral
from typing import Any

from monitors.notebook import brief_traceback
from monitors.terminal import printable


class SettingError(ValueError):
    """A monitor's settings are wrong, or do not fit the run. The command line shows it without a traceback.

    Args:
        argument: The name of the argument at fault, if it is one. For a config, the error then shows that key's line.
    """

    _render_traceback_ = brief_traceback

    def __init__(self, *args: object, argument: str | None = None) -> None:
        super().__init__(*args)
        self.argument = argument

    def __str__(self) -> str:
        return printable(super().__str__())


def is_count(value: object, least: int = 1) -> bool:
    """Tells whether `value` is an integer of at least `least`. NumPy's integers count, and True and False do not."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def check_count(name: str, value: Any, least: int = 1, *, of: object = None) -> int:
    """Returns `value` as an int if it `is_count`. Otherwise raises, naming the argument and whose it is."""
    if not is_count(value, least):
        owner = "" if of is None else f"{type(of).__name__}: "
        raise SettingError(f"{owner}{name} must be a whole number, {least} or more, not {value!r}.", argument=name)
    return int(value)
