"""Temporary folders that the next process clears if their owner is killed.

The owner holds a lock in its folder, and the operating system frees that lock however the process ends. On a mount
without locks, the machine and the process id in the folder's name tell instead.
"""

import contextlib
import os
import platform
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

_NAME = re.compile(r"\.estimator-(?P<label>.*)-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{8}\.partial", re.DOTALL)
_LABEL_LENGTH = 48  # Leaves room in a name of 255 bytes, whatever the characters.
_LOCK = "lock"
_CONTENT = "files"
_ATTEMPTS = 5


@contextlib.contextmanager
def folder(label: str, parent: Path | None = None) -> Iterator[Path]:
    """Yields a new, empty folder under `parent`, by default the system's temporary folder, and deletes it afterwards.

    `label` says what it is for, such as the name of the file that is being written.
    """
    from estimator.storage import file_lock  # It brings filelock, which `import estimator` does without.

    label = label[:_LABEL_LENGTH]
    clear_abandoned(parent, label if parent else None)
    mode = 0o777 if parent else 0o700
    parent = parent or Path(tempfile.gettempdir())
    for attempt in range(1, _ATTEMPTS + 1):
        with contextlib.ExitStack() as stack:
            root = parent / f".estimator-{label}-{_host()}-{os.getpid()}-{os.urandom(4).hex()}.partial"
            root.mkdir(mode)
            stack.callback(shutil.rmtree, root, ignore_errors=True)
            try:
                with contextlib.suppress(file_lock.Unsupported):
                    stack.enter_context(file_lock.held(root / _LOCK))
            except (file_lock.Taken, FileNotFoundError):  # Not yet locked, it looked abandoned to another process.
                if attempt == _ATTEMPTS:
                    raise
                continue
            (root / _CONTENT).mkdir()
            yield root / _CONTENT
            return


def clear_abandoned(parent: Path | None = None, label: str | None = None) -> None:
    """Deletes the folders under `parent` whose owners have died. It never raises.

    Some mounts show a lock only on the machine that holds it, so another machine's folder must also have this `label`.
    """
    with contextlib.suppress(OSError):
        parent = parent or Path(tempfile.gettempdir())
        for match in filter(None, map(_NAME.fullmatch, os.listdir(parent))):
            is_local = match["host"] == _host()
            root = parent / match[0]
            if (is_local or match["label"] == label) and not os.path.islink(root):
                _delete_if_abandoned(root, int(match["pid"]) if is_local else None)


def _delete_if_abandoned(root: Path, pid: int | None) -> None:
    from estimator.storage import file_lock

    with contextlib.suppress(OSError, file_lock.Taken):  # It may be another user's.
        try:
            with file_lock.held(root / _LOCK):
                shutil.rmtree(root, ignore_errors=True)
            root.rmdir()  # Windows keeps it while the lock is open.
        except file_lock.Unsupported:
            if pid is not None and _has_ended(pid):
                shutil.rmtree(root)


def _has_ended(pid: int) -> bool:
    try:
        if os.name != "nt":  # There, any signal would end the process.
            os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"
