"""The loss of every step, `read_history`, and what `inspect` and `compare` make of them."""

import json

import numpy as np
import pytest

from estimator import NotFittedError, RunConfig, Step, read_history
from estimator.cli import main
from estimator.optimizers import SGD
from monitors import NanLoss, ValidationMonitor
from tests.helpers import Crash, LeastSquares, Losses, crash_at, make_rows

X, Y = make_rows(400)


def train(folder, max_steps=30, *monitors, y=Y, seed=0, rate=0.01):
    config = RunConfig(tf_random_seed=seed, save_checkpoints_steps=10, save_summary_steps=10, on_change="continue")
    monitors = [ValidationMonitor(X, Y, every_n_steps=10), *monitors]
    LeastSquares(folder, config, optimizer=SGD(rate)).fit(X, y, batch_size=8, max_steps=max_steps, monitors=monitors)
    return folder


def curve(folder, name):
    return {row["step"]: row["value"] for row in read_history(folder).to_pylist() if row["name"] == name}


def printed(capsys, *words):
    capsys.readouterr()
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("store", [False, True], ids=["disk", "object_store"])
def test_every_loss_is_kept_once_however_the_run_is_broken(tmp_path, store):
    folder, unbroken = f"memory://{tmp_path.name}/run" if store else tmp_path / "run", Losses()
    train(tmp_path / "unbroken", 45, unbroken)
    for step in (7, 27, 24):
        with pytest.raises(Crash):
            train(folder, 45, crash_at(step))
    train(folder, 45)
    assert curve(folder, "loss") == unbroken.by_step
    highest = {end: np.float32(max(unbroken.by_step[end - back] for back in range(10))) for end in (11, 21, 31, 41)}
    assert curve(folder, "loss_max") == highest
    assert list(curve(folder, "eval/loss")) == [10, 20, 30, 40, 45]
    if not store:
        assert sum(path.stat().st_size for path in (folder / "losses").iterdir()) == 8 * 45


def test_losses_past_the_end_of_a_shorter_rerun_are_dropped(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, 45, crash_at(19))
    assert list(curve(train(tmp_path, 12), "loss")) == list(range(1, 13))


def test_folder_without_a_run_has_no_history(tmp_path):
    with pytest.raises(NotFittedError, match="no run"):
        read_history(tmp_path / "typo")


def test_inspect_shows_the_best_and_last_metrics(tmp_path, capsys):
    scores = json.loads(printed(capsys, "inspect", train(tmp_path), "--json"))["evaluations"]["eval"]
    assert scores["best"] == {"step": 30, "metrics": {"loss": curve(tmp_path, "eval/loss")[30]}}
    assert "best, step 30" in printed(capsys, "inspect", tmp_path)


@pytest.mark.parametrize(
    ("edit", "step", "cause"),
    [({"seed": 1}, 1, "seed"), ({"rate": 0.02}, 2, "learning_rate: 0.01 against 0.02"), ({"y": Y + 1}, 1, "data")],
)
def test_compare_finds_where_runs_part_and_why(tmp_path, capsys, edit, step, cause):
    runs = train(tmp_path / "a"), train(tmp_path / "b", **edit)
    first = json.loads(printed(capsys, "compare", *runs, "--json"))["first_difference"]
    assert first["step"] == step
    assert [cause in each for each in first["causes"]] == [True]
    assert f"differ at step {step}" in printed(capsys, "compare", *runs)


def test_compare_blames_an_edit_in_mid_run_and_not_a_later_one(tmp_path, capsys):
    train(tmp_path / "b", 10)
    train(tmp_path / "b", 20, rate=0.02)
    runs = train(tmp_path / "a"), train(tmp_path / "b", 30, rate=0.02, y=Y + 1)
    result = json.loads(printed(capsys, "compare", *runs, "--json"))
    assert result["first_difference"]["step"] == 12
    assert ["after step 10" in each and "learning_rate" in each for each in result["first_difference"]["causes"]] == [
        True
    ]
    assert [list(run["settings"].values()) for run in result["runs"]] == [["0.01"], ["0.02"]]


def test_runs_that_agree_on_the_steps_they_share_have_no_first_difference(tmp_path, capsys):
    runs = train(tmp_path / "a"), train(tmp_path / "b", 15)
    assert json.loads(printed(capsys, "compare", *runs, "--json"))["first_difference"] is None


@pytest.mark.parametrize("planted", [{}, {2: 1e7}, {151: 1e7, 155: 1e3, 400: 1e4}, {90: np.nan, 91: np.nan}])
def test_inspect_lists_spikes_but_neither_early_losses_nor_an_aftermath(tmp_path, capsys, planted):
    class Scripted(Step):
        def __call__(self, requests=()):
            step = self.graph.steps_done + 1
            return {"loss": planted.get(step, 100 / step + np.random.default_rng(step).exponential())}

    class Model(LeastSquares):
        def make_step(self, dataset_fn, distribution):
            return Scripted()

    Model(tmp_path).fit(*make_rows(), max_steps=500, monitors=[NanLoss(every_n_steps=1000)])
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    listed = [spike["step"] for spike in json.loads(capsys.readouterr().out)["spikes"]]
    assert listed == [step for step in planted if step not in (155, 91)]
