"""The few file operations on which durability rests. Every write to a model_dir goes through them."""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from estimator.errors import CheckpointError, ConfigError

PathArg = str | os.PathLike[str]
TEMPORARY_SUFFIX = ".partial"
LOCK = ".lock"
PIECE_BYTES = 4 << 20


def resolve(path: PathArg) -> Path:
    """Returns an absolute path, so that a later change of directory cannot move a run."""
    if "://" in str(path):
        raise ConfigError(f"{path} is a URL, and only local paths are supported.")
    return Path(path).expanduser().absolute()


def sync(path: Path) -> None:
    """Forces a file's bytes, or a folder's entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces `path` so that a reader, or a restart after a power cut, finds all of the old or all of the new."""
    temporary = path.with_name(f".{path.name}{TEMPORARY_SUFFIX}")
    try:
        temporary.write_bytes(data)
        sync(temporary)
        os.replace(temporary, path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    sync(path.parent)


def write_with(write: Callable[[Path], object], path: Path, checksum: Callable[[memoryview], int]) -> tuple[int, int]:
    """Has a library write `path`, makes the file durable, and returns its size and checksum."""
    write(path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # Some libraries write 0600, which locks out the rest of a team.
    content = view(path)
    result = len(content), checksum(content)
    sync(path)
    return result


def view(path: Path) -> memoryview:
    """Returns a file's bytes without reading them yet. They stay valid after the file is deleted."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def pieces(path: Path, start: int, stop: int, size: int = PIECE_BYTES) -> Iterator[memoryview]:
    """Yields a range of a file in one reused buffer. Unlike a `view`, what has been read does not stay resident."""
    buffer = memoryview(bytearray(min(size, stop - start)))
    with path.open("rb") as file:
        file.seek(start)
        for position in range(start, stop, size):
            piece = buffer[: stop - position]
            if file.readinto(piece) < len(piece):
                raise CheckpointError(f"{path} is cut short.")
            yield piece


def is_file(path: Path) -> bool:
    return os.path.isfile(path)


def names_in(folder: Path) -> list[str]:
    """Lists a folder in order. One that does not exist is empty."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Creates `folder` and holds its lock, which the system releases when the process dies."""
    import filelock  # It brings asyncio along, which would double the time of `import estimator`.

    lock = filelock.FileLock(folder / LOCK, timeout=0, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("permission denied")
        lock.acquire()
    except filelock.Timeout:
        raise CheckpointError(
            f"Another trainer is using {folder}. Wait for it to end, or choose another model_dir."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Cannot write to the model_dir {folder}: {error}") from error
    try:
        yield
    finally:
        lock.release()
