"""Reads TensorFlow's checkpoints without TensorFlow. One is a prefix: `<prefix>.index` and `<prefix>.data-*`."""

import contextlib
import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from fastcrc import crc32

from estimator import storage
from estimator.errors import CheckpointError, ConfigError
from estimator.run.checkpoints.format import Damaged
from estimator.run.readers import tf_index
from estimator.run.readers.base import Block, CheckpointReader, Tensor
from estimator.storage import framing
from estimator.storage.store import Refusal

_DTYPES = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "string", 8: "complex64"},
    **{9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32"},
    23: "uint64",
}
_REFUSED_DTYPES = {11: "qint8", 12: "quint8", 13: "qint32", 15: "qint16", 16: "quint16", 20: "resource", 21: "variant"}
_VERSION = 1
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_SUFFIX = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_SHARD = re.compile(r"\.data-\d{5}-of-\d{5}$")
_SLOT_PARTITION = re.compile(r"_\d+/\w+$")
_V1_SHARD = re.compile(r"-[\d?]{5}-of-\d{5}$")
BOOKKEEPING = re.compile(
    r"^(global_step|_CHECKPOINTABLE_OBJECT_GRAPH)$|^(save_counter|optimizer|training)/|/\.OPTIMIZER_SLOT/"
    r"|(^|/)(learning_rate|beta\d_power|(Adagrad|Adadelta|Adam|Ftrl|Momentum|RMSProp)(_\d+)?)$"
)


def find_prefix(path: Path) -> Path | None:
    """Returns the checkpoint that `path` means: a prefix, one of its files, a model_dir or SavedModels."""
    prefix = path.parent / _SUFFIX.sub("", path.name)
    with contextlib.suppress(Refusal):  # Rights in a store may begin only inside `path`.
        if _exists(prefix):
            return prefix
    if storage.is_file(path / "checkpoint"):
        return _prefix_from_state_file(path / "checkpoint")
    if path.name == "checkpoint" and storage.is_file(path):
        return _prefix_from_state_file(path)
    if last := _last_in(path):
        return last
    timestamps = sorted(filter(str.isdecimal, storage.names_in(path)), key=int, reverse=True)  # An exporter's folders.
    for saved_model in (path.parent if path.name == "saved_model.pb" else path, *(path / name for name in timestamps)):
        if _exists(prefix := saved_model / "variables" / "variables"):
            return prefix
    with contextlib.suppress(Refusal):
        _refuse_version_1(path)
    return None


def latest_in(folder: Path) -> Path | None:
    """Returns the checkpoint of a folder that TensorFlow trained in, and None for any other folder."""
    names = storage.names_in(folder)
    if "checkpoint" in names and any(map(_SHARD.search, names)):
        return find_prefix(folder / "checkpoint")
    return None


