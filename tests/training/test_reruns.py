"""Edits between runs: a refusal changes no file, a change is announced, and old scores are not compared with new."""

import json
import logging
import re

import numpy as np
import pytest

from estimator import Dataset, LinearClassifier, RunConfig
from estimator.cli import main
from estimator.errors import ConfigError, DataError
from estimator.loggers.tensorboard import read_curves
from estimator.optimizers import SGD
from estimator.run import Run
from monitors import BaseMonitor, EarlyStopping, PrintTensor, ValidationMonitor
from tests.helpers import Crash, LeastSquares, crash_at, files_in, make_rows

X, Y = make_rows(4000)

CONFIG = """\
model_dir: run
run_config: {tf_random_seed: 1, save_checkpoints_steps: 5, keep_checkpoint_max: 0}
estimator: {type: DNNClassifier, hidden_units: [8]}
train: {input: {type: csv, path: train.csv, label: y, batch_size: 32}, max_steps: 20}
eval: {input: {type: csv, path: held.csv, label: y}}
"""


@pytest.fixture(autouse=True)
def everything_is_logged(caplog):
    caplog.set_level(logging.INFO)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `estimator NAME job.yaml ...` on two tables, and returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(CONFIG)
    for name in ("train.csv", "held.csv"):
        write_table(tmp_path / name, LABELS)

    def run(name, *words):
        status = main([name, "job.yaml", *words])
        return status, "".join(capsys.readouterr())

    return run


LABELS = np.where(X[:, 0] > 0, "yes", "no").tolist()


def write_table(path, labels):
    path.write_text("a,y\n" + "".join(f"{a:.4f},{y}\n" for a, y in zip(X[:, 0], labels, strict=True)))


def model_in(folder):
    config = RunConfig(tf_random_seed=0, save_checkpoints_steps=5, keep_checkpoint_max=0)
    return LeastSquares(folder, config, optimizer=SGD(0.01))


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ([], 0),
        (["run_config.keep_checkpoint_max=1"], 0),
        (["run_config.keep_checkpoint_max=1", "estimator.hidden_units=[3]", "train.max_steps=30"], 2),
        (["monitors=[{type: PrintTensor, tensor_names: [nope]}]", "train.max_steps=30"], 2),
        (["monitors=[{type: ValidationMonitor, early_stopping_metric: nope}]", "train.max_steps=30"], 2),
    ],
)
def test_command_that_is_refused_or_idle_changes_no_file(command, tmp_path, edits, expected):
    command("train")
    before = files_in(tmp_path)
    status, output = command("train", *edits)
    assert status == expected, output
    assert files_in(tmp_path) == before


def test_refused_first_run_leaves_no_model_dir(tmp_path):
    with pytest.raises(ConfigError):
        model_in(tmp_path / "run").fit(X, Y, max_steps=5, monitors=[PrintTensor(["nope"])])
    assert not list(tmp_path.iterdir())


def test_final_evaluation_follows_corrected_labels(command, tmp_path):
    command("train")
    before = json.loads(command("evaluate", "--json")[1].splitlines()[0])["accuracy"]
    write_table(tmp_path / "held.csv", [*LABELS[:2001], *["no"] * 60, *LABELS[2061:]])
    _, output = command("train")
    now = json.loads(command("evaluate", "--json")[1].splitlines()[0])["accuracy"]
    assert now != before
    assert float(re.search(r"(?<!\S)accuracy\s+([\d.]+)", output)[1]) == pytest.approx(now, abs=5e-4)
    [(_, point)] = read_curves(tmp_path / "run" / "eval_one_pass")["accuracy"]
    assert point.simple_value == pytest.approx(now)


def test_evaluation_label_that_training_lacks_is_refused_before_step_1(command, tmp_path):
    write_table(tmp_path / "held.csv", [*LABELS[:-1], "perhaps"])
    status, output = command("train")
    assert status == 2
    assert re.search(r"eval\.input.*perhaps", output)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("validator", "error", "text"),
    [
        (ValidationMonitor(X, np.r_[Y[:-1] > 0, 7]), DataError, "ValidationMonitor.*7"),
        (ValidationMonitor({"other": X}, Y > 0, name="held"), DataError, "'held'"),
        (ValidationMonitor(X, Y > 0, name="a/b"), ConfigError, "a/b"),
    ],
)
def test_validation_data_that_cannot_serve_is_refused_before_step_1(tmp_path, validator, error, text):
    with pytest.raises(error, match=text):
        LinearClassifier(model_dir=tmp_path).fit(X, (Y > 0) * 1, max_steps=500, monitors=[validator, crash_at(1)])


