"""When a task that waits for another says so."""

import time

_PERIOD_SECS = 10.0


class Reminder:
    """Make one as the wait begins. It falls due after half a period, and then once in each."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _PERIOD_SECS / 2

    def is_due(self) -> bool:
        if due := time.monotonic() > self._due:
            self._due = time.monotonic() + _PERIOD_SECS
        return due
