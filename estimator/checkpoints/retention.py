"""Which checkpoints stay, and the tidying that only the holder of a model_dir's lock may do."""

import itertools
import logging
from collections.abc import Iterable
from pathlib import Path

from estimator import storage
from estimator.checkpoints import directory, format
from estimator.checkpoints.format import Manifest

_log = logging.getLogger(__name__)


def retained(manifests: Iterable[Manifest], keep_max: int | None) -> set[int]:
    """Returns the steps to keep.

    The latest always stays. So does whatever a kept checkpoint pins, since a rerun that falls back to that checkpoint
    needs its best too. A checkpoint that is kept only because it is pinned does not keep its own pins alive: with two
    validators, that chain would reach back to the start of the run.
    """
    kept: set[int] = set()
    room = keep_max or float("inf")
    for age, manifest in enumerate(sorted(manifests, key=lambda manifest: -manifest.step)):
        pinned = manifest.step in kept or (age == 0 and manifest.step in manifest.pins.values())
        has_room = manifest.scheduled and room > 0
        if age == 0 or has_room or manifest.milestone:
            kept |= {manifest.step, *manifest.pins.values()}
        if has_room and not pinned:
            room -= 1
    return kept


def rotate(model_dir: Path, manifests: dict[int, Manifest], keep_max: int | None) -> None:
    """Deletes the checkpoints that are not retained, from the disk and from `manifests`."""
    for step in sorted(manifests.keys() - retained(manifests.values(), keep_max)):
        format.delete(model_dir / format.folder_name(step))
        del manifests[step]


def clear_leftovers(model_dir: Path) -> None:
    """Removes what a kill left of a save or a deletion."""
    for folder in directory.folders(model_dir):
        if folder.is_symlink() or not folder.is_dir():
            continue
        if not directory.is_committed(folder):
            format.delete(folder)
        elif format.MARKER in storage.names_in(folder):
            (folder / format.MARKER).unlink()


def set_aside(folder: Path) -> None:
    """Moves a damaged checkpoint, which frees its step for a new save and keeps the evidence."""
    suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    targets = (folder.with_name(f"{directory.SET_ASIDE_PREFIX}{folder.name}{suffix}") for suffix in suffixes)
    target = next(target for target in targets if not target.exists())
    storage.move(folder, target)
    _log.warning("Set %s aside as %s.", folder.name, target)
