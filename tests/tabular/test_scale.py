"""Regression at any scale and offset of labels and features."""

import logging

import numpy as np
import pandas as pd
import pytest

import estimator
from estimator import DNNLinearCombinedRegressor, DNNRegressor, LinearRegressor, RunConfig, optimizers
from estimator.errors import DataError
from tests.helpers import Losses, weights_of

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 400))
Y = (2 * A - B + 0.1 * RNG.normal(size=400)) / 5**0.5
X = {"a": A, "b": B}
MODELS = {
    "linear": LinearRegressor,
    "dnn": lambda **settings: DNNRegressor([16], **settings),
    "combined": lambda **settings: DNNLinearCombinedRegressor(dnn_hidden_units=[16], **settings),
}


def unix_time(values, per_second, seconds=30):
    return 1_700_000_000 * per_second + (values * seconds * per_second).round().astype(np.int64)


UNITS = {
    "1e-2": lambda v: v * 1e-2,
    "1e-4": lambda v: v * 1e-4,
    "1e-30": lambda v: v * 1e-30,
    "1e20": lambda v: v * 1e20,
    "1e100": lambda v: v * 1e100,
    "float32 1e-42": lambda v: (v * 1e-42).astype(np.float32),
    "float32 1e30": lambda v: (v * 1e30).astype(np.float32),
    "near 1": lambda v: 1 + v * 1e-13,
    "s": lambda v: unix_time(v, 1),
    "ms": lambda v: unix_time(v, 10**3),
    "ns": lambda v: unix_time(v, 10**9),
    "ns within a ms": lambda v: unix_time(v, 10**9, 1e-4),
}


@pytest.fixture
def make(tmp_path):
    def make(kind="dnn", folder="run", **settings):
        return MODELS.get(kind, kind)(model_dir=tmp_path / folder, config=RunConfig(tf_random_seed=1), **settings)

    return make


def fit(model, x, y, max_steps=150, **options):
    return model.fit(x, y, batch_size=32, max_steps=max_steps, **options)


def scores_of(model, x):
    return np.concatenate([batch["scores"] for batch in model.predict(x, iterate_batches=True)])


def r_squared(model, x, y):
    y = np.asarray(y, np.float64)
    return 1 - np.square(scores_of(model, x) - y).mean(axis=0) / y.var(axis=0)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("kind", MODELS)
def test_labels_and_features_in_any_unit_are_learned_and_scored_in_that_unit(make, caplog, kind, unit):
    x, y = {"a": UNITS[unit](A), "b": UNITS[unit](B)}, UNITS[unit](Y)
    model = fit(make(kind), x, y)

    assert r_squared(model, x, y) > 0.97
    errors, results = scores_of(model, x) - y, model.evaluate(x, y, metrics=["mse", "mae"])
    expected = [np.square(errors).mean()] * 2 + [np.abs(errors).mean()]
    np.testing.assert_allclose([results[name] for name in ("loss", "mse", "mae")], expected, rtol=1e-3)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("factor", [1e-300, 1e300])
def test_features_whose_squares_overflow_or_vanish_are_learned(make, factor):
    x = {"a": A * factor, "b": B, "constant": np.full(400, 1.1e20)}
    assert r_squared(fit(make(), x, Y), x, Y) > 0.97


def test_a_float32_feature_far_from_zero_predicts_the_same_when_read_as_float64(make):
    x = {"a": unix_time(A, 1, 1000).astype(np.float32)}
    model = fit(make(), x, A)
    np.testing.assert_allclose(scores_of(model, {"a": x["a"].astype(float)}), scores_of(model, x), atol=1e-5)


@pytest.mark.parametrize("units", [(1e-6, 1e12), (1, 1e4)])
def test_each_output_has_its_own_unit(make, units):
    y = np.column_stack([A, B]) * units
    assert r_squared(fit(make(label_dimension=2), X, y), X, y).min() > 0.97


