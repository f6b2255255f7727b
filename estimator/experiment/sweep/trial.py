"""What a trial's process does: it trains like `estimator train`, and tells the sweep how that went.

All messages are JSON. The sweep sends the job, and answers each {"curve"} with whether to stop. The last message is
{"result"} or {"problem"}. A process that is interrupted or killed sends neither.
"""

import contextlib
import json
import logging
import math
import traceback
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from typing import Any

from estimator.distribute.launcher import end_with_launcher
from estimator.errors import EstimatorError
from estimator.experiment.config import Config, names
from estimator.experiment.config.document import Node
from estimator.experiment.experiment import Experiment
from estimator.experiment.sweep import pruning
from monitors import ExportMonitor, NanLossDuringTrainingError, ValidationMonitor
from monitors.errors import SettingError
from monitors.session import BOOKKEEPING


def main(descriptor: int) -> None:
    end_with_launcher()
    logging.basicConfig(format="%(message)s")
    for name in ("estimator", "monitors"):
        logging.getLogger(name).setLevel(logging.INFO)
    sweep = Connection(descriptor)
    job = _receive(sweep)
    try:
        message: dict[str, Any] = {"result": _train(Config(job["config"]).experiment(), job["metric"], sweep)}
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception as error:
        traceback.print_exc()
        is_explained = isinstance(error, EstimatorError | SettingError)
        message = {"problem": str(error) if is_explained else names.describe_failure(error)}
    send(sweep, message)


def validator_of(experiment: Experiment) -> ValidationMonitor | None:
    """Returns the validator whose best checkpoint the commands use: the one without a name, or else the only one."""
    validators = {each.name: each for each in experiment.train_monitors if isinstance(each, ValidationMonitor)}
    return next(iter(validators.values())) if len(validators) == 1 else validators.get(None)


def send(connection: Connection, message: Any) -> None:
    with contextlib.suppress(ConnectionError):  # The other end has died, which this one will soon learn.
        connection.send_bytes(json.dumps(message, default=_flatten).encode())


def _receive(sweep: Connection) -> Any:
    try:
        return json.loads(sweep.recv_bytes(), object_hook=_revive)
    except (EOFError, ConnectionError):
        raise SystemExit("The sweep's process has ended, and so does this trial's.") from None


def _flatten(node: Node) -> dict[str, Any]:
    return {"<node>": [node.value, node.keys, node.where, str(node.folder), node.quoted]}


def _revive(fields: dict[str, Any]) -> Any:
    if "<node>" not in fields:
        return fields
    value, keys, where, folder, quoted = fields["<node>"]
    return Node(value, tuple(keys), where, Path(folder), quoted)


def _train(experiment: Experiment, metric: str, sweep: Connection) -> dict[str, Any]:
    """Returns the fields of the trial's record. It is safe to repeat, and then gives the same."""

    def is_hopeless(curve: list[list[Any]]) -> bool:
        send(sweep, {"curve": curve})
        return bool(_receive(sweep))

    experiment.export_dir = None  # All trials would share the folder.
    experiment.train_monitors = [each for each in experiment.train_monitors if not isinstance(each, ExportMonitor)]
    validator = validator_of(experiment)
    monitor = pruning.Pruning(metric, validator.name if validator else None, is_hopeless)
    try:
        if validator:  # Then eval.input is a test set, and has no say in the choice.
            experiment.train_monitors.append(monitor)
            experiment.train()
            metrics = validator.best_metrics or {}
        else:
            metrics, _ = experiment.train_and_evaluate()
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
