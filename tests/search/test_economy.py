"""An Ensemble spends little on a member that is clearly losing, and leaves little behind."""

import numpy as np

from estimator import DNNRegressor, Ensemble, LinearRegressor, RunConfig, load_export
from estimator import feature_column as fc
from estimator.optimizers import Adam
from tests.helpers import files_in

RNG = np.random.default_rng(0)
X = {name: RNG.normal(size=300) for name in "abc"}
Y = 3 * X["a"] + 2 * X["b"] + RNG.normal(size=300)


def ensemble(folder, *columns):
    members = [LinearRegressor([fc.numeric_column(key) for key in each], optimizer=Adam(0.1)) for each in columns]
    return Ensemble(members, folds=3, model_dir=folder, config=RunConfig(tf_random_seed=1))


def scores(model):
    return [row["scores"] for row in model.predict(X)]


def test_a_losing_member_trains_on_one_fold_and_a_rerun_agrees(tmp_path):
    def train(name, max_steps):
        return ensemble(tmp_path / name, "ab", "c", "abc").fit(X, Y, max_steps=max_steps)

    model = train("straight", 40)
    report = model.cross_validation
    assert [len(each["metrics"]["loss"]["folds"]) for each in report.values()] == [3, 1, 3, 3]
    assert report["1-LinearRegressor"]["weight"] == 0
    assert model.evaluate(X, Y)["loss"] < 1.1  # The noise is 1.
    assert scores(load_export(model.export(tmp_path / "export"))) == scores(model)

    before = files_in(tmp_path / "straight")
    assert train("straight", 40).outcome.steps_run == 0
    assert files_in(tmp_path / "straight") == before
    train("resumed", 1)  # Nobody is losing yet.
    assert scores(train("resumed", 40)) == scores(model)


def test_a_worse_member_that_helps_the_blend_is_kept(tmp_path):
    report = ensemble(tmp_path, "a", "b").fit(X, Y, max_steps=40).cross_validation
    assert report["1-LinearRegressor"]["weight"] > 0.1


def test_a_small_table_with_text_leaves_a_small_folder_and_the_curves_of_one_fold(tmp_path):
    x = X | {"name": np.array([f"Mr Given{row} Family{row}" for row in range(300)])}
    Ensemble([DNNRegressor([4], optimizer=Adam())], folds=3, model_dir=tmp_path).fit(x, Y, max_steps=2)

    assert sum(each.stat().st_size for each in tmp_path.rglob("*")) < 2e6
    curves = {each.parent.relative_to(tmp_path).as_posix() for each in tmp_path.rglob("events.*")}
    assert curves == {"eval_out_of_fold", "0-DNNRegressor/fold-0", "0-DNNRegressor/fold-0/eval"}


def test_with_many_classes_the_network_goes_first_so_that_the_trees_can_be_stopped(tmp_path):
    model = Ensemble(task="classification", folds=2, model_dir=tmp_path).fit(X, np.arange(300) % 25, max_steps=1)
    assert list(model.cross_validation) == ["DNNClassifier", "BoostedTreesClassifier", "blend"]