@pytest.mark.parametrize("label", [1e-30, 1.1e20])
def test_a_constant_label_is_predicted(make, label):
    np.testing.assert_allclose(scores_of(fit(make(), X, np.full(400, label)), X), label, rtol=0.3)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_table_of_times_keeps_its_digits_through_an_export(make, tmp_path, suffix):
    table, path = pd.DataFrame({"a": UNITS["ns"](A), "b": B * 1e-30, "y": UNITS["ms"](Y)}), tmp_path / f"t.{suffix}"
    getattr(table, f"to_{suffix}")(path, index=False)
    rows = getattr(estimator.data, f"read_{suffix}")(path, label="y")
    model = make().fit(input_fn=rows.repeat().batch(32), max_steps=150)

    export = estimator.load_export(model.export(tmp_path / "export"))
    assert r_squared(export, table[["a", "b"]], table["y"]) > 0.97
    np.testing.assert_array_equal(scores_of(export, table[["a", "b"]]), scores_of(model, table[["a", "b"]]))


def test_a_standardized_run_resumes_to_the_same_bits_and_warm_starts(make, tmp_path):
    y, losses = UNITS["ns"](Y), Losses()
    whole = fit(make("combined", "whole"), X, y, 20, monitors=[losses])
    fit(make("combined"), X, y, 7)
    np.testing.assert_equal(weights_of(fit(make("combined"), X, y, 20)), weights_of(whole))
    assert 0.1 < losses.by_step[1] / y.var() < 10

    warm = make("combined", "warm", warm_start_from=tmp_path / "whole")
    np.testing.assert_array_equal(scores_of(warm, X), scores_of(whole, X))


class Ridge(DNNRegressor):
    def penalty(self, variables):
        return 1e-4 * (variables["dnn/logits/weights"] ** 2).sum()


class Median(DNNRegressor):
    def loss(self, predictions, labels):
        return abs(predictions["scores"] - labels)


@pytest.mark.parametrize("unit", ["1e-30", "1e20", "s"])
@pytest.mark.parametrize("cls", [Ridge, Median])
def test_a_subclass_learns_in_any_unit(make, cls, unit):
    y = UNITS[unit](Y)
    assert r_squared(fit(make(cls, hidden_units=[16]), X, y), X, y) > 0.97


def test_plain_gradient_descent_sees_standardized_labels(make):
    y = Y * 1e20
    assert r_squared(fit(make("linear", optimizer=optimizers.SGD(0.05)), X, y), X, y) > 0.97


def test_ordinary_labels_stay_in_float32(make):
    assert scores_of(fit(make(), X, 4000 + 800 * Y, 1), X).dtype == np.float32


@pytest.mark.parametrize(("unit", "problem"), [("s", "rounds away"), ("1e-30", "to zero")])
def test_labels_that_are_not_standardised_keep_their_mathematics_with_a_warning(make, caplog, unit, problem):
    settings = {"standardize_labels": False, "optimizer": optimizers.SGD(0.5)}
    y = UNITS[unit](Y)
    model = make("linear", **settings).fit(X, y, batch_size=400, max_steps=1)
    model.evaluate(X, y)

    np.testing.assert_allclose(model.get_variable_value("linear/bias_weight"), y.mean(), rtol=1e-3)
    assert caplog.text.count("float32") == 1 and problem in caplog.text


def test_digits_that_float64_lacks_are_warned_of(make, caplog):
    fit(make(), {"a": unix_time(A, 10**9, 1e-8)}, unix_time(Y, 10**9, 1e-8), 1)
    assert "Feature 'a' ranges only from 16999" in caplog.text and "The labels range only from 16999" in caplog.text


@pytest.mark.parametrize(
    ("y", "standardize", "message"),
    [
        (Y * 1e200, None, "another unit"),
        (Y * 1e-200, None, "another unit"),
        (Y * 1e50, False, "too large for float32"),
        (np.array(["2024-01-01", "NaT"] * 200, "datetime64[s]"), None, "missing"),
    ],
)
def test_labels_that_cannot_be_scored_are_refused(make, y, standardize, message):
    with pytest.raises(DataError, match=message):
        fit(make(standardize_labels=standardize), X, y)
