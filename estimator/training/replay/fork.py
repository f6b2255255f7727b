"""Makes a new model_dir that stands just before one step of a run, with that run's curves, pins and monitor state."""

import contextlib
from collections.abc import Sequence

from estimator import storage
from estimator.errors import ConfigError, failing_to
from estimator.run import Run, curves
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint
from estimator.training.replay.replayer import recorded_setup
from monitors import BaseMonitor
from monitors.export import exporters
from monitors.session import Session

_ORIGIN = "forked_from"


def copy_start(source: Run, target: Run, step: int) -> None:
    """Gives `target` the run as of its nearest checkpoint before `step`. After a kill it can be called again."""
    seed = recorded_setup(source, step).seed
    origin = {"model_dir": storage.relative(source.path, target.path), "step": step}
    is_same_kind = storage.is_url(source.path) == storage.is_url(target.path)
    if is_same_kind and (target.path.is_relative_to(source.path) or source.path.is_relative_to(target.path)):
        raise ConfigError(f"--save-as needs a folder apart from the run's own, {source.path}.")

    with failing_to(f"make the model_dir {target.path}"):
        record = target.record()
        if record.notes.get(_ORIGIN) != origin and any(name[0] != "." for name in storage.names_in(target.path)):
            raise ConfigError(f"{target.path} already holds files. Give --save-as a new folder.")
        if record.seed is not None:  # It is written last.
            return
        with target.locked():
            target.keep_note(_ORIGIN, origin)
            for folder in directory.folders(target.path):
                format.delete(folder)
            if checkpoint := source.read_before(step):
                _copy_up_to(checkpoint, source, target)
            target.update(seed=seed)


def monitors_for(monitors: Sequence[BaseMonitor], step: int) -> list[BaseMonitor]:
    """Returns the monitors with which to train up to the step: none that exports, and one that saves for certain."""
    return [*(each for each in monitors if each not in exporters(monitors)), _LastSave(step - 1)]


class _LastSave(BaseMonitor):
    is_passive = True

    def __init__(self, step: int) -> None:
        super().__init__()
        self._step = step

    def post_step(self, step: int, session: Session) -> None:
        if step == self._step:
            session.request_checkpoint()


def _copy_up_to(checkpoint: Checkpoint, source: Run, target: Run) -> None:
    done = checkpoint.manifest.step
    for step in set(checkpoint.manifest.pins.values()) - {done}:
        with contextlib.suppress(format.Damaged):  # It was rotated away once a better one was pinned.
            format.write(target.checkpoint_folder(step), format.read(source.checkpoint_folder(step)))
    format.write(target.checkpoint_folder(done), checkpoint)
    curves.copy(source, target, done)
