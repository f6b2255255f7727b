import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from monitors.base import BaseMonitor
from monitors.errors import check_count
from monitors.every_n import EveryN
from monitors.session import Session


class ExportMonitor(EveryN):
    """Exports the latest weights on multiples of `every_n_steps`, and the best or else the latest at the end.

    It has a checkpoint taken first and exports that. An export is thus never ahead of what a rerun starts from, and a
    run that is killed and restarted leaves the same exports as an unbroken one. `exports_to_keep=None` keeps all.

    Attributes:
        last_export_dir: The folder of the last export that it made, or None before the first.
    """

    def __init__(
        self, every_n_steps: int, export_dir: str | os.PathLike[str], *, exports_to_keep: int | None = 5
    ) -> None:
        super().__init__(every_n_steps, first_n_steps=0)
        check_count("every_n_steps", every_n_steps, of=self)
        if exports_to_keep is not None:
            check_count("exports_to_keep", exports_to_keep, of=self)
        self.export_dir = export_dir
        self.exports_to_keep = exports_to_keep
        self.last_export_dir: Path | None = None
        self._due = False

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._due = 0 < self.session.global_step == self._last_active  # A kill may have come just after the save.

    def step_begin(self, step: int) -> Sequence[str] | None:
        if self._due:
            self._export(self.estimator, "latest")
        return super().step_begin(step)

    def every_n_post_step(self, step: int, session: Session) -> None:
        session.request_checkpoint(keep_as="export")
        self._due = True

    def after_training(self, estimator: Any) -> None:
        self._export(estimator, None)

    def _export(self, estimator: Any, which: str | None) -> None:
        self._due = False
        self.last_export_dir = estimator.export(
            self.export_dir, checkpoint_path=which, exports_to_keep=self.exports_to_keep
        )


def exporters(monitors: Iterable[BaseMonitor]) -> list[ExportMonitor]:
    return [each for each in monitors if isinstance(each, ExportMonitor)]
