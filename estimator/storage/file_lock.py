"""The operating system's lock on a file, which ends with its process however that ends."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

_ENOTSUPP = 524  # Linux's own, which some drivers let through.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM, _ENOTSUPP)

_descriptors: set[int] = set()  # Of the locks that this process holds.


class Taken(Exception):
    """Another process holds the lock."""


class Unsupported(Exception):
    """The file system has no locks."""


@contextlib.contextmanager
def held(path: Path) -> Iterator[Callable[[Path], None]]:
    """Locks `path` without waiting or writing to it, and deletes it afterwards.

    A file that was there before, as after a kill, is deleted only if the holder has changed its folder anyway.
    It yields a function to call before each change, which raises once the lock is no longer at `path`.
    """
    descriptor, created = _acquire(path)
    _descriptors.add(descriptor)
    changed_at = path.parent.stat().st_mtime_ns

    def check(changed: Path) -> None:
        if descriptor in _descriptors and not _is_at(path, descriptor):
            raise OSError(f"{path.parent} has been deleted or moved since this process began to train in it")

    try:
        yield check
    finally:
        delete = False
        with contextlib.suppress(OSError):
            delete = _is_at(path, descriptor) and (created or path.parent.stat().st_mtime_ns != changed_at)
        _descriptors.discard(descriptor)
        _release(path, descriptor, delete)


def _acquire(path: Path) -> tuple[int, bool]:
    """Returns the locked descriptor, and whether the file is new."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        created = True
    except FileExistsError:
        descriptor = os.open(path, os.O_RDWR)
        created = False
    try:
        locked = filelock.lock_descriptor(descriptor, blocking=False)
    except OSError as error:
        _release(path, descriptor, created)
        if error.errno in _UNSUPPORTED:
            raise Unsupported from error
        raise
    if locked and _is_at(path, descriptor):
        return descriptor, created
    os.close(descriptor)
    if locked:
        raise FileNotFoundError(f"{path} was deleted by its last holder")
    raise Taken


def _release(path: Path, descriptor: int, delete: bool) -> None:
    """Deletes the file while it is locked, or a successor's could be hit. Windows itself protects an open file."""
    if delete and os.name != "nt":
        with contextlib.suppress(OSError):
            path.unlink()
    with contextlib.suppress(OSError):
        filelock.unlock_descriptor(descriptor)  # Closing is not enough, if a child that was just forked shares it.
    os.close(descriptor)
    if delete and os.name == "nt":
        with contextlib.suppress(OSError):
            path.unlink()


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _disown_locks() -> None:
    """A forked child, such as a DataLoader's worker, must not keep a lock alive once its parent has been killed."""
    while _descriptors:
        with open(os.devnull, "rb") as nothing:  # Closing would free a number that `held` still refers to.
            os.dup2(nothing.fileno(), _descriptors.pop(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_locks)
