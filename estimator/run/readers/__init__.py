"""Opens whatever a path holds: our checkpoints and exports, TensorFlow's or Lightning's, or a safetensors file."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from fastcrc import crc32

from estimator import storage
from estimator.errors import CheckpointError, ConfigError, NotFittedError
from estimator.run.checkpoints import directory, format, frozen, tree
from estimator.run.checkpoints.format import AVERAGE, MODEL, VARIABLES, Checkpoint, Damaged
from estimator.run.checkpoints.slices import Joined
from estimator.run.folder import Run
from estimator.run.readers import tensorflow
from estimator.run.readers.base import Block, CheckpointReader, Tensor
from estimator.run.setup import Setup, changes
from estimator.storage import PathArg


def open_reader(path: PathArg, *, verify: bool = True, averaged: bool = False) -> CheckpointReader:
    """Of a folder with several checkpoints or exports, opens the latest. Without `verify`, use only `blocks`.

    With `averaged` it opens what `predict` would use: a run's best checkpoint, with its moving averages in place.
    """
    given = storage.resolve(path)
    weights = (VARIABLES, AVERAGE) if averaged else (VARIABLES,)
    try:
        if not (folder := own_folder(given)):
            return _open_foreign(given)
        if averaged and (pin := Run(folder).best_pin()):
            folder = Run(folder).pins()[pin]
        if verify:
            return _NativeReader(directory.read_path(folder, (*weights, MODEL)))
        return _NativeReader(format.read(directory.latest_checkpoint(folder) or folder, weights, verify=False))
    except OSError as error:
        raise CheckpointError(f"Cannot read {given}: {error}.") from error


def own_folder(path: Path) -> Path | None:
    """Returns `path` if it is a model_dir with checkpoints, a checkpoint or an export; or else its newest export."""
    if any(map(directory.is_committed, [path, *directory.folders(path)])):
        return path
    return next(filter(directory.is_committed, reversed(directory.exports(path))), None)


def variables_of(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Returns a checkpoint's variables, with the global step, which the manifest holds, among them."""
    return checkpoint.parts[VARIABLES].arrays | {"global_step": np.array(checkpoint.manifest.step, np.int64)}


