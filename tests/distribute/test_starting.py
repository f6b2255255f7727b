import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from estimator import RunConfig, latest_checkpoint, list_checkpoints
from estimator.cli import main
from estimator.distribute.launcher import launch
from estimator.errors import EstimatorError
from tests.distribute.clusters import free_addresses, results_of, run_cluster
from tests.helpers import LeastSquares, make_rows

OWN_CODE = """
import os
from monitors import BaseMonitor

class SignalTheCommand(BaseMonitor):
    def step_end(self, step, output):
        super().step_end(step, output)
        if step == 20 and "SEND" in os.environ:
            os.kill(os.getppid(), int(os.environ["SEND"]))
            while not self.session.signum:
                pass
"""
TRAIN = ["train", "experiment.yaml", "train.max_steps=60", "export={}"]
TRAIN += ["monitors=[{type: ValidationMonitor, every_n_steps: 30}, {type: own.py:SignalTheCommand}]"]


@pytest.fixture
def starter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    main(["init", "."])
    Path("own.py").write_text(OWN_CODE)


def command(*words):
    """Runs `main` as a task of `run_cluster`."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return main(words), out.getvalue()


def torchrun(*words):
    """Runs as a task of `run_cluster`, which has already imported torch. All output goes to that task's log."""
    from torch.distributed import run

    del os.environ["TF_CONFIG"]
    os.dup2(2, 1)
    run.main(["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "estimator", *words])


def python(*words, **variables):
    return subprocess.run([sys.executable, *words], env=os.environ | variables, capture_output=True, text=True)


def test_one_run_goes_through_every_way_of_starting(tmp_path, starter):
    stopped = python("-m", "estimator", *TRAIN, "--workers", "2", SEND=str(signal.SIGINT.value))

    assert (stopped.returncode, stopped.stdout) == (130, "")
    assert stopped.stderr.count("Interrupted.") == stopped.stderr.count("Classes:") == 1
    assert "worker" not in stopped.stderr
    assert [path.name for path in list_checkpoints("run")] == ["ckpt-00000020"]

    (resumed,) = run_cluster(tmp_path, torchrun, *TRAIN, chief=1).values()

    assert resumed.status == 0, resumed.log
    assert resumed.log.count("Ended") == resumed.log.count("Resuming from step 20.") == 1

    endings = run_cluster(tmp_path, command, *TRAIN, "model_dir=unbroken", chief=1, worker=1, evaluator=1)
    chief, worker, evaluator = results_of(endings)

    assert (chief[0], chief[1].count("Ended")) == (0, 1)
    assert chief[1].replace(" unbroken", " run") in resumed.log
    assert worker == [0, ""]
    assert evaluator[0] == 0
    assert "(latest weights, step 60)" in evaluator[1]
    ours, theirs = (latest_checkpoint(folder) / "variables.safetensors" for folder in ("run", "unbroken"))
    assert ours.read_bytes() == theirs.read_bytes()


def test_workers_that_cannot_be_started_are_refused(starter, monkeypatch, capsys):
    assert main([*TRAIN, "--workers", "0"]) == 2
    assert "--workers must be a whole number, 1 or more" in capsys.readouterr().err
    assert main([*TRAIN, "train.max_step=1", "--workers", "2"]) == 2
    assert capsys.readouterr().err.count("Unknown key") == 1

    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"chief": ["127.0.0.1:1"]}}))
    assert main([*TRAIN, "--workers", "2"]) == 2
    assert "has made one already" in capsys.readouterr().err


def launch_with_statuses(*statuses):
    program = f"import os; n = {statuses}[int(os.environ['RANK'])]; os._exit(n) if n >= 0 else os.kill(os.getpid(), -n)"
    try:
        return launch(["-c", program], len(statuses))
    except EstimatorError as error:
        return str(error)


@pytest.mark.parametrize(
    ("statuses", "expected"), [((0, 0), "0"), ((1, 2, 1), "2"), ((1, -9), "worker 1 was killed by SIGKILL.")]
)
def test_the_launcher_reports_the_worker_at_fault(tmp_path, statuses, expected):
    (result,) = results_of(run_cluster(tmp_path, launch_with_statuses, *statuses, chief=1))

    assert str(result).startswith(expected)


def launch_and_be_killed(pipe):
    program = "import os, sys, time; from estimator.distribute import launcher; launcher.end_with_launcher()\n"
    launch(["-c", program + "pipe = open(sys.argv[1], 'w'); os.kill(os.getppid(), 9); time.sleep(600)", pipe], 1)


def test_workers_do_not_outlive_a_killed_launcher(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert run_cluster(tmp_path, launch_and_be_killed, str(pipe), chief=1)["chief0"].status == -signal.SIGKILL
        os.set_blocking(reader.fileno(), True)
        assert reader.read() == ""  # Which waits until the worker has gone.


def script(folder, master):
    x, y = make_rows()
    model = LeastSquares(folder / "run", RunConfig(master)).fit(x, y, max_steps=3)
    return [model.evaluate(x, y)["global_step"], model.export(folder / "export").name]


def test_tasks_meet_at_master_and_only_the_chief_exports(tmp_path):
    endings = run_cluster(tmp_path, script, tmp_path, f"grpc://{free_addresses(1)[0]}", master=1, worker=1)

    assert results_of(endings) == [[3, "v000001"], [3, "export"]]
    assert [path.name for path in (tmp_path / "export").glob("v*")] == ["v000001"]


def test_a_meeting_point_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        master = f"127.0.0.1:{taken.getsockname()[1]}"
        (chief,) = run_cluster(tmp_path, script, tmp_path, master, worker=2, absent=["worker1"]).values()

    assert f"Cannot listen at {master}" in chief.log
