"""An Ensemble's folds give honest scores, whatever the table, and cost the trained model no rows."""

import logging

import numpy as np
import pandas as pd
import pytest

from estimator import (
    BoostedTreesClassifier,
    BoostedTreesRegressor,
    Ensemble,
    LinearClassifier,
    LinearRegressor,
    RunConfig,
    load_export,
    read_csv,
)
from estimator.errors import DataError
from tests.helpers import files_in

RECALL = "recall/positive_threshold_0.500000_mean"
PRECISION = "precision/positive_threshold_0.500000_mean"


def make(folder, *members, folds=3, **options):
    return Ensemble(members, folds=folds, **options, model_dir=folder / "run", config=RunConfig(tf_random_seed=1))


def noise(rows=120):
    rng = np.random.default_rng(0)
    return pd.DataFrame(rng.normal(size=(rows, 3)).round(3), columns=list("abc")).assign(y=rng.integers(2, size=rows))


def folds_of(model):
    return np.array(model.out_of_fold["fold"].to_pylist())


@pytest.mark.parametrize(("member", "convert"), [(LinearClassifier, pd.DataFrame), (LinearRegressor, np.asarray)])
def test_copies_of_a_row_stay_in_one_fold(tmp_path, member, convert):
    table = pd.concat([noise(60)] * 3).assign(id=range(180))
    model = make(tmp_path, member()).fit(convert(table.drop(columns="y")), table.y, max_steps=1)
    first, *others = folds_of(model).reshape(3, 60)
    assert (others == first).all()
    assert np.bincount(first).tolist() == [20, 20, 20]


def test_folds_by_time_score_the_past_and_the_model_has_learned_the_newest_rows(tmp_path):
    day = np.arange(300)
    price = np.where(day < 225, 100.0, 150.0) + np.random.default_rng(0).normal(size=300)

    def fit():
        return make(tmp_path, BoostedTreesRegressor(), split_time="day").fit({"day": day}, price, max_steps=150)

    model = fit()
    exported = load_export(model.export(tmp_path / "export"))
    assert next(exported.predict({"day": np.array([300])}))["scores"] == pytest.approx(150, abs=3)
    assert model.cross_validation["BoostedTreesRegressor"]["metrics"]["rmse"]["folds"] == pytest.approx(
        [1, 1, 50], abs=1
    )
    before = files_in(tmp_path)
    assert fit().outcome.steps_run == 0
    assert files_in(tmp_path) == before


def test_folds_without_a_class_do_not_spoil_the_scores(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 2))
    y = np.arange(100) < 3
    x[:8, 0] = 9  # Five false alarms, one of which a fold without the class must hold.
    members = LinearClassifier(class_weight="balanced"), LinearClassifier(class_weight={False: 1, True: 20})
    model = make(tmp_path, *members, folds=5).fit(x, y, batch_size=32, max_steps=60)
    predicted = np.array(model.out_of_fold["classes"].to_pylist())
    for found in model.cross_validation.values():
        assert found["metrics"][RECALL]["mean"] == 1
        assert np.isnan(found["metrics"][RECALL]["folds"]).sum() == 2
        assert found["metrics"]["auc"]["mean"] > 0.9
    assert model.cross_validation["blend"]["metrics"][PRECISION]["mean"] == pytest.approx(3 / predicted.sum())
    assert model.score_out_of_fold(["recall"])["recall"]["mean"] == 1


def test_a_fold_of_one_class_trains_as_long_as_the_others(tmp_path, caplog):
    table = noise(300).assign(shop=np.arange(300) % 3)
    table["y"] = (table.a > 0) & (table.shop > 0)
    table.loc[table.shop == 0, "a"] = 1.0  # The more that is learned, the worse this fold's loss.
    caplog.set_level(logging.INFO)
    model = make(tmp_path, BoostedTreesClassifier(["a"]), split_group="shop")
    model.fit(table.drop(columns="y"), table.y, max_steps=60)
    *others, last = (int(line.rpartition(" ")[2]) for line in caplog.messages if ", fold " in line)
    assert last == max(others) > 10


@pytest.mark.parametrize(
    "options", [{"exclude": ["key"]}, {"columns": ["a", "b"], "split": (0, 0.8), "max_memory_mb": 0.001}]
)
@pytest.mark.parametrize("by", ["split_group", "split_time"])
def test_the_column_that_divides_the_folds_need_not_be_a_feature(tmp_path, by, options):
    table = noise().assign(a=np.arange(120) / 4, key=np.random.default_rng(0).permutation(120) // 10)
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    rows = read_csv(path, label="y", **options)
    model = make(tmp_path, LinearClassifier(), **{by: "key"}).fit(input_fn=rows, max_steps=1)
    keys = table.set_index("a").key[np.concatenate([features["a"] for features, _ in rows])]
    folds = model.out_of_fold.to_pandas().fold.fillna(-1).groupby(keys.to_numpy())
    assert set(folds.nunique()) == {1}
    assert folds.first().is_monotonic_increasing == (by == "split_time")
    assert "key" not in load_export(model.export(tmp_path / "export")).columns


def test_a_column_that_the_table_lacks_is_refused(tmp_path):
    noise().to_csv(path := tmp_path / "rows.csv", index=False)
    with pytest.raises(DataError, match="has no column 'customer'"):
        make(tmp_path, LinearClassifier(), split_group="customer").fit(input_fn=read_csv(path, label="y"))


def test_the_gaps_that_are_reported_are_those_of_the_whole_table(tmp_path, caplog):
    table = noise()
    caplog.set_level(logging.INFO)
    make(tmp_path, LinearClassifier()).fit({"a": table.a.mask(table.index < 30)}, table.y, max_steps=1)
    assert caplog.text.count(" missing") == caplog.text.count("for 30 missing") == 1


def held_out_in(folder, table, **options):
    model = make(folder, LinearRegressor(weight_column_name=options.pop("weights", None)), **options)
    return model.fit(table, np.arange(len(table)) % 7, max_steps=1).out_of_fold["fold"].to_pylist()


def test_a_few_words_among_dates_are_missing_times(tmp_path):
    days = pd.Series(pd.date_range("2020-01-01", periods=82).astype(str))
    days[[0, 81]] = ["2020-02-30", "unknown"]

    folds = held_out_in(tmp_path, pd.DataFrame({"day": days}), split_time="day")

    assert folds == [None] * 21 + [0] * 20 + [1] * 20 + [2] * 20 + [None]


def test_a_group_is_one_with_or_without_its_leading_zeros(tmp_path):
    shops = [f"{number:0{width}}" for width in (1, 3) for number in range(30)]

    folds = held_out_in(tmp_path, pd.DataFrame({"shop": shops, "x": np.linspace(0, 1, 60)}), split_group="shop")

    assert folds[:30] == folds[30:]


def test_a_fold_without_weight_is_named(tmp_path):
    table = pd.DataFrame({"shop": np.arange(60) // 20, "w": (np.arange(60) >= 20) * 1.0})

    with pytest.raises(DataError, match=r"fold \d is scored have the weight 0"):
        held_out_in(tmp_path, table, split_group="shop", weights="w")


@pytest.mark.parametrize("filled", [slice(10, None), slice(50, 51)])
def test_a_column_of_text_may_begin_with_none(tmp_path, filled):
    cabins = np.full(60, None)
    cabins[filled] = "aft"
    model = make(tmp_path, LinearRegressor(), folds=2)

    model.fit({"cabin": cabins, "x": np.linspace(0, 1, 60)}, np.linspace(0, 1, 60), max_steps=1)

    assert sorted(model.own_result().importance["rises"]) == ["cabin", "x"]
