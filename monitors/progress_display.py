"""Progress: a live bar in a notebook or on a terminal's stderr, and elsewhere a plain line now and then."""

import sys
import time
from collections.abc import Sequence
from typing import Any, TextIO, cast

from monitors.notebook import LiveLine, is_notebook
from monitors.terminal import Expendable

_REDRAW_SECS = 0.1
_BAR_WIDTH = 20


def is_watched() -> bool:
    """Tells whether stderr goes to a person, and not to a log."""
    return _is_terminal() or is_notebook()


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


class ProgressDisplay:
    """Counts steps from `first` towards `total`. The bar appears with the first `show`, and ends with the block."""

    def __init__(self, first: int, total: int | None, log_secs: float = 10) -> None:
        self._first = first
        self._total = total
        self._period = _REDRAW_SECS if is_watched() else log_secs
        self._started = time.monotonic()
        self._due = 0.0
        self._bar: Any = None
        self._line = LiveLine()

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
        if is_notebook():
            return self._redraw(step, "  ".join(lines))
        if _is_terminal():  # On one line they would leave no room for the bar in 80 columns.
            self._bar = self._bar or self._start_bar()
            self._bar.update(self._bar.task_ids[0], completed=step, description="\n".join(lines), refresh=True)
            return
        done = step - self._first
        rate = f"  {done / (now - self._started):,.1f} steps/s" if done > 1 else ""
        print("  ".join(lines) + rate, file=Expendable(sys.stderr), flush=True)

    def _redraw(self, step: int, text: str) -> None:
        """In a notebook, rich would need ipywidgets."""
        if self._total:
            done = "█" * (_BAR_WIDTH * min(step, self._total) // self._total)
            text = f"{done:░<{_BAR_WIDTH}} {text}"
        self._line.show(text)

    def _start_bar(self) -> Any:
        from rich import console, progress

        bar = progress.Progress(
            progress.BarColumn(bar_width=_BAR_WIDTH),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console.Console(file=cast(TextIO, Expendable(sys.stderr))),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        bar.add_task("", total=self._total, completed=self._first)
        bar.start()
        return bar
