"""What a `fit` writes to its Run, under the folder's lock: the record, checkpoints, losses and curves."""

import contextlib
import copy
import functools
import logging
import secrets
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from estimator.loggers import Logger, tensorboard
from estimator.optimizers.gradients import is_finite
from estimator.run.checkpoints import format, large_arrays, retention
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.checkpoints.writer import Writer
from estimator.run.folder import Run
from estimator.run.losses import LossRecorder
from estimator.run.outcome import Outcome
from estimator.run.resumes import ResumeCheck
from estimator.run.setup import Setup
from monitors import NanLossDuringTrainingError
from monitors.announcing import announce

_log = logging.getLogger(__name__)
_last_saves: dict[Path, threading.Thread] = {}  # Those that have outlived their `fit`. The next one waits for them.


class Recorder:
    """A context manager. Every worker has one, but only the chief's takes the lock and writes.

    Until `take_over`, it changes no file, so a run that is refused leaves the folder as it found it.

    Args:
        writer: Commits the checkpoints. Of a sharded model, each worker's writes its own slices.
        config_text: The YAML that the run comes from, if any.
    """

    def __init__(
        self, run: Run, writer: Writer, loggers: Sequence[Logger], config_text: str | None, *, is_chief: bool
    ) -> None:
        self.run = run
        self.writer = writer
        self.is_taken_over = False
        self.goal: list[int] | None = None  # See Record.
        self._loggers = loggers
        self._config_text = config_text
        self._is_chief = is_chief
        self._damaged: list[Path] = []
        self._on_move: Callable[[Path], None] | None = None
        self._deferred = _DeferredLogger()
        self.logger = cast(Logger, self._deferred)

    def __enter__(self) -> "Recorder":
        with self.run.reporting_faults(), contextlib.ExitStack() as held:
            if self._is_chief:
                self._wait_for_last_save()
                held.enter_context(self.run.locked())
                if self.run.unfinished_move():
                    self.run.move_to_previous()
            self.writer.check_storage()
            self.held = held.pop_all()  # What stays open for as long as a save in flight may need it.
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is None and not self.is_taken_over:
            self.held.callback(self._let_loggers_catch_up)
        self.held.callback(self.writer.close)
        if kind is KeyboardInterrupt and self.writer.busy:
            # A second Ctrl-C waits for nothing. If the process lives on, the save ends and then frees the lock.
            last_save = _last_saves[self.run.path] = threading.Thread(target=self.held.close, daemon=True)
            last_save.start()
        else:
            self.held.close()

    def read_latest(self) -> Checkpoint | None:
        """Returns None on all but the chief."""
        if not self._is_chief:
            return None
        with self.run.reporting_faults():
            checkpoint, self._damaged = self.run.read_latest()
        return checkpoint

    def find_lost(self, pins: Mapping[str, int]) -> list[str]:
        """Returns the pins whose checkpoint is gone or damaged. The first write sets a damaged one aside."""
        lost = []
        for name, step in pins.items() if self._is_chief else ():
            folder = self.run.checkpoint_folder(step)
            try:
                with self.run.reporting_faults():
                    format.read(folder)
            except format.Damaged:
                lost.append(name)
                if folder.exists() and folder not in self._damaged:
                    self._damaged.append(folder)
        return lost

    def choose_seed(self, given: int | None, checkpoint: Checkpoint | None) -> int:
        """Returns the given seed, or else the one that the run has used so far, or else a new one."""
        if given is not None or not self._is_chief:
            return given or 0
        with self.run.reporting_faults():
            earlier = Setup.of(checkpoint).seed if checkpoint else self.run.record().seed
        return secrets.randbits(31) if earlier is None else earlier

    def unfinished_goal(self, steps: int | None) -> int | None:
        """Returns the step at which the last `fit` was to end, if it had these `steps` and did not get to its end."""
        if steps is None or not self._is_chief:
            return None
        with self.run.reporting_faults():
            goal = self.run.record().goal
            outcome = self.run.outcome()
        is_unfinished = not outcome or outcome.is_cut_short or outcome.diverged
        return goal[1] if goal and goal[0] == steps and is_unfinished else None

    def replace_run(self, on_move: Callable[[Path], None]) -> None:
        """Has the first write move the run that is here to `previous`, and tell `on_move` where."""
        self._on_move = on_move
        self._damaged = []

    def open_losses(self, resumed_step: int, *, is_looping: bool = False) -> LossRecorder:
        """A program that `is_looping` over `fit` goes on where its last call ended, which is no resume."""
        self._resumed_step = resumed_step
        self._is_looping = is_looping
        self.losses = self.held.enter_context(contextlib.closing(LossRecorder(self.run.path, resumed_step)))
        if self._config_text:
            self.logger.text(resumed_step + 1, "config", self._config_text)
        return self.losses

    def take_over(self, setup: Setup) -> None:
        """Starts to write: sets damaged checkpoints aside, clears what a kill left, and withdraws the last ending."""
        if self.is_taken_over:
            return
        self.is_taken_over = True
        if self._on_move:
            self.run.unsaved = None
        if not self._is_chief:
            return
        self._move_old_run()
        with self.run.reporting_faults():
            check = None if self._is_looping else ResumeCheck(self.run, self._resumed_step, setup)
        self.losses.open(check)  # First, so that no kill leaves the old losses under the new setup.
        restarts = {"restarts": check.entries()} if check else {}
        self.run.update(seed=setup.seed, setup=setup.to_json(), goal=self.goal, ended=None, results={}, **restarts)
        with self.run.reporting_faults():
            tensorboard.withdraw_provisional(self.run.path)
            if not self._is_looping:
                tensorboard.withdraw_after(self.run.path, self._resumed_step)
            for folder in self._damaged:
                retention.set_aside(folder)
            self.writer.tidy()
            if self._config_text:
                self.run.keep_config(self._config_text)
        logger = self.run.open_logger(self._loggers, self._resumed_step)
        self._deferred.release(self.held.enter_context(contextlib.closing(logger)))

    def finish_interrupted(self) -> None:
        """For a run with nothing to train: completes only what a kill left half done."""
        if self._is_chief:
            self._move_old_run()
            with self.run.reporting_faults():
                self.run.discard_drafts()
                self.writer.finish_interrupted()
                if self._config_text and self.run.saved_step() and not self.run.config_file.exists():
                    self.run.keep_config(self._config_text)

    def save(self, checkpoint: Checkpoint, trainable: Collection[str]) -> None:
        """Returns once the arrays are copied. They are committed in the background, if the `trainable` are finite."""
        self.writer.save(checkpoint, functools.partial(self._before_commit, trainable))

    def provisional_logger(self, step: int) -> contextlib.AbstractContextManager[Logger]:
        """What this one logs is withdrawn by the next `take_over`, which only TensorBoard's files allow."""
        return contextlib.closing(self.run.open_tensorboard(step, provisional=True))

    def end(self, outcome: Outcome, closing: Mapping[str, Any]) -> None:
        if self._is_chief:
            self.logger.sync()
            self.run.update(ended=outcome.to_json() | dict(closing), results={})

    def _wait_for_last_save(self) -> None:
        last_save = _last_saves.get(self.run.path)
        if last_save and last_save.is_alive():
            announce(_log, "Waiting for the save that the last fit was making when it was interrupted.")
            last_save.join()

    def _move_old_run(self) -> None:
        if self._on_move:
            with self.run.reporting_faults():
                self._on_move(self.run.move_to_previous())
            self._on_move = None

    def _before_commit(self, trainable: Collection[str], checkpoint: Checkpoint) -> None:
        parts = [part.arrays for name, part in checkpoint.parts.items() if name.startswith(format.VARIABLES)]
        for name, array in ((name, arrays[name]) for name in trainable for arrays in parts if name in arrays):
            if not all(map(is_finite, large_arrays.blocks(array))):
                detail = f"variable {name!r} is not finite, so no checkpoint was written"
                raise NanLossDuringTrainingError(checkpoint.manifest.step, detail)
        if self._is_chief:
            self.losses.sync()
            self.logger.sync()  # A rerun never rewrites the curves up to a checkpoint, so they must outlive it.

    def _let_loggers_catch_up(self) -> None:
        """They may have missed what an earlier process could not send."""
        if self._is_chief and self._loggers and self.run.saved_step():
            self.run.open_logger(self._loggers).close()


class _DeferredLogger:
    """Stands for a Logger, and keeps what is logged until `release` gives it the real one."""

    def __init__(self) -> None:
        self._logger: Logger | None = None
        self._calls: list[tuple[str, tuple[Any, ...]]] = []

    def release(self, logger: Logger) -> None:
        self._logger = logger
        while self._calls:
            method, arguments = self._calls.pop(0)
            getattr(logger, method)(*arguments)

    def __getattr__(self, method: str) -> Callable[..., None]:
        if self._logger:
            return getattr(self._logger, method)
        return lambda *arguments: self._calls.append((method, copy.deepcopy(arguments)))
