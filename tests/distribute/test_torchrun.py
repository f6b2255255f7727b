"""torchrun's variables: its restarts, and a TF_CONFIG that is set beside them."""

import json
import os
import sys

import pytest

from estimator import RunConfig
from estimator.distribute.launcher import launch
from estimator.errors import ConfigError
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import At, LeastSquares, make_rows, weights_of

TWO = {"chief": ["a:1"], "worker": ["b:1"]}


def train_under_an_agent(folder, port, restart_counts, victim=None, timeout=20):
    """Runs as a task of `run_cluster`, with the variables that an agent would give it in place of TF_CONFIG."""
    rank = json.loads(os.environ.pop("TF_CONFIG"))["task"]["index"]
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT=str(restart_counts[rank]))
    config = RunConfig(tf_random_seed=1, save_checkpoints_steps=2, cluster_timeout_secs=timeout)
    monitors = [At(5, lambda: os.kill(os.getpid(), 9))] if rank == victim else []
    model = LeastSquares(folder, config).fit(*make_rows(), batch_size=8, max_steps=8, monitors=monitors)
    return repr(weights_of(model))


def test_nodes_meet_again_whatever_their_restart_counts_and_whoever_joined_before(tmp_path):
    from estimator.distribute.rendezvous import host_store

    agent = host_store("127.0.0.1", 0, 20)

    def attempt(name, *arguments, **options):
        return run_cluster(tmp_path, train_under_an_agent, tmp_path / name, agent.port, *arguments, worker=2, **options)

    assert attempt("run", [0, 0], 0)["worker0"].status == -9
    assert "did not join within 0.2 s" in attempt("run", [1, 0], None, 0.2, absent=["worker0"])["worker1"].log
    assert "worker 1 did not join" in attempt("run", [1, 0], None, 0.2, absent=["worker1"])["worker0"].log
    assert results_of(attempt("run", [2, 0])) == results_of(attempt("unbroken", [0, 0]))


@pytest.fixture
def config_of(monkeypatch):
    def config_of(tf_config, rank, size):
        variables = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
        for name, value in (variables | {"TF_CONFIG": json.dumps(tf_config)}).items():
            monkeypatch.setenv(name, str(value))
        return RunConfig()

    return config_of


def task(cluster, kind, index=0):
    return {"cluster": cluster, "task": {"type": kind, "index": index}}


@pytest.mark.parametrize(
    ("tf_config", "rank", "size"),
    [
        (task({"chief": ["a:1"]}, "chief"), 0, 2),
        (task({"chief": ["a:1"]}, "chief"), 1, 2),
        ({"cluster": {"worker": ["a:1"]}}, 1, 2),
        (task(TWO, "chief"), 1, 2),
        (task(TWO, "worker"), 0, 2),
        (task(TWO, "chief"), 0, 4),
    ],
)
def test_a_tf_config_that_contradicts_torchrun_is_refused(config_of, tf_config, rank, size):
    with pytest.raises(ConfigError, match=f"TF_CONFIG makes .* RANK={rank} of WORLD_SIZE={size}"):
        config_of(tf_config, rank, size)


@pytest.mark.parametrize(
    ("tf_config", "rank", "size"),
    [(task(TWO, "worker"), 1, 2), (task(TWO, "worker"), 0, 1), (task(TWO | {"ps": ["c:1"]}, "ps"), 2, 3)],
)
def test_a_tf_config_that_agrees_with_torchrun_holds(config_of, tf_config, rank, size):
    config = config_of(tf_config, rank, size)

    assert (config.cluster_spec, config.is_chief) == (tf_config["cluster"], False)


@pytest.mark.parametrize("tf_config", [{"model_dir": "run"}, task({}, "chief"), task({"worker": []}, "chief")])
def test_a_tf_config_without_tasks_leaves_the_ranks_to_torchrun(config_of, tf_config):
    config = config_of(tf_config, 1, 2)

    assert (config.is_chief, config.task_id, RunConfig.get_task_id()) == (False, 1, 1)


def test_a_rank_outside_the_world_is_refused(config_of):
    with pytest.raises(ConfigError, match="RANK is 2, but WORLD_SIZE is 2"):
        config_of({}, 2, 2)


def test_clusters_are_refused_on_windows(tmp_path, config_of, monkeypatch):
    model = LeastSquares(tmp_path, config_of({}, 0, 2))
    for start in (lambda: launch(["-c", ""], 2), lambda: model.fit(*make_rows(), max_steps=1)):
        with pytest.raises(ConfigError, match="do not work on Windows"), monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "win32")
            start()
