"""Messages that the user should see, even if they have not set logging up. `estimator` uses this too."""

import contextlib
import contextvars
import logging
import sys
from collections.abc import Iterator

from monitors.terminal import Expendable, has_handlers, printable

_printed: contextvars.ContextVar[set[str]] = contextvars.ContextVar("printed")


def announce(log: logging.Logger, message: str) -> None:
    """Logs at INFO something the user should see, and prints it where nobody has set logging up."""
    if has_handlers(log):
        log.info("%s", message)
    elif log.getEffectiveLevel() <= logging.WARNING and log.filter(
        logging.makeLogRecord({"msg": "%s", "args": (message,)})
    ):
        printed = _printed.get(set())
        if message not in printed:
            print(printable(message), file=Expendable(sys.stderr))
        printed.add(message)


@contextlib.contextmanager
def without_repeating(printed: set[str]) -> Iterator[None]:
    """For runs that another library starts one by one: `announce` prints only what is not in `printed`, and adds it."""
    token = _printed.set(printed)
    try:
        yield
    finally:
        _printed.reset(token)


@contextlib.contextmanager
def saying_each_once(*packages: str) -> Iterator[None]:
    """For many runs of one job: within the block, each thing that these packages log is said only the first time.

    Two messages are the same if they differ only in numbers, or in the details after a colon.
    """
    said = set()

    def is_new(record: logging.LogRecord) -> bool:
        subjects = [each.partition(":")[0] for each in record.args or () if isinstance(each, str)]
        key = (record.msg, *subjects[:1])
        is_first = key not in said
        said.add(key)
        return is_first

    with contextlib.ExitStack() as undo:
        for name in [name for name in logging.root.manager.loggerDict if name.startswith(packages)]:
            logging.getLogger(name).addFilter(is_new)
            undo.callback(logging.getLogger(name).removeFilter, is_new)
        yield
