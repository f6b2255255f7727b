"""The MLflow logger: decides what of a model_dir is final, and when to send it.

MLflow cannot delete a point, whereas a rerun withdraws those after its checkpoint. So points are not sent as they are
logged. They are read back from TensorBoard's files once a checkpoint covers them, and compared with what MLflow has.
That one operation also recovers from a kill and from an outage, and needs no record of what was sent.
"""

import logging
import math
import os
import time
from collections.abc import Mapping

import numpy as np

from estimator import storage
from estimator.errors import ConfigError, how_to_install
from estimator.loggers import tensorboard
from estimator.loggers.base import Logger, Run, Status
from estimator.loggers.mlflow_run import Curves, MLflowRun
from estimator.loggers.uris import masked, without_secrets
from monitors.terminal import printable

_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_LAST_TRIES = 3
# MLflow's client takes these only from the environment.
_ENVIRONMENT = {
    # Its own retries sleep for minutes, may create a run twice, and draw from `random`, which training may be using.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    # It would print the URI, password and all, among a command's results.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}

_log = logging.getLogger(__name__)


class MLflow(Logger):
    """Keeps one MLflow run for a model_dir, with its settings, scalars and status, through any kill or outage.

    The run is named after the folder, and gets no histograms, images or text. In a name, each character that MLflow
    forbids becomes `_`, and a checksum is appended. A final evaluation on changed data adds a later value at the same
    step.

    Credentials come from MLFLOW_TRACKING_TOKEN, MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or the URI.
    Unless you have set them, it sets MLFLOW_HTTP_REQUEST_MAX_RETRIES=0, MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT=true and
    MLFLOW_DISABLE_TELEMETRY=true for the process.

    Args:
        tracking_uri: A server's URL, or a store such as "sqlite:///mlflow.db". None leaves it to MLflow, which reads
            MLFLOW_TRACKING_URI.
        experiment: Its name. It is created if need be. None takes that of `mlflow.set_experiment` or
            MLFLOW_EXPERIMENT_ID, or else MLFLOW_EXPERIMENT_NAME, or else "Default".
    """

    def __init__(self, tracking_uri: str | None = None, experiment: str | None = None) -> None:
        for name, value in (("tracking_uri", tracking_uri), ("experiment", experiment)):
            if value is not None and not (isinstance(value, str) and value):
                given = "empty" if value == "" else f"of type {type(value).__name__}"
                raise ConfigError(f"MLflow's {name} must be text or None, but it is {given}.", argument=name)
        for name, default in _ENVIRONMENT.items():
            os.environ.setdefault(name, default)
        try:
            import mlflow.tracking  # noqa: F401  Not on the logger's thread, where it would race with others' imports.
        except ModuleNotFoundError as error:
            raise ConfigError(f"The MLflow logger needs {error.name}. {how_to_install('mlflow')}") from error
        self.tracking_uri = tracking_uri
        self.experiment = experiment

    def __repr__(self) -> str:
        uri = self.tracking_uri and without_secrets(self.tracking_uri)
        return f"MLflow(tracking_uri={uri!r}, experiment={self.experiment!r})"

    def begin(self, run: Run) -> None:
        import mlflow

        uri = self.tracking_uri or mlflow.get_tracking_uri()
        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")  # `mlflow.set_experiment` sets it.
        is_another_store = mlflow.is_tracking_uri_set() and uri != mlflow.get_tracking_uri()
        if self.experiment or is_another_store:
            experiment_id = None
        self._mirror = _Mirror(run, uri, MLflowRun(run, uri, name, experiment_id))
        if run.resumed_step is not None:
            self.poll()

    def scalars(self, step: int, values: Mapping[str, float], run: str = "") -> None:
        self._mirror.note(step, values, run)
        self.poll()

    def poll(self) -> None:
        self._mirror.update_if_due()

    def end(self, step: int, status: Status) -> None:
        self._mirror.status = _STATUSES[status]
        if status == "finished":  # With checkpoints turned off, nothing else makes the points final.
            self._mirror.finished_step = step

    def close(self) -> None:
        vars(self).pop("_mirror").finish()


class _Mirror:
    """Keeps MLflow up to date with a model_dir during one `fit` or `evaluate`."""

    def __init__(self, run: Run, uri: str, remote: MLflowRun) -> None:
        self._run = run
        self._uri = uri
        self._remote = remote
        self.status = None if run.resumed_step is None else "RUNNING"
        self.finished_step = 0
        self._evaluated: Curves = {}
        self._sent_step: int | None = None
        self._due = math.inf if run.resumed_step is None else 0.0  # Outside training, `finish` follows at once.
        self._has_warned = False

    def note(self, step: int, values: Mapping[str, float], run: str) -> None:
        """Keeps an evaluation outside training. It is final, even if it is not written to TensorBoard's files."""
        if self._run.resumed_step is None:
            for tag, value in values.items():
                self._evaluated.setdefault((run, tag), {})[step] = (float(np.float32(value)), time.time())

    def update_if_due(self) -> None:
        if time.monotonic() < self._due:
            return
        start = time.thread_time()
        try:
            if (step := self._final_step()) != self._sent_step:
                self._update(step)
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                self._warn(error, "Training goes on, and MLflow will get what it has missed.")
        # Reading the files takes longer as they grow, and competes with training for the interpreter.
        self._due = time.monotonic() + max(1.0, 50 * (time.thread_time() - start))

    def finish(self) -> None:
        for tries_left in reversed(range(_LAST_TRIES)):
            try:
                return self._update(self._final_step())
            except Exception as error:
                if isinstance(error, TimeoutError | ModuleNotFoundError) or not tries_left:
                    self._warn(error, "Run the same command again to send what is missing.")
                    return None
                time.sleep(0.2)

    def _update(self, step: int) -> None:
        self._remote.update(self._curves(step), self.status, settings_are_final=step > 0)
        self._sent_step = step

    def _final_step(self) -> int:
        return max(self._run.saved_step(), self.finished_step)

    def _curves(self, final_step: int) -> Curves:
        run = self._run
        curves = {key: dict(points) for key, points in self._evaluated.items()}
        if not final_step:
            return curves
        resumed_step = math.inf if run.resumed_step is None else run.resumed_step
        for name in ["", *(name for name in storage.names_in(run.model_dir) if name.partition("_")[0] == "eval")]:
            for tag, step, value, written in tensorboard.read_scalars(run.model_dir / name):
                # A folder holds on to a killed run's points until this run first writes there.
                if step <= final_step and (step <= resumed_step or written >= run.started):
                    curves.setdefault((name, tag), {})[step] = (value, written)
        return curves

    def _warn(self, error: Exception, advice: str) -> None:
        if isinstance(error, ModuleNotFoundError):
            advice = f"This store needs {error.name}. Install that, and a rerun sends what is missing."
        cause = masked(f"{type(error).__name__}: {error}", self._uri).strip().partition("\n")[0].rstrip(".")
        _log.warning("%s", printable(f"Cannot log to MLflow at {without_secrets(self._uri)} ({cause}). {advice}"))
