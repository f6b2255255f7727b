"""One writer at a time in a folder that has no locks: one in an object store, or on a mount without `flock`.

A writer claims the next number in the lease's folder by a write that only one can win, and keeps rewriting that file.
It holds the lease if no other claim is live. A claim is dead once it has stopped changing, so no two clocks are ever
compared. Beside it lies an owner file, written once: a successor deletes it, and so a holder that wakes from a stall
learns that it was displaced, even if the successor has left by then. Releasing deletes both files.

A holder also locks a local scratch folder, where it prepares uploads. A rerun on the same machine sees from that lock
at once that the holder has died, and deletes the folder.
"""

import contextlib
import logging
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from estimator.storage import file_lock, store
from estimator.storage.file_lock import Taken
from estimator.storage.url import Url

RENEW_SECS = 2.0
EXPIRY_SECS = 15.0

_CLAIM = re.compile(rb"([0-9a-f]{32}) \d+")
_OWNER = "owner-"

_scratch_dirs: dict[Url, Path] = {}  # By the folder that is held.

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def held(folder: Path | Url, checks: dict[Any, Any]) -> Iterator[None]:
    """Holds the lease, kept in `folder`, on the folder above it.

    Meanwhile `checks` has, under that folder, a function to call before each change. It raises once the lease is lost.
    """
    token = uuid.uuid4().hex
    stop = threading.Event()
    with contextlib.ExitStack() as cleanup:
        scratch = _scratch_dir(token)
        scratch.mkdir(0o700)
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        with contextlib.suppress(file_lock.Unsupported):
            cleanup.enter_context(file_lock.held(scratch / "lock"))
        lease = _Lease(folder, token)
        cleanup.callback(lease.release)
        threading.Thread(target=lease.keep, args=(stop,), name="lease", daemon=True).start()
        cleanup.callback(stop.set)
        lease.clear_others()
        checks[folder.parent] = lease.check
        cleanup.callback(checks.pop, folder.parent)
        if isinstance(folder, Url):
            _scratch_dirs[folder.parent] = scratch
            cleanup.callback(_scratch_dirs.pop, folder.parent)
        yield


def scratch_dir_for(file: Url) -> Path | None:
    """Returns the local folder in which to prepare `file`, if this process holds a lease on it."""
    return next((local for folder, local in list(_scratch_dirs.items()) if file.is_relative_to(folder)), None)


class _Lease:
    def __init__(self, folder: Path | Url, token: str) -> None:
        earlier = _claims(folder)
        _wait_until_dead(folder, earlier)
        self._folder = folder
        self._token = token
        self._number = max(earlier, default=0) + 1
        self._file = folder / str(self._number)
        self._owner = folder / f"{_OWNER}{token}"
        self._earlier = earlier
        self._renewing = threading.Lock()
        self._renewed = time.time()
        self._ended = False
        folder.mkdir(exist_ok=True)
        try:
            _write(self._file, self._claim(), create=True)
        except FileExistsError:
            raise Taken from None
        try:
            self._owner.write_bytes(b"")
        except OSError:
            self.release()
            raise

    def clear_others(self) -> None:
        """Deletes what dead holders left. Raises Taken if a rival has claimed another number meanwhile."""
        others = {number: claim for number, claim in _claims(self._folder).items() if number != self._number}
        if max(others, default=0) > self._number or others.items() - self._earlier.items():
            raise Taken
        owners = [name for name in _names(self._folder) if name.startswith(_OWNER) and name != self._owner.name]
        for name in (*owners, *map(str, others)):
            (self._folder / name).unlink(missing_ok=True)

    def keep(self, stop: threading.Event) -> None:
        while not stop.wait(RENEW_SECS):
            with contextlib.suppress(OSError), store.attempts(1):  # `check` reports a fault that lasts.
                self._renew()

    def check(self, path: Path | Url) -> None:
        if path.parent == self._folder:
            return
        # By the wall clock, which unlike the monotonic one goes on while a machine is suspended.
        if not 0 <= time.time() - self._renewed < EXPIRY_SECS / 2:
            self._renew()
        if self._ended:
            raise store.StoreError("another trainer has taken it over, while this one was stalled or cut off")

    def release(self) -> None:
        with self._renewing, contextlib.suppress(OSError), store.attempts(3):  # After a fault, it expires.
            self._ended = True
            self._owner.unlink(missing_ok=True)
            if self._is_our_file():
                self._file.unlink()

    def _renew(self) -> None:
        with self._renewing:
            if not self._ended:
                started = time.time()
                if is_ours := self._is_our_file():
                    _write(self._file, self._claim(), create=False)
                names = _names(self._folder)
                is_last = all(int(name) <= self._number for name in names if name.isdecimal())
                self._ended = not (is_ours and is_last and self._owner.name in names)
                self._renewed = started

    def _is_our_file(self) -> bool:
        """Numbers start again in an empty folder, so after a stall ours may be another's."""
        try:
            return self._file.read_bytes().startswith(self._token.encode())
        except FileNotFoundError:
            return False

    def _claim(self) -> bytes:
        return f"{self._token} {time.time_ns()}".encode()


def _write(file: Path | Url, claim: bytes, *, create: bool) -> None:
    if isinstance(file, Url):
        (file.create if create else file.write_bytes)(claim)
    else:
        with file.open("xb" if create else "r+b") as opened:  # Truncating would make it look released for a moment.
            opened.write(claim)


def _names(folder: Path | Url) -> list[str]:
    try:
        return [file.name for file in folder.iterdir()]
    except FileNotFoundError:
        return []


def _claims(folder: Path | Url) -> dict[int, bytes]:
    claims = {}
    for name in filter(str.isdecimal, _names(folder)):
        with contextlib.suppress(FileNotFoundError):
            claims[int(name)] = (folder / name).read_bytes()
    return claims


def _scratch_dir(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"estimator-lease-{token}")


def _wait_until_dead(folder: Path | Url, claims: dict[int, bytes]) -> None:
    """Returns if those who made the claims have left or died, and raises Taken if one lives."""
    tokens = [match[1].decode() for claim in claims.values() if (match := _CLAIM.fullmatch(claim))]
    if not all(map(_has_died_here, tokens)):
        _log.warning("Waiting up to %g s to see if the last writer in %s lives.", EXPIRY_SECS, folder.parent)
        deadline = time.monotonic() + EXPIRY_SECS
        latest = claims
        while latest and time.monotonic() < deadline:
            time.sleep(RENEW_SECS / 2)
            latest = _claims(folder)
            if latest.items() - claims.items():
                raise Taken
    for token in tokens:
        shutil.rmtree(_scratch_dir(token), ignore_errors=True)


def _has_died_here(token: str) -> bool:
    """Returns False if this machine cannot tell, and raises Taken if the holder is running on it."""
    lock = _scratch_dir(token) / "lock"
    with contextlib.suppress(OSError, file_lock.Unsupported):  # It may be another user's.
        if lock.exists():
            with file_lock.held(lock):
                return True
    return False
