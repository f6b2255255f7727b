"""One writer at a time in a folder: by the operating system's lock where there is one, and otherwise by a lease."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from estimator.storage import file_lock, lease
from estimator.storage.url import Url

_ATTEMPTS = 10


@contextlib.contextmanager
def held(folder: Path | Url, lock_name: str, lease_name: str) -> Iterator[None]:
    """Raises `file_lock.Taken` if another process holds `folder`, and an OSError if it cannot be written to."""
    with contextlib.ExitStack() as stack:
        if isinstance(folder, Url):
            if folder.is_file():
                raise NotADirectoryError("it is a file")
            stack.enter_context(lease.held(folder / lock_name))
        else:
            for attempt in range(1, _ATTEMPTS + 1):
                try:
                    stack.enter_context(_held_on_disk(folder / lock_name, folder / lease_name))
                    break
                except OSError:  # The last holder may just have been removing the lock or the folder.
                    if attempt == _ATTEMPTS:
                        raise
        yield


@contextlib.contextmanager
def _held_on_disk(lock: Path, lease_folder: Path) -> Iterator[None]:
    folder = lock.parent
    with contextlib.ExitStack() as stack:
        for missing in reversed(list(itertools.takewhile(lambda each: not each.exists(), lock.parents))):
            stack.callback(_remove_if_empty, missing)
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("permission denied")
        is_locked = False
        if lock.is_dir():  # The folder was copied from a store, or is a mounted bucket.
            lease_folder = lock
        else:
            with contextlib.suppress(file_lock.Unsupported):
                stack.enter_context(file_lock.held(lock))
                is_locked = True
        if not is_locked or lease_folder.is_dir():  # Another machine may have mounted the folder without locks.
            stack.callback(_remove_if_empty, lease_folder)
            stack.enter_context(lease.held(lease_folder))
        yield


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
