"""Every built-in metric has scikit-learn's value for each shape of input, or refuses it."""

from functools import partial

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sklearn

from estimator.errors import ConfigError, DataError
from estimator.metrics import AUC, F1, Precision, Recall, resolve
from tests.metrics.test_metrics import measure

ROWS = 60
NAMED = resolve(["accuracy", "macro_f1", "auc", "mse", "rmse", "mae", "r2"])
COUNTING = {Precision: sklearn.precision_score, Recall: sklearn.recall_score, F1: sklearn.f1_score}


def drawn(shape, rng):
    """Returns the predictions and the labels, which labels count, and the scores as scikit-learn takes them."""
    size = (ROWS, 3) if "tokens" in shape or shape == "multi-label" else (ROWS,)
    if "classes" in shape:
        labels = rng.integers(3 if "absent" in shape else 4, size=size)
        logits = rng.normal(size=(*size, 4)) + np.eye(4)[labels]
        predictions, scores = {"logits": logits}, softmax(logits, axis=-1)
    else:
        labels = (rng.random(size) < rng.uniform(0.2, 0.6, size[1:])).astype(int)
        scores = (0.3 * labels + 0.7 * rng.random(size)).round(1)
        predictions = {"logistic": scores[..., None] if "axis" in shape else scores}
    kept = rng.random(size) < (0.7 if "padded" in shape else 1)
    kept[:20] = True  # A batch alone does not show what the labels are.
    return predictions, np.where(kept, labels, -100), kept, scores


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "shape",
    [
        *("binary", "binary with an axis", "binary labels in a column", "multi-label"),
        *("classes", "classes in a column", "classes with one absent"),
        *("padded binary tokens", "binary tokens with an axis", "tokens of classes", "padded tokens of classes"),
    ],
)
def test_classes(shape, seed):
    rng = np.random.default_rng(seed)
    predictions, labels, kept, scores = drawn(shape, rng)
    given = labels[:, None] if "column" in shape else labels
    weights = theirs = rng.uniform(0.1, 2, ROWS) ** seed
    if "tokens" in shape:
        labels, scores, theirs = labels[kept], scores[kept], np.repeat(weights, 3)[kept.ravel()]
    predicted = scores.argmax(axis=1) if "classes" in shape else scores > 0.5

    cases = [(NAMED["accuracy"], sklearn.accuracy_score, predicted)]
    for kind, reference in COUNTING.items():
        for average in None, "macro", "micro", "weighted":
            default = "binary" if "binary" in shape else "macro"
            cases.append((kind(average=average), partial(reference, average=average or default), predicted))
    if "absent" not in shape:  # For which scikit-learn has no area.
        cases.append((NAMED["auc"], partial(sklearn.roc_auc_score, multi_class="ovr"), scores))
        cases.append((AUC(curve="PR"), sklearn.average_precision_score, scores))
    for metric, reference, values in cases:
        expected = pytest.approx(reference(labels, values, sample_weight=theirs))
        for batch_size in 7, ROWS:
            assert measure(metric, predictions, given, weights, batch_size) == expected, metric


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("predicted", "actual"), [((), ()), ((1,), ()), ((), (1,)), ((3,), (3,))])
def test_numbers(predicted, actual, seed):
    rng = np.random.default_rng(seed)
    labels = rng.normal(size=(ROWS, *actual)) * rng.uniform(1, 50, actual)
    scores = (labels * rng.random(labels.shape)).reshape(ROWS, *predicted)
    weights = (rng.random(ROWS) * (rng.random(ROWS) > 0.2)) ** seed
    for name, reference in [
        ("mse", sklearn.mean_squared_error),
        ("rmse", sklearn.root_mean_squared_error),
        ("mae", sklearn.mean_absolute_error),
        ("r2", sklearn.r2_score),
    ]:
        expected = pytest.approx(reference(labels, scores, sample_weight=weights))
        assert measure(NAMED[name], {"scores": scores}, labels, weights, 7) == expected, name


@pytest.mark.parametrize(("name", "key", "expected"), [("accuracy", "classes", 0.8), ("rmse", "scores", 0.5)])
def test_batches_of_several_widths_hold_sequences(name, key, expected):
    metric = NAMED[name]
    batches = [([[1, 0]], [[1, 1]]), ([[0, 1, 1]], [[0, 1, 1]])]
    parts = [metric.summarize({key: np.array(ours)}, np.array(labels), np.ones(1)) for ours, labels in batches]
    assert metric.result(metric.combine(parts)) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["accuracy", "macro_f1", "auc"])
@pytest.mark.parametrize(
    ("predictions", "labels"),
    [
        ({"logistic": [0.2, 0.8]}, [0.1, 0.9]),
        ({"logits": np.eye(3)}, np.eye(3)),
        ({"logistic": np.eye(2) / 2}, [[0, 1, 1], [1, 0, 0]]),
    ],
    ids=["soft labels", "one-hot or multi-label", "another width"],
)
def test_what_has_no_one_value_is_refused(name, predictions, labels):
    with pytest.raises((ConfigError, DataError)):
        measure(NAMED[name], predictions, labels)
