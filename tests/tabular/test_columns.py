import logging
import warnings
from pathlib import Path

import numpy as np
import pytest

from estimator import (
    DNNClassifier,
    DNNLinearCombinedClassifier,
    DNNLinearCombinedRegressor,
    DNNRegressor,
    Estimator,
    LinearClassifier,
    LinearRegressor,
    NanLossDuringTrainingError,
    RunConfig,
    load_export,
    optimizers,
)
from estimator import feature_column as fc
from estimator.config import Config
from estimator.data import SparseTensor, read_csv
from estimator.errors import ConfigError, DataError
from estimator.tabular.warm_start.from_canned import axes_of
from estimator.tabular.warm_start.state import CannedState
from tests.helpers import Crash, crash_at, weights_of

ROOT = Path(__file__).parents[2]
SEEDED = RunConfig(tf_random_seed=1, save_checkpoints_steps=5)
RNG, ROWS = np.random.default_rng(0), 200
TAGS = [(row, place) for row in range(ROWS) for place in range(row % 4)]
X = {
    "age": np.where(np.arange(ROWS) % 9, RNG.uniform(18, 80, ROWS), np.nan),
    "xy": RNG.normal(size=(ROWS, 2)),
    "town": RNG.choice(["12", "7", "Zürich", ""], ROWS).astype(object),
    "tags": SparseTensor(TAGS, RNG.choice(list("abcde"), len(TAGS)), [ROWS, 3]),
    "floor": RNG.integers(5, size=ROWS),
    "w": RNG.uniform(0, 2, ROWS),
}
SCORES = X["xy"][:, 0] + 2 * (X["town"] == "7")
CLASSES = np.array(["low", "middle", "high"])[np.digitize(SCORES, [0, 1])]

AGE = fc.numeric_column("age", default_value="mean", standardize=True)
XY = fc.numeric_column("xy", 2, standardize=False)
DECADES = fc.bucketized_column("age", [30, 50])
TOWN = fc.categorical_column_with_vocabulary_list("town", ["7", "12"], num_oov_buckets=2)
TAG, FLOOR = fc.categorical_column_with_hash_bucket("tags", 7), fc.categorical_column_with_identity("floor", 5)
CROSS = fc.crossed_column([DECADES, "tags", "floor"], 50)
WIDE = [AGE, XY, DECADES, TOWN, TAG, FLOOR, CROSS]
DEEP = [
    *(AGE, XY, DECADES, fc.indicator_column(TAG), fc.embedding_column(TOWN, 3)),
    *(fc.embedding_column(CROSS, 2, "sqrtn"), fc.embedding_column(TAG, 2), fc.embedding_column(FLOOR, 2, "sum")),
]
BOTH = {"linear_feature_columns": WIDE, "dnn_feature_columns": DEEP, "dnn_hidden_units": [6], "dnn_dropout": 0.2}
MODELS = {
    "linear": (LinearClassifier, {"feature_columns": WIDE}, CLASSES),
    "linear, inferred": (LinearRegressor, {"label_dimension": 2}, np.stack([SCORES, 3 * SCORES], axis=1)),
    "dnn": (DNNRegressor, {"hidden_units": [6, 4], "feature_columns": DEEP}, SCORES),
    "no hidden layer": (DNNClassifier, {"hidden_units": [], "feature_columns": DEEP[-1:]}, CLASSES),
    "combined": (DNNLinearCombinedClassifier, BOTH, SCORES > 0),
    "combined, inferred": (DNNLinearCombinedRegressor, {"dnn_hidden_units": [6]}, SCORES),
    "combined, wide only": (DNNLinearCombinedClassifier, {"linear_feature_columns": [TOWN, "age"]}, CLASSES),
}


@pytest.fixture(params=MODELS)
def train(request, tmp_path):
    cls, settings, y = MODELS[request.param]

    def train(folder="run", *monitors, max_steps=3):
        model = cls(model_dir=tmp_path / folder, config=SEEDED, weight_column_name="w", **settings)
        return model.fit(X, y, batch_size=32, max_steps=max_steps, monitors=monitors)

    train.labels = y
    return train


def predicted(model, x=X):
    return {key: value.tolist() for key, value in next(model.predict(x, iterate_batches=True)).items()}


