"""The few file operations on which durability rests, on a disk or in an object store.

Every write to a model_dir goes through them, and nothing else needs to know which of the two it is writing to.
"""

import contextlib
import errno
import glob
import itertools
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, BinaryIO, cast
from urllib.parse import unquote

from estimator.errors import CheckpointError, ConfigError
from estimator.storage import scratch, url
from estimator.storage.store import check_driver
from estimator.storage.url import Url

PathArg = str | os.PathLike[str]
TEMPORARY_SUFFIX = ".partial"
LOCK = ".lock"  # A file on a disk, and the folder of the lease in a store.
LEASE = ".lease"  # The folder of the lease on a mount without locks.
CHUNK_BYTES = 4 << 20

_DOWNLOAD_BYTES = 32 << 20
# How a mount says that it lacks an operation, as opposed to having failed at it.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_REFUSED = (*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EBADF, errno.EISDIR)
_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9]+:/")  # A single letter is a drive.
_SECRETS = re.compile(r"(?<=:/)(/?)[^/]*:.*(?=@)|(?<=\?)[\w.-]+=.*")
_LOCK_ATTEMPTS = 10

_ownership_checks: dict[Path, Callable[[Path], None]] = {}  # By the folder on a disk that this process holds.


def is_url(path: object) -> bool:
    """Also counts a URL that has lost a slash, so that `resolve` refuses it before it becomes a local folder."""
    return "://" in str(path) or bool(_SCHEME.match(str(path)))


