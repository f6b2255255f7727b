import signal
import time

import pytest

from estimator import latest_checkpoint, load_variable, storage
from estimator.errors import CheckpointError
from tests.search.sweep import project
from tests.search.sweep.project import RATE, states_in, trials_in


def write(folder):
    pruner = {"type": "MedianPruner", "n_startup_trials": 1, "n_warmup_steps": 20}
    sampler = {"type": "RandomSampler", "seed": 4}
    parameters = {RATE: {"low": 1e-3, "high": 0.1, "log": True}}
    return project.write(folder, parameters, sampler=sampler, pruner=pruner, trials=3)


def weights_in(folder):
    return [load_variable(trial, "w").tobytes() for trial in sorted(folder.glob("run/sweep/trial-*"))]


def wait_until_free(model_dir):
    for _ in range(600):
        try:
            with storage.exclusive(model_dir):
                return
        except CheckpointError:
            time.sleep(0.05)
    pytest.fail("The trial has outlived its sweep.")


def test_a_sweep_killed_in_every_way_ends_as_an_unbroken_one(tmp_path, sweep):
    (straight := tmp_path / "straight").mkdir()
    unbroken = project.run_apart(write(straight))
    assert set(states_in(straight)) == {"completed", "pruned"}
    write(tmp_path)
    trials = tmp_path / "run/sweep"

    (tmp_path / "trial-000@15").write_text("os.kill(os.getpid(), signal.SIGKILL)")
    (tmp_path / "trial-001@5").write_text("os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)")
    parent_killed = project.run_apart(tmp_path)
    assert parent_killed.returncode == -signal.SIGKILL and "trial-000 was killed" in parent_killed.stderr
    wait_until_free(trials / "trial-001")
    assert states_in(tmp_path) == ["completed", "unfinished"]

    (tmp_path / "trial-001@13").write_text("os.killpg(0, signal.SIGINT)")
    ctrl_c = project.run_apart(tmp_path)
    assert ctrl_c.returncode == 130 and "Run the same command again" in ctrl_c.stderr
    assert latest_checkpoint(trials / "trial-001").name == "ckpt-00000013"

    (tmp_path / "trial-002@15").write_text("os.killpg(0, signal.SIGKILL)")
    assert project.run_apart(tmp_path).returncode == -signal.SIGKILL

    assert sweep().out.splitlines()[:4] == unbroken.stdout.splitlines()[:4]
    assert trials_in(tmp_path) == trials_in(straight)
    assert weights_in(tmp_path) == weights_in(straight)


def test_sigterm_to_the_sweep_alone_makes_its_trials_save(tmp_path):
    project.write(tmp_path, {RATE: [0.1, 0.2]})
    (tmp_path / "trial-000@7").write_text(
        "os.kill(os.getppid(), signal.SIGTERM)\nwhile not self.session.signum: time.sleep(0.01)"
    )

    assert project.run_apart(tmp_path).returncode == 143
    assert states_in(tmp_path) == ["unfinished"]
    assert latest_checkpoint(tmp_path / "run/sweep/trial-000").name == "ckpt-00000007"


def test_a_trial_that_keeps_dying_fails(tmp_path, sweep):
    project.write(tmp_path, {RATE: [0.1]})
    for step in (1, 2, 3):
        (tmp_path / f"trial-000@{step}").write_text("os.kill(os.getpid(), signal.SIGKILL)")
    result = sweep()

    assert result.status == 1 and "also after 2 restarts" in result.err
    assert states_in(tmp_path) == ["failed"]


def test_a_time_limit_is_for_the_whole_sweep_and_fails_no_trial(tmp_path, sweep):
    project.write(tmp_path, {RATE: [0.1, 0.01]})
    assert sweep("run_config.time_limit_secs=0.001").status == 128 + signal.SIGUSR1
    assert sweep().status == 0
    assert states_in(tmp_path) == ["completed", "completed"]
