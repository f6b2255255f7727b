"""Record files as a source: one pass notes where each record lies, and after that any of them can be read directly."""

import array
import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from estimator import storage
from estimator.data.batches import Batch
from estimator.data.checksum import checksum_of
from estimator.data.dataset import Epochs
from estimator.data.files import Patterns, name_of, short_names
from estimator.data.tfrecord.record_checksums import RecordChecksums
from estimator.data.tfrecord.record_formats import Reader, Unreadable, read_chunks
from estimator.data.tfrecord.records import PADDING, BadRecords, Records, map_in_threads
from estimator.errors import ConfigError, DataError, check_count, counted

_log = logging.getLogger(__name__)

_WINDOW_BYTES = 4 << 20
_PROGRESS_SECS = 10

_seeking = threading.Lock()


def _seek_and_read(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    """Stands in for `os.preadv` on Windows. Threads share the descriptor's position, so they take turns."""
    with _seeking, open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffers[0])


@dataclasses.dataclass(kw_only=True)
class ReadSettings:
    """The checked arguments of a read_batch function. See `read_batch_examples`."""

    file_pattern: Patterns
    batch_size: int
    reader: Any
    randomize_input: bool | None
    num_epochs: Epochs
    queue_capacity: int
    reader_num_threads: int
    read_batch_size: int
    name: str | None
    skip_bad_records: bool
    keyed: bool
    feature_queue_capacity: int = 100

    def __post_init__(self) -> None:
        for name in ("batch_size", "queue_capacity", "feature_queue_capacity", "reader_num_threads", "read_batch_size"):
            check_count(name, getattr(self, name))
        if self.batch_size >= self.queue_capacity:
            raise ConfigError(
                f"queue_capacity ({self.queue_capacity}) must exceed batch_size ({self.batch_size}).",
                argument="queue_capacity",
            )
        self.reader = self.reader() if callable(self.reader) else self.reader
        if not isinstance(self.reader, Reader):
            raise ConfigError(f"reader must be a TFRecordReader or a TextLineReader, not {self.reader!r}.")


class _File(NamedTuple):
    path: Path
    bounds: np.ndarray  # Record i lies between bounds[i] and bounds[i + 1] of the decompressed content.
    spooled_at: int | None  # Where that content starts in the temporary file, if the file is compressed or remote.


