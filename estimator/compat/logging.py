"""tf.logging. It writes to the logger "tensorflow", which scripts also configure by that name."""

import functools
import logging
from typing import Any

from estimator.compat.unsupported import missing_from
from monitors.terminal import printable

DEBUG, INFO, WARN, ERROR, FATAL = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.FATAL


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@functools.cache
def get_logger() -> logging.Logger:
    """Returns the logger, which prints by itself unless the program has set logging up."""
    logger = logging.getLogger("tensorflow")
    if not logger.hasHandlers():
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(_Printable(logging.BASIC_FORMAT))
    return logger


def set_verbosity(v: int | str) -> None:
    get_logger().setLevel(v)


def get_verbosity() -> int:
    return get_logger().getEffectiveLevel()


def log(level: int, msg: Any, *args: Any, **kwargs: Any) -> None:
    get_logger().log(level, msg, *args, **kwargs)


debug, info, warning, error, fatal = (functools.partial(log, level) for level in (DEBUG, INFO, WARN, ERROR, FATAL))
warn = warning

__getattr__ = missing_from("tf.logging")
