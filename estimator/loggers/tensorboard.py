"""TensorBoard event files whose curves come out the same however often a run is killed.

TensorBoard reads a folder's files in name order. Its Python readers drop earlier points from a restart marker's step
on; its Rust data server ignores markers, and drops a tag's points once that tag goes back to an earlier step. So each
run adds a file that sorts last, opens it with a marker, and never writes a point that is already there.
"""

import contextlib
import functools
import math
import re
import textwrap
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from estimator import storage
from estimator.errors import failing_to
from estimator.loggers.base import Logger
from estimator.loggers.images import to_png
from estimator.storage import protos
from estimator.storage.framing import FOOTER, HEADER, frame
from estimator.storage.growing import GrowingFile
from estimator.storage.url import Url

File = TypeVar("File")

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d{10})\b")
_PROVISIONAL = ".provisional"
_BUCKETS = 30
_FLOAT, _STRING, _START = 1, 7, 1  # Two tensor types, and the status of a restart marker.

# The fields that we use of TensorBoard's event.proto, summary.proto and its plugins' messages.
_SCHEMA = """
Event { double wall_time = 1; int64 step = 2; string file_version = 3; Summary summary = 5; Log session_log = 7 }
Log { int32 status = 1 }
Summary { repeated Value value = 1 }
Value {
  string tag = 1; oneof float simple_value = 2; oneof Histo histo = 5; oneof Tensor tensor = 8; Meta metadata = 9;
  oneof Image image = 4
}
Image { int32 height = 1; int32 width = 2; int32 channels = 3; bytes png = 4 }
Histo {
  double min = 1; double max = 2; double num = 3; double sum = 4; double sum_squares = 5;
  repeated double bucket_limit = 6; repeated double bucket = 7
}
Tensor { int32 dtype = 1; Shape tensor_shape = 2; bytes content = 4; repeated bytes string_val = 8 }
Shape { repeated Dim dim = 2 }
Dim { int64 size = 1 }
Meta { Plugin plugin_data = 1 }
Plugin { string plugin_name = 1; bytes content = 2 }
PrCurve { uint32 num_thresholds = 2 }
HParams { Start session_start_info = 3 }
Start { repeated HParam hparams = 1; string group_name = 4 }
HParam { string key = 1; Setting value = 2 }
Setting { oneof double number = 2; oneof string text = 3 }
"""
_message = functools.partial(protos.message_class, _SCHEMA)


