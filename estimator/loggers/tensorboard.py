"""TensorBoard event files whose curves come out the same however often a run is killed.

TensorBoard reads a folder's files in name order. Its Python readers drop earlier points from a restart marker's step
on; its Rust data server ignores markers, and drops a tag's points once that tag goes back to an earlier step. So each
run takes the withdrawn points out of the files, adds a file that sorts last, opens it with a marker for the readers
that are already running, and never writes a point that is already there.

tensorboardX supplies the messages. Its writer is not used, as it holds events in a queue that a kill would lose.
"""

import contextlib
import functools
import importlib.util
import math
import os
import re
import sys
import textwrap
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from estimator import storage
from estimator.errors import failing_to
from estimator.loggers.base import Logger
from estimator.loggers.images import to_png
from estimator.storage.framing import FOOTER, HEADER, frame
from estimator.storage.growing import GrowingFile
from estimator.storage.url import Url

File = TypeVar("File")

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d{10})\b")
_PERMANENT = ".estimator"
_PROVISIONAL = ".provisional"
_HPARAMS_TAG = "_hparams_/session_start_info"
_BUCKETS = 30


class _Point(NamedTuple):
    step: int
    value: Any  # A Summary.Value message.
    wall_time: float


class TensorBoard(Logger):
    """Writes the summaries of `model_dir` and of its subfolders, which TensorBoard calls runs.

    `resumed_step` is the step that training continues from (0 if it is new), or None outside training. Each event goes
    to the system as it is written, so a live TensorBoard sees it and a killed process cannot lose it. An object
    store gets them in batches, and at the latest on `sync`. `provisional` events go to files of their own, which
    `withdraw_provisional` deletes.
    """

    def __init__(self, model_dir: Path, resumed_step: int | None, *, provisional: bool = False) -> None:
        self._model_dir = model_dir
        self._suffix = _PROVISIONAL if provisional else _PERMANENT
        self._resumed_step = resumed_step
        self._files: dict[str, BinaryIO | GrowingFile] = {}
        self._last_steps: dict[str, dict[str, int]] = {}  # Per run, per tag. Read only for a point that may repeat.
        self._unsynced_folders: set[Path] = set()
        self._closing = threading.Lock()  # Keeps `close` from pulling a file from under `sync`.

    def scalars(self, step: int, values: Mapping[str, float], run: str = "") -> None:
        # Not `summary.scalar`, which would turn the tag "top 5" into "top_5" and log a warning for each NaN.
        points = [{"tag": tag, "simple_value": float(values[tag])} for tag in values if self._is_new(run, step, tag)]
        if points:
            self._write(run, step, points)

    def histogram(self, step: int, tag: str, values: ArrayLike) -> None:
        """Charts the finite values, if there are any."""
        array = np.asarray(values, np.float64)
        finite = array[np.isfinite(array)]
        if finite.size and self._is_new("", step, tag):
            with np.errstate(all="ignore"):  # The sums may overflow.
                histogram = _tensorboardx("summary").make_histogram(finite, _bucket_edges(finite))
            self._write("", step, [{"tag": tag, "histo": histogram}])

    def image(self, step: int, tag: str, image: np.ndarray) -> None:
        # Not `summary.image`, which would rename the tag and store a grey image as RGB.
        if self._is_new("", step, tag):
            height, width, channels = image.shape
            encoded = {"height": height, "width": width, "colorspace": channels, "encoded_image_string": to_png(image)}
            self._write("", step, [{"tag": tag, "image": encoded}])

    def pr_curve(self, step: int, tag: str, curve: np.ndarray, run: str) -> None:
        if self._is_new(run, step, tag):
            summary = _tensorboardx("summary")
            (point,) = summary.pr_curve_raw(tag, *curve).value
            content = summary.PrCurvePluginData(num_thresholds=curve.shape[1])  # `pr_curve_raw` says 127 at most.
            point.metadata.plugin_data.content = content.SerializeToString()
            self._write(run, step, [point])

    def text(self, step: int, tag: str, text: str) -> None:
        """Shows `text` verbatim. In training it is always written, since it may differ from the last run's."""
        if self._resumed_step is None and not self._is_new("", step, tag):
            return
        encodable = text.encode(errors="backslashreplace").decode()
        code_block = textwrap.indent(encodable, "    ")  # TensorBoard renders Markdown.
        (point,) = _tensorboardx("summary").text(tag, code_block).value
        point.tag = tag  # Without the "/text_summary" that was added.
        point.tensor.ClearField("tensor_shape")  # A vector would be shown as a table.
        self._write("", step, [point])

    def hparams(self, name: str, values: Mapping[str, float | str], run: str) -> None:
        """Makes `run` a row of the HParams tab, in which its scalars are the metrics."""
        if not self._is_new(run, 0, _HPARAMS_TAG):
            return
        # Not `summary.hparams`, which cannot name the row and leaves out NumPy's integers.
        content = _tensorboardx("proto.plugin_hparams_pb2").HParamsPluginData(session_start_info={"group_name": name})
        for key, value in values.items():
            field = "string_value" if isinstance(value, str) else "number_value"
            setattr(content.session_start_info.hparams[key], field, value)
        metadata = {"plugin_data": {"plugin_name": "hparams", "content": content.SerializeToString(deterministic=True)}}
        placeholder = {"dtype": "DT_FLOAT", "float_val": [0]}
        self._write(run, 0, [{"tag": _HPARAMS_TAG, "metadata": metadata, "tensor": placeholder}])

    def sync(self) -> None:
        """Forces what has been written onto the disk, or into the store. Another thread may go on writing meanwhile."""
        with self._closing, self._reporting():
            for file in list(self._files.values()):
                _sync(file)
            while self._unsynced_folders:
                storage.sync(self._unsynced_folders.pop())

    def close(self) -> None:
        """Syncs too, as no checkpoint follows a run's final scores."""
        try:
            self.sync()
        finally:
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

    def _write(self, run: str, step: int, points: list[Any]) -> None:
        """`points` are Summary.Value messages, or dicts of their fields."""
        record = _record(step=step, summary={"value": points})
        with self._reporting():
            file = self._files.get(run)
            if file is None or _has_hard_link(file):
                file = self._open(run)
            file.write(record)
            file.flush()

    def _open(self, run: str) -> BinaryIO | GrowingFile:
        """Begins a run's file, or goes on in a new one."""
        folder = self._model_dir / run
        if run:
            storage.make_folder(folder)
        else:  # The model_dir itself may be a link.
            storage.check_ownership(folder)
        file = _open_last_file(folder, self._suffix)
        file.write(_record(file_version="brain.Event:2"))
        with self._closing:
            earlier = self._files.get(run)
            self._files[run] = file
            self._unsynced_folders |= {folder, self._model_dir}
        if earlier:
            with contextlib.closing(earlier):
                _sync(earlier)
        elif self._resumed_step is not None:  # Also on a first run: one reader ignores the first marker it meets.
            file.write(_record(step=self._resumed_step + 1, session_log={"status": "START"}))
        return file

    def _reporting(self) -> contextlib.AbstractContextManager[None]:
        return failing_to(f"write TensorBoard summaries to {self._model_dir}")


