"""One checkpoint on disk: a folder of safetensors files, and a manifest that commits them.

A save has one moment of commitment, the appearance of `manifest.json`. While a folder is being filled or emptied it
holds a marker file, which tells the remains of a killed process (cleared without a word) from a checkpoint that has
lost its manifest (damage, to be reported and kept). A trainer leaves the marker in a new checkpoint until the old ones
are rotated away, so that a rerun can tell whether a kill interrupted that.
"""

import contextlib
import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import fastcrc
import numpy as np
import safetensors.numpy

from estimator import storage
from estimator.errors import CheckpointError
from estimator.run.checkpoints import attachments, large_arrays, tree
from estimator.run.checkpoints.slices import Joined
from estimator.run.upgrade import FORMAT, upgrade

MANIFEST = "manifest.json"
MARKER = ".incomplete"

# The parts of a checkpoint, each a file. `rank_part` and `shard_name` name the others.
VARIABLES = "variables"
AVERAGE = "average"  # Moving averages, which stand in for their variables outside training.
OPTIMIZER = "optimizer"
MODEL = "model"
DESCRIPTION = "description"  # MODEL, in an export with attachments, which may have a file of that name.
ATTRIBUTES = "attributes"  # What training has changed in the attributes of the chief's model and its layers.
OUT_OF_FOLD = "out_of_fold"  # An Ensemble's predictions for its training rows.

FOLDER = re.compile(r"ckpt-(\d{8}|[1-9]\d{8,})")
_PART = re.compile(
    r"((variables|average|optimizer)(-shard-\d+)?|model|description|attributes|out_of_fold|rank-\d+)\.safetensors"
)
_SHARD = "-shard-"
_SCRATCH = re.compile(rf"\.tmp\w{{6}}|\.{MANIFEST}{storage.TEMPORARY_SUFFIX}")  # The first is safetensors' own.
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.
_ENTRY_BYTES = 256  # More than a header needs for one tensor's type, shape and offsets.
_SKELETON_TENSOR = "skeleton_tensor"
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"} | {
    f"{letter}{bits}": f"{kind}{bits}"
    for letter, kind in [("F", "float"), ("I", "int"), ("U", "uint")]
    for bits in (8, 16, 32, 64)
}

Files = dict[str, dict[str, int]]  # The size and checksum of each file, by its name.


class Damaged(CheckpointError):
    """A checkpoint is not as it was written. An older one may still serve."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    pins: dict[str, int] = dataclasses.field(default_factory=dict)  # Such as {"best": 250}.
    scheduled: bool = True  # False if it was saved only to be pinned.
    milestone: bool = False  # Kept for good by keep_checkpoint_every_n_hours.
    sections: dict[str, Any] = dataclasses.field(default_factory=dict)  # JSON that belongs to other modules.
    files: Files = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class CheckpointFile:
    """The content of one safetensors file: arrays, and the skeleton that nests them unless they are a flat dict."""

    arrays: tree.Arrays
    skeleton: Any = None

    @classmethod
    def of(cls, state: Any, owner: str) -> "CheckpointFile":
        skeleton, arrays = tree.split(state, owner)
        return cls(arrays, skeleton)

    def state(self) -> Any:
        return self.arrays if self.skeleton is None else tree.join(self.skeleton, self.arrays)

    def to_bytes(self) -> bytes:
        """Returns the content of this part's file, to be sent to another process."""
        arrays, metadata = self.stored()
        return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()}, metadata)

    def stored(self) -> tuple[tree.Arrays, dict[str, str] | None]:
        """Returns the file's tensors and metadata. A skeleton is metadata, unless the header would be too long."""
        if self.skeleton is None:
            return self.arrays, None
        text = json.dumps(self.skeleton)
        escaped = len(text) + text.count('"') + text.count("\\")
        if escaped + sum(len(json.dumps(name)) + _ENTRY_BYTES for name in ("", *self.arrays)) <= _MAX_HEADER_BYTES:
            return self.arrays, {"skeleton": text}
        name = "skeleton"
        while name in self.arrays:
            name += "_"
        return self.arrays | {name: np.frombuffer(text.encode(), np.uint8)}, {_SKELETON_TENSOR: name}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    manifest: Manifest
    parts: Mapping[str, CheckpointFile]  # Arrays that were read from disk are read-only views of their file.
    path: Path | None = None


