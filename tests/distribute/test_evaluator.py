import os
import signal
import socket
import time

import numpy as np
import pytest

from estimator import LinearClassifier, RunConfig, feature_column, list_checkpoints, optimizers
from estimator.distribute.cluster import split_address
from estimator.errors import ConfigError
from estimator.loggers.tensorboard import read_curves
from monitors import BaseMonitor, ValidationMonitor
from tests.distribute.clusters import free_addresses, results_of, run_cluster
from tests.distribute.test_faults import FAULTS
from tests.helpers import At, LeastSquares, files_in, make_rows

X, Y = make_rows(101)


def steps_in(folder, tag="loss"):
    return [step for step, _ in read_curves(folder).get(tag, [])]


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def stop_early(folder, rounds, fault=None, timeout=30):
    """Validation only gets worse. At step 12, the chief waits for the evaluator to score the checkpoint before."""
    config = RunConfig(tf_random_seed=3, save_checkpoints_steps=10, cluster_timeout_secs=timeout)
    model = LeastSquares(folder, config, optimizer=optimizers.SGD(0.02))
    monitors = [
        ValidationMonitor(X, -Y, every_n_steps=5, early_stopping_rounds=rounds),
        At(12, lambda: wait_until(lambda: 10 in steps_in(folder / "eval_continuous"))),
        At(13, FAULTS[fault] if fault else lambda: None),
    ]
    if config.is_chief:
        time.sleep(0.5)  # So that the evaluator first finds what an earlier launch has left.
    model.fit(X, Y, batch_size=16, max_steps=1000, monitors=monitors)
    last = model.evaluate(X, -Y, name="again", checkpoint_path="latest")
    return [model.outcome.step, model.outcome.reason, float(np.float32(last["loss"]))]


@pytest.mark.parametrize("unlisted", [[], ["evaluator"]])
def test_the_evaluator_follows_scores_the_last_checkpoint_and_ends(tmp_path, unlisted):
    endings = run_cluster(tmp_path, stop_early, tmp_path / "run", 20, chief=1, evaluator=1, unlisted=unlisted)
    chief, evaluator = results_of(endings)

    assert chief == evaluator
    assert chief[:2] == [25, "stopped early: loss has not improved since step 5"]
    *earlier, (step, last) = read_curves(tmp_path / "run" / "eval_continuous")["loss"]
    assert (step, last.simple_value) == (25, chief[2])
    assert 10 in dict(earlier)


def test_the_evaluator_ends_with_a_finished_run_but_stays_for_one_that_goes_on(tmp_path):
    def launch(*args):
        return results_of(run_cluster(tmp_path, stop_early, tmp_path / "run", *args, chief=1, evaluator=1))

    def contents():
        return {path: file for path, file in files_in(tmp_path / "run").items() if path.name != ".lock"}

    first, files = launch(10), contents()

    assert (launch(10, None, 2), contents()) == (first, files)
    assert [step for step, *_ in launch(30)] == [35, 35]
    assert steps_in(tmp_path / "run" / "eval_continuous")[-1] == 35


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [("raise", 1, "failed: out of biscuits"), ("kill", 1, "has died or is cut off"), ("terminate", 143, "")],
)
def test_the_evaluator_ends_with_a_run_that_is_cut_short_and_follows_its_restart(tmp_path, fault, status, message):
    timeout = 2 if fault == "kill" else 30
    ending = run_cluster(tmp_path, stop_early, tmp_path / "run", 20, fault, timeout, chief=1, evaluator=1)["evaluator0"]

    assert ending.status == status
    assert message in ending.log
    if fault == "raise":  # Its failure is on record when the evaluator starts again.
        chief, evaluator = results_of(run_cluster(tmp_path, stop_early, tmp_path / "run", 20, chief=1, evaluator=1))
        assert chief == evaluator


def test_an_evaluator_without_a_trainer_gives_up(tmp_path):
    (ending,) = run_cluster(
        tmp_path, stop_early, tmp_path / "run", 20, None, 0.5, chief=1, evaluator=1, absent=["chief0"]
    ).values()

    assert "ClusterError: chief 0 (127.0.0.1:" in ending.log
    assert "has not started to train" in ending.log


def test_an_evaluator_needs_a_model_dir(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"task": {"type": "evaluator"}}')

    with pytest.raises(ConfigError, match="needs a model_dir"):
        LeastSquares().fit(X, Y, max_steps=1)


class OwnEvaluation(BaseMonitor):
    run_on_all_workers = True

    def post_step(self, step, session):
        if step == 2:
            self.examples = session.evaluate(X[:7], Y[:7] > 0, name="own")["examples"]


