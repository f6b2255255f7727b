"""Follows a run that another process trains. What its record says may be from an earlier launch."""

import logging
import time
from collections.abc import Callable, Iterator

from estimator.distribute.base import Reminder
from estimator.errors import ClusterError
from estimator.run import Outcome, Run, heartbeat

_RELAUNCH_SECS = 15  # How long a run that looks finished is given to start again, as it does on a new input.

_log = logging.getLogger(__name__)


def follow(
    run: Run, has_ended: Callable[[], bool], period: float, is_wanted: Callable[[], bool] = lambda: True
) -> Iterator[bool]:
    """Yields, at most once in each `period`, whether there is a new checkpoint. The last time, it is the run's last."""
    seen = None
    due = 0.0
    while is_wanted():
        time.sleep(max(0, due - time.monotonic()))
        due = time.monotonic() + period
        is_last = has_ended()  # Asked first, so that the checkpoint found next is then the last.
        latest = run.latest()
        yield latest not in (None, seen)
        seen = latest
        if is_last:
            return


class RunWatcher:
    """Watches one launch of a run by its heartbeat.

    Args:
        total: The step at which training ends, if it is known.
        is_final: Tells whether today's settings would leave an earlier launch's ending as it is.
    """

    def __init__(
        self, run: Run, chief: str, timeout: float, total: int | None, is_final: Callable[[Outcome], bool]
    ) -> None:
        self._run = run
        self._chief = chief
        self._timeout = timeout
        self._total = total
        self._beat = heartbeat.read(run.path)
        self._earlier = self._run.outcome()
        self._is_final = self._earlier is not None and is_final(self._earlier)
        self._has_lived = False
        self._heard = time.monotonic()
        self._reminder = Reminder()

    def ending(self) -> Outcome | None:
        """Returns how the run ended, or None while it may go on. Raises if the chief has vanished."""
        beat = heartbeat.read(self._run.path)  # First, as the chief records the ending before its heartbeat stops.
        ended = self._run.outcome()
        now = time.monotonic()
        if beat != self._beat:
            self._beat = beat
            self._has_lived = True
            self._heard = now
            self._reminder = Reminder()
        if ended != self._earlier:
            self._earlier = None
            self._is_final = False
            if ended:
                return ended
        if ended and self._is_final and self._total is not None and ended.step >= self._total:
            return ended
        has_left = self._has_lived and beat is None
        silence = now - self._heard
        if ended and self._is_final and (has_left or silence > min(_RELAUNCH_SECS, self._timeout)):
            return ended
        if has_left:
            raise ClusterError(f"{self._chief} ended before training did. Its log says why.")
        if silence > self._timeout:
            problem = "has died or is cut off from" if self._has_lived else "has not started to train in"
            raise ClusterError(f"{self._chief} {problem} {self._run.path}: no sign of it for {self._timeout:g} s.")
        if self._reminder.is_due():
            _log.warning("Waiting for %s to train in %s.", self._chief, self._run.path)
        return None
