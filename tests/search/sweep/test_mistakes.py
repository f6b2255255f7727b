import sys

import pytest

from estimator.config import Config
from tests.search.sweep import project
from tests.search.sweep.project import RATE

RATES = f"parameters: {{{RATE}: [0.1, 0.2]}}"


def values(text, key=RATE):
    return f"parameters: {{{key}: {text}}}"


def write(folder, block):
    project.write(folder, {})
    (folder / "sweep.yaml").write_text(project.CONFIG.removesuffix("\n") + f" {{{block}}}\n")


@pytest.mark.parametrize(
    "block, key, words",
    [
        ("trials: 3", "sweep", "'parameters' is missing"),
        (f"{RATES}, trails: 3", "sweep.trails", "Did you mean 'trials'"),
        (f"{RATES}, parallel: 0", "sweep.parallel", "greater than 0"),
        (f"{RATES}, metric: los", "sweep.metric", "Did you mean 'loss'"),
        (f"{RATES}, metric: examples", "sweep.metric", "Add minimize"),
        (f"{RATES}, sampler: TPESampler", "sweep", "'trials' is missing"),
        (f"{RATES}, sampler: TPESamplr, trials: 2", "sweep.sampler", "Did you mean 'TPESampler'"),
        (f"{RATES}, sampler: {{type: TPESampler, sead: 1}}, trials: 2", "sweep.sampler.sead", "Did you mean 'seed'"),
        (f"{RATES}, pruner: ThresholdPruner", "sweep.pruner", "lower or upper"),
        (f"{RATES}, pruner: own:Trouble", "sweep.pruner", "Expected BasePruner"),
        ("parameters: [1]", "sweep.parameters", "Expected a block"),
        (values("[1]", RATE[:-1]), f"sweep.parameters.{RATE[:-1]}.0", "Did you mean 'learning_rate'"),
        (values("[a, b]", "model_dir"), "sweep.parameters.model_dir", "cannot differ"),
        (values("[10]", "monitors.7.every_n_steps"), "monitors.7", "a list of 2"),
        (values("0.1"), f"sweep.parameters.{RATE}", "Expected a list"),
        (values("[]"), f"sweep.parameters.{RATE}", "at least one"),
        (values("[0.1, fast]"), f"sweep.parameters.{RATE}.1", "fast"),
        (values("[0.1, -1]"), f"sweep.parameters.{RATE}.1", "-1"),
        (values("[0.1, 1e-1]"), f"sweep.parameters.{RATE}.1", "twice"),
        (values("{low: 0.1}"), f"sweep.parameters.{RATE}", "'high' is missing"),
        (values("{low: 0.2, high: 0.1}"), f"sweep.parameters.{RATE}", "low must be below high"),
        (values("{low: 0, high: 0.1, log: true}"), f"sweep.parameters.{RATE}.low", "above 0"),
        (values("{low: 0, high: 1}"), f"sweep.parameters.{RATE}", "write low: 0.0"),
        (values("{low: 0.1, high: 0.2}"), f"sweep.parameters.{RATE}", "A grid cannot"),
        (values("{low: 1, high: 1000000}"), "sweep.parameters", "1,000,000 points"),
        (values("[30, 5]", "train.max_steps"), "sweep", "would get no score"),
        (
            values("{low: 1e1, high: 1e2}", "train.max_steps") + ", sampler: RandomSampler, trials: 2",
            "sweep.parameters.train.max_steps",
            "whole number",
        ),
    ],
)
def test_a_mistake_is_named_with_its_place_before_anything_is_written(tmp_path, sweep, block, key, words):
    write(tmp_path, block)
    result = sweep()

    assert result.status == 2
    assert result.err.startswith(f"error: sweep.yaml:11: {key}: ") and words in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "overrides, words",
    [
        ([f"{RATE}=0.5"], "The sweep sets this key"),
        (["monitors=[]", "eval=null"], "Trials need a score"),
        (["monitors=[]", "sweep.pruner=MedianPruner"], "Add a ValidationMonitor"),
    ],
)
def test_a_config_that_does_not_fit_its_sweep_is_refused(tmp_path, sweep, overrides, words):
    write(tmp_path, RATES)
    result = sweep(*overrides)

    assert result.status == 2 and words in result.err


def test_without_optuna_the_error_says_what_to_install(tmp_path, sweep, monkeypatch):
    write(tmp_path, f"{RATES}, pruner: MedianPruner")
    monkeypatch.setitem(sys.modules, "optuna", None)
    monkeypatch.delitem(sys.modules, "estimator.search.sweep.study", raising=False)

    assert "sweep.pruner: This needs optuna. Install the extra `sweep`" in sweep().err


def test_other_commands_take_the_config_as_it_is_written(tmp_path, sweep):
    write(tmp_path, values("[0.5]"))

    assert Config("sweep.yaml").estimator().optimizer.learning_rate == 0.1


@pytest.mark.parametrize(
    "block, override, key",
    [
        (f"{RATES}, metric: loss", "monitors.0.early_stopping_metric=los", "monitors.0.early_stopping_metric"),
        (RATES, "monitors.1={type: EarlyStopping, metric: los, patience: 2}", "monitors.1.metric"),
        (values("[loss, los]", "monitors.0.early_stopping_metric"), "sweep.trials=2", "early_stopping_metric.1"),
    ],
)
def test_a_metric_that_a_monitor_would_not_find_is_refused_before_any_trial(tmp_path, sweep, block, override, key):
    write(tmp_path, block)
    result = sweep(override)

    assert result.status == 2 and f"{key}: The evaluation has no metric 'los'" in result.err
    assert not (tmp_path / "run").exists()


def test_a_refused_sweep_changes_no_file_and_the_next_clears_what_a_kill_left(tmp_path, sweep):
    write(tmp_path, values("[0.1]"))
    assert sweep().status == 0
    finished = project.stored_in(tmp_path)
    for name in (".sweep.json.partial", ".best.yaml.partial"):
        (tmp_path / "run/sweep" / name).write_text("half")
    killed = project.stored_in(tmp_path)

    assert sweep("train.max_steps=40").status == 2 and project.stored_in(tmp_path) == killed
    assert sweep().status == 0 and project.stored_in(tmp_path) == finished