class TensorFlowCheckpoint(CheckpointReader):
    """Each tensor's checksum is verified as it is read. bfloat16 is widened to float32, and strings are bytes."""

    is_from_tensorflow = True

    def __init__(self, prefix: Path) -> None:
        self.path = prefix
        with self._reading("the index"):
            table = dict(tf_index.entries(bytes(storage.view(prefix.parent / f"{prefix.name}.index"))))
            if b"" not in table:
                raise ValueError("it has no header")
            self._header = header = tf_index.parse("Header", table.pop(b""))
            self._entries = {key: tf_index.parse("Entry", value) for key, value in table.items()}
            self.tensors = {key.decode(): _describe(entry) for key, entry in self._entries.items() if key[0]}
        if header.big_endian or header.version.min_consumer > _VERSION:
            kind = "big-endian" if header.big_endian else f"in bundle version {header.version.min_consumer}"
            raise CheckpointError(f"The TensorFlow checkpoint {prefix} is {kind}, which is not supported.")

    def find(self, name: str) -> str | None:
        return super().find(name) or super().find(name + _VALUE)

    def variables(self) -> list[str]:
        return [name for name in self.tensors if not BOOKKEEPING.search(name)]

    def sorts_inputs_by_name(self) -> bool:
        """Searches the graph that was saved with the checkpoint, if that is still there."""
        folder = self.path.parent
        files = (folder / f"{self.path.name}.meta", folder / "graph.pbtxt", folder.parent / "saved_model.pb")
        file = next(filter(storage.is_file, files), None)
        with self._reading("the graph"):
            return bool(file and re.search(b"_columns/input_layer/", storage.view(file)))

    def fingerprint(self) -> str:
        """The index has a checksum of each tensor."""
        return hashlib.blake2b((self.path.parent / f"{self.path.name}.index").read_bytes(), digest_size=4).hexdigest()

    def size(self) -> int:
        """Returns the bytes of all tensors, having checked that the shards are long enough to hold them."""
        with self._reading("the data"):
            for entry in {entry.shard: entry for entry in sorted(self._entries.values(), key=_end)}.values():
                self._shard_of(entry)
        return sum(entry.size for entry in self._entries.values())

    def verify(self) -> None:
        for name, (_, dtype) in self.tensors.items():
            if dtype in _DTYPES.values():
                self.read(name)

    def read(self, name: str) -> np.ndarray:
        shape, dtype = self.tensors[name]
        with self._reading(repr(name)):
            slices = self._slices(name)  # This checks the shape against the files, before any memory is taken.
            array = np.empty(shape, {"string": object, "bfloat16": np.float32}.get(dtype, dtype))
            for index, entry in slices:
                if dtype == "string":
                    array[index or ...] = self._strings(entry)
                else:
                    for part, values in self._numbers(index, entry, None):
                        array[part] = values
        return array

    def blocks(self, name: str, rows: int) -> Iterator[Block]:
        with self._reading(repr(name)):
            for index, entry in self._slices(name):
                yield from self._numbers(index, entry, rows)

    def _slices(self, name: str) -> list[tuple[tuple[slice, ...], Any]]:
        """Returns the entries that hold a tensor's bytes, each with its index. Together they cover it exactly."""
        whole = self._entries[name.encode()]
        (shape, dtype) = self.tensors[name]
        if whole.dtype not in _DTYPES:
            raise CheckpointError(f"{name!r} in {self.path} has the type {dtype}, which is not supported.")
        slices = [] if whole.slices else [(tuple(slice(0, size) for size in shape), whole)]
        for key, part in self._partitions(name):
            entry = self._entries.get(tf_index.slice_key(key, part.extents))
            if entry is None or entry.dtype != whole.dtype or len(part.extents) != len(entry.shape.axes):
                raise ValueError("one of its partitions is missing")
            spans = zip(part.extents, entry.shape.axes, strict=True)
            slices.append((tuple(slice(extent.start, extent.start + axis.size) for extent, axis in spans), entry))
        if not _covers_exactly([index for index, _ in slices], shape):
            raise ValueError("its partitions do not add up to it")
        for _, entry in slices:
            self._shard_of(entry)
            count = math.prod(_describe(entry).shape)
            if count > entry.size if dtype == "string" else count * _stored_dtype(dtype).itemsize != entry.size:
                raise ValueError(f"its shape does not fit its {entry.size} bytes")
        return slices

    def _partitions(self, name: str) -> list[tuple[bytes, Any]]:
        """An optimizer's slot has a name for each partition, as in "kernel/t_0/Adagrad" and "kernel/t_1/Adagrad"."""
        keys = [name]
        if self._entries[name.encode()].slices and _SLOT_PARTITION.search(name):
            owner = next((each for each in self.tensors if name.startswith(f"{each}/")), None)
            ending = name[name.rindex("/") :]
            siblings = (each for each in self.tensors if each.startswith(f"{owner}/") and each.endswith(ending))
            keys = list(filter(_SLOT_PARTITION.search, siblings)) or keys
        return [(key.encode(), part) for key in keys for part in self._entries[key.encode()].slices]

    def _numbers(self, index: tuple[slice, ...], entry: Any, rows: int | None) -> Iterator[Block]:
        shape, dtype = _describe(entry)
        if not entry.size:
            return
        row_bytes = entry.size // (shape[0] if shape else 1)
        chunk_bytes = row_bytes * (rows or max(1, storage.CHUNK_BYTES // row_bytes))
        crc = 0
        row = index[0].start if shape else 0
        for chunk in storage.chunks(self._shard_of(entry), entry.offset, _end(entry), chunk_bytes):
            crc = crc32.iscsi(chunk, crc)
            values = np.frombuffer(chunk, _stored_dtype(dtype)).reshape((-1, *shape[1:]) if shape else ())
            if dtype == "bfloat16":
                values = (values.astype(np.uint32) << np.uint32(16)).view(np.float32)
            count = len(chunk) // row_bytes
            yield (slice(row, row + count), *index[1:]) if shape else (), values
            row += count
        _check_crc(framing.mask(crc), entry)

    def _strings(self, entry: Any) -> np.ndarray:
        shape = _describe(entry).shape
        content = b"".join(map(bytes, storage.chunks(self._shard_of(entry), entry.offset, _end(entry))))
        lengths, position = tf_index.varints(content, 0, math.prod(shape))
        if position + 4 + sum(lengths) != len(content):
            raise ValueError("its strings do not fit their lengths")
        _check_crc(framing.masked_crc(np.array(lengths, np.uint64).astype("<u4").tobytes() + content[position:]), entry)
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=position + 4))
        return np.array([content[start:stop] for start, stop in bounds], object).reshape(shape)

    def _shard_of(self, entry: Any) -> Path:
        path = self.path.with_name(f"{self.path.name}.data-{entry.shard:05d}-of-{self._header.shards:05d}")
        if entry.size and _end(entry) > path.stat().st_size:
            raise ValueError(f"{path.name} is cut short")
        return path

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            raise Damaged(f"Cannot read {what} of the TensorFlow checkpoint {self.path}: {error}.") from None


