"""A final score on the rows that chose the model is called a validation score."""

import logging
from pathlib import Path

import numpy as np
import pytest

from estimator import Experiment, LinearRegressor
from estimator.cli import main

CONFIG = """\
model_dir: run
estimator: {type: LinearClassifier}
train: {input: {type: csv, path: table.csv, label: y, split: [0, 0.6], batch_size: 16}, max_steps: 4}
eval: {input: {type: csv, path: table.csv, label: y, split: [0.8, 1]}}
"""
OTHER_ROWS = "input: {type: csv, path: table.csv, label: y, split: [0.6, 0.8]}"
SAME_ROWS = "input: {type: csv, path: table.csv, label: y, split: [0.8, 1], batch_size: 3}"


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).normal(size=100)
    Path("table.csv").write_text("a,y\n" + "".join(f"{a},{int(a > 0)}\n" for a in values))


@pytest.mark.parametrize(
    ("monitors", "is_validation"),
    [
        ("", False),
        ("{type: ValidationMonitor, every_n_steps: 2}", True),
        (f"{{type: ValidationMonitor, name: own, {SAME_ROWS}}}", True),
        (f"{{type: ValidationMonitor, every_n_steps: 2, {OTHER_ROWS}}}", False),
    ],
)
def test_train_and_evaluate_say_which_it_is(capsys, monitors, is_validation):
    Path("job.yaml").write_text(f"{CONFIG}monitors: [{monitors}]\n")
    for command in "train", "train", "evaluate":
        assert main([command, "job.yaml"]) == 0
        assert ("validation" in capsys.readouterr().out.lower()) == is_validation


def test_the_rows_that_ranked_a_sweep_are_no_test_of_its_winner(capsys):
    Path("job.yaml").write_text(CONFIG + "sweep: {parameters: {train.max_steps: [4]}, metric: accuracy}\n")
    for arguments in ["sweep", "job.yaml"], ["evaluate", "run/sweep/best.yaml"]:
        assert main(arguments) == 0
        assert "validation scores" in capsys.readouterr().out


def test_an_experiment_that_validates_on_its_generator_says_so(caplog):
    def rows():
        yield np.eye(2), np.ones(2)

    with caplog.at_level(logging.INFO):
        Experiment(
            LinearRegressor(model_dir="run"), rows, rows, train_steps=1, min_eval_frequency=1
        ).train_and_evaluate()
    assert "validation scores" in caplog.text
