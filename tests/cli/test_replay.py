"""From a spike to the line of the file that caused it, and on from there without it."""

import json
import shlex

import numpy as np
import pytest

from estimator import list_variables, load_variable, read_history
from estimator.cli import main
from estimator.run import Run
from tests.helpers import files_in, make_rows

CONFIG = """
model_dir: run
run_config: {tf_random_seed: 1, save_checkpoints_steps: 20, keep_checkpoint_max: 3}
estimator: {type: LinearRegressor, optimizer: {type: Adam, learning_rate: 0.05}}
train:
  input: {type: csv, path: train.csv, label: y, batch_size: 10}
  max_steps: 300
eval:
  input: {type: csv, path: test.csv, label: y}
monitors:
  - {type: ValidationMonitor, every_n_steps: 25}
"""


@pytest.fixture
def estimator(tmp_path, monkeypatch, capfd):
    """Runs a command beside a table whose line 1,236 has a wrong label, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    for name, count in [("test.csv", 50), ("train.csv", 3000)]:
        table = np.column_stack(make_rows(count))
        table[1234:1235, 3] = 60
        np.savetxt(name, table, "%.4f", ",", header="a,b,c,y", comments="")
    (tmp_path / "c.yaml").write_text(CONFIG)

    def run(command, status=0):
        assert main(shlex.split(command.removeprefix("estimator "))) == status
        out, err = capfd.readouterr()
        return err if status else json.loads(out) if "--json" in command else out

    return run


def variables(folder):
    return {name: load_variable(folder, name).tobytes() for name, _ in list_variables(folder)}


def test_two_commands_lead_from_a_spike_to_its_line(estimator, tmp_path):
    estimator("train c.yaml")
    before = files_in(tmp_path / "run")
    spike = estimator("inspect run --json")["spikes"][0]
    assert spike["replay"] in estimator("inspect run")
    found = estimator(spike["replay"] + " --json")

    assert (found["faithful"], found["loss"], found["first_non_finite"]) == (True, spike["loss"], None)
    assert found["examples"][0]["source"].endswith("train.csv:1236")
    losses = [each["loss"] for each in found["examples"]]
    assert losses == sorted(losses, reverse=True) and len(losses) == 10
    assert all(norm > 0 for norm in found["gradient_norms"].values()) and found["gradient_norms"]
    assert files_in(tmp_path / "run") == before


@pytest.mark.parametrize("step", [1, 130, 281, 290])
def test_going_on_from_a_saved_replay_equals_a_run_that_skipped_the_step(estimator, tmp_path, step):
    estimator("train c.yaml")
    estimator(f"train c.yaml model_dir=straight train.skip_steps=[{step}]")
    assert f"--step {step} --save-as" in estimator(f"train c.yaml train.skip_steps=[{step}]", status=2)

    printed = estimator(f"replay c.yaml --step {step} --save-as new")
    assert "is faithful" in printed
    before = files_in(tmp_path / "new")
    assert estimator(f"replay c.yaml --step {step} --save-as new") == printed
    assert files_in(tmp_path / "new") == before
    estimator(printed.splitlines()[-1].strip())

    assert variables("new") == variables("straight")
    assert Run("new").pins()["best"].name == Run("straight").pins()["best"].name
    curves = [[row for row in read_history(each).to_pylist() if "loss" in row["name"]] for each in ("new", "straight")]
    assert curves[0] == curves[1]
    if step > 1:
        parting = estimator("compare run new --json")["first_difference"]
        assert parting["step"] == step and "skip_steps" in parting["causes"][0]


def test_save_as_overwrites_nothing(estimator):
    estimator("train c.yaml train.max_steps=10")
    estimator("train c.yaml train.max_steps=10 model_dir=other")
    assert "already holds files" in estimator("replay c.yaml --step 5 --save-as other", status=2)
    assert "apart from" in estimator("replay c.yaml --step 5 --save-as run", status=2)
    assert "only step 10" in estimator("replay c.yaml --step 50 --save-as new", status=2)


def test_save_as_goes_from_a_disk_to_a_store_and_back(estimator, tmp_path):
    url = f"memory:/{tmp_path}/fork"
    estimator("train c.yaml train.max_steps=10")

    assert estimator(f"replay c.yaml --step 9 --json --save-as {url}")["faithful"]
    assert estimator(f"replay c.yaml model_dir={url} --step 8 --json --save-as back")["faithful"]


def test_a_run_of_two_workers_is_replayed_by_two(estimator):
    estimator("train c.yaml train.max_steps=30 --workers 2")
    found = estimator("replay run --step 25 --json --save-as new")
    assert found["faithful"] and found["rebuilt_from"] == 24
    assert len({each["source"] for each in found["examples"]}) == 10
    assert np.mean([each["loss"] for each in found["examples"]]) == pytest.approx(found["loss"], rel=1e-4)
