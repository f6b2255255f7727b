import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from monitors.base import BaseMonitor
from monitors.errors import SettingError, check_count
from monitors.every_n import EveryN
from monitors.session import LOGGED

_log = logging.getLogger(__name__)


class ValidationMonitor(EveryN):
    """Evaluates the live weights every `every_n_steps`, and pins the best as "best" (or `best_<name>`).

    With `every_n_epochs`, it evaluates at the end of every so many passes over the training input instead.
    The last weights of a run are validated too, so the best are never worse than they are. That is skipped after a
    signal and in `partial_fit`. Ties and non-finite values are not improvements.

    `early_stopping_rounds` counts steps, not evaluations: training stops at the first evaluation that comes at least
    that many steps after the best one.

    The loss, built-in metrics and torchmetrics know whether less is better. Any other metric, such as a function or a
    logged value, needs `early_stopping_metric_minimize`.

    Attributes:
        best_step: The step at which `early_stopping_metric` was best, or None if it has had no finite value yet.
        best_value: That metric at that step.
        best_metrics: All the results of that evaluation.
        early_stopped: Whether this monitor has stopped training.
    """

    run_on_all_workers = True

    def __init__(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: Callable[[], Iterable[Any]] | None = None,
        batch_size: int | None = None,
        eval_steps: int | None = None,
        every_n_steps: int = 100,
        metrics: Sequence[str] | Mapping[str, Any] | None = None,
        early_stopping_rounds: int | None = None,
        early_stopping_metric: str = "loss",
        early_stopping_metric_minimize: bool | None = None,
        name: str | None = None,
        *,
        every_n_epochs: int | None = None,
    ) -> None:
        super().__init__(every_n_steps, first_n_steps=0)
        self.every_n_epochs = every_n_epochs
        if every_n_epochs is not None:
            check_count("every_n_epochs", every_n_epochs, of=self)
            if every_n_steps != 100:
                raise SettingError(
                    f"ValidationMonitor got both every_n_steps={every_n_steps} and every_n_epochs={every_n_epochs}. "
                    "Give only one of them."
                )
        if (x is None) == (input_fn is None):
            raise SettingError("ValidationMonitor needs either x or input_fn.")
        if early_stopping_rounds is not None:
            check_count("early_stopping_rounds", early_stopping_rounds, least=0, of=self)
            if every_n_epochs is None and early_stopping_rounds < every_n_steps:
                _log.warning(
                    "early_stopping_rounds=%d counts steps, and validation runs every %d, so one evaluation without "
                    "improvement stops training. To count evaluations, use EarlyStopping(patience=...).",
                    early_stopping_rounds,
                    every_n_steps,
                )
        self.x = x
        self.y = y
        self.input_fn = input_fn
        self.batch_size = batch_size
        self.eval_steps = eval_steps
        self.metrics = metrics
        self.name = name
        self.early_stopping_rounds = early_stopping_rounds
        self.early_stopping_metric = early_stopping_metric
        self.early_stopping_metric_minimize = early_stopping_metric_minimize
        self.states_direction = early_stopping_metric_minimize is not None  # If not, `fit` fills it in.
        self.early_stopped = False
        self.best_step: int | None = None
        self.best_value: float | None = None
        self.best_metrics: dict[str, Any] | None = None
        self._first_step: int | None = None  # Patience runs from here while no value has been finite.

    def check_peers(self, monitors: Sequence[BaseMonitor]) -> None:
        if sum(isinstance(peer, ValidationMonitor) and peer.name == self.name for peer in monitors) > 1:
            raise SettingError(
                f"Two ValidationMonitors have name={self.name!r}, so they would share one curve and one best "
                "checkpoint. Give each its own name.",
                argument="name",
            )

    def begin(self, max_steps: int | None = None) -> None:
        check_metric(self, self.session.metric_names(self.metrics), self.early_stopping_metric)
        self._minimizes()
        super().begin(max_steps)
        self.early_stopped = False

    def step_begin(self, step: int) -> Sequence[str] | None:
        if self.every_n_epochs is None:
            return super().step_begin(step)
        return BaseMonitor.step_begin(self, step)

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool | None:
        if self.every_n_epochs is not None:
            self._last_output = output
        return super().step_end(step, output)

    def epoch_end(self, epoch: int) -> bool | None:
        super().epoch_end(epoch)
        if self.every_n_epochs is None or (epoch + 1) % self.every_n_epochs:
            return False
        step = self.session.global_step
        if self.has_validated(step):  # One step may complete several epochs.
            return False
        self._last_active = step
        stops = self.every_n_step_end(step, self._last_output)
        self.every_n_post_step(step, self.session)
        return stops

    def every_n_step_end(self, step: int, output: Mapping[str, Any]) -> bool:
        metrics = self.session.evaluate(**self.evaluation_arguments())
        self._first_step = self._first_step or step
        if self.keep_if_best(step, metrics):
            self.session.request_checkpoint(keep_as=self.pin_name)
        self.early_stopped = self.would_stop(step)
        if self.early_stopped:
            since = self.best_step or self._first_step
            self.stop_reason = f"stopped early: {self.early_stopping_metric} has not improved since step {since}"
        return self.early_stopped

    def would_stop(self, step: int) -> bool:
        since = self.best_step or self._first_step
        rounds = self.early_stopping_rounds
        return rounds is not None and since is not None and step - since >= rounds

    def acts_on_epochs(self, has_input: bool) -> bool:
        if self.every_n_epochs and not has_input:
            raise SettingError(
                "ValidationMonitor has every_n_epochs, but the model's Step has no input whose passes could be "
                "counted. Derive it from StandardInputStep, or validate by every_n_steps."
            )
        return bool(self.every_n_epochs) or (has_input and self._has_own_epoch_hooks(ValidationMonitor))

    def evaluation_arguments(self) -> dict[str, Any]:
        """Returns what the monitor passes to `evaluate`."""
        data = {"x": self.x, "y": self.y, "input_fn": self.input_fn, "batch_size": self.batch_size}
        return data | {"steps": self.eval_steps, "metrics": self.metrics, "name": self.name}

    def has_validated(self, step: int) -> bool:
        return self._last_active == step

    def is_best(self, metrics: Mapping[str, Any]) -> bool:
        value = read_metric(self, metrics, self.early_stopping_metric)
        return improves(value, self.best_value, self._minimizes())

    def _minimizes(self) -> bool:
        stated = self.early_stopping_metric_minimize
        return minimizes(self, self.early_stopping_metric, stated, "early_stopping_metric_minimize")

    def keep_if_best(self, step: int, metrics: dict[str, Any]) -> bool:
        if not self.is_best(metrics):
            return False
        self.best_step = step
        self.best_value = float(metrics[self.early_stopping_metric])
        self.best_metrics = metrics
        return True

    @property
    def pin_name(self) -> str:
        return f"best_{self.name}" if self.name else "best"

    @property
    def state_key(self) -> str:
        return goal_key(self, self.name, self.early_stopping_metric, self.early_stopping_metric_minimize)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "best_step": self.best_step,
            "best_value": self.best_value,
            "best_metrics": self.best_metrics,
            "first_step": self._first_step,
            "early_stopped": self.early_stopped,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.best_step = state["best_step"]
        self.best_value = state["best_value"]
        self.best_metrics = state["best_metrics"]
        self._first_step = state["first_step"]
        self.early_stopped = state["early_stopped"]


