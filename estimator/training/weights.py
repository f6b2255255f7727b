"""Finds the weights that a call means: those in training, a checkpoint's, or those kept in memory if saving is off."""

import contextlib
import threading
from typing import Any

from estimator import storage
from estimator.model.protocol import Model
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint
from estimator.storage import PathArg
from estimator.training.session import RunSession

_FOR_INFERENCE = (format.VARIABLES, format.AVERAGE, format.MODEL)


class WeightFinder:
    """`which` is a pin such as "best", a path, or None for the latest weights.

    Attributes:
        session: The model's `fit` that is in progress, in any thread.
        unsaved: The last step of a `fit` whose checkpoint this process cannot read. In an export, its weights.
        reads_disk: False in an export, whose model has no use for its model_dir.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.session: RunSession | None = None
        self.unsaved: Checkpoint | None = None
        self.reads_disk = True

    @property
    def live(self) -> RunSession | None:
        """The `fit` that the caller is inside. Other threads get none, as they would see half-made updates."""
        return self.session if self.session and self.session.thread is threading.current_thread() else None

    def find(self, which: PathArg | None) -> Checkpoint | None:
        """Returns None if there are no latest weights yet."""
        if not self._sync_disk():
            return self.unsaved
        if which is not None:
            return directory.read_named(self._model.model_dir, which, _FOR_INFERENCE)
        return newer(directory.read_newest(self._model.model_dir, _FOR_INFERENCE)[0], self.unsaved)

    def version(self, which: PathArg | None) -> Any:
        """Returns a value that changes whenever `which` may mean other weights, without reading any."""
        found: list[Any] = [which, id(self.unsaved)]
        if self._sync_disk():
            found.append(next(directory.manifests(self._model.model_dir), None))
        if which is not None:
            folder = storage.resolve(which)
            found.append(next(directory.manifests(folder), None))
            with contextlib.suppress(format.Damaged, OSError):
                found.append((folder, format.read_manifest(folder)))
        return found

    def _sync_disk(self) -> bool:
        """Waits for the caller's own save in flight, if there is one, and returns `reads_disk`."""
        if self.live:
            self.live.wait_for_saves()
        return self.reads_disk


def newer(saved: Checkpoint | None, unsaved: Checkpoint | None) -> Checkpoint | None:
    return unsaved if unsaved and (not saved or unsaved.manifest.step > saved.manifest.step) else saved
