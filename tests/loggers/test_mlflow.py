"""The MLflow logger, against a real store and a real server on loopback."""

import contextlib
import os
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from estimator import RunConfig, load_experiment
from estimator.cli import main
from estimator.errors import ConfigError, Interrupted
from estimator.loggers import MLflow, mlflow_run
from estimator.loggers.tensorboard import read_curves
from estimator.optimizers import SGD
from monitors import BaseMonitor, ValidationMonitor
from tests.helpers import At, Crash, LeastSquares, crash_at, files_in, make_rows

X, Y = make_rows()
RATE = "model.optimizer.learning_rate"


def train(folder, uri, *monitors, max_steps=30, rate=0.01, every=10, **settings):
    settings = {"save_checkpoints_steps": 10, "on_change": "continue"} | settings
    config = RunConfig(tf_random_seed=1, save_summary_steps=2, loggers=[MLflow(uri, folder.name)], **settings)
    monitors = [ValidationMonitor(X, Y, every_n_steps=every), *monitors]
    return LeastSquares(folder, config, optimizer=SGD(rate)).fit(X, Y, max_steps=max_steps, monitors=monitors)


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        patch.delenv("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", raising=False)
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        yield


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A database that the logger has created."""
    folder = tmp_path_factory.mktemp("mlflow")
    train(folder / "first", uri := f"sqlite:///{folder}/mlflow.db", max_steps=2)
    assert sorted(os.listdir(folder)) == ["first", "mlflow.db"]
    return uri


@pytest.fixture(scope="module")
def server_port(store, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--backend-store-uri", store, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command = [sys.executable, "-m", "mlflow", "server", *options]
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("server"), start_new_session=True) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None
            yield port
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def network(server_port):
    """The way to the server. Its `state` is "up", "down", "hanging", or "deaf", which loses the answers to writes."""

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", server_port)) as server:
                is_write = False
                while True:
                    source = select.select([self.request, server], [], [])[0][0]
                    data = source.recv(1 << 16)
                    is_write |= b"/runs/create" in data or b"/runs/log-batch" in data
                    if not data or proxy.state == "down" or (proxy.state == "deaf" and is_write and source is server):
                        return
                    if proxy.state != "hanging":
                        (self.request if source is server else server).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as proxy:
        proxy.daemon_threads, proxy.state = True, "up"
        proxy.uri = f"http://me:hunter2@127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / tmp_path.name  # Its name is also the experiment's.


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def client_of(store):
    from mlflow import MlflowClient

    return MlflowClient(store)


def runs_in(store, experiment):
    found = client_of(store).get_experiment_by_name(experiment)
    return client_of(store).search_runs([found.experiment_id]) if found else []


def curves_of(store, run):
    history = client_of(store).get_metric_history
    return {key: sorted((m.step, m.value) for m in history(run.info.run_id, key)) for key in run.data.metrics}


def the_run(store, folder, status="FINISHED"):
    """Returns the only run, once it is seen to hold exactly what TensorBoard shows."""
    (run,) = runs_in(store, folder.name)
    shown = {
        f"{name}/{tag}".lstrip("/"): [(step, point.simple_value) for step, point in points]
        for name in ["", *(path.name for path in folder.glob("eval*"))]
        for tag, points in read_curves(folder / name).items()
        if points[0][1].HasField("simple_value")
    }
    assert "loss" in shown and curves_of(store, run) == shown
    assert run.info.status == status
    return run


def test_a_run_killed_before_and_after_its_first_checkpoint_is_one_run(store, folder):
    program = f"""if True:
        from tests.loggers.test_mlflow import *
        folder, store = Path({str(folder)!r}), {store!r}
        def kill(step):
            wait_until(lambda: any(step < 10 or "loss" in run.data.metrics for run in runs_in(store, folder.name)))
            os.kill(os.getpid(), signal.SIGKILL)
        step, rate = int(sys.argv[1]), float(sys.argv[2])
        train(folder, store, At(step, lambda: kill(step)), rate=rate)
    """
    for step, rate in (("7", "0.5"), ("17", "0.01")):
        killed = subprocess.run([sys.executable, "-c", program, step, rate], cwd=Path(__file__).parents[2])
        assert killed.returncode == -signal.SIGKILL

    train(folder, store, rate=0.02).evaluate(X, Y, name="test")

    run = the_run(store, folder)
    assert "eval_test/loss" in run.data.metrics
    assert (run.data.params[RATE], run.data.tags[f"settings.{RATE}"]) == ("0.01", "0.02")


def test_set_experiment_chooses_the_experiment_of_its_own_store(store, folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "overruled")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client_of(store).create_experiment(folder.name))  # As it does.

    LeastSquares(folder, RunConfig(loggers=[MLflow()])).fit(X, Y, max_steps=2)

    the_run(store, folder)


def test_a_run_stays_in_its_experiment_when_that_is_renamed(store, folder, monkeypatch):
    monkeypatch.setattr(mlflow_run, "_MOST_EXPERIMENTS", 1)
    train(folder, store, max_steps=10)
    (run,) = runs_in(store, folder.name)
    client_of(store).rename_experiment(run.info.experiment_id, "renamed")
    client_of(store).create_experiment("newer")

    train(folder, store, max_steps=20)

    assert client_of(store).get_experiment_by_name(folder.name) is None
    client_of(store).rename_experiment(run.info.experiment_id, folder.name)
    the_run(store, folder)


def test_a_store_that_needs_a_missing_package_names_it(tmp_path, folder, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "alembic", None)

    train(folder, f"sqlite:///{tmp_path}/mlflow.db", max_steps=2)

    assert "needs alembic. Install" in caplog.text and "same command again" not in caplog.text


def test_the_status_follows_the_ending_and_withdrawn_points_are_never_sent(store, folder):
    with pytest.raises(Crash):
        train(folder, store, crash_at(23), every=8, rate=0.1, save_checkpoints_steps=None, save_checkpoints_secs=None)
    (run,) = runs_in(store, folder.name)
    assert run.info.status == "FAILED" and max(curves_of(store, run)["loss"])[0] == 15  # Step 16 was saved as the best.

    with pytest.raises(Interrupted):
        train(folder, store, At(19, lambda: signal.raise_signal(signal.SIGTERM)), every=30)
    (run,) = runs_in(store, folder.name)
    assert run.info.status == "KILLED" and max(curves_of(store, run)["loss"])[0] == 19

    train(folder, store, every=2)
    the_run(store, folder)


def test_the_closing_validation_is_not_sent_but_an_evaluation_of_that_step_is(store, folder):
    model = train(folder, store, max_steps=25)
    assert [step for step, _ in curves_of(store, *runs_in(store, folder.name))["eval/loss"]][-2:] == [10, 20]

    model.evaluate(X, Y)
    model.evaluate(X, Y)
    the_run(store, folder)


def test_odd_names_and_values_arrive_once_with_checkpoints_off(store, folder):
    class Odd(BaseMonitor):
        def step_end(self, step, output):
            super().step_end(step, output)
            self.session.write_scalars(step, {"p@1": float("inf"), "p#1": float("nan"), "../up": 1})

    for _ in range(2):
        train(folder, store, Odd(), max_steps=3, every=50, save_checkpoints_steps=None, save_checkpoints_secs=None)

    curves = curves_of(store, *runs_in(store, folder.name))
    assert [len(points) for key, points in curves.items() if key.startswith(("p_1-", "_/up-"))] == [3, 3, 3]


@pytest.mark.parametrize("outage", ["down", "hanging", "deaf"])
def test_a_rerun_with_nothing_to_train_delivers_what_an_outage_held_up(
    store, network, folder, outage, caplog, monkeypatch
):
    network.state = outage
    with monkeypatch.context() as patch:
        patch.setattr(mlflow_run, "FIRST_ANSWER_SECS", 0.3 if outage == "hanging" else 30)
        assert train(folder, network.uri).outcome.step == 30
    assert "Run the same command again" in caplog.text and "hunter2" not in caplog.text

    network.state = "up"
    assert train(folder, network.uri, rate=0.5).outcome.steps_run == 0

    run = the_run(store, folder)
    assert run.data.params[RATE] == run.data.tags[f"settings.{RATE}"] == "0.01"  # What it was trained with.


def test_an_outage_in_mid_run_is_made_up_for_in_that_run(store, network, folder, caplog):
    def cut():
        wait_until(lambda: any(run.data.metrics for run in runs_in(store, folder.name)))
        network.state = "down"

    def mend():
        wait_until(lambda: "Training goes on" in caplog.text)
        network.state = "up"

    train(folder, network.uri, At(12, cut), At(25, mend))

    the_run(store, folder)


def write_config(tmp_path, uri, more=""):
    rows = "".join(f"{x[0]},{y}\n" for x, y in zip(X, Y, strict=True))
    (tmp_path / "rows.csv").write_text(f"x,y\n{rows}")
    (path := tmp_path / "experiment.yaml").write_text(f"""
