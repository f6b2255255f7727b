"""An edited config or table is refused with status 2, and `--on-change restart` gives what was asked for."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from estimator import load_export
from estimator.cli import main
from tests.helpers import files_in

CONFIG = """\
model_dir: run
run_config: {tf_random_seed: 1}
estimator: {type: DNNClassifier, hidden_units: [16], optimizer: {type: Adam, learning_rate: 0.05}}
train: {input: {type: csv, path: rows.csv, label: y, split: [0, 0.8], batch_size: 64}, max_steps: 30}
eval: {input: {type: csv, path: rows.csv, label: y, split: [0.8, 1]}}
export: {}
"""
ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)).round(3), columns=list("abc"))
ROWS["y"] = (ROWS.a > 0).astype(int)
USELESS, GOOD = (f"{{type: LinearClassifier, optimizer: {{type: SGD, learning_rate: {rate}}}}}" for rate in (1e-9, 0.3))


def ensemble(*members):
    return f"estimator={{type: Ensemble, folds: 2, members: [{', '.join(members)}]}}"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `estimator NAME job.yaml ...`, and returns its status, its results and its messages."""
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(CONFIG)
    ROWS.to_csv("rows.csv", index=False)
    return lambda name, *words: (main([name, "job.yaml", *words]), *capsys.readouterr())


def served(folder):
    return [row["probabilities"].tolist() for row in load_export(f"{folder}/export").predict(ROWS[list("abc")])]


@pytest.mark.parametrize(
    ("before", "after", "rows", "line"),
    [
        ([], [], ROWS[1:], "The training data changed: rows.csv"),
        ([], [], ROWS.assign(y=1 - ROWS.y), "The training data changed: rows.csv"),
        ([], ["train.input.exclude=[a]"], ROWS, "The training data changed"),
        ([], ["train.input.split=[0, 0.5]"], ROWS, "The training data changed"),
        ([], ["train.input.shuffle=false"], ROWS, "shuffle: True -> False"),
        ([], ["estimator.activation_fn=tanh"], ROWS, "activation_fn: relu -> tanh"),
        ([], ["estimator={type: BoostedTreesClassifier}"], ROWS, "type: DNNClassifier -> BoostedTreesClassifier"),
        ([ensemble(USELESS, GOOD)], [ensemble(GOOD)], ROWS, "members.0.optimizer.learning_rate: 1e-09 -> 0.3"),
    ],
    ids=["row", "labels", "column", "split", "order", "activation", "type", "member"],
)
def test_an_edit_is_refused_and_a_restart_serves_the_new_model(command, tmp_path, before, after, rows, line):
    assert command("train", *before)[0] == 0
    rows.to_csv("rows.csv", index=False)
    files = files_in(tmp_path)

    status, out, err = command("train", *after)
    assert (status, out, files_in(tmp_path)) == (2, "", files)
    assert line in err and "--on-change restart" in err

    status, _, err = command("train", *after, "--on-change", "restart")
    assert status == 0 and line in err
    command("train", *after, "model_dir=fresh")
    assert load_export("run/export").path.name == "v000002"
    assert served("run") == served("fresh")
    scores = [json.loads(command("evaluate", *after, f"model_dir={each}", "--json")[1]) for each in ("run", "fresh")]
    assert scores[0]["loss"] == scores[1]["loss"]


@pytest.mark.parametrize("name", ["evaluate", "export"])
def test_old_weights_are_not_used_through_an_edited_activation(command, tmp_path, name):
    command("train")
    files = files_in(tmp_path)

    status, _, err = command(name, "estimator.activation_fn=tanh")

    assert (status, files_in(tmp_path)) == (2, files)
    assert "activation_fn: relu -> tanh" in err


def test_a_moved_table_and_folder_and_the_resolved_config_are_no_edit(command):
    command("train")
    Path("rows.csv").rename("moved.csv")
    Path("run").rename("moved")
    moves = "model_dir=moved", "train.input.path=moved.csv", "eval.input.path=moved.csv"

    status, _, err = command("train", *moves, "train.max_steps=35")

    assert status == 0 and "Resuming from step 30" in err
    assert main(["train", "moved/resolved.yaml"]) == 0
