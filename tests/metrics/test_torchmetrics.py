"""Objects of torchmetrics give what they would give in a loop of one's own."""

import numpy as np
import pytest
import torch
from torchmetrics import MeanAbsoluteError, MetricCollection, R2Score, classification

from estimator import Estimator, Experiment, RunConfig
from estimator.data import Dataset
from estimator.errors import ConfigError
from estimator.metrics import TorchMetric
from monitors import ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import LeastSquares, make_rows

X, Y = make_rows()
CLASSES = np.random.default_rng(0).integers(3, size=len(X))
SEED = RunConfig(tf_random_seed=0)


class Echo(Estimator):
    """Predicts its input as logits."""

    def build(self, features, context):
        return {"w": np.ones(())}

    def forward(self, variables, features, context):
        context.log("level", features["x"].mean())
        return {"logits": features["x"] + 0 * variables["w"]}

    def loss(self, predictions, labels):
        return predictions["logits"].reshape(len(labels), -1).sum(axis=1)


@pytest.fixture
def echo(tmp_path):
    return Echo(tmp_path, SEED).fit(X, CLASSES, max_steps=1)


def test_results_are_those_of_the_built_in_metrics_and_the_object_is_left_alone(tmp_path):
    model, theirs = LeastSquares(tmp_path, SEED).fit(X, Y, max_steps=3), R2Score()
    theirs.update(torch.ones(3), torch.arange(3.0))
    metrics = {"theirs": theirs, "keyed": TorchMetric(theirs, key="scores"), "ours": "r2"}

    for _ in range(2):
        result = model.evaluate(X, Y, batch_size=13, metrics=metrics)
        assert result["theirs"] == result["keyed"] == pytest.approx(result["ours"], 1e-5)
    assert theirs.update_count == 1


def test_collections_and_vectors_are_reported_entry_by_entry(echo):
    recall = classification.MulticlassRecall(3, average=None)
    collection = MetricCollection({"recall": recall, "area": classification.MulticlassAUROC(3)})
    result = echo.evaluate(X, CLASSES, batch_size=7, metrics=[collection, "auc"])

    expected = recall(torch.tensor(X), torch.tensor(CLASSES)).tolist()
    assert [result[f"recall/{index}"] for index in range(3)] == pytest.approx(expected)
    assert result["area"] == pytest.approx(result["auc"], 1e-5)


def test_tokens_are_put_in_the_layout_of_torchmetrics(echo):
    logits, labels = X.reshape(8, 5, 3), np.where(np.arange(40) % 4, CLASSES, -100).reshape(8, 5)
    theirs = classification.MulticlassF1Score(3, ignore_index=-100)
    result = echo.evaluate(logits, labels, batch_size=3, metrics={"theirs": theirs, "ours": "macro_f1"})
    assert result["theirs"] == pytest.approx(result["ours"], 1e-5)


def test_small_logits_are_not_taken_for_probabilities(echo):
    result = echo.evaluate(np.array([0.2, 0.3]), np.ones(2), metrics={"right": classification.BinaryAccuracy()})
    assert result["right"] == 1


def validated(folder):
    """Returns the results for 40 rows, and for one, which leaves a second worker with none."""
    metrics = [classification.MulticlassAUROC(3), classification.MulticlassRecall(3, average=None), "f1"]
    whole = ValidationMonitor(X, CLASSES, batch_size=13, every_n_steps=1, metrics=metrics)
    one = ValidationMonitor(X[:1], CLASSES[:1], every_n_steps=1, metrics=metrics[1:], name="one")
    Echo(folder, RunConfig(tf_random_seed=0)).fit(X, CLASSES, max_steps=1, monitors=[whole, one])
    return [dict(whole.best_metrics), dict(one.best_metrics)]


def test_two_workers_give_the_results_of_one(tmp_path):
    alone = validated(tmp_path / "alone")
    assert alone[0]["logged/level"] == pytest.approx(X.mean())
    for results in results_of(run_cluster(tmp_path, validated, tmp_path / "run", chief=1, worker=1)):
        assert results == [pytest.approx(each) for each in alone]


def test_example_weights_are_refused_rather_than_ignored(tmp_path):
    features = {"x": X, "weight": np.full(len(X), 0.5)}
    model = LeastSquares(tmp_path, SEED, weight_column_name="weight").fit(features, Y, max_steps=1)
    with pytest.raises(ConfigError, match="R2Score takes no example weights"):
        model.evaluate(features, Y, metrics=[R2Score()])


def test_validation_can_watch_an_entry(tmp_path):
    metrics = {"recall": classification.MulticlassRecall(3, average=None)}
    validation = ValidationMonitor(X, CLASSES, every_n_steps=1, metrics=metrics, early_stopping_metric="recall/1")
    Echo(tmp_path, SEED).fit(X, CLASSES, max_steps=2, monitors=[validation])
    assert validation.best_value == pytest.approx(np.mean(X[CLASSES == 1].argmax(axis=1) == 1))
    assert validation.early_stopping_metric_minimize is False


def test_a_rerun_evaluates_again_with_another_metric_of_the_same_name(tmp_path):
    rows = Dataset.from_arrays(X, Y).batch(8)

    def run(metric):
        experiment = Experiment(LeastSquares(tmp_path, SEED), rows, rows, eval_metrics={"m": metric}, train_steps=2)
        return experiment.train_and_evaluate()[0]["m"]

    assert run(R2Score()) == pytest.approx(run("r2"), 1e-5)
    assert run(R2Score()) != run(R2Score(adjusted=3)) != run(MeanAbsoluteError())
