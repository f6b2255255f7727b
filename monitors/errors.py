"""Refusing a monitor's settings."""

import numbers


class SettingError(ValueError):
    """A monitor's settings are wrong, or do not fit the run. The command line shows it without a traceback."""


def check_count(owner: object, name: str, value: object, least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingError(f"{type(owner).__name__}: {name} must be a whole number, {least} or more, but is {value!r}.")
