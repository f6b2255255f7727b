"""Keeps the newest sound export of a folder loaded, and remembers what became of the others."""

import contextlib
import logging
import math
import os
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from estimator import storage
from estimator.errors import ConfigError, EstimatorError
from estimator.estimator import Estimator
from estimator.run.checkpoints import directory, format, saved_models
from estimator.serving.export import load_export
from estimator.serving.redaction import without_paths
from estimator.serving.servable import Servable

_REMEMBERED = 10
_RETRY_PAUSE = 10  # Times as long as the failed attempt took, so that retries cost predictions little.

_log = logging.getLogger(__name__)


class Answering(Protocol):
    """What the server needs of a loaded export."""

    metadata: dict[str, Any]

    def answer(self, method: str, body: bytes | bytearray, abandoned: threading.Event) -> dict[str, Any]: ...

    def answer_at_once(self, body: bytes | bytearray) -> dict[str, Any] | None:
        """Answers a predict request, unless that may take long."""


class _Refusal(NamedTuple):
    look: Any = None  # How the folder looked. One that is still being copied gets another try at once.
    problem: str | None = None
    retry_at: float = 0


class Versions:
    """An export's number is its version. `refresh` may run in one thread while others read the attributes.

    Attributes:
        current: The version that is served, and its Servable. A request reads this once, and so never sees a swap.
        ended: For the latest of the other versions, the reason why it could not be loaded, or "". Clients see it.
    """

    current: tuple[int, Answering]

    def __init__(self, export_dir: Path, model: Estimator | None) -> None:
        self._export_dir = export_dir
        self._model = model
        self.ended: dict[int, str] = {}
        self._refused: dict[Path, _Refusal] = {}
        self._served: tuple[Path, Any] | None = None
        errors = self.refresh()
        if self._served is None:
            if errors:
                raise errors[0]
            load_export(export_dir)  # It says why there is none.

    def refresh(self) -> list[Exception]:
        """Loads the newest export that it can, if that is not the present one. Returns why newer ones failed."""
        errors = []
        folders = [*directory.exports(self._export_dir), *saved_models.folders(self._export_dir)]
        folders = folders[::-1] or [self._export_dir]
        self._refused = {folder: refusal for folder, refusal in self._refused.items() if folder in folders}
        for folder in folders:
            look = _look(folder)
            if (folder, look) == self._served:
                break
            refusal = self._refused.get(folder, _Refusal())
            started = time.monotonic()
            is_whole = directory.is_committed(folder) or saved_models.is_saved_model(folder)
            if (refusal.look == look and started < refusal.retry_at) or not is_whole:
                continue
            version = int(number) if (number := folder.name.removeprefix("v")).isdecimal() else 1
            try:
                servable = self._load(folder)
            except Exception as error:  # Whatever it is, the last good export must stay in service.
                errors.append(error)
                problem = str(error) or type(error).__name__
                is_damaged = isinstance(error.__context__, format.Damaged)
                pause = math.inf if is_damaged else _RETRY_PAUSE * (time.monotonic() - started)
                self._refused[folder] = _Refusal(look, problem, started + pause)
                self._end(version, without_paths(problem.replace(f"{folder}{os.sep}", "").replace(str(folder), "it")))
                if problem != refusal.problem and (self._served or folder != folders[-1]):
                    _log.warning("Passing over %s: %s", folder.name, problem)
                continue
            before = self.current[0] if self._served else None
            self.current = (version, servable)
            self._served = (folder, look)
            if before:
                self._end(before, "")
            _log.info("Serving version %d, from %s.", version, folder)
            break
        return errors

    def _load(self, folder: Path) -> Answering:
        if not saved_models.is_saved_model(folder):
            return Servable(load_export(folder, model=self._model))
        if self._model is not None:
            raise ConfigError(f"{folder} is a SavedModel, which holds its own graph. Leave out --model.")
        try:
            from estimator.serving.saved_model import SavedModelServable
        except ImportError as error:
            raise ConfigError(f"{folder} is a SavedModel. {error}") from None
        return SavedModelServable(folder)

    def _end(self, version: int, problem: str) -> None:
        self.ended = dict(sorted((self.ended | {version: problem}).items())[-_REMEMBERED:])


def _look(folder: Path) -> list[Any]:
    with contextlib.suppress(OSError, EstimatorError):  # It may be rotated away at any moment.
        found = {name: (folder / name).stat() for name in storage.names_in(folder) if not name.startswith(".")}
        return [(name, each.st_size, getattr(each, "st_mtime", 0)) for name, each in found.items()]
    return []
