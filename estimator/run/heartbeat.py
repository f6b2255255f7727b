"""The chief's heartbeat file in model_dir, which changes while `fit` runs and is deleted afterwards.

An evaluator follows a run by it. A connection would not do: a cluster need not list its evaluator, and either process
may have ended before the other starts.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from estimator import storage

_NAME = ".pulse"
_PERIOD_SECS = 2.0


@contextlib.contextmanager
def beating(model_dir: Path, timeout: float) -> Iterator[None]:
    """Rewrites the file often enough for a reader that gives up after `timeout`. Hold the model_dir's lock first."""
    path = model_dir / _NAME
    stop = threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):  # A save will report a model_dir that cannot be written.
            storage.check_ownership(path)
            path.write_bytes(str(time.time_ns()).encode())

    def beat_until_stopped() -> None:
        while not stop.wait(min(_PERIOD_SECS, timeout / 4)):
            beat()
        with contextlib.suppress(OSError):
            storage.check_ownership(path)
            path.unlink()

    with contextlib.suppress(OSError):
        if not storage.is_url(path):
            storage.open_to_append(path).close()  # Which replaces a link.
    beat()
    thread = threading.Thread(target=beat_until_stopped, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_PERIOD_SECS)


def read(model_dir: Path) -> bytes | None:
    """Returns the last heartbeat. A killed chief leaves its file behind, so only a change shows that it is alive."""
    try:
        return (model_dir / _NAME).read_bytes()
    except FileNotFoundError:
        return None