def is_closed(address):
    with socket.socket() as probe:
        return probe.connect_ex(split_address(address)) != 0


def validate_at(folder, address, fault=None, timeout=30):
    config = RunConfig(tf_random_seed=3, evaluation_master=address, cluster_timeout_secs=timeout)
    reads, own = [], OwnEvaluation()
    os.environ["FAULT"] = fault or ""  # In the closure, it would be an edit to the validation data.

    def held_out():
        reads.append(None)
        if os.getenv("FAULT") and len(reads) == 2:
            FAULTS[os.getenv("FAULT")]()
        return [(X, Y < 0)]

    validator = ValidationMonitor(input_fn=held_out, every_n_steps=5, early_stopping_rounds=10)
    model = LinearClassifier(model_dir=folder, config=config)
    monitors = [validator, own]
    if fault == "terminate":  # Or the next question would race with the evaluator's exit.
        monitors.append(At(11, lambda: wait_until(lambda: is_closed(address))))
    model.fit(X, Y > 0, batch_size=16, max_steps=1000, monitors=monitors)
    return [model.outcome.step, len(reads), validator.best_metrics, getattr(own, "examples", None)]


def test_validation_on_the_evaluator_stops_training_as_it_would_at_home(tmp_path):
    step, reads, best, _ = validate_at(tmp_path / "alone", "")
    endings = run_cluster(tmp_path, validate_at, run := tmp_path / "run", *free_addresses(1), worker=2, evaluator=1)
    first, second, evaluator = results_of(endings)

    assert first == second == [step, 0, pytest.approx(best, rel=1e-5), 7]
    assert evaluator[:2] == [15, reads + 1]  # It also scores the last checkpoint.
    assert steps_in(run / "eval") == steps_in(run / "eval", "precision_recall/True") == [5, 10, 15]
    assert [path.name for path in list_checkpoints(run)] == ["ckpt-00000005", "ckpt-00000015"]
    assert {name for name in os.listdir(run) if name.startswith(".")} <= {".lock"}


@pytest.mark.parametrize(
    ("fault", "message"), [("raise", "failed: Crash: out of biscuits"), ("kill", "has died or is cut off")]
)
def test_an_evaluator_that_fails_in_a_validation_is_named_and_a_restart_is_exact(tmp_path, fault, message):
    run, (address,) = tmp_path / "run", free_addresses(1)
    chief = run_cluster(tmp_path, validate_at, run, address, fault, chief=1, evaluator=1)["chief0"]

    assert f"ClusterError: the evaluator ({address}) {message}" in chief.log
    chief, _ = results_of(run_cluster(tmp_path, validate_at, run, address, chief=1, evaluator=1))
    step, _, best, _ = validate_at(tmp_path / "alone", "")
    assert (chief[0], chief[2]) == (step, best)
    assert steps_in(run / "eval") == [5, 10, 15]


def test_a_signal_lets_the_evaluator_finish_its_answer(tmp_path):
    run, (address,) = tmp_path / "run", free_addresses(1)
    endings = run_cluster(tmp_path, validate_at, run, address, "terminate", 2, chief=1, evaluator=1)

    assert endings["evaluator0"].status == 128 + signal.SIGTERM
    assert steps_in(run / "eval") == [5, 10]
    assert f"the evaluator did not open {address}" in endings["chief0"].log


def with_tables(folder, address=""):
    """Only the chief and the evaluator share a disk."""
    config = RunConfig(tf_random_seed=3, evaluation_master=address, cluster_timeout_secs=30)
    own = folder / (config.task_type if config.task_type in ("worker", "ps") else "shared")
    words = {"word": np.arange(101) % 7}
    model = LinearClassifier([feature_column.categorical_column_with_identity("word", 7)], own, config=config)
    validator = ValidationMonitor(words, Y > 0, every_n_steps=4)
    model.fit(words, Y > 0, batch_size=16, max_steps=8, monitors=[validator])
    return [model.evaluate(words, Y > 0)["loss"], validator.best_value]


def test_all_four_roles_end_with_the_weights_and_so_does_their_rerun(tmp_path):
    loss, best = with_tables(tmp_path / "alone")

    for _ in range(2):
        jobs = {"chief": 1, "worker": 1, "ps": 1, "evaluator": 1}
        results = results_of(run_cluster(tmp_path, with_tables, tmp_path / "run", *free_addresses(1), **jobs))
        assert [result[0] for result in results] == pytest.approx([loss] * 4, rel=1e-5)
        assert results[0][1] == pytest.approx(best, rel=1e-5)
