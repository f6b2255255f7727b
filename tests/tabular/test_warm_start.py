"""Canned models start from one another, and from TensorFlow's, with no settings."""

import json
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import estimator
from estimator import (
    DNNClassifier,
    DNNLinearCombinedClassifier,
    DNNLinearCombinedRegressor,
    LinearClassifier,
    RunConfig,
    WarmStartSettings,
    latest_checkpoint,
    load_export,
    optimizers,
)
from estimator import feature_column as fc
from estimator.errors import ConfigError, NotFittedError
from tests.helpers import Crash, crash_at, weights_of
from tests.tabular.columns.test_reference import built

RECORDED = Path(__file__).parents[1] / "reference" / "tf_checkpoints"
STILL = {"linear_optimizer": optimizers.SGD(1e-30), "dnn_optimizer": optimizers.SGD(1e-30)}


def rows(towns, seed=0, count=200):
    rng = np.random.default_rng(seed)
    return {"age": rng.normal(40 + 20 * seed, 5 + 5 * seed, count), "town": np.resize(towns, count)}


def predicted(model, x, output="probabilities"):
    return next(model.predict(x, iterate_batches=True, batch_size=1000))[output]


def arrays(features):
    return {key: np.array(value) for key, value in features.items()}


@pytest.mark.parametrize("name", ["learn_dnn", "wide_deep"])
def test_tensorflows_models_predict_the_same_and_train_on(name, tmp_path):
    recorded = json.loads((RECORDED / name / "model.json").read_bytes())
    arguments = {key: built(value) for key, value in recorded["args"].items()}
    kind = getattr(estimator, recorded["class"].partition(".")[2])
    model = kind(model_dir=tmp_path / "run", warm_start_from=RECORDED / name, **arguments)
    x, y, expected = arrays(recorded["features"]), np.array(recorded["labels"]), recorded["expected"]
    loss = expected["metrics"].get("average_loss", expected["metrics"]["loss"])

    for predictor in (load_export(model.export(tmp_path / "export")), model):
        for output in ("logits", "probabilities"):
            values = predicted(predictor, arrays(recorded["predict_features"]), output)
            np.testing.assert_allclose(values, expected["predictions"][output], atol=1e-5)
    assert model.evaluate(x, y)["loss"] == pytest.approx(loss, abs=1e-5)
    assert model.fit(x, y, max_steps=10).evaluate(x, y)["loss"] < loss


def mixed(folder, hash_key=0xDECAFCAFFE, crossed="b_keys"):
    ids = [
        fc.categorical_column_with_vocabulary_file("a_file", RECORDED / "learn_mixed" / "words.txt"),
        fc.categorical_column_with_vocabulary_list("b_keys", ["p", "q", "r"]),
        fc.categorical_column_with_hash_bucket("c_hash", 7),
        fc.categorical_column_with_identity("d_id", 4),
    ]
    numbers, ranges = [fc.numeric_column(key) for key in ("a", "a_2", "z")], fc.bucketized_column("z", [-0.5, 0.5])
    cross = fc.crossed_column([crossed, ranges], 11, hash_key)
    dense = [fc.embedding_column(column, 2) for column in [*ids, cross]] + list(map(fc.indicator_column, ids))
    return DNNLinearCombinedClassifier(
        folder,
        linear_feature_columns=[*ids, *numbers, ranges, cross],
        dnn_feature_columns=[*dense, *numbers, ranges],
        dnn_hidden_units=[6],
        warm_start_from=RECORDED / "learn_mixed",
    )


def test_contribs_order_of_columns_and_its_centered_bias_are_mapped(tmp_path):
    recorded = json.loads((RECORDED / "learn_mixed" / "model.json").read_bytes())
    x = arrays(recorded["features"])

    np.testing.assert_allclose(predicted(mixed(tmp_path), x), recorded["probabilities"], atol=1e-5)
    with pytest.raises(ConfigError, match="older hash"):
        predicted(mixed(tmp_path, None), x)
    with pytest.raises(ConfigError, match="not their ids"):
        predicted(mixed(tmp_path, crossed=fc.categorical_column_with_vocabulary_list("b_keys", ["p"])), x)


