"""The hooks through which a monitor sees a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from monitors.session import Session

BUILT_IN: set[type] = set()  # The classes that this package exports, of which only ValidationMonitor evaluates.


class _NoSession:
    """What `monitor.session` finds until a run, or a test, has set it."""

    def __get__(self, monitor: object, owner: type) -> Any:
        if monitor is None:
            return self
        raise AttributeError(
            f"{owner.__name__} needs a run here: `session` is set by fit. Pass the monitor in fit(monitors=[...]), "
            "or in a unit test set monitor.session to a stand-in, such as "
            "unittest.mock.Mock(spec=monitors.Session, global_step=0)."
        )


class BaseMonitor:
    """Sees every step. Subclasses override the hooks they need and call `super()` in them.

    Settings belong in the constructor, and only what the monitor has learned in `state_dict`. Then a rerun remembers
    the past and obeys today's settings.

    Attributes:
        session: The run, as a Session. `fit` sets it before `begin`.
        estimator: The model that is being trained, once `set_estimator` has been called.
        run_on_all_workers: Whether every worker of a cluster runs this monitor. By default only the chief does.
        stop_reason: What to tell the user when this monitor stops training. Set it before returning True.
    """

    run_on_all_workers = False  # Otherwise only the chief runs it.
    stop_reason: str | None = None  # Set it before asking to stop, to tell the user why.
    session: Session = _NoSession()  # type: ignore[assignment]  # Bound before `begin`.
    estimator: Any = None

    # For the run's own use.
    is_passive = False  # Whether it is no part of the run's setup, as when it only shows or checks what others do.
    epoch_under_way: int | None = None  # Set without the hooks too, as a run may resume in mid-epoch.
    state_at_birth: dict[str, Any] | None = None

    _begun = False
    _max_steps: int | None = None
    _current_step: int | None = None

    def set_estimator(self, estimator: Any) -> None:
        """Called before `begin` with the model that is being trained, which is kept as `self.estimator`."""
        if estimator is None:
            raise ValueError(f"{type(self).__name__}.set_estimator needs an estimator, but got None.")
        self.estimator = estimator

    def begin(self, max_steps: int | None = None) -> None:
        """Called before the first step, with the step at which training will end if that is known."""
        if self._begun:
            raise ValueError(
                f"{type(self).__name__}.begin was called twice without end. An `end` of its own must call "
                "super().end(session), and one monitor can serve only one run at a time."
            )
        self._begun = True
        self._max_steps = max_steps
        self._current_step = None

    def step_begin(self, step: int) -> Sequence[str] | None:
        """Returns the names of the variables and outputs that `step_end` should find in its `output`.

        `grad_norm`, `batch` and `microbatches` are made only when they are named here. `batch` is None on a worker
        without rows. A variable or logged value of the same name comes first, and a Step of your own has only what it
        returns.
        """
        if self._current_step is not None:
            raise ValueError(
                f"Step {step} began before step {self._current_step} ended. "
                f"{type(self).__name__}.step_end must call super().step_end(step, output)."
            )
        if step < 0 or (self._max_steps is not None and step > self._max_steps):
            raise ValueError(f"Step {step} is outside the run, which has max_steps={self._max_steps}.")
        self._current_step = step
        return []

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool | None:
        """Returns True to stop training once every monitor has seen this step."""
        if self._current_step != step and self._current_step is not None:
            raise ValueError(f"Step {step} ended, but it was step {self._current_step} that began.")
        self._current_step = None
        return False

    def post_step(self, step: int, session: Session) -> None:
        """Called after every monitor's `step_end`."""

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> bool | None:
        """Called with every evaluation that any monitor makes. Returns True to stop training."""
        return False

    def before_save(self, step: int) -> None:
        """Called before each checkpoint is taken. Raising prevents it."""

    def end(self, session: Session | None = None) -> None:
        """Called once after `begin`, even if training failed."""
        if not self._begun:
            raise ValueError(
                f"{type(self).__name__}.end was called without begin. A `begin` of its own must call "
                "super().begin(max_steps)."
            )
        self._begun = False
        self._max_steps = None
        self._current_step = None

    def after_training(self, estimator: Any) -> None:
        """Called after `end` if training ended well, and also, with no other hook, by a rerun that has no step left.

        It is the place for a closing action that a kill must not skip. The action has to be safe to repeat.
        """

    def epoch_begin(self, epoch: int) -> None:
        """Called before the first step of each pass over the input, counted from 0."""
        if self.epoch_under_way is not None:
            raise ValueError(f"Epoch {epoch} began before epoch {self.epoch_under_way} ended.")
        self.epoch_under_way = epoch

    def epoch_end(self, epoch: int) -> bool | None:
        """Called after the step that completes a pass, and before that step is saved. Returns True to stop."""
        if self.epoch_under_way != epoch:
            raise ValueError(f"Epoch {epoch} ended, but it was epoch {self.epoch_under_way} that began.")
        self.epoch_under_way = None
        return None

    def checkpoint_taken(self, step: int, is_last: bool) -> bool | None:
        """Called once a checkpoint is handed to the writer, so too late to add to it. Returns True to stop."""
        return False

    def acts_on_epochs(self, has_input: bool) -> bool:
        """Tells whether the run must call the epoch hooks. A Step may have no input whose passes could be counted."""
        return has_input and self._has_own_epoch_hooks(BaseMonitor)

    def _has_own_epoch_hooks(self, base: type) -> bool:
        hooks = ("epoch_begin", "epoch_end")
        return any(getattr(getattr(self, name), "__func__", None) is not getattr(base, name) for name in hooks)

    def check_peers(self, monitors: Sequence["BaseMonitor"]) -> None:
        """Called with all the monitors of a run before it starts, to refuse a combination that cannot work."""

    def would_stop(self, step: int) -> bool | None:
        """Asked on a rerun, with state loaded, if this monitor ended the last run: would today's settings stop too?

        With None, the stop stands unless one of the monitor's constructor arguments has changed.
        """
        return None

    @property
    def state_key(self) -> str:
        """Files this monitor's state in a checkpoint. It should say what is measured, and hold no other setting."""
        return type(self).__name__

    def state_dict(self) -> dict[str, Any]:
        """Returns what the monitor has learned: numbers, text, arrays, and lists and dicts of them."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` returned. It is called before `begin`."""
