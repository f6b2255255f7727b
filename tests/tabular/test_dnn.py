import subprocess
import sys

import numpy as np
import pytest

from estimator import Dataset, DNNClassifier, DNNRegressor, Estimator, RunConfig, optimizers
from estimator.errors import ConfigError, DataError
from tests.helpers import Crash, Losses, crash_at, make_rows, weights_of

SEEDED = RunConfig(tf_random_seed=1)
X, SCORES = make_rows(60)
TWO, THREE = (SCORES > 0).astype(int), np.digitize(SCORES, [-1, 1])
NAMES = np.array(["low", "middle", "high"])[THREE]
WEIGHTS = np.linspace(0, 3, len(X))

HEADS = {
    "binary": (DNNClassifier, {}, TWO),
    "multi-class": (DNNClassifier, {}, THREE),
    "regression": (DNNRegressor, {}, SCORES),
    "two outputs": (DNNRegressor, {"label_dimension": 2}, np.stack([SCORES, X[:, 0]], axis=1)),
}


@pytest.fixture
def make(tmp_path):
    def make(cls=DNNClassifier, hidden_units=(8,), folder="run", config=SEEDED, **settings):
        return cls(hidden_units, model_dir=tmp_path / folder, config=config, **settings)

    return make


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"hidden_units": []},
        {"dropout": 0.3, "weight_column_name": "w"},
        {"activation_fn": "tanh", "dropout": 0.3},
        {"activation_fn": "sigmoid"},
    ],
    ids=str,
)
def test_hand_derived_gradients_equal_those_of_autograd(make, head, settings):
    cls, extra, y = HEADS[head]
    x = {"x": X, "w": WEIGHTS}
    model = make(cls, **{"hidden_units": [7, 5]} | extra | settings).fit(x, y, max_steps=2)
    batch, graph = model.transform(x, y), model.graph

    ours, gradients = model.gradients(graph.variables, *batch, graph.context(training=True))
    theirs, expected = Estimator.gradients(model, graph.variables, *batch, graph.context(training=True))

    assert (ours.loss, ours.weight) == (pytest.approx(theirs.loss, rel=1e-5), theirs.weight)
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert gradient.dtype == np.float32
        np.testing.assert_allclose(gradient, expected[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("head", HEADS)
def test_every_head_learns(make, head):
    cls, extra, y = HEADS[head]
    model = make(cls, [16], optimizer=optimizers.Adam(0.03), **extra).fit(X, y, max_steps=200)
    assert model.evaluate(X, y)["loss"] < 0.05


@pytest.mark.parametrize(
    ("head", "shapes", "metrics"),
    [
        (
            "binary",
            {"logits": (1,), "logistic": (1,), "probabilities": (2,), "classes": ()},
            "accuracy accuracy/baseline_label_mean accuracy/threshold_0.500000_mean auc auc_precision_recall "
            "labels/actual_label_mean labels/prediction_mean precision/positive_threshold_0.500000_mean "
            "recall/positive_threshold_0.500000_mean",
        ),
        ("multi-class", {"logits": (3,), "probabilities": (3,), "classes": ()}, "accuracy"),
        ("regression", {"scores": ()}, ""),
        ("two outputs", {"scores": (2,)}, ""),
    ],
)
def test_names_are_those_of_tf_contrib_learn(make, head, shapes, metrics):
    cls, extra, y = HEADS[head]
    model = make(cls, **extra).fit(X, y, max_steps=1)

    assert {key: np.shape(value) for key, value in next(model.predict(X)).items()} == shapes
    assert model.evaluate(X, y).keys() == {"loss", "global_step", "examples", *metrics.split()}
    layers = [f"dnn/{layer}/{kind}" for layer in ("hiddenlayer_0", "logits") for kind in ("biases", "weights")]
    assert model.get_variable_names() == [*layers, "global_step"]
    assert model.get_variable_value("dnn/hiddenlayer_0/weights").shape == (3, 8)


def test_weights_are_divided_by_the_rows_in_training_and_by_their_sum_in_evaluation(make):
    x, losses = {"x": X, "w": WEIGHTS}, Losses()
    model = make(DNNRegressor, weight_column_name="w").fit(x, SCORES, max_steps=1)
    total = WEIGHTS @ (np.array(list(model.predict_scores(X))) - SCORES) ** 2

    assert model.evaluate(x, SCORES, batch_size=7)["loss"] == pytest.approx(total / WEIGHTS.sum(), rel=1e-5)
    model.fit(x, SCORES, max_steps=2, monitors=[losses])
    assert losses.by_step[2] == pytest.approx(total / len(X), rel=1e-5)


def test_accumulated_batches_train_like_one_large_batch(make):
    data = Dataset.from_arrays({"x": X, "w": WEIGHTS}, THREE).repeat()
    whole = make(folder="whole", weight_column_name="w").fit(input_fn=data.batch(60), max_steps=5)
    parts = make(folder="parts", weight_column_name="w", accumulate_steps=3).fit(input_fn=data.batch(20), max_steps=5)
    np.testing.assert_allclose(list(parts.predict_proba(X)), list(whole.predict_proba(X)), atol=1e-5)


def test_a_crashed_run_with_dropout_resumes_to_the_same_bits(make):
    def train(folder, *monitors):
        config = SEEDED.replace(save_checkpoints_steps=5)
        model = make(folder=folder, config=config, dropout=0.4, optimizer=optimizers.Adam(0.01))
        return model.fit(X, NAMES, batch_size=16, max_steps=20, monitors=monitors)

    with pytest.raises(Crash):
        train("resumed", crash_at(7))
    resumed = train("resumed")

    assert resumed.outcome.steps_run == 15
    assert weights_of(resumed) == weights_of(train("straight"))


def test_dropout_acts_in_training_only(make):
    model = make(dropout=0.5).fit(X, THREE, max_steps=5)
    assert weights_of(model) != weights_of(make(folder="plain").fit(X, THREE, max_steps=5))
    np.testing.assert_array_equal(list(model.predict_proba(X)), list(make().predict_proba(X)))


def test_a_subclass_trains_on_its_own_mathematics(make):
    class Pessimist(DNNRegressor):
        def loss(self, predictions, labels):
            return super().loss(predictions, labels - 10)

    model = make(Pessimist, optimizer=optimizers.Adam(0.1)).fit(X, SCORES, max_steps=100)
    assert np.mean(list(model.predict_scores(X))) == pytest.approx(SCORES.mean() - 10, abs=0.5)


def test_example_weights_do_not_scale_a_penalty(make):
    class Penalised(DNNRegressor):
        def penalty(self, variables):
            return 100 + 0 * variables["dnn/logits/biases"].sum()

    plain, penalised, x = Losses(), Losses(), {"x": X, "w": WEIGHTS}
    make(DNNRegressor, weight_column_name="w").fit(x, SCORES, max_steps=1, monitors=[plain])
    make(Penalised, folder="other", weight_column_name="w").fit(x, SCORES, max_steps=1, monitors=[penalised])
    assert penalised.by_step[1] == pytest.approx(plain.by_step[1] + 100, rel=1e-5)


def test_an_ordinary_run_does_not_import_autograd(tmp_path):
    script = (
        "import sys, estimator; x, y = [[0.0], [1.0]], [0, 1]\n"
        "model = estimator.DNNClassifier([2], model_dir=sys.argv[1], dropout=0.1).fit(x, y, steps=2)\n"
        "model.evaluate(x, y), list(model.predict(x)), sys.exit('autograd' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == 0


@pytest.mark.parametrize(
    "labels",
    [NAMES, NAMES.astype(object), THREE * 10 - 5, THREE.astype(float), X[:, 0] > 0, THREE[:, None]],
    ids=["text", "objects", "not from zero", "whole floats", "truth values", "a column"],
)
def test_a_new_object_predicts_classes_as_the_labels_spell_them(make, labels):
    make(optimizer=optimizers.Adam(0.1)).fit(X, labels, max_steps=100)
    assert list(make().predict_classes(X)) == labels.ravel().tolist()
    assert make().evaluate(X, labels)["accuracy"] == 1


def test_label_keys_order_the_probabilities(make):
    keys = ["low", "middle", "high", "absent"]
    model = make(label_keys=keys, optimizer=optimizers.Adam(0.1)).fit(X, NAMES, max_steps=100)
    assert [row.argmax() for row in model.predict_proba(X)] == list(THREE)
    with pytest.raises(ConfigError, match="the saved model has the classes 'low', 'middle'"):
        make(label_keys=keys[::-1]).evaluate(X, NAMES)


def test_n_classes_leaves_room_for_ids_that_come_later(make):
    model = make(n_classes=3).partial_fit(X, TWO).partial_fit(X, THREE)
    assert next(model.predict_proba(X)).shape == (3,)


def test_an_unseen_label_is_named_beside_the_known_ones(make):
    with pytest.raises(DataError, match=r"label 'huge' is not one of .* 'high', 'low', 'middle'"):
        make().fit(X, NAMES, max_steps=1).evaluate(X[:1], ["huge"])


@pytest.mark.parametrize(
    ("settings", "x", "y", "message"),
    [
        ({}, X, None, "no labels"),
        ({}, X, SCORES, "use a regressor"),
        ({}, X, np.eye(3)[THREE], "not one-hot"),
        ({}, X, np.where(TWO, 1, np.nan), "label is missing"),
        ({}, X, np.where(TWO, "a", ""), "label is missing"),
        ({}, X, TWO * 0, "needs two classes"),
        ({"n_classes": 2}, X, THREE, "have 3 classes"),
        ({"label_keys": ["low", "high"]}, X, NAMES, "'middle' is not one"),
        ({}, {"a": X[:, 0], "b": np.where(TWO, 1, np.inf)}, TWO, "'b' has an infinite"),
        ({}, {"empty": X[:, 0] * np.nan}, TWO, "can use none of 'empty'"),
        ({"feature_columns": ["z"]}, X, TWO, "reads the feature 'z'"),
        ({"weight_column_name": "w"}, X, TWO, "weight_column_name is 'w'"),
        ({"weight_column_name": "w"}, {"x": X, "w": -WEIGHTS}, TWO, "0 or more"),
        ({"cls": DNNRegressor}, X, NAMES, "use a classifier"),
        ({"cls": DNNRegressor}, X, X, "label_dimension is 1"),
    ],
)
def test_bad_data_is_explained(make, settings, x, y, message):
    with pytest.raises(DataError, match=message):
        make(**settings).fit(x, y, max_steps=1)


@pytest.mark.parametrize(
    "setting",
    [
        {"hidden_units": 8},
        {"hidden_units": [8, 0]},
        {"dropout": 1},
        {"activation_fn": "rleu"},
        {"n_classes": 1},
        {"label_keys": ["a", "a"]},
        {"feature_columns": "x"},
        {"cls": DNNRegressor, "label_dimension": 0},
    ],
    ids=str,
)
def test_a_bad_setting_fails_at_construction(make, setting):
    with pytest.raises(ConfigError, match=list(setting)[-1]):
        make(**setting)


def test_features_are_sorted_by_name_and_standardised_over_all_training_data(make):
    x = {"time": 1.7e12 + np.arange(60), "constant": np.full(60, 0.1), "a": X[:, :2], "w": WEIGHTS}
    batches = list(Dataset.from_arrays(x, TWO).batch(7))
    model = make(weight_column_name="w").fit(input_fn=lambda: batches, max_steps=1)

    varying = np.column_stack([X[:, :2], np.arange(60)])
    expected = np.insert((varying - varying.mean(axis=0)) / varying.std(axis=0), 2, 0, axis=1)
    np.testing.assert_allclose(model.transform(x, None)[0]["input_layer"], expected, atol=1e-4)


def test_columns_in_any_order_predict_like_one_array(make):
    columns = {"c": X[:, 2], "a": X[:, 0], "b": X[:, 1]}
    table, array = make().fit(columns, THREE, max_steps=5), make(folder="array").fit(X, THREE, max_steps=5)
    predicted = table.predict_proba({"extra": SCORES, **columns})
    np.testing.assert_allclose(list(predicted), list(array.predict_proba(X)), atol=1e-5)


@pytest.mark.parametrize(
    ("b", "message"),
    [(NAMES, "'b' must be an array of numbers"), (X, "'b' has 3 values"), (SCORES * np.inf, "'b' has an inf")],
)
def test_a_feature_that_changed_since_training_is_named(make, b, message):
    model = make().fit({"a": X[:, 0], "b": X[:, 1]}, TWO, max_steps=1)
    with pytest.raises(DataError, match=message):
        list(model.predict({"a": X[:, 0], "b": b}))


def test_a_one_shot_input_loses_no_batch_to_preprocessing(make):
    batches = list(Dataset.from_arrays(X, THREE).batch(10))

    def refilling():
        x, y = np.empty((10, 3)), np.empty(10, int)
        for features, labels in batches:
            x[:], y[:] = features["x"], labels
            yield x, y

    stream = refilling()
    streamed = make().fit(input_fn=lambda: (batch for batch in stream))
    assert weights_of(streamed) == weights_of(make(folder="list").fit(input_fn=lambda: batches))


def test_an_endless_generator_trains_and_resumes_exactly(make):
    def endless():
        rng = np.random.default_rng(0)
        while True:
            x = rng.normal(size=(10_000, 2))
            yield x, x[:, 0] > 0

    make().fit(input_fn=endless, max_steps=3)
    resumed, straight = (make(folder=folder).fit(input_fn=endless, max_steps=8) for folder in ("run", "straight"))
    assert weights_of(resumed) == weights_of(straight)


def test_preprocessing_an_endless_dataset_sees_every_row_after_its_map(make):
    labels = np.append(TWO[:-1], 2)
    data = Dataset.from_arrays(X, labels).shuffle().batch(8).repeat().map(lambda x, y: (x, y + 10))
    model = make().fit(input_fn=data, max_steps=1)
    assert model.state_dict()["target"]["keys"] == [10, 11, 12]


def test_a_temporary_model_dir_is_private_and_made_only_for_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = DNNRegressor([2])
    assert list(tmp_path.iterdir()) == []

    model.fit(np.eye(2), np.ones(2), steps=1)

    assert list(tmp_path.iterdir()) == [model.model_dir] and model.model_dir.stat().st_mode & 0o077 == 0