def validators(monitors: Iterable[BaseMonitor]) -> dict[str | None, ValidationMonitor]:
    """Returns the ValidationMonitors among these, by name."""
    return {each.name: each for each in monitors if isinstance(each, ValidationMonitor)}


def check_metric(owner: object, names: Collection[str] | None, name: str) -> None:
    """Checks a name before any evaluation. What the model logs is known only once it has run."""
    if names is not None and not name.startswith(LOGGED):
        _require(owner, names, name)


def _require(owner: object, names: Collection[str], name: str) -> None:
    if name not in names:
        raise SettingError(
            f"{type(owner).__name__} watches the metric {name!r}, but the evaluation gives: {', '.join(names)}."
        )


def read_metric(owner: object, metrics: Mapping[str, Any], name: str) -> float:
    _require(owner, metrics, name)
    return float(metrics[name])


def minimizes(owner: object, metric: str, minimize: bool | None, argument: str) -> bool:
    """Refuses a metric whose direction is unknown. `argument` is the owner's name for `minimize`."""
    if minimize is None and metric != "loss":
        raise SettingError(
            f"{type(owner).__name__} watches {metric!r}, and cannot tell whether less or more of it is better. "
            f"Give {argument}=True if less is, or False if more is.",
            argument=argument,
        )
    return minimize is None or minimize


def goal_key(owner: object, name: str | None, metric: str, minimize: bool | None) -> str:
    """Returns the `state_key` of a monitor that looks for a metric's best value."""
    return f"{type(owner).__name__}({name or ''}:{'min' if minimize is None or minimize else 'max'} {metric})"


def improves(value: float, best: float | None, minimize: bool, min_delta: float = 0) -> bool:
    """Ties do not improve, and neither does a value that is not finite."""
    if not math.isfinite(value):
        return False
    return best is None or (best - value if minimize else value - best) > min_delta
