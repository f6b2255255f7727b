import logging

from monitors.announcing import announce
from monitors.base import BaseMonitor
from monitors.session import Session

_log = logging.getLogger(__name__)


class Profiler(BaseMonitor):
    """Reports at the end where a step's time went: input, compute, each monitor and saving.

    `seconds` then holds the totals. Saving counts only the time for which the loop was blocked.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = {}
        self._first_step = 0

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._first_step = self.session.global_step
        self.session.profile()

    def end(self, session: Session | None = None) -> None:
        super().end(session)
        self.seconds = dict(sorted(self.session.profile().items(), key=lambda item: -item[1]))
        steps = self.session.global_step - self._first_step
        total = sum(self.seconds.values())
        if steps and total:
            width = max(map(len, self.seconds))
            rows = (
                f"  {phase:<{width}}  {seconds / steps * 1e6:>10,.1f} µs  {seconds / total:>6.1%}"
                for phase, seconds in self.seconds.items()
            )
            announce(_log, "\n".join([f"Time per step, over {steps:,} steps:", *rows]))
