"""Finding checkpoints in a model_dir. Nothing here writes, so all of it is safe beside a live run."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from estimator import storage
from estimator.errors import CheckpointError, NotFittedError
from estimator.run.checkpoints import format
from estimator.run.checkpoints.format import Checkpoint, Damaged, Manifest
from estimator.storage import PathArg

SET_ASIDE_PREFIX = "damaged-"

_EXPORT = re.compile(r"v(\d{6}|[1-9]\d{6,})")

_log = logging.getLogger(__name__)


def folders(model_dir: Path) -> list[Path]:
    """Returns every folder that is named like a checkpoint, whatever it holds, oldest first."""
    return list(_newest_first(model_dir))[::-1]


def _newest_first(model_dir: Path) -> Iterator[Path]:
    return (model_dir / name for name in _numbered(model_dir, format.FOLDER))


def export_names(export_dir: Path) -> list[str]:
    """Returns every name that is like an export's, whatever its folder holds, newest first."""
    return _numbered(export_dir, _EXPORT)


def exports(export_dir: Path) -> list[Path]:
    """Returns the folders of `export_names`, oldest first."""
    return [export_dir / name for name in reversed(export_names(export_dir))]


def _numbered(folder: Path, pattern: re.Pattern[str]) -> list[str]:
    """Returns the matching names, highest number first. They are listed in order, and a longer number is higher."""
    return sorted(filter(pattern.fullmatch, storage.names_in(folder)), key=len)[::-1]


def is_committed(folder: Path) -> bool:
    """Tells a checkpoint, even a damaged one, from a save or a deletion that is under way or was cut short."""
    names = storage.names_in(folder)
    return format.MANIFEST in names or (format.MARKER not in names and any(map(format.is_ours, names)))


def _attempts(model_dir: Path) -> Iterator[None]:
    """Paces a search, which the caller ends on success, until it has failed while no checkpoint came or went.

    A live run may replace its only checkpoint under a reader, who must then look again before concluding anything.
    Only a failed search pays for a look into every folder.
    """
    yield
    before = None
    while (now := [(folder, is_committed(folder)) for folder in folders(model_dir)]) != before:
        before = now
        yield


def manifests(model_dir: Path) -> Iterator[tuple[Path, Manifest]]:
    """Yields the checkpoints whose manifest is sound, newest first."""
    for folder in _newest_first(model_dir):
        with contextlib.suppress(Damaged, NotADirectoryError):
            manifest = format.read_manifest(folder)
            if manifest.step == format.step_of(folder.name):  # Otherwise it is someone's renamed copy.
                yield folder, manifest


def complete(model_dir: PathArg) -> Iterator[tuple[Path, Manifest]]:
    """Yields the checkpoints whose files all have the right size, newest first."""
    root = storage.resolve(model_dir)
    found = False
    for _ in _attempts(root):
        for folder, manifest in manifests(root):
            with contextlib.suppress(FileNotFoundError):
                if all((folder / name).stat().st_size == file["bytes"] for name, file in manifest.files.items()):
                    found = True
                    yield folder, manifest
        if found:
            return


def list_checkpoints(model_dir: PathArg) -> list[Path]:
    """Returns the complete checkpoints, oldest first. Their checksums are verified when they are loaded."""
    return [folder for folder, _ in complete(model_dir)][::-1]


def latest_checkpoint(model_dir: PathArg) -> Path | None:
    """Unlike the public function of this name, finds only our own checkpoints, and not TensorFlow's."""
    return next((folder for folder, _ in complete(model_dir)), None)


def read_newest(
    model_dir: Path,
    only: tuple[str, ...] | None = None,
    among: Callable[[], Iterable[Path]] | None = None,
    what: str = "checkpoint",
) -> tuple[Checkpoint | None, list[Path]]:
    """Returns the newest checkpoint that verifies, and the damaged ones that were passed over with a warning.

    `among` lists the candidates, if they are not all, and `what` names them. If there are checkpoints but none is
    good, that is an error, so that damage never leads to a fresh start.
    """
    for _ in _attempts(model_dir):
        problems: dict[Path, Damaged] = {}
        found = None
        for folder in filter(is_committed, among() if among else _newest_first(model_dir)):
            try:
                checkpoint = format.read(folder, only)
            except Damaged as problem:
                if is_committed(folder):  # Otherwise a live run has just rotated it away.
                    problems[folder] = problem
                continue
            if checkpoint.manifest.step == format.step_of(folder.name):
                found = checkpoint
                break
        if found:
            break
    if found:
        for reason in problems.values():
            _log.warning("A checkpoint is damaged: %s. Using step %d instead.", reason, found.manifest.step)
    elif problems:
        raise CheckpointError(
            f"No {what} in {model_dir} is readable: "
            f"{'; '.join(map(str, problems.values()))}. "
            "Restore one from a backup, or use a new model_dir to start again."
        )
    return found, list(problems)


def read_path(path: PathArg, only: tuple[str, ...] | None = None) -> Checkpoint:
    """Reads a checkpoint's folder, or the latest checkpoint of a model_dir."""
    folder = storage.resolve(path)
    if is_committed(folder) and not folders(folder):
        return format.read(folder, only)
    checkpoint, _ = read_newest(folder, only)
    if checkpoint is None:
        raise NotFittedError(f"There is no checkpoint at {folder}.")
    return checkpoint
