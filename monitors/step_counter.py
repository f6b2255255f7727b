import time
from collections.abc import Mapping
from typing import Any

from monitors.every_n import EveryN


class StepCounter(EveryN):
    """Charts `global_step/sec`, on the same steps whether or not the run was restarted."""

    def __init__(self, every_n_steps: int = 100) -> None:
        super().__init__(every_n_steps)
        self._since = 0, 0.0

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._since = self.session.global_step, time.perf_counter()

    def every_n_step_end(self, step: int, output: Mapping[str, Any]) -> None:
        (since_step, since) = self._since
        now = time.perf_counter()
        self._since = step, now
        if step > 1:  # The first step's time is mostly warm-up.
            self.session.write_scalars(step, {"global_step/sec": (step - since_step) / (now - since)})
