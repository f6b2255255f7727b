import os
import signal
import time

import pytest

from estimator import RunConfig, latest_checkpoint
from estimator.errors import ClusterError
from monitors import ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import At, Crash, Noisy, make_rows

X, Y = make_rows(101)


def crash():
    raise Crash("out of biscuits")


FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "raise": crash,
}


def train(folder, fault=None, victim=1, timeout=30, max_steps=40):
    config = RunConfig(tf_random_seed=3, save_checkpoints_steps=10, cluster_timeout_secs=timeout)
    validator = ValidationMonitor(X, Y, every_n_steps=5)
    saboteur = At(27, FAULTS[fault] if fault and config.task_id == victim else lambda: None)
    saboteur.run_on_all_workers = True
    model = Noisy(folder, config).fit(X, Y, batch_size=16, max_steps=max_steps, monitors=[validator, saboteur])
    return [{name: model.get_variable_value(name).tolist() for name in ("w", "mean")}, validator.best_metrics]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return results_of(run_cluster(folder, train, folder / "run", worker=3))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_task_is_named_and_a_restart_is_exact(tmp_path, unbroken, victim):
    endings = run_cluster(tmp_path, train, tmp_path / "run", "kill", victim, worker=3)

    assert endings.pop(f"worker{victim}").status == -signal.SIGKILL
    for ending in endings.values():
        assert f"ClusterError: worker {victim} (127.0.0.1:" in ending.log
        assert "has died or is cut off" in ending.log
    assert results_of(run_cluster(tmp_path, train, tmp_path / "run", worker=3)) == unbroken


def test_a_signal_to_one_worker_saves_and_ends_all(tmp_path, unbroken):
    endings = run_cluster(tmp_path, train, tmp_path / "run", "terminate", worker=3)

    assert [ending.status for ending in endings.values()] == [128 + signal.SIGTERM] * 3
    assert latest_checkpoint(tmp_path / "run").name == "ckpt-00000027"
    assert results_of(run_cluster(tmp_path, train, tmp_path / "run", worker=3)) == unbroken


def test_one_workers_error_reaches_the_others(tmp_path):
    chief = run_cluster(tmp_path, train, tmp_path / "run", "raise", worker=2)["worker0"]

    assert chief.status == 1
    assert "ClusterError: worker 1 (127.0.0.1:" in chief.log
    assert "failed: Crash: out of biscuits" in chief.log


def read_slowly(folder, max_steps, pause):
    config = RunConfig(cluster_timeout_secs=2 if pause else 30, on_change="continue")

    def batches():  # A generator resumes by replay.
        for row in range(100):
            time.sleep(pause if (row, config.task_id) == (3, 1) else 0)
            yield X[row : row + 2], Y[row : row + 2]

    Noisy(folder, config).fit(input_fn=batches, max_steps=max_steps)


def test_a_worker_that_is_slow_to_resume_is_waited_for_aloud_and_then_named(tmp_path):
    results_of(run_cluster(tmp_path, read_slowly, tmp_path / "run", 5, 0, worker=2))
    chief = run_cluster(tmp_path, read_slowly, tmp_path / "run", 9, 4.5, worker=2)["worker0"]

    assert "Waiting for worker 1 (127.0.0.1:" in chief.log
    assert "is alive, but did not find its place in the input in time" in chief.log


@pytest.mark.parametrize(("absent", "message"), [("worker1", "did not join within"), ("worker0", "did not open")])
def test_a_task_that_never_starts_is_named(tmp_path, absent, message):
    (ending,) = run_cluster(tmp_path, train, tmp_path / "run", None, 1, 1, worker=2, absent=[absent]).values()

    assert f"ClusterError: worker {absent[-1]} (127.0.0.1:" in ending.log
    assert message in ending.log


def test_another_number_of_workers_continues_and_says_so(tmp_path, caplog):
    train(tmp_path / "run", max_steps=10)
    endings = run_cluster(tmp_path, train, tmp_path / "run", None, 1, 30, 20, worker=2)
    results_of(endings)
    train(tmp_path / "run")

    assert "workers changed: 1 -> 2" in endings["worker0"].log
    assert "workers changed: 2 -> 1" in caplog.text
    assert latest_checkpoint(tmp_path / "run").name == "ckpt-00000040"


def try_again(folder):
    with pytest.raises((Crash, ClusterError)):
        train(folder, "raise")
    return train(folder)


def test_a_script_may_catch_a_failure_and_fit_again(tmp_path, unbroken):
    assert results_of(run_cluster(tmp_path, try_again, tmp_path / "run", worker=3)) == unbroken
