"""A run as MLflow stores it. Every change is worked out from what is there, so any of them can be repeated."""

import contextlib
import os
import re
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np

from estimator.loggers import background
from estimator.loggers.base import Run

Curves = dict[tuple[str, str], dict[int, tuple[float, float]]]  # By folder and tag, each step's value and time.

FIRST_ANSWER_SECS = 5.0  # For a cheap request, which tells whether the server is there.
_ANSWER_SECS = 20.0
_LOCAL_SECS = 120.0
# MLflow's limits.
_MOST_METRICS = 1000
_MOST_SETTINGS = 100
_MOST_EXPERIMENTS = 100
_LONGEST_KEY = 250
_ID = "estimator.run_id"
_EXPERIMENT = "estimator.experiment"  # The name that was asked for, which the experiment may since have lost.
_SETTING = "settings."


class MLflowRun:
    """The MLflow run that is tagged with `run.id`. The first `update` finds or creates it.

    It is in the experiment with `experiment_id`, or without one, in the experiment that has or had that name.
    """

    def __init__(self, run: Run, uri: str, experiment: str, experiment_id: str | None) -> None:
        self._run = run
        self._uri = uri
        self._experiment = experiment
        self._experiment_id = experiment_id
        self._is_local = "://" not in uri or uri.startswith(("sqlite:", "file:"))
        self._client: Any = None
        self._sent: dict[tuple[str, str], dict[int, float]] = {}  # By run and key, the value at each step.

    def update(self, curves: Curves, status: str | None, *, settings_are_final: bool) -> None:
        """Sends what MLflow lacks. The status goes last, so that a finished run is a complete one."""
        try:
            stored = self._find_or_create()
            self._send_settings(stored, settings_are_final)
            self._send_points(stored, curves)
            if status == "RUNNING" != stored.info.status:
                self._ask(self._client.update_run, stored.info.run_id, status)
            elif status and status != stored.info.status:
                self._ask(self._client.set_terminated, stored.info.run_id, status)
        except Exception:
            self._sent.clear()  # A request may have arrived although its answer did not.
            raise

    def _find_or_create(self) -> Any:
        client = self._client or self._ask(_connect, self._uri)
        self._client = client
        if self._experiment_id:
            experiment = self._ask(client.get_experiment, self._experiment_id, secs=FIRST_ANSWER_SECS)
        else:
            experiment = self._ask(client.get_experiment_by_name, self._experiment, secs=FIRST_ANSWER_SECS)
        asked = self._experiment_id or self._experiment
        found = self._runs_in([experiment]) if experiment else []
        if not found and not self._experiment_id:
            found = [each for each in self._runs_anywhere() if each.data.tags.get(_EXPERIMENT) == asked]
        if not found:
            experiment_id = experiment.experiment_id if experiment else self._ask(client.create_experiment, asked)
            folder = self._run.model_dir
            tags = {_ID: self._run.id, "estimator.model_dir": str(folder).encode(errors="replace").decode()}
            name = tags["estimator.model_dir"].rpartition("/")[2]
            return self._ask(client.create_run, experiment_id, None, tags | {_EXPERIMENT: asked}, name)
        stored, *others = sorted(found, key=lambda each: (-len(each.data.metrics), -len(each.data.tags)))
        for other in others:  # Made by a request that arrived after its sender had given up on it, or had died.
            if not other.data.metrics:
                self._ask(client.delete_run, other.info.run_id)
        if stored.data.tags.get(_EXPERIMENT) != asked:
            self._ask(client.set_tag, stored.info.run_id, _EXPERIMENT, asked, synchronous=True)
        return stored

    def _runs_in(self, experiments: list[Any]) -> list[Any]:
        ids = [experiment.experiment_id for experiment in experiments]
        return list(self._ask(self._client.search_runs, ids, f"tags.`{_ID}` = '{self._run.id}'"))

    def _runs_anywhere(self) -> Iterator[Any]:
        token = None
        while True:
            page = self._ask(self._client.search_experiments, max_results=_MOST_EXPERIMENTS, page_token=token)
            yield from self._runs_in(page)
            if not (token := page.token):
                return

    def _send_settings(self, stored: Any, are_final: bool) -> None:
        """Params cannot change, so they wait for a checkpoint and keep its values. Tags have the latest values."""
        from mlflow.entities import Param, RunTag

        run_id = stored.info.run_id
        params = stored.data.params
        tags = stored.data.tags
        settings = {_key(name): value for name, value in self._run.settings.items()}
        if are_final and all(params.get(key, value) == value for key, value in settings.items()):
            for batch in _batches([Param(k, v) for k, v in settings.items() if k not in params], _MOST_SETTINGS):
                self._ask(self._client.log_batch, run_id, params=batch, synchronous=True)
        latest = {_key(_SETTING + name): value for name, value in self._run.settings.items()}
        for batch in _batches([RunTag(k, v) for k, v in latest.items() if tags.get(k) != v], _MOST_SETTINGS):
            self._ask(self._client.log_batch, run_id, tags=batch, synchronous=True)
        for key in tags:
            if latest and key.startswith(_SETTING) and key not in latest:
                self._ask(self._client.delete_tag, run_id, key)

    def _send_points(self, stored: Any, curves: Curves) -> None:
        """A point's timestamp is when it was logged, so a database drops the copy if a request arrives twice."""
        from mlflow.entities import Metric

        run_id = stored.info.run_id
        missing = []
        for (folder, tag), points in curves.items():
            key = _key(f"{folder}/{tag}" if folder else tag)
            if (sent := self._sent.get((run_id, key))) is None:
                history = self._ask(self._client.get_metric_history, run_id, key) if key in stored.data.metrics else []
                history = sorted(history, key=lambda metric: metric.timestamp)
                sent = self._sent[run_id, key] = {metric.step: metric.value for metric in history}
            for step, (value, seconds) in points.items():
                # An evaluation is made anew when its data changes, and MLflow shows the newer value.
                if step not in sent or (folder and _differ(sent[step], value)):
                    missing.append(Metric(key, value, int(seconds * 1000), step))
                    sent[step] = value
        for batch in _batches(missing, _MOST_METRICS):
            self._ask(self._client.log_batch, run_id, batch, synchronous=True)

    def _ask(self, function: Callable[..., Any], *arguments: Any, secs: float = _ANSWER_SECS, **options: Any) -> Any:
        """Makes a request with a time limit, which MLflow's client has no argument for."""
        secs = _LOCAL_SECS if self._is_local else secs
        background.allow(secs + 1)
        answer: futures.Future[Any] = futures.Future()

        def request() -> None:
            try:
                answer.set_result(function(*arguments, **options))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=request, name="estimator-mlflow", daemon=True).start()  # A pool's would hold up exit.
        if not futures.wait([answer], secs).done:
            raise TimeoutError(f"no answer in {secs:g} seconds")
        return answer.result()


