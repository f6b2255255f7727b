"""Rate-limits the "Waiting for worker N" warning."""

import time

_PERIOD_SECS = 10.0


class Reminder:
    """Create one when a wait begins. `is_due` is true after half a period, and then once per period."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _PERIOD_SECS / 2

    def is_due(self) -> bool:
        if due := time.monotonic() > self._due:
            self._due = time.monotonic() + _PERIOD_SECS
        return due
