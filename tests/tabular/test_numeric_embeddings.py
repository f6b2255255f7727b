"""`numeric_embeddings=`: robust scaling, periodic embeddings and input scales."""

import numpy as np
import pytest

from estimator import DNNClassifier, DNNLinearCombinedRegressor, DNNRegressor, RunConfig, load_export
from estimator import feature_column as fc
from estimator.cli import main
from estimator.errors import ConfigError, NotFittedError
from estimator.optimizers import SGD, Adam
from estimator.schedules import Cosine

RNG = np.random.default_rng(0)
X = {
    "age": np.where(RNG.random(400) < 0.1, np.nan, RNG.uniform(18, 80, 400)),
    "amount": RNG.lognormal(8, 2, 400) * (RNG.random(400) < 0.2),
    "constant": np.full(400, 7),
    "point": RNG.normal(size=(400, 2)).astype(np.float32),
    "shop": RNG.integers(90, size=400).astype(str),
    "town": RNG.choice(["Oslo", "Lima", ""], 400),
}
Y = np.sin(3 * X["point"][:, 0]) + (X["town"] == "Lima")


def regressor(folder, columns=None, cls=DNNRegressor, **options):
    options = {"optimizer": Adam(0.01), "numeric_embeddings": True} | options
    return cls([32], columns, folder, config=RunConfig(tf_random_seed=1, on_change="continue"), **options)


def weights(model):
    return {name: model.get_variable_value(name) for name in model.get_variable_names()}


def scores(model, x=X):
    return np.array(list(model.predict_scores(x)))


@pytest.mark.parametrize("columns", [None, ["age", "point"], ["shop", "town"]])
def test_gradients_by_hand_equal_autograds(tmp_path, columns):
    class Traced(DNNRegressor):
        def penalty(self, variables):
            return 0 * variables["dnn/logits/biases"].sum()

    options = {"optimizer": SGD(0.02), "dropout": 0.2, "activation_fn": "tanh"}
    start, by_hand, traced = (
        weights(regressor(tmp_path / name, columns, cls, **options).fit(X, Y, batch_size=64, max_steps=steps))
        for name, cls, steps in [("start", DNNRegressor, 1), ("by_hand", DNNRegressor, 8), ("traced", Traced, 8)]
    )
    for name in by_hand.keys() - {"global_step"}:
        change, expected = by_hand[name] - start[name], traced[name] - start[name]
        assert expected.any(), name
        np.testing.assert_allclose(change, expected, atol=1e-6 + 1e-3 * np.abs(expected).max(), err_msg=name)


def test_a_resumed_run_and_its_export_equal_the_unbroken_run(tmp_path):
    def train(folder, steps):
        model = DNNLinearCombinedRegressor(
            tmp_path / folder, dnn_hidden_units=[8], numeric_embeddings=True, config=RunConfig(tf_random_seed=1)
        )
        return model.fit(X, Y, batch_size=48, max_steps=steps)

    train("resumed", 11)
    resumed, straight = train("resumed", 25), train("straight", 25)

    np.testing.assert_equal(weights(resumed), weights(straight))
    exported = load_export(resumed.export(tmp_path / "export"))
    np.testing.assert_array_equal([row["scores"] for row in exported.predict(X)], scores(straight))


def test_an_outlier_does_not_hide_the_other_values(tmp_path):
    x = np.linspace(-1, 1, 1000)
    y, x[0] = np.sin(6 * x) > 0, -1e12
    accuracy = [
        DNNClassifier([32], [fc.numeric_column("x", standardize=True)], optimizer=Adam(0.01), numeric_embeddings=on)
        .fit(x, y, batch_size=64, max_steps=300)
        .evaluate(x, y)["accuracy"]
        for on in (False, True)
    ]
    assert accuracy[0] < 0.6
    assert accuracy[1] > 0.93


def test_a_linear_trend_carries_on_beyond_the_clipping(tmp_path):
    delay = {"delay": np.random.default_rng(0).lognormal(0, 1.2, 2000)}
    model = regressor(tmp_path, optimizer=Adam(Cosine(0.01, 500)))
    model.fit(delay, 3 * delay["delay"], batch_size=128, max_steps=500)
    np.testing.assert_allclose(scores(model, {"delay": np.array([30.0, 200.0])}), [90, 600], rtol=0.1)


