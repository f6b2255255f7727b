"""The folders of TensorFlow's SavedModels in an `export_dir`, handled without TensorFlow.

Each is named for the time, as tf.estimator's were, and TensorFlow Serving takes the highest number. On a disk it comes
and goes by one rename. In an object store its graph is written last and deleted first, and a folder without one does
not count. Beside the graph lies a note of ours, by which a rerun knows the export.
"""

import contextlib
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.errors import CheckpointError
from estimator.storage import scratch
from estimator.storage.url import Url

_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_NOTE = "estimator.json"
_LABEL = "export"


def is_saved_model(folder: Path) -> bool:
    return any(storage.is_file(folder / name) for name in _GRAPHS)


def folders(export_dir: Path) -> list[Path]:
    """Returns the whole ones, oldest first."""
    return list(filter(is_saved_model, _numbered(export_dir)))


def newest_note(export_dir: Path) -> dict[str, Any]:
    """It is empty if there is no SavedModel, or if TensorFlow wrote the newest."""
    for folder in folders(export_dir)[-1:]:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads((folder / _NOTE).read_bytes())
    return {}


def write(export_dir: Path, save: Callable[[Path], None], note: Mapping[str, Any]) -> Path:
    """Adds what `save` writes into an empty local folder, unless the newest is whole and has the same note."""
    try:
        if storage.is_url(export_dir):
            _clear_store(export_dir)
        else:
            scratch.clear_abandoned(export_dir, _LABEL)
        stored = newest_note(export_dir)
        sizes = stored.pop("sizes", {})
        if json.dumps(stored) == json.dumps(note):  # As text, NaN equals NaN.
            newest = folders(export_dir)[-1]
            if all(storage.size_of(newest / name) == size for name, size in sizes.items()):
                return newest
        export_dir.mkdir(parents=True, exist_ok=True)
        with scratch.folder(_LABEL, None if storage.is_url(export_dir) else export_dir) as draft:
            save(draft)
            sizes = {name: storage.size_of(draft / name) for name in _files_in(draft)}
            (draft / _NOTE).write_text(json.dumps({**note, "sizes": sizes}))
            number = max([int(time.time()), *(int(each.name) + 1 for each in _numbered(export_dir))])
            _publish(draft, export_dir / str(number))
        return export_dir / str(number)
    except OSError as error:
        raise CheckpointError(f"Cannot export to {export_dir}: {error}. Earlier exports are unharmed.") from error


def rotate(export_dir: Path, keep: int | None) -> None:
    """Deletes all but the newest `keep`."""
    for folder in folders(export_dir)[:-keep] if keep else ():
        if isinstance(folder, Url):
            _delete_from_store(folder)
        else:
            with scratch.folder(_LABEL, export_dir) as trash:
                storage.move(folder, trash / folder.name)


@contextlib.contextmanager
def on_disk(folder: Path) -> Iterator[Path]:
    """Yields the folder, or a copy of it if it is in an object store."""
    if not isinstance(folder, Url):
        yield folder
        return
    with scratch.folder("download") as copy:
        for file in folder.files():
            target = (copy / file.text.removeprefix(f"{folder}/")).resolve()
            if target.is_relative_to(copy.resolve()):
                target.parent.mkdir(parents=True, exist_ok=True)
                with file.open("rb") as source, target.open("wb") as written:
                    shutil.copyfileobj(source, written)
        yield copy


def _numbered(export_dir: Path) -> list[Path]:
    return [export_dir / name for name in sorted(filter(str.isdecimal, storage.names_in(export_dir)), key=int)]


def _files_in(draft: Path) -> list[str]:
    return sorted(each.relative_to(draft).as_posix() for each in draft.rglob("*") if each.is_file())


def _place_in_writing(name: str) -> tuple[bool, bool]:
    """The note goes first, to mark the folder as ours, and the graph last."""
    return name != _NOTE, name in _GRAPHS


def _publish(draft: Path, folder: Path) -> None:
    if storage.is_url(folder):
        for name in sorted(_files_in(draft), key=_place_in_writing):
            storage.publish(draft / name, folder / name)
        return
    for path in (*draft.rglob("*"), draft):
        storage.sync(path)
    storage.move(draft, folder)
    storage.sync(folder.parent)


def _clear_store(export_dir: Path) -> None:
    """Deletes what a kill left of an upload or a deletion."""
    for folder in _numbered(export_dir):
        if isinstance(folder, Url) and (folder / _NOTE).is_file() and not is_saved_model(folder):
            _delete_from_store(folder)


def _delete_from_store(folder: Url) -> None:
    for file in sorted(folder.files(), key=lambda each: _place_in_writing(each.name), reverse=True):
        file.unlink()
