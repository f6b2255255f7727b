"""Names training that changes nothing: steps at a rate of 0, and variables that get no gradient.

Reading a step's outputs may wait for the device, so only a few steps of a `fit` are looked at.
"""

import logging
from collections.abc import Mapping
from typing import Any

from estimator.errors import listed
from estimator.model.attributes import kinds
from estimator.model.update import WATCHED_STEPS
from estimator.training.session import TrainingSession
from monitors import BaseMonitor, ValidationMonitor

_FEWEST_STEPS = 3  # A layer that starts at zero holds back the first gradients of those before it.

_log = logging.getLogger(__name__)


def may_validate(monitor: BaseMonitor) -> bool:
    """Tells whether it may make an evaluation without a name, which a plateau scheduler follows."""
    if isinstance(monitor, ValidationMonitor):
        return monitor.name is None
    return kinds.is_users(type(monitor)) and "evaluate" in kinds.names_read_by(type(monitor))


class Stalls:
    """Looks at the `steps` that the loop shows it. Only the chief speaks."""

    def __init__(self, session: TrainingSession) -> None:
        self._session = session
        self._first = session.global_step + 1
        self._last = session.total_steps or 0
        self._is_silent = not session.is_chief
        self._zero_step: int | None = None
        self.steps = {self._first, self._first + 1, self._first + WATCHED_STEPS - 1, self._last - 1, self._last}

    def look(self, step: int, output: Mapping[str, Any]) -> None:
        if step == self._first + WATCHED_STEPS - 1:
            self._name_unreached(step)
        if self._is_silent or (self._first == 1 and step < self._last - 1):  # A warm-up may begin at 0.
            return
        rates = [output[tag] for tag in output if tag.partition("/")[0] == "learning_rate"]
        if not rates or any(rates):
            return
        if self._zero_step == step - 1 or 1 < self._first == self._last:  # One such step may be a schedule's turn.
            self._is_silent = True
            _log.warning(
                "The learning rate is 0 at step %d, so such steps train nothing. If the schedule is shorter than the "
                'run, lengthen it, and give RunConfig(on_change="continue") to go on, or "restart" to start afresh.',
                step,
            )
        self._zero_step = step

    def finish(self, step: int) -> None:
        if _FEWEST_STEPS <= step - self._first + 1 < WATCHED_STEPS:
            self._name_unreached(step)

    def _name_unreached(self, step: int) -> None:
        state = self._session.state
        update = state.step.gradient_update
        if not (update and self._session.is_chief and kinds.is_users(type(state.model))):
            return
        if names := update.without_gradient():
            _log.warning(
                "Steps %d to %d gave no gradient to %s, so the loss does not train that. Look for a layer that is "
                "never called, for detach() or stop_gradient, and for checkpoint(use_reentrant=True). If that is "
                "meant, freeze it or leave it out of the variables.",
                *(self._first, step, listed(names)),
            )
