"""An Ensemble without members."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from estimator import Dataset, Ensemble, LinearClassifier, RunConfig, load_experiment, load_export
from estimator.errors import ConfigError, DataError, SetupChanged
from estimator.search.ensemble import automatic
from monitors import BaseMonitor
from tests.helpers import files_in

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RNG.normal(size=120), "town": RNG.choice(["north", "south"], 120)})
AMOUNT = 3 * TABLE.a + RNG.normal(size=120)
CHURN = pd.Series(np.where(AMOUNT > 0, "yes", "no"))


def ensemble(model_dir=None, on_change="refuse", **options):
    return Ensemble(folds=2, model_dir=model_dir, config=RunConfig(tf_random_seed=1, on_change=on_change), **options)


def test_one_line_learns_leaves_out_what_leaks_and_can_be_run_again_opened_and_exported(tmp_path):
    leaky = TABLE.assign(number=range(120), status=CHURN.map({"yes": "gone", "no": "active"}))
    model = ensemble(tmp_path / "run").fit(leaky, CHURN)
    expected = list(model.predict_classes(TABLE))
    before = files_in(tmp_path / "run" / f"ckpt-{model.outcome.step:08}")

    assert np.mean(model.out_of_fold["classes"].to_pylist() == CHURN) > 0.8
    assert ensemble(tmp_path / "run").fit(leaky, CHURN).outcome.steps_run == 0
    assert files_in(tmp_path / "run" / f"ckpt-{model.outcome.step:08}") == before
    assert list(Ensemble(model_dir=tmp_path / "run").predict_classes(TABLE)) == expected
    export = load_export(model.export(tmp_path / "export"))
    assert sorted(export.columns) == ["a", "town"]
    assert [each["classes"] for each in export.predict(TABLE)] == expected


def test_an_interrupted_run_ends_alike_even_if_the_recipe_has_changed(tmp_path, monkeypatch):
    class Interrupt(BaseMonitor):
        def step_end(self, step, output):
            super().step_end(step, output)
            if step == 5:
                raise KeyboardInterrupt

    straight = ensemble().fit(TABLE, AMOUNT, max_steps=10)
    with pytest.raises(KeyboardInterrupt):
        ensemble(tmp_path).fit(TABLE, AMOUNT, max_steps=10, monitors=[Interrupt()])
    monkeypatch.delattr(automatic, "plan_for")

    assert ensemble(tmp_path).fit(TABLE, AMOUNT, max_steps=10).out_of_fold == straight.out_of_fold


def test_other_data_is_refused_or_gets_members_of_its_own(tmp_path):
    model = ensemble(tmp_path, "restart").fit(TABLE, CHURN, max_steps=2)

    with pytest.raises(SetupChanged):
        ensemble(tmp_path).fit(TABLE, AMOUNT, max_steps=2)
    assert "DNNRegressor" in model.fit(TABLE, AMOUNT, max_steps=2).cross_validation


def test_a_label_that_follows_a_date_is_scored_on_later_rows():
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=120)})
    walk = np.random.default_rng(0).normal(size=120).cumsum()

    folds = ensemble().fit(days, walk, max_steps=2).out_of_fold["fold"].to_pylist()

    assert folds == [None] * 40 + [0] * 40 + [1] * 40


def test_the_task_and_the_weights_can_be_given():
    stars = np.arange(120) % 3
    rows = Dataset.from_arrays(TABLE.assign(weight=(stars == 2) * 1.0), stars)

    model = ensemble(task="regression", weight_column_name="weight").fit(input_fn=rows, max_steps=30)

    assert np.mean(list(model.predict_scores(TABLE))) > 1.5


def test_a_config_needs_only_the_type(tmp_path):
    TABLE.assign(number=range(120), y=CHURN).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "job.yaml").write_text(
        "model_dir: run\nestimator: {type: Ensemble, folds: 2}\nexport: {}\n"
        "train: {input: {type: csv, path: rows.csv, label: y}, max_steps: 2}\n"
    )

    _, [export] = load_experiment(tmp_path / "job.yaml").train_and_evaluate()

    assert sorted(load_export(export).columns) == ["a", "town"]
    assert load_experiment(tmp_path / "run" / "resolved.yaml").train_and_evaluate()[1] == [export]


def test_it_opens_any_blend_of_canned_models_with_its_threshold(tmp_path):
    model = Ensemble([LinearClassifier(threshold=0.1)], folds=2, model_dir=tmp_path).fit(TABLE, CHURN, max_steps=5)

    assert list(Ensemble(model_dir=tmp_path).predict_classes(TABLE)) == list(model.predict_classes(TABLE))


def test_it_can_be_the_first_import():
    assert subprocess.run([sys.executable, "-c", "from estimator import Ensemble"]).returncode == 0


def test_mistakes_are_named():
    with pytest.raises(DataError, match="Give y"):
        Ensemble().fit(TABLE)
    with pytest.raises(DataError, match='task="regression"'):
        Ensemble(task="classification").fit(TABLE, AMOUNT)
    with pytest.raises(ConfigError, match="Members have theirs"):
        Ensemble([LinearClassifier()], task="regression")


@pytest.mark.parametrize("labels", [CHURN, AMOUNT, (AMOUNT > 0).astype(float)])
def test_a_missing_label_costs_its_row_and_the_others_stay_in_line(tmp_path, labels):
    table = TABLE.assign(number=range(120))
    gaps = table.number.isin([0, 57, 119])
    model = ensemble(tmp_path).fit(table, labels.mask(gaps), max_steps=2)
    clean = ensemble().fit(table[~gaps], labels[~gaps], max_steps=2)

    assert model.out_of_fold["fold"].is_null().to_pylist() == gaps.tolist()
    assert model.out_of_fold.drop_null() == clean.out_of_fold
    assert ensemble(tmp_path).fit(table, labels.mask(gaps), max_steps=2).outcome.steps_run == 0


def test_a_row_of_totals_is_left_out():
    table = pd.concat([TABLE, pd.DataFrame({"a": [TABLE.a.sum()], "town": ["Total"]})])

    model = ensemble().fit(table, [*AMOUNT, AMOUNT.sum()], max_steps=2)

    assert model.out_of_fold["fold"].is_null().to_pylist() == [False] * 120 + [True]


def test_the_column_that_groups_the_folds_is_no_feature(tmp_path):
    customers = np.arange(120) // 4
    model = ensemble(split_group="customer").fit(TABLE.assign(customer=customers), CHURN, max_steps=2)

    assert (model.out_of_fold.to_pandas().groupby(customers).fold.nunique() == 1).all()
    assert sorted(load_export(model.export(tmp_path)).columns) == ["a", "town"]