class TensorBoard(Logger):
    """Writes the summaries of `model_dir` and of its subfolders, which TensorBoard calls runs.

    `resumed_step` is the step that training continues from (0 if it is new), or None outside training. Each event goes
    to the system as it is written, so a live TensorBoard sees it and a killed process cannot lose it. An object
    store gets them in batches, and at the latest on `sync`. `provisional` events go to files of their own, which
    `withdraw_provisional` deletes.
    """

    def __init__(self, model_dir: Path, resumed_step: int | None, *, provisional: bool = False) -> None:
        self._model_dir, self._suffix = model_dir, _PROVISIONAL if provisional else ".estimator"
        self._resumed_step = resumed_step
        self._files: dict[str, BinaryIO | GrowingFile] = {}
        self._last_steps: dict[str, dict[str, int]] = {}  # Per run, per tag. Read only for a point that may repeat.
        self._unsynced_folders: set[Path] = set()
        self._closing = threading.Lock()  # Keeps `close` from pulling a file from under `sync`.

    def scalars(self, step: int, values: Mapping[str, float], run: str = "") -> None:
        points = [{"tag": tag, "simple_value": float(values[tag])} for tag in values if self._is_new(run, step, tag)]
        if points:
            self._write(run, step, points)

    def histogram(self, step: int, tag: str, values: ArrayLike) -> None:
        """Charts the finite values, if there are any."""
        finite = np.asarray(values, np.float64)
        finite = finite[np.isfinite(finite)]
        if finite.size and self._is_new("", step, tag):
            self._write("", step, [{"tag": tag, "histo": _histogram(finite)}])

    def image(self, step: int, tag: str, image: np.ndarray) -> None:
        if self._is_new("", step, tag):
            shape = dict(zip(("height", "width", "channels"), image.shape, strict=True))
            self._write("", step, [{"tag": tag, "image": {**shape, "png": to_png(image)}}])

    def pr_curve(self, step: int, tag: str, curve: np.ndarray, run: str) -> None:
        if self._is_new(run, step, tag):
            content = _message("PrCurve")(num_thresholds=curve.shape[1])
            self._write_tensor(run, step, tag, _floats(curve), "pr_curves", content.SerializeToString())

    def text(self, step: int, tag: str, text: str) -> None:
        """Shows `text` verbatim. In training it is always written, since it may differ from the last run's."""
        if self._resumed_step is None and not self._is_new("", step, tag):
            return
        code_block = textwrap.indent(text, "    ").encode(errors="backslashreplace")  # TensorBoard renders Markdown.
        self._write_tensor("", step, tag, {"dtype": _STRING, "string_val": [code_block]}, "text")

    def hparams(self, name: str, values: Mapping[str, float | str], run: str) -> None:
        """Makes `run` a row of the HParams tab, in which its scalars are the metrics."""
        if self._is_new(run, 0, tag := "_hparams_/session_start_info"):
            pairs = [{"key": k, "value": {"text" if isinstance(v, str) else "number": v}} for k, v in values.items()]
            content = _message("HParams")(session_start_info={"group_name": name, "hparams": pairs})
            self._write_tensor(run, 0, tag, _floats(np.zeros(())), "hparams", content.SerializeToString())

    def sync(self) -> None:
        """Forces what has been written onto the disk, or into the store. Another thread may go on writing meanwhile."""
        with self._closing, self._reporting():
            for file in list(self._files.values()):
                if isinstance(file, GrowingFile):
                    file.sync()
                else:
                    file.flush()  # Whatever a failed write left in the buffer.
                    storage.sync_descriptor(file.fileno())
            while self._unsynced_folders:
                storage.sync(self._unsynced_folders.pop())

    def close(self) -> None:
        with self._closing, self._reporting(), contextlib.ExitStack() as files:
            while self._files:
                files.callback(self._files.popitem()[1].close)

    def _is_new(self, run: str, step: int, tag: str) -> bool:
        """Claims a point, unless its curve has already come this far."""
        if self._resumed_step is not None and step > self._resumed_step:
            return True
        if run not in self._last_steps:
            with self._reporting():
                self._last_steps[run] = _last_steps(self._model_dir / run, self._resumed_step)
        if step <= self._last_steps[run].get(tag, -1):
            return False
        self._last_steps[run][tag] = step
        return True

    def _write_tensor(self, run: str, step: int, tag: str, tensor: Any, plugin: str, content: bytes = b"") -> None:
        metadata = {"plugin_data": {"plugin_name": plugin, "content": content}}
        self._write(run, step, [{"tag": tag, "tensor": tensor, "metadata": metadata}])

    def _write(self, run: str, step: int, points: list[dict[str, Any]]) -> None:
        record = _record(step=step, summary={"value": points})
        with self._reporting():
            file = self._files.get(run) or self._open(run)
            file.write(record)
            file.flush()

    def _open(self, run: str) -> BinaryIO | GrowingFile:
        folder = self._model_dir / run
        file = self._files[run] = _open_last_file(folder, self._suffix)
        self._unsynced_folders.add(folder)
        file.write(_record(file_version="brain.Event:2"))
        if self._resumed_step is not None:  # Also on a first run: one reader ignores the first marker it meets.
            file.write(_record(step=self._resumed_step + 1, session_log={"status": _START}))
        return file

    def _reporting(self) -> contextlib.AbstractContextManager[None]:
        return failing_to(f"write TensorBoard summaries to {self._model_dir}")


def withdraw_provisional(model_dir: Path) -> None:
    for run in storage.names_in(model_dir):
        if run.partition("_")[0] == "eval":
            clear(model_dir / run, _PROVISIONAL)


def clear(folder: Path, suffix: str = ".estimator") -> None:
    """Deletes the event files that we wrote in one run's folder."""
    with failing_to(f"remove TensorBoard summaries from {folder}"):
        for name in storage.names_in(folder):
            if _FILE_NAME.match(name) and name.endswith(suffix):
                (folder / name).unlink(missing_ok=True)


