"""Progress on stderr: a live bar on a terminal, and elsewhere a plain line now and then. `estimator` uses this too."""

import sys
import time
from collections.abc import Sequence
from typing import Any

_REDRAW_SECS = 0.1


class ProgressDisplay:
    """Counts steps from `first` towards `total`. The bar appears with the first `show`, and ends with the block."""

    def __init__(self, first: int, total: int | None, log_secs: float = 10) -> None:
        self._first = first
        self._total = total
        self._is_live = sys.stderr.isatty()
        self._period = _REDRAW_SECS if self._is_live else log_secs
        self._started = time.monotonic()
        self._due = 0.0
        self._bar: Any = None

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def show(self, step: int, lines: Sequence[str]) -> None:
        now = time.monotonic()
        self._due = now + self._period
        if self._is_live:  # On one line they would leave no room for the bar in 80 columns.
            self._bar = self._bar or self._start_bar()
            self._bar.update(self._bar.task_ids[0], completed=step, description="\n".join(lines), refresh=True)
            return
        done = step - self._first
        rate = f"  {done / (now - self._started):,.1f} steps/s" if done > 1 else ""
        print("  ".join(lines) + rate, file=sys.stderr, flush=True)

    def _start_bar(self) -> Any:
        from rich import console, progress

        bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console.Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        bar.add_task("", total=self._total, completed=self._first)
        bar.start()
        return bar
