"""Saves in the background: the loop only copies into a reused buffer, and one thread does the rest."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from estimator.errors import CheckpointError
from estimator.run.checkpoints import format, retention, staging
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest
from estimator.run.checkpoints.large_arrays import Remote


class Writer:
    """Owns the checkpoints of one model_dir while its lock is held. One save is in flight at a time.

    Making one changes no file.
    """

    def __init__(self, model_dir: Path, keep_max: int | None) -> None:
        self._model_dir = model_dir
        self._keep_max = keep_max
        self._idle = threading.Event()
        self._idle.set()
        self._error: BaseException | None = None
        self._buffers: dict[tuple[str, str], np.ndarray] = {}
        self._rotation: retention.Rotation | None = None
        self.failed = False  # A plain attribute, because the loop looks at it on every step.

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def check_storage(self) -> None:
        """Raises if the folder cannot take this writer's saves. It is called once the lock is held."""

    def finish_interrupted(self) -> None:
        """Completes the rotation, and removes the half-made save, that a kill left. Otherwise it changes no file."""
        retention.finish_rotation(self._model_dir)
        retention.clear_leftovers(self._model_dir)

    def tidy(self) -> None:
        """Clears the way for saves, or else the first save does. A lower `keep_max` takes effect only with a save."""
        self._idle.wait()
        self._prepared_rotation()

    @contextlib.contextmanager
    def taking_snapshot(self) -> Iterator[None]:
        """What comes from a device within the block is not copied again. It first lets the last save free its own."""
        self._idle.wait()
        with staging.for_save():
            yield

    def save(self, checkpoint: Checkpoint, before_commit: Callable[[Checkpoint], None]) -> None:
        """Returns once the arrays are copied. `before_commit` gets the copy, in the background, and may refuse it."""
        self.wait()
        previous = self._buffers
        self._buffers = {}
        parts = {name: self._copy(name, part, previous) for name, part in checkpoint.parts.items()}
        copy = Checkpoint(checkpoint.manifest, parts)
        done = threading.Event()
        # A daemon, so that a stalled disk cannot keep a process alive after a second Ctrl-C.
        threading.Thread(target=self._run, args=(copy, before_commit, done), name="checkpoint", daemon=True).start()
        self._idle = done

    def wait(self) -> None:
        """Blocks until the last save is durable, and raises whatever stopped it."""
        self._idle.wait()
        error = self._error
        self._error = None
        if error:
            raise error

    def settle(self) -> None:
        """Called when the run has failed, before this worker leaves the cluster."""

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._buffers = {}

    def _prepared_rotation(self) -> retention.Rotation:
        if self._rotation is None:
            self.finish_interrupted()
            self._rotation = retention.Rotation(self._model_dir, self._keep_max)
        return self._rotation

    def _copy(self, name: str, part: CheckpointFile, previous: Mapping[tuple[str, str], np.ndarray]) -> CheckpointFile:
        copies = {}
        for key, array in part.arrays.items():
            if isinstance(array, Remote):
                copies[key] = array.copy()
                continue
            if staging.is_staged(array):
                copies[key] = array
                continue
            buffer = previous.get((name, key))
            if buffer is None or (buffer.shape, buffer.dtype) != (array.shape, array.dtype):
                buffer = np.empty(array.shape, array.dtype)  # In C order: safetensors misreads any other.
            np.copyto(buffer, array)
            copies[key] = self._buffers[name, key] = buffer
        return CheckpointFile(copies, part.skeleton)

    def _run(self, checkpoint: Checkpoint, before_commit: Callable[[Checkpoint], None], done: threading.Event) -> None:
        try:
            self._write(checkpoint, before_commit)
        except BaseException as error:
            self._fail(error)
        finally:
            done.set()

    def _fail(self, error: BaseException) -> None:
        self._error = error
        self.failed = True

    def _write(self, checkpoint: Checkpoint, before_commit: Callable[[Checkpoint], None]) -> None:
        step = checkpoint.manifest.step
        try:
            self._commit(self._model_dir / format.folder_name(step), checkpoint, before_commit)
        except OSError as error:
            raise CheckpointError(
                f"Saving step {step} in {self._model_dir} failed: {error}. "
                "Earlier checkpoints are intact; remove the cause and run the same command again."
            ) from error

    def _commit(self, folder: Path, checkpoint: Checkpoint, before_commit: Callable[[Checkpoint], None]) -> None:
        before_commit(checkpoint)
        self._prepared_rotation()
        self._rotate(folder, format.write(folder, checkpoint, marker=retention.marker_for(self._keep_max)))

    def _rotate(self, folder: Path, manifest: Manifest) -> None:
        rotation = self._prepared_rotation()
        rotation.add(manifest)
        rotation.delete_expired()
        (folder / format.MARKER).unlink()
