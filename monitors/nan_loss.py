import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monitors.base import BaseMonitor
from monitors.errors import SettingError, check_count
from monitors.notebook import brief_traceback
from monitors.session import Session

# Requesting GUARD asks the Step to withhold an update that is not finite. It answers, under the same name, whether it
# did. Asked or not, a Step may name under CULPRIT the first value that is not finite.
GUARD = "skip_non_finite"
CULPRIT = "non_finite"
SKIPPED = "skipped_step"  # In the output of a step in `skip_steps`, whose loss is NaN for want of one.

_log = logging.getLogger(__name__)


class NanLossDuringTrainingError(RuntimeError):
    """Training diverged: the loss, a gradient or a variable is NaN or infinite.

    Attributes:
        diagnosis: What a replay of the step found, or else how to replay it.
    """

    diagnosis = ""
    _render_traceback_ = brief_traceback

    def __init__(self, step: int | None = None, detail: str | None = None) -> None:
        super().__init__(step, detail)
        self.step = step
        self.detail = detail

    def __str__(self) -> str:
        text = "NaN loss during training." + (f" At step {self.step}, {self.detail}." if self.detail else "")
        return f"{text}\n{self.diagnosis}".rstrip()


class NanLoss(BaseMonitor):
    """Catches NaN and infinity. It is on by default, and one of your own replaces the default.

    Up to `max_skips` bad updates in a run are left out and logged. The next one raises NanLossDuringTrainingError,
    or, if `fail_on_nan_loss` is false, stops training with the last good weights.

    Attributes:
        skipped_steps: The steps whose updates were left out, over the whole run.
    """

    run_on_all_workers = True

    def __init__(
        self, loss_tensor: str = "loss", every_n_steps: int = 1, fail_on_nan_loss: bool = True, *, max_skips: int = 0
    ) -> None:
        super().__init__()
        check_count("every_n_steps", every_n_steps, of=self)
        check_count("max_skips", max_skips, least=0, of=self)
        if max_skips and every_n_steps > 1:
            raise SettingError(
                "NanLoss can only skip bad updates if it sees them all: set every_n_steps=1.", argument="every_n_steps"
            )
        self.loss_tensor = loss_tensor
        self.every_n_steps = every_n_steps
        self.fail_on_nan_loss = fail_on_nan_loss
        self.max_skips = max_skips
        self.skipped_steps: list[int] = []
        self.withholds_updates = bool(max_skips) or not fail_on_nan_loss
        self._requests = [] if loss_tensor == "loss" else [loss_tensor]
        if self.withholds_updates:
            self._requests.append(GUARD)
        self._unread: tuple[int, Mapping[str, Any]] | None = None

    def step_begin(self, step: int) -> Sequence[str]:
        return [] if (step - 1) % self.every_n_steps else self._requests

    def step_end(self, step: int, output: Mapping[str, Any]) -> bool:
        if self._unread:
            self._catch_up()
        if (step - 1) % self.every_n_steps:
            return False
        if type(output) is dict:
            loss = output[self.loss_tensor]
            if type(loss) is float and math.isfinite(loss) and CULPRIT not in output:  # Nearly always.
                return False
        elif not self.withholds_updates and getattr(output, "is_on_device", False):
            self._unread = step, output  # Reading it now would stall the device.
            return False
        return self._check(step, output)

    def before_save(self, step: int) -> None:
        self._catch_up()

    def end(self, session: Session | None = None) -> None:
        super().end(session)
        self._catch_up()

    def _catch_up(self) -> None:
        unread = self._unread
        self._unread = None
        if unread:
            self._check(*unread)

    def _check(self, step: int, output: Mapping[str, Any]) -> bool:
        loss = output[self.loss_tensor]
        culprit = output.get(CULPRIT)
        if not culprit and (math.isfinite(loss) if isinstance(loss, float) else np.isfinite(loss).all()):
            return False
        if SKIPPED in output:
            return False
        if culprit and culprit.startswith("the gradient") and not np.isfinite(loss).all():
            culprit = None  # Such a loss spoils every gradient, so none of them is the cause.
        withheld = self.withholds_updates and output.get(GUARD)
        bad_variable = None if withheld else self._first_bad_variable()
        if CULPRIT not in output:
            culprit = bad_variable and f"variable {bad_variable!r}"
        detail = f"the {self.loss_tensor} is {loss}"
        if culprit and culprit.startswith("variable"):  # A gradient spoiled it, and perhaps in another layer.
            detail += f", and {culprit} is not finite"
        elif culprit:
            detail += f", and the first value that is not finite is in {culprit}"
        if len(self.skipped_steps) < self.max_skips:
            if withheld:
                self.skipped_steps.append(step)
                _log.warning("Skipped step %d (%d of %d): %s.", step, len(self.skipped_steps), self.max_skips, detail)
                return False
            detail += "; the Step did not withhold the update, so it cannot be skipped"
        elif self.max_skips:
            detail += f"; all {self.max_skips} skips are used up"
        if self.fail_on_nan_loss:
            raise NanLossDuringTrainingError(step, detail)
        if bad_variable:
            self.session.withhold_checkpoints()
        self.stop_reason = f"diverged: at step {step}, {detail}"
        _log.warning("Training %s.", self.stop_reason)
        return True

    def _first_bad_variable(self) -> str | None:
        names = self.session.variable_names(trainable_only=True) if hasattr(self, "session") else []
        return next((name for name in names if not np.isfinite(self.session.variable(name)).all()), None)

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}({self.loss_tensor})"

    def state_dict(self) -> dict[str, Any]:
        return {"skipped_steps": self.skipped_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skipped_steps = list(state["skipped_steps"])
