import json
import logging
import signal

import numpy as np
import pytest
import threadpoolctl

from estimator import RunConfig, StandardInputStep
from estimator.cli import main
from estimator.crashtest.comparing import differences
from estimator.errors import ConfigError
from tests.backends import twins
from tests.distribute import virtual_runs as runs
from tests.distribute.clusters import results_of, run_cluster
from tests.distribute.virtual_runs import X, Y
from tests.helpers import LeastSquares

WITH_FOUR = ["numpy", "torch", "canned", "torch_loader"]  # JAX would compile in each of the four.
ALL = [*WITH_FOUR, "jax", "flax_streams", "six"]


def finish_and_replay(folder):
    runs.train(folder / "unbroken", ALL, 12)
    runs.train(folder / "moved", ALL, 12)
    return runs.replay(folder / "moved", ALL, 8)


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """Each run goes from four processes (or three) to two, and ends in one. Its twin has one throughout."""
    folder = tmp_path_factory.mktemp("virtual")
    launches = [
        run_cluster(folder / "four", runs.train, folder / "moved", WITH_FOUR, 4, worker=4, timeout=200),
        run_cluster(folder / "three", runs.train, folder / "moved", ["six"], 4, worker=3, timeout=200),
        run_cluster(folder / "two", runs.train, folder / "moved", ALL, 8, worker=2, timeout=200),
        run_cluster(folder / "one", finish_and_replay, folder, worker=1, timeout=400),
    ]
    *_, (replays,) = map(results_of, launches)
    return folder, replays, "".join(ending.log for endings in launches for ending in endings.values())


@pytest.mark.parametrize("name", ALL)
def test_weights_curves_and_the_best_step_have_the_same_bits_on_any_number_of_processes(moved, name):
    expected, found = (runs.facts(moved[0] / run / name) for run in ("unbroken", "moved"))

    assert differences(expected, found) == []
    assert expected["the last step"] == 12 and expected["the best step"] and "the curve eval/loss" in expected


def test_another_number_of_processes_earns_no_warning(moved):
    assert "Resuming from step 8" in moved[2] and "bit for bit" not in moved[2]


@pytest.mark.parametrize("name", ALL)
def test_a_step_of_several_processes_is_replayed_in_one(moved, name):
    faithful, loss, losses, notes = moved[1][name]

    assert (faithful, notes) == (True, [])
    assert np.isfinite(loss) and np.mean(losses) == pytest.approx(loss, rel=1e-5)


def weights_after_training(folder, count):
    weights = {}
    for name in ("numpy", "torch"):
        model = twins.BACK_ENDS[name]()(folder / name, dropout=0.3, config=runs.config(count), accumulate_steps=2)
        model.fit(**runs.batches({"x": X}, Y), max_steps=4)
        weights |= {f"{name}/{each}": model.get_variable_value(each).tolist() for each in model.get_variable_names()}
    return weights


