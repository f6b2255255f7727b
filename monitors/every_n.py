from collections.abc import Mapping, Sequence
from typing import Any

from monitors.base import BaseMonitor
from monitors.errors import check_count
from monitors.session import Session


class EveryN(BaseMonitor):
    """Acts on the first `first_n_steps` steps and then once every `every_n_steps`: by default on 1, 101, 201.

    The last step is not special, so two runs of 500 steps act on the same steps as one of 1000.
    """

    _last_active: int | None = None
    _active = False
    _unchecked: Sequence[str] = ()  # Names to ask for at the next step, so that a wrong one is refused at once.

    def __init__(self, every_n_steps: int = 100, first_n_steps: int = 1) -> None:
        super().__init__()
        check_count("every_n_steps", every_n_steps, least=0, of=self)
        check_count("first_n_steps", first_n_steps, least=0, of=self)
        self.every_n_steps = every_n_steps
        self.first_n_steps = first_n_steps

    def every_n_step_begin(self, step: int) -> Sequence[str] | None:
        """Takes the place of `step_begin`, on the steps at which the monitor acts."""
        return []

    def every_n_step_end(self, step: int, output: Mapping[str, Any]) -> bool | None:
        """Takes the place of `step_end`, on the steps at which the monitor acts."""
        return False

    def every_n_post_step(self, step: int, session: Session) -> None:
        """Takes the place of `post_step`, on the steps at which the monitor acts."""

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        if self._last_active is None and hasattr(self, "session"):
            # Act on the same steps as an unbroken run. This also serves a subclass whose state_dict leaves ours out.
            done = self.session.global_step
            self._last_active = done - max(done - self.first_n_steps, 0) % max(self.every_n_steps, 1)

    def step_begin(self, step: int) -> Sequence[str] | None:
        BaseMonitor.step_begin(self, step)
        self._active = step >= (self._last_active or 0) + self.every_n_steps or step <= self.first_n_steps
        if not self._active:
            if not self._unchecked:
                return []
            names = self._unchecked
            self._unchecked = ()
            return names
        self._last_active = step
        self._unchecked = ()
        return self.every_n_step_begin(step)

    def next_active_step(self, step: int) -> int:
        """Returns the first step after this one at which it acts."""
        return step + 1 if step < self.first_n_steps else (self._last_active or 0) + self.every_n_steps

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool | None:
        BaseMonitor.step_end(self, step, output)
        return self._active and self.every_n_step_end(step, output)

    def post_step(self, step: int, session: Session) -> None:
        if self._active:
            self.every_n_post_step(step, session)

    def end(self, session: Session | None = None) -> None:
        super().end(session)
        if hasattr(self, "session"):
            self._last_active = None  # The next fit may start from another step; its checkpoint will say.

    def state_dict(self) -> dict[str, Any]:
        return {"last_active_step": self._last_active}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last_active = state.get("last_active_step")