@pytest.mark.parametrize(
    "form",
    [
        lambda y: {"x": X, "y": y},
        lambda y: {"input_fn": lambda: Dataset.from_arrays(X, y).batch(1000)},
        lambda y: {"input_fn": lambda: [({"x": X}, y)]},
    ],
    ids=["arrays", "function", "list"],
)
def test_scores_on_new_validation_data_are_not_compared_with_the_old_best(tmp_path, caplog, form):
    def train(y, max_steps):
        monitors = [ValidationMonitor(**form(y), every_n_steps=5), EarlyStopping(patience=2)]
        return model_in(tmp_path).fit(X, Y, batch_size=8, max_steps=max_steps, monitors=monitors)

    train(Y, 10)
    noisy = Y + np.random.default_rng(1).normal(scale=9, size=len(Y))
    train(noisy, 10)
    assert re.search("validation data changed.*chosen on the old data", caplog.text)
    assert train(noisy, 30).outcome.step == 30
    assert Run(tmp_path).pins()["best"].name == "ckpt-00000030"


def test_refused_evaluation_data_leaves_the_last_result(command, tmp_path):
    command("train")
    write_table(tmp_path / "held.csv", [*LABELS[:-1], "perhaps"])
    before = files_in(tmp_path)
    assert command("train")[0] == 2
    assert files_in(tmp_path) == before


def test_metric_that_does_not_suit_the_model_is_refused_before_step_1(command, tmp_path):
    for name in ("train.csv", "held.csv"):
        write_table(tmp_path / name, Y)
    status, output = command("train", "estimator.type=DNNRegressor", "eval.metrics=[auc]")
    assert status == 2
    assert re.search(r"eval\.input.*AUC", output)
    assert not (tmp_path / "run").exists()


def test_batch_size_is_part_of_the_data_only_if_steps_cut_an_evaluation_short(command):
    edits = ["eval.steps=2", "monitors=[{type: ValidationMonitor, every_n_steps: 10}]"]
    command("train", *edits, "eval.input.batch_size=8")
    _, output = command("train", *edits, "eval.input.batch_size=50")
    assert "validation data changed" in output and "The evaluation has changed" in output
    assert re.search(r"examples\s+100\b", output)

    command("train", *edits, "model_dir=whole", "eval.input.batch_size=2000")
    assert " data " not in command("train", *edits, "model_dir=whole", "eval.input.batch_size=3000")[1]


def test_rerun_with_nothing_to_train_clears_the_drafts_of_a_killed_one(command, tmp_path):
    command("train")
    before = files_in(tmp_path)
    for name in (".run.json.partial", ".resolved.yaml.partial"):
        (tmp_path / "run" / name).write_text("{")
    command("train")
    assert files_in(tmp_path) == before


def test_finished_run_needs_no_data(tmp_path, caplog):
    model_in(tmp_path).fit(X, Y, max_steps=5)
    assert model_in(tmp_path).fit(input_fn=(tmp_path / "gone").read_text, max_steps=5).outcome.step == 5
    assert "Cannot tell whether the data has changed" in caplog.text


def test_text_lands_on_its_step_and_survives_a_crash(tmp_path):
    class Sample(BaseMonitor):
        def step_end(self, step, output):
            super().step_end(step, output)
            if step % 5 == 0:
                self.session.write_text("sample", "text")

    with pytest.raises(Crash):
        model_in(tmp_path).fit(X, Y, max_steps=16, monitors=[Sample(), crash_at(13)])
    model_in(tmp_path).fit(X, Y, max_steps=16, monitors=[Sample()])
    assert [step for step, _ in read_curves(tmp_path)["sample"]] == [5, 10, 15]
