"""`estimator init --data`: from a file and a label to an export, with nothing to edit."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from estimator import load_export
from estimator.cli import main
from estimator.config import Config
from tests.helpers import make_rows

QUICK = ["estimator.folds=2", "train.max_steps=60"]


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = make_rows(200)
    return pd.DataFrame(x, columns=["a", "b", "c"]).assign(row_id=range(200), y=y)


def members():
    return [type(member).__name__ for member in Config("out/experiment.yaml").estimator().members]


@pytest.mark.parametrize("label", ["Paid: #1, 'yes'?", "12e3", "null", "größe\\"])
def test_a_table_with_any_names_and_a_missing_label_ends_in_an_export(table, label):
    table[label] = np.where(table.pop("y") > 0, "yes", "no")
    table.loc[5, label] = ""
    table.to_csv("my: {data} #1.csv", index=False)
    assert main(["init", "out", "--data", "my: {data} #1.csv", "--label", label]) == 0
    assert main(["train", "out/experiment.yaml", *QUICK]) == 0
    rows = load_export("out/run/export").predict(table[["a", "b", "c"]])
    assert np.mean([row["classes"] for row in rows] == table[label]) > 0.9


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (lambda b: b**2, ["Baseline +rmse", "rise in rmse"]),
        (
            lambda b: np.where(b > 1, "bad", "good"),
            ["Positive class +bad", "always predicting good", "actual . predicted"],
        ),
    ],
)
def test_with_no_evaluation_the_baseline_and_the_columns_that_matter_are_out_of_fold(table, capsys, labels, expected):
    table.assign(y=labels(table["b"])).to_csv("t.csv", index=False)
    assert main(["init", "out", "--data=t.csv", "--label=y"]) == 0
    for _ in range(2):  # A finished run says the same.
        capsys.readouterr()
        assert main(["train", "out/experiment.yaml", *QUICK]) == 0
        printed = capsys.readouterr().out
        assert all(re.search(each, printed) for each in [*expected, r"is shuffled\)\n +b +\+"]), printed


@pytest.mark.parametrize(
    ("labels", "options", "kind"),
    [
        (lambda y: y, [], "Regressor"),
        (lambda y: (y * 1000).round(), [], "Regressor"),
        (lambda y: y.round(), [], "Classifier"),
        (lambda y: y.round(), ["--task=regression"], "Regressor"),
        (lambda y: y > 0, [], "Classifier"),
    ],
)
def test_the_task_follows_the_labels(table, labels, options, kind):
    table.assign(y=labels(table["y"])).to_parquet("t.parquet")
    assert main(["init", "out", "--data=t.parquet", "--label=y", *options]) == 0
    assert members()[0] == f"BoostedTrees{kind}"


def test_without_lightgbm_the_config_needs_none(table, monkeypatch, capsys):
    table.to_csv("t.csv", index=False)
    monkeypatch.setattr("estimator.tabular.recipe.find_spec", lambda name: None)
    assert main(["init", "out", "--data=t.csv", "--label=y"]) == 0
    assert "extra `trees`" in capsys.readouterr().out
    assert members() and not any("Trees" in name for name in members())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data=t.csv", "both --data"),
        ("encoding=cp1252", "both --data"),
        ("--data=t.csv --label=y encodng=cp1252", "Did you mean 'encoding'"),
        ("--data=t.csv --label=y sheet=First", "options for reading csv"),
        ("--data=t.csv --label=y skip_rows=some", "skip_rows"),
        ("--data=gone.csv --label=y", "gone.csv"),
        ("--data=t.doc --label=y", "must be a table"),
        ("--data=t.csv --label=yy", "'yy'"),
        ("--data=t.csv --label=y --task=classification", "fractions"),
        ("--data=t.csv --label=same", "nothing to learn"),
    ],
)
def test_what_is_wrong_is_said_and_nothing_is_written(table, tmp_path, capsys, arguments, message):
    table.assign(same=1).to_csv("t.csv", index=False)
    assert main(["init", "out", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_what_the_audit_finds_is_said_and_written(table, capsys):
    days = np.datetime64("2020-01-01") + np.arange(200)
    table.assign(day=days, y=table["y"].cumsum(), cents=lambda rows: rows["y"] * 100).to_csv("t.csv", index=False)
    assert main(["init", "out", "--data=t.csv", "--label=y", "exclude=[c]"]) == 0
    printed = capsys.readouterr().out
    assert all(each in printed for each in ["leaves out 'row_id'", "leaves out 'cents'", "follows 'day'"])
    config = yaml.safe_load(Path("out/experiment.yaml").read_text())
    assert config["estimator"]["split_time"] == "day"
    assert config["train"]["input"]["exclude"] == ["c", "row_id", "cents"]


def two_sheets(table, name):
    with pd.ExcelWriter(name) as book:
        table.to_excel(book, sheet_name="NAME", index=False)
        table[:3].to_excel(book, sheet_name="Other", index=False)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.csv", lambda table, name: table.assign(town="Zürich").to_csv(name, index=False, encoding="cp1252")),
        (
            "t.csv",
            lambda table, name: (table[["a", "y"]].abs() + 1).to_csv(name, sep=";", decimal=",", float_format="%.3f"),
        ),
        ("t.xlsx", two_sheets),
        ("t.parquet", lambda table, name: table.assign(COLUMN=[{"k": 1}] * 200).to_parquet(name)),
    ],
)
def test_the_option_that_an_error_asks_for_is_taken_as_it_is_spelled_and_kept(table, capsys, name, save):
    save(table, name)
    command = ["init", "out", "--data", name, "--label", "y"]
    assert main(command) == 2
    option = shlex.split(capsys.readouterr().err.partition("as in: ")[2])
    assert main([*command, *option]) == 0
    assert sum(len(labels) for _, labels in Config("out/experiment.yaml").inputs()[0].build()) == 200


def test_train_prints_an_ensembles_scores_as_json(table, capsys):
    table.to_csv("t.csv", index=False)
    main(["init", "out", "--data=t.csv", "--label=y"])
    capsys.readouterr()
    assert main(["train", "out/experiment.yaml", "--json", *QUICK, "estimator.members=[LinearRegressor]"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["is_validation"]
    assert found["metrics"]["loss"] == [*found["cross_validation"].values()][-1]["metrics"]["loss"]["mean"]
    assert load_export(found["exports"][0]).columns