@pytest.mark.parametrize("name", ["batch_norm", "core_columns", "legacy_cross", "bare_array"])
def test_tensorflows_rarer_options_predict_the_same(name, tmp_path):
    folder = RECORDED / "rarer" / name
    x = arrays(json.loads((RECORDED / "learn_mixed" / "model.json").read_bytes())["features"])
    words = fc.indicator_column(fc.categorical_column_with_vocabulary_list("b_keys", ["p", "q", "r"]))
    cross = fc.crossed_column(["c_hash", fc.bucketized_column("z", [-0.5, 0.5])], 11, hash_key="legacy")
    if linear := {"legacy_cross": cross, "bare_array": fc.numeric_column("x")}.get(name):
        model = LinearClassifier([linear], tmp_path, warm_start_from=folder)
    else:
        model = DNNClassifier([4, 4], [fc.numeric_column("a"), words], tmp_path, warm_start_from=folder)

    expected = json.loads((folder / "probabilities.json").read_bytes())
    np.testing.assert_allclose(predicted(model, x["a"] if name == "bare_array" else x), expected, atol=1e-5)


def test_the_manuals_migration_gives_tensorflows_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RECORDED / "learn_dnn", "old_model_dir")
    recorded = json.loads(Path("old_model_dir/model.json").read_bytes())
    names = {"x": arrays(recorded["features"]), "y": np.array(recorded["labels"])}
    page = (Path(__file__).parents[2] / "docs" / "migration.md").read_text("utf-8")

    exec(re.findall(r"```py\n(.*?)```", page, re.DOTALL)[1], names)

    assert names["after"]["loss"] < names["before"]["loss"] == pytest.approx(recorded["expected"]["metrics"]["loss"])


def test_a_ported_script_never_silently_starts_afresh(tmp_path):
    folder = shutil.copytree(RECORDED / "learn_dnn", tmp_path / "old")
    x, y = {"a": np.arange(3.0), "z": np.eye(3)}, [0, 1, 2]
    columns = [fc.numeric_column("z", 3), fc.numeric_column("a")]

    assert latest_checkpoint(folder) == folder / "model.ckpt-40"
    with pytest.raises(ConfigError, match="as warm_start_from"):
        DNNClassifier([8, 5], columns, folder).evaluate(x, y)
    with pytest.raises(ConfigError, match="as warm_start_from"):
        DNNClassifier([8, 5], columns, folder).fit(x, y, max_steps=1)
    DNNClassifier([8, 5], columns, folder, warm_start_from=folder).fit(x, y, max_steps=1)
    assert latest_checkpoint(folder).name == "ckpt-00000001"


def test_tensorflows_columns_cannot_be_inferred(tmp_path):
    model = DNNClassifier([8, 5], model_dir=tmp_path, warm_start_from=RECORDED / "learn_dnn")
    x = {"a": np.arange(3.0), "z": np.eye(3)}

    with pytest.raises(NotFittedError, match="Declare the feature columns"):
        model.predict(x)
    with pytest.raises(ConfigError, match="Declare the columns"):
        model.fit(x, [0, 1, 2], max_steps=1)


def declared(folder, towns, classes, *, standardize=True, **options):
    town = fc.categorical_column_with_vocabulary_list("town", towns, num_oov_buckets=2)
    age = fc.numeric_column("age", standardize=standardize)
    return DNNLinearCombinedClassifier(
        folder,
        linear_feature_columns=[town, age],
        dnn_feature_columns=[fc.indicator_column(town), fc.embedding_column(town, 3), age],
        dnn_hidden_units=[5],
        label_keys=list(classes),
        **options,
    )


