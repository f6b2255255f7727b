import json

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, f1_score, recall_score

from estimator import (
    BoostedTreesClassifier,
    DNNClassifier,
    DNNLinearCombinedClassifier,
    Ensemble,
    LinearClassifier,
    RunConfig,
    SKCompat,
    latest_checkpoint,
    load_export,
)
from estimator.errors import ConfigError, DataError
from estimator.optimizers import SGD
from estimator.serving.servable import Servable
from monitors import ValidationMonitor
from tests.helpers import files_in


def loans(count, seed):
    rng = np.random.default_rng(seed)
    x = {"debt": rng.normal(size=count), "age": rng.normal(size=count)}
    return x, np.where(x["debt"] + rng.normal(size=count) > 1.7, "risky", "paid")


(X, Y), (HELD_X, HELD_Y) = loans(500, 0), loans(300, 1)
MODELS = {
    "linear": LinearClassifier,
    "dnn": lambda **options: DNNClassifier([8], **options),
    "combined": lambda **options: DNNLinearCombinedClassifier(dnn_hidden_units=[8], **options),
    "trees": lambda **options: BoostedTreesClassifier(num_leaves=4, **options),
}


def config(folder):
    return RunConfig(model_dir=folder, tf_random_seed=1, save_checkpoints_steps=15)


def fit(model, *monitors, max_steps=40, **options):
    validator = ValidationMonitor(HELD_X, HELD_Y, every_n_steps=20, **options)
    return model.fit(X, Y, batch_size=64, max_steps=max_steps, monitors=[validator, *monitors])


def predicted(model, x=HELD_X, **options):
    batch = next(model.predict(x, iterate_batches=True, **options))
    return batch["classes"], batch["probabilities"][:, 1]


def best_f1(chances):
    """Tries every threshold."""
    actual = HELD_Y == "risky"
    counts = [((chances >= each) & actual).sum() / ((chances >= each).sum() + actual.sum()) for each in chances]
    return 2 * max(counts)


@pytest.mark.parametrize("kind", MODELS)
def test_a_chosen_threshold_is_the_best_and_decides_everywhere(tmp_path, kind):
    fit(MODELS[kind](config=config(tmp_path / "run"), threshold="f1"))
    model = MODELS[kind](config=config(tmp_path / "run"), threshold="f1")

    classes, chances = predicted(model, checkpoint_path="latest")
    metrics = model.evaluate(HELD_X, HELD_Y)
    export = load_export(model.export(tmp_path / "export", checkpoint_path="latest"))
    request = json.dumps({"inputs": {name: column.tolist() for name, column in HELD_X.items()}}).encode()

    assert metrics["f1"] == pytest.approx(best_f1(chances))
    assert metrics["f1"] == pytest.approx(f1_score(HELD_Y, classes, pos_label="risky"))
    assert metrics["recall/positive_threshold_0.500000_mean"] == recall_score(HELD_Y == "risky", chances > 0.5)
    assert np.sum(metrics.charts["confusion matrix"]["counts"], axis=0)[1] == (classes == "risky").sum()
    assert export.threshold == metrics["threshold"] != 0.5
    assert (
        predicted(export)[0].tolist()
        == classes.tolist()
        == Servable(export).answer("predict", request)["outputs"]["classes"]
    )


def test_a_finished_run_takes_a_new_threshold_without_training(tmp_path, caplog):
    chances = predicted(fit(LinearClassifier(config=config(tmp_path))))[1]

    model = LinearClassifier(config=config(tmp_path), threshold=0.2)
    assert ((predicted(model)[0] == "risky") == (chances > 0.2)).all()
    assert load_export(model.export(tmp_path / "export")).threshold == 0.2

    model = LinearClassifier(config=config(tmp_path), threshold="balanced_accuracy")
    with pytest.raises(ConfigError, match="has not been chosen"):
        predicted(model)
    assert not fit(model).outcome.steps_run
    highest = max(balanced_accuracy_score(HELD_Y == "risky", chances > each) for each in np.arange(0.05, 0.6, 0.05))
    assert balanced_accuracy_score(HELD_Y, predicted(model)[0]) >= highest
    before = files_in(tmp_path)
    fit(model)
    assert files_in(tmp_path) == before
    assert "trained with the old" not in caplog.text


