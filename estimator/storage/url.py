"""A place in an object store, with as much of `pathlib.Path` as this package uses.

universal-pathlib has the whole interface, but would leave us to wrap each of these methods all the same: every request
needs its retries, every change its lease, and `mkdir` must not create a bucket.
"""

import contextlib
import dataclasses
import io
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any, NoReturn

from estimator.storage import store
from estimator.storage.store import Result

BLOCK_BYTES = 4 << 20

# By the folder that this process has a lease on. Each gets what is about to change, and raises if the lease is lost.
lease_checks: dict["Url", Callable[["Url"], None]] = {}


@dataclasses.dataclass(frozen=True, order=True)
class Url:
    """Folders are only prefixes: one exists while it holds a file. A file appears whole or not at all."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> NoReturn:
        raise TypeError(f"{self} is not a local path. Use its own methods, or give str() of it to fsspec.")

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}".rstrip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.name).suffixes

    @property
    def parent(self) -> "Url":
        return Url(posixpath.dirname(self.text)) if "/" in self.text.partition("://")[2] else self

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def is_relative_to(self, folder: "Url") -> bool:
        return f"{self}/".startswith(f"{folder}/")

    def resolve(self) -> "Url":
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self._ask("find", lambda fs, key: fs.info(key))["size"] or 0)

    def iterdir(self) -> Iterator["Url"]:
        def names(fs: Any, key: str) -> set[str]:  # A file lists itself, and so does a console's "folder/" object.
            return {posixpath.basename(name) for each in fs.ls(key, detail=False) if (name := each.rstrip("/")) != key}

        return (self / name for name in self._ask("list", names))

    def matches(self) -> list["Url"]:
        """Returns the files that match this as a pattern. As in a shell, a wildcard passes over hidden names."""
        found = self._files_among(lambda fs, key: fs.glob(key, detail=True))
        return [file for file in found if file.text.count("/.") <= self.text.count("/.")]

    def files(self) -> list["Url"]:
        """Returns this file, or all the files under this folder."""
        return self._files_among(lambda fs, key: fs.find(key, detail=True))

    def total_size(self) -> int:
        """Returns the bytes in `files`, by one listing."""
        return sum(each["size"] or 0 for each in self._ask("list", lambda fs, key: fs.find(key, detail=True)).values())

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return self._ask("read", lambda fs, key: fs.cat_file(key, start=start, end=end))

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        with self.open(encoding=encoding, errors=errors) as file:
            return file.read()

    def open(self, mode: str = "r", **text_options: Any) -> IO[Any]:
        if mode not in ("r", "rt", "rb"):
            raise io.UnsupportedOperation(f"{self} can only be written whole, with write_bytes or write_text.")
        file = io.BufferedReader(_Ranges(self), BLOCK_BYTES)
        return file if mode == "rb" else io.TextIOWrapper(file, **text_options)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """There is nothing to make."""

    def write_bytes(self, data: bytes) -> None:
        self._change("write", lambda fs, key: fs.pipe_file(key, data))

    def write_text(self, text: str, encoding: str = "utf-8") -> None:
        self.write_bytes(text.encode(encoding))

    def create(self, data: bytes) -> "Url":
        """Writes a new file by a conditional request, or raises FileExistsError. `data` must be unique."""
        try:
            self._change("write", lambda fs, key: fs.pipe_file(key, data, mode="create"))
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):
                if self.read_bytes() == data:  # An attempt got through, and only its answer was lost.
                    return self
            raise
        return self

    def upload(self, source: Path) -> None:
        self._change("write", lambda fs, key: fs.put_file(str(source), key))

    def copy_from(self, source: "Url") -> None:
        self._change("write", lambda fs, key: fs.cp_file(source.text, key))

    def unlink(self, missing_ok: bool = True) -> None:
        """A missing file is never an error: stores do not tell, and an earlier attempt may have got through."""
        with contextlib.suppress(FileNotFoundError):
            self._change("delete", lambda fs, key: fs.rm_file(key))

    def rmdir(self) -> None:
        """There is nothing to remove."""

    def _files_among(self, entries: Callable[[Any, str], dict[str, Any]]) -> list["Url"]:
        def find(fs: Any, key: str) -> list[Url]:
            start = self.text.removesuffix(key.lstrip("/"))
            names = (name for name, entry in entries(fs, key).items() if entry["type"] == "file")
            return [Url(start + name.lstrip("/")) for name in names if not name.endswith("/")]

        return sorted(self._ask("list", find))

    def _kind(self) -> str | None:
        try:
            return self._ask("find", lambda fs, key: fs.info(key))["type"]
        except FileNotFoundError:
            return None

    def _ask(self, verb: str, action: Callable[[Any, str], Result]) -> Result:
        return store.request(verb, self.text, action)

    def _change(self, verb: str, action: Callable[[Any, str], object]) -> None:
        def guarded(fs: Any, key: str) -> None:  # At every attempt, since a lease can be lost between two.
            for folder, check in list(lease_checks.items()):
                if self.is_relative_to(folder):
                    check(self)
            action(fs, key)

        self._ask(verb, guarded)


class _Ranges(io.RawIOBase):
    """Reads by one request for each range, so that a fault costs that range alone."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._size = url.stat().st_size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, count: int) -> bytes:
        if (count := min(count, self._size - self._position)) <= 0:
            return b""

        def read(fs: Any, key: str) -> bytes:
            data = fs.cat_file(key, start=self._position, end=self._position + count)
            if len(data) < count and fs.size(key) == self._size:
                raise ConnectionError(f"only {len(data)} of {count} bytes came")
            if len(data) != count:
                raise store.StoreError(f"cannot read {self._url}: it has changed, or its server does not serve ranges")
            return data

        data = store.request("read", self._url.text, read)
        self._position += count
        return data
