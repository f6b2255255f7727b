import dataclasses
import json

import numpy as np
import pytest

from estimator.errors import ConfigError
from estimator.run_config import RunConfig
from tests.reference import differences


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)


@pytest.mark.parametrize(("given", "recorded", "ours"), differences.cases("run_config.json"))
def test_matches_tensorflow(given, recorded, ours, monkeypatch):
    if given["TF_CONFIG"] is not None:
        monkeypatch.setenv("TF_CONFIG", given["TF_CONFIG"])
    expected = differences.overlay(recorded["learn"], ours)

    if "error" in expected:
        with pytest.raises(ConfigError):
            RunConfig(**given["args"])
    else:
        config = RunConfig(**given["args"])
        values = {name: getattr(config, name) for name in expected} | {"tf_config": vars(config.tf_config)}
        assert {name: values[name] for name in expected} == expected
    if isinstance(recorded["get_task_id"], int):
        assert RunConfig.get_task_id() == recorded["get_task_id"]
    else:
        with pytest.raises(ConfigError):
            RunConfig.get_task_id()


@pytest.mark.parametrize("environment", ["local", "cloud"])
@pytest.mark.parametrize("jobs", [["worker"], ["master", "worker", "ps"], ["worker", "chief", "evaluator"]])
def test_every_cluster_has_exactly_one_chief(jobs, environment, monkeypatch):
    cluster = {job: [f"{job}{i}.invalid:1" for i in range(2 if job == "worker" else 1)] for job in jobs}
    chiefs = 0
    for task in [{"type": job, "index": i} for job in jobs for i in range(len(cluster[job]))]:
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task, "environment": environment}))
        chiefs += RunConfig().is_chief

    assert chiefs == 1


@pytest.mark.parametrize(
    ("tf_config", "message"),
    [
        ({"cluster": {"chief": ["a.invalid:1"], "master": ["b.invalid:1"]}}, "2 chief or master tasks"),
        ({"cluster": {"ps": ["a.invalid:1"]}}, "nothing trains"),
        ({"cluster": {"worker": "a.invalid:1"}}, "must be a list"),
        ({"cluster": ["a.invalid:1"]}, "must be a JSON object"),
        ({"task": {"index": 1.5}}, "whole number"),
        ({"task": {"type": ["worker"]}}, "unknown role"),
    ],
)
def test_a_malformed_cluster_is_explained(tf_config, message, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps(tf_config))

    with pytest.raises(ConfigError, match=message):
        RunConfig()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_cores", -1),
        ("num_cores", True),
        ("log_device_placement", "no"),
        ("gpu_memory_fraction", 1.5),
        ("tf_random_seed", 1.5),
        ("save_checkpoints_secs", float("nan")),
        ("save_checkpoints_steps", 0),
        ("keep_checkpoint_every_n_hours", None),
        ("model_dir", ""),
    ],
)
def test_a_bad_value_is_named_at_construction_and_in_replace(name, value):
    for make in RunConfig, RunConfig().replace:
        with pytest.raises(ConfigError, match=f"{name} must be .* not {value!r}"):
            make(**{name: value})


def test_arguments_keep_the_original_order():
    config = RunConfig("m", 2, True, 0.5, 7, 10, None, 20, 3, 4, "e")

    assert (config.master, config.num_cores, config.log_device_placement) == ("m", 2, True)
    assert (config.gpu_memory_fraction, config.tf_random_seed, config.save_summary_steps) == (0.5, 7, 10)
    assert (config.save_checkpoints_secs, config.save_checkpoints_steps, config.keep_checkpoint_max) == (None, 20, 3)
    assert (config.keep_checkpoint_every_n_hours, config.evaluation_master) == (4, "e")


def test_replace_changes_a_copy_and_keeps_the_cluster(monkeypatch):
    config = RunConfig(tf_random_seed=1)
    monkeypatch.setenv("TF_CONFIG", '{"task": {"index": 2}}')
    changed = config.replace(save_checkpoints_steps=np.int64(5))

    assert changed.is_chief
    assert json.dumps([changed.tf_random_seed, changed.save_checkpoints_secs, changed.save_checkpoints_steps]) == (
        "[1, null, 5]"
    )
    assert config.save_checkpoints_secs == 600
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.num_cores = 1
    with pytest.raises(ConfigError, match=r"no setting 'seed'.*tf_random_seed"):
        config.replace(seed=1)
