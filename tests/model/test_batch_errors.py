import numpy as np
import pytest

from estimator import Objective
from estimator.errors import DataError
from monitors import ValidationMonitor
from tests.helpers import LeastSquares, make_rows, weights_of

X, Y = make_rows()
VERBS = {
    "fit": lambda model, x: model.fit(x, Y, steps=1),
    "evaluate": lambda model, x: model.evaluate(x, Y),
    "predict": lambda model, x: list(model.predict(x)),
}


class FixedWidth(LeastSquares):
    def build(self, features, context):
        return {"w": np.ones(3)}


class Broadcasting(LeastSquares):
    def forward(self, variables, features, context):
        return {"scores": (features["x"] * variables["w"]).sum(axis=1)}


class AnyLength(FixedWidth):
    def forward(self, variables, features, context):
        return {"scores": features["x"].mean(axis=1) * variables["w"].sum()}


class OwnObjective(LeastSquares):
    def objective(self, variables, features, labels, context):
        predictions = self.forward(variables, features, context)
        return Objective(self.loss(predictions, labels).mean(), predictions=predictions)


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("kind", [LeastSquares, FixedWidth, Broadcasting])
@pytest.mark.parametrize(
    ("x", "message"), [(X[:, :2], r"\(2,\).*\(3,\)|\(3,\).*\(2,\)"), ({"z": X}, "^The model reads.*'x'.* has: z")]
)
def test_other_features_than_in_training_are_named(tmp_path, verb, used_before, kind, x, message):
    model = kind(tmp_path).fit(X, Y, steps=1)
    before = weights_of(model)
    if used_before:
        model.evaluate(X, Y)

    with pytest.raises(ValueError, match=message) as raised:
        VERBS[verb](model, x)

    assert type(raised.value) is not ValueError
    assert weights_of(model) == before
    assert model.evaluate(X, Y)["examples"] == len(X)


def test_a_single_column_is_not_silently_broadcast(tmp_path):
    model = Broadcasting(tmp_path).fit(X, Y, steps=1)
    model.evaluate(X, Y)

    with pytest.raises(DataError, match=r"'x' has shape \(1,\)"):
        list(model.predict(X[:, :1]))


def test_validation_data_of_another_shape_is_named(tmp_path):
    with pytest.raises(DataError, match=r"'x' has shape \(2,\).*had \(3,\)"):
        LeastSquares(tmp_path).fit(X, Y, steps=1, monitors=[ValidationMonitor(X[:, :2], Y, every_n_steps=1)])


def test_a_model_that_takes_any_length_is_given_any(tmp_path):
    model = AnyLength(tmp_path).fit(X, Y, steps=1)

    assert [len(list(model.predict({"x": X[:, :n], "extra": Y}))) for n in (3, 2, 1)] == [len(X)] * 3


def test_a_fault_in_the_model_stays_what_it_is(tmp_path):
    class Misspelt(LeastSquares):
        def forward(self, variables, features, context):
            return {"scores": features["x"] @ variables["W"]}

    with pytest.raises(KeyError, match=r"^'W'$"):
        Misspelt(tmp_path).fit(X, Y, steps=1)


@pytest.mark.parametrize("kind", [LeastSquares, OwnObjective])
def test_a_loss_that_needs_labels_asks_for_them(tmp_path, kind):
    model = kind(tmp_path).fit(X, Y, steps=1)

    with pytest.raises(DataError, match="no labels"):
        model.evaluate(X)
    with pytest.raises(DataError, match="no labels"):
        model.fit(X, steps=1)


def test_only_metrics_need_labels_if_the_loss_does_not(tmp_path):
    class Unsupervised(LeastSquares):
        def loss(self, predictions, labels):
            return predictions["scores"] ** 2

    model = Unsupervised(tmp_path).fit(X, steps=1)

    assert model.evaluate(X)["loss"] > 0
    with pytest.raises(ValueError, match="labels"):
        model.evaluate(X, metrics=["mse"])


@pytest.mark.parametrize("metrics", [None, ["mse"]])
def test_a_missing_weight_column_is_named_whoever_wrote_the_objective(tmp_path, metrics):
    model = OwnObjective(tmp_path, weight_column_name="weight").fit({"x": X, "weight": Y**2}, Y, steps=1)

    with pytest.raises(DataError, match="weight_column_name is 'weight', but the features are: x"):
        model.evaluate(X, Y, metrics=metrics)


def test_a_weight_column_needs_one_value_a_row(tmp_path):
    with pytest.raises(DataError, match="120 values in a batch of 40"):
        LeastSquares(tmp_path, weight_column_name="x").fit(X, Y, steps=1)
