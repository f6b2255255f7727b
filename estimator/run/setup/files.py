"""Knows the files that a model or an input names by their content, so that one may move but not change."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fastcrc import crc32

# What is called so is written by a run, or only scores it.
_NO_INPUT = re.compile(
    r"(^|[\W_])(log|out|output|save|result|report|cache|test|val|valid|validation|eval)s?_?(file|path|dir|to)?]?$",
    re.IGNORECASE,
)
_OF_A_SAVED_MODEL = ("*.safetensors", "*.bin", "vocab.*", "tokenizer*")
_MOST_IN_FOLDER = 32
_WINDOW_BYTES = 1 << 20
_MOST_WINDOWS = 64


def inputs_at(name: str, place: str | os.PathLike[str]) -> Iterator[tuple[str, Path]]:
    """Yields the file that the setting `name` points to, or of a folder the files of a saved model, each by a name."""
    path = Path(place)
    if _NO_INPUT.search(name) or path.suffix == ".log":
        return
    if not os.path.isdir(path):
        yield name, path
        return
    found = sorted({file for pattern in _OF_A_SAVED_MODEL for file in path.glob(pattern)})
    for file in found[:_MOST_IN_FOLDER]:
        yield f"{name}.{file.name}", file


def content_of(path: Path) -> str | None:
    """Returns None if there is nothing to read."""
    try:
        status = path.stat()
        if not (path.is_file() and status.st_size):
            return None
        return _checksum(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except (OSError, ValueError):
        return None


@functools.lru_cache(maxsize=256)
def _checksum(path: Path, size: int, *times: int) -> str:
    """Of a large file, evenly spaced windows stand for the whole. `times` only tell the cache of an edit."""
    stride = max(_WINDOW_BYTES, size // _MOST_WINDOWS)
    crc = 0
    with path.open("rb") as file:
        for start in range(0, size, stride):
            file.seek(start)
            crc = crc32.iscsi(file.read(_WINDOW_BYTES), crc)
    return f"a file of {size:,} bytes (#{crc:08x})"