def averaged(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a checkpoint as inference sees it: with any moving averages in place of the trained weights."""
    parts = dict(checkpoint.parts)
    if AVERAGE not in parts:
        return checkpoint
    averages = parts.pop(AVERAGE).arrays
    trained = parts[VARIABLES].arrays
    arrays = {name: averages.get(name, array).astype(array.dtype, copy=False) for name, array in trained.items()}
    parts[VARIABLES] = dataclasses.replace(parts[VARIABLES], arrays=arrays)
    return dataclasses.replace(checkpoint, parts=parts)


def folder_name(step: int) -> str:
    return f"ckpt-{step:08d}"


def step_of(name: str) -> int | None:
    """Returns the step in a checkpoint folder's name, or None for any other name."""
    match = FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def rank_part(rank: int) -> str:
    """Names the part that holds a worker's input position and monitor state."""
    return f"rank-{rank}"


def shard_name(part: str, rank: int) -> str:
    """Names the part with one worker's slices of `part`. Its skeleton has the axis of each."""
    return f"{part}{_SHARD}{rank}"


def is_ours(file_name: str) -> bool:
    return file_name in (MANIFEST, MARKER) or bool(_PART.fullmatch(file_name) or _SCRATCH.fullmatch(file_name))


def write(
    folder: Path, checkpoint: Checkpoint, *, marker: bytes = b"", attach: attachments.Attach | None = None
) -> Manifest:
    """Writes and commits a checkpoint whose arrays are contiguous. A failure leaves nothing behind.

    With `marker`, the marker file has that content and stays, until the caller removes it.
    """
    begin(folder, marker)
    parts = checkpoint.parts
    with _deleting_on_failure(folder):
        if attach:
            attachments.add(folder, attach)
            parts = {DESCRIPTION if name == MODEL else name: part for name, part in parts.items()}
        written = write_parts(folder, parts)
    manifest = commit(folder, checkpoint.manifest, written)
    if not marker:
        (folder / MARKER).unlink()
    return manifest


def begin(folder: Path, marker: bytes) -> None:
    """The first stage of `write`: makes the folder and its marker."""
    storage.check_ownership(folder)
    if taken := [name for name in storage.names_in(folder) if is_ours(name)]:
        raise FileExistsError(f"{folder} already holds {taken[0]}, which this run did not write")
    with _deleting_on_failure(folder):
        storage.make_folder(folder)
        (folder / MARKER).write_bytes(marker)
        storage.sync(folder)  # Or a power cut could leave files without their marker, which would pass for damage.


def write_parts(folder: Path, parts: Mapping[str, CheckpointFile]) -> Files:
    """The second stage, which several workers may share."""
    files = {}
    for name, part in parts.items():
        path = folder / f"{name}.safetensors"
        size, crc = storage.write_with(functools.partial(_write_file, *part.stored()), path, large_arrays.checksum)
        files[path.name] = {"bytes": size, "crc32c": crc}
    return files


def commit(folder: Path, manifest: Manifest, files: Files) -> Manifest:
    """The last stage: writes the manifest."""
    manifest = dataclasses.replace(manifest, files=files)
    # The checksum is of what a reader will see: JSON turns keys into text, which sorts differently.
    fields = json.loads(json.dumps({"format": FORMAT, **vars(manifest)}))
    with _deleting_on_failure(folder):
        storage.write_atomically(folder / MANIFEST, json.dumps(fields | {"crc32c": _crc(fields)}, indent=1).encode())
        storage.sync(folder.parent)
    return manifest


@contextlib.contextmanager
def _deleting_on_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError:
        with contextlib.suppress(OSError):
            delete(folder)
        raise


def delete(folder: Path) -> None:
    """Removes the files that a save writes, and then the folder unless someone has put other files in it."""
    if folder.is_symlink():  # It leads to files that another run wrote.
        return
    storage.check_ownership(folder)
    if (folder / MANIFEST).exists():
        storage.move(folder / MANIFEST, folder / MARKER)  # On a disk this is one step, and needs no free space.
    attachments.delete(folder)
    for name in sorted(filter(is_ours, storage.names_in(folder)), key=lambda name: name == MARKER):
        (folder / name).unlink()
    if folder.exists() and not storage.names_in(folder):
        folder.rmdir()


def known_fields(record: type, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries that a dataclass has. A later release may add others without changing the format."""
    return {field.name: fields[field.name] for field in dataclasses.fields(record) if field.name in fields}


def too_new(path: Path, found: str, newest: int) -> CheckpointError:
    return CheckpointError(
        f"{path} is in {found}, and this release reads up to format {newest}. Upgrade estimator-kit."
    )


def read_manifest(folder: Path) -> Manifest:
    return _read_manifest(folder)[0]


def _read_manifest(folder: Path) -> tuple[Manifest, int]:
    """Returns the manifest, upgraded, and the format that it is stored in."""
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
        version = fields["format"]
        crc = fields.pop("crc32c", None)
        known = range(FORMAT, 0, -1)
        checked_version = next((each for each in known if crc == _crc(fields | {"format": each})), None)
    except FileNotFoundError:
        raise Damaged(f"{folder} has no {MANIFEST}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{path} is not a manifest") from None
    # A newer format may checksum itself in another way, and taking it for damage would roll the run back. But if the
    # checksum fits a known format, it is only the version's digit that was damaged.
    if isinstance(version, int) and version > FORMAT and not checked_version:
        raise too_new(folder, f"checkpoint format {version}", FORMAT)
    if not checked_version or version != checked_version:
        raise Damaged(f"{path} does not match its checksum")
    try:
        manifest = Manifest(**known_fields(Manifest, upgrade("manifest", fields, version)))
        numbers = [file[key] for file in manifest.files.values() for key in ("bytes", "crc32c")]
        sound = all(isinstance(number, int) for number in (manifest.step, *manifest.pins.values(), *numbers))
    except (TypeError, KeyError, AttributeError):
        sound = False
    if not sound:
        raise Damaged(f"{path} is not a manifest")
    if strays := [name for name in manifest.files if not _PART.fullmatch(name)]:
        raise Damaged(f"{path} names {strays[0]!r}, which is not a checkpoint's file")
    return manifest, version


def read(folder: Path, only: tuple[str, ...] | None = None, *, verify: bool = True) -> Checkpoint:
    """Opens all parts of a checkpoint, or `only` some. Without `verify`, only shapes and types can be relied on.

    An array that was saved in slices comes back in its own part, as Joined.
    """
    manifest, version = _read_manifest(folder)
    parts = {}
    for file_name, expected in manifest.files.items():
        name = file_name.removesuffix(".safetensors")
        path = folder / file_name
        if only is not None and name.partition(_SHARD)[0] not in only:
            continue
        try:
            content = storage.view(path) if verify else outline(path)
        except FileNotFoundError:
            raise Damaged(f"{path} is missing") from None
        if len(content) != expected["bytes"]:
            raise Damaged(f"{path} has {len(content)} bytes instead of {expected['bytes']}")
        if verify and large_arrays.checksum(content) != expected["crc32c"]:
            raise Damaged(f"{path} does not match its checksum")
        try:
            parts[name] = view_part(content, is_outline=not verify)
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{path} is not a safetensors file") from None
    if DESCRIPTION in parts:
        parts[MODEL] = parts.pop(DESCRIPTION)
    if MODEL in parts:
        parts[MODEL] = CheckpointFile(parts[MODEL].arrays, upgrade("model state", parts[MODEL].skeleton, version))
    return Checkpoint(manifest, _joined(parts), folder)


def _joined(parts: dict[str, CheckpointFile]) -> dict[str, CheckpointFile]:
    whole = {name: part for name, part in parts.items() if _SHARD not in name}
    for name, part in whole.items():
        shards = [parts[key] for rank in range(len(parts)) if (key := shard_name(name, rank)) in parts]
        for key, axis in shards[0].skeleton.items() if shards else ():
            part.arrays[key] = Joined([each.arrays[key] for each in shards], axis)  # type: ignore[assignment]
    return whole


def _crc(fields: dict[str, Any]) -> int:
    return fastcrc.crc32.iscsi(json.dumps(fields, sort_keys=True).encode())


def _write_file(arrays: tree.Arrays, metadata: dict[str, str] | None, path: Path) -> None:
    if any(map(large_arrays.is_large, arrays.values())):
        return large_arrays.write_safetensors(arrays, path, metadata, {name: code for code, name in _DTYPES.items()})
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def view_part(content: memoryview, *, is_outline: bool = False) -> CheckpointFile:
    """Lays arrays over a file's bytes. The library's loader would copy them all, doubling a restore's memory."""
    header, start = _header(content)
    metadata = header.pop("__metadata__", {})
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] == "BF16":
            import ml_dtypes  # noqa: F401  Importing it teaches NumPy the type.
        count = math.prod(entry["shape"])
        offset = start + entry["data_offsets"][0]
        arrays[name] = np.frombuffer(content, _DTYPES[entry["dtype"]], count, offset).reshape(entry["shape"])
    if _SKELETON_TENSOR in metadata and not is_outline:
        return CheckpointFile(arrays, json.loads(arrays.pop(metadata[_SKELETON_TENSOR]).tobytes()))
    return CheckpointFile(arrays, json.loads(metadata.get("skeleton", "null")))


def outline(path: Path) -> memoryview:
    """Returns a safetensors file of which only the size and the header can be relied on, to spare a download."""

    def header(file: IO[bytes]) -> bytes:
        length = file.read(8)
        return length + file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))

    return storage.view(path, header)


def offset_of(content: memoryview, name: str) -> int:
    """Returns where an array starts in a safetensors file."""
    header, start = _header(content)
    return start + header[name]["data_offsets"][0]


def _header(content: memoryview) -> tuple[dict[str, Any], int]:
    start = 8 + int.from_bytes(content[:8], "little")
    if start > len(content):
        raise ValueError("The header is longer than the file.")
    return json.loads(bytes(content[8:start])), start
