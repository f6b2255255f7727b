"""A cell means the same to a model however it is spelled: words among numbers, codes, spaces and zones."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import estimator as E
from estimator import feature_column as fc
from estimator.cli import main
from estimator.errors import DataError
from estimator.serving.servable import Servable

SEEDED = E.RunConfig(tf_random_seed=1)
INCOME = np.random.default_rng(0).normal(50, 10, 300).round(3)
ZIPS = ["02134", "10001", "00501", "94105"]
DAYS = pd.date_range("2021-01-01", periods=200, tz="Europe/Berlin")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(folder, x=None, y=None, *, rows=None, **options):
    model = E.LinearRegressor(model_dir=folder, config=SEEDED, **options)
    return model.fit(input_fn=rows, max_steps=5) if rows else model.fit(x, y, max_steps=5)


def scores(model, x):
    return np.ravel([each["scores"] for each in model.predict(x)]).tolist()


def with_gaps(gap, rows):
    cells = INCOME.astype(object)
    cells[rows] = gap
    return cells


def served(model, *instances):
    servable = Servable(E.load_export(model.export("export")))
    return servable.answer("predict", json.dumps({"instances": instances}).encode())["predictions"]


@pytest.mark.parametrize("gaps", [slice(0, None, 20), [280, 290], slice(100, None)], ids=["some", "late", "most"])
@pytest.mark.parametrize("form", ["objects", "text", "matrix"])
def test_words_among_numbers_train_and_predict_as_missing_values(form, gaps):
    def table(cells):
        if form == "matrix":
            return np.column_stack([cells, INCOME[::-1]])
        return pd.DataFrame({"income": cells.astype(str) if form == "text" and cells.dtype == object else cells})

    words = table(with_gaps("unknown", gaps))
    blanks = table(with_gaps(np.nan, gaps).astype(float))
    model = E.LinearRegressor(model_dir="words", config=SEEDED).fit(words, INCOME, batch_size=50, max_steps=5)
    clean = E.LinearRegressor(model_dir="blanks", config=SEEDED).fit(blanks, INCOME, batch_size=50, max_steps=5)
    assert scores(model, words) == scores(clean, blanks) == scores(clean, words) == scores(model, blanks)


@pytest.mark.parametrize("gaps", [slice(0, None, 20), [280, 290]], ids=["some", "rare"])
@pytest.mark.parametrize("form", ["csv", "decimal commas", "jsonl"])
def test_one_word_in_the_next_file_is_missing_as_those_of_training_were(form, gaps):
    def write(stem, incomes):
        rows = pd.DataFrame({"income": incomes, "y": np.arange(len(incomes))})
        if form == "jsonl":
            rows.to_json(f"{stem}.jsonl", orient="records", lines=True)
            return f"{stem}.jsonl"
        if form == "decimal commas":
            rows["income"] = [str(cell).replace(".", ",") for cell in incomes]
        rows.to_csv(f"{stem}.csv", index=False)
        return f"{stem}.csv"

    read = E.read_jsonl if form == "jsonl" else E.read_csv
    model = fit("run", rows=read(write("train", with_gaps("unknown", gaps)), label="y"))
    expected = scores(model, {"income": [41.25, np.nan, 63.5]})
    export = str(model.export("export"))

    assert main(["predict", export, "--input", write("next", [41.25, "unknown", 63.5]), "--output", "out.csv"]) == 0
    assert pd.read_csv("out.csv")["scores"].tolist() == pytest.approx(expected) and len(set(expected)) == 3
    assert served(model, {"income": 41.25}, {"income": "unknown"}) == pytest.approx(expected[:2])


def test_where_training_had_no_gap_a_word_is_missing_only_if_it_recurs():
    model = fit("run", {"income": INCOME}, INCOME)
    assert scores(model, {"income": with_gaps("n/a", [1, 2])}) == scores(model, {"income": with_gaps(None, [1, 2])})
    with pytest.raises(DataError, match=r"must be an array of numbers.*'fifty'"):
        scores(model, {"income": with_gaps("fifty", [1])})


def test_a_declared_column_takes_words_for_gaps_too():
    column = fc.numeric_column("income", default_value="mean")
    model = fit("run", {"income": with_gaps("unknown", [3, 9])}, INCOME, feature_columns=[column])
    assert scores(model, {"income": ["unknown"]}) == scores(model, {"income": [np.nan]})


@pytest.mark.parametrize(
    "cells",
    [
        np.array([*range(1, 149), "2A", "2B"], object),
        ["1", "2", "3", "more"],
        [f"{code:03}" for code in range(20)] + ["other"],
        pd.Categorical([*map(str, range(20)), "other"]),
    ],
    ids=["letters", "levels", "zeros", "declared"],
)
def test_codes_stay_categories(cells):
    column = pd.Series(cells).repeat(4)
    model = E.LinearRegressor(model_dir="run", config=SEEDED)
    model.fit(pd.DataFrame({"code": column}), np.arange(len(column)), batch_size=32, max_steps=1)
    assert model.load_predictor().metadata.training_data["columns"]["code"]["categories"] == len(cells)


@pytest.mark.parametrize(
    "column",
    [
        "zip",
        fc.categorical_column_with_vocabulary_list("zip", ZIPS),
        fc.categorical_column_with_vocabulary_list("zip", ["2134", "10001", "501", "94105"]),
        fc.categorical_column_with_hash_bucket("zip", 1000),
        fc.crossed_column(["zip", "kind"], 1000),
    ],
    ids=["inferred", "vocabulary", "vocabulary without zeros", "hashed", "crossed"],
)
def test_a_code_is_the_same_without_its_leading_zeros(column, caplog):
    model = fit("run", {"zip": ZIPS * 60, "kind": ["a"] * 240}, [9, 1, 5, 3] * 60, feature_columns=[column])
    expected = scores(model, {"zip": ZIPS, "kind": ["a"] * 4})
    assert len(set(expected)) == 4
    for kind in (int, float, lambda code: str(int(code)), lambda code: str(float(code))):
        assert scores(model, {"zip": list(map(kind, ZIPS)), "kind": ["a"] * 4}) == expected
    assert served(model, {"zip": 2134, "kind": "a"}) == pytest.approx(expected[:1])
    scores(model, {"zip": [501, 2134] * 300, "kind": ["a"] * 600})
    assert "drifted" not in caplog.text


def test_a_number_that_could_be_either_of_two_codes_is_refused():
    column = fc.categorical_column_with_vocabulary_list("code", ["01", "1"])
    model = fit("run", {"code": ["01", "1"]}, [0, 9], feature_columns=[column])
    assert len(set(scores(model, {"code": ["01", "1"]}))) == 2
    with pytest.raises(DataError, match="could be any of '01', '1'"):
        scores(model, {"code": [1]})


@pytest.mark.parametrize("codes", [["01", "02", "10"], ["01", "02", "2A"]])
def test_codes_in_yaml_are_those_of_the_table(tmp_path, codes):
    (tmp_path / "rows.csv").write_text("code,y\n" + "".join(f"{code},{code}\n" for code in codes) * 20)
    listed = f"[{', '.join(codes)}]"
    (tmp_path / "job.yaml").write_text(
        f"model_dir: run\nestimator:\n  type: LinearClassifier\n  label_keys: {listed}\n  feature_columns:\n"
        f"  - {{type: categorical_column_with_vocabulary_list, key: code, vocabulary_list: {listed}}}\n"
        "train: {input: {type: csv, path: rows.csv, label: y}, max_steps: 30}\n"
    )
    E.load_experiment("job.yaml").train()
    assert list(E.load_experiment("job.yaml").estimator.predict_classes({"code": codes})) == codes


def test_a_no_break_space_is_a_space_in_categories_and_classes():
    towns = ["New York", "New\u00a0York", "New York", "Oslo\u00a0", "Oslo", "Oslo"]
    model = E.LinearClassifier(model_dir="run", config=SEEDED).fit({"town": towns}, towns, max_steps=20)
    assert list(model.predict_classes({"town": ["New\u202fYork", "Oslo"]})) == ["New York", "Oslo"]
    assert model.evaluate({"town": towns}, towns)["accuracy"] == 1


SPELLINGS = {
    "pandas": lambda days: pd.DataFrame({"day": days}),
    "Arrow": lambda days: pa.table({"day": days}),
    "polars": lambda days: pl.from_arrow(pa.table({"day": days})),
    "text": lambda days: {"day": [day.isoformat() for day in days]},
    "no zone": lambda days: pd.DataFrame({"day": days.tz_localize(None)}),
}


@pytest.mark.parametrize("infer_dates", [True, False])
@pytest.mark.parametrize("trained", SPELLINGS)
def test_a_time_is_the_same_with_and_without_its_zone(trained, infer_dates):
    days = DAYS.repeat(2)
    model = fit("run", SPELLINGS[trained](days), days.day_of_week.to_numpy(), infer_dates=infer_dates)
    expected = scores(model, SPELLINGS[trained](DAYS))
    for spell in SPELLINGS.values():
        assert scores(model, spell(DAYS)) == expected
    if trained in ("pandas", "Arrow", "polars"):
        assert scores(model, SPELLINGS["text"](DAYS.tz_convert("UTC"))) == expected


def test_times_of_another_zone_are_refused_if_training_did_not_name_its_own():
    model = fit("run", SPELLINGS["text"](DAYS), DAYS.day_of_week.to_numpy())
    with pytest.raises(DataError, match=r"local times of another zone, \+1 hours"):
        scores(model, {"day": ["2021-03-01T23:00Z"]})


@pytest.mark.parametrize("spelling", ["{}-{:02}", "{1}/{0}", "{}{:02}01"])
def test_years_before_1900_are_years(spelling):
    months = [(1749 + place // 12, place % 12 + 1) for place in range(48)]
    model = fit("run", {"month": [spelling.format(*each) for each in months]}, np.arange(48))
    in_full = fit("in full", {"month": ["{}-{:02}-01".format(*each) for each in months]}, np.arange(48))
    assert scores(model, {"month": ["1750-06-01"]}) == scores(in_full, {"month": ["1750-06-01"]})


def test_a_few_values_that_are_mostly_words_are_categories(tmp_path):
    vitamins = ["enriched"] * 39 + ["100%"] * 4
    pd.DataFrame({"vitamins": vitamins}).to_csv("cereals.csv", index=False)
    assert next(iter(E.read_csv("cereals.csv")))[0]["vitamins"].tolist() == vitamins
