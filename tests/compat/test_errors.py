import re
from pathlib import Path

import numpy as np
import pytest

import estimator
import estimator.compat as tf
import estimator.compat.v1 as v1
from estimator.errors import DataError

COLUMNS = [tf.feature_column.numeric_column("a")]
IDS = tf.feature_column.categorical_column_with_identity("ids", 3)
ROWS = estimator.Dataset.from_arrays(np.zeros((4, 1)), np.arange(4) % 2)


@pytest.mark.parametrize(
    ("attempt", "replacement"),
    [
        (lambda: tf.estimator.Estimator(model_fn=print), "estimator.Estimator"),
        (lambda: tf.contrib.learn.Estimator(model_fn=print), "estimator.Estimator"),
        (lambda: tf.estimator.EstimatorSpec, "estimator.Estimator"),
        (lambda: tf.estimator.BoostedTreesClassifier, "estimator.BoostedTreesClassifier"),
        (lambda: tf.Session(), "no graph"),
        (lambda: v1.layers.dense, "no graph"),
        (lambda: tf.compat.v1.nn.softmax, "NumPy"),
        (lambda: tf.keras.Sequential, "TorchEstimator"),
        (lambda: tf.contrib.predictor, "load_export"),
        (lambda: tf.data.Dataset.range(1).window, "estimator.Dataset"),
        (lambda: tf.estimator.DNNClassifier([2], COLUMNS, batch_norm=True), "batch_norm"),
        (lambda: tf.estimator.DNNClassifier([2], COLUMNS, activation_fn=None), "tf.nn.relu"),
        (lambda: tf.estimator.RunConfig(train_distribute=object()), "TF_CONFIG"),
        (lambda: tf.feature_column.embedding_column(IDS, 2, trainable=False), "trainable"),
        (lambda: tf.train.FtrlOptimizer(0.1, learning_rate_power=-1), "learning_rate_power"),
        (
            lambda: tf.estimator.LinearRegressor([IDS], sparse_combiner="mean").train(lambda: ({"ids": [[1, 2]]}, [1])),
            "'sum'",
        ),
        (lambda: estimator.LinearClassifier(optimizer="Adam").fit(input_fn=ROWS.batch(2)), "optimizers.Adam"),
    ],
)
def test_an_error_names_the_replacement_and_a_page_that_exists(attempt, replacement):
    with pytest.raises((ValueError, TypeError, AttributeError), match=re.escape(replacement)) as raised:
        attempt()

    pages = re.findall(r"docs/[\w-]+\.md", str(raised.value))
    assert "docs/migration.md" in pages
    assert all((Path(__file__).parents[2] / page).exists() for page in pages)


def test_missing_names_can_be_probed_for():
    assert not hasattr(tf, "Session")


def test_an_input_fn_in_the_place_of_x_is_refused_with_the_keyword():
    for input_fn in (ROWS, lambda: ROWS):
        with pytest.raises(DataError, match="input_fn="):
            estimator.LinearClassifier().evaluate(input_fn)