model_dir: {tmp_path.name}
run_config: {{loggers: [{{type: MLflow, tracking_uri: "{uri}", experiment: {tmp_path.name}}}]}}
estimator: {{type: LinearRegressor}}
train: {{max_steps: 4, input: {{type: csv, path: rows.csv, label: y}}}}
eval: {{input: {{type: csv, path: rows.csv, label: y}}}}
{more}""")
    return path


def test_yaml_logs_the_final_evaluation_and_shows_no_secret(store, network, tmp_path, folder, capsys):
    path = write_config(tmp_path, network.uri)
    load_experiment(path).train_and_evaluate()

    assert not capsys.readouterr().out
    assert "eval_one_pass/loss" in the_run(store, folder).data.metrics
    assert network.uri.replace("me:hunter2@", "") in (folder / "resolved.yaml").read_text()
    assert not any(b"hunter2" in content for content, _ in files_in(folder).values())
    with pytest.raises(ConfigError, match="tracking_uri") as refusal:
        load_experiment(path, [f"run_config.loggers.0.tracking_url={network.uri}"])
    assert "hunter2" not in str(refusal.value)


def test_each_trial_of_a_sweep_is_a_run(store, network, tmp_path, folder):
    path = write_config(tmp_path, network.uri, "sweep: {parameters: {run_config.tf_random_seed: [1, 2]}}")

    assert main(["sweep", str(path)]) == 0

    runs = runs_in(store, folder.name)
    assert sorted(run.data.params["run_config.tf_random_seed"] for run in runs) == ["1", "2"]
    assert all(run.info.status == "FINISHED" and "eval_one_pass/loss" in run.data.metrics for run in runs)
    assert not any(b"hunter2" in content for content, _ in files_in(folder).values())