def test_virtual_workers_compute_what_real_ones_do(tmp_path):
    real, _ = results_of(run_cluster(tmp_path, weights_after_training, tmp_path / "real", None, worker=2))

    for name, value in weights_after_training(tmp_path / "virtual", 2).items():
        np.testing.assert_allclose(value, real[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_run_that_is_killed_and_restarted_on_other_numbers_of_processes_ends_as_an_unbroken_one_does(tmp_path):
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    for workers, step in [(4, 10), (2, 19)]:
        chief = run_cluster(tmp_path, runs.train_until_killed, killed, step, worker=workers)["worker0"]
        assert chief.status == -signal.SIGKILL, chief.log

    assert 0 < runs.train_until_killed(killed) < runs.train_until_killed(unbroken)
    assert differences(runs.facts(unbroken), runs.facts(killed)) == []


def test_the_machines_thread_count_does_not_reach_the_model(tmp_path):
    seen = set()

    class Counting(LeastSquares):
        def penalty(self, variables):
            seen.update(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")

    with threadpoolctl.threadpool_limits(2):
        Counting(tmp_path, runs.config()).fit(X, Y, max_steps=1)

    assert seen == {1}


@pytest.mark.parametrize("count", [2, None])
def test_another_number_of_virtual_workers_is_announced_and_cannot_replay(tmp_path, caplog, count):
    LeastSquares(tmp_path, runs.config(4)).fit(X, Y, batch_size=16, max_steps=4)
    changed = LeastSquares(tmp_path, runs.config(count))

    with caplog.at_level(logging.WARNING):
        changed.fit(X, Y, batch_size=16, max_steps=8)

    assert f"virtual_workers: 4 -> {count}. Training goes on, but may not match" in caplog.text
    with pytest.raises(ConfigError, match="taken with virtual_workers=4"):
        changed.replay(3, X, Y, batch_size=16)


def test_a_config_trains_in_two_processes_and_the_command_replays_it_in_its_own(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{i / 50},{i % 7}\n" for i in range(50)))
    (config := tmp_path / "run.yaml").write_text(
        f"model_dir: {tmp_path / 'run'}\n"
        "estimator: {type: DNNRegressor, hidden_units: [4], dropout: 0.5}\n"
        "run_config: {virtual_workers: 4}\n"
        "train: {max_steps: 5, input: {type: csv, path: rows.csv, label: y, batch_size: 10}}\n"
    )
    assert results_of(run_cluster(tmp_path, main, ["train", str(config)], worker=2)) == [0, 0]

    assert main(["replay", str(config), "--step", "3", "--json"]) == 0

    found = json.loads(capsys.readouterr().out)
    assert found["faithful"] and len({each["source"] for each in found["examples"]}) == 10
    assert all("rows.csv:" in each["source"] for each in found["examples"])


def test_an_input_that_the_user_shards_is_refused(tmp_path):
    endings = run_cluster(tmp_path, runs.shard_by_hand, tmp_path / "run", worker=2)

    assert all(ending.status and "remove Dataset.shard" in ending.log for ending in endings.values())


@pytest.mark.parametrize(
    ("count", "jobs", "message"),
    [
        (0, {}, "whole number above 0"),
        (True, {}, "whole number above 0"),
        (4, {"worker": 3}, "divides it: 1, 2, 4"),
        (4, {"worker": 2, "ps": 1}, "cannot go with ps tasks"),
    ],
)
def test_a_count_or_a_cluster_that_cannot_work_is_refused_at_once(monkeypatch, count, jobs, message):
    cluster = {job: [f"127.0.0.1:{2000 + 10 * len(job) + i}" for i in range(size)] for job, size in jobs.items()}
    if cluster:
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}}))

    with pytest.raises(ConfigError, match=message):
        RunConfig(virtual_workers=count)


def test_a_step_of_the_users_is_refused(tmp_path):
    class OwnStep(LeastSquares):
        def make_step(self, dataset_fn, distribution):
            return StandardInputStep(dataset_fn, distribution)

    class OwnInput(LeastSquares):
        def make_step(self, dataset_fn, distribution):
            return super().make_step(lambda: dataset_fn(), distribution)

    for model, message in [(OwnStep, "reads its own batches"), (OwnInput, "as they are")]:
        with pytest.raises(ConfigError, match=message):
            model(tmp_path / model.__name__, runs.config()).fit(X, Y, max_steps=1)


def test_a_forward_pass_that_changes_a_parameter_is_refused(tmp_path):
    import torch

    from estimator.backends.torch import TorchEstimator

    class Renormalizing(TorchEstimator):
        def build(self, features, context):
            return torch.nn.Embedding(20, 2, max_norm=0.1)

        def objective(self, table, features, labels, context):
            return table(features["x"]).sum()

    with pytest.raises(ConfigError, match="changes the parameter 'weight' in place"):
        Renormalizing(tmp_path, runs.config()).fit(runs.IDS, Y, max_steps=1)
