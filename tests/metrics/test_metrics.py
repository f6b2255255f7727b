import math
from functools import partial

import numpy as np
import pytest
from sklearn import metrics as sklearn

from estimator.errors import ConfigError, DataError
from estimator.metrics import (
    AUC,
    F1,
    R2,
    Accuracy,
    Mean,
    MeanAbsoluteError,
    MeanSquaredError,
    Precision,
    Recall,
    RootMeanSquaredError,
    resolve,
)

rng = np.random.default_rng(0)
LABELS = rng.integers(2, size=101)
SCORES = (0.2 * LABELS + 0.8 * rng.random(101)).round(1)  # Rounded, so that there are ties.
WEIGHTS = rng.random(101) * (rng.random(101) > 0.2)


def measure(metric, predictions, labels, weights=None, batch_size=32):
    labels = np.asarray(labels)
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights, float)
    total = []
    for start in range(0, len(labels), batch_size):
        rows = slice(start, start + batch_size)
        batch = {key: np.asarray(values)[rows] for key, values in predictions.items()}
        total = [metric.combine([*total, metric.summarize(batch, labels[rows], weights[rows])])]
    return metric.result(total[0])


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("metric", "reference", "predicted"),
    [
        (Accuracy(), sklearn.accuracy_score, SCORES > 0.5),
        (Precision(), sklearn.precision_score, SCORES > 0.5),
        (Recall(), sklearn.recall_score, SCORES > 0.5),
        (F1(), sklearn.f1_score, SCORES > 0.5),
        (F1(average="macro"), partial(sklearn.f1_score, average="macro"), SCORES > 0.5),
        (RootMeanSquaredError(), sklearn.root_mean_squared_error, SCORES),
        (R2(), sklearn.r2_score, SCORES),
        (AUC(), sklearn.roc_auc_score, SCORES),
        (AUC(curve="PR"), sklearn.average_precision_score, SCORES),
        (MeanSquaredError(), sklearn.mean_squared_error, SCORES),
        (MeanAbsoluteError(), sklearn.mean_absolute_error, SCORES),
        (Mean(lambda p, labels: (p.ravel() - labels) ** 2, key="logistic"), sklearn.brier_score_loss, SCORES),
    ],
)
def test_matches_scikit_learn_however_it_is_batched(metric, reference, predicted, weights):
    expected = reference(LABELS, predicted, sample_weight=weights)

    for batch_size in 1, 32, 100, 101:
        for scores in SCORES, SCORES[:, None]:
            assert measure(metric, {"logistic": scores}, LABELS, weights, batch_size) == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize("metric", [Accuracy(), Precision(), Recall(), AUC()])
@pytest.mark.parametrize(
    "predictions",
    [
        {"probabilities": np.stack([1 - SCORES, SCORES], axis=1)},
        {"logits": SCORES - 0.5},
        {"logits": np.stack([0.5 - SCORES, np.zeros(101)], axis=1)},
        {"classes": (SCORES > 0.5).astype(int), "scores": SCORES},
    ],
)
def test_every_form_of_prediction_gives_the_same_result(metric, predictions):
    assert measure(metric, predictions, LABELS[:, None]) == pytest.approx(measure(metric, {"p": SCORES}, LABELS))


CLASSES = rng.integers(4, size=120)
LOGITS = rng.normal(size=(120, 4)) + np.eye(4)[CLASSES]
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)
OF_MANY = [
    (Accuracy(), sklearn.accuracy_score, LOGITS.argmax(axis=1)),
    (AUC(), partial(sklearn.roc_auc_score, multi_class="ovr"), PROBABILITIES),
    (AUC(curve="PR"), sklearn.average_precision_score, PROBABILITIES),
    *[
        (ours(average=average), partial(theirs, average=average or "macro"), LOGITS.argmax(axis=1))
        for ours, theirs in [
            (Precision, sklearn.precision_score),
            (Recall, sklearn.recall_score),
            (F1, sklearn.f1_score),
        ]
        for average in (None, "weighted", "micro")
    ],
]


@pytest.mark.parametrize(("metric", "reference", "predicted"), OF_MANY)
def test_many_classes_match_scikit_learn_however_they_are_batched(metric, reference, predicted):
    weights = np.linspace(0.1, 2, 120)
    expected = pytest.approx(reference(CLASSES, predicted, sample_weight=weights), 1e-12)

    for batch_size in 1, 32:
        assert measure(metric, {"logits": LOGITS}, CLASSES, weights, batch_size) == expected
        assert measure(metric, {"probabilities": PROBABILITIES}, CLASSES, weights, batch_size) == expected


