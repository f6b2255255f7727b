import logging
from collections.abc import Mapping, Sequence
from typing import Any

from monitors.base import BUILT_IN, BaseMonitor
from monitors.errors import SettingError, check_count
from monitors.validation import ValidationMonitor, check_metric, goal_key, improves, minimizes, read_metric, validators

_log = logging.getLogger(__name__)


class EarlyStopping(BaseMonitor):
    """Stops after `patience` evaluations in a row have not improved `metric` by more than `min_delta`.

    It listens to the evaluations called `name`, which a ValidationMonitor or a monitor of your own must make.
    A metric that does not know whether less is better needs `minimize`, unless its ValidationMonitor says it.

    Attributes:
        best_step: The step of the last evaluation that counted as an improvement, or None before the first.
        best_value: The metric at that step.
    """

    def __init__(
        self,
        metric: str = "loss",
        *,
        patience: int,
        minimize: bool | None = None,
        min_delta: float = 0,
        name: str | None = None,
    ) -> None:
        super().__init__()
        check_count("patience", patience, of=self)
        if not min_delta >= 0:
            raise SettingError(
                f"EarlyStopping: min_delta must be 0 or more, but is {min_delta!r}.", argument="min_delta"
            )
        self.metric = metric
        self.patience = patience
        self.minimize = minimize
        self.states_direction = minimize is not None  # If not, `fit` fills it in.
        self.min_delta = min_delta
        self.name = name
        self.best_step: int | None = None
        self.best_value: float | None = None
        self._waited = 0
        self._validator: ValidationMonitor | None = None

    def check_peers(self, monitors: Sequence[BaseMonitor]) -> None:
        peers = validators(monitors)
        if self.name in peers:
            self._validator = peers[self.name]
            return
        problem = (
            f"EarlyStopping listens to evaluations with name={self.name!r}, but no ValidationMonitor makes them "
            f"(validators' names: {list(peers) or 'there are none'})."
        )
        if all(type(peer) in BUILT_IN or peer.is_passive for peer in monitors):
            raise SettingError(f"{problem} Add one, or correct the name.", argument="name")
        _log.warning("%s It will never stop training unless one of your own monitors does.", problem)

    def begin(self, max_steps: int | None = None) -> None:
        if self._validator:
            check_metric(self, self.session.metric_names(self._validator.metrics), self.metric)
        self._minimizes()
        super().begin(max_steps)

    def _minimizes(self) -> bool:
        return minimizes(self, self.metric, self.minimize, "minimize")

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> bool:
        if name != self.name:
            return False
        value = read_metric(self, metrics, self.metric)
        if improves(value, self.best_value, self._minimizes(), self.min_delta):
            self.best_step = step
            self.best_value = value
            self._waited = 0
        else:
            self._waited += 1
        self.stop_reason = f"stopped early: {self.metric} has not improved for {self._waited} evaluations"
        return self.would_stop(step)

    def would_stop(self, step: int) -> bool:
        return self._waited >= self.patience

    @property
    def state_key(self) -> str:
        return goal_key(self, self.name, self.metric, self.minimize)

    def state_dict(self) -> dict[str, Any]:
        return {"best_step": self.best_step, "best_value": self.best_value, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best_step = state["best_step"]
        self.best_value = state["best_value"]
        self._waited = state["waited"]
