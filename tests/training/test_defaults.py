"""What a program gets without asking: the best weights, the rest of its `steps`, and a progress bar."""

import logging
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest

from estimator import DNNClassifier, RunConfig, latest_checkpoint, load_export
from estimator.errors import Interrupted
from monitors import ExportMonitor, StopAtStep, ValidationMonitor
from tests.helpers import At, Crash, LeastSquares, crash_at, make_rows, weights_of

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(400, 20))
Y = (X[:, 0] + _RNG.normal(size=400) > 0).astype(int)
SAVING = RunConfig(tf_random_seed=1, save_checkpoints_steps=4)


def network(folder, **options):
    return DNNClassifier([64], model_dir=folder, config=RunConfig(tf_random_seed=1), **options)


def overfitted(folder, *monitors):
    watch = ValidationMonitor(X[100:], Y[100:], every_n_steps=20)
    model = network(folder).fit(X[:100], Y[:100], batch_size=32, max_steps=400, monitors=[watch, *monitors])
    assert watch.best_step < 400
    return model, watch.best_step


def chances(model, **options):
    return [float(row["logistic"][0]) for row in model.predict(X[:3], **options)]


def test_every_use_of_a_model_takes_its_best_weights(tmp_path):
    exporter = ExportMonitor(1000, tmp_path / "monitored")
    model, best = overfitted(tmp_path / "run", exporter)

    assert model.evaluate(X, Y)["global_step"] == best
    assert model.evaluate(X, Y, checkpoint_path="latest")["global_step"] == 400
    assert load_export(model.export(tmp_path / "served")).global_step == best
    assert load_export(exporter.last_export_dir).global_step == best
    assert chances(model) == chances(model, checkpoint_path="best") != chances(model, checkpoint_path="latest")
    assert chances(network(tmp_path / "warm", warm_start_from=tmp_path / "run")) == chances(model)
    from_latest = network(tmp_path / "warm", warm_start_from=latest_checkpoint(tmp_path / "run"))
    assert chances(from_latest) == chances(model, checkpoint_path="latest")


def test_training_that_goes_on_without_the_validator_is_not_passed_over(tmp_path):
    model, best = overfitted(tmp_path)
    model.partial_fit(X, Y, steps=5)
    assert model.evaluate(X, Y)["global_step"] == 405
    assert model.evaluate(X, Y, checkpoint_path="best")["global_step"] == best


@pytest.mark.parametrize("done", [0, 10])
@pytest.mark.parametrize("crash", [2, 6, 10])
def test_steps_that_were_cut_short_are_finished_and_no_more(tmp_path, done, crash):
    def model_in(name):
        return LeastSquares(tmp_path / name, SAVING)

    rows = make_rows()
    for name in ("broken", "unbroken"):
        model_in(name).fit(*rows, steps=done)
    with pytest.raises(Crash):
        model_in("broken").fit(*rows, steps=10, monitors=[crash_at(done + crash)])
    resumed, unbroken = (model_in(name).fit(*rows, steps=10) for name in ("broken", "unbroken"))

    assert resumed.outcome.step == done + 10
    assert weights_of(resumed) == weights_of(unbroken)
    assert model_in("broken").fit(*rows, steps=10).outcome.step == done + 20


@pytest.mark.parametrize(("seed", "steps"), [(1, 10), (0, 7)], ids=["other data", "other steps"])
def test_another_request_takes_all_its_steps(tmp_path, seed, steps):
    with pytest.raises(Crash):
        LeastSquares(tmp_path, SAVING).fit(*make_rows(), steps=10, monitors=[crash_at(6)])
    assert LeastSquares(tmp_path, SAVING).fit(*make_rows(seed=seed), steps=steps).outcome.step == 4 + steps


def test_steps_that_a_monitor_ended_are_not_owed(tmp_path):
    LeastSquares(tmp_path, SAVING).fit(*make_rows(), steps=10, monitors=[StopAtStep(last_step=6)])
    assert LeastSquares(tmp_path, SAVING).fit(*make_rows(), steps=10).outcome.step == 16


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_shows_a_bar(tmp_path, progress):
    program = (
        "import sys; from estimator import RunConfig; from tests.helpers import LeastSquares, make_rows\n"
        f"LeastSquares(sys.argv[1], RunConfig(progress={progress})).fit(*make_rows(), max_steps=30)"
    )
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb", buffering=0) as stderr:
        subprocess.run([sys.executable, "-c", program, tmp_path], stderr=stderr, check=True, timeout=60)
        os.write(terminal, b"end")
        text = b""
        while not text.endswith(b"end"):
            text += shown.read(1024)
    assert (b"step 30/30" in text) is progress


def test_a_log_gets_no_bar(tmp_path, capsys):
    LeastSquares(tmp_path).fit(*make_rows(), max_steps=3)
    assert capsys.readouterr().err == ""


def test_a_script_says_where_a_signal_stopped_it_and_where_it_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])  # As in a script.
    preempt = At(3, lambda: signal.raise_signal(signal.SIGTERM))

    def train():
        return LeastSquares(tmp_path).fit(*make_rows(), max_steps=5, monitors=[preempt])

    with pytest.raises(Interrupted):
        train()
    train().fit(*make_rows(), steps=1, monitors=[preempt])  # A loop over fit knows that it goes on.

    said = capsys.readouterr().err.splitlines()
    assert said == ["Stopped at step 3 (interrupted by SIGTERM).", "Resuming from step 3."]
