"""The copies of a row stay on one side of a split. Rows that are equal by chance are spread as any others."""

import numpy as np
import pandas as pd
import pytest

from estimator import LinearClassifier, read_csv, read_excel, read_jsonl, read_parquet

FORMATS = {
    "csv": (read_csv, lambda table, path: table.to_csv(path, index=False)),
    "parquet": (read_parquet, lambda table, path: table.to_parquet(path)),
    "jsonl": (read_jsonl, lambda table, path: table.to_json(path, orient="records", lines=True)),
    "xlsx": (read_excel, lambda table, path: table.to_excel(path, index=False)),
}


def measurements(rows=150):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.permutation(rows) + 0.5, "b": rng.normal(size=rows).round(2)})
    table = table.assign(town=rng.choice(["Oslo", "Rome", None], rows), y=rng.integers(2, size=rows))
    return table.assign(b=table.b.mask(table.index % 3 == 0))


def sides(table, folder, suffix="csv", column="a", **options):
    read, write = FORMATS[suffix]
    write(table, path := folder / f"table.{suffix}")
    parts = (read(path, label="y", split=split, **options) for split in [(0, 0.8), (0.8, 1)])
    return [np.concatenate([features[column] for features, _ in part]).tolist() for part in parts]


@pytest.mark.parametrize(
    ("suffix", "options"), [*((suffix, {}) for suffix in FORMATS), ("csv", {"max_memory_mb": 0.001})]
)
def test_copies_stay_on_one_side_whatever_their_ids_and_excluded_columns(tmp_path, suffix, options):
    table = pd.concat([measurements()] * 2, ignore_index=True)
    table = table.assign(id=10**12 + table.index, key=[f"k{row}" for row in table.index], batch=table.index // 150)
    train, test = sides(table, tmp_path, suffix, exclude=["batch"], **options)
    assert (len(train), len(test)) == (240, 60)
    assert not set(train) & set(test)


@pytest.mark.parametrize("copies", [[7, 50, 99], list(range(5)) * 40], ids=["a few", "oversampled"])
def test_copies_of_some_rows_stay_on_their_side_as_the_table_grows(tmp_path, copies):
    table = measurements()
    before = sides(table, tmp_path)
    after = sides(pd.concat([table, table.iloc[copies]]), tmp_path)
    assert list(map(set, after)) == list(map(set, before))


def test_lists_count_by_their_items_in_order(tmp_path):
    tags = [[row, row + 1, 0][:: 1 if row % 2 else -1] for row in range(100)]
    table = pd.DataFrame({"tags": [*tags, [], *tags], "row": range(201), "y": 1})
    train, test = sides(table, tmp_path, "parquet", "row")
    assert not {row % 101 for row in train} & {row % 101 for row in test}


def test_a_run_that_began_by_parting_copies_keeps_its_split(tmp_path):
    table = pd.concat([measurements()] * 2)
    table.to_csv(path := tmp_path / "table.csv", index=False)
    train, test = (read_csv(path, label="y", split=split) for split in [(0, 0.8), (0.8, 1)])
    earlier = LinearClassifier(model_dir=tmp_path / "run")
    earlier.defaults_of_parent = {"split.keep_copies": False}
    earlier.fit(input_fn=train, max_steps=1)

    model = LinearClassifier(model_dir=tmp_path / "run").fit(input_fn=train, max_steps=2)
    rows = sides(measurements(300).assign(row=range(300)), tmp_path, column="row")[1]
    held_out = table.iloc[rows]
    expected = model.evaluate(held_out.drop(columns="y"), held_out.y)["loss"]
    assert model.evaluate(input_fn=test)["loss"] == pytest.approx(expected)


@pytest.mark.parametrize(("columns", "levels"), [(1, 5), (3, 4), (6, 4)])
@pytest.mark.parametrize("encode", [pd.DataFrame.copy, pd.get_dummies])
@pytest.mark.parametrize("noise", [0, 0.3])
def test_rows_that_repeat_by_chance_are_spread_evenly(tmp_path, columns, levels, encode, noise):
    rng = np.random.default_rng(0)
    codes = pd.DataFrame(rng.integers(levels, size=(1000, columns))).add_prefix("c")
    labels = (codes.sum(axis=1) + (rng.random(1000) < noise)) % 2
    table = encode(codes.astype(str)).assign(row=range(1000), y=labels)
    expected = sides(measurements(1000).assign(row=range(1000)), tmp_path, column="row")
    assert sides(table, tmp_path, column="row") == expected