def test_hand_derived_gradients_equal_those_of_autograd_and_tables_stay_sparse(train):
    model = train()
    batch, graph = model.transform(X, train.labels), model.graph
    ours, gradients = model.gradients(graph.variables, *batch, graph.context(training=True))
    theirs, expected = Estimator.gradients(model, graph.variables, *batch, graph.context(training=True))

    assert ours.loss == pytest.approx(theirs.loss, rel=1e-5)
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        if name in batch[0]:
            rows, gradient = gradient, np.zeros_like(expected[name])
            np.add.at(gradient, rows.indices, rows.values)
        np.testing.assert_allclose(gradient, expected[name], rtol=1e-3, atol=1e-5)


def test_a_crashed_run_resumes_to_the_same_bits(train):
    with pytest.raises(Crash):
        train("resumed", crash_at(7), max_steps=12)
    assert weights_of(train("resumed", max_steps=12)) == weights_of(train("straight", max_steps=12))


def axes_in(model):
    return axes_of(CannedState.of(model.state_dict()), model._network)


def test_an_export_rebuilds_the_model_and_every_axis_is_labelled(train, tmp_path):
    model = train()

    for name, axes in axes_in(model).items():
        for labels, size in zip(axes, model.get_variable_value(name).shape, strict=True):
            assert labels is None or len(set(labels)) == size
    assert {*axes_in(model), "global_step"} == set(model.get_variable_names())
    assert predicted(load_export(model.export(tmp_path / "export"))) == predicted(model)


def test_the_input_layer_is_sorted_by_name_and_leaves_explicit_numbers_alone(tmp_path):
    columns = [XY, fc.indicator_column(TOWN), DECADES, fc.numeric_column("age", default_value=-1, standardize=False)]
    model = DNNClassifier([2], columns, tmp_path).fit(X, CLASSES, max_steps=1)
    x = {"xy": np.array([[5, 6], [7, 8]]), "town": np.array(["12", ""]), "age": np.array([30, np.nan])}

    rows = [[30, 0, 1, 0, 0, 1, 0, 0, 5, 6], [-1, 0, 0, 0, 0, 0, 0, 0, 7, 8]]
    assert model.transform(x, None)[0]["input_layer"].tolist() == rows
    inputs, _ = axes_in(model)["dnn/hiddenlayer_0/weights"]
    assert [name for name, _ in inputs] == ["age", *["age_bucketized"] * 3, *["town_indicator"] * 4, "xy", "xy"]
    assert model.load_predictor().metadata.input_types == {"age": "float64", "town": "string", "xy": "float64"}


@pytest.mark.parametrize("towns", [[b"12", b"7", b""], np.array(["12", "7", None]), [12, 7, np.nan]], ids=str)
def test_text_matches_however_the_input_spells_it(tmp_path, towns):
    model = LinearClassifier([TOWN, fc.crossed_column(["town", "floor"], 99)], tmp_path).fit(X, CLASSES, max_steps=3)
    expected = predicted(model, {"town": ["12", "7", ""], "floor": [1, 2, 3]})
    assert predicted(model, {"town": towns, "floor": ["1", "2", "3"]}) == expected


def test_a_checkpoint_holds_a_vocabulary_file_and_notices_a_change(tmp_path):
    def make():
        return LinearClassifier([fc.categorical_column_with_vocabulary_file("town", file)], tmp_path / "run")

    (file := tmp_path / "towns.txt").write_bytes("\ufeffZürich\r\n7\r\n".encode())
    expected = predicted(make().fit(X, CLASSES, max_steps=3))
    file.write_text("7\n12\n")
    with pytest.raises(ConfigError, match=r"vocabulary_list: \[Zürich, 7\] -> \[7, 12\]"):
        make().fit(X, CLASSES, max_steps=4)
    with pytest.raises(ConfigError, match="differ from the saved model's in 'town'"):
        predicted(make())
    file.unlink()
    model = LinearClassifier(model_dir=tmp_path / "run")
    assert predicted(model) == expected
    assert axes_in(model)["linear/town/weights"] == (["Zürich", "7"], ["high", "low", "middle"])


def test_inference_is_printed_and_warns_of_ids(tmp_path, caplog):
    x = X | {"name": np.array([f"n{row}" for row in range(ROWS)]), "row": np.arange(ROWS)}
    x["customer_id"] = 7 * x["row"]
    with caplog.at_level(logging.INFO):
        model = LinearClassifier(model_dir=tmp_path).fit(x, CLASSES, max_steps=1)

    assert "'age': numbers, standardised, with the mean for 23 missing; 3 buckets" in caplog.text
    assert "'town': 3 categories ('12', '7', 'Zürich')" in caplog.text
    assert "'name' looks like an id" in caplog.text and "'row' looks like an id" in caplog.text
    assert not {"name", "customer_id"} & model.load_predictor().metadata.input_types.keys()


