"""The audit finds what would flatter a score, and leaves real features alone."""

import numpy as np
import pandas as pd
import pytest

from estimator import Dataset
from estimator.tabular.audit import audit

ROWS = 400
A, B, NOISE = np.random.default_rng(0).normal(size=(3, ROWS))
PRICE = np.exp(5 + A + NOISE / 2).round(2)
SOLD = (A + NOISE > 0).astype(int)
SHUFFLED = np.random.default_rng(1).permutation(ROWS)
DAYS = np.datetime64("2020-01-01") + np.arange(ROWS)
WALK = NOISE.cumsum()


def findings(labels, rows=slice(None), **columns):
    table = pd.DataFrame({"a": A, "b": B, **columns}).iloc[rows]
    return audit(Dataset.from_arrays(table, np.asarray(labels)[rows]))


@pytest.mark.parametrize(
    ("labels", "column"),
    [
        (SOLD, np.arange(ROWS)),
        (SOLD, SHUFFLED * 1000 + 7),
        (SOLD, np.where(B > 2, np.nan, np.arange(ROWS))),
        (SOLD, (1 + SHUFFLED % 7).cumsum()),
        (SOLD, np.where(SOLD, "no", "yes")),
        (SOLD, np.where(B > 1, np.nan, 1 - SOLD)),
        (SOLD, np.where(SOLD, B, np.nan)),
        (SHUFFLED % 32, [f"kind {number * 5 % 32}" for number in SHUFFLED]),
        (PRICE, (PRICE * 0.93).round(1)),
        (PRICE, -np.log(PRICE)),
        (PRICE, pd.qcut(PRICE, 4, labels=["low", "fair", "high", "dear"])),
        (PRICE, PRICE > 300),
        (PRICE, PRICE // 100),
        (np.where(PRICE > 200, "dear", "cheap"), PRICE),
    ],
)
@pytest.mark.parametrize("order", ["as it is", "by label", "doubled"])
def test_running_numbers_and_restatements_of_the_label_are_left_out(labels, column, order):
    rows = {"as it is": slice(None), "by label": np.argsort(labels), "doubled": np.tile(SHUFFLED, 2)}[order]
    assert list(findings(labels, rows, x=column).exclude) == ["x"]


@pytest.mark.parametrize(
    ("labels", "column"),
    [
        (PRICE, PRICE + B),
        (SOLD, np.where(B > 2, 1 - SOLD, SOLD)),
        (SOLD, SOLD * 20 + B),
        (SOLD * 20 + B, SOLD),
        (NOISE > 0, NOISE),
        (NOISE**2, NOISE),
        (SOLD, np.sort(B * 1e6).round()),
        (np.abs(A).cumsum(), np.abs(B).cumsum()),
        (SOLD, np.full(ROWS, np.nan)),
    ],
)
def test_a_strong_feature_and_the_only_real_one_stay(labels, column):
    assert not findings(labels, x=column).exclude


def test_some_column_always_remains():
    assert not audit(Dataset.from_arrays({"x": PRICE}, PRICE * 2)).exclude


@pytest.mark.parametrize(
    ("labels", "name", "times"),
    [
        (WALK, "when", DAYS),
        (WALK, "when", pd.to_datetime(DAYS).strftime("%d/%m/%Y")),
        (WALK, "when", pd.to_datetime(DAYS).strftime("%Y%m%d").astype(int)),
        (WALK, "when", np.select([SHUFFLED < 5, np.arange(ROWS) == 0], ["", "unknown"], DAYS.astype(str))),
        (WALK, "when", pd.period_range("1920Q1", periods=ROWS, freq="Q").astype(str)),
        (WALK, "week", np.arange(ROWS)),
        (WALK, "SaleYear", 1990 + np.arange(ROWS) // 20),
        (np.where(np.arange(ROWS) / 100 + B > 2, "late", "early"), "when", DAYS),
    ],
)
def test_a_label_that_follows_a_date_is_split_by_it(labels, name, times):
    found = findings(labels, **{name: times})
    assert (found.split_time, found.exclude) == (name, {})


def test_each_of_several_series_may_follow_the_date():
    shops = np.arange(ROWS) // 10
    assert findings(shops * 100 + WALK, SHUFFLED, shop=shops, day=np.tile(DAYS[:10], 40)).split_time == "day"


def test_a_date_that_the_label_does_not_follow_splits_nothing():
    assert not findings(SOLD, np.argsort(SOLD), day=DAYS[SHUFFLED % 20]).split_time
    assert not findings(PRICE, np.tile(SHUFFLED, 3), day=DAYS).split_time
    assert not findings(WALK, date_of_birth=DAYS).split_time


def test_a_large_table_is_judged_by_a_sample():
    labels = np.arange(120_000) // 60_000
    columns = {"number": np.arange(120_000), "flag": 1 - labels, "vector": np.zeros((120_000, 2))}
    assert list(audit(Dataset.from_arrays(columns, labels)).exclude) == ["number", "flag"]
