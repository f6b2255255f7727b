"""Runs a command and kills it. All is observed from outside, in the model_dir, so the command needs no change."""

import contextlib
import dataclasses
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import filelock

from estimator import storage
from estimator.crashtest.comparing import differences, result_of, runs_in
from estimator.errors import ConfigError, EstimatorError, check_count
from estimator.run import Run
from estimator.run.checkpoints import directory, format
from estimator.storage import PathArg

PLACEHOLDER = "{model_dir}"
VALIDATING = ".validating"  # A kill counts as "validation" if the command has this file in its model_dir.

_BUILT_IN = (sys.executable, "-m", "estimator.crashtest.case", PLACEHOLDER)
_KILLS_PER_RUN = 10
_RESTORE_KILL_RATE = 0.15
_POLL_SECS = 0.001
_STORE_POLL_SECS = 0.05

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Report:
    """The test passed if `differences` is empty. `kills` counts the kills by what they cut short."""

    last_step: int
    pins: dict[str, int]
    runs: int = 0
    kills: Counter[str] = dataclasses.field(default_factory=Counter)
    differences: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        ending = ", ".join(f"{name} step {step}" for name, step in {"last": self.last_step, **self.pins}.items())
        phases = ", ".join(f"{phase} {count}" for phase, count in self.kills.most_common())
        verdict = self.differences or [f"Every run ended as the unbroken one did: {ending}."]
        return "\n".join([f"Kills: {self.kills.total()} ({phases}). Runs: {self.runs}.", *verdict])


def crash_test(
    folder: PathArg,
    command: Sequence[PathArg] | None = None,
    *,
    kills: int = 20,
    seed: int = 0,
    env: Mapping[str, str] | None = None,
    timed_tags: Collection[str] = (),
) -> Report:
    """Runs `command` unbroken, then again with SIGKILLs and restarts until `kills` have landed inside `fit`.

    Args:
        folder: A new or empty folder, or a URL, for the model_dirs (`unbroken`, `broken-1`, ...) and their logs.
        command: Its arguments, with `{model_dir}` where the model_dir goes. The default is the built-in case. A kill
            takes its whole process group, so it may be a launcher of workers.
        seed: Seeds the times of the kills. Which instruction each one hits also depends on the machine.
        env: Added to the command's environment.
        timed_tags: Curves whose values depend on the clock, like `global_step/sec`. Only their steps are compared.
    """
    if not hasattr(os, "killpg"):
        raise ConfigError("The crash test kills process groups, which Windows does not have. Run it under WSL.")
    root = storage.resolve(folder)
    argv = [str(word) for word in command or _BUILT_IN]
    if not any(PLACEHOLDER in word for word in argv):
        raise ConfigError(f"The command must say {PLACEHOLDER} where its model_dir goes, but it is: {' '.join(argv)}")
    check_count("kills", kills)
    if storage.names_in(root):
        raise ConfigError(f"{root} is not empty. Give the crash test a new folder.")
    timed = {"global_step/sec", *timed_tags}

    unbroken = _Run(argv, root / "unbroken", env)
    restore_secs, training_secs = unbroken.measure()
    expected = result_of(unbroken.model_dir, timed)
    report = Report(expected["the last step"], expected["the best step"])
    rng = random.Random(seed)
    misses = 0

    while (left := kills - report.kills.total()) > 0:
        report.runs += 1
        run = _Run(argv, root / f"broken-{report.runs}", env)
        Run(run.model_dir).update(seed=Run(unbroken.model_dir).record().seed)  # In case it was drawn.
        for moment in sorted(rng.random() for _ in range(min(left, _KILLS_PER_RUN))):
            in_restore = rng.random() < _RESTORE_KILL_RATE
            fraction = rng.random()
            ahead = max(moment - run.saved_step() / report.last_step, fraction / (4 * _KILLS_PER_RUN))
            if in_restore and run.saved_step():
                phase = run.kill(fraction * restore_secs, after_writing=False)
            else:
                phase = run.kill(ahead * training_secs, after_writing=True)
            if phase is None:
                break
            report.kills[phase] += 1
        run.finish()
        found = differences(expected, result_of(run.model_dir, timed))
        report.differences += [f"{run.model_dir.name} differs in {name}." for name in found]
        _log.info("Run %d %s; %d kills so far.", report.runs, "differs" if found else "agrees", report.kills.total())
        misses = misses + 1 if kills - report.kills.total() == left else 0
        if misses == 10:
            raise ConfigError("The command finishes training before a kill can land. Give it more steps.")
    return report


