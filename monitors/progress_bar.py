from collections.abc import Mapping
from typing import Any

from monitors.base import BaseMonitor
from monitors.nan_loss import SKIPPED
from monitors.progress_display import ProgressDisplay
from monitors.session import BOOKKEEPING, Session
from monitors.terminal import printable


class ProgressBar(BaseMonitor):
    """Shows progress on stderr: a live bar on a terminal, and elsewhere a plain line every `log_secs` seconds.

    `fit` adds one itself on a terminal or in a notebook, unless `RunConfig(progress=False)`.
    """

    is_passive = True

    def __init__(self, *, log_secs: float = 10) -> None:
        super().__init__()
        self.log_secs = log_secs
        self._output: Mapping[str, Any] | None = None  # Read only when shown, since that may wait for a device.
        self._validation = ""

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._total = getattr(self.session, "total_steps", max_steps)
        self._display = ProgressDisplay(self.session.global_step, self._total, self.log_secs)
        self._output = None
        self._validation = ""

    def step_end(self, step: int, output: Mapping[str, Any]) -> None:
        BaseMonitor.step_end(self, step, output)
        self._output = output
        if step != self._total and self._display.is_due():  # `end` shows the last step.
            self._show(step, output)

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> None:
        shown = [key for key in metrics if key not in BOOKKEEPING][:2]
        scores = " ".join(f"{key} {metrics[key]:.4g}" for key in shown)
        self._validation = printable(f"{name or 'validation'}: {scores}", one_line=True)

    def end(self, session: Session | None = None) -> None:
        with self._display:
            if self._output is not None:
                self._show(self.session.global_step, self._output)
        self._output = None
        super().end(session)

    def _show(self, step: int, output: Mapping[str, Any]) -> None:
        total = f"/{self._total:,}" if self._total and step <= self._total else ""
        loss = "skipped" if SKIPPED in output else f"loss {float(output['loss']):.4g}"
        line = f"step {step:,}{total}  {loss}"
        self._display.show(step, [line, self._validation] if self._validation else [line])
