import json

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_score, recall_score
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.pr_curve import metadata
from tensorboard.util.tensor_util import make_ndarray

from estimator import DNNClassifier
from estimator.metrics.charts import CONFUSION
from tests.helpers import make_rows

X, SCORES = make_rows(200)
WEIGHTS = np.arange(200) % 3
FEATURES = {"x": X[:, :2], "weight": WEIGHTS}


def trained(folder, labels):
    return DNNClassifier([4], model_dir=folder, weight_column_name="weight").fit(FEATURES, labels, max_steps=30)


@pytest.mark.parametrize("batch_size", [7, 200])
def test_the_confusion_matrix_is_exact_and_stays_out_of_the_dict(tmp_path, batch_size):
    labels = np.array(["high", "low", "middle"])[np.digitize(SCORES, [-1, 1])]
    model = trained(tmp_path, labels)

    results = model.evaluate(FEATURES, labels, batch_size=batch_size)

    expected = confusion_matrix(labels, list(model.predict_classes(FEATURES)), sample_weight=WEIGHTS)
    assert results.charts[CONFUSION] == {"classes": ["high", "low", "middle"], "counts": expected.tolist()}
    assert all(isinstance(value, int | float) for value in json.loads(json.dumps(results)).values())


def test_tensorboard_reads_the_precision_and_recall_at_each_threshold(tmp_path):
    labels = np.where(SCORES > 0, "yes", "no")
    model = trained(tmp_path, labels)
    for _ in range(2):
        model.evaluate(FEATURES, labels, batch_size=7)

    events = EventAccumulator(str(tmp_path / "eval")).Reload()

    ((tag, content),) = events.PluginTagToContent("pr_curves").items()
    (event,) = events.Tensors(tag)
    assert (tag, event.step, metadata.parse_plugin_metadata(content).num_thresholds) == (
        "precision_recall/yes",
        30,
        201,
    )
    curve, scores = make_ndarray(event.tensor_proto), np.array(list(model.predict_proba(FEATURES)))[:, 1]
    for place in (0, 60, 100, 120):
        for row, measure in [(metadata.PRECISION_INDEX, precision_score), (metadata.RECALL_INDEX, recall_score)]:
            expected = measure(labels == "yes", scores >= place / 200, sample_weight=WEIGHTS, zero_division=0)
            assert curve[row, place] == pytest.approx(expected)
