"""One record takes a shorter way through a canned model than a batch does, and must end at the same place."""

import json
import random

import numpy as np
import pytest

from estimator import BoostedTreesRegressor, DNNLinearCombinedClassifier, DNNRegressor, LinearRegressor, load_export
from estimator import feature_column as fc
from estimator.errors import DataError
from estimator.serving.servable import Servable

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")

RNG = np.random.default_rng(0)
ROWS = 200
X = {
    "age": np.where(RNG.random(ROWS) < 0.1, np.nan, RNG.uniform(18, 80, ROWS)),
    "visits": RNG.poisson(3, ROWS),
    "member": RNG.random(ROWS) < 0.5,
    "paid": RNG.choice(["TRUE", "FALSE"], ROWS),
    "shop": RNG.choice(["north", "south", "07", ""], ROWS),
    "street": np.char.add("s", RNG.integers(40, size=ROWS).astype(str)),
    "floor": RNG.integers(-1, 4, ROWS),
    "day": (np.datetime64("2024-01-01") + RNG.integers(365, size=ROWS)).astype(str),
}
Y = RNG.normal(size=ROWS)
ODD_CELLS = [None, np.nan, np.inf, "", "new", "7", "north", True, False, -1, 7, 30, 2.0, 0.7, 2**62 + 1, 1e39, ["a"]]
NUMPY_CELLS = [np.int64(2), np.float64(30), np.float64("nan"), np.float32(0.7), np.True_, np.str_("south")]

BUCKETS = fc.bucketized_column(fc.numeric_column("age"), [0.7, 30, 50])
FLOOR = fc.categorical_column_with_vocabulary_list("floor", [-1, 0, 2, 7], num_oov_buckets=2)
SHOP = fc.categorical_column_with_vocabulary_list("shop", ["", "north", "07"])
DECLARED = [BUCKETS, FLOOR, SHOP, fc.numeric_column("visits", default_value=2), fc.numeric_column("member")]
MODELS = {
    "inferred trees": lambda **options: BoostedTreesRegressor(min_child_samples=2, **options),
    "declared trees": lambda **options: BoostedTreesRegressor([*DECLARED, fc.indicator_column(SHOP)], **options),
    "inferred network": lambda **options: DNNRegressor([4], numeric_embeddings=True, **options),
    "declared linear": lambda **options: LinearRegressor([*DECLARED, fc.crossed_column(["shop", FLOOR], 9)], **options),
    "combined": lambda **options: DNNLinearCombinedClassifier(dnn_hidden_units=[4], threshold=0.4, **options),
}


@pytest.fixture(scope="module", params=MODELS)
def export(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    labels = np.where(Y > 0, "yes", "no") if request.param == "combined" else Y
    return load_export(MODELS[request.param](model_dir=folder).fit(X, labels, max_steps=20).export(folder / "export"))


def row_of(row):
    return {name: column.item(row) for name, column in X.items()}


def records(odd_cells):
    """Yields rows of X in which up to two cells are odd, and now and then one is left out."""
    draw = random.Random(0)
    for row in range(ROWS):
        record = row_of(row)
        record |= {name: draw.choice(odd_cells) for name in draw.sample(list(X), row % 3)}
        if row % 25 == 0:
            del record[draw.choice(list(X))]
        yield record


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except DataError as error:
        return str(error)


def as_columns(record):
    def column(cell):
        if cell is None or cell != cell:
            return np.array([""], object)
        return np.fromiter([cell], object) if isinstance(cell, str | list) else np.array([cell])

    return {name: column(cell) for name, cell in record.items()}


def test_a_record_gives_the_bits_or_the_error_of_its_columns(export):
    def predict(x):
        return [
            {name: (type(each), each.dtype, each.tobytes()) for name, each in row.items()} for row in export.predict(x)
        ]

    for record in records(ODD_CELLS + NUMPY_CELLS):
        assert outcome(predict, record) == outcome(predict, as_columns(record)), record


def test_a_server_answers_one_instance_as_it_does_its_columns(export):
    servable = Servable(export)

    def by_row(record):
        body = json.dumps({"instances": [record]}).encode()
        (answer,) = (servable.answer_at_once(body) or servable.answer("predict", body))["predictions"]
        return {name: [each] for name, each in answer.items()} if isinstance(answer, dict) else [answer]

    def by_column(record):
        columns = {name: [cell] for name, cell in record.items()}
        return servable.answer("predict", json.dumps({"inputs": columns}).encode())["outputs"]

    assert servable.answer_at_once(json.dumps({"instances": [row_of(0)]}).encode())
    for record in records(ODD_CELLS):
        if record.keys() == X.keys():
            assert repr(outcome(by_row, record)) == repr(outcome(by_column, record)), record


def test_a_model_predicts_with_the_weights_that_another_has_saved_since(tmp_path):
    record = row_of(0)
    reader = LinearRegressor(model_dir=tmp_path)
    seen = []
    for steps in (1, 2):
        trainer = LinearRegressor(model_dir=tmp_path).fit(X, Y, max_steps=steps)
        seen.append(next(trainer.predict_scores(record)))
        assert [next(reader.predict_scores(record)) for _ in range(2)] == [seen[-1]] * 2

    assert seen[0] != seen[1]


def test_bools_in_a_column_of_whole_numbers_are_served_and_may_be_missing(tmp_path):
    column = fc.categorical_column_with_vocabulary_list("member", [0, 1])
    model = LinearRegressor([column], model_dir=tmp_path).fit(X, Y + X["member"], max_steps=5)
    expected = list(model.predict_scores({"member": np.array([1, 0, -1])}))
    records = [{"member": True}, {"member": False}, {"member": None}]
    servable = Servable(load_export(model.export(tmp_path / "export")))

    assert list(model.predict_scores(records)) == expected
    assert servable.answer("predict", json.dumps({"instances": records}).encode())["predictions"] == expected
