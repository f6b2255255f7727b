"""Of two named classes the positive one says yes, or else is the rarer, and everything agrees on it."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference

import estimator as E
from estimator import BoostedTreesClassifier, DNNClassifier, Ensemble, LinearClassifier, RunConfig, load_export
from estimator.cli import main
from estimator.errors import ConfigError
from estimator.serving.servable import Servable
from monitors import ValidationMonitor

SEEDED = RunConfig(tf_random_seed=1)
RNG = np.random.default_rng(0)
X = {"a": RNG.normal(size=600)}
IS_FRAUD = X["a"] + RNG.normal(size=600) / 2 > 1.2
Y = np.where(IS_FRAUD, "fraud", "ok")


def predicted(model, x=X):
    return next(model.predict(x, iterate_batches=True))


def positive_of(model, folder):
    return load_export(model.export(folder / "served")).positive_class


@pytest.mark.parametrize(
    ("rare", "common", "positive"),
    [
        ("fraud", "ok", "fraud"),
        ("spam", "ham", "spam"),
        (b"fraud", b"ok", b"fraud"),
        ("no", "yes", "yes"),
        ("no", "YES", "YES"),
        ("false", "True", "True"),
        ("N", "Y", "Y"),
        ("F", "M", "F"),
        ("non-smoker", "Smoker", "Smoker"),
        ("2", "10", "10"),
        (0, 1, 1),
        (False, True, True),
    ],
)
def test_the_positive_class_says_yes_or_else_is_the_rarer(tmp_path, rare, common, positive):
    y = np.where(IS_FRAUD, rare, common)
    model = LinearClassifier(model_dir=tmp_path / "run", config=SEEDED).fit(X, y, max_steps=1)
    assert model.evaluate(X, y)["labels/actual_label_mean"] == pytest.approx((y == positive).mean())


@pytest.mark.parametrize(
    "make",
    [
        lambda **usual: LinearClassifier(threshold=0.3, **usual),
        lambda **usual: DNNClassifier([16], threshold=0.3, class_weight={"fraud": 2}, **usual),
        lambda **usual: BoostedTreesClassifier(threshold=0.3, class_weight="balanced", **usual),
        lambda **usual: Ensemble([LinearClassifier(threshold=0.3), BoostedTreesClassifier()], folds=2, **usual),
    ],
)
def test_outputs_metrics_exports_and_the_server_agree_and_probabilities_stay_sorted(tmp_path, make):
    model = make(model_dir=tmp_path / "run", config=SEEDED).fit(X, Y, max_steps=60)
    found = predicted(model)
    chance = found["probabilities"][:, 0]
    assert reference.roc_auc_score(IS_FRAUD, chance) > 0.9
    np.testing.assert_array_equal(found["logistic"][:, 0], chance)
    np.testing.assert_allclose(1 / (1 + np.exp(-found["logits"][:, 0])), chance, atol=1e-5)
    np.testing.assert_array_equal(found["classes"], np.where(chance > 0.3, "fraud", "ok"))

    scores = model.evaluate(X, Y)
    assert scores["recall"] == pytest.approx(reference.recall_score(IS_FRAUD, chance > 0.3))
    assert scores["precision"] == pytest.approx(reference.precision_score(IS_FRAUD, chance > 0.3))
    assert scores["auc_precision_recall"] == pytest.approx(reference.average_precision_score(IS_FRAUD, chance), 1e-4)
    assert list(scores.charts["precision-recall curves"]) == ["fraud"]

    export = load_export(model.export(tmp_path / "served"))
    assert (export.classes, export.positive_class) == (["fraud", "ok"], "fraud")
    answer = Servable(export).answer("classify", json.dumps({"examples": [{"a": X["a"][0]}]}).encode())
    assert dict(answer["results"][0]) == pytest.approx({"fraud": chance[0], "ok": 1 - chance[0]}, abs=1e-6)


def test_label_keys_make_the_second_positive(tmp_path):
    model = LinearClassifier(model_dir=tmp_path, config=SEEDED, label_keys=["fraud", "ok"]).fit(X, Y, max_steps=20)
    found = predicted(model)
    np.testing.assert_array_equal(found["logistic"][:, 0], found["probabilities"][:, 1])
    assert model.evaluate(X, Y)["labels/actual_label_mean"] == pytest.approx(1 - IS_FRAUD.mean())


def test_every_fold_takes_the_class_that_is_rarer_in_all_the_rows(tmp_path):
    x = X | {"time": np.arange(600)}
    y = np.where(RNG.random(600) < np.where(x["time"] < 200, 0.8, 0.1), "fraud", "ok")
    model = Ensemble([LinearClassifier(["a"])], folds=2, split_time="time", model_dir=tmp_path / "run", config=SEEDED)
    assert positive_of(model.fit(x, y, max_steps=2), tmp_path) == "fraud"


def test_one_members_label_keys_hold_for_all(tmp_path):
    members = [LinearClassifier(), LinearClassifier(label_keys=["fraud", "ok"])]
    model = Ensemble(members, folds=2, model_dir=tmp_path / "run", config=SEEDED)
    assert positive_of(model.fit(X, Y, max_steps=2), tmp_path) == "ok"


def test_a_blend_with_a_model_of_your_own_must_say_which_class_is_positive(tmp_path):
    class Own(E.Estimator):
        def loss(self, predictions, labels):
            return predictions["probabilities"][:, 0]

    with pytest.raises(ConfigError, match="label_keys"):
        Ensemble([LinearClassifier(), Own()], model_dir=tmp_path, config=SEEDED).fit(X, Y, max_steps=2)


def test_a_warm_start_keeps_the_positive_class_where_it_is_no_longer_the_rarer(tmp_path):
    source = LinearClassifier(model_dir=tmp_path / "source", config=SEEDED).fit(X, Y, max_steps=20)
    options = {"warm_start_from": source.model_dir, "optimizer": E.optimizers.SGD(1e-12), "class_weight": "balanced"}
    model = LinearClassifier(model_dir=tmp_path / "run", config=SEEDED, **options)
    untrained = predicted(model)
    model.fit(X, np.where(IS_FRAUD, "ok", "fraud"), max_steps=1)
    for name in ("logistic", "probabilities"):
        np.testing.assert_allclose(untrained[name], predicted(source)[name], atol=1e-6)
        np.testing.assert_allclose(predicted(model)[name], predicted(source)[name], atol=1e-6)


@pytest.mark.parametrize("blended", [False, True])
@pytest.mark.parametrize(("label_keys", "column"), [(None, 0), (["ok", "fraud"], 0), (["fraud", "ok"], 1)])
def test_skcompat_keeps_the_order_of_scikit_learn_and_applies_the_threshold_to_the_positive_class(
    label_keys, column, blended
):
    table = pd.DataFrame(X)
    model = LinearClassifier(threshold=0.2, label_keys=label_keys, config=SEEDED)
    monitors = None if blended else [ValidationMonitor(table, Y, every_n_steps=30)]
    wrapped = E.SKCompat(Ensemble([model], folds=2) if blended else model, max_steps=60, monitors=monitors)
    chances = wrapped.fit(table, Y).predict_proba(table)
    assert list(wrapped.classes_) == ["fraud", "ok"]
    assert reference.roc_auc_score(IS_FRAUD, chances[:, 0]) > 0.9
    np.testing.assert_array_equal(wrapped.predict(table) == wrapped.classes_[column], chances[:, column] > 0.2)


def test_the_commands_name_the_positive_class(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(X | {"y": Y}).to_csv("rows.csv", index=False)
    (tmp_path / "job.yaml").write_text(
        "model_dir: run\nestimator: {type: Ensemble, folds: 2, members: [{type: LinearClassifier}]}\n"
        "train: {input: {type: csv, path: rows.csv, label: y}, max_steps: 40}\nexport: {}\n"
    )
    for command in ("train job.yaml", "inspect run/export", "predict job.yaml --input rows.csv --output out.csv"):
        assert main(command.split()) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "recall of fraud" in printed
    assert "Positive class fraud" in printed
    assert "fraud positive, predicted above" in printed
    written = pd.read_csv("out.csv")
    np.testing.assert_allclose(written.filter(like="fraud").squeeze(), written.filter(like="logistic").squeeze())
