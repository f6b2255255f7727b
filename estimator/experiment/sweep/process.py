"""A trial's process, as the sweep sees it. `trial.py` is the other end."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.distribute.launcher import shared_environment
from estimator.experiment.sweep import trial

LOG_NAME = "train.log"

# It imports from where this process does, which `python -m` would not.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {trial.__name__} import main; main(int(sys.argv[1]))"


class TrialProcess:
    """Starts on `job`, as one of `siblings` that share the machine. What it prints is added to the log in `folder`."""

    def __init__(self, folder: Path, job: dict[str, Any], siblings: int) -> None:
        self.log = folder / LOG_NAME
        folder.mkdir(parents=True, exist_ok=True)
        self._output = storage.draft_of(self.log) if storage.is_url(folder) else self.log
        if self._output != self.log and self.log.exists():
            self._output.write_bytes(self.log.read_bytes())
        self.connection, theirs = multiprocessing.Pipe()
        with theirs, self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=os.environ | shared_environment(siblings),
            )
        self._is_told_to_stop = False
        self.send(job)

    @property
    def status(self) -> int | None:
        """The exit status, which is negative for a kill and None until there is one."""
        return self._process.poll()

    def send(self, message: Any) -> None:
        trial.send(self.connection, message)

    def receive(self) -> dict[str, Any] | None:
        """Returns the next message, if one is waiting."""
        try:
            return json.loads(self.connection.recv_bytes()) if self.connection.poll() else None
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.05)  # A closed connection is always ready, and the caller would spin.
            return None

    def stop(self) -> None:
        """Asks it to save and exit. SIGINT would not do: after the terminal's own, it would be a second Ctrl-C."""
        if not self._is_told_to_stop:
            self._is_told_to_stop = True
            self._process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        """Kills the process if it still runs."""
        self._process.kill()
        self._process.wait()
        self.connection.close()
        if self._output != self.log:
            storage.publish(self._output, self.log)
