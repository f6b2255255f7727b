"""Trees learn from the categories of a small table, and estimate what their objective says."""

import numpy as np
import pytest
from sklearn import metrics

from estimator import BoostedTreesRegressor, RunConfig, load_export
from estimator.errors import ConfigError, DataError

RNG = np.random.default_rng(0)
GROUP = np.arange(900) % 3
X = {"group": np.array(list("abc"))[GROUP]}
SKEWED = RNG.exponential(10.0**GROUP).round(1)


def trees(folder, **settings):
    return BoostedTreesRegressor(model_dir=folder, config=RunConfig(tf_random_seed=1, num_cores=1), **settings)


def scores(model, x):
    return np.array([row["scores"] for row in model.predict(x)])


@pytest.mark.parametrize(("rows", "categories"), [(24, 6), (64, 16), (180, 6), (234, 40)])
def test_a_small_table_is_learned_from_its_categories(tmp_path, rows, categories):
    ids = np.arange(rows) % categories
    x = {"region": np.char.add("r", ids.astype(str))}
    model = trees(tmp_path).fit(x, 10.0 * ids, max_steps=100)
    assert model.evaluate(x, 10.0 * ids, metrics=["r2"])["r2"] > 0.9


@pytest.mark.parametrize("unit", [1, 1e-9])
@pytest.mark.parametrize(
    ("settings", "statistic", "loss"),
    [
        ({"objective": "absolute_error"}, np.median, metrics.mean_absolute_error),
        (
            {"objective": "quantile", "quantile": 0.9},
            lambda y: np.quantile(y, 0.9),
            lambda y, found: metrics.mean_pinball_loss(y, found, alpha=0.9),
        ),
        ({"objective": "poisson"}, np.mean, metrics.mean_poisson_deviance),
    ],
)
def test_an_objective_gives_its_statistic_and_loss_and_is_exported(tmp_path, settings, statistic, loss, unit):
    y = SKEWED * unit
    model = trees(tmp_path, learning_rate=0.3, subsample=1, **settings).fit(X, y, max_steps=40)
    found = scores(model, X)

    np.testing.assert_allclose(found[:3], [statistic(y[each::3]) for each in range(3)], rtol=0.05)
    assert model.evaluate(X, y)["loss"] == pytest.approx(loss(y, found), rel=1e-5)
    np.testing.assert_array_equal(scores(load_export(model.export(tmp_path / "export")), X), found)


def test_a_median_follows_the_weights_and_no_outlier(tmp_path):
    y = np.tile([1.0, 2.0, 3.0, 1e12], 30)
    x = {"a": np.repeat([0.0, 1.0], 60), "w": np.where((y == 1) & (np.arange(120) < 60), 9.0, 1.0) + (y == 3)}
    model = trees(tmp_path, objective="absolute_error", weight_column_name="w", learning_rate=1, subsample=1)
    assert scores(model.fit(x, y, max_steps=3), x)[[0, -1]].tolist() == [1, 3]


def test_trees_are_not_read_under_another_objective(tmp_path):
    trees(tmp_path, objective="poisson").fit(X, SKEWED, max_steps=1)
    with pytest.raises(ConfigError, match="objective"):
        scores(trees(tmp_path), X)


def test_what_cannot_work_is_refused(tmp_path):
    for settings, message in [
        ({"objective": "l1"}, "must be one of"),
        ({"objective": "quantile"}, "go together"),
        ({"quantile": 0.9}, "go together"),
        ({"objective": "quantile", "quantile": 90}, "below 1"),
    ]:
        with pytest.raises(ConfigError, match=message):
            trees(tmp_path, **settings)
    with pytest.raises(DataError, match="labels of 0 or more"):
        trees(tmp_path, objective="poisson").fit(X, SKEWED - 1, max_steps=1)
