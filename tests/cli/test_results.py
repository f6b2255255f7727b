import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from estimator.cli import main
from tests.helpers import files_in

CONFIG = """
model_dir: run
run_config: {{tf_random_seed: 1}}
estimator: {estimator}
train: {{input: {{type: csv, path: loans.csv, label: {label}, exclude: [{other}], batch_size: 64}}, max_steps: 60}}
eval: {{input: {{type: csv, path: held.csv, label: {label}, exclude: [{other}]}}}}
export: {{}}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*words):
        status = main(words)
        out, run.err = capsys.readouterr()
        assert status == 0, run.err
        return out

    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    days = np.datetime64("2020-01-01") + rng.integers(0, 365, 900)
    table = pd.DataFrame({"debt": rng.normal(5, 1, 900), "noise": rng.normal(size=900), "signed": days})
    table["cost"] = 3 * table.debt + 3 * np.is_busday(days) + rng.normal(size=900)
    table["status"] = np.where(table.cost > 21, "bad", "good")
    table[:600].to_csv("loans.csv", index=False)
    run.held = table[600:].sort_values("debt")
    run.held.to_csv("held.csv", index=False)
    return run


def test_a_classifier_shows_its_positive_class_a_baseline_and_the_class_that_it_misses(run):
    model = "{type: LinearClassifier, threshold: 0.001, class_weight: {bad: 0.5}, label_keys: [bad, good]}"
    Path("c.yaml").write_text(CONFIG.format(estimator=model, label="status", other="cost"))

    for out in (run("train", "c.yaml"), run("evaluate", "c.yaml")):
        assert re.search(r"Positive class +good, predicted above the threshold 0.001", out)
        assert re.search(r"\nbad +- +0.000 +0.000\n", out)
        assert f"accuracy {(run.held.status == 'good').mean():.4g} (always predicting good)" in out
        assert "0.500000" not in out and "labels/" not in out
    assert "recall/positive_threshold_0.500000_mean" in json.loads(run("evaluate", "c.yaml", "--json"))

    shown = run("inspect", "run/export")
    assert re.search(r"debt +number .* median", shown) and re.search(r"good +positive, .* 0.001", shown)
    export = json.loads(run("inspect", "run/export/v000001", "--json"))["export"]
    assert (list(export["columns"]), export["classes"]) == (["debt", "noise", "signed"], ["bad", "good"])


@pytest.mark.parametrize("form", ["{}", "{{type: Ensemble, folds: 2, members: [{}]}}"])
def test_a_regressor_shows_rmse_and_the_columns_that_matter_and_a_rerun_repeats_them(run, form):
    model = form.format("{type: LinearRegressor, infer_dates: true}")
    Path("c.yaml").write_text(CONFIG.format(estimator=model, label="cost", other="status"))

    first, before = run("train", "c.yaml"), files_in(Path("run"))

    assert run("train", "c.yaml") == first and files_in(Path("run")) == before
    loss = json.loads(run("evaluate", "c.yaml", "--json"))["loss"]
    for out in (first, run("evaluate", "c.yaml")):
        assert re.search(rf"rmse +{loss**0.5:.4g}", out)
        assert re.search(rf"r2 +{1 - loss / run.held.cost.var(ddof=0):.4g}", out)
        assert f"rmse {run.held.cost.std(ddof=0):.4g} (always predicting the mean" in out
        assert re.findall(r"\n  (\S+) +\+", out)[:2] == ["debt", "signed"]

    run.held.assign(debt=run.held.debt * 60).to_csv("new.csv", index=False)
    for source in ("c.yaml", "run/export"):
        run("predict", source, "--input", "new.csv", "--output", "out.csv")
        assert re.findall(r"warning: Feature '(\w+)' has drifted", run.err) == ["debt"]
