"""Encoding many batches at once, and updating many variables at once, changes no bit."""

import copy
import tracemalloc

import numpy as np
import pytest

from estimator import DNNLinearCombinedRegressor, DNNRegressor, RunConfig
from estimator import feature_column as fc
from estimator.data import Dataset
from estimator.errors import DataError
from estimator.optimizers import SGD, Adagrad, Adam, AdamW, Ftrl, RMSProp, SparseRows

RNG = np.random.default_rng(0)
X = {
    "age": np.where(RNG.random(700) < 0.01, np.nan, RNG.uniform(18, 80, 700)),
    "visits": RNG.poisson(3, 700),
    "shop": RNG.integers(90, size=700).astype(str),
    "street": np.where(RNG.random(700) < 0.1, None, RNG.integers(300, size=700).astype(str)),
    "tags": RNG.choice(["a", "b", "c", ""], (700, 3)),
}
Y = RNG.normal(size=700)


def one_by_one(rule):
    """Returns a subclass whose `update` is its own, so that it gets one variable at a time."""
    return type("Own", (rule,), {"update": lambda self, *arguments: rule.update(self, *arguments)})


@pytest.mark.parametrize("numeric_embeddings", [False, True])
def test_a_subclass_gets_each_batch_and_variable_alone_and_trains_alike(numeric_embeddings):
    sizes = set()

    class Own(DNNLinearCombinedRegressor):
        def transform(self, features, labels):
            sizes.add(len(labels))
            return super().transform(features, labels)

    def train(cls, adam, ftrl):
        options = {"numeric_embeddings": numeric_embeddings, "config": RunConfig(tf_random_seed=1)}
        model = cls(dnn_hidden_units=[8], dnn_optimizer=adam, linear_optimizer=ftrl, gradient_clip_norm=1, **options)
        model.fit(X, Y, batch_size=48, max_steps=40)
        return {name: model.get_variable_value(name) for name in model.get_variable_names()}

    alone = train(Own, one_by_one(Adam)(), one_by_one(Ftrl)())
    np.testing.assert_equal(train(DNNLinearCombinedRegressor, Adam(), Ftrl()), alone)
    assert sizes == {48, 700 % 48}


@pytest.mark.parametrize("rule", [SGD, Adam, AdamW, Adagrad, RMSProp, Ftrl])
@pytest.mark.parametrize("tied", [False, True])
def test_small_variables_get_the_updates_that_each_would_alone(rule, tied):
    def train(optimizer):
        rng = np.random.default_rng(0)
        shapes = {"scalar": (), "bias": (3,), "wide": (40, 30), "table": (50, 4), "cube": (9, 2, 2), "idle": (2,)}
        variables = {name: np.array(rng.normal(size=shape), np.float32) for name, shape in shapes.items()}
        variables["twin"] = variables["bias"] if tied else variables["bias"].copy()
        variables, updater = copy.deepcopy((variables, optimizer.bind(variables)))
        for step in range(1, 70):
            gradients = {name: rng.normal(size=variables[name].shape) for name in ("scalar", "bias", "twin", "wide")}
            for name in ("table", "cube"):
                rows = rng.integers(9, size=step % 5)
                gradients[name] = SparseRows(rows, rng.normal(size=(len(rows), *shapes[name][1:])))
            updater.apply(gradients, step)
        return variables, updater.state_dict()

    np.testing.assert_equal(train(rule()), train(one_by_one(rule)()))


def test_a_bad_row_stops_only_the_step_that_reads_it(tmp_path):
    x = np.where(np.arange(100) == 75, np.nan, 1.0)
    data = Dataset.from_arrays(x, np.ones(100)).batch(10)
    model = DNNRegressor([2], [fc.numeric_column("x")], tmp_path).fit(input_fn=data, max_steps=7)
    with pytest.raises(DataError, match="missing value"):
        model.fit(input_fn=data)
    assert model.fit(input_fn=data, skip_steps=[8]).get_variable_value("global_step") == 10


def test_a_wide_one_hot_column_is_not_encoded_for_all_rows_at_once(tmp_path):
    column = fc.indicator_column(fc.categorical_column_with_identity("x", 20_000))
    tracemalloc.start()
    try:
        DNNRegressor([1], [column], tmp_path).fit(np.arange(8000), np.ones(8000), batch_size=8, max_steps=20)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20  # All rows would take 610 MiB.
    finally:
        tracemalloc.stop()