def withdraw_after(model_dir: Path, step: int) -> None:
    """Takes the points after `step` out of our files, and any that a marker has withdrawn. It needs the lock."""
    evaluations = [model_dir / run for run in storage.names_in(model_dir) if run.partition("_")[0] == "eval"]
    for folder in [model_dir, *(folder for folder in evaluations if not folder.is_symlink())]:
        last_step = step
        for name in filter(_FILE_NAME.match, reversed(storage.names_in(folder))):
            if name.endswith(_PERMANENT):
                events = _events(folder / name)
                kept = [event for event in events if event.step <= last_step or not event.summary.value]
                if len(kept) < len(events):
                    # A running data server reads a renamed file anew, and drops what follows its points.
                    new_name = _FILE_NAME.sub(rf"\g<0>.{step}", name) if last_step == step else name
                    _replace(folder / name, kept, new_name)
                last_step = min([last_step, *(event.step - 1 for event in events if _is_marker(event))])


def _replace(path: Path, events: list[Any], new_name: str) -> None:
    """Makes a new file, so that one which `path` is linked to stays as it is. In a store, it keeps its name."""
    content = b"".join(frame(event.SerializeToString()) for event in events)
    if isinstance(path, Url):
        path.write_bytes(content)
        return
    draft = path.with_name(".events")  # TensorBoard would read one with "tfevents" in its name.
    storage.write_atomically(draft, content)
    storage.move(draft, path)
    storage.move(path, path.with_name(new_name))
    path.touch()  # A running Python reader stalls if its file has gone.
    storage.sync(path.parent)


def withdraw_provisional(model_dir: Path) -> None:
    for run in storage.names_in(model_dir):
        if run.partition("_")[0] == "eval":
            clear(model_dir / run, _PROVISIONAL)


def clear(folder: Path, suffix: str = _PERMANENT) -> None:
    """Deletes the event files that we wrote in one run's folder. Those behind a link are another run's."""
    if folder.is_symlink():
        return
    with failing_to(f"remove TensorBoard summaries from {folder}"):
        for name in storage.names_in(folder):
            if _FILE_NAME.match(name) and name.endswith(suffix):
                (folder / name).unlink(missing_ok=True)


