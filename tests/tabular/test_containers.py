"""A table means the same to a canned model in every format and container."""

import datetime
import decimal
import json
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import estimator as E
from estimator import feature_column as fc
from estimator.cli import main
from estimator.errors import DataError
from tests.helpers import LeastSquares, make_rows

SEEDED = E.RunConfig(tf_random_seed=0)
ROWS = 60
ALTERNATING = np.arange(40) % 2


def random_table(seed):
    rng = np.random.default_rng(seed)

    def column(values, kind=None):
        gaps = rng.random(ROWS) < rng.choice([0, 0.2])
        return pa.array([None if gap else value for value, gap in zip(values, gaps, strict=True)], kind)

    start, words = datetime.datetime(2020, 1, 1), ["warm", "cold", "dark", "tidy", "naïve", "room"]
    return pa.table(
        {
            "size": column(rng.normal(size=ROWS).round(6).tolist()),
            "rooms": column(rng.integers(-1, 5, ROWS).tolist()),
            "price": column([decimal.Decimal(int(n)).scaleb(-3) for n in rng.integers(10**6, size=ROWS)]),
            "member": column((rng.random(ROWS) < 0.5).tolist()),
            "town": column(rng.choice(["Oslo", "Zürich", "a, b", "7"], ROWS).tolist()),
            "day": column([start.date() + datetime.timedelta(int(n) * 17) for n in rng.integers(9, size=ROWS)]),
            "seen": column([start + datetime.timedelta(minutes=int(n)) for n in rng.integers(10**6, size=ROWS)]),
            "note": column([" ".join(rng.choice(words, 4)) for _ in range(ROWS)]),
            "y": rng.normal(size=ROWS).round(3),
        }
    )