def _connect(uri: str) -> Any:
    from mlflow.tracking import MlflowClient

    if uri.startswith(("sqlite", "postgresql", "mysql", "mssql")):
        import alembic  # noqa: F401  It brings SQLAlchemy, without which MLflow says only that the URI is unsupported.

    if (match := re.fullmatch(r"sqlite:///([^?%:]+)", uri)) and not (path := Path(match[1])).exists():
        # MLflow makes the tables one by one. A kill, or a second process doing the same, would leave them unusable.
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            MlflowClient(f"sqlite:///{draft}")
            with contextlib.suppress(OSError):  # Another process was first, or the file system has no links.
                os.link(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return MlflowClient(uri)


def _key(name: str) -> str:
    """Returns `name` if MLflow allows it, and else one like it that no other name gets."""
    parts = (re.sub(r"^\.+|^$|[^\w .-]", "_", part) for part in name.split("/"))
    if (key := "/".join(parts)) == name and len(key) <= _LONGEST_KEY:
        return key
    return f"{key[: _LONGEST_KEY - 9]}-{zlib.crc32(name.encode(errors='replace')):08x}"


def _differ(stored: float, value: float) -> bool:
    return stored != value and bool(np.nan_to_num(stored) != np.nan_to_num(value))  # A database clips infinities.


def _batches(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