class _SafetensorsReader(CheckpointReader):
    def __init__(self, path: Path, file: Path, arrays: dict[str, np.ndarray], crc: int | None = None) -> None:
        self.path = path
        self._file = file
        self._arrays = arrays
        self._crc = crc
        self.tensors = {name: Tensor(array.shape, array.dtype.name) for name, array in arrays.items()}

    def read(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def blocks(self, name: str, rows: int) -> Iterator[Block]:
        """Reads the file anew, as pages that are touched through its mapping would stay resident."""
        array = self._arrays[name]
        content = format.outline(self._file)
        start = format.offset_of(content, name)
        stop = start + array.nbytes
        row_bytes = max(1, math.prod(array.shape[1:]) * array.itemsize)
        crc = self._checksum(0, start, 0)
        for number, chunk in enumerate(storage.chunks(self._file, start, stop, rows * row_bytes)):
            crc = crc32.iscsi(chunk, crc)
            values = np.frombuffer(chunk, array.dtype).reshape(-1, *array.shape[1:])
            spans = (slice(0, size) for size in array.shape[1:])
            yield (slice(number * rows, number * rows + len(values)), *spans), values
        if self._crc is not None and self._checksum(stop, len(content), crc) != self._crc:
            raise Damaged(f"{self._file} does not match its checksum")

    def fingerprint(self) -> str:
        return f"{self._checksum_of(0, self._file.stat().st_size, 0):08x}"

    def _checksum_of(self, start: int, stop: int, crc: int) -> int:
        for chunk in storage.chunks(self._file, start, stop):
            crc = crc32.iscsi(chunk, crc)
        return crc

    def _checksum(self, start: int, stop: int, crc: int) -> int:
        return crc if self._crc is None else self._checksum_of(start, stop, crc)


class _NativeReader(_SafetensorsReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.path
        file = checkpoint.path / f"{VARIABLES}.safetensors"
        manifest = checkpoint.manifest
        super().__init__(checkpoint.path, file, variables_of(checkpoint), manifest.files[file.name]["crc32c"])
        self._files = manifest.files
        self.omitted = frozen.omitted(manifest)
        self.tensors = {**self.tensors, **{name: Tensor(each.shape, each.dtype) for name, each in self.omitted.items()}}
        state = tree.copy(checkpoint.parts[MODEL].state()) if MODEL in checkpoint.parts else {}
        self.state = state.get("state", {}) if "export" in manifest.sections else state
        setup = Setup.of(checkpoint) if "setup" in manifest.sections else None
        self.model_type = setup.model_type if setup else None
        self._settings = setup.settings.get(changes.MODEL, {}) if setup else {}
        self.is_from_tensorflow = bool(setup and "tensorflow" in setup.environment and "model_fn" in self._settings)
        self._averages: CheckpointReader | None = None
        if part := checkpoint.parts.get(AVERAGE):
            file = checkpoint.path / f"{AVERAGE}.safetensors"
            self._averages = _SafetensorsReader(checkpoint.path, file, part.arrays, manifest.files[file.name]["crc32c"])

    def read(self, name: str) -> np.ndarray:
        self._refuse_omitted(name)
        if self._averages and name in self._averages.tensors:
            return self._averages.read(name).astype(self._arrays[name].dtype, copy=False)
        return super().read(name)

    def blocks(self, name: str, rows: int) -> Iterator[Block]:
        self._refuse_omitted(name)
        if isinstance(self._arrays[name], Joined):
            return self._joined_blocks(name, rows)
        if self._averages and name in self._averages.tensors:
            return self._averages.blocks(name, rows)
        return super().blocks(name, rows)

    def fingerprint(self) -> str:
        checksums = [
            file["crc32c"] for name, file in sorted(self._files.items()) if name.startswith((VARIABLES, AVERAGE))
        ]
        return f"{crc32.iscsi(repr(checksums).encode()):08x}"

    def variables(self) -> list[str]:
        names = super().variables()
        return [name for name in names if not (self.is_from_tensorflow and tensorflow.BOOKKEEPING.search(name))]

    def sorts_inputs_by_name(self) -> bool:
        """A canned model's settings list its network's columns in that order."""
        found = (re.fullmatch(r"model_fn\.towers\.0\.columns\.([^.]+)", path) for path in self._settings)
        names = [match[1] for match in found if match]
        return bool(names) and names == sorted(names)

    def _joined_blocks(self, name: str, rows: int) -> Iterator[Block]:
        array = open_reader(self.path, averaged=self._averages is not None).read(name)  # This one may be unverified.
        for start in range(0, array.shape[0], rows):
            index = slice(start, min(start + rows, array.shape[0])), *(slice(0, size) for size in array.shape[1:])
            yield index, array[index]

    def _refuse_omitted(self, name: str) -> None:
        if name in self.omitted:
            raise ConfigError(
                f"{self.path} was saved with save_frozen=False, and has only a checksum of {name!r}. "
                "Export the model that it belongs to, and use that export, which is whole."
            )


def _open_foreign(path: Path) -> CheckpointReader:
    if path.suffix == ".safetensors" and storage.is_file(path):
        try:
            return _SafetensorsReader(path, path, format.view_part(storage.view(path)).arrays)
        except (ValueError, KeyError, TypeError, AttributeError, IndexError, OverflowError):
            raise Damaged(f"{path} is not a safetensors file, or holds a type that NumPy lacks") from None
    if prefix := tensorflow.find_prefix(path):
        return tensorflow.TensorFlowCheckpoint(prefix)
    if path.suffix == ".ckpt" and storage.is_file(path):
        from estimator.run.readers.lightning import LightningCheckpoint

        return LightningCheckpoint(path)
    if storage.is_file(path):
        raise CheckpointError(
            f"{path.name} is in a format that is not supported. Weights are read from checkpoints and exports, "
            "TensorFlow's checkpoints and SavedModels, Lightning's .ckpt files, and .safetensors files."
        )
    raise NotFittedError(f"There is no checkpoint at {path}.")