def refuse_credentials(text: str) -> None:
    """A path ends up in logs, messages and the resolved config, so it must hold no secret."""
    if ":/" in text and (shown := _SECRETS.sub(r"\1***", text)) != text:
        raise ConfigError(
            f"{shown} has credentials or options in it, which would end up in logs and saved files. "
            "Give them in the environment, for example as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def resolve(path: PathArg) -> Path:
    """Returns an absolute path, so that a later change of directory cannot move a run.

    A URL gives a `Url`, which stands in for a Path but raises if it is handed to the operating system.
    """
    if isinstance(path, Url):
        return cast(Path, path)
    if isinstance(path, bytes):  # As TensorFlow's `export_saved_model` returns it.
        path = os.fsdecode(path)
    if not is_url(path):
        return Path(path).expanduser().absolute()
    refuse_credentials(str(path))
    scheme, slashes, rest = str(path).partition("://")
    if not slashes:
        raise ConfigError(
            f"A URL needs two slashes after {scheme.partition('/')[0]!r}, but this has one. "
            "pathlib.Path and os.path.normpath drop the second, so give a URL as a str."
        )
    if scheme.lower() in ("file", "local"):
        return resolve(unquote(rest))
    if not (names := [name for name in rest.split("/") if name not in ("", ".")]):
        raise ConfigError(f"{path} names no bucket. Use a URL such as {scheme}://bucket/folder.")
    text = f"{scheme.lower()}://{'/'.join(names)}"
    check_driver(text)
    return cast(Path, Url(text))


def relative(path: PathArg, start: PathArg) -> str:
    """Returns the way from `start` to `path`, or all of `path` if either is a URL."""
    return str(path) if is_url(path) or is_url(start) else os.path.relpath(path, start)


def sync(path: Path) -> None:
    """Forces a file's bytes, or a folder's entries, onto the disk. A store has done so before it answers."""
    if isinstance(path, Url):
        return
    if path.is_dir():
        with _ignoring(_REFUSED):  # Windows cannot open a folder, and SMB and FUSE mounts may not sync one.
            _open_and_sync(path, os.O_RDONLY)
    else:
        _open_and_sync(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)  # Windows syncs only for a writer.


def sync_descriptor(descriptor: int) -> None:
    """Does `os.fsync`, if the file system has it."""
    with _ignoring(_UNSUPPORTED):
        os.fsync(descriptor)


def _open_and_sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _ignoring(numbers: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in numbers:
            raise


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces `path` so that a reader, or a restart after a power cut, finds all of the old or all of the new."""
    if isinstance(path, Url):
        return path.write_bytes(data)
    temporary = draft_of(path)
    check_ownership(path)
    try:
        temporary.unlink(missing_ok=True)  # It may be a link.
        temporary.write_bytes(data)
        publish(temporary, path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    sync(path.parent)


def open_to_append(path: Path) -> BinaryIO:
    """Opens a local file. A symbolic or hard link is first replaced by a copy, so that the other file stays."""
    if path.is_symlink() or (path.exists() and path.stat().st_nlink > 1):
        write_atomically(path, path.read_bytes() if path.is_file() else b"")
    return path.open("ab")


def make_folder(path: Path) -> None:
    """Makes a folder of a run's own, if need be."""
    check_ownership(path)
    if not isinstance(path, Url) and path.is_symlink():
        raise OSError(f"{path} is a link, and nothing is written through one. Put a copy in its place")
    path.mkdir(parents=True, exist_ok=True)


def draft_of(path: Path) -> Path:
    """Returns the name under which to write what `publish` will make a local `path`. A rerun overwrites it."""
    return path.with_name(f".{path.name}{TEMPORARY_SUFFIX}")


def discard_draft(path: Path) -> None:
    """Removes what a kill left of `write_atomically`. Call it only under the lock of the file's folder."""
    draft = draft_of(path)
    if not isinstance(path, Url) and draft.is_file():
        draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    """Puts a finished draft in the place of `path`, all at once, and with the permissions of what was there."""
    if isinstance(path, Url):
        path.upload(draft)
        draft.unlink()
    else:
        sync(draft)
        with _ignoring((*_REFUSED, errno.ENOENT)):
            shutil.copymode(path, draft)
        check_ownership(path)
        os.replace(draft, path)


def write_with(write: Callable[[Path], object], path: Path, checksum: Callable[[memoryview], int]) -> tuple[int, int]:
    """Has a library write `path`, makes the file durable, and returns its size and checksum."""
    if isinstance(path, Url):
        from estimator.storage import lease  # It brings filelock.

        with scratch.folder("upload", lease.scratch_dir_for(path)) as folder:
            draft = Path(folder, path.name)
            write(draft)
            content = view(draft)
            path.upload(draft)
            return len(content), checksum(content)
    check_ownership(path)
    write(path)
    with _ignoring(_REFUSED):  # Some libraries write 0600, which locks out the rest of a team.
        path.chmod(path.parent.stat().st_mode & 0o666)
    content = view(path)
    result = len(content), checksum(content)
    sync(path)
    return result


def move(source: Path, target: Path) -> None:
    """Renames a file or a folder. A store copies all and then deletes, so a kill may leave both but never neither."""
    if not isinstance(source, Url):
        check_ownership(source)
        source.replace(target)
        return
    files = source.files()
    for file in files:
        Url(f"{target}{file.text.removeprefix(source.text)}").copy_from(file)
    for file in files:
        file.unlink()


def view(path: Path, needed: Callable[[IO[bytes]], bytes] | None = None) -> memoryview:
    """Returns a file's bytes without holding them in memory. They stay valid after the file is deleted.

    If only the file's start will be looked at, `needed` reads that much, and the rest may be left as zeros.
    On Windows, all of a local file is read into memory otherwise.
    """
    with path.open("rb") as file:
        if not isinstance(path, Url):
            if os.name != "nt":
                return _mapped(file)
            if needed is None:  # Windows cannot delete a mapped file, so rotation would fail.
                return memoryview(file.read())
        with tempfile.TemporaryFile() as copy:  # It has no name, so not even a kill leaves it behind.
            if needed is not None:
                copy.write(needed(file))
                copy.truncate(file.seek(0, os.SEEK_END))
            else:
                shutil.copyfileobj(file, copy, _DOWNLOAD_BYTES)
            copy.flush()
            return _mapped(copy)


@contextlib.contextmanager
def local_name(path: Path) -> Iterator[str]:
    """Yields a name by which a library can open the file, once. That of a URL is of a copy, which no kill leaves."""
    if not isinstance(path, Url):
        yield str(path)
        return
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        if os.path.isdir("/dev/fd"):
            copy = stack.enter_context(tempfile.TemporaryFile())
            name = f"/dev/fd/{copy.fileno()}"
        else:  # On Windows the copy needs a name.
            folder = stack.enter_context(scratch.folder("download"))
            name = os.path.join(folder, "copy")
            copy = stack.enter_context(open(name, "w+b"))
        shutil.copyfileobj(file, copy, _DOWNLOAD_BYTES)
        copy.seek(0)
        yield name


def _mapped(file: IO[bytes]) -> memoryview:
    if os.fstat(file.fileno()).st_size == 0:
        return memoryview(b"")
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def chunks(path: Path, start: int, stop: int, size: int = CHUNK_BYTES) -> Iterator[memoryview]:
    """Yields a range of a file in one reused buffer. Unlike a `view`, what has been read does not stay resident."""
    buffer = memoryview(bytearray(min(size, stop - start)))
    with path.open("rb") as file:
        file.seek(start)
        for position in range(start, stop, size):
            chunk = buffer[: stop - position]
            if file.readinto(chunk) < len(chunk):
                raise CheckpointError(f"{path} is cut short.")
            yield chunk


def is_file(path: Path) -> bool:
    return path.is_file() if isinstance(path, Url) else os.path.isfile(path)


def is_same(path: Path, other: Path) -> bool:
    if isinstance(path, Url) or isinstance(other, Url):
        return path == other
    return path.exists() and other.exists() and path.samefile(other)


def names_in(folder: Path) -> list[str]:
    """Lists a folder in order. One that does not exist is empty."""
    try:
        return sorted([entry.name for entry in folder.iterdir()] if isinstance(folder, Url) else os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def holds(path: Path, content: bytes) -> bool:
    """Tells whether a small file has just this content, in as few system calls as there can be."""
    try:
        if isinstance(path, Url):
            return path.read_bytes() == content
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            return os.read(descriptor, len(content) + 1) == content
        finally:
            os.close(descriptor)
    except OSError:
        return False


def size_of(path: Path) -> int:
    """Returns the bytes in a file or a folder. Links, and what a live run has just deleted, count as nothing."""
    try:
        if isinstance(path, Url):
            return path.total_size()
        if path.is_symlink():
            return 0
        return sum(map(size_of, path.iterdir())) if path.is_dir() else path.stat().st_size
    except (FileNotFoundError, PermissionError):
        return 0


def matching(pattern: Path) -> list[Path]:
    """Returns the file of that name, or else the files that match it, in the order of their names."""
    if isinstance(pattern, Url):
        return [pattern] if pattern.is_file() else cast(list[Path], pattern.matches())
    # A folder may have brackets in its name, so as much of the path as exists is taken literally.
    root = next(each for each in (pattern, *pattern.parents) if each.exists())
    names = [""] if root == pattern else glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return [root / name for name in sorted(names) if (root / name).is_file()]


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Creates `folder` and holds its lock, which a kill releases, or else lets expire.

    If nothing else is written there, no trace is left: neither the lock nor a folder that this created.
    """
    from estimator.storage import file_lock, lease  # They bring asyncio, which would double the time of our import.

    with contextlib.ExitStack() as held:
        try:
            if not isinstance(folder, Url):
                held.enter_context(_locked_on_disk(folder))
            elif folder.is_file():
                raise NotADirectoryError("it is a file")
            else:
                held.enter_context(lease.held(folder / LOCK, url.lease_checks))
        except file_lock.Taken:
            raise CheckpointError(
                f"Another trainer is using {folder}. Wait for it to end, or choose another model_dir."
            ) from None
        except OSError as error:
            raise CheckpointError(f"Cannot write to the model_dir {folder}: {error}") from error
        yield


def _locked_on_disk(folder: Path) -> contextlib.ExitStack:
    for _ in range(_LOCK_ATTEMPTS - 1):
        with contextlib.suppress(OSError):  # The last holder may just have been removing the lock or the folder.
            return _try_to_lock(folder)
    return _try_to_lock(folder)


def _try_to_lock(folder: Path) -> contextlib.ExitStack:
    """Takes the operating system's lock where there is one, and otherwise a lease. Closing the result releases it."""
    from estimator.storage import file_lock, lease

    lock = folder / LOCK
    lease_folder = folder / LEASE
    with contextlib.ExitStack() as stack:
        for missing in reversed(list(itertools.takewhile(lambda each: not each.exists(), lock.parents))):
            stack.callback(_remove_if_empty, missing)
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("permission denied")
        check = None
        if lock.is_dir():  # The folder was copied from a store, or is a mounted bucket.
            lease_folder = lock
        else:
            with contextlib.suppress(file_lock.Unsupported):
                check = stack.enter_context(file_lock.held(lock))
        if not check or lease_folder.is_dir():  # Another machine may have mounted the folder without locks.
            stack.callback(_remove_if_empty, lease_folder)
            stack.enter_context(lease.held(lease_folder, _ownership_checks))
        else:
            _ownership_checks[folder] = check
            stack.callback(_ownership_checks.pop, folder, None)
        return stack.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def watching(folder: Path) -> Iterator[None]:
    """Makes `check_ownership` raise once a folder on a disk is deleted or moved, though others may write in it."""
    with contextlib.ExitStack() as stack:

        def check(changed: Path) -> None:
            if not (folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat())):
                raise OSError(f"{folder} has been deleted or moved since this process trained in it")

        if not isinstance(folder, Url) and folder not in _ownership_checks:
            with contextlib.suppress(OSError):  # Windows opens no folder.
                descriptor = os.open(folder, os.O_RDONLY)  # While it is open, no new folder gets its number.
                stack.callback(os.close, descriptor)
                _ownership_checks[folder] = check
                stack.callback(_ownership_checks.pop, folder, None)
        yield


def check_ownership(path: Path) -> None:
    """Raises an OSError if this process has lost its lock or lease on a folder above `path`. A Url checks itself."""
    for folder, check in list(_ownership_checks.items()):
        if not isinstance(path, Url) and path.is_relative_to(folder):
            check(path)