def test_the_unit_of_a_declared_column_does_not_matter(tmp_path):
    x = RNG.normal(size=400)
    plain, huge = (
        scores(regressor(None, [fc.numeric_column("x")]).fit(each, x**2, batch_size=64, max_steps=10), each)
        for each in (x, 1e9 + 1e3 * x)
    )
    np.testing.assert_allclose(huge, plain, atol=1e-3)


def test_a_one_shot_input_loses_no_batch_to_the_statistics(tmp_path):
    batches = (({"x": np.arange(4.0) + start}, np.ones(4)) for start in range(5))
    assert regressor(tmp_path).fit(input_fn=lambda: batches).get_variable_value("global_step") == 5


def test_a_warm_start_keeps_the_scaling_and_follows_each_number(tmp_path):
    source = regressor(tmp_path / "source").fit(X, Y, batch_size=64, max_steps=30)
    options = {"warm_start_from": tmp_path / "source", "optimizer": SGD(0)}
    np.testing.assert_array_equal(scores(regressor(tmp_path / "untrained", **options)), scores(source))

    shifted = X | {"age": X["age"] * 2}
    same = regressor(tmp_path / "same", **options).fit(shifted, Y, batch_size=64, max_steps=1)
    np.testing.assert_array_equal(scores(same), scores(source))

    wider = regressor(tmp_path / "wider", **options).fit(X | {"a_first": Y}, Y, batch_size=64, max_steps=1)
    for name in ("frequencies", "phases", "mixes"):
        old, new = (model.get_variable_value(f"dnn/numeric_embeddings/{name}") for model in (source, wider))
        np.testing.assert_array_equal(new[1:], old)


@pytest.mark.parametrize("before", [False, True])
def test_switching_takes_a_warm_start_and_not_the_same_model_dir(tmp_path, before):
    columns = [fc.numeric_column("point", [2], standardize=False), "town"]
    source = regressor(tmp_path / "old", columns, numeric_embeddings=before).fit(X, Y, batch_size=64, max_steps=5)
    with pytest.raises(ConfigError, match=f"numeric_embeddings is {not before}.*--on-change restart"):
        regressor(tmp_path / "old", columns, numeric_embeddings=not before).fit(X, Y, max_steps=6)

    options = {"numeric_embeddings": not before, "warm_start_from": tmp_path / "old", "optimizer": SGD(0)}
    if not before:
        with pytest.raises(NotFittedError, match="no numeric embeddings of 'point'"):
            scores(regressor(tmp_path / "untrained", columns, **options))
    model = regressor(tmp_path / "new", columns, **options).fit(X, Y, batch_size=64, max_steps=1)
    old, new = (each.get_variable_value("dnn/hiddenlayer_0/weights") for each in (source, model))
    factor = X["point"].std(axis=0)[:, None] ** (-1 if before else 1)
    np.testing.assert_allclose(new[:4], [*old[:2] * factor, *old[2:4]], rtol=1e-5)


def test_a_setting_that_cannot_apply_is_refused():
    with pytest.raises(ConfigError, match="True or False, not 'periodic'"):
        DNNRegressor([8], numeric_embeddings="periodic")
    with pytest.raises(ConfigError, match="settings but no columns"):
        DNNLinearCombinedRegressor(linear_feature_columns=["age"], numeric_embeddings=True)


def test_yaml_switches_it_on(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{i},{i % 7}\n" for i in range(50)))
    (tmp_path / "experiment.yaml").write_text(
        "model_dir: run\n"
        "estimator: {type: DNNRegressor, hidden_units: [4], numeric_embeddings: true}\n"
        "train: {input: {type: csv, path: rows.csv, label: y}, max_steps: 2}\n"
    )
    main(["train", str(tmp_path / "experiment.yaml")])
    model = DNNRegressor([4], model_dir=tmp_path / "run", numeric_embeddings=True)
    assert model.get_variable_value("dnn/input_scales").shape == (5, 1)
