import csv
import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from estimator import __version__, latest_checkpoint, list_checkpoints
from estimator.cli import main
from tests.helpers import files_in

ROOT = Path(__file__).parents[2]
TRAIN = ("train", "experiment.yaml", "train.max_steps=200")
OWN_CODE = """
import os
import numpy as np
from estimator import Estimator
from monitors import BaseMonitor

class Signal(BaseMonitor):
    def step_end(self, step, output):
        super().step_end(step, output)
        if step == 130 and "SEND" in os.environ:
            os.kill(os.getpid(), int(os.environ["SEND"]))

class Talker(Estimator):
    def build(self, features, context):
        return {"w": np.ones(1)}

    def forward(self, variables, features, context):
        return {"scores": -abs(features["x"] * variables["w"]), "text": np.full(len(features["x"]), "=1+1")}

    def loss(self, predictions, labels):
        return predictions["scores"] ** 2
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs commands in a folder that holds the starter."""

    def run(*words):
        status = main(words)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    monkeypatch.chdir(tmp_path)
    run("init", ".")
    Path("own.py").write_text(OWN_CODE)
    return run


def test_the_demo_stops_early_and_reaches_96_percent(run):
    demo = str(ROOT / "configs/digits.yaml"), "model_dir=my digits"

    trained = run("train", *demo)
    metrics = json.loads(run("evaluate", demo[0], "--json", demo[1]).out)

    assert (trained.status, metrics["examples"]) == (0, 360)
    assert metrics["accuracy"] >= 0.96
    assert "stopped early" in trained.out
    assert f"best weights, step {metrics['global_step']}" in trained.out
    assert shlex.split(trained.out.splitlines()[-1])[1:] == ["tensorboard", "--logdir", "my digits"]
    assert "\x1b" not in trained.out + trained.err


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ([], 2, "To begin, run: estimator init"),
        (["--version"], 0, f"estimator {__version__}"),
        (["train", "experiment.yaml", "--max_steps", "5"], 2, "written like train.max_steps=500"),
    ],
)
def test_first_guesses_get_a_useful_answer(capsys, words, status, text):
    with pytest.raises(SystemExit) as exit:
        main(words)

    assert exit.value.code == status
    assert text in "".join(capsys.readouterr())


def test_the_starter_takes_other_classes_and_prints_their_many_metrics_in_short_lines(run):
    for name in ("train.csv", "validation.csv", "test.csv"):
        Path(name).write_text("x,arm\n" + "".join(f"{x},{'left' if x < 20 else 'right'}\n" for x in range(40)))

    result = run(*TRAIN)

    assert (result.status, "auc_precision_recall" in result.out) == (0, True)
    assert max(map(len, result.out.splitlines())) <= 80


def test_a_classifier_that_is_given_a_quantity_points_to_a_regressor(run):
    Path("train.csv").write_text("x,y,arm\n" + "".join(f"{x},{x},{1000 * x}\n" for x in range(40)))

    assert "DNNRegressor" in run("train", "experiment.yaml", "train.max_steps=1").err


def test_the_tensorboard_command_comes_with_what_to_install_if_that_is_missing(run, monkeypatch):
    with_it = run(*TRAIN)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    monkeypatch.setenv("PATH", "")

    assert run(*TRAIN).out.removeprefix(with_it.out).strip().startswith("Install the extra `tensorboard`")


def test_init_overwrites_nothing(run):
    assert run("init", ".").status == 0
    Path("train.csv").write_text("mine")
    Path("test.csv").unlink()

    result = run("init", ".")

    assert (result.status, Path("train.csv").read_text(), Path("test.csv").exists()) == (2, "mine", False)


@pytest.mark.parametrize(
    ("ending", "more"),
    [
        ("train.max_steps=200", "train.max_steps=300"),
        ("monitors.0.early_stopping_rounds=100", "monitors.0.early_stopping_rounds=300"),
    ],
)
def test_a_finished_run_is_left_alone_until_asked_to_go_on(run, ending, more):
    first = run("train", "experiment.yaml", ending)
    files, latest = files_in(Path("run")), latest_checkpoint("run")

    second = run("train", "experiment.yaml", ending)

    assert (second.status, second.out, files_in(Path("run"))) == (0, first.out, files)
    assert "To go on" in second.err
    assert run("train", "experiment.yaml", more).status == 0
    assert latest_checkpoint("run") > latest


def test_edited_settings_are_listed_and_kept(run):
    run(*TRAIN)
    edits = "estimator.optimizer.learning_rate=5e-3", "monitors.0.early_stopping_rounds=900", "train.input.batch_size=8"

    result = run(*TRAIN, "train.max_steps=210", *edits, "--on-change", "continue")

    for change in ("learning_rate: 0.01 -> 0.005", "early_stopping_rounds: 500 -> 900", "batch_size: 64 -> 8"):
        assert change in result.err
    assert "learning_rate: 0.005" in Path("run/resolved.yaml").read_text()
    assert run("train", "run/resolved.yaml").out == result.out
    assert any(b"learning_rate: 0.005" in path.read_bytes() for path in Path("run").glob("events.*"))