def copy(source: Path, target: Path, last_step: int) -> None:
    """Gives the run `target` the points of the run `source` up to `last_step`, less the provisional ones."""
    curves = _read_points(source, provisional=False)
    points = [point for curve in curves.values() for point in curve if point.step <= last_step]
    clear(target)
    if points:
        with contextlib.closing(_open_last_file(target, _PERMANENT)) as file:
            file.write(_record(file_version="brain.Event:2"))
            for step, value, wall_time in sorted(points, key=lambda point: point.step):
                file.write(_record(wall_time=wall_time, step=step, summary={"value": [value]}))
            _sync(file)
        storage.sync(target)


def _sync(file: BinaryIO | GrowingFile) -> None:
    if isinstance(file, GrowingFile):
        file.sync()
    else:
        file.flush()
        storage.sync_descriptor(file.fileno())


def _has_hard_link(file: BinaryIO | GrowingFile) -> bool:
    """Tells whether a snapshot, as by `cp -al`, has come to share a file that we are writing."""
    return not isinstance(file, GrowingFile) and os.fstat(file.fileno()).st_nlink > 1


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
    curves = _read_points(folder, provisional=True)
    return {tag: [(step, value) for step, value, _ in points] for tag, points in curves.items()}


def read_scalars(folder: Path) -> Iterator[tuple[str, int, float, float]]:
    """Yields the tag, step, value and time of writing of each scalar that is neither withdrawn nor provisional."""
    for tag, points in _read_points(folder, provisional=False).items():
        for step, value, wall_time in points:
            if value.HasField("simple_value"):
                yield tag, step, value.simple_value, wall_time


def _read_points(folder: Path, *, provisional: bool) -> dict[str, list[_Point]]:
    curves: dict[str, list[_Point]] = defaultdict(list)
    names = storage.names_in(folder)
    for name in filter(_FILE_NAME.match, names):
        if name.endswith(_PROVISIONAL) and not provisional:
            continue
        events = _events(folder / name)
        if not events and any(new < name for new in set(storage.names_in(folder)).difference(names)):
            return _read_points(folder, provisional=provisional)  # `withdraw_after` has just renamed it.
        for event in events:
            if _is_marker(event):
                for points in curves.values():
                    while points and points[-1].step >= event.step:
                        points.pop()
            for value in event.summary.value:
                curves[value.tag].append(_Point(event.step, value, event.wall_time))
    return {tag: points for tag, points in curves.items() if points}


def _is_marker(event: Any) -> bool:
    return bool(event.session_log.status == event.session_log.START)


def _last_steps(folder: Path, resumed_step: int | None) -> dict[str, int]:
    limit = math.inf if resumed_step is None else resumed_step
    return {tag: step for tag, points in read_curves(folder).items() for step, _ in points if step <= limit}


def _events(path: Path) -> list[Any]:
    """Returns a file's events up to the first that is torn, as TensorBoard does."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:  # A trainer has withdrawn it since the folder was listed.
        return []
    events = []
    offset = 0
    while (start := offset + HEADER.size) <= len(content):
        end = start + HEADER.unpack_from(content, offset)[0]
        data = content[start:end]
        if content[offset : end + FOOTER.size] != frame(data):
            break
        events.append(_tensorboardx("proto.event_pb2").Event.FromString(data))
        offset = end + FOOTER.size
    return events


def _bucket_edges(values: np.ndarray) -> np.ndarray:
    """Returns even edges for any finite range. NumPy's own fail if it is very narrow, as for a constant, or vast."""
    low = values.min()
    high = values.max()
    edges = 2 * np.linspace(low / 2, high / 2, _BUCKETS + 1)
    return np.r_[low, edges[1:-1].clip(low, high), high]


def _record(**fields: Any) -> bytes:
    fields.setdefault("wall_time", time.time())
    event = _tensorboardx("proto.event_pb2").Event(**fields)
    return frame(event.SerializeToString())


@functools.cache
def _tensorboardx(submodule: str) -> ModuleType:
    """Imports a part of tensorboardX without running its `__init__`, which spends seconds on torch and boto3.

    That runs once somebody asks the package for a name that it lacks, such as `SummaryWriter`.
    """
    if "tensorboardX" not in sys.modules and (spec := importlib.util.find_spec("tensorboardX")):
        package = importlib.util.module_from_spec(spec)

        def finish_import(name: str) -> Any:
            package.__loader__.exec_module(package)  # type: ignore[union-attr]
            vars(package).pop("__getattr__", None)
            return getattr(package, name)

        vars(package)["__getattr__"] = finish_import
        sys.modules.setdefault("tensorboardX", package)
    return importlib.import_module(f"tensorboardX.{submodule}")
