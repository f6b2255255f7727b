"""A file in model_dir that changes for as long as the chief is in `fit`, and is gone afterwards.

It is how an evaluator follows a run. The two cannot count on meeting: a cluster need not list its evaluator, and
either may have come and gone before the other starts.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_NAME = ".pulse"
_PERIOD_SECS = 2.0


@contextlib.contextmanager
def beating(model_dir: Path, timeout: float) -> Iterator[None]:
    """Beats often enough for a reader who gives up after `timeout`. The caller holds the model_dir's lock."""
    path, stop = model_dir / _NAME, threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):  # A save will report a model_dir that cannot be written.
            path.write_bytes(str(time.time_ns()).encode())

    def keep() -> None:
        while not stop.wait(min(_PERIOD_SECS, timeout / 4)):
            beat()
        with contextlib.suppress(OSError):
            path.unlink()

    beat()
    thread = threading.Thread(target=keep, name="pulse", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_PERIOD_SECS)


def read(model_dir: Path) -> bytes | None:
    """Returns the last beat, which may be that of a chief long dead. Only a change shows life."""
    try:
        return (model_dir / _NAME).read_bytes()
    except FileNotFoundError:
        return None
