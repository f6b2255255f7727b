"""What an edit voids, and edits that only the checkpoint can show."""

import shutil

import numpy as np
import pytest

from estimator import DNNRegressor, RunConfig
from estimator.errors import NotFittedError
from estimator.optimizers import Adam
from monitors import ValidationMonitor
from tests.helpers import LeastSquares, make_rows

X = np.random.default_rng(0).normal(size=(64, 3))
Y = np.abs(X).sum(axis=1)


@pytest.mark.parametrize(("edit", "is_void"), [({"activation_fn": "sigmoid"}, True), ({"optimizer": Adam(9)}, False)])
def test_the_best_score_outlives_only_an_edit_that_leaves_it_true(tmp_path, edit, is_void):
    def train(max_steps, **options):
        config = RunConfig(tf_random_seed=1, on_change="continue")
        model = DNNRegressor([8], model_dir=tmp_path, config=config, **{"optimizer": Adam(0.05)} | options)
        watch = ValidationMonitor(X, Y, every_n_steps=5)
        model.fit(X, Y, max_steps=max_steps, monitors=[watch])
        assert model.evaluate(X, Y, checkpoint_path="best")["loss"] == pytest.approx(watch.best_value)
        return watch.best_step

    train(100)
    assert (train(105, **edit) == 105) is is_void


def test_weights_that_no_longer_fit_start_another_run(tmp_path, monkeypatch):
    class Unseen(LeastSquares):
        def build(self, features, context):
            import os

            return super().build(features, context) | {"spare": np.zeros(int(os.environ["SPARE"]))}

    for size in (2, 3):
        monkeypatch.setenv("SPARE", str(size))
        model = Unseen(tmp_path, RunConfig(on_change="restart")).fit(*make_rows(), max_steps=size)
    assert model.outcome.steps_run == len(model.get_variable_value("spare")) == 3
    assert (tmp_path / "previous" / "1").is_dir()


def test_a_warm_start_may_be_gone_but_not_mistyped(tmp_path):
    def train(source):
        return DNNRegressor([4], model_dir=tmp_path / "run", warm_start_from=tmp_path / source).fit(X, Y, max_steps=2)

    DNNRegressor([4], model_dir=tmp_path / "source").fit(X, Y, max_steps=2)
    train("source")
    shutil.rmtree(tmp_path / "source")
    assert train("source").outcome.steps_run == 0
    with pytest.raises(NotFittedError, match="sauce"):
        train("sauce")
