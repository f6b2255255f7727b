"""Hashes, names and linear training equal what TensorFlow 1.15 was recorded to do."""

import functools

import numpy as np
import pytest

import estimator
from estimator import feature_column as fc
from estimator.data import SparseTensor
from estimator.tabular.columns.values import Values, is_text
from tests.reference.differences import cases, overlay

CONTRIB = {
    "numeric_column": functools.partial(fc.numeric_column, standardize=False),
    "real_valued_column": lambda column_name, dimension: fc.numeric_column(column_name, dimension, standardize=False),
    "sparse_column_with_keys": lambda column_name, keys: fc.categorical_column_with_vocabulary_list(column_name, keys),
}
RENAMED = {"sparse_id_column": "categorical_column"}


def built(value):
    if isinstance(value, dict):
        arguments = {RENAMED.get(name, name): built(item) for name, item in value.items() if name != "fn"}
        return (CONTRIB.get(value["fn"]) or getattr(fc, value["fn"]))(**arguments)
    return [built(item) for item in value] if isinstance(value, list) else value


def as_feature(value):
    if not isinstance(value, dict):
        return np.array(value)
    rows = value["ragged"]
    indices = [(row, place) for row, items in enumerate(rows) for place in range(len(items))]
    return SparseTensor(indices, [item for items in rows for item in items], [len(rows), max(map(len, rows))])


@pytest.mark.parametrize(("given", "recorded", "ours"), cases("hashing.json"))
def test_ids_equal_tensorflows(given, recorded, ours):
    expected = overlay(recorded, ours)
    if "error" in expected:
        with pytest.raises(ValueError, match="Crossing a hashed column"):
            built(given["column"])
        return
    features = {key: as_feature(value) for key, value in given["features"].items()}
    size = len(features["a"])
    rows, ids = built(given["column"]).ids(Values(features, size, {key for key in features if is_text(features[key])}))
    assert [ids[rows == row].tolist() for row in range(size)] == expected["ids"]


@pytest.mark.parametrize(("given", "recorded", "ours"), cases("canned.json"))
def test_models_equal_tensorflows(given, recorded, ours, tmp_path):
    expected = overlay(recorded, ours)
    arguments = {name: built(value) for name, value in given["args"].items() if not name.startswith("fix_")}
    x, y = {key: np.array(value) for key, value in given["features"].items()}, np.array(given["labels"])
    api, _, kind = given["class"].partition(".")
    if api == "estimator":  # It sums a batch's losses, which is our mean if each row weighs as much as there are rows.
        x["rows"], arguments["weight_column_name"] = np.full(len(y), len(y)), "rows"
    if kind.endswith("Regressor"):
        arguments["standardize_labels"] = False
    model = getattr(estimator, kind)(model_dir=tmp_path, **arguments)
    model.fit(x, y, steps=given["steps"])
    predictions, metrics = next(model.predict(x, iterate_batches=True)), model.evaluate(x, y)

    optimizer_state = ("Adagrad", "Ftrl", "Ftrl_1", "learning_rate")
    shapes = {name: shape for name, shape in expected["variable_shapes"].items() if not name.endswith(optimizer_state)}
    assert {name: list(model.get_variable_value(name).shape) for name in model.get_variable_names()} == shapes
    assert {key: list(value.shape) for key, value in predictions.items()} == expected["prediction_shapes"]
    assert metrics.keys() >= set(expected["metric_keys"])
    assert metrics["global_step"] == given["steps"]  # TensorFlow's combined model counts some updates twice.
    for name in shapes.keys() & expected.get("variables", {}).keys():
        np.testing.assert_allclose(model.get_variable_value(name), expected["variables"][name], atol=1e-6)
    for key, values in expected.get("predictions", {}).items():
        np.testing.assert_allclose(predictions[key], values, atol=1e-6)
    for key, value in expected.get("metrics", {}).items():
        assert metrics[key] == pytest.approx(value, abs=1e-5)