@pytest.mark.parametrize(("signum", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_the_same_command_continues_after_a_signal(run, monkeypatch, signum, status):
    words = *TRAIN, "run_config.save_checkpoints_steps=20", "monitors=[own.py:Signal]"
    with monkeypatch.context() as patch:
        patch.setenv("SEND", str(int(signum)))
        child = subprocess.run([sys.executable, "-m", "estimator", *words], capture_output=True, text=True)

    resumed, straight = run(*words), run(*words, "model_dir=straight")

    assert (child.returncode, "Traceback" in child.stderr) == (status, False)
    assert "Resuming from step 1" in resumed.err
    assert resumed.out == straight.out.replace("straight", "run")
    weights = [(latest_checkpoint(name) / "variables.safetensors").read_bytes() for name in ("run", "straight")]
    assert weights[0] == weights[1]


def test_a_resolved_config_that_we_did_not_write_is_kept(run):
    Path("run").mkdir()
    Path("run/resolved.yaml").write_text("mine")

    result = run(*TRAIN)

    assert (result.status, Path("run/resolved.yaml").read_text()) == (0, "mine")
    assert "is not ours" in result.err


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (("train", "gone.yaml"), 2, "gone.yaml"),
        (("train", "."), 2, "is a folder, and a config is a YAML file. Did you mean experiment.yaml?"),
        ((*TRAIN, "train.input.label=amr"), 2, "arm"),
        ((*TRAIN, "monitors.0.early_stopping_metric=acuracy"), 2, "gives: loss, accuracy"),
        ((*TRAIN, "estimator.optimizer={type: SGD, learning_rate: 1e30}"), 3, "step"),
        (("evaluate", "experiment.yaml"), 2, "checkpoint"),
        (("inspect", "nowhere"), 2, "no run"),
        (("predict", "experiment.yaml", "--input", "test.csv", "--output", "test.csv"), 2, "replace the input"),
        (("predict", "experiment.yaml", "--input", "test.csv", "--output", "out.xlsx"), 2, ".parquet or .jsonl"),
    ],
)
def test_a_failure_has_its_status_and_a_message(run, words, status, message):
    result = run(*words)

    assert (result.status, result.out) == (status, "")
    assert message in result.err.partition("error: ")[2]


def test_predictions_agree_with_the_evaluation_with_or_without_labels(run):
    run(*TRAIN)
    rows = [line.rpartition(",") for line in Path("test.csv").read_text().splitlines()]
    Path("new.csv").write_text("".join(f"{features}\n" for features, _, _ in rows))

    result = run("predict", "experiment.yaml", "--input", "test.csv", "--output", "out.csv")
    run("predict", "experiment.yaml", "--input", "new.csv", "--output", "out.jsonl")

    classes = [row["classes"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())]
    right = [predicted == label for predicted, (_, _, label) in zip(classes, rows[1:], strict=True)]
    assert sum(right) / len(right) == json.loads(run("evaluate", "experiment.yaml", "--json").out)["accuracy"]
    assert [str(json.loads(line)["classes"]) for line in Path("out.jsonl").read_text().splitlines()] == classes
    assert "best checkpoint" in result.err


def test_a_failed_prediction_leaves_the_old_output(run):
    run(*TRAIN)
    Path("new.csv").write_text("x\n1\n")
    Path("out.csv").write_text("old")

    result = run("predict", "experiment.yaml", "--input", "new.csv", "--output", "out.csv")

    assert (result.status, Path("out.csv").read_text(), list(Path().glob(".out*"))) == (2, "old", [])


def test_predicted_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers(run):
    model = "estimator=own.py:Talker"
    run(*TRAIN, model)

    run("predict", "experiment.yaml", model, "--input", "test.csv", "--output", "out.csv")

    row = next(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert (row["text"], float(row["scores"]) <= 0) == ("'=1+1", True)


def test_inspect_shows_the_run_and_verify_finds_a_flipped_bit(run):
    run(*TRAIN)
    shown = run("inspect", "run", "--verify")
    file = latest_checkpoint("run") / "variables.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))

    verified = run("inspect", "run", "--verify", "--json")

    assert all(part in shown.out for part in ("at step 200", "best", "latest", "verified", "kB", "dnn/logits/weights"))
    assert (shown.status, run("inspect", "run").status, verified.status) == (0, 0, 1)
    assert "checksum" in json.loads(verified.out)["checkpoints"][-1]["problem"]


def test_inspect_takes_a_config_or_one_checkpoint(run):
    run(*TRAIN, "run_config.save_checkpoints_steps=100")

    assert run("inspect", "experiment.yaml") == run("inspect", "run")
    assert "latest" not in run("inspect", str(list_checkpoints("run")[0])).out


def test_a_setting_that_a_monitor_refuses_in_mid_run_is_bad_input(run):
    result = run(*TRAIN, "monitors.0.early_stopping_metric=acc")

    assert result.status == 2
    assert "watches the metric 'acc'" in result.err


def test_train_and_inspect_give_the_reason_for_ending_in_brackets(run):
    stopping = run("train", "experiment.yaml", "monitors.0.every_n_steps=5", "monitors.0.early_stopping_rounds=5")

    for result in (stopping, run("inspect", "run")):
        assert " (stopped early: loss has not improved since step " in result.out
