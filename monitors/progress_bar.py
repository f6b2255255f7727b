import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from monitors.base import BaseMonitor
from monitors.nan_loss import SKIPPED
from monitors.session import BOOKKEEPING, Session
from monitors.terminal import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_REDRAW_SECS = 0.1


class ProgressBar(BaseMonitor):
    """Shows progress on stderr: a live bar on a terminal, and elsewhere a plain line every `log_secs` seconds."""

    def __init__(self, *, log_secs: float = 10) -> None:
        super().__init__()
        self.log_secs = log_secs
        self._bar: Progress | None = None
        self._due = self._started = 0.0
        self._first_step = 0
        self._total: int | None = None
        self._output: Mapping[str, Any] | None = None  # Read only when shown, since that may wait for a device.
        self._validation = ""

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._first_step = self.session.global_step
        self._started = time.monotonic()
        self._total = getattr(self.session, "total_steps", max_steps)
        self._due = 0.0
        self._output = None
        self._validation = ""
        if sys.stderr.isatty():
            from rich import console, progress

            self._bar = progress.Progress(
                progress.BarColumn(bar_width=20),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(stderr=True),
                auto_refresh=False,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._bar.add_task("", total=self._total, completed=self._first_step)
            self._bar.start()

    def step_end(self, step: int, output: Mapping[str, Any]) -> None:
        BaseMonitor.step_end(self, step, output)
        self._output = output
        if (now := time.monotonic()) >= self._due and step != self._total:  # `end` shows the last step.
            self._due = now + (_REDRAW_SECS if self._bar else self.log_secs)
            self._show(step, output)

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> None:
        shown = [key for key in metrics if key not in BOOKKEEPING][:2]
        scores = " ".join(f"{key} {metrics[key]:.4g}" for key in shown)
        self._validation = printable(f"{name or 'validation'}: {scores}", one_line=True)

    def end(self, session: Session | None = None) -> None:
        if self._output is not None:
            self._show(self.session.global_step, self._output)
        if self._bar:
            self._bar.stop()
        self._bar = self._output = None
        super().end(session)

    def _show(self, step: int, output: Mapping[str, Any]) -> None:
        total = f"/{self._total:,}" if self._total and step <= self._total else ""
        done = step - self._first_step
        rate = f"  {done / (time.monotonic() - self._started):,.1f} steps/s" if done > 1 else ""
        loss = "skipped" if SKIPPED in output else f"loss {float(output['loss']):.4g}"
        line = f"step {step:,}{total}  {loss}"
        parts = [line, self._validation] if self._validation else [line]
        if self._bar:  # On one line they would leave no room for the bar in 80 columns.
            self._bar.update(self._bar.task_ids[0], completed=step, description="\n".join(parts), refresh=True)
        else:
            print("  ".join(parts) + rate, file=sys.stderr, flush=True)
