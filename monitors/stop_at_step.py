from collections.abc import Mapping
from typing import Any

from monitors.base import BaseMonitor
from monitors.errors import SettingError, check_count


class StopAtStep(BaseMonitor):
    """Stops at `last_step`, or after `num_steps` steps of each `fit`."""

    run_on_all_workers = True

    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        super().__init__()
        if (num_steps is None) == (last_step is None):
            raise SettingError("StopAtStep needs exactly one of num_steps and last_step.")
        check_count(*(("last_step", last_step) if num_steps is None else ("num_steps", num_steps)), of=self)
        self.num_steps = num_steps
        self.last_step = last_step
        self._stop_at = last_step

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._stop_at = self.last_step

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool:
        super().step_end(step, output)
        if self._stop_at is None:
            self._stop_at = step - 1 + (self.num_steps or 0)
        if step >= self._stop_at:
            self.stop_reason = f"StopAtStep reached step {self._stop_at}"
        return step >= self._stop_at

    def would_stop(self, step: int) -> bool:
        return self.last_step is not None and step >= self.last_step
