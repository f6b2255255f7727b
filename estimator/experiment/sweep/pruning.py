"""The monitor through which a sweep follows a trial, and may stop it."""

from collections.abc import Callable, Mapping
from typing import Any

from monitors import BaseMonitor
from monitors.best import read_metric


class Pruning(BaseMonitor):
    """Collects `metric` from the evaluations called `name`, and stops training once `is_hopeless(curve)` says so.

    The curve is this monitor's state. A trial that resumes is thus judged on all its steps, also the earlier process's.
    """

    def __init__(self, metric: str, name: str | None, is_hopeless: Callable[[list[list[Any]]], bool]) -> None:
        super().__init__()
        self.metric, self.name = metric, name
        self.curve: list[list[Any]] = []
        self._ask = is_hopeless

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> bool:
        if name != self.name:
            return False
        self.curve.append([step, read_metric(self, metrics, self.metric)])
        self.stop_reason = "pruned by the sweep"
        return self._ask(self.curve) and step != self._max_steps  # After the last step there is nothing to spare.

    def state_dict(self) -> dict[str, Any]:
        return {"curve": self.curve}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.curve = list(state["curve"])
