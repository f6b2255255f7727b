"""Declared numbers and a regressor's labels are standardised, and a warm start converts between the two ways."""

import numpy as np
import pytest

import estimator as E
from estimator import DNNClassifier, DNNLinearCombinedRegressor, LinearRegressor, RunConfig, load_export
from estimator import feature_column as fc
from estimator.errors import ConfigError

SEEDED = RunConfig(tf_random_seed=1)
RNG = np.random.default_rng(0)
X = {"area": RNG.uniform(30, 200, 500), "rooms": RNG.integers(1, 7, 500).astype(float)}
PRICE = 3000 * X["area"] + 20_000 * X["rooms"]


def scores(model):
    return next(model.predict(X, iterate_batches=True))["scores"]


def test_a_declared_column_does_not_spoil_a_regressor_or_its_export(tmp_path):
    area = fc.numeric_column("area")
    model = LinearRegressor(["rooms", area, fc.bucketized_column(area, [100])], tmp_path / "run", config=SEEDED)
    assert model.fit(X, PRICE, max_steps=300).evaluate(X, PRICE, metrics=["r2"])["r2"] > 0.99
    np.testing.assert_array_equal(scores(load_export(model.export(tmp_path / "served"))), scores(model))


def test_declared_columns_learn_whatever_their_units(tmp_path):
    x = X | {"income": RNG.uniform(2e4, 2e5, 500)}
    model = DNNClassifier([16], list(map(fc.numeric_column, x)), tmp_path, config=SEEDED)
    assert model.fit(x, X["rooms"] > 3, max_steps=200).evaluate(x, X["rooms"] > 3)["accuracy"] > 0.95


def test_without_standardising_the_weights_are_in_the_units_of_the_data(tmp_path):
    columns = [fc.numeric_column("area", standardize=False)]
    model = LinearRegressor(columns, tmp_path, config=SEEDED, standardize_labels=False).fit(X, PRICE, max_steps=3)
    weight = model.get_variable_value("linear/area/weight").item()
    np.testing.assert_allclose(scores(model), weight * X["area"] + model.get_variable_value("linear/bias_weight"), 1e-5)


def test_what_a_subclass_makes_of_the_numbers_is_not_scaled_by_those_of_the_input(tmp_path):
    class InLogs(LinearRegressor):
        def transform(self, features, labels):
            return super().transform({"area": np.log(features["area"] / 100)}, labels)

    y = np.log(X["area"] / 100)
    model = InLogs([fc.numeric_column("area")], tmp_path, config=SEEDED).fit(X, y, max_steps=300)
    np.testing.assert_allclose(scores(model), y, atol=0.01)


@pytest.mark.parametrize(("before", "after"), [(False, None), (None, False), (None, None)])
def test_a_warm_start_predicts_as_its_source_however_either_is_scaled(tmp_path, before, after):
    def make(name, standardize, **options):
        columns = [fc.numeric_column(key, standardize=standardize) for key in X]
        towers = {"linear_feature_columns": columns, "dnn_feature_columns": columns, "dnn_hidden_units": [4]}
        return DNNLinearCombinedRegressor(tmp_path / name, standardize_labels=standardize, **towers, **options)

    source = make("source", before, config=SEEDED).fit(X, PRICE / 1000, max_steps=20)
    still = E.optimizers.SGD(1e-20)
    model = make("run", after, warm_start_from=source.model_dir, linear_optimizer=still, dnn_optimizer=still)
    np.testing.assert_allclose(scores(model), scores(source), rtol=1e-4)
    np.testing.assert_allclose(scores(model.fit(X, PRICE / 500, max_steps=1)), scores(source), rtol=1e-4)
    same = np.array_equal(*(each.get_variable_value("dnn/logits/weights") for each in (source, model)))
    assert same == (before == after)


def test_the_settings_are_true_or_false():
    with pytest.raises(ConfigError, match="standardize must be True or False"):
        fc.numeric_column("area", standardize="no")
    with pytest.raises(ConfigError, match="standardize_labels must be True or False"):
        LinearRegressor(standardize_labels="no")


def test_a_declared_vector_of_fractions_keeps_its_scale_also_through_a_warm_start(tmp_path):
    rng = np.random.default_rng(0)
    tf_idf = rng.random((200, 50)) * (rng.random((200, 50)) < 0.05)

    def model(name, standardize=None, **options):
        column = fc.numeric_column("x", 50, standardize=standardize)
        return E.LinearClassifier([column], tmp_path / name, config=SEEDED, **options)

    def loss(name, standardize=None):
        return model(name, standardize).fit(tf_idf, labels, max_steps=20).evaluate(tf_idf, labels)["loss"]

    labels = tf_idf[:, :10].any(axis=1)
    assert loss("open") == loss("off", standardize=False) != loss("on", standardize=True)
    warm = model("warm", warm_start_from=tmp_path / "open")
    assert warm.evaluate(tf_idf, labels)["loss"] == pytest.approx(loss("open"), rel=1e-4)


@pytest.mark.parametrize("unit", [1e-4, 1])
def test_with_declared_columns_a_rate_of_sgd_suits_labels_in_any_unit(tmp_path, unit):
    columns = list(map(fc.numeric_column, X))
    model = DNNLinearCombinedRegressor(
        tmp_path, dnn_feature_columns=columns, dnn_hidden_units=[8], dnn_optimizer=E.optimizers.SGD(0.05), config=SEEDED
    )
    assert model.fit(X, PRICE * unit, max_steps=200).evaluate(X, PRICE * unit, metrics=["r2"])["r2"] > 0.95


def test_spelling_out_what_is_inferred_by_default_is_no_edit(tmp_path):
    LinearRegressor(model_dir=tmp_path).fit(X, PRICE, max_steps=1)
    spelled = LinearRegressor(model_dir=tmp_path, infer_dates=True, infer_text=True)
    assert spelled.fit(X, PRICE, max_steps=2).outcome.steps_run == 1
