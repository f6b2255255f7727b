import csv
import json
import subprocess
import sys

import lightgbm
import numpy as np
import pytest

from estimator import (
    BoostedTreesClassifier,
    BoostedTreesRegressor,
    Dataset,
    DNNClassifier,
    LinearClassifier,
    RunConfig,
    SKCompat,
    SparseTensor,
    load_export,
    read_history,
)
from estimator import feature_column as fc
from estimator.cli import main
from estimator.errors import ConfigError, DataError, EstimatorError
from monitors import ValidationMonitor

FAST = {"learning_rate": 0.3, "num_leaves": 8}


def make_table(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    x = {
        "age": rng.normal(50, 1, rows),
        "income": np.where(rng.random(rows) < 0.3, np.nan, rng.normal(size=rows)),
        "town": rng.choice(list("abcdefgh"), rows),
    }
    return x, x["age"] - 51 + 2 * np.isnan(x["income"]) + np.isin(x["town"], list("ace")) + rng.normal(0, 0.3, rows)


TASKS = {
    "binary": (BoostedTreesClassifier, lambda z: np.where(z > 0, "yes", "no"), {}),
    "three classes": (BoostedTreesClassifier, lambda z: np.digitize(z, [-0.5, 1]), {}),
    "regression": (BoostedTreesRegressor, lambda z: z, {}),
    "two outputs": (BoostedTreesRegressor, lambda z: np.stack([z, 1e-6 * z**2], 1), {"label_dimension": 2}),
    "two medians": (
        BoostedTreesRegressor,
        lambda z: np.stack([z, 1e-6 * z**2], 1),
        {"label_dimension": 2, "objective": "absolute_error"},
    ),
    "poisson": (BoostedTreesRegressor, lambda z: np.exp(z).round(), {"objective": "poisson"}),
}
X, Z = make_table()


def seeded(folder, cls=BoostedTreesRegressor, cores=1, **settings):
    return cls(model_dir=folder, config=RunConfig(tf_random_seed=1, num_cores=cores), **FAST | settings)


def trees_of(model):
    return model.get_variable_value("trees/model").tobytes()


def scores(model, x):
    return np.array([each["scores"] for each in model.predict(x)])


@pytest.mark.parametrize("task", TASKS)
def test_a_resumed_run_has_the_same_trees_and_validations_on_any_number_of_threads(tmp_path, task, caplog):
    cls, label, settings = TASKS[task]
    (x, z), (held_x, held_z) = make_table(2100), make_table(seed=1)

    def train(name, max_steps, cores):
        validator = ValidationMonitor(held_x, label(held_z), batch_size=150, every_n_steps=4)
        model = seeded(tmp_path / name, cls, cores, **settings)
        return model.fit(x, label(z), max_steps=max_steps, monitors=[validator]), validator

    train("resumed", 5, cores=2)
    (resumed, ours), (straight, theirs) = train("resumed", 12, cores=1), train("straight", 12, cores=1)

    assert trees_of(resumed) == trees_of(straight)
    assert ours.best_metrics == theirs.best_metrics
    assert ours.best_metrics == straight.evaluate(held_x, label(held_z), batch_size=150, checkpoint_path="best")
    assert "bit for bit" not in caplog.text


def test_rounds_that_find_no_split_resume_exactly(tmp_path):
    x, y, settings = {"a": np.arange(30.0) / 7}, np.arange(30.0), {"min_child_weight": 8, "min_child_samples": 1}
    for step in range(1, 9):
        resumed = seeded(tmp_path / "resumed", subsample=0.6, **settings).fit(x, y, max_steps=step)
    straight = seeded(tmp_path / "straight", subsample=0.6, **settings).fit(x, y, max_steps=8)

    assert trees_of(resumed) == trees_of(straight)
    assert 2 < trees_of(straight).count(b"Tree=") < 9


@pytest.mark.parametrize("sampled", ["subsample", "colsample_bynode"])
def test_the_seed_decides_the_sampling(tmp_path, sampled):
    def train(seed):
        settings = {"subsample": 1, "colsample_bynode": 1, sampled: 0.5}
        model = BoostedTreesRegressor(None, tmp_path / str(seed), config=RunConfig(tf_random_seed=seed), **settings)
        return trees_of(model.fit(X, Z, max_steps=3))

    assert train(1) != train(2)


def test_without_sampling_the_model_is_that_of_plain_lightgbm(tmp_path):
    matrix, y = np.stack([X["age"], X["income"]], 1), Z > 0
    settings = {"subsample": 1, "colsample_bynode": 1, "min_child_samples": 10, "reg_lambda": 1, "max_delta_step": 2}
    model = seeded(tmp_path, BoostedTreesClassifier, **settings).fit(matrix, y, max_steps=5)
    start = np.log((y.sum() + 0.5) / ((~y).sum() + 0.5))
    data = lightgbm.Dataset(matrix, y, init_score=np.full(len(y), start))
    plain = lightgbm.train({"objective": "binary", "verbosity": -1, "num_threads": 1} | FAST | settings, data, 5)

    logits = [each["logits"][0] for each in model.predict(matrix)]
    np.testing.assert_allclose(logits, start + plain.predict(matrix, raw_score=True), atol=1e-5)
    np.testing.assert_allclose(logits, lightgbm.Booster(model_str=trees_of(model).decode()).predict(matrix), atol=1e-6)


def test_batches_shuffling_and_the_kind_of_input_change_no_tree(tmp_path):
    def refilling():
        buffers = {name: column[:100].copy() for name, column in X.items()}
        for start in range(0, 400, 100):
            for name, column in X.items():
                buffers[name][:] = column[start : start + 100]
            yield buffers, Z[start : start + 100]

    inputs = [
        {"x": X, "y": Z, "batch_size": 7, "max_steps": 4},
        {"x": X, "y": Z, "num_epochs": 4},
        {"input_fn": Dataset.from_arrays(X, Z).shuffle().batch(64), "max_steps": 4},
        {"input_fn": refilling, "num_epochs": 4},
        {"input_fn": lambda once=refilling(): once, "max_steps": 4},  # noqa: B008
    ]
    assert len({trees_of(seeded(tmp_path / str(n)).fit(**each)) for n, each in enumerate(inputs)}) == 1


def test_early_stopping_pins_the_best_and_a_rerun_trains_nothing(tmp_path):
    def train():
        validator = ValidationMonitor(*make_table(seed=1), every_n_epochs=5, early_stopping_rounds=10)
        return seeded(tmp_path).fit(X, Z, monitors=[validator]), validator

    model, validator = train()

    assert model.outcome.step == validator.best_step + 10
    assert validator.best_value < 0.15 * Z.var()
    assert read_history(tmp_path)["name"].to_pylist().count("loss") == model.outcome.step
    assert train()[0].outcome.steps_run == 0


def test_validation_runs_each_tree_once(tmp_path, monkeypatch):
    predict, trees_run = lightgbm.Booster.predict, []

    def counting(booster, matrix, **options):
        trees_run.append(booster.num_trees() * (len(matrix) == 77))
        return predict(booster, matrix, **options)

    monkeypatch.setattr(lightgbm.Booster, "predict", counting)
    seeded(tmp_path).fit(X, Z, max_steps=40, monitors=[ValidationMonitor(*make_table(77), every_n_steps=5)])

    assert 41 <= sum(trees_run) <= 42  # The constant first tree also serves the check before step 1.


def test_a_missing_value_is_learned_and_one_never_seen_counts_as_the_mean(tmp_path):
    model = seeded(tmp_path).fit(X, Z, max_steps=40)
    rows = {"age": [50, 50, np.nan, X["age"].mean()], "income": [np.nan, 0, 0, 0], "town": ["new"] * 4}

    without, with_income, no_age, mean_age = scores(model, rows)
    assert without - with_income == pytest.approx(2, abs=0.4)
    assert no_age == mean_age


@pytest.mark.parametrize("task", ["binary", "three classes"])
def test_predictions_and_metrics_are_named_as_in_other_canned_models(tmp_path, task):
    y = TASKS[task][1](Z)
    models = [seeded(tmp_path / "trees", BoostedTreesClassifier), LinearClassifier(model_dir=tmp_path / "linear")]
    trees, linear = (model.fit(X, y, max_steps=20) for model in models)
    exported = load_export(trees.export(tmp_path / "export"))

    assert trees.evaluate(X, y).keys() == linear.evaluate(X, y).keys()
    assert trees.evaluate(X, y)["accuracy"] > 0.9
    assert next(trees.predict(X)).keys() == next(linear.predict(X)).keys()
    np.testing.assert_equal(list(exported.predict(X, batch_size=33)), list(trees.predict(X)))


def test_example_weights_count_whatever_their_unit(tmp_path):
    x, y = {name: np.tile(column, 2) for name, column in X.items()}, np.concatenate([Z, Z + 10])

    def train(unit):
        model = seeded(tmp_path / str(unit), weight_column_name="w")
        return scores(model.fit(x | {"w": np.repeat([unit, 0.0], 400)}, y, max_steps=20), X)

    np.testing.assert_array_equal(light := train(2**-10), train(1))
    assert np.abs(light - Z).mean() < 0.4


def test_declared_columns_and_labels_of_any_scale(tmp_path):
    columns = [
        fc.bucketized_column("age", [49, 49.5, 50, 50.5, 51]),
        fc.numeric_column("income"),
        fc.categorical_column_with_hash_bucket("town", 1000),
    ]
    y = 1.7e9 + Z * 1e-3
    model = seeded(tmp_path / "run", feature_columns=columns).fit(X, y, max_steps=30)

    assert np.square(scores(load_export(model.export(tmp_path / "export")), X) - y).mean() < 0.15 * y.var()


def test_dates_free_text_and_lists_are_inferred(tmp_path):
    rng = np.random.default_rng(0)
    days, happy, tags = np.datetime64("2020-01-01") + rng.integers(900, size=400), *rng.integers(2, size=(2, 400))
    x = {
        "day": days.astype(str),
        "note": np.array([f"order {n} was {['bad', 'good'][each]} indeed" for n, each in enumerate(happy)]),
        "tags": SparseTensor(np.argwhere(np.ones((400, 2))), np.stack([tags, tags * 0 + 5], 1).ravel(), [400, 2]),
    }
    y = np.is_busday(days) + happy + tags
    model = seeded(tmp_path / "run", infer_dates=True, infer_text=True).fit(x, y, max_steps=30)

    assert np.abs(scores(load_export(model.export(tmp_path / "export")), x) - y).mean() < 0.1


def test_constant_features_give_the_mean_with_a_warning(tmp_path, caplog):
    model = seeded(tmp_path).fit({"a": np.zeros(400)}, Z, max_steps=2)

    assert scores(model, {"a": [1.0]}) == pytest.approx(Z.mean(), abs=1e-5)
    assert "No feature varies" in caplog.text


def test_a_skipped_step_adds_no_tree(tmp_path):
    assert trees_of(seeded(tmp_path).fit(X, Z, max_steps=4, skip_steps=[2])).count(b"Tree=") == 1 + 3


def test_skcompat_fits_trees():
    matrix, y = np.stack([X["age"], np.isnan(X["income"])], 1), Z > 0
    assert SKCompat(BoostedTreesClassifier(**FAST), max_steps=15).fit(matrix, y, np.ones(400)).score(matrix, y) > 0.8


def test_a_config_trains_exports_and_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([[*X, "y"], *zip(*X.values(), y := np.where(Z > 0, "yes", "no"), strict=True)])
    config = {
        "model_dir": "run",
        "estimator": {"type": "BoostedTreesClassifier", **FAST},
        "train": {"input": {"type": "csv", "path": "rows.csv", "label": "y"}, "max_steps": 20},
        "export": {"export_dir": "export"},
    }
    (tmp_path / "trees.yaml").write_text(json.dumps(config))

    assert not main(["train", "trees.yaml"])
    assert not main(["predict", "export", "--input", "rows.csv", "--output", "out.csv"])
    with open("out.csv") as file:
        assert np.mean([row["classes"] for row in csv.DictReader(file)] == y) > 0.9
    assert main(["train", "trees.yaml", "estimator.ema_decay=0.9"])
    assert main(["replay", "trees.yaml", "--step", "3", "--save-as", "fork"])
    assert not (tmp_path / "fork").exists()


def test_what_trees_cannot_do_is_refused(tmp_path, monkeypatch):
    class Absolute(BoostedTreesRegressor):
        def loss(self, predictions, labels):
            return abs(predictions["scores"] - labels)

    town = fc.categorical_column_with_hash_bucket("town", 10)
    trained = seeded(tmp_path / "trained", BoostedTreesClassifier).fit(X, Z > 0, max_steps=2)
    with pytest.raises(ConfigError, match="cannot go with a replay"):
        trained.replay(1, X, Z > 0)
    with pytest.raises(EstimatorError):
        DNNClassifier([2], model_dir=tmp_path / "warm", warm_start_from=trained.model_dir).fit(X, Z > 0, max_steps=1)
    with pytest.raises(ConfigError, match="overrides loss"):
        seeded(tmp_path / "a", Absolute).fit(X, Z, max_steps=1)
    with pytest.raises(ConfigError, match="Nothing would end"):
        seeded(tmp_path / "b").fit(input_fn=lambda: [(X, Z)])
    with pytest.raises(ConfigError, match="cannot train the embedding"):
        BoostedTreesRegressor([fc.embedding_column(town, 2)])
    with pytest.raises(ConfigError, match="subsample must be above 0 and at most 1"):
        BoostedTreesRegressor(subsample=80)
    with pytest.raises(DataError, match="indicator_column"):
        seeded(tmp_path / "c", feature_columns=[town]).fit({"town": np.tile(X["town"], (2, 1)).T}, Z, max_steps=1)
    cluster = {"worker": ["localhost:1", "localhost:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}}))
    with pytest.raises(ConfigError, match="train in one process"):
        seeded(tmp_path / "d").fit(X, Z, max_steps=1)


def test_without_lightgbm_the_error_names_the_extra():
    code = "import sys; sys.modules['lightgbm'] = None; import estimator; estimator.BoostedTreesClassifier()"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'Install the extra `trees` with: pip install "lightgbm>=' in error


def test_a_gap_in_a_declared_column_that_had_none_counts_as_the_mean(tmp_path):
    x = {"a": np.linspace(100, 200, 200)}
    columns = [fc.numeric_column("a")]
    BoostedTreesRegressor(columns, tmp_path).fit(x, x["a"], max_steps=10)
    gap, mean, zero = BoostedTreesRegressor(columns, tmp_path).predict_scores({"a": np.array([np.nan, 150, 0])})
    assert gap == mean != zero
