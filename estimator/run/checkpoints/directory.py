"""Finding checkpoints in a model_dir. Nothing here writes, so all of it is safe beside a live run."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from estimator import storage
from estimator.errors import CheckpointError, NotFittedError
from estimator.run.checkpoints import format
from estimator.run.checkpoints.format import Checkpoint, Damaged, Manifest
from estimator.run.record import RunRecord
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


def saved_step(model_dir: Path) -> int:
    """Returns the step of the newest checkpoint whose manifest is sound, or 0 if there is none."""
    return next((manifest.step for _, manifest in manifests(model_dir)), 0)


def _complete(model_dir: PathArg) -> Iterator[tuple[Path, Manifest]]:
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
    return [folder for folder, _ in _complete(model_dir)][::-1]


def latest_checkpoint(model_dir: PathArg) -> Path | None:
    """Unlike the public function of this name, finds only our own checkpoints, and not TensorFlow's."""
    return next((folder for folder, _ in _complete(model_dir)), None)


def pins_of(model_dir: PathArg, manifest: Manifest) -> dict[str, int]:
    """Returns the steps that a checkpoint of `model_dir` pins, by name, as every reader must see them.

    If the run ended at this checkpoint, run.json may pin it too, over the manifest's own pins. That is provisional:
    training that goes on withdraws it, so resuming and rotation look at the manifest alone.
    """
    ended = RunRecord(model_dir).read().get("ended") or {}
    provisional = ended.get("pins", ()) if ended.get("step") == manifest.step else ()
    return manifest.pins | dict.fromkeys(provisional, manifest.step)


def _ever_pinned(model_dir: Path, pin: str) -> Iterator[Path]:
    """Yields the folders that have had this pin, newest first. The older ones serve if the newest is damaged."""
    seen: set[int | None] = {None}
    for age, (_, manifest) in enumerate(manifests(model_dir)):
        for pins in [pins_of(model_dir, manifest), manifest.pins] if age == 0 else [manifest.pins]:
            if pins.get(pin) not in seen:
                seen.add(pins[pin])
                yield model_dir / format.folder_name(pins[pin])


def pinned_checkpoints(model_dir: PathArg) -> dict[str, Path]:
    """Returns the checkpoints that the latest one pins, such as `best`, by name."""
    for folder, manifest in _complete(model_dir):
        pins = {name: folder.with_name(format.folder_name(step)) for name, step in pins_of(model_dir, manifest).items()}
        return {name: path for name, path in pins.items() if path.exists()}
    return {}


def best_pin(model_dir: PathArg) -> str | None:
    """Returns "best" if it is pinned, or else the pin of the only validator that has a name."""
    pins = [name for name in pinned_checkpoints(model_dir) if name.partition("_")[0] == "best"]
    return "best" if "best" in pins else pins[0] if len(pins) == 1 else None


def read_newest(
    model_dir: Path, only: tuple[str, ...] | None = None, *, pin: str | None = None
) -> tuple[Checkpoint | None, list[Path]]:
    """Returns the newest checkpoint that verifies, and the damaged ones that were passed over with a warning.

    With `pin`, only checkpoints that were pinned under that name are considered. If there are checkpoints but none is
    good, that is an error, so that damage never leads to a fresh start.
    """
    for _ in _attempts(model_dir):
        problems: dict[Path, Damaged] = {}
        found = None
        for folder in filter(is_committed, _ever_pinned(model_dir, pin) if pin else _newest_first(model_dir)):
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
            f"No {pin + ' ' if pin else ''}checkpoint in {model_dir} is readable: "
            f"{'; '.join(map(str, problems.values()))}. "
            "Restore one from a backup, or use a new model_dir to start again."
        )
    return found, list(problems)


def read_named(model_dir: Path, which: PathArg, only: tuple[str, ...] | None = None) -> Checkpoint:
    """Reads a pin of `model_dir` such as "best", a checkpoint's folder, or the latest checkpoint of any model_dir."""
    is_word = isinstance(which, str) and which.isidentifier() and not storage.resolve(which).exists()
    if isinstance(which, str) and (is_word or which == "best" or which in pinned_checkpoints(model_dir)):
        checkpoint, _ = read_newest(model_dir, only, pin=which)
        if checkpoint is None:
            pins = ", ".join(pinned_checkpoints(model_dir)) or "none; a ValidationMonitor pins the best"
            raise NotFittedError(f"No checkpoint in {model_dir} is pinned as {which!r} (pins: {pins}).")
        return checkpoint
    return read_path(which, only)


def read_path(path: PathArg, only: tuple[str, ...] | None = None) -> Checkpoint:
    """Reads a checkpoint's folder, or the latest checkpoint of a model_dir."""
    folder = storage.resolve(path)
    if is_committed(folder) and not folders(folder):
        return format.read(folder, only)
    checkpoint, _ = read_newest(folder, only)
    if checkpoint is None:
        raise NotFittedError(f"There is no checkpoint at {folder}.")
    return checkpoint
