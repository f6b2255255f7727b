"""An append-only file in an object store, which itself can only replace whole files."""

import contextlib
import threading
from collections.abc import Callable

from estimator.storage.url import Url

UPLOAD_SECS = 30.0
ROLL_BYTES = 1 << 20


class GrowingFile:
    """Collects writes, and uploads them on `sync`, on `close` and every so often, so that writing never waits.

    An upload replaces the file with a longer one. Once that is large, the log goes on in a new file, which
    `create(data)` makes and names.
    """

    def __init__(self, create: Callable[[bytes], Url]) -> None:
        self._create = create
        self._file: Url | None = None
        self._content = bytearray()
        self._uploaded = 0
        self._writing = threading.Lock()
        self._uploading = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_uploading, name="upload", daemon=True).start()

    def write(self, data: bytes) -> None:
        with self._writing:
            self._content += data

    def flush(self) -> None:
        """Does nothing: only `sync` uploads."""

    def sync(self) -> None:
        with self._uploading:
            with self._writing:
                content = bytes(self._content)
            if len(content) == self._uploaded:
                return
            if self._file:
                self._file.write_bytes(content)
            else:
                self._file = self._create(content)
            self._uploaded = len(content)
            if self._uploaded >= ROLL_BYTES:
                with self._writing:
                    del self._content[: self._uploaded]
                self._file = None
                self._uploaded = 0

    def close(self) -> None:
        self._closed.set()
        self.sync()

    def _keep_uploading(self) -> None:
        while not self._closed.wait(UPLOAD_SECS):
            with contextlib.suppress(OSError):  # Nothing is dropped, and the next `sync` reports a fault that lasts.
                self.sync()
