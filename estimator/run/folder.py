"""Run: one model_dir. Nothing outside this package builds a path inside it.

Reading takes no lock and is safe beside a live trainer, which writes through a `Recorder`.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import math
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from estimator import storage
from estimator.errors import CheckpointError, NotFittedError, failing_to
from estimator.loggers import base as logging_to
from estimator.loggers import tensorboard
from estimator.loggers.base import Logger, Status
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint, Manifest
from estimator.run.outcome import Ending, Outcome
from estimator.run.setup import Setup
from estimator.run.upgrade import FORMAT, upgrade
from estimator.storage import PathArg

Parts = tuple[str, ...] | None  # Those of a checkpoint to read. None is all.

CONFIG_HEADER = "# Resolved by `estimator train`, which rewrites this file. Paths are relative to this folder.\n"

_PREVIOUS = "previous"
_MOVING = ".moving"  # It holds the pattern of the names that are to be moved.
_OWN_FILES = re.compile(r"(damaged-)?ckpt-\d{8,}(\.\d+)?|run\.json|run_id|events\.out\.tfevents\..*")
_OWN_FOLDERS = {  # The user's may have such names too, so they are known by what they hold.
    r"eval(_.*)?": r"events\.out\.tfevents\..*",
    r"\d+-\w+": r"fold-\d+",
    r"losses": r"\d+\.f64",
}
_STATUSES: dict[Ending, Status] = {
    Ending.INTERRUPTED: "interrupted",
    Ending.FAILED: "failed",
    Ending.DIVERGED: "failed",
}

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Record:
    """`run.json`: the little that a run must remember outside its checkpoints, as JSON data.

    Attributes:
        setup: That of the last `fit`, so that a run that dies before its next checkpoint can still be explained.
        ended: The last `fit`'s Outcome, with the `pins` and `validations` of its last weights. None until it ends.
        goal: If the last `fit` had `steps`, their number and the step at which they end.
        results: What was made of the ended run, such as its scores. Training that goes on withdraws them.
        notes: What a model or a command keeps for as long as the run lasts, under a name of its own.
        restarts: Each time that the run was resumed, as a `Resume`.
    """

    seed: int | None = None
    setup: dict[str, Any] | None = None
    ended: dict[str, Any] | None = None
    goal: list[int] | None = None
    results: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    restarts: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class _Default(NamedTuple):
    """The `weights` that `default_weights` found, and the names and files that they follow from."""

    weights: tuple[str, list[Any]]
    names: list[str]
    files: dict[Path, bytes]

    def holds_in(self, folder: Path) -> bool:
        return self.names == storage.names_in(folder) and all(map(storage.holds, self.files, self.files.values()))


class Run:
    """A run's folder, which need not exist yet.

    Attributes:
        unsaved: The last step of a `fit` whose checkpoint this process cannot read, as when saving is off.
        has_curves: Whether it writes to TensorBoard.
    """

    def __init__(self, path: PathArg) -> None:
        self.path = storage.resolve(path)
        self.unsaved: Checkpoint | None = None
        self.has_curves = True
        self._default: _Default | None = None

    # Places.

    @property
    def config_file(self) -> Path:
        """The resolved YAML config, if the run came from one."""
        return self.path / "resolved.yaml"

    @property
    def export_dir(self) -> Path:
        """Where a config's exports go by default."""
        return self.path / "export"

    @property
    def validation_dir(self) -> Path:
        """Where the chief puts weights out for the evaluator."""
        return self.path / ".validation"

    def checkpoint_folder(self, step: int) -> Path:
        return self.path / format.folder_name(step)

    def child(self, *names: str) -> "Run":
        """Returns a run that is part of this one, such as a fold of an Ensemble."""
        return Run(self.path / "/".join(names))

    def with_children(self) -> list["Run"]:
        """Returns this run and, if it is an Ensemble's, those of its members and folds."""
        members = [name for name in storage.names_in(self.path) if name.partition("-")[0].isdecimal()]
        return [self, *(self.child(name, fold) for name in members for fold in storage.names_in(self.path / name))]

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Makes this process the folder's only trainer for the length of a block."""
        return storage.exclusive(self.path)

    def check_ownership(self) -> None:
        """Raises if the folder that this process has locked is no longer at `path`."""
        with self.reporting_faults():
            storage.check_ownership(self.path)

    def reporting_faults(self) -> contextlib.AbstractContextManager[None]:
        return failing_to(f"use the model_dir {self.path}")

    # Earlier runs.

    def previous_runs(self) -> list["Run"]:
        """Returns those that restarts have moved away, oldest first."""
        numbers = sorted(int(name) for name in storage.names_in(self.path / _PREVIOUS) if name.isdecimal())
        return [self.child(_PREVIOUS, str(number)) for number in numbers]

    def holds(self, path: Path) -> bool:
        """Tells whether a path is in this run's folder, and is not one of its earlier runs."""
        is_inside = storage.is_url(path) == storage.is_url(self.path) and path.is_relative_to(self.path)
        return is_inside and not path.is_relative_to(self.path / _PREVIOUS)

    def original_path(self) -> Path:
        """Returns where this folder was before restarts moved it, or a folder around it, to `previous`."""
        for folder in () if storage.is_url(self.path) else (self.path, *self.path.parents):
            home = folder.parent.parent
            is_numbered = folder.name.isdecimal() and folder.parent.name == _PREVIOUS
            if is_numbered and {"run.json", "sweep"} & set(storage.names_in(home)):
                return Run(home).original_path() / self.path.relative_to(folder)
        return self.path

    def unfinished_move(self, part: str = "") -> "Run | None":
        """Returns where this run was being moved to, if a kill cut that short. What is left here is then no run."""
        targets = self.previous_runs() if part else self.previous_runs()[-1:]
        return next((run for run in targets if (run.path / f"{_MOVING}{part}").exists()), None)

    def move_to_previous(self, names: re.Pattern[str] | None = None, part: str = "") -> Path:
        """Moves the run's own files to a new folder, and leaves exports and the user's files. Hold the lock first.

        The marker in that folder is the commit point: from then on, the next trainer finishes the move.
        A `part` is a subfolder with a lock of its own, as a sweep's is. Its files move in place of the run's.
        """
        marker = f"{_MOVING}{part}"
        if not (target := self.unfinished_move(part)):
            for run in self.previous_runs()[-1:]:
                storage.discard_draft(run.path / marker)  # A kill came before the commit point.
            last = max((int(run.path.name) for run in self.previous_runs() if storage.names_in(run.path)), default=0)
            target = self.child(_PREVIOUS, str(last + 1))
            target.path.mkdir(parents=True, exist_ok=True)
            storage.write_atomically(target.path / marker, (names.pattern if names else self._own_names()).encode())
        pattern = (target.path / marker).read_bytes().decode()
        old_place = self.child(part).path
        new_place = target.child(part).path
        new_place.mkdir(exist_ok=True)
        for name in storage.names_in(old_place):
            if re.fullmatch(pattern, name):
                storage.move(old_place / name, new_place / name)
        storage.sync(new_place)
        storage.sync(old_place)
        (target.path / marker).unlink()
        self.unsaved = None
        return new_place

    def _own_names(self) -> str:
        """Returns a pattern that matches what the run has written in its folder, other than exports."""
        own = [self.config_file.name] if self._config_is_ours() else []
        for name in storage.names_in(self.path):
            for folder, inside in _OWN_FOLDERS.items():
                held = storage.names_in(self.path / name) if re.fullmatch(folder, name) else []
                if any(re.fullmatch(inside, each) for each in held):
                    own.append(name)
        return "|".join([_OWN_FILES.pattern, *map(re.escape, own)])

    # The record.

    def record(self) -> Record:
        path = self._record_file
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["estimator_format"]) > FORMAT:
                raise format.too_new(path, f"format {version}", FORMAT)
            return Record(**format.known_fields(Record, upgrade("record", stored, version)))
        except FileNotFoundError:
            return Record()
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(
                f"{path} is damaged, or belongs to another program. "
                "Move it away: checkpoints hold all that a rerun needs."
            ) from None

    def update(self, **fields: Any) -> None:
        """Replaces some fields of the record. Writing what is there already changes no file."""
        with self.reporting_faults():
            before = vars(self.record())
            if json.dumps(before | fields) != json.dumps(before):  # As text, NaN equals NaN and a tuple a list.
                stored = {"estimator_format": FORMAT} | before | fields
                storage.write_atomically(self._record_file, json.dumps(stored, indent=1).encode())

    def keep_result(self, name: str, result: Any) -> None:
        self.update(results=self.record().results | {name: result})

    def keep_note(self, name: str, note: Any) -> None:
        self.update(notes=self.record().notes | {name: note})

    def keep_config(self, text: str) -> None:
        path = self.config_file
        if not self._config_is_ours():
            _log.warning("%s is not ours, so it stays as it is. Move it away to have the config kept there.", path)
        elif not path.exists() or path.read_bytes() != text.encode():
            storage.write_atomically(path, text.encode())

    def _config_is_ours(self) -> bool:
        return not self.config_file.exists() or self.config_file.read_bytes().startswith(CONFIG_HEADER.encode())

    def discard_drafts(self) -> None:
        """Removes what a kill left of a new record or config."""
        storage.discard_draft(self._record_file)
        storage.discard_draft(self.config_file)

    def outcome(self) -> Outcome | None:
        """Returns how the last `fit` ended, or None if it is still running or was killed."""
        ended = self.record().ended
        return Outcome.from_json(ended) if ended else None

    def setup(self, step: float = math.inf) -> Setup | None:
        """Returns how the run was set up when it took `step`, or else last. None if there is no run."""
        record = self.record()
        found = record.setup
        for _, manifest in self.manifests():
            if found and manifest.step < step:
                break
            found = manifest.sections["setup"]
        if found:
            return Setup.from_json(found)
        return None if record.seed is None else Setup(record.seed)

    @property
    def _record_file(self) -> Path:
        return self.path / "run.json"

    # Checkpoints and pins.

    def manifests(self) -> Iterator[tuple[Path, Manifest]]:
        """Yields the checkpoints whose manifest is sound, newest first."""
        return directory.manifests(self.path)

    def saved_step(self) -> int:
        """Returns the step of the newest checkpoint whose manifest is sound, or 0 if there is none."""
        return next((manifest.step for _, manifest in self.manifests()), 0)

    def latest(self) -> Path | None:
        """Returns the folder of the newest complete checkpoint."""
        return directory.latest_checkpoint(self.path)

    def pinned_steps(self, manifest: Manifest) -> dict[str, int]:
        """Returns the steps that a checkpoint pins, by name, as every reader must see them.

        If the run ended at this checkpoint, the record may pin it too, over the manifest's own pins. That is
        provisional: training that goes on withdraws it, so resuming and rotation look at the manifest alone.
        """
        ended = self.record().ended or {}
        provisional = ended.get("pins", ()) if ended.get("step") == manifest.step else ()
        return manifest.pins | dict.fromkeys(provisional, manifest.step)

    def pins(self) -> dict[str, Path]:
        """Returns the checkpoints that the latest one pins, such as `best`, by name."""
        for _, manifest in directory.complete(self.path):
            folders = {name: self.checkpoint_folder(step) for name, step in self.pinned_steps(manifest).items()}
            return {name: folder for name, folder in folders.items() if folder.exists()}
        return {}

    def best_pin(self) -> str | None:
        """Returns "best" if it is pinned, or else the pin of the only validator that has a name.

        A pin does not count once training has gone on without its validator, as it then says nothing of the run.
        """
        pins = [name for name in self.pins() if name.partition("_")[0] == "best"]
        for _, manifest in itertools.islice(self.manifests(), 1):
            steps = self.pinned_steps(manifest)
            unwatched = manifest.sections.get("progress", {}).get("unwatched_pins", ())
            pins = [name for name in pins if name not in unwatched or steps.get(name) == manifest.step]
        if "best" in pins:
            return "best"
        return pins[0] if len(pins) == 1 else None

    def read_latest(self, only: Parts = None) -> tuple[Checkpoint | None, list[Path]]:
        """Returns the newest checkpoint that verifies, on disk or `unsaved`, and the damaged ones after it."""
        saved, damaged = directory.read_newest(self.path, only)
        if self.unsaved and (not saved or self.unsaved.manifest.step > saved.manifest.step):
            return self.unsaved, damaged
        return saved, damaged

    def read(self, which: PathArg = "latest", only: Parts = None) -> Checkpoint | None:
        """Reads "latest", a pin such as "best", a checkpoint's folder, or the latest checkpoint of any model_dir.

        Only "latest" may be None, as before the first save.
        """
        if which == "latest":
            return self.read_latest(only)[0]
        if not (isinstance(which, str) and self._is_pin(which)):
            return directory.read_path(which, only)
        checkpoint, _ = directory.read_newest(self.path, only, lambda: self._stand_ins(which), f"{which} checkpoint")
        if checkpoint is None:
            pins = ", ".join(self.pins()) or "none; a ValidationMonitor pins the best"
            raise NotFittedError(f"No checkpoint in {self.path} is pinned as {which!r} (pins: {pins}).")
        return checkpoint

    def read_before(self, step: int) -> Checkpoint | None:
        """Reads the newest sound checkpoint that does not include `step`."""
        for folder, manifest in self.manifests():
            if manifest.step < step:
                with contextlib.suppress(format.Damaged):  # Or just rotated away by the live run.
                    return format.read(folder)
        return None

    def version(self, which: PathArg) -> list[Any]:
        """Returns a value that changes whenever `read(which)` may give other weights, without reading any."""
        found: list[Any] = [which, id(self.unsaved), next(self.manifests(), None)]
        if which != "latest":
            found.append(self.record().ended)  # Which may pin the last step.
            folder = storage.resolve(which)
            found.append(next(directory.manifests(folder), None))
            with contextlib.suppress(format.Damaged, OSError):
                found.append((folder, format.read_manifest(folder)))
        return found

    def default_weights(self) -> tuple[str, list[Any]]:
        """Returns the `best_pin` or else "latest", and its `version`.

        Every prediction asks, so nothing is parsed while the folder's names, its newest manifest and its record are
        the same. Their bytes are compared, since two writes may share a modification time.
        """
        known = self._default
        if known and not self.unsaved and known.holds_in(self.path):
            return known.weights
        names = storage.names_in(self.path)
        files = {}
        latest = self.latest()
        if latest and not self.unsaved and [latest] == directory.folders(self.path)[-1:]:  # No save is under way.
            with contextlib.suppress(FileNotFoundError):
                files = {path: path.read_bytes() for path in (latest / format.MANIFEST, self._record_file)}
        which = self.best_pin() or "latest"
        weights = which, self.version(which)
        self._default = _Default(weights, names, files) if files else None
        return weights

    def owns(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.path is None or checkpoint.path.parent == self.path

    def _is_pin(self, word: str) -> bool:
        is_no_path = word.isidentifier() and not storage.resolve(word).exists()
        return is_no_path or word == "best" or word in self.pins()

    def _stand_ins(self, pin: str) -> list[Path]:
        """Returns the folders that may serve for a pin, in order. The latest does if all that had it are damaged."""
        pinned = list(self._ever_pinned(pin))
        latest = self.latest()
        return [*pinned, latest] if pinned and latest and latest not in pinned else pinned

    def _ever_pinned(self, pin: str) -> Iterator[Path]:
        """Yields the folders that have had this pin, newest first. The older ones serve if the newest is damaged."""
        seen: set[int | None] = {None}
        for age, (_, manifest) in enumerate(self.manifests()):
            for pins in [self.pinned_steps(manifest), manifest.pins] if age == 0 else [manifest.pins]:
                if pins.get(pin) not in seen:
                    seen.add(pins[pin])
                    yield self.checkpoint_folder(pins[pin])

    # Curves.

    def open_tensorboard(self, resumed_step: int | None, *, provisional: bool = False) -> Logger:
        return (
            tensorboard.TensorBoard(self.path, resumed_step, provisional=provisional) if self.has_curves else Logger()
        )

    def open_logger(self, others: Sequence[Logger] = (), resumed_step: int | None = None) -> Logger:
        """Returns a logger that writes to TensorBoard, and to `others`. Training gives the step that it resumes."""
        own = self.open_tensorboard(resumed_step)
        if not others:
            return own
        from estimator.loggers.tee import Tee

        try:
            setup = self.setup()
            settings = setup.flat_settings() if setup else {}
            told = logging_to.Run(self._id(), self.path, settings, resumed_step, time.time(), self.saved_step)
        except (OSError, ValueError, CheckpointError) as error:
            _log.warning("The loggers are left out, as they need the file %s: %s", self.path / "run_id", error)
            return own
        return cast(Logger, Tee(own, others, told, lambda: self._status(resumed_step)))

    def clear_curves(self, name: str) -> None:
        """Deletes the points of one evaluation, such as "eval_one_pass"."""
        tensorboard.clear(self.path / name)

    def _id(self) -> str:
        """The id is on the disk before any logger hears of it, so no kill can give a run two."""
        path = self.path / "run_id"
        if not path.exists():
            if not storage.is_url(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            storage.write_atomically(path, f"{uuid.uuid4().hex}\n".encode())
        return uuid.UUID(path.read_bytes().decode().strip()).hex

    def _status(self, resumed_step: int | None) -> tuple[int, Status] | None:
        with contextlib.suppress(OSError, CheckpointError):
            if outcome := self.outcome():
                return outcome.step, _STATUSES.get(outcome.ending, "finished")
        return None if resumed_step is None else (resumed_step, "interrupted")  # As by a second Ctrl-C.