def every_form(table, folder):
    """Returns the arguments that give a model this table, by the name of the format or container."""
    features, y, frame = table.drop_columns("y"), table["y"].to_numpy(), table.to_pandas()
    frame.to_csv(folder / "pandas.csv", index=False)
    shouted = (folder / "pandas.csv").read_text("utf-8").replace("True", "TRUE").replace("False", "FALSE")
    (folder / "excel.csv").write_text(shouted, "utf-8-sig")
    pl.from_arrow(table).write_csv(folder / "polars.csv")
    pq.write_table(table, folder / "table.parquet")
    (folder / "parts").mkdir()
    pq.write_table(table[:25], folder / "parts/0.parquet")
    pq.write_table(table[25:], folder / "parts/1.parquet")
    rows = [row | {"price": row["price"] and float(row["price"])} for row in table.to_pylist()]
    (folder / "table.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    pd.DataFrame(rows).to_excel(folder / "table.xlsx", index=False)
    files = dict.fromkeys(["pandas.csv", "excel.csv", "polars.csv"], E.read_csv)
    files |= {"table.parquet": E.read_parquet, "parts": E.read_parquet}
    files |= {"table.jsonl": E.read_jsonl, "table.xlsx": E.read_excel}

    frame = frame.drop(columns="y")
    masks = {name: features[name].is_null().to_numpy() for name in features.column_names}
    containers = {
        "pandas": frame,
        "nullable": frame.convert_dtypes(),
        "pandas on Arrow": features.to_pandas(types_mapper=pd.ArrowDtype),
        "pandas from CSV": pd.read_csv(folder / "excel.csv").drop(columns="y"),
        "categorical": frame.astype({"town": "category", "member": "category", "day": "category"}),
        "time zone": frame.assign(seen=frame["seen"].dt.tz_localize("Asia/Tokyo")),
        "Arrow": pa.concat_tables([features[:7], features[7:]]),
        "dictionary": features.set_column(4, "town", features["town"].dictionary_encode()).to_batches()[0],
        "polars": pl.from_arrow(features).with_columns(pl.col("town").cast(pl.Categorical)),
        "lists": features.to_pydict(),
        "lists with NaN": frame.to_dict("list"),
        "records": features.to_pylist(),
        "structured": frame.to_records(index=False),
        "masked": {name: np.ma.array(frame[name].ffill().bfill().to_numpy(), mask=masks[name]) for name in frame},
    }
    forms = {name: read(folder / name, label="y", batch_size=ROWS, shuffle=False) for name, read in files.items()}
    forms |= {name: E.Dataset.from_arrays(x, y).batch(ROWS) for name, x in containers.items()}
    return forms | {"batches of Series": lambda: [(dict(frame.items()), table["y"])]}


def scores(model, *x, **options):
    return list(model.predict_scores(*x, **options))


@pytest.mark.parametrize("seed", range(3))
def test_one_table_trains_and_predicts_alike_from_every_format_and_container(tmp_path, seed):
    forms = every_form(random_table(seed), tmp_path)
    options = {"dnn_hidden_units": [4], "config": SEEDED, "infer_dates": seed < 2, "infer_text": seed == 0}
    expected = None
    for number, (name, table) in enumerate(forms.items()):
        model = E.DNNLinearCombinedRegressor(tmp_path / f"run{number}", **options).fit(input_fn=table, max_steps=1)
        expected = expected or scores(model, input_fn=table)
        for other in forms if name in ("excel.csv", "pandas") else [name, "excel.csv", "polars"]:
            assert scores(model, input_fn=forms[other]) == expected, f"trained on {name}, predicting {other}"
    assert len(set(expected)) == ROWS


def fit(folder, x, y=ALTERNATING, **options):
    return E.LinearClassifier(model_dir=folder, config=SEEDED, **options).fit(x, y, max_steps=60)


def classes(model, *x, **options):
    return list(model.predict_classes(*x, **options))


SHOPS = np.resize([-1, 20, 30, 40], 40)  # No line separates the first and third from the others.
CATEGORIES = {
    "whole numbers": pd.Categorical(SHOPS),
    "with a gap": pd.Categorical([None, *SHOPS[1:]]),
    "fractions": pd.Categorical(SHOPS / 8),
    "intervals": pd.cut(SHOPS, [-5, 0, 25, 35, 45]),
    "UUIDs": [uuid.UUID(int=int(shop) + 1) for shop in SHOPS],
    "Arrow": pa.array(SHOPS).dictionary_encode(),
}


@pytest.mark.parametrize("kind", CATEGORIES)
def test_categories_of_any_type_are_categories(tmp_path, kind):
    x = {"shop": CATEGORIES[kind]}
    assert classes(fit(tmp_path, x), x)[1:] == ALTERNATING[1:].tolist()


def test_numbers_that_pandas_declared_as_categories_stay_so_in_parquet(tmp_path):
    pd.DataFrame({"shop": pd.Categorical(SHOPS), "y": ALTERNATING}).to_parquet(tmp_path / "shops.parquet")
    table = E.read_parquet(tmp_path / "shops.parquet", label="y", num_epochs=None)
    model = E.LinearClassifier(model_dir=tmp_path / "run").fit(input_fn=table, max_steps=60)
    assert classes(model, {"shop": [-1.0, 20.0, 30.0, 40.0]}) == [0, 1, 0, 1]

    (new := tmp_path / "new.csv").write_text("shop\n20.0\n30.0\n")
    export, out = model.export(tmp_path / "export"), tmp_path / "out.jsonl"
    assert main(["predict", str(export), "--input", str(new), "--output", str(out)]) == 0
    assert [json.loads(line)["classes"] for line in out.read_text().splitlines()] == [1, 0]


@pytest.mark.parametrize(
    "lists",
    [
        pa.array([["warm", "bright"], ["cold"], [], None] * 10),
        pa.array([[1, 2], [3], [2], [3, 4]] * 10),
        pa.array([[0.5, 1.0], [1.0, 0.5], None, [2.0, None]] * 10),
        pa.array([[0, 1], [1, 0]] * 20, pa.list_(pa.int64(), 2)),
    ],
    ids=["tags", "ids", "vectors", "whole-number vectors"],
)
def test_lists_are_read_alike_from_parquet_and_from_data_frames(tmp_path, lists):
    table = pa.table({"a": lists})
    pq.write_table(table.append_column("y", [ALTERNATING]), tmp_path / "a.parquet")
    parquet = E.read_parquet(tmp_path / "a.parquet", label="y", shuffle=False)
    frames = [table, pl.from_arrow(table), table.to_pandas(types_mapper=pd.ArrowDtype)]
    found = []
    for number, source in enumerate([parquet, *(E.Dataset.from_arrays(x, ALTERNATING).batch(40) for x in frames)]):
        model = E.LinearRegressor(model_dir=tmp_path / f"run{number}").fit(input_fn=source, max_steps=1)
        found += [scores(model, x) for x in (*frames, table.to_pandas(), table.to_pylist(), table.to_pydict())]
        found.append(scores(model, input_fn=parquet))
    assert found == [found[0]] * len(found) and found[0][0] < found[0][1]


def test_a_vector_of_another_length_is_refused(tmp_path):
    model = fit(tmp_path, pd.DataFrame({"a": [[0.5, 1.0], [1.0, 0.5]] * 20}))
    with pytest.raises(DataError, match="'a' has a row of 3 values, but the model reads 2"):
        classes(model, {"a": [[0.5, 1.0], [1.0, 2.0, 3.0]]})


def test_parquet_decimals_are_the_nearest_floats(tmp_path):
    amounts = [decimal.Decimal(n).scaleb(-3) for n in range(1_000_001, 1_000_101)]
    pq.write_table(pa.table({"one": amounts, "many": [[each] for each in amounts]}), tmp_path / "d.parquet")
    features, _ = next(iter(E.read_parquet(tmp_path / "d.parquet")))
    assert features["one"].tolist() == features["many"].values.tolist() == list(map(float, amounts))


@pytest.mark.parametrize("truths", [[True, False], ["TRUE", "FALSE"]], ids=str)
def test_truth_values_match_as_labels_and_on_the_command_line(tmp_path, truths):
    model = fit(tmp_path / "run", {"member": truths * 20}, truths * 20)
    for spelled in ([True, False], ["true", "false"], [1, 0]):
        assert model.evaluate({"member": spelled}, spelled)["accuracy"] == 1

    (tmp_path / "new.csv").write_text("member\nFALSE\nTrue\n")
    export, out = model.export(tmp_path / "export"), tmp_path / "out.jsonl"
    assert main(["predict", str(export), "--input", str(tmp_path / "new.csv"), "--output", str(out)]) == 0
    assert [json.loads(line)["classes"] for line in out.read_text().splitlines()] == truths[::-1]


def test_a_given_vocabulary_reads_booleans_as_its_text(tmp_path, caplog):
    column = fc.categorical_column_with_vocabulary_list("member", ["FALSE", "TRUE"])
    model = fit(tmp_path, {"member": ["FALSE", "TRUE"] * 20}, feature_columns=[column])
    assert classes(model, {"member": ["TRUE", "FALSE"]}) == [1, 0] and not caplog.text
    assert classes(model, {"member": [True, False]}) == [1, 0]


@pytest.mark.parametrize("values", [["upper", None, "lower"], [7, None, 3]], ids=str)
def test_the_unique_values_of_a_column_are_a_vocabulary(values):
    series = pd.Series(values)
    for column in (series, series.convert_dtypes(), series.astype("category"), pa.array(values), pl.Series(values)):
        vocabulary = fc.categorical_column_with_vocabulary_list("a", column.unique()).vocabulary_list
        assert sorted(vocabulary) == sorted(values[::2])


@pytest.mark.parametrize("town", [["u", "v"], [1.5, 2.5]], ids=["mixed", "all numbers"])
def test_one_record_or_a_list_of_them_predicts_as_its_table_does(tmp_path, town):
    frame = pd.DataFrame({"size": [1.0, np.nan, 3.0, 2.0] * 10, "town": town * 20})
    export = E.load_export(fit(tmp_path / "run", frame).export(tmp_path / "export"))

    for model in (export, E.LinearClassifier(model_dir=tmp_path / "run")):

        def logits(x, model=model):
            return [row["logits"].item() for row in model.predict(x)]

        row, expected = logits(frame.iloc[0]), pytest.approx(logits(frame[:2]))
        first, second = {"size": 1, "town": town[0], "extra": None}, {"size": None, "town": town[1]}
        assert row + logits(frame.iloc[1]) == expected
        assert logits(first) + logits(second) == expected
        assert logits([first, {"town": town[1]}]) == expected
        with pytest.raises(DataError, match="reads the feature 'size'"):
            logits({"town": town[0]})
        with pytest.raises(DataError, match="Feature 'town'"):
            logits({"size": 1.0, "town": town})


def test_a_model_of_ones_own_predicts_on_records(tmp_path):
    x, y = make_rows(8)
    model = LeastSquares(model_dir=tmp_path, optimizer=E.optimizers.SGD(0.1)).fit(x, y, max_steps=2)
    expected = pytest.approx([row["scores"] for row in model.predict(x)], rel=1e-5)
    assert [row["scores"] for row in model.predict([{"x": row, "id": "a"} for row in x.tolist()])] == expected


@pytest.mark.parametrize(
    "make", [E.BoostedTreesRegressor, lambda **usual: E.DNNRegressor([4], numeric_embeddings=True, **usual)]
)
def test_durations_are_seconds_in_any_unit_and_container(tmp_path, caplog, make):
    seconds = pd.DataFrame({"wait": np.r_[np.nan, np.arange(299) % 7 * 90.0]})
    frame, y = seconds.apply(pd.to_timedelta, unit="s"), np.arange(300.0) % 7
    model = make(model_dir=tmp_path / "run", config=SEEDED, infer_dates=True).fit(frame, y, max_steps=5)
    expected = scores(of_numbers := make(config=SEEDED).fit(seconds, y, max_steps=5), seconds)

    export = E.load_export(model.export(tmp_path / "export"))
    for x in (frame.astype("m8[ns]"), frame.to_dict("records"), pl.from_pandas(frame), seconds):
        np.testing.assert_allclose([row["scores"] for row in export.predict(x)], expected, rtol=1e-5)
    frame.astype("m8[ms]").to_parquet(file := tmp_path / "rows.parquet")
    assert main(["predict", str(export.path), "--input", str(file), "--output", str(tmp_path / "out.csv")]) == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["scores"], expected, rtol=1e-5)
    assert "drifted" not in caplog.text
    with pytest.raises(DataError, match="holds durations, but had numbers in training"):
        scores(of_numbers, frame.astype("m8[ns]"))


