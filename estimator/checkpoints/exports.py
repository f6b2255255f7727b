"""Exports: all that prediction needs, and no more, in a numbered folder of an `export_dir`.

An export is written like a checkpoint, so it has the same checksums and the same single moment of commitment. Its
manifest's section "export" says what model it is for. Numbers count exports and not steps: the highest is the one made
last, even if it holds an earlier, better step or comes from another run.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.checkpoints import directory, format
from estimator.checkpoints.format import Checkpoint, Manifest
from estimator.errors import CheckpointError, ConfigError, NotFittedError
from estimator.storage import PathArg

FORMAT = 1
SECTION = "export"


def check_folder(export_dir: PathArg, model_dir: Path) -> None:
    """Refuses an `export_dir` that can never be written. It changes no file, so it can be called before training."""
    folder = storage.resolve(export_dir)
    for path in [folder] if storage.is_url(folder) else [folder, *folder.parents]:  # A store has no folders to make.
        if (path.exists() or path.is_symlink()) and not path.is_dir():
            what = "a file" if path.exists() else "a broken link"
            where = f"is {what}" if path == folder else f"lies below {path}, which is {what}"
            raise ConfigError(f"export_dir must be a folder, but {export_dir} {where}.")
    if folder.resolve() == model_dir.resolve():
        raise ConfigError(f"export_dir cannot be the model_dir itself. Use a folder such as {model_dir / 'export'}.")


def write(export_dir: Path, content: Checkpoint, keep: int | None) -> Path:
    """Adds `content` unless it is the newest export already, and then deletes all but the newest `keep`."""
    try:
        # Looking first, without the lock, lets a repeat touch no file at all.
        if not _holds(_newest(export_dir), content) or _stale_exports(export_dir, keep):
            with storage.exclusive(export_dir):
                _remove_stale(export_dir, None)
                if not _holds(_newest(export_dir), content):
                    number = max((int(folder.name[1:]) for folder in directory.exports(export_dir)), default=0) + 1
                    format.write(export_dir / f"v{number:06d}", content)
                _remove_stale(export_dir, keep)
    except (OSError, CheckpointError) as error:  # The latter is the lock's, which speaks of a model_dir.
        reason = error if isinstance(error, OSError) else error.__cause__ or "another process is writing there"
        raise CheckpointError(f"Cannot export to {export_dir}: {reason}. Earlier exports are unharmed.") from error
    return _newest(export_dir) or export_dir


def read(path: PathArg) -> Checkpoint:
    """Reads and verifies one export, or the newest of an `export_dir`."""
    given = storage.resolve(path)
    folder = _newest(given) or given
    if not directory.is_committed(folder):
        hint = " It is a model_dir: export the model first." if directory.folders(given) else ""
        raise NotFittedError(f"There is no export at {given}.{hint}")
    try:
        _check_section(folder, format.read_manifest(folder))
        return format.read(folder)
    except format.Damaged as damage:
        raise CheckpointError(f"The export is damaged: {damage}. Copy or export it again.") from None


def _check_section(folder: Path, manifest: Manifest) -> None:
    if SECTION not in manifest.sections:
        raise ConfigError(f"{folder} is a checkpoint, not an export. Export the model first.")
    if (version := manifest.sections[SECTION]["format"]) > FORMAT:
        raise format.too_new(folder, f"export format {version}", FORMAT)


def _newest(export_dir: Path) -> Path | None:
    return next(filter(directory.is_committed, reversed(directory.exports(export_dir))), None)


def _holds(folder: Path | None, content: Checkpoint) -> bool:
    def described(export: Checkpoint) -> Any:
        parts = {
            name: (part.skeleton, {key: (array.dtype, array.shape) for key, array in part.arrays.items()})
            for name, part in export.parts.items()
        }
        return export.manifest.step, json.dumps(export.manifest.sections, sort_keys=True), parts  # As text, NaN == NaN.

    with contextlib.suppress(CheckpointError, ConfigError):
        if folder and described(found := read(folder)) == described(content):
            return all(
                array.tobytes() == found.parts[name].arrays[key].tobytes()
                for name, part in content.parts.items()
                for key, array in part.arrays.items()
            )
    return False


def _stale_exports(export_dir: Path, keep: int | None) -> list[Path]:
    """Returns what a kill left behind, and the sound exports beyond `keep`. Anything else may be someone's own."""
    remains, sound = [], []
    for folder in directory.exports(export_dir):
        names = storage.names_in(folder)
        if folder.is_symlink() or not folder.is_dir():
            continue
        if format.MANIFEST in names:
            remains += [folder / format.MARKER] * (format.MARKER in names)
            with contextlib.suppress(CheckpointError, ConfigError):
                _check_section(folder, format.read_manifest(folder))
                sound.append(folder)
        elif format.MARKER in names or not names:
            remains.append(folder)
    return remains + (sound[:-keep] if keep else [])


def _remove_stale(export_dir: Path, keep: int | None) -> None:
    for path in _stale_exports(export_dir, keep):
        if path.is_dir():
            format.delete(path)
        else:
            path.unlink()