@pytest.mark.parametrize(("metric", "reference", "predicted"), OF_MANY)
def test_tokens_labelled_minus_100_do_not_count(metric, reference, predicted):
    kept = (np.arange(6) < np.arange(20)[:, None] % 7).ravel()  # Sequences of 0 to 6 tokens.
    labels = np.where(kept, CLASSES, -100).reshape(20, 6)
    expected = pytest.approx(reference(CLASSES[kept], predicted[kept]), 1e-12)

    for batch_size in 1, 8:
        assert measure(metric, {"logits": LOGITS.reshape(20, 6, 4)}, labels, batch_size=batch_size) == expected


def test_a_model_of_three_classes_is_averaged_even_if_only_two_occur():
    assert measure(Recall(), {"logits": np.eye(3)[[0, 1, 1]]}, [0, 0, 1]) == 0.75


def test_r2_keeps_its_digits_beside_a_large_offset_and_averages_the_outputs():
    labels = 1e9 + LOGITS
    scores = labels + PROBABILITIES
    assert measure(R2(), {"scores": scores}, labels, batch_size=7) == pytest.approx(sklearn.r2_score(labels, scores))


def test_accuracy_takes_many_classes_and_names():
    assert measure(Accuracy(), {"logits": np.eye(4)}, [0, 1, 2, 0]) == 0.75
    assert measure(Accuracy(), {"classes": ["a", "b"]}, np.array(["a", "a"], object)) == 0.5


def test_an_example_without_weight_does_not_count_even_if_it_is_nan():
    assert measure(MeanSquaredError(), {"scores": [2, math.nan]}, [0, 0], weights=[3, 0]) == 4


@pytest.mark.parametrize("metric", [AUC(), MeanSquaredError()])
def test_a_model_that_predicts_nan_scores_nan(metric):
    assert math.isnan(measure(metric, {"logistic": [0.1, math.nan]}, [0, 1]))


def test_undefined_results_are_not_errors():
    assert math.isnan(measure(AUC(), {"scores": [0.1, 0.9]}, [1, 1]))
    assert math.isnan(measure(Accuracy(), {"classes": [1]}, [1], weights=[0]))
    assert measure(Precision(), {"classes": [0]}, [1]) == measure(Recall(), {"classes": [1]}, [0]) == 0


@pytest.mark.parametrize(
    ("metric", "predictions", "labels", "message"),
    [
        (Accuracy(), {"a": [1], "b": [1]}, [1], r"\['a', 'b'\].*key="),
        (Accuracy(), {"logits": np.eye(3)}, np.eye(3), "not one-hot"),
        (Accuracy(), {"scores": [2.5]}, [1], "ranges from 2.5"),
        (Accuracy(), {"classes": [1]}, ["1"], "cannot compare"),
        (AUC(), {"probabilities": np.eye(3)}, [0, 1, 3], r"from 0 to 2, but got \[3\]"),
        (Recall(), {"classes": [0, 1]}, [-1, 1], r"\[-1\].*-100"),
        (Mean(lambda predictions, labels: labels.mean()), {}, [0, 1], "one value for each"),
    ],
)
def test_a_result_that_would_mislead_is_an_error(metric, predictions, labels, message):
    with pytest.raises((ConfigError, DataError), match=message):
        measure(metric, predictions, labels)


def test_metrics_are_given_by_name_object_or_function():
    assert resolve(["auc", "mae"]) == {"auc": AUC(), "mae": MeanAbsoluteError()}
    assert resolve({"a": "recall", "b": AUC("p"), "c": max}) == {"a": Recall(), "b": AUC("p"), "c": Mean(max)}
    with pytest.raises(ConfigError, match=r"'acc' is not a metric.*accuracy"):
        resolve(["acc"])
    with pytest.raises(ConfigError, match=r"write AUC\(\)"):
        resolve({"auc": AUC})


@pytest.mark.parametrize("name", ["loss", "global_step", "examples"])
def test_a_metric_cannot_take_the_name_of_another_result(name):
    with pytest.raises(ValueError, match="another name"):
        resolve({name: "mse"})
