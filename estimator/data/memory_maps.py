"""Remembers what was computed from arrays that are mapped from disk, for as long as their files are unchanged."""

import contextlib
import hashlib
import mmap
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from estimator import storage

_SETTLED_SECS = 60  # A write through a map moves the file's time only if its page has been flushed since the last.


def is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def remembered(key: str, arrays: Sequence[np.ndarray], compute: Callable[[], str]) -> str:
    """Returns `compute()`, or what that gave in any of this user's processes for this key and these very bytes."""
    stamps = list(map(_stamp, arrays))
    if None in stamps:
        return compute()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "estimator", "checksums")
    path = folder / hashlib.blake2b(ascii((key, stamps)).encode(), digest_size=16).hexdigest()
    with contextlib.suppress(OSError):
        if known := path.read_text():
            return known
    result = compute()
    with contextlib.suppress(OSError):  # Without a cache, it is computed each time.
        folder.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(path, result.encode())
    return result


def _stamp(array: np.ndarray) -> tuple[Any, ...] | None:
    """Says which bytes of which version of a file an array shows. None if they could change unnoticed.

    Only the kernel knows which file is mapped, as another may have taken its name since. Only Linux tells.
    """
    address = array.ctypes.data
    with contextlib.suppress(OSError):
        maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines()]
        for span, _, offset, _, inode, *name in maps:
            start, stop = (int(bound, 16) for bound in span.split(b"-"))
            if name and start <= address < stop:
                file = os.stat(name[0])
                is_writable = any(b"w" in each[1] for each in maps if each[4] == inode)
                if is_writable or file.st_ino != int(inode) or time.time() - file.st_mtime < _SETTLED_SECS:
                    return None
                layout = int(offset, 16) + address - start, array.dtype.descr, array.shape, array.strides
                return file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns, layout
    return None