def test_unseen_categories_and_missing_cells_predict_but_a_missing_column_is_named(tmp_path):
    x = {"town": X["town"], "floor": X["floor"]}
    DNNClassifier([4], model_dir=tmp_path).fit(x, CLASSES, max_steps=3)
    model = DNNClassifier([4], model_dir=tmp_path)

    odd = model.predict_proba({"extra": [1], "floor": [""], "town": ["Atlantis"]})
    np.testing.assert_allclose(list(odd), list(model.predict_proba({"town": [""], "floor": [x["floor"].mean()]})))
    with pytest.raises(DataError, match="reads the feature 'town', but the input has only 'floor'"):
        list(model.predict({"floor": [1]}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fc.bucketized_column("age", [3, 1]), "rising numbers"),
        (lambda: fc.bucketized_column(AGE, [1]), "without standardize"),
        (lambda: fc.categorical_column_with_vocabulary_list("a", ["x", "y", "x"]), "'x' more than once"),
        (lambda: fc.categorical_column_with_vocabulary_file("a", "absent.txt"), "absent.txt"),
        (lambda: fc.crossed_column(["a"], 5), "two or more"),
        (lambda: fc.embedding_column(AGE, 2), "must be categorical"),
        (lambda: DNNClassifier([2], [TOWN]), "Wrap it in an indicator_column"),
        (lambda: LinearClassifier([XY, fc.numeric_column("xy")]), "Two different feature columns"),
        (lambda: DNNLinearCombinedClassifier(), "needs dnn_hidden_units"),
        (lambda: DNNLinearCombinedClassifier(linear_feature_columns=WIDE, dnn_hidden_units=[2]), "no columns"),
    ],
)
def test_a_bad_column_fails_at_construction(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (fc.numeric_column("age"), "'age' has a missing value. Give its numeric_column a default_value"),
        (fc.numeric_column("xy"), "'xy' has 2 values an example"),
        (fc.categorical_column_with_identity("floor", 3), "ids run from 0 to 2"),
        (fc.categorical_column_with_identity("town", 20), "'town' must hold whole numbers"),
    ],
)
def test_data_that_does_not_fit_its_column_is_explained(tmp_path, column, message):
    with pytest.raises(DataError, match=message):
        LinearClassifier([column], tmp_path).fit(X, CLASSES, max_steps=1)


def test_divergence_raises_no_numpy_warnings(tmp_path):
    with warnings.catch_warnings(), pytest.raises(NanLossDuringTrainingError):
        warnings.simplefilter("error", RuntimeWarning)
        DNNRegressor([8], DEEP, tmp_path, optimizer=optimizers.SGD(1e6)).fit(X, SCORES, max_steps=50)


def test_splits_share_out_every_row_of_a_sorted_table_evenly():
    def species(**options):
        data = read_csv(ROOT / "examples/data/penguins.csv", label="species", batch_size=999, **options)
        return np.unique(next(iter(data))[1], return_counts=True)[1]

    np.testing.assert_array_equal(species(split=(0, 0.8)) + species(split=(0.8, 1)), species())
    np.testing.assert_allclose(species(split=(0.8, 1)), species() / 5, atol=2)


@pytest.mark.parametrize(
    ("name", "metric", "least", "most"),
    [("penguins", "accuracy", 0.95, 1), ("penguin_mass", "mae", 0, 300), ("census", "auc", 0.9, 1)],
)
def test_shipped_configs_learn(tmp_path, name, metric, least, most):
    config = Config(ROOT / f"configs/{name}.yaml", [f"model_dir={tmp_path}", "train.max_steps=500"])
    assert least <= config.experiment().train_and_evaluate()[0][metric] <= most


def test_absent_fashion_mnist_files_are_explained(tmp_path):
    config = Config(ROOT / "configs/fashion_mnist.yaml", [f"train.input.folder={tmp_path}"])
    with pytest.raises(ConfigError, match="apt install dataset-fashion-mnist"):
        config.experiment()


def test_a_quantity_is_not_taken_for_as_many_classes_as_it_has_values(tmp_path):
    with pytest.raises(DataError, match="use a regressor"):
        LinearClassifier(model_dir=tmp_path).fit(X, np.arange(ROWS), max_steps=1)
