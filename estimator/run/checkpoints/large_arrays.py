"""Arrays that may be larger than memory. They lie in a file, and pass through memory a block of rows at a time.

Pages of a mapped file stay resident once they are touched, so whatever sweeps a whole file goes through `blocks`.
"""

import json
import math
import mmap
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from fastcrc import crc32

from estimator.errors import CheckpointError
from estimator.storage import CHUNK_BYTES


class Spool:
    """Collects blocks of rows in a temporary file. It has no name, so not even a kill leaves it behind."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._shape = shape
        self._dtype = dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  `array` closes it.

    def append(self, block: np.ndarray) -> None:
        try:
            self._file.write(np.ascontiguousarray(block, self._dtype).data)
            self._file.flush()
        except OSError as error:
            raise CheckpointError(
                f"Cannot pass a table through {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with room."
            ) from error

    def array(self) -> np.ndarray:
        """Returns all the rows as a read-only view of the file."""
        with self._file as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(content, self._dtype).reshape(self._shape)


class Remote(ABC):
    """An array that other processes hold. A checkpoint takes it like any other, by way of a Spool."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def blocks(self) -> Iterator[np.ndarray]:
        """Yields the present rows, in order."""

    def copy(self) -> np.ndarray:
        spool = Spool(self.shape, self.dtype)
        for block in self.blocks():
            spool.append(block)
        return spool.array()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.copy(), dtype) if copy else np.asarray(self.copy(), dtype)


def rows_in_block(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(1, CHUNK_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))


def is_large(array: np.ndarray) -> bool:
    """Tells whether an array lies elsewhere, or is a view of a file and more than one block."""
    return isinstance(array, Remote) or (array.nbytes > CHUNK_BYTES and _mapping_of(array) is not None)


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yields an array's rows in order. If it is a view of a file, each block's memory is given back after it."""
    if isinstance(array, Remote):
        yield from array.blocks()
        return
    array = np.atleast_1d(array)
    rows = rows_in_block(array.shape, array.dtype)
    for start in range(0, len(array), rows):
        yield array[start : start + rows]
        release(array)


def release(array: np.ndarray) -> None:
    """Gives back the memory that reading has taken, if the array is a view of a file."""
    if (mapping := _mapping_of(array)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def checksum(content: memoryview) -> int:
    crc = 0
    for block in blocks(np.frombuffer(content, np.uint8)):
        crc = crc32.iscsi(block.data, crc)
    return crc


def write_safetensors(
    arrays: Mapping[str, np.ndarray], path: Path, metadata: Mapping[str, str] | None, codes: Mapping[str, str]
) -> None:
    """Writes what the library would, which reads each array in one go. `codes` are the format's names of dtypes."""
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # Which keeps each of them aligned.
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        array = arrays[name]
        offsets = [end, end := end + array.nbytes]
        entries[name] = {"dtype": codes[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.writelines(block.tobytes() for block in blocks(arrays[name]))


def _mapping_of(owner: Any) -> mmap.mmap | None:
    """Returns only a read-only mapping, as dropping the pages of another might lose what was written to them."""
    while isinstance(owner, np.ndarray):
        owner = owner.base
    owner = owner.obj if isinstance(owner, memoryview) else owner
    return owner if isinstance(owner, mmap.mmap) and memoryview(owner).readonly else None
