"""One writer at a time in a folder of an object store, which has no locks and cannot tell that a process has died.

Each holder creates the next numbered file of the lock's folder by a conditional write, which only one can win, and
keeps rewriting it. The highest number holds the lease. It is free once that file is empty or has stopped changing, so
no two clocks are ever compared. A holder also locks a local scratch folder, where it prepares uploads. A rerun on
the same machine sees from that lock at once that the holder has died, and deletes the folder.
"""

import contextlib
import logging
import posixpath
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from estimator.storage import url
from estimator.storage.store import StoreError, request
from estimator.storage.url import Url

RENEW_SECS = 2.0
EXPIRY_SECS = 15.0

_CLAIM = re.compile(rb"([0-9a-f]{32}) \d+")

_scratch_dirs: dict[Url, Path] = {}  # By the folder that is held.

_log = logging.getLogger(__name__)


class Taken(Exception):
    """Another process holds the lease."""


@contextlib.contextmanager
def held(lock: Url) -> Iterator[None]:
    """Holds the lease on the folder that `lock` lies in. Once it is lost, every change there is an error."""
    token, stop = uuid.uuid4().hex, threading.Event()
    with contextlib.ExitStack() as cleanup:
        (scratch := _scratch_dir(token)).mkdir(0o700)
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        cleanup.enter_context(filelock.FileLock(scratch / "lock", thread_local=False))
        lease = _Lease(lock, token)
        cleanup.callback(lease.release)
        threading.Thread(target=lease.keep, args=(stop,), name="lease", daemon=True).start()
        cleanup.callback(stop.set)
        url.guards[lock.parent], _scratch_dirs[lock.parent] = lease.check, scratch
        cleanup.callback(url.guards.pop, lock.parent)
        cleanup.callback(_scratch_dirs.pop, lock.parent)
        yield


def scratch_dir_for(file: Url) -> Path | None:
    """Returns the local folder in which to prepare `file`, if this process holds a lease on it."""
    return next((local for folder, local in list(_scratch_dirs.items()) if file.is_relative_to(folder)), None)


class _Lease:
    def __init__(self, lock: Url, token: str) -> None:
        earlier = _numbers(lock)
        if earlier:
            _wait_until_free(lock / str(max(earlier)))
        self._lock, self._token, self._number = lock, token, max(earlier, default=0) + 1
        self._file = lock / str(self._number)
        self._renewing, self._renewed, self._ended = threading.Lock(), time.time(), False
        try:
            self._file.create(self._claim())
        except FileExistsError:
            raise Taken from None
        if max(_numbers(lock), default=0) > self._number:  # Our number was free only because a later holder cleared it.
            raise Taken
        for number in earlier:
            (lock / str(number)).unlink()

    def keep(self, stop: threading.Event) -> None:
        while not stop.wait(RENEW_SECS):
            with contextlib.suppress(OSError):  # `check` reports it, if it lasts until something must be written.
                request("write", str(self._file), lambda fs, _: self._renew(fs), attempts=1)

    def check(self, fs: Any) -> None:
        # By the wall clock, which unlike the monotonic one goes on while a machine is suspended.
        if not 0 <= time.time() - self._renewed < EXPIRY_SECS / 2:
            self._renew(fs)
        if self._ended:
            raise StoreError("another trainer has taken it over, while this one was stalled or cut off")

    def release(self) -> None:
        with self._renewing, contextlib.suppress(OSError):  # Then it expires.
            if not self._ended:
                self._ended = True
                request("write", str(self._file), lambda fs, key: fs.pipe_file(key, b""), attempts=3)

    def _renew(self, fs: Any) -> None:
        """Goes to the driver directly: past our own guard, and with the retries left to the caller."""
        with self._renewing:
            if not self._ended:
                started = time.time()
                fs.pipe_file(str(self._file), self._claim())
                names = map(posixpath.basename, fs.ls(str(self._lock), detail=False))
                self._ended = any(name.isdecimal() and int(name) > self._number for name in names)
                self._renewed = started

    def _claim(self) -> bytes:
        return f"{self._token} {time.time_ns()}".encode()


def _numbers(lock: Url) -> list[int]:
    try:
        return [int(file.name) for file in lock.iterdir() if file.name.isdecimal()]
    except FileNotFoundError:
        return []


def _scratch_dir(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"estimator-lease-{token}")


def _wait_until_free(file: Url) -> None:
    """Returns if the holder has left or died, and raises Taken if it lives."""
    try:
        if not (claim := _CLAIM.fullmatch(file.read_bytes())) or _has_died_here(claim[1].decode()):
            return
        _log.warning("Waiting up to %g s to see if the last writer in %s lives.", EXPIRY_SECS, file.parent.parent)
        deadline = time.monotonic() + EXPIRY_SECS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECS / 2)
            if not (latest := file.read_bytes()):
                return
            if latest != claim[0]:
                raise Taken
    except FileNotFoundError:  # Only a successor deletes it.
        raise Taken from None


def _has_died_here(token: str) -> bool:
    """Returns False if this machine cannot tell, and raises Taken if the holder is running on it."""
    scratch = _scratch_dir(token)
    if not scratch.exists():
        return False
    try:
        with filelock.FileLock(scratch / "lock", timeout=0):
            shutil.rmtree(scratch, ignore_errors=True)
    except filelock.Timeout:
        raise Taken from None
    except PermissionError:  # It is another user's.
        return False
    return True