class _Run:
    """One model_dir, and the processes that train in it one after another."""

    def __init__(self, argv: Sequence[str], model_dir: Path, env: Mapping[str, str] | None) -> None:
        self.model_dir = model_dir
        self._log = model_dir.with_name(f"{model_dir.name}.log")
        self._output = b""  # Of all its processes so far.
        self._poll_secs = _STORE_POLL_SECS if storage.is_url(model_dir) else _POLL_SECS
        self._argv = [word.replace(PLACEHOLDER, str(model_dir)) for word in argv]
        self._env = {**os.environ, **(env or {})}
        self._written_at_start: set[str] = set()
        self._leases_at_start: set[str] = set()
        model_dir.mkdir(parents=True)

    def saved_step(self) -> int:
        """Until an Ensemble saves, this is the sum over its runs."""
        return Run(self.model_dir).saved_step() or sum(Run(each).saved_step() for each in runs_in(self.model_dir))

    def measure(self) -> tuple[float, float]:
        """Runs to the end. Returns the seconds from entering `fit` to its first write, and from there to its end."""
        with self._start() as process:
            stages = (self._has_entered_fit, self._has_written, self._has_ended)
            entered, written, ended = (self._wait_until(stage, process) for stage in stages)
            process.wait()
        self._check(process.returncode)
        if not Run(self.model_dir).saved_step():
            raise ConfigError(f"The command left no checkpoint in {self.model_dir}. Does it train there, and save?")
        return written - entered, ended - written

    def finish(self) -> None:
        with self._start() as process:
            process.wait()
        self._check(process.returncode)

    def kill(self, delay: float, *, after_writing: bool) -> str | None:
        """Kills a new process `delay` after it enters `fit`, or first writes. Returns the phase, or None if late."""
        with self._start() as process:
            entered = self._wait_until(self._has_entered_fit, process)
            deadline = (self._wait_until(self._has_written, process) if after_writing else entered) + delay
            try:
                status = process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                status = 0
        self._check(status)
        self._wait_for_lock()
        return self._phase() if process.returncode == -signal.SIGKILL and not self._has_ended() else None

    @contextlib.contextmanager
    def _start(self) -> Iterator["subprocess.Popen[bytes]"]:
        for name in (storage.LOCK, VALIDATING):  # The lock file reappears when the new process enters `fit`.
            if (self.model_dir / name).is_file():
                (self.model_dir / name).unlink()
        self._written_at_start, self._leases_at_start = self._written(), self._leases()
        with tempfile.TemporaryFile() as out:
            process = subprocess.Popen(
                self._argv, env=self._env, stdin=subprocess.DEVNULL, stdout=out, stderr=out, start_new_session=True
            )
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                out.seek(0)
                self._output += out.read()
                self._log.write_bytes(self._output)

    def _check(self, status: int) -> None:
        if status:
            tail = "\n".join(self._output.decode(errors="replace").splitlines()[-20:])
            raise EstimatorError(f"The command exited with status {status}. Its log, {self._log}, ends:\n{tail}")

    def _wait_until(self, condition: Callable[[], bool], process: "subprocess.Popen[bytes]") -> float:
        """Returns the time at which the condition held or the process had exited."""
        while not condition() and process.poll() is None:
            time.sleep(self._poll_secs)
        return time.monotonic()

    def _wait_for_lock(self) -> None:
        """A launcher's workers may be in other process groups, as with `--workers`, and so outlive it a little."""
        if not storage.is_url(self.model_dir):
            with contextlib.suppress(OSError), (self.model_dir / storage.LOCK).open("r+b") as lock:
                filelock.lock_descriptor(lock.fileno(), blocking=True)

    def _written(self) -> set[str]:
        signs = ("events.", "ckpt-", VALIDATING)
        runs = runs_in(self.model_dir)
        return {f"{run}/{name}" for run in runs for name in storage.names_in(run) if name.startswith(signs)}

    def _leases(self) -> set[str]:
        """Where there are no locks, each trainer adds files to the folder of the lease."""
        return {name for each in (storage.LOCK, storage.LEASE) for name in storage.names_in(self.model_dir / each)}

    def _has_entered_fit(self) -> bool:
        return (self.model_dir / storage.LOCK).is_file() or bool(self._leases() - self._leases_at_start)

    def _has_written(self) -> bool:
        return bool(self._written() - self._written_at_start)

    def _has_ended(self) -> bool:
        return bool(Run(self.model_dir).record().ended)

    def _phase(self) -> str:
        """Infers from the files that a kill left what it interrupted. A background save counts before the step."""
        if not self._has_written():
            return "restore"
        for folder in (each for run in runs_in(self.model_dir) for each in directory.folders(run)):
            if not directory.is_committed(folder) or (folder / format.MARKER).exists():
                return "rotation" if folder.name < format.folder_name(Run(folder.parent).saved_step()) else "save"
        return "validation" if (self.model_dir / VALIDATING).exists() else "step"
