"""Saves in the background: the loop only copies into a reused buffer, and one thread does the rest."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from estimator.checkpoints import directory, format, rotation
from estimator.checkpoints.format import Checkpoint, Part
from estimator.errors import CheckpointError


class Writer:
    """Owns the checkpoints of one model_dir while its lock is held. One save is in flight at a time."""

    def __init__(self, model_dir: Path, keep_max: int | None) -> None:
        self._model_dir, self._keep_max = model_dir, keep_max
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._in_flight: Future[None] | None = None
        self._buffers: dict[tuple[str, str], np.ndarray] = {}
        self._manifests = {manifest.step: manifest for _, manifest in directory.manifests(model_dir)}
        self.failed = False  # A plain attribute, because the loop looks at it on every step.

    def tidy(self) -> None:
        """Finishes what a killed process left undone."""
        rotation.clear_leftovers(self._model_dir)
        rotation.rotate(self._model_dir, self._manifests, self._keep_max)

    def save(self, checkpoint: Checkpoint, before_commit: Callable[[Checkpoint], None]) -> None:
        """Returns once the arrays are copied. `before_commit` gets the copy, in the background, and may refuse it."""
        self.wait()
        previous, self._buffers = self._buffers, {}
        parts = {name: self._copy(name, part, previous) for name, part in checkpoint.parts.items()}
        self._in_flight = self._thread.submit(self._write, Checkpoint(checkpoint.manifest, parts), before_commit)

    def wait(self) -> None:
        """Blocks until the last save is durable, and raises whatever stopped it."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown()
            self._buffers = {}

    def _copy(self, name: str, part: Part, previous: Mapping[tuple[str, str], np.ndarray]) -> Part:
        copies = {}
        for key, array in part.arrays.items():
            buffer = previous.get((name, key))
            if buffer is None or (buffer.shape, buffer.dtype) != (array.shape, array.dtype):
                buffer = np.empty(array.shape, array.dtype)  # In C order: safetensors misreads any other.
            np.copyto(buffer, array)
            copies[key] = self._buffers[name, key] = buffer
        return Part(copies, part.skeleton)

    def _write(self, checkpoint: Checkpoint, before_commit: Callable[[Checkpoint], None]) -> None:
        step = checkpoint.manifest.step
        try:
            before_commit(checkpoint)
            self._manifests[step] = format.write(self._model_dir / format.folder_name(step), checkpoint)
            rotation.rotate(self._model_dir, self._manifests, self._keep_max)
        except OSError as error:
            self.failed = True
            raise CheckpointError(
                f"Saving step {step} in {self._model_dir} failed: {error}. "
                "Earlier checkpoints are intact; remove the cause and run the same command again."
            ) from error
        except BaseException:
            self.failed = True
            raise
