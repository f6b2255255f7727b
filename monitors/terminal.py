"""Writes safely to a terminal, which would obey control codes in users' text, and may go away."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

# C0 and C1 controls, line separators, overrides of the direction of writing, and the stand-ins for undecodable bytes.
_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_TEXT = re.compile(f"[{_CONTROLS}]")
_IN_LINE = re.compile(rf"[\t\n{_CONTROLS}]")


def printable(text: str, *, one_line: bool = False) -> str:
    """Returns `text` with its control codes spelled as in Python. Tabs and newlines stay, unless `one_line`."""
    return (_IN_LINE if one_line else _IN_TEXT).sub(lambda match: repr(match[0])[1:-1], text)


class Expendable:
    """Stands for stdout or stderr, and discards what is written once its reader or its terminal has gone."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._until_gone():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._until_gone():
            self._stream.flush()

    @contextlib.contextmanager
    def _until_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_log = self._stream.fileno() == 2  # Results that a full disk loses are a failure, but a log is not.
            if not (is_log or error.errno in (errno.EPIPE, errno.EIO)):
                raise
            with open(os.devnull, "wb") as nowhere:  # Or Python's own flush would fail at exit.
                os.dup2(nowhere.fileno(), self._stream.fileno())


def has_handlers(log: logging.Logger | None) -> bool:
    """Tells whether anyone has set logging up for `log`, as `hasHandlers` would if there were no `_Escaper`."""
    while log:
        if not all(isinstance(handler, _Escaper) for handler in log.handlers):
            return True
        log = log.parent if log.propagate else None
    return False


class _Escaper(logging.Handler):
    """Makes a record printable on its way to the user's handlers. A filter would miss the records of child loggers."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(TypeError, ValueError):  # The next handler reports a wrong format.
            if (escaped := printable(message := record.getMessage())) != message:
                record.msg = escaped
                record.args = None
        fallback = logging.lastResort  # Python skips it once it has found any handler, such as this one.
        if fallback and record.levelno >= fallback.level and not has_handlers(logging.getLogger(record.name)):
            fallback.handle(record)


for _package in ("estimator", "monitors"):
    logging.getLogger(_package).addHandler(_Escaper())