@pytest.mark.parametrize(("before", "after"), [("abc", "cdab"), ("ab", "ba"), ("ab", "bca"), ("abc", "ca")])
@pytest.mark.parametrize("standardize", [True, False])
def test_words_classes_and_scaling_keep_their_meaning(before, after, standardize, tmp_path):
    x = rows(["Lima", "Oslo", "Pune", "unlisted"])
    old = declared(tmp_path / "old", ["Lima", "Oslo", "Pune"], before).fit(x, np.resize([*before], 200), max_steps=20)
    new = declared(tmp_path / "new", ["Kyiv", "Pune", "Rome", "Lima"], after, standardize=standardize, **STILL,
                   warm_start_from=old.model_dir)  # fmt: skip
    probe, shared = rows(["Lima", "Pune", "unlisted"]), sorted({*before} & {*after})

    def odds(model, classes):
        chances = predicted(model, probe)[:, [classes.index(label) for label in shared]]
        return chances / chances.sum(axis=1, keepdims=True)

    np.testing.assert_allclose(odds(new, after), odds(old, before), atol=1e-5)
    new.fit(rows(["Kyiv", "Lima"], seed=1), np.resize([*after], 200), max_steps=1)
    np.testing.assert_allclose(odds(new, after), odds(old, before), atol=1e-5)


def test_inferred_columns_and_a_regressors_scale_keep_their_meaning(tmp_path):
    towns = [f"town {number}" for number in range(100)]
    x, later = (
        rows(towns[:70], count=400),
        rows(towns[60:], seed=1),
    )  # Embedded at first, and then few enough for one-hot.
    old = DNNLinearCombinedRegressor(tmp_path / "old", dnn_hidden_units=[4]).fit(x, x["age"] * 100, max_steps=20)
    new = DNNLinearCombinedRegressor(tmp_path / "new", dnn_hidden_units=[4], warm_start_from=old.model_dir, **STILL)
    probe = {"age": [35, np.nan, 70], "town": [towns[60], towns[69], "unlisted"]}

    np.testing.assert_array_equal(predicted(new, probe, "scores"), predicted(old, probe, "scores"))
    new.fit(later, later["age"], max_steps=1)
    np.testing.assert_allclose(predicted(new, probe, "scores"), predicted(old, probe, "scores"), rtol=1e-6)
    assert new.get_variable_value("linear/town/weights").shape == (40, 1)


def test_ftrl_trains_on_from_the_weights(tmp_path):
    x = rows(["Lima", "Oslo"])
    old = LinearClassifier(model_dir=tmp_path / "old").fit(x, x["town"], max_steps=200)
    new = LinearClassifier(model_dir=tmp_path / "new", warm_start_from=old.model_dir).fit(x, x["town"], max_steps=1)

    assert new.evaluate(x, x["town"])["loss"] < old.evaluate(x, x["town"])["loss"]


def test_a_cross_whose_ids_have_changed_starts_afresh(tmp_path, caplog):
    def model(folder, towns, **options):
        town = fc.categorical_column_with_vocabulary_list("town", towns)
        cross = fc.crossed_column([town, fc.bucketized_column("age", [40])], 20)
        return LinearClassifier([town, cross], tmp_path / folder, **options)

    caplog.set_level(logging.INFO)
    x, name = rows(["Lima", "Oslo"]), "linear/age_bucketized_X_town/weights"
    old = model("old", ["Lima", "Oslo"]).fit(x, x["town"], max_steps=5).model_dir

    assert model("longer", ["Lima", "Oslo", "Pune"], warm_start_from=old).get_variable_value(name).any()
    assert not model("shuffled", ["Oslo", "Lima"], warm_start_from=old).get_variable_value(name).any()
    assert f"Freshly initialised: 1\n    {name}" in caplog.text


def test_a_partial_warm_start_resumes_exactly(tmp_path):
    x, later = rows(["Lima", "Oslo"]), rows(["Oslo", "Pune", "Kyiv"], seed=1)
    old = DNNClassifier([4], model_dir=tmp_path / "old").fit(x, x["town"], max_steps=5).model_dir

    def train(folder, *monitors):
        config, start = RunConfig(tf_random_seed=2, save_checkpoints_steps=3), WarmStartSettings(old, "dnn/hidden")
        model = DNNClassifier([4], model_dir=tmp_path / folder, config=config, warm_start_from=start)
        return model.fit(later, later["town"], batch_size=16, max_steps=8, monitors=monitors)

    for step in (2, 5):
        with pytest.raises(Crash):
            train("broken", crash_at(step))

    assert weights_of(train("broken")) == weights_of(train("straight"))
