"""What a Logger of the user's is told, and that it cannot harm a run."""

import copy
import json
import re
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from estimator import RunConfig
from estimator.errors import ConfigError
from estimator.loggers import Logger, background
from estimator.loggers.uris import masked
from monitors import PrintTensor, ValidationMonitor
from tests.helpers import Crash, LeastSquares, crash_at, files_in, make_rows, weights_of

X, Y = make_rows()


class Notes(Logger):
    def __init__(self):
        self.runs, self.calls = [], []

    def begin(self, run):
        self.runs.append(run)
        self.calls.append(("begin", run.resumed_step))

    def scalars(self, step, values, run=""):
        if "loss" in values:
            self.calls.append((run, step))

    def end(self, step, status):
        self.calls.append((status, step))

    def close(self):
        self.calls.append("close")


def model_in(folder, *loggers):
    config = RunConfig(tf_random_seed=1, save_summary_steps=5, save_checkpoints_steps=10, loggers=loggers)
    return LeastSquares(folder, config)


def test_a_logger_follows_a_run_through_a_failure_a_rerun_and_an_evaluation(tmp_path):
    notes = Notes()
    with pytest.raises(Crash):
        model_in(tmp_path, notes).fit(X, Y, max_steps=22, monitors=[crash_at(17)])
    assert notes.calls[0] == ("begin", 0) and notes.calls[-3:] == [("", 16), ("failed", 17), "close"]

    notes.calls.clear()
    validator = ValidationMonitor(X, Y, every_n_steps=20)
    model_in(tmp_path, notes).fit(X, Y, max_steps=22, monitors=[validator]).evaluate(X, Y, name="test")

    assert [call for call in notes.calls if call[0] != ""] == [
        *[("begin", 10), ("eval", 20), ("finished", 22), "close"],  # Not the provisional validation at step 22.
        *[("begin", None), ("eval_test", 22), ("finished", 22), "close"],
    ]
    assert len({run.id for run in notes.runs}) == 1
    assert notes.runs[-1].settings["model.type"] == "LeastSquares"


def test_a_refused_command_logs_nothing(tmp_path):
    model_in(tmp_path).fit(X, Y, max_steps=10)
    notes, before = Notes(), files_in(tmp_path)

    with pytest.raises(ConfigError):
        model_in(tmp_path, notes).fit(X, Y, max_steps=20, monitors=[PrintTensor(["missing"], every_n=1)])

    assert notes.calls == [] and files_in(tmp_path) == before


def test_only_the_chief_logs(tmp_path, monkeypatch):
    model_in(tmp_path).fit(X, Y, max_steps=10)
    cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}
    for task in ("worker", "evaluator"):
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": task, "index": 0}}))
        model_in(tmp_path, notes := Notes()).evaluate(X, Y)
        assert notes.calls == []


def test_loggers_that_raise_or_hang_cost_one_warning_each(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(background, "PATIENCE_SECS", 1)
    release = threading.Event()

    class Broken(Logger):
        def scalars(self, step, values, run=""):
            raise SystemExit("https://me:hunter2@tracker is down")

    class Stuck(Logger):
        def begin(self, run):
            release.wait()

    try:
        model = model_in(tmp_path / "a", Broken(), Stuck(), notes := Notes()).fit(X, Y, max_steps=20)
    finally:
        release.set()

    assert weights_of(model) == weights_of(model_in(tmp_path / "b").fit(X, Y, max_steps=20))
    assert notes.calls[-2:] == [("finished", 20), "close"]
    assert re.findall(r"The logger (\w+) failed", caplog.text) == ["Broken", "Stuck"]
    assert "hunter2" not in caplog.text


def test_adding_a_logger_is_no_change_of_settings_and_a_copy_shares_it(tmp_path, caplog):
    model_in(tmp_path).fit(X, Y, max_steps=10)
    model = model_in(tmp_path, notes := Notes()).fit(X, Y, max_steps=20)

    assert "loggers" not in caplog.text
    assert copy.deepcopy(model.config).loggers[0] is notes


@pytest.mark.parametrize("wrong", [Notes(), [Notes], ["https://me:hunter2@tracker"], "https://me:hunter2@tracker"])
def test_anything_but_a_list_of_loggers_is_refused(wrong):
    with pytest.raises(ConfigError, match="loggers must be") as refusal:
        RunConfig(loggers=wrong)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("uri", ["https://hunter2@h", "mysql://me:a/hunter2@h/db", "mssql://h/db?password=hunter2"])
def test_secrets_are_hidden_wherever_a_uri_holds_them(uri):
    assert "hunter2" not in masked(f"Cannot reach '{uri}'", uri)


def test_the_manuals_logger_for_weights_and_biases_works(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/loggers.md").read_text("utf-8")
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    exec(re.search(r"```py\n(import wandb.*?)```", page, re.DOTALL)[1], names := {})

    results = model_in(tmp_path, names["WandB"]("churn")).fit(X, Y, max_steps=10).evaluate(X, Y)

    run = wandb.init.return_value
    assert len({call.kwargs["id"] for call in wandb.init.call_args_list}) == 1
    assert run.log.call_args.args == ({"step": 10, "eval/loss": results["loss"]},)
    assert any("train/loss" in call.args[0] for call in run.log.call_args_list)
    assert run.finish.call_count == wandb.init.call_count == 2
