"""Saves a sharded checkpoint: each worker writes its own slices, and the chief commits them all with one manifest.

The workers' writer threads go through the stages of a save together, and none begins a stage until all have finished
the one before. So the marker is there before any slice, and the manifest appears only once every slice is durable.
"""

import contextlib
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.errors import CheckpointError, ConfigError, failing_to
from estimator.run.checkpoints import format, retention
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile
from estimator.run.checkpoints.slices import Slice
from estimator.run.checkpoints.writer import Writer
from monitors import NanLossDuringTrainingError

Gather = Callable[[Any, str], list[Any]]  # Takes a value and a purpose, and returns every worker's value.

_PROBE = ".shared"
_PROBE_SECS = 5.0  # A network mount may take a moment to show a new file.


class ShardWriter(Writer):
    """Every worker has one, and all call `save` for the same steps. No other thread may use `gather`."""

    def __init__(self, model_dir: Path, keep_max: int | None, rank: int, gather: Gather) -> None:
        super().__init__(model_dir, keep_max)
        self._rank = rank
        self._gather = gather

    def check_storage(self) -> None:
        """Raises on all workers unless each sees the chief's model_dir. It leaves no file behind."""
        probe = self._model_dir / _PROBE
        token = secrets.token_hex(8)
        try:
            if self._rank == 0:
                with failing_to(f"use the model_dir {self._model_dir}"):
                    probe.write_bytes(token.encode())
            token = self._gather(token, "start")[0]
            strangers = self._gather(None if _shows(probe, token) else str(self._model_dir), "look at the model_dir")
        finally:
            if self._rank == 0:
                probe.unlink(missing_ok=True)
        if ranks := [rank for rank, folder in enumerate(strangers) if folder]:
            raise ConfigError(
                "With fsdp each worker writes its own slices of a checkpoint, so model_dir must be on shared storage. "
                f"But the worker of rank {ranks[0]} does not find the chief's files in {strangers[ranks[0]]}. "
                "Give all workers one model_dir, on a network mount or in an object store."
            )

    def save(self, checkpoint: Checkpoint, before_commit: Callable[[Checkpoint], None]) -> None:
        """Takes this worker's slices out of the checkpoint's parts. Only the chief keeps the rest."""
        parts = {}
        for name, part in checkpoint.parts.items():
            slices: dict[str, Any] = {key: array for key, array in part.arrays.items() if isinstance(array, Slice)}
            if self._rank == 0:
                parts[name] = CheckpointFile({k: v for k, v in part.arrays.items() if k not in slices}, part.skeleton)
            if slices:
                arrays = {k: v.local for k, v in slices.items()}
                axes = {k: v.axis for k, v in slices.items()}
                parts[format.shard_name(name, self._rank)] = CheckpointFile(arrays, axes)
        super().save(Checkpoint(checkpoint.manifest, parts), before_commit)
        self._buffers = {}  # A model that needs sharding has better uses for this memory between saves.

    def settle(self) -> None:
        """Lets the save in flight finish, for which the others need this worker."""
        self._idle.wait()

    def _fail(self, error: BaseException) -> None:
        """Only the chief's loop is told at once, so that the run's record gets this error and not a worker's exit."""
        self._error = error
        self.failed = self._rank == 0

    def _commit(self, folder: Path, checkpoint: Checkpoint, before_commit: Callable[[Checkpoint], None]) -> None:
        is_chief = self._rank == 0
        marker = retention.marker_for(self._keep_max)

        def begin() -> None:
            self._prepared_rotation()
            format.begin(folder, marker)

        def write() -> format.Files:
            own: format.Files = {}
            for name, part in checkpoint.parts.items():
                own |= format.write_parts(folder, {name: part})
                part.arrays.clear()
            return own

        def commit() -> None:
            files = {name: file for own in written for name, file in own.items()}
            self._rotate(folder, format.commit(folder, checkpoint.manifest, files))

        self._stage(lambda: before_commit(checkpoint))
        self._stage(begin if is_chief else None)
        try:
            written = self._stage(write)
        except OSError:
            if is_chief:
                with contextlib.suppress(OSError):
                    format.delete(folder)
            raise
        self._stage(commit if is_chief else None)

    def _stage(self, work: Callable[[], Any] | None) -> list[Any]:
        """Returns what every worker's `work` gave, or raises on all of them if any has failed."""
        result = error = None
        try:
            result = work() if work else None
        except Exception as raised:
            error = raised
        everyone = self._gather((result, error and _described(error)), "write their slices of a checkpoint")
        if error:
            raise error
        for rank, (_, failure) in enumerate(everyone):
            match failure:
                case ["diverged", step, detail]:
                    raise NanLossDuringTrainingError(step, detail)
                case ["storage", text]:
                    raise OSError(f"on the worker of rank {rank}: {text}")
                case ["other", text]:
                    raise CheckpointError(f"The worker of rank {rank} could not save its slices: {text}")
        return [result for result, _ in everyone]


def _described(error: Exception) -> list[Any]:
    if isinstance(error, NanLossDuringTrainingError):
        return ["diverged", error.step, error.detail]
    return ["storage", str(error)] if isinstance(error, OSError) else ["other", repr(error)]


def _shows(probe: Path, token: str) -> bool:
    deadline = time.monotonic() + _PROBE_SECS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):  # Listing the folder renews what a network mount has cached of it.
            if probe.name in storage.names_in(probe.parent) and probe.read_bytes() == token.encode():
                return True
        time.sleep(_PROBE_SECS / 50)
    return False
