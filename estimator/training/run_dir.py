"""The model_dir of a `fit`: its lock, its run.json, and the writers of checkpoints and curves."""

import contextlib
import secrets
import threading
from pathlib import Path
from typing import Any, cast

from estimator import loggers, storage
from estimator.errors import failing_to
from estimator.loggers import tensorboard
from estimator.loggers.held_back import HeldBack
from estimator.run import heartbeat
from estimator.run.checkpoints import directory, retention
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.checkpoints.shard_writer import ShardWriter
from estimator.run.checkpoints.writer import Writer
from estimator.run.losses import LossRecorder
from estimator.run.record import RunRecord
from estimator.run_config import RunConfig, cluster_of
from estimator.training import tracking
from estimator.training.run_info import RunInfo


class RunDirectory:
    """A context manager. Every worker has one, but only the chief's takes the lock and writes.

    If the model `is_sharded`, the others write their slices of each checkpoint.

    Until `take_over`, it changes no file, so a run that is refused leaves the folder as it found it.
    """

    def __init__(self, path: Path, config: RunConfig, *, is_sharded: bool = False) -> None:
        self._path = path
        self._config = config
        self._record = RunRecord(path)
        self._damaged: list[Path] = []
        self._logger: HeldBack | None = None
        self._is_sharded = is_sharded
        self.is_taken_over = False

    def __enter__(self) -> "RunDirectory":
        config = self._config
        with self._reporting(), contextlib.ExitStack() as held:
            if config.is_chief:
                held.enter_context(storage.exclusive(self._path))
                if config.cluster_spec or config.evaluation_master:
                    held.enter_context(heartbeat.beating(self._path, config.cluster_timeout_secs))
            self.writer = self._shard_writer() if self._is_sharded else Writer(self._path, config.keep_checkpoint_max)
            self._held = held.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is None and not self.is_taken_over:  # There was nothing to train.
            self._held.callback(tracking.catch_up, self._path, self._config)
        self._held.callback(self.writer.close)
        if kind is KeyboardInterrupt and self.writer.busy:
            # A second Ctrl-C waits for nothing. If the process lives on, the save ends and then frees the lock.
            threading.Thread(target=self._held.close, daemon=True).start()
        else:
            self._held.close()

    def read_newest(self) -> Checkpoint | None:
        with self._reporting():
            checkpoint, self._damaged = directory.read_newest(self._path)
        return checkpoint

    def take_over(self, info: RunInfo) -> None:
        """Starts to write: sets damaged checkpoints aside, clears what a kill left, and withdraws the last ending."""
        if self.is_taken_over:
            return
        self.is_taken_over = True
        if self._config.is_chief:
            self.record(seed=info.seed, ended=None, **info.to_record())
            with self._reporting():
                tensorboard.withdraw_provisional(self._path)
                for folder in self._damaged:
                    retention.set_aside(folder)
                self.writer.tidy()
            self.losses.open()
            if self._logger:
                self._logger.release()

    def finish_interrupted(self) -> None:
        """For a run with nothing to train: completes only what a kill left half done."""
        if self._config.is_chief:
            with self._reporting():
                self._record.discard_draft()
                self.writer.finish_interrupted()

    def choose_seed(self, checkpoint: Checkpoint | None) -> int:
        """Returns the config's seed, or else the one that the run has used so far, or else a new one."""
        with self._reporting():
            earlier = RunInfo.of(checkpoint).seed if checkpoint else self._record.read().get("seed")
        return next(seed for seed in (self._config.tf_random_seed, earlier, secrets.randbits(31)) if seed is not None)

    def open_logger(self, resumed_step: int, info: RunInfo) -> loggers.Logger:
        """The logger, and `losses` with it, stay open for as long as a save in flight may need them."""
        self.losses = self._held.enter_context(contextlib.closing(LossRecorder(self._path, resumed_step)))
        self._logger = HeldBack(lambda: tracking.open_logger(self._path, self._config, resumed_step, info))
        return cast(loggers.Logger, self._held.enter_context(contextlib.closing(self._logger)))

    def open_provisional_logger(self, step: int) -> loggers.Logger:
        """What this one logs is withdrawn by the next `take_over`, which only TensorBoard's files allow."""
        return tensorboard.TensorBoard(self._path, step, provisional=True)

    def recorded_ending(self) -> dict[str, Any]:
        with self._reporting():
            return self._record.read().get("ended") or {}

    def record(self, **fields: Any) -> None:
        if self._config.is_chief:
            with self._reporting():
                self._record.update(**fields)

    def _shard_writer(self) -> Writer:
        from estimator.distribute.group import Group  # It brings torch.

        group = Group.of(cluster_of(self._config))
        writer = ShardWriter(self._path, self._config.keep_checkpoint_max, group.rank, group.background_gather())
        writer.check_storage()
        return writer

    def _reporting(self) -> contextlib.AbstractContextManager[None]:
        return failing_to(f"use the model_dir {self._path}")