def _describe(entry: Any) -> Tensor:
    dtype = _DTYPES.get(entry.dtype) or _REFUSED_DTYPES.get(entry.dtype) or f"number {entry.dtype}"
    return Tensor(tuple(axis.size for axis in entry.shape.axes), dtype)


def _stored_dtype(dtype: str) -> np.dtype:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<")


def _end(entry: Any) -> int:
    return entry.offset + entry.size


def _check_crc(crc: int, entry: Any) -> None:
    if crc != entry.crc:
        raise ValueError("it does not match its checksum")


def _covers_exactly(indices: list[tuple[slice, ...]], shape: tuple[int, ...]) -> bool:
    """Tells whether `indices` cover each cell of `shape` once."""
    inside = all(span.stop <= size for index in indices for span, size in zip(index, shape, strict=True))
    cells = sum(math.prod(span.stop - span.start for span in index) for index in indices)
    overlap = any(
        all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(one, other, strict=True))
        for one, other in itertools.combinations(indices, 2)
    )
    return inside and cells == math.prod(shape) and not overlap


def _exists(prefix: Path) -> bool:
    return storage.is_file(prefix.parent / f"{prefix.name}.index")


def _last_in(folder: Path) -> Path | None:
    """Returns the prefix with the highest number in its name, for a folder without a `checkpoint` file."""
    names = [name.removesuffix(".index") for name in storage.names_in(folder) if name.endswith(".index")]
    if len({re.sub(r"\d+", "0", name) for name in names}) > 1:
        raise ConfigError(f"{folder} holds unrelated checkpoints: {', '.join(names)}. Name one by its prefix.")
    return folder / max(names, key=lambda name: list(map(int, re.findall(r"\d+", name)))) if names else None


def _prefix_from_state_file(state: Path) -> Path:
    try:
        written = tf_index.latest_prefix(bytes(storage.view(state)))
    except ValueError as error:
        raise Damaged(f"{state} is not TensorFlow's list of checkpoints ({error}). Name one by its prefix.") from None
    # The folder may have been moved or copied since, even from Windows, so its own files come first.
    beside = state.parent / PureWindowsPath(written).name
    for prefix in (beside, state.parent / written):
        if _exists(prefix):
            return prefix
    _refuse_version_1(beside)
    raise Damaged(f"{state} names {written!r}, but {beside}.index is missing. Name a checkpoint by its prefix.")


def _refuse_version_1(prefix: Path) -> None:
    """Raises for a V1 checkpoint, which has no index: the prefix, or each of its shards, is itself a table."""
    for file in (prefix.parent / name for name in storage.names_in(prefix.parent)):
        is_shard = _V1_SHARD.sub("", file.name) == _V1_SHARD.sub("", prefix.name)
        if is_shard and storage.is_file(file) and storage.view(file)[-8:] == tf_index.MAGIC:
            raise CheckpointError(
                f"{file} is in TensorFlow's V1 checkpoint format, which is not supported. "
                "Restore it and save it again with TensorFlow 1.0 or later."
            )