def test_parquet_durations_come_as_seconds_on_request(tmp_path, caplog):
    pq.write_table(pa.table({"wait": pa.array([1500], pa.duration("ms"))}), file := tmp_path / "rows.parquet")
    assert next(iter(E.read_parquet(file)))[0]["wait"].tolist() == ["1500"]
    assert "For seconds, set types: {'wait': float64}" in caplog.text
    assert next(iter(E.read_parquet(file, types={"wait": "float64"})))[0]["wait"].tolist() == [1.5]


def test_a_time_of_day_is_one_category_in_parquet_and_in_a_data_frame(tmp_path):
    frame = pd.DataFrame({"opens": [datetime.time(0), datetime.time(9, 30)] * 20})
    frame.assign(y=ALTERNATING).to_parquet(tmp_path / "rows.parquet")
    table = E.read_parquet(tmp_path / "rows.parquet", label="y")
    assert classes(fit(tmp_path / "frame", frame), input_fn=table) == ALTERNATING.tolist()
    from_file = E.LinearClassifier(model_dir=tmp_path / "file").fit(input_fn=table, num_epochs=20)
    assert classes(from_file, frame) == ALTERNATING.tolist()


@pytest.mark.parametrize(("x", "advice"), [("rows.csv", "read_csv"), (pl.LazyFrame({"size": [1, 2]}), "collect")])
def test_a_table_that_is_yet_to_be_read_is_told_how(tmp_path, x, advice):
    with pytest.raises(DataError, match=advice):
        fit(tmp_path, x)
