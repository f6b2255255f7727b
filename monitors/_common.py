"""Small things that several monitors need."""

import logging
import numbers
import sys

from monitors.errors import SettingError


def announce(log: logging.Logger, message: str) -> None:
    """Logs at INFO something the user should see, and prints it where nobody has set logging up."""
    if log.hasHandlers():
        log.info("%s", message)
    elif log.getEffectiveLevel() <= logging.WARNING:
        print(message, file=sys.stderr)


def check_count(owner: object, name: str, value: object, least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingError(f"{type(owner).__name__}: {name} must be a whole number, {least} or more, but is {value!r}.")
