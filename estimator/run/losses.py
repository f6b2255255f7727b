"""The loss of every step, in the folder `losses` of a model_dir.

A file is named for its first step, and holds a little-endian float64 for each step from there on. It overrides what
earlier files say of those steps, so a run in an object store, which cannot append, resumes by starting a new one.
"""

import array
import contextlib
import math
import re
import struct
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from estimator import storage
from estimator.errors import failing_to
from estimator.storage.growing import GrowingFile
from estimator.storage.url import Url

FOLDER = "losses"

_FILE_NAME = re.compile(r"(\d{12})\.f64")
_ABSENT_BITS = 0x7FF8_0000_5EED_0001  # A NaN that no arithmetic makes. It stands for a step that has no loss.
ABSENT: float = struct.unpack("d", struct.pack("Q", _ABSENT_BITS))[0]
_FLUSH_STEPS = 4096
_FLUSH_SECS = 0.1
_WRITTEN_SINGLY = 16  # The steps after a checkpoint. A resume needs their losses, however soon a kill comes.
_KEPT_IN_MEMORY = 1 << 16


class Losses(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def starting_at(cls, first: int, values: np.ndarray) -> "Losses":
        """Takes a value for each step, and leaves out the absent ones."""
        present = np.flatnonzero(values.view("<u8") != _ABSENT_BITS)
        return cls(first + present, values[present])

    def between(self, first: int, last: int) -> "Losses":
        start, stop = self.steps.searchsorted([first, last + 1])
        return Losses(self.steps[start:stop], self.values[start:stop])

    def followed_by(self, later: "Losses") -> "Losses":
        return Losses(np.append(self.steps, later.steps), np.append(self.values, later.values))

    def first_difference(self, other: "Losses") -> int | None:
        """Returns the first step that both have and whose loss differs in any bit. All NaNs count as one value."""
        steps, ours, theirs = np.intersect1d(self.steps, other.steps, assume_unique=True, return_indices=True)
        one = self.values[ours]
        two = other.values[theirs]
        differing = steps[(one != two) & ~(np.isnan(one) & np.isnan(two))]
        return int(differing[0]) if len(differing) else None


class Check(Protocol):
    """Is shown the losses before they are written, for as long as it has a `last_step`."""

    last_step: int

    def compare(self, retaken: Losses) -> None: ...

    def close(self) -> None: ...


def read(model_dir: Path, start: int = 0, stop: float = math.inf) -> Losses:
    """Returns the recorded steps from `start` up to `stop`, in order. It is safe beside a live run."""
    parts = [Losses(np.zeros(0, np.int64), np.zeros(0))]
    files = _files(model_dir)
    for (first, path), (following, _) in zip(files, [*files[1:], (math.inf, None)], strict=False):
        begin = max(first, start)
        end = min(following, stop)
        if begin < end:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(8 * (begin - first))
                content = file.read(-1 if end == math.inf else 8 * int(end - begin))
                parts.append(Losses.starting_at(begin, np.frombuffer(content, "<f8", len(content) // 8)))
    return Losses(*map(np.concatenate, zip(*parts, strict=True)))


def span(model_dir: Path) -> range:
    """Returns the steps from the first that is recorded to the last, without reading their losses."""
    files = _files(model_dir)
    for first, path in reversed(files):
        with contextlib.suppress(FileNotFoundError):  # A resume may have just deleted it.
            return range(files[0][0], first + path.stat().st_size // 8)
    return range(0)


def copy(source: Path, target: Path, last_step: int) -> None:
    """Gives the model_dir `target` the losses of `source` up to `last_step`."""
    steps, values = read(source).between(1, last_step)
    if len(steps):
        content = np.full(steps[-1] - steps[0] + 1, ABSENT, "<f8")
        content[steps - steps[0]] = values
        (target / FOLDER).mkdir(parents=True, exist_ok=True)
        storage.write_atomically(_path(target, int(steps[0])), content.tobytes())


class LossRecorder:
    """Takes the output of each step after `resumed_step`. It writes only once `open` is called, before the first."""

    def __init__(self, model_dir: Path, resumed_step: int) -> None:
        self._model_dir = model_dir
        self._values = array.array("d")
        self._first_step = resumed_step + 1  # Of `_values`.
        self._written = 0  # How many of `_values` are in the file.
        self._flush_at = 1
        self._singly_until = resumed_step + _WRITTEN_SINGLY
        self._check: Check | None = None
        self._flushed_at = time.monotonic()
        self._unread: Mapping[str, Any] | None = None
        self._file: BinaryIO | GrowingFile | None = None
        self._closing = threading.Lock()

    def open(self, check: Check | None) -> None:
        """Drops what an earlier process recorded after the resumed step, and starts to write."""
        self._check = check
        with self._reporting():
            storage.make_folder(self._model_dir / FOLDER)
            files = _files(self._model_dir)
            while files and files[-1][0] >= self._first_step:
                files.pop()[1].unlink()
            path = _path(self._model_dir, self._first_step)
            if isinstance(self._model_dir, Url):
                if files and files[-1][0] + files[-1][1].stat().st_size // 8 > self._first_step:
                    path.write_bytes(b"")  # Overrides the rest of that file now, as the first upload may never come.
                self._file = _in_store(self._model_dir, self._first_step)
                return
            length = 0
            if files and files[-1][1].stat().st_size >= (needed := 8 * (self._first_step - files[-1][0])):
                path = files[-1][1]
                length = needed
            self._file = storage.open_to_append(path)
            self._file.truncate(length)
            storage.sync(path.parent)

    def add(self, output: Mapping[str, Any]) -> None:
        """A loss that is still on its device is read one step late, so that the device never runs out of work."""
        if self._unread is not None:
            self._catch_up()
        if type(output) is not dict and getattr(output, "is_on_device", False):
            self._unread = output
        elif type(loss := output["loss"]) is float:
            self._values.append(loss)
        else:
            self._append(loss)
        if len(self._values) >= self._flush_at:
            self._flush_and_reschedule()

    def maximum(self, first: int, last: int) -> float | None:
        """Returns the highest loss of these steps, which is NaN if any is, or None if they have none."""
        self._catch_up()
        recent = self._values[max(first - self._first_step, 0) : last - self._first_step + 1]
        if first >= self._first_step and math.isfinite(sum(recent)):
            return max(recent, default=None)
        values = Losses.starting_at(first, np.array(recent)).values
        if first < self._first_step > 1:
            with self._reporting():
                values = np.append(values, read(self._model_dir).between(first, self._first_step - 1).values)
        return float(values.max()) if len(values) else None

    def flush(self) -> None:
        """Call it before each save."""
        self._catch_up()
        self._write()
        self._flush_at = len(self._values) + 1
        self._singly_until = self._last_step + _WRITTEN_SINGLY

    def sync(self) -> None:
        """Makes durable what `flush` has written. The checkpoint thread calls it before each commit."""
        with self._closing, self._reporting():
            if isinstance(self._file, GrowingFile):
                self._file.sync()
            elif self._file:
                storage.sync_descriptor(self._file.fileno())

    def close(self) -> None:
        try:
            self.flush()
            if self._check:
                self._check.close()
        finally:
            with self._closing, self._reporting():
                file = self._file
                self._file = None
                if file:
                    file.close()

    @property
    def _last_step(self) -> int:
        return self._first_step + len(self._values) - 1

    def _catch_up(self) -> None:
        unread = self._unread
        self._unread = None
        if unread is not None:
            self._append(unread["loss"])

    def _append(self, loss: Any) -> None:
        # A Step of the user's may return a loss for each example.
        self._values.append(loss if isinstance(loss, float) else float(np.mean(np.asarray(loss, np.float64))))

    def _flush_and_reschedule(self) -> None:
        """Writes about every `_FLUSH_SECS`, for those who watch the run, without a look at the clock on every step."""
        steps = len(self._values) - self._written
        now = time.monotonic()
        self._write()
        pace = steps / max(now - self._flushed_at, 1e-9)
        most = 1 if self._last_step < self._singly_until else min(4 * steps, _FLUSH_STEPS)
        self._flush_at = len(self._values) + max(1, min(int(pace * _FLUSH_SECS), most))
        self._flushed_at = now

    def _write(self) -> None:
        if self._file:
            new = np.asarray(self._values[self._written :], "<f8")
            if self._check and self._check.last_step:
                self._check.compare(Losses.starting_at(self._first_step + self._written, new))
            with self._reporting():
                self._file.write(new.tobytes())
                self._file.flush()
        if len(self._values) > 2 * _KEPT_IN_MEMORY:
            del self._values[:_KEPT_IN_MEMORY]
            self._first_step += _KEPT_IN_MEMORY
        self._written = len(self._values)

    def _reporting(self) -> Any:
        return failing_to(f"record the losses in {self._model_dir}")


def _in_store(model_dir: Any, first_step: int) -> GrowingFile:
    latest: list[Path] = []

    def create(content: bytes) -> Any:
        step = int(latest[0].name.removesuffix(".f64")) + latest[0].stat().st_size // 8 if latest else first_step
        (path := _path(model_dir, step)).write_bytes(content)
        latest[:] = [path]
        return path

    return GrowingFile(create)


def _path(model_dir: Path, first_step: int) -> Path:
    return model_dir / FOLDER / f"{first_step:012d}.f64"


def _files(model_dir: Path) -> list[tuple[int, Path]]:
    names = filter(None, map(_FILE_NAME.fullmatch, storage.names_in(model_dir / FOLDER)))
    return [(int(name[1]), model_dir / FOLDER / name[0]) for name in names]
