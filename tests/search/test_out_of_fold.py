import numpy as np
import pytest
from sklearn import metrics

from estimator import Ensemble, LinearClassifier, LinearRegressor, RunConfig, load_experiment, load_export
from estimator.errors import ConfigError, NotFittedError
from tests.helpers import LeastSquares, make_rows

X, SCORES = make_rows(90)
LABELS = np.where(SCORES > 1, "fraud", "ok")
SEEDED = RunConfig(tf_random_seed=1)


def test_the_predictions_are_those_that_were_scored_and_in_the_order_of_the_input(tmp_path):
    def ensemble():
        members = [LinearClassifier(threshold=0.3), LinearClassifier(["x"])]
        return Ensemble(members, folds=3, model_dir=tmp_path, config=SEEDED)

    with pytest.raises(NotFittedError):
        ensemble().out_of_fold  # noqa: B018
    model = ensemble().fit(X, LABELS, batch_size=16, max_steps=20)
    table = ensemble().out_of_fold.to_pandas()

    assert table.label.tolist() == LABELS.tolist()
    assert ((table.classes == "fraud") == (np.stack(table.probabilities)[:, 0] > 0.3)).all()
    folds = [rows for _, rows in table.groupby("fold")]
    losses = [metrics.log_loss(rows.label, np.stack(rows.probabilities)) for rows in folds]
    assert model.cross_validation["blend"]["metrics"]["loss"]["folds"] == pytest.approx(losses, rel=1e-4)
    f1 = [metrics.f1_score(rows.label, rows.classes, pos_label="fraud") for rows in folds]
    assert model.score_out_of_fold(["f1"])["f1"]["folds"] == pytest.approx(f1)
    assert list(model.predict_classes(X)) == [each["classes"] for each in model.predict(X)]
    assert np.array(list(model.predict_proba(X))).shape == (90, 2)


def test_rows_that_no_fold_holds_out_are_null():
    days = np.random.default_rng(0).permutation(90)
    model = Ensemble([LinearRegressor()], folds=2, split_time="day").fit({"x": X, "day": days}, SCORES, max_steps=5)

    assert model.out_of_fold["scores"].is_null().to_pylist() == (days < 30).tolist()
    assert np.array(list(model.predict_scores({"x": X, "day": days}))).shape == (90,)


def test_folds_may_predict_in_different_precisions():
    labels = np.array([0.0, 0.1, 0.2, 5.0])  # Without the last, they are small enough to be held as float64.

    assert Ensemble([LinearRegressor()], folds=4).fit(X[:4], labels, max_steps=1).out_of_fold.num_rows == 4


def test_a_model_of_ones_own_is_scored_by_a_function():
    model = Ensemble([LeastSquares()], folds=2).fit(X, SCORES, max_steps=5)
    errors = np.abs(np.ravel(model.out_of_fold["scores"].to_pylist()) - SCORES)

    found = model.score_out_of_fold({"error": lambda predictions, labels: np.abs(predictions["scores"] - labels)})

    assert found["error"]["mean"] == pytest.approx(errors.mean())


def test_a_config_names_metrics_and_its_export_holds_no_labels(tmp_path):
    np.savetxt(tmp_path / "rows.csv", np.column_stack([X, SCORES]), delimiter=",", header="a,b,c,y", comments="")
    (config := tmp_path / "job.yaml").write_text(
        "model_dir: run\nestimator: {type: Ensemble, folds: 2, members: [LinearRegressor]}\nexport: {}\n"
        "train: {input: {type: csv, path: rows.csv, label: y}, max_steps: 5}\neval: {metrics: [mae]}\n"
    )

    result = (experiment := load_experiment(config)).run()

    table = experiment.estimator.out_of_fold.to_pandas()
    assert result.scores["mae"] == pytest.approx((table.scores - SCORES).abs().mean(), rel=1e-5)
    with pytest.raises(NotFittedError):
        load_export(result.exports[0]).model.out_of_fold  # noqa: B018
    with pytest.raises(ConfigError, match="'input' is missing"):
        load_experiment(config, ["estimator={type: LinearRegressor}"])
