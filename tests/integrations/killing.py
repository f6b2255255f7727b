"""The crash test's comparison after one kill, in place of three processes that each import a framework."""

import signal

from estimator.crashtest.comparing import differences, result_of
from tests.distribute.clusters import run_cluster
from tests.helpers import kill_at


def assert_survives_a_kill(folder, train, step):
    """`train(model_dir, *monitors)` returns how many steps it took. Another process is killed, and this one goes on."""
    killed, unbroken = folder / "killed", folder / "unbroken"
    (ending,) = run_cluster(folder, _train_until_killed, train, killed, step, chief=1).values()

    assert ending.status == -signal.SIGKILL, ending.log
    assert 0 < train(killed) < train(unbroken)
    assert differences(*(result_of(run, {"global_step/sec"}) for run in (unbroken, killed))) == []


def _train_until_killed(train, folder, step):
    train(folder, kill_at(step))
