"""Makes a new model_dir that stands just before one step of a run, with that run's curves, pins and monitor state."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from estimator import storage
from estimator.errors import ConfigError, failing_to
from estimator.loggers import tensorboard
from estimator.run import curves, losses
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.record import RunRecord
from estimator.training.replay.replayer import checkpoint_before, recorded_run
from monitors import BaseMonitor, ExportMonitor
from monitors.session import Session


def copy_start(source: Path, target: Path, step: int) -> None:
    """Gives `target` the run as of its nearest checkpoint before `step`. After a kill it can be called again."""
    seed = recorded_run(source, step).seed
    record = RunRecord(target)
    origin = {"model_dir": storage.relative(source, target), "step": step}
    is_same_kind = storage.is_url(source) == storage.is_url(target)
    if is_same_kind and (target.is_relative_to(source) or source.is_relative_to(target)):
        raise ConfigError(f"--save-as needs a folder apart from the run's own, {source}.")
    with failing_to(f"make the model_dir {target}"):
        if record.read().get("forked_from") != origin and any(n[0] != "." for n in storage.names_in(target)):
            raise ConfigError(f"{target} already holds files. Give --save-as a new folder.")
        if "seed" in record.read():  # It is written last.
            return
        with storage.exclusive(target):
            record.update(forked_from=origin)
            for folder in directory.folders(target):
                format.delete(folder)
            if checkpoint := checkpoint_before(source, step):
                _copy_up_to(checkpoint, source, target)
            record.update(seed=seed)


def monitors_for(monitors: Sequence[BaseMonitor], step: int) -> list[BaseMonitor]:
    """Returns the monitors with which to train up to the step: none that exports, and one that saves for certain."""
    return [*(each for each in monitors if not isinstance(each, ExportMonitor)), _LastSave(step - 1)]


class _LastSave(BaseMonitor):
    _unlisted = True

    def __init__(self, step: int, /) -> None:
        super().__init__()
        self._step = step

    def post_step(self, step: int, session: Session) -> None:
        if step == self._step:
            session.request_checkpoint()


def _copy_up_to(checkpoint: Checkpoint, source: Path, target: Path) -> None:
    done = checkpoint.manifest.step
    for name in map(format.folder_name, set(checkpoint.manifest.pins.values()) - {done}):
        with contextlib.suppress(format.Damaged):  # It was rotated away once a better one was pinned.
            format.write(target / name, format.read(source / name))
    format.write(target / format.folder_name(done), checkpoint)
    losses.copy(source, target, done)
    for run in ["", *curves.evaluations(source)]:
        tensorboard.copy(source / run, target / run, done)
