"""Knows the files that a model or an input names by their content, so that one may move but not change."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fastcrc import crc32

from estimator.run.setup.bytecode import digest

# What is called so is written by a run, or only scores it.
_NO_INPUT = re.compile(
    r"(^|[\W_])(log|out|output|save|result|report|cache|test|val|valid|validation|eval)s?_?(file|path|dir|to)?]?$",
    re.IGNORECASE,
)
_OF_A_SAVED_MODEL = ("*.safetensors", "*.bin", "vocab.*", "tokenizer*")
_MODEL_CONFIGS = ("config.json", "adapter_config.json")
_MOST_IN_FOLDER = 32
_WINDOW_BYTES = 1 << 20
_MOST_WINDOWS = 64
_MOST_LISTED = 1024
_MOST_LISTED_BYTES = 64 << 20


def inputs_at(name: str, place: str | os.PathLike[str]) -> Iterator[tuple[str, Path]]:
    """Yields the file that the setting `name` points to, or of a folder the files of a saved model, each by a name."""
    path = Path(place)
    if _NO_INPUT.search(name) or path.suffix == ".log":
        return
    if not os.path.isdir(path):
        yield name, path
        return
    found = sorted({file for pattern in _OF_A_SAVED_MODEL for file in path.glob(pattern)})
    configs = [path / each for each in _MODEL_CONFIGS] if found else []
    for file in found[:_MOST_IN_FOLDER] + configs:
        yield f"{name}.{file.name}", file


def listed_in(lists: Sequence[tuple[str, Any]], texts: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Returns a checksum for each of the named lists that lists files. One of `texts` may be their folder."""
    folders = ["", *(text for _, text in texts if os.path.isdir(text))]
    found = {}
    first_names = {id(items): (name, items) for name, items in reversed(lists)}  # A sampler holds the dataset too.
    for name, items in first_names.values():
        first = _path_in(items[0]) if getattr(items, "ndim", 1) and len(items) else ""
        folder = next((each for each in folders if first and os.path.isfile(os.path.join(each, first))), None)
        if folder is not None and (content := _content_of_all(Path(folder), sorted(map(_path_in, items)))):
            found[f"the files in {name}"] = content
    return found


def _path_in(item: Any) -> str:
    """Returns an item's first text, or "". An item may be a path with its label, as ImageFolder's are."""
    cells = item.values() if isinstance(item, dict) else item
    for cell in cells if isinstance(item, tuple | list | dict) else [item]:
        if isinstance(cell, str | os.PathLike):
            return str(cell)
    return ""


def _content_of_all(folder: Path, paths: list[str]) -> str | None:
    """Evenly spaced files stand for a long list, and their first bytes for large ones. None if any is missing."""
    chosen = paths[:: -(-len(paths) // _MOST_LISTED)]
    contents = []
    try:
        for path in chosen:
            with (folder / path).open("rb") as file:
                start = file.read(_MOST_LISTED_BYTES // len(chosen))
                contents.append((os.fstat(file.fileno()).st_size, crc32.iscsi(start)))
    except (OSError, ValueError):
        return None
    return f"{len(paths):,} files (#{digest(repr(contents))[:8]})"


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
