import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from estimator import (
    DNNClassifier,
    DNNLinearCombinedClassifier,
    LinearClassifier,
    RunConfig,
    cli,
    feature_column,
    latest_checkpoint,
    list_variables,
    load_export,
    load_variable,
    optimizers,
)
from monitors import ValidationMonitor
from tests.distribute.clusters import free_addresses, results_of, run_cluster
from tests.helpers import At, LeastSquares, make_rows

NUMBERS, SCORES = make_rows(101)
ROWS = np.arange(101)
X = {"x": NUMBERS, "words": np.stack([ROWS % 23, ROWS % 5 - 1], axis=1), "flag": ROWS % 2}
Y = SCORES > 0
EMBEDDING = "dnn/input_from_feature_columns/words_embedding/weights"


def config(**settings):
    return RunConfig(**{"tf_random_seed": 3, "save_checkpoints_steps": 10, "cluster_timeout_secs": 30} | settings)


def wide_and_deep(folder, *, rows=23, width=3, run=None, **options):
    words = feature_column.categorical_column_with_identity("words", rows)
    return DNNLinearCombinedClassifier(
        folder,
        linear_feature_columns=[words, feature_column.categorical_column_with_identity("flag", 2)],
        dnn_feature_columns=[feature_column.embedding_column(words, width), feature_column.numeric_column("x", [3])],
        dnn_hidden_units=[4],
        config=run or config(),
        **{"dnn_optimizer": optimizers.Adam(lambda step: 0.1 / step)} | options,
    )


def values_of(model):
    return {name: model.get_variable_value(name).tolist() for name in model.get_variable_names()}


def files_of(folder):
    return [(latest_checkpoint(folder) / f"{part}.safetensors").read_bytes() for part in ("variables", "optimizer")]


def assert_close(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-5, err_msg=name)


def script(folder):
    """Three models in turn. A batch of 50 leaves one row at the end of each epoch, and so a worker with none."""
    model = wide_and_deep(folder / "first", gradient_clip_norm=0.5, accumulate_steps=2)
    validator, live = ValidationMonitor(X, Y, batch_size=50, every_n_steps=4), {}
    on_chief = At(5, lambda: live.update(model.evaluate(X, Y), table=model.get_variable_value(EMBEDDING).tolist()))
    model.fit(X, Y, batch_size=50, max_steps=12, monitors=[validator, on_chief])

    warm = wide_and_deep(folder / "warm", warm_start_from=folder / "first").fit(X, Y, batch_size=50, max_steps=3)
    towns = {"town": np.array(["Oslo", "Lima", "Pune"])[ROWS % 3]}
    inferred = LinearClassifier(config=config(save_checkpoints_steps=None, save_checkpoints_secs=None))
    inferred.fit(towns, Y, batch_size=50, steps=2).fit(towns, Y, batch_size=50, steps=2)
    results = [*map(values_of, (model, warm, inferred)), dict(inferred.evaluate(towns, Y))]
    return [model.outcome.reason, results, [dict(validator.best_metrics or {}), live]]


def test_a_script_runs_unchanged_on_every_task_and_matches_one_process(tmp_path):
    reason, results, validations = script(tmp_path / "alone")
    chief, *others = results_of(run_cluster(tmp_path, script, tmp_path / "run", chief=1, worker=1, ps=3))

    assert chief[0] == reason
    for ours, theirs in zip(chief[1] + chief[2], results + validations, strict=True):
        assert_close(ours, theirs)
    assert all(other[:2] == chief[:2] for other in others)


FAULTS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}


def send_signal(folder, task, signum):
    os.kill(int((folder.parent / f"{task}.pid").read_text()), signum)


def train(folder, max_steps=30, fault=None, victim=None, timeout=30):
    run = config(cluster_timeout_secs=timeout)
    (folder.parent / f"{run.task_type}{run.task_id}.pid").write_text(str(os.getpid()))

    def strike():
        send_signal(folder, victim, FAULTS[fault])
        time.sleep(0.5)

    monitors = [ValidationMonitor(X, Y, every_n_steps=5), At(17, strike if fault else lambda: None)]
    wide_and_deep(folder, run=run, dnn_dropout=0.1).fit(X, Y, batch_size=16, max_steps=max_steps, monitors=monitors)


@pytest.fixture(scope="module")
def without_servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    results_of(run_cluster(folder, train, folder / "run", worker=2))
    return files_of(folder / "run")


def test_a_dead_server_is_named_and_a_restart_is_exact(tmp_path, without_servers):
    endings = run_cluster(tmp_path, train, tmp_path / "run", 30, "kill", "ps1", worker=2, ps=2)

    assert endings.pop("ps1").status == -signal.SIGKILL
    for ending in endings.values():
        assert re.search(r"ClusterError: ps 1 \(127.0.0.1:\d+\) has died or is cut off", ending.log), ending.log
    results_of(run_cluster(tmp_path, train, tmp_path / "run", worker=2, ps=2))
    assert files_of(tmp_path / "run") == without_servers


