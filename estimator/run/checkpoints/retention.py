"""Which checkpoints stay, and the tidying that only the holder of a model_dir's lock may do."""

import collections
import itertools
import logging
import math
from pathlib import Path

from estimator import storage
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Manifest

_log = logging.getLogger(__name__)


class Rotation:
    """Decides which checkpoints go. It counts references, so a save costs the same however many are kept.

    A checkpoint is held for being the latest, a milestone, or one of the recent scheduled ones. Whatever a held
    checkpoint pins stays too, without counting towards `keep_max`, since a rerun that falls back to that checkpoint
    needs its best. One that stays only because it is pinned does not keep its own pins alive: with two validators,
    that chain would reach back to the start of the run.
    """

    def __init__(self, model_dir: Path, keep_max: int | None) -> None:
        self._model_dir = model_dir
        self._keep_max = keep_max or math.inf
        self._latest: Manifest | None = None
        self._recent: collections.OrderedDict[int, Manifest] = collections.OrderedDict()
        self._holds: collections.Counter[int] = collections.Counter()
        self._pins: collections.Counter[int] = collections.Counter()
        self._counted: set[int] = set()  # The recent steps that are not pinned.
        self._expired: set[int] = set()
        self._present: set[int] = set()
        for _, manifest in reversed(list(directory.manifests(model_dir))):
            self.add(manifest)

    def add(self, manifest: Manifest) -> None:
        """Takes note of a checkpoint that is newer than all the others."""
        self._present.add(manifest.step)
        if manifest.scheduled:
            self._recent[manifest.step] = manifest
        self._hold(manifest, manifest.scheduled + manifest.milestone)
        self._hold(manifest, 1, as_latest=True)
        if self._latest:
            self._hold(self._latest, -1, as_latest=True)
        self._latest = manifest
        while self._recent and len(self._counted) - (next(iter(self._recent)) in self._counted) >= self._keep_max:
            self._hold(self._recent.popitem(last=False)[1], -1)

    def delete_expired(self) -> None:
        for step in sorted(self._expired):
            format.delete(self._model_dir / format.folder_name(step))
            self._expired.remove(step)
            self._present.remove(step)

    def _hold(self, manifest: Manifest, change: int, *, as_latest: bool = False) -> None:
        pinned = {step for step in manifest.pins.values() if as_latest or step != manifest.step}
        self._holds[manifest.step] += change
        self._pins.update(dict.fromkeys(pinned, change))
        for step in {manifest.step, *pinned} & self._present:
            self._counted.discard(step)
            self._expired.discard(step)
            if not self._pins[step] and step in self._recent:
                self._counted.add(step)
            elif not self._pins[step] and not self._holds[step]:
                self._expired.add(step)


def marker_for(keep_max: int | None) -> bytes:
    """Returns what a new checkpoint's marker holds until rotation is done: the limit that was in force."""
    return str(keep_max or 0).encode()


def interrupted_limit(folder: Path) -> int | None:
    """Returns the limit of the rotation that was to follow this save, if it is still due. 0 stands for no limit."""
    try:
        keep_max = int((folder / format.MARKER).read_bytes())
        format.read(folder)  # If it has been damaged since, the older ones are needed.
    except (FileNotFoundError, ValueError, format.Damaged):
        return None
    return keep_max


def finish_rotation(model_dir: Path) -> None:
    """Completes a rotation that a kill interrupted, by that run's limit. Call it before `clear_leftovers`."""
    newest = next((folder for folder, _ in directory.manifests(model_dir)), None)
    if newest and (keep_max := interrupted_limit(newest)) is not None:
        Rotation(model_dir, keep_max).delete_expired()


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
