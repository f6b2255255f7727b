"""Opens a model_dir's loggers: TensorBoard, and on the chief those of the RunConfig, with what they are told."""

import contextlib
import logging
import time
import uuid
from pathlib import Path
from typing import cast

from estimator import storage
from estimator.errors import CheckpointError
from estimator.loggers.base import Logger, Run, Status
from estimator.loggers.tee import Tee
from estimator.loggers.tensorboard import TensorBoard
from estimator.run.checkpoints import directory
from estimator.run.outcome import Ending, recorded_outcome
from estimator.run_config import RunConfig
from estimator.training.run_info import RunInfo

_ID_FILE = "run_id"
_OWNERS = {"the model": "model", "the input": "input", "RunConfig": "run_config"}
_STATUSES: dict[Ending, Status] = {
    Ending.INTERRUPTED: "interrupted",
    Ending.FAILED: "failed",
    Ending.DIVERGED: "failed",
}

_log = logging.getLogger(__name__)


def open_logger(
    model_dir: Path, config: RunConfig, resumed_step: int | None = None, info: RunInfo | None = None
) -> Logger:
    """Training gives the step that it continues from, and today's `info`. Others are told the last checkpoint's."""
    record = TensorBoard(model_dir, resumed_step)
    if not (config.loggers and config.is_chief):
        return record
    try:
        run = Run(_run_id(model_dir), model_dir, _settings(info or _saved_info(model_dir)), resumed_step, time.time())
    except (OSError, ValueError, CheckpointError) as error:
        _log.warning("The loggers are left out, as they need the file %s: %s", model_dir / _ID_FILE, error)
        return record
    return cast(Logger, Tee(record, config.loggers, run, lambda: _ending(run)))


def catch_up(model_dir: Path, config: RunConfig) -> None:
    """Lets the loggers of a run that has nothing to train send what an earlier process could not."""
    if config.loggers and config.is_chief and next(directory.manifests(model_dir), None):
        open_logger(model_dir, config).close()


def _run_id(model_dir: Path) -> str:
    """The id is on the disk before any logger hears of it, so no kill can give a run two."""
    if not (path := model_dir / _ID_FILE).exists():
        if not storage.is_url(model_dir):
            model_dir.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(path, f"{uuid.uuid4().hex}\n".encode())
    return uuid.UUID(path.read_bytes().decode().strip()).hex


def _saved_info(model_dir: Path) -> RunInfo | None:
    return next((RunInfo.from_sections(each.sections) for _, each in directory.manifests(model_dir)), None)


def _settings(info: RunInfo | None) -> dict[str, str]:
    if info is None:
        return {}
    return {"run_config.tf_random_seed": str(info.seed)} | {
        f"{_OWNERS.get(owner, owner)}.{name.replace('(type)', 'type')}": value
        for owner, settings in info.setup.items()
        for name, value in settings.items()
    }


def _ending(run: Run) -> tuple[int, Status] | None:
    with contextlib.suppress(OSError, CheckpointError):
        if outcome := recorded_outcome(run.model_dir):
            return outcome.step, _STATUSES.get(outcome.ending, "finished")
    return None if run.resumed_step is None else (run.resumed_step, "interrupted")  # As by a second Ctrl-C.