@pytest.mark.parametrize("kinds", [["linear"], ["linear", "trees"]])
def test_an_ensemble_chooses_its_threshold_on_the_out_of_fold_blend(tmp_path, kinds):
    def train(threshold):
        model = Ensemble(
            [MODELS[kind](threshold=threshold) for kind in kinds], folds=2, config=config(tmp_path / "run")
        )
        model.fit(X, Y, batch_size=64, max_steps=20)
        return model, [*model.cross_validation.values()][-1]["metrics"]

    model, chosen = train("f1")
    export = load_export(model.export(tmp_path / "export"))
    classes, chances = predicted(export)

    assert ((classes == "risky") == (chances > export.threshold)).all()
    assert model.evaluate(HELD_X, HELD_Y)["f1"] == pytest.approx(f1_score(HELD_Y, classes, pos_label="risky"))
    model, fixed = train(0.5)
    assert not model.outcome.steps_run
    assert chosen["f1"]["mean"] > fixed["f1"]["mean"]
    assert ((predicted(model)[0] == "risky") == (chances > 0.5)).all()


@pytest.mark.parametrize("kind", [*MODELS, "subclass"])
def test_class_weights_train_as_the_same_example_weights_would(tmp_path, kind):
    class Subclass(LinearClassifier):
        def penalty(self, variables):
            return 0.0

    def train(name, x, **options):
        model = MODELS.get(kind, Subclass)(config=config(tmp_path / name), **options)
        return predicted(model.fit(x, Y, batch_size=64, max_steps=15))[1]

    share = (Y == "risky").mean()
    weights = {"risky": 0.5 / share, "paid": 0.5 / (1 - share)}
    expected = train("column", X | {"w": np.array([weights[each] for each in Y])}, weight_column_name="w")

    np.testing.assert_allclose(train("dict", X, class_weight=weights), expected, atol=1e-4)
    np.testing.assert_allclose(train("balanced", X, class_weight="balanced"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 30}, "from 0 to 1"),
        ({"threshold": "auc"}, "macro_f1"),
        ({"threshold": "f1"}, "Add a ValidationMonitor"),
        ({"threshold": 0.3, "label_keys": ["paid", "risky", "late"]}, "two classes"),
        ({"class_weight": "even"}, "'balanced'"),
        ({"class_weight": {"paid": -1}}, "0 or more"),
        ({"class_weight": {"Risky": 2}}, "names 'Risky', but the classes are 'paid', 'risky'"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        LinearClassifier(model_dir=tmp_path, **options).fit(X, Y, max_steps=1)
    assert latest_checkpoint(tmp_path) is None


def test_held_out_rows_of_one_class_and_members_that_disagree_are_refused(tmp_path):
    validator = ValidationMonitor(HELD_X, np.full(300, "paid"), every_n_steps=1)
    with pytest.raises(DataError, match="only one of the two"):
        LinearClassifier(model_dir=tmp_path, threshold="f1").fit(X, Y, max_steps=1, monitors=[validator])
    with pytest.raises(ConfigError, match="one threshold"):
        Ensemble([LinearClassifier(threshold=0.3), LinearClassifier(threshold="f1")])


def test_skcompat_honours_the_threshold_and_class_weights_by_label():
    x, y = np.column_stack(list(X.values())), np.where(Y == "risky", 1, -1)

    def train(**options):
        return SKCompat(LinearClassifier(**options), max_steps=30, random_state=0).fit(x, y)

    plain, weighted = train(threshold=0.2), train(class_weight={-1: 0.1})

    assert ((plain.predict(x) == 1) == (plain.predict_proba(x)[:, 1] > 0.2)).all()
    assert weighted.predict_proba(x)[:, 1].mean() > plain.predict_proba(x)[:, 1].mean() + 0.1


def test_skcompat_predicts_with_the_best_checkpoint():
    x, y = np.column_stack(list(X.values())), Y == "risky"

    def train(steps, monitors):
        wrapped = SKCompat(LinearClassifier(optimizer=SGD(0.1)), max_steps=steps, monitors=monitors, random_state=0)
        return wrapped.fit(x, y).predict_proba(x)

    worsening = ValidationMonitor(x, ~y, every_n_steps=5)
    np.testing.assert_array_equal(train(30, [worsening]), train(5, None))