class RecordSource:
    """The records of some files, numbered consecutively. `decode(records, rows)` turns them into a batch.

    Each of `files` is the name that its keys begin with, and its path.
    With `skip_bad_records`, all are decoded once beforehand, as a position must mean the same record in every run.

    Attributes:
        parsing: The user's arguments that decide what a record becomes. The checksum covers only its bytes.
    """

    parsing: Mapping[str, Any] = {}

    def __init__(self, files: Sequence[tuple[str, Path]], decode: Callable[..., Batch], settings: ReadSettings) -> None:
        self._key_names, paths = zip(*files, strict=True)
        self._reader: Reader = settings.reader
        self._decode = decode
        self._threads = settings.reader_num_threads
        self._skip_bad = settings.skip_bad_records
        self._prefix = f"{settings.name}: " if settings.name else ""
        self._spool: IO[bytes] | None = None
        if self._reader.compression or any(map(storage.is_url, paths)):
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115  It has no name, so not even a kill leaves it behind.
            weakref.finalize(self, self._spool.close)
        self._last_logged = time.monotonic()
        self.name = name_of(paths)
        self._crcs = array.array("I")
        self._files = [self._index(path) for path in paths]
        self._firsts = np.cumsum([0, *(len(file.bounds) - 1 for file in self._files)])
        self._kept: np.ndarray | None = None

        size = sum(int(file.bounds[-1]) for file in self._files)
        self.window_rows = max(1, min(settings.queue_capacity * 7 // 8, _WINDOW_BYTES * len(self) // max(size, 1)))
        self.block_rows = settings.read_batch_size if settings.read_batch_size > 1 else None
        if self._skip_bad:
            self._kept = self._good_rows()

    def __len__(self) -> int:
        return int(self._firsts[-1]) if self._kept is None else len(self._kept)

    def read(self, rows: np.ndarray) -> Batch:
        rows = rows if self._kept is None else self._kept[rows]
        try:
            return self._decoded(rows)
        except BadRecords as bad:
            raise self._skippable_error(self._describe(rows, bad)) from bad.__cause__

    def checksum(self, rows: slice) -> str:
        crcs = np.frombuffer(self._crcs, np.uint32)
        return checksum_of([crcs if self._kept is None else crcs[self._kept]], rows)

    def origins(self, rows: np.ndarray) -> list[str]:
        names = short_names([file.path for file in self._files])
        labels = np.empty(len(rows), object)
        for index, indices, numbers in self._by_file(rows if self._kept is None else self._kept[rows]):
            labels[indices] = [self._reader.origin(names[self._files[index].path], each) for each in numbers.tolist()]
        return labels.tolist()

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """Returns `name:line` or `name:offset` for rows that `decode` was given."""
        keys = np.empty(len(rows), object)
        for index, indices, numbers in self._by_file(rows):
            found = self._reader.keys(numbers, self._files[index].bounds[numbers])
            keys[indices] = [b"%b:%d" % (os.fsencode(self._key_names[index]), key) for key in found.tolist()]
        return keys

    def _index(self, path: Path) -> _File:
        bounds = array.array("q")
        spooled_at = self._spool.tell() if self._spool else None
        checksums = RecordChecksums(self._reader.crcs, self._crcs)
        try:
            for found in self._reader.bounds(checksums.watch(self._chunks(path)), path):
                checksums.add(found)
                bounds.frombytes(found.tobytes())
        except Unreadable as error:
            location = self._reader.location(max(0, len(bounds) - 1), bounds[-1] if bounds else 0)
            if not self._skip_bad:
                raise self._skippable_error(f"{path}, {location}: {error}") from None
            _log.warning("%sSkipped the rest of %s, from %s: %s", self._prefix, path, location, error)
        except (OSError, DataError) as error:
            raise DataError(f"{self._prefix}{error}") from error
        return _File(path, np.frombuffer(bounds or bytes(8), np.int64), spooled_at)

    def _chunks(self, path: Path) -> Iterator[bytes]:
        for chunk in read_chunks(path, self._reader.compression):
            self._show_progress("Indexing", path)
            if self._spool:
                try:
                    self._spool.write(chunk)
                    self._spool.flush()
                except OSError as error:
                    raise DataError(
                        f"Cannot unpack {path} in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with room."
                    ) from error
            yield chunk

    def _good_rows(self) -> np.ndarray:
        kept = array.array("q")
        first = ""
        for start in range(0, len(self), self.window_rows):
            self._show_progress("Checking", f"record {start:,} of {len(self):,}")
            rows = np.arange(start, min(start + self.window_rows, len(self)))
            while len(rows):
                try:
                    self._decoded(rows)
                    break
                except BadRecords as bad:
                    first = first or self._describe(rows, bad)
                    rows = np.delete(rows, bad.rows)
            kept.frombytes(rows.tobytes())
        if not kept:
            raise DataError(f"{self._prefix}No usable record is left. {first}".rstrip())
        if count := len(self) - len(kept):
            _log.warning("%sSkipped %s, such as %s", self._prefix, counted(count, "bad record", "bad records"), first)
        return np.frombuffer(kept, np.int64)

    def _decoded(self, rows: np.ndarray) -> Batch:
        return self._decode(self._reader.unwrap(self._fetch(rows)), rows)

    def _fetch(self, rows: np.ndarray) -> Records:
        """Reads the rows into one buffer in the order of the files, with one call for each run of neighbours."""
        starts, ends = np.empty((2, len(rows)), np.int64)
        jobs = []
        size = 0
        for index, indices, numbers in self._by_file(rows):
            file = self._files[index]
            offsets = file.bounds[numbers]
            lengths = file.bounds[numbers + 1] - offsets
            edges = size + np.concatenate([[0], np.cumsum(lengths)])
            starts[indices] = edges[:-1]
            ends[indices] = edges[1:]
            size = edges[-1]
            firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
            runs = np.stack([offsets[firsts], edges[firsts], np.append(edges[firsts[1:]], size)], axis=1)
            jobs += [(file, some_runs) for some_runs in np.array_split(runs, min(self._threads, len(runs)))]
        data = np.empty(size + PADDING, np.uint8)
        map_in_threads(self._threads, functools.partial(self._fill, data.data), jobs)
        return Records(data, starts, ends)

    def _fill(self, buffer: memoryview, job: tuple[_File, np.ndarray]) -> None:
        file, runs = job
        read_at = getattr(os, "preadv", _seek_and_read)
        try:
            with contextlib.nullcontext(self._spool) if self._spool else file.path.open("rb", buffering=0) as opened:
                descriptor = opened.fileno()
                base = file.spooled_at or 0
                for offset, start, end in zip(*runs.T.tolist(), strict=True):
                    while start < end:
                        if not (count := read_at(descriptor, [buffer[start:end]], base + offset)):
                            raise OSError("it has become shorter since it was first read")
                        offset += count
                        start += count
        except OSError as error:
            raise DataError(f"{self._prefix}Cannot read {file.path}: {error}.") from error

    def _by_file(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each file's index, the indices into `rows` that fall in it, and their ascending record numbers."""
        order = np.argsort(rows)
        cuts = np.searchsorted(rows[order], self._firsts)
        for index in np.flatnonzero(np.diff(cuts)).tolist():
            indices = order[cuts[index] : cuts[index + 1]]
            yield index, indices, rows[indices] - self._firsts[index]

    def _describe(self, rows: np.ndarray, bad: BadRecords) -> str:
        index, _, (number,) = next(self._by_file(rows[bad.rows[:1]]))
        file = self._files[index]
        return f"{file.path}, {self._reader.location(number, file.bounds[number])}: {bad}"

    def _skippable_error(self, description: str) -> DataError:
        return DataError(f"{self._prefix}{description} To leave out such records, set skip_bad_records.")

    def _show_progress(self, activity: str, location: object) -> None:
        if time.monotonic() - self._last_logged > _PROGRESS_SECS:
            self._last_logged = time.monotonic()
            _log.info("%s%s %s", self._prefix, activity, location)