def test_a_signal_to_a_server_saves_and_ends_all_and_the_servers_may_change(tmp_path, without_servers):
    results_of(run_cluster(tmp_path, train, tmp_path / "run", 7, worker=2))
    endings = run_cluster(tmp_path, train, tmp_path / "run", 30, "terminate", "ps0", worker=2, ps=2)

    assert [ending.status for ending in endings.values()] == [128 + signal.SIGTERM] * 4
    assert latest_checkpoint(tmp_path / "run").name == "ckpt-00000018"
    results_of(run_cluster(tmp_path, train, tmp_path / "run", 24, worker=2, ps=1))
    results_of(run_cluster(tmp_path, train, tmp_path / "run", worker=2))
    assert files_of(tmp_path / "run") == without_servers


def with_frozen_chief(folder):
    try:
        train(folder, 30, "freeze", "chief0", timeout=2)
    finally:
        send_signal(folder, "chief0", signal.SIGKILL)


def test_a_server_gives_up_on_a_chief_that_has_fallen_silent(tmp_path):
    server = run_cluster(tmp_path, with_frozen_chief, tmp_path / "run", chief=1, ps=1)["ps0"]

    assert server.status == 1
    assert re.search(r"Waiting for chief 0 .* to ask for rows", server.log)
    assert re.search(r"ClusterError: chief 0 .* has died or is cut off from ps 0", server.log)


def validated_elsewhere(folder, address):
    validator = ValidationMonitor(X, Y, every_n_steps=5)
    wide_and_deep(folder, run=config(evaluation_master=address)).fit(X, Y, max_steps=10, monitors=[validator])
    return validator.best_metrics and dict(validator.best_metrics)


def test_an_evaluator_validates_the_servers_tables(tmp_path):
    (address,) = free_addresses(1)
    endings = run_cluster(tmp_path, validated_elsewhere, tmp_path / "run", address, worker=2, ps=1, evaluator=1)

    assert_close(results_of(endings)[0], validated_elsewhere(tmp_path / "alone", ""))


class Ridge(DNNClassifier):
    def penalty(self, variables):
        return (variables["dnn/logits/weights"] ** 2).sum()


UNFIT = {
    "model of your own cannot go with ps tasks": lambda folder: LeastSquares(folder, config()),
    "only the tables of the canned models": lambda folder: Ridge([2], model_dir=folder, config=config()),
    "has no table for them to hold": lambda folder: DNNClassifier([2], model_dir=folder, config=config()),
}


def unfit(folder, message):
    UNFIT[message](folder).fit(NUMBERS, Y, max_steps=3)


@pytest.mark.parametrize("message", UNFIT)
def test_a_model_that_cannot_use_servers_says_so_on_every_task(tmp_path, message):
    for ending in run_cluster(tmp_path, unfit, tmp_path / "run", message, worker=2, ps=1).values():
        assert ending.status == 1
        assert message in ending.log.splitlines()[-1]


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


LARGE = {"rows": 1_100_000, "width": 12, "dnn_optimizer": optimizers.Adagrad()}  # 50 MB, and as much in a slot.
SPREAD = X | {"words": ROWS * 10_999}


def large(folder):
    wide_and_deep(folder / "small").fit(X, Y, max_steps=1)  # Loads all the code.
    before = peak_megabytes()
    for steps in (2, 4):
        wide_and_deep(folder / "large", **LARGE).fit(SPREAD, Y, batch_size=50, max_steps=steps)
    return peak_megabytes() - before


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_no_worker_holds_a_table_to_start_save_or_resume_and_one_process_opens_the_result(tmp_path):
    chief, worker, *servers = results_of(run_cluster(tmp_path, large, tmp_path, chief=1, worker=1, ps=2))

    assert max(chief, worker) < 45 < min(servers)
    alone = wide_and_deep(tmp_path / "alone", **LARGE).fit(SPREAD, Y, batch_size=50, max_steps=4)
    table = safetensors.numpy.load_file(latest_checkpoint(tmp_path / "large") / "variables.safetensors")[EMBEDDING]
    assert np.abs(table - alone.get_variable_value(EMBEDDING)).max() < 1e-5
    assert list_variables(tmp_path / "large") == list_variables(tmp_path / "alone")
    opened = wide_and_deep(tmp_path / "large", **LARGE)
    assert_close(opened.evaluate(SPREAD, Y), alone.evaluate(SPREAD, Y))
    exported = opened.export(tmp_path / "export")
    assert np.array_equal(load_variable(exported, EMBEDDING), table)
    assert next(load_export(exported).predict(SPREAD))["logits"] == next(opened.predict(SPREAD))["logits"]


def test_a_config_file_runs_unchanged_on_every_task(tmp_path):
    (tmp_path / "rows.csv").write_text("town,label\n" + "Oslo,yes\nLima,no\n" * 20)
    rows = {"type": "csv", "path": "rows.csv", "label": "label", "batch_size": 8}
    document = {
        "model_dir": "run",
        "estimator": {"type": "LinearClassifier"},
        "train": {"input": rows, "max_steps": 5},
        "eval": {"input": rows},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(document))

    for _ in range(2):  # The second time there is nothing left to do.
        endings = run_cluster(tmp_path, cli.main, ["train", str(tmp_path / "run.yaml")], chief=1, ps=1)
        assert results_of(endings) == [0, 0]
    assert latest_checkpoint(tmp_path / "run").name == "ckpt-00000005"