def copy(source: Path, target: Path, last_step: int) -> None:
    """Gives the run `target` the points of the run `source` up to `last_step`, less the provisional ones."""
    curves = _read_points(source, [name for name in storage.names_in(source) if not name.endswith(_PROVISIONAL)])
    points = sorted((each for curve in curves.values() for each in curve if each[0] <= last_step), key=lambda p: p[0])
    clear(target)
    if points:
        with contextlib.closing(_open_last_file(target, ".estimator")) as file:
            file.write(_record(file_version="brain.Event:2"))
            for step, point, seconds in points:
                file.write(_record(wall_time=seconds, step=step, summary={"value": [point]}))


def _open_last_file(folder: Path, suffix: str) -> BinaryIO | GrowingFile:
    if isinstance(folder, Url):
        return GrowingFile(lambda data: _create_last_file(folder, suffix, lambda url: url.create(data)))
    folder.mkdir(parents=True, exist_ok=True)
    return _create_last_file(folder, suffix, lambda path: path.open("xb"))


def _create_last_file(folder: Path, suffix: str, create: Callable[[Any], File]) -> File:
    """Creates an event file that sorts after all others, whatever the clock says."""
    taken = (int(match[1]) for match in map(_FILE_NAME.match, storage.names_in(folder)) if match)
    stamp = max(int(time.time()), max(taken, default=0) + 1)
    while True:
        with contextlib.suppress(FileExistsError):
            return create(folder / f"events.out.tfevents.{stamp:010d}{suffix}")
        stamp += 1


def read_curves(folder: Path) -> dict[str, list[tuple[int, Any]]]:
    """Returns each tag's steps and Summary.Value messages, leaving out the points that a restart has withdrawn."""
    curves = _read_points(folder, storage.names_in(folder))
    return {tag: [(step, point) for step, point, _ in points] for tag, points in curves.items()}


def read_scalars(folder: Path) -> Iterator[tuple[str, int, float, float]]:
    """Yields the tag, step, value and time of writing of each scalar that is neither withdrawn nor provisional."""
    names = [name for name in storage.names_in(folder) if not name.endswith(_PROVISIONAL)]
    for tag, points in _read_points(folder, names).items():
        yield from ((tag, step, p.simple_value, seconds) for step, p, seconds in points if p.HasField("simple_value"))


def _read_points(folder: Path, names: list[str]) -> dict[str, list[tuple[int, Any, float]]]:
    curves: dict[str, list[tuple[int, Any, float]]] = defaultdict(list)
    for name in filter(_FILE_NAME.match, names):
        for event in _events(folder / name):
            if event.session_log.status == _START:
                for points in curves.values():
                    while points and points[-1][0] >= event.step:
                        points.pop()
            for point in event.summary.value:
                curves[point.tag].append((event.step, point, event.wall_time))
    return {tag: points for tag, points in curves.items() if points}


def _last_steps(folder: Path, resumed_step: int | None) -> dict[str, int]:
    limit = math.inf if resumed_step is None else resumed_step
    return {tag: step for tag, points in read_curves(folder).items() for step, _ in points if step <= limit}


def _events(path: Path) -> Iterator[Any]:
    """Yields a file's events up to the first that is torn, as TensorBoard does."""
    content, offset = path.read_bytes(), 0
    while (start := offset + HEADER.size) <= len(content):
        end = start + HEADER.unpack_from(content, offset)[0]
        data = content[start:end]
        if content[offset : end + FOOTER.size] != frame(data):
            return
        yield _message("Event").FromString(data)
        offset = end + FOOTER.size


def _histogram(values: np.ndarray) -> dict[str, Any]:
    # np.histogram refuses a range too narrow for its bins, which a constant variable can have.
    low, high = values.min(), values.max()
    with np.errstate(all="ignore"):
        limits = np.unique(np.append(low + (high / _BUCKETS - low / _BUCKETS) * np.arange(1, _BUCKETS), high))
        limits = limits[limits <= high]
        return {
            "min": low,
            "max": high,
            "num": values.size,
            "sum": values.sum(),
            "sum_squares": values @ values,
            "bucket_limit": limits.tolist(),
            "bucket": np.bincount(limits.searchsorted(values)).tolist(),
        }


def _floats(array: np.ndarray) -> dict[str, Any]:
    shape = {"dim": [{"size": size} for size in array.shape]}
    return {"dtype": _FLOAT, "tensor_shape": shape, "content": array.astype("<f4").tobytes()}


def _record(**fields: Any) -> bytes:
    return frame(_message("Event")(**{"wall_time": time.time()} | fields).SerializeToString())
