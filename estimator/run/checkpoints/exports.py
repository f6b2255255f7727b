"""Exports: all that prediction needs, and no more, in a numbered folder of an `export_dir`.

An export is written like a checkpoint, so it has the same checksums and the same single moment of commitment. Its
manifest's section "export" says what model it is for. Numbers count exports and not steps: the highest is the one made
last, even if it holds an earlier, better step or comes from another run.
"""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from estimator import storage
from estimator.errors import CheckpointError, ConfigError, NotFittedError
from estimator.run.checkpoints import directory, format, retention
from estimator.run.checkpoints.attachments import Attach
from estimator.run.checkpoints.format import Checkpoint, Manifest
from estimator.storage import PathArg

SECTION = "export"

_RECHECKED = 8  # So many of the newest exports are looked at before each rotation, and older ones only once.


def check_folder(export_dir: PathArg, model_dir: Path) -> None:
    """Refuses an `export_dir` that can never be written. It changes no file, so it can be called before training."""
    folder = storage.resolve(export_dir)
    for path in [folder] if storage.is_url(folder) else [folder, *folder.parents]:  # A store has no folders to make.
        if (path.exists() or path.is_symlink()) and not path.is_dir():
            what = "a file" if path.exists() else "a broken link"
            where = f"is {what}" if path == folder else f"lies below {path}, which is {what}"
            raise ConfigError(f"export_dir must be a folder, but {export_dir} {where}.")
        if not storage.is_url(path) and model_dir in path.parents and path.is_symlink():
            raise ConfigError(
                f"{path} is a link in the model_dir, and nothing is written through one. "
                f"To export to where it leads, give {folder.resolve()} as export_dir."
            )
    if folder.resolve() == model_dir.resolve():
        raise ConfigError(f"export_dir cannot be the model_dir itself. Use a folder such as {model_dir / 'export'}.")


def write(export_dir: Path, content: Checkpoint, keep: int | None, attach: Attach | None = None) -> Path:
    """Adds `content` with any attachments, and then deletes all but the newest `keep`.

    If it is the newest export already, no file changes, except to complete what a kill cut short.
    """
    try:
        newest, remains = _survey(export_dir, directory.export_names(export_dir))
        if newest and not remains and _holds(newest, content):
            return newest  # Without the lock, which is a file too.
        with storage.exclusive(export_dir):
            return _write_locked(export_dir, content, keep, attach)
    except (OSError, CheckpointError) as error:  # The latter is the lock's, which speaks of a model_dir.
        reason = error if isinstance(error, OSError) else error.__cause__ or "another process is writing there"
        raise CheckpointError(f"Cannot export to {export_dir}: {reason}. Earlier exports are unharmed.") from error


def _write_locked(export_dir: Path, content: Checkpoint, keep: int | None, attach: Attach | None) -> Path:
    newest, remains = _survey(export_dir, names := directory.export_names(export_dir))
    if remains:
        _finish_interrupted(export_dir, remains)
        names = directory.export_names(export_dir)
    if newest and _holds(newest, content):
        return newest
    folder = export_dir / f"v{int(names[0][1:]) + 1 if names else 1:06d}"
    format.write(folder, content, marker=retention.marker_for(keep), attach=attach)
    _rotate(export_dir, [folder.name, *names], keep)
    (folder / format.MARKER).unlink()
    return folder


def read(path: PathArg) -> Checkpoint:
    """Reads and verifies one export, or the newest of an `export_dir`."""
    given = storage.resolve(path)
    folder = _newest(given) or given
    if not directory.is_committed(folder):
        remedy = f"its export is {given / 'export'}" if _newest(given / "export") else "export the model first"
        hint = f" It is a model_dir: {remedy}." if directory.folders(given) else ""
        raise NotFittedError(f"There is no export at {given}.{hint}")
    try:
        _check_section(folder, format.read_manifest(folder))
        return format.read(folder)
    except format.Damaged as damage:
        raise CheckpointError(f"The export is damaged: {damage}. Copy or export it again.") from None


def _check_section(folder: Path, manifest: Manifest) -> None:
    if SECTION not in manifest.sections:
        raise ConfigError(f"{folder} is a checkpoint, not an export. Export the model first.")


def _newest(export_dir: Path) -> Path | None:
    return _survey(export_dir, directory.export_names(export_dir))[0]


def _survey(export_dir: Path, names: list[str]) -> tuple[Path | None, list[Path]]:
    """Returns the newest export, and the folders that a kill left unfinished, which may include that one."""
    remains = []
    for name in names:
        files = storage.names_in(folder := export_dir / name)
        if (format.MARKER in files or not files) and _is_own_folder(folder):
            remains.append(folder)
        if directory.is_committed(folder):
            return folder, remains
    return None, remains


def _holds(folder: Path | None, content: Checkpoint) -> bool:
    """Tells whether an export predicts as `content` would. How the model was set up for training does not count."""

    def described(export: Checkpoint) -> Any:
        parts = {
            name: (part.skeleton, {key: (array.dtype, array.shape) for key, array in part.arrays.items()})
            for name, part in export.parts.items()
        }
        section = {key: value for key, value in export.manifest.sections[SECTION].items() if key != "features"}
        return export.manifest.step, json.dumps(section, sort_keys=True), parts  # As text, NaN equals NaN.

    def is_set_up_alike(export: Checkpoint) -> bool:
        old, new = (each.manifest.sections["setup"]["settings"]["model"] for each in (export, content))
        return all(old[key] == new[key] for key in old.keys() & new.keys())

    with contextlib.suppress(CheckpointError, ConfigError):
        if folder and described(found := read(folder)) == described(content) and is_set_up_alike(found):
            return all(
                np.asarray(array).tobytes() == found.parts[name].arrays[key].tobytes()
                for name, part in content.parts.items()
                for key, array in part.arrays.items()
            )
    return False


def _finish_interrupted(export_dir: Path, remains: list[Path]) -> None:
    for folder in remains:
        if directory.is_committed(folder):
            _rotate(export_dir, directory.export_names(export_dir), retention.interrupted_limit(folder))
            (folder / format.MARKER).unlink(missing_ok=True)
        else:
            format.delete(folder)


def _rotate(export_dir: Path, names: list[str], keep: int | None) -> None:
    """Deletes the sound exports beyond `keep`, and half-deleted ones. Anything else may be someone's own."""
    if not keep or len(names) <= keep:
        return
    sound = _found_sound(export_dir)
    room = keep
    sound.difference_update(names[:_RECHECKED])
    sound.intersection_update(names)
    for name in names:
        if not room:
            folder = export_dir / name
            if _is_sound(folder) or (_is_own_folder(folder) and not directory.is_committed(folder)):
                format.delete(folder)
        elif name in sound or _is_sound(export_dir / name):
            sound.add(name)
            room -= 1


@functools.lru_cache
def _found_sound(export_dir: Path) -> set[str]:
    """Returns the set in which this process remembers them, or each export would read all the kept manifests."""
    return set()


def _is_sound(folder: Path) -> bool:
    try:
        _check_section(folder, format.read_manifest(folder))
    except (CheckpointError, ConfigError, NotADirectoryError):
        return False
    return not folder.is_symlink()


def _is_own_folder(folder: Path) -> bool:
    return folder.is_dir() and not folder.is_symlink()
