"""A trial's process: `TrialProcess` is the sweep's handle on it, and `main` trains in it like `estimator train`.

The two exchange JSON. The sweep sends the job, and answers each {"curve"} with whether to prune. The last message is
{"result"}, {"problem"}, or {"edits"} if the data or code is not the sweep's. A process that is interrupted or
killed sends none.
"""

import contextlib
import dataclasses
import json
import logging
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.config import Config, names
from estimator.config.document import Node
from estimator.distribute.launcher import end_with_launcher, shared_environment
from estimator.errors import EstimatorError, out_of_memory
from estimator.experiment import Experiment
from estimator.run import Setup
from estimator.run.setup.changes import WARM_START
from estimator.search.sweep import setups
from estimator.storage import scratch
from monitors import BaseMonitor, NanLossDuringTrainingError
from monitors.errors import SettingError
from monitors.export import exporters
from monitors.session import BOOKKEEPING
from monitors.terminal import printable
from monitors.validation import read_metric

LOG_NAME = "train.log"

# Unlike `python -m`, this gives the child the parent's sys.path.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(int(sys.argv[1]))"


class TrialProcess:
    """Starts `job` in one of `parallel` processes that share the cores. Its output is appended to a log in `folder`."""

    def __init__(self, folder: Path, job: dict[str, Any], parallel: int) -> None:
        self.log = folder / LOG_NAME
        folder.mkdir(parents=True, exist_ok=True)
        self._output = self.log
        self._cleanup = contextlib.ExitStack()
        if storage.is_url(folder):
            self._output = self._cleanup.enter_context(scratch.folder(folder.name)) / LOG_NAME
            if self.log.exists():
                self._output.write_bytes(self.log.read_bytes())
        self.connection, child_end = multiprocessing.Pipe()
        with child_end, storage.open_to_append(self._output) as output:
            command = [sys.executable, "-u", "-c", _PROGRAM, str(child_end.fileno()), *sys.path]
            env = os.environ | shared_environment(parallel)
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, pass_fds=[child_end.fileno()], env=env
            )
        self._stop_requested = False
        self.send(job)

    def poll(self) -> int | None:
        """Returns the exit status, which is negative for a kill, or None while it runs."""
        return self._process.poll()

    def send(self, message: Any) -> None:
        _send(self.connection, message)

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
        if not self._stop_requested:
            self._stop_requested = True
            self._process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        """Kills the process if it still runs."""
        self._process.kill()
        self._process.wait()
        self.connection.close()
        with self._cleanup:
            if self._output != self.log:
                storage.publish(self._output, self.log)


class Pruning(BaseMonitor):
    """Collects `metric` from the evaluations called `name`, and stops training once `should_prune(curve)` says so.

    The curve is saved in checkpoints, so a resumed trial is judged on its steps before the restart too.
    """

    is_passive = True  # The sweep adds it, so it is no part of the trial's setup.

    def __init__(self, metric: str, name: str | None, should_prune: Callable[[list[list[Any]]], bool]) -> None:
        super().__init__()
        self.metric = metric
        self.name = name
        self.curve: list[list[Any]] = []
        self._should_prune = should_prune

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> bool:
        if name != self.name:
            return False
        self.curve.append([step, read_metric(self, metrics, self.metric)])
        self.stop_reason = "pruned by the sweep"
        return self._should_prune(self.curve) and step != self._max_steps  # Pruning at the end saves nothing.

    def state_dict(self) -> dict[str, Any]:
        return {"curve": self.curve}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.curve = list(state["curve"])


def main(descriptor: int) -> None:
    end_with_launcher()
    logging.basicConfig(format="%(message)s")
    for name in ("estimator", "monitors"):
        logging.getLogger(name).setLevel(logging.INFO)
    sweep = Connection(descriptor)
    job = _receive(sweep)
    try:
        experiment = Config(job["config"]).experiment()
        experiment.estimator.defaults_of_parent = job["defaults"]
        edits = _edits_since(Setup.from_json(job["setup"]), experiment) if "setup" in job else []
        message: dict[str, Any] = {"edits": edits} if edits else {"result": _train(experiment, job["metric"], sweep)}
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception as error:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        is_explained = isinstance(error, EstimatorError | SettingError)
        message = {"problem": str(error) if is_explained else _describe_failure(error)}
    _send(sweep, message)


def _edits_since(expected: Setup, experiment: Experiment) -> list[str]:
    """This process has read the data and the code anew, perhaps hours after the sweep's did."""
    found = setups.with_model(setups.of_inputs(experiment, calls_functions=False), experiment.estimator, expected)
    edits = setups.edits(dataclasses.replace(expected, is_partial=True), found)
    return [
        str(each)
        for each in edits
        if each.kind != "setting" or each.owner == setups.SCORED_ROWS or WARM_START in each.key
    ]


def _describe_failure(error: Exception) -> str:
    return out_of_memory(error) if isinstance(error, MemoryError) else names.describe_failure(error)


def _send(connection: Connection, message: Any) -> None:
    with contextlib.suppress(ConnectionError):  # The other end has died, which this one will soon learn.
        connection.send_bytes(json.dumps(message, default=_encode_node).encode())


def _receive(sweep: Connection) -> Any:
    try:
        return json.loads(sweep.recv_bytes(), object_hook=_decode_node)
    except (EOFError, ConnectionError):
        raise SystemExit("The sweep's process has ended, and so does this trial's.") from None


def _encode_node(node: Node) -> dict[str, Any]:
    return {"<node>": [node.value, node.keys, node.where, str(node.folder), node.quoted]}


def _decode_node(fields: dict[str, Any]) -> Any:
    if "<node>" not in fields:
        return fields
    value, keys, where, folder, quoted = fields["<node>"]
    return Node(value, tuple(keys), where, Path(folder), quoted)


def _train(experiment: Experiment, metric: str, sweep: Connection) -> dict[str, Any]:
    """Trains, and returns the fields of the trial's record. On a finished trial it returns the same again."""

    def should_prune(curve: list[list[Any]]) -> bool:
        _send(sweep, {"curve": curve})
        return bool(_receive(sweep))

    experiment.export_dir = None  # All trials would share the folder.
    for exporter in exporters(experiment.train_monitors):
        experiment.train_monitors.remove(exporter)
    validator = setups.validator_of(experiment)
    monitor = Pruning(metric, validator.name if validator else None, should_prune)
    try:
        if validator:  # Then eval.input is a test set, and must not influence the ranking.
            experiment.train_monitors.append(monitor)
            experiment.train()
            metrics = validator.best_metrics or {}
        else:
            metrics = dict(experiment.run().scores)
            experiment.mark_as_validation()
    except NanLossDuringTrainingError as error:
        logging.getLogger(__name__).error("%s", error)
        return {"state": "diverged", "curve": monitor.curve}

    outcome = experiment.estimator.outcome
    assert outcome is not None
    if not (outcome.diverged or metrics or monitor.curve):
        raise EstimatorError(f"Training ended at step {outcome.step}, before the first validation could give a score.")
    if metrics and metric not in metrics:
        raise EstimatorError(f"The sweep's metric is {metric!r}, but the evaluation gives: {', '.join(metrics)}.")
    if outcome.diverged or not math.isfinite(metrics.get(metric, math.nan)):
        return {"state": "diverged", "curve": monitor.curve}
    numbers = {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}
    return {
        "state": "pruned" if outcome.stopped_by == (monitor.state_key,) else "completed",
        "step": int(numbers.get("global_step", outcome.step)),
        "metrics": {name: numbers[name] for name in numbers if name == metric or name not in BOOKKEEPING},
        "curve": monitor.curve,
    }
