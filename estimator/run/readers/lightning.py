"""Reads the weights in a Lightning checkpoint, which is a zip archive of one pickle and the tensors' memory.

The pickle names classes and functions, as for hyperparameters. None of them is imported or called: each is replaced by
an inert stand-in, apart from the few that describe a tensor, which have counterparts here.
"""

import collections
import dataclasses
import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from estimator.errors import CheckpointError
from estimator.run.checkpoints.format import Damaged
from estimator.run.readers.base import Block, CheckpointReader, Tensor

_DTYPES: dict[str, Any] = {
    "BFloat16Storage": "bfloat16",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "ShortStorage": "int16",
}


class LightningCheckpoint(CheckpointReader):
    """Has the tensors of the module's `state_dict`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file, zipfile.ZipFile(file) as archive:
                index = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                self._checksums = {each.filename: each.CRC for each in archive.infolist()}
                with archive.open(index) as pickled:
                    content = _Unpickler(pickled).load()
        except OSError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise Damaged(f"{path} is not a Lightning checkpoint, or is damaged: {error!r}") from None
        entries = content.get("state_dict") if isinstance(content, dict) else None
        if not isinstance(entries, dict):
            raise CheckpointError(f"{path} has no 'state_dict', so it is not a Lightning checkpoint.")
        self._folder = index.removesuffix("data.pkl") + "data/"
        self._views = {name: each for name, each in entries.items() if isinstance(each, _View)}
        self.tensors = {name: Tensor(each.shape, each.dtype.name) for name, each in self._views.items()}

    def read(self, name: str) -> np.ndarray:
        view = self._views[name]
        try:
            with self.path.open("rb") as file, zipfile.ZipFile(file) as archive:
                return view.of(archive.read(self._folder + view.key))
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise Damaged(f"{name!r} in {self.path} is damaged: {error}") from None

    def blocks(self, name: str, rows: int) -> Iterator[Block]:
        array = self.read(name)
        for start in range(0, len(array), rows):
            index = slice(start, min(start + rows, len(array))), *(slice(0, size) for size in array.shape[1:])
            yield index, array[index]

    def fingerprint(self) -> str:
        parts = [
            (name, each.offset, self._checksums.get(self._folder + each.key)) for name, each in self._views.items()
        ]
        return f"{zlib.crc32(repr(parts).encode()):08x}"


@dataclasses.dataclass(frozen=True)
class _View:
    """A tensor's place in the archive's member `key`. The offset and the strides count elements."""

    key: str
    storage_type: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.storage_type == "BFloat16Storage":
            import ml_dtypes  # noqa: F401  Importing it teaches NumPy the type.
        return np.dtype(_DTYPES[self.storage_type])

    def of(self, memory: bytes) -> np.ndarray:
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)
        size = self.dtype.itemsize
        strides = [each * size for each in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, self.offset * size, strides).copy()  # It checks the bounds.


class _Inert(dict[Any, Any]):
    """Stands for any other class, function or object, and takes whatever a pickle gives it."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __call__(self, *args: Any, **kwargs: Any) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: Any) -> None:
        pass

    append = extend = add = __setstate__


def _tensor(storage: tuple[Any, str], offset: int, shape: Any, strides: Any, *_: Any) -> Any:
    kind, key = storage
    return _View(key, kind, offset, tuple(shape), tuple(strides)) if kind in _DTYPES else _Inert()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return name
        known = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": _tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        return known.get(f"{module}.{name}", _Inert)

    def persistent_load(self, saved: Any) -> tuple[Any, str]:
        _, kind, key, *_ = saved
        return kind, key
