import re
from pathlib import Path

import numpy as np
import pytest

import estimator
import estimator.compat as tf
import estimator.compat.v1 as v1

COLUMNS = [tf.feature_column.numeric_column("a")]
IDS = tf.feature_column.categorical_column_with_identity("ids", 3)
ROWS = estimator.Dataset.from_arrays(np.zeros((4, 1)), np.arange(4) % 2)


def ours():
    return estimator.LinearClassifier()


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
        (lambda: ours().train, "fit"),
        (lambda: ours().export_saved_model, "export"),
        (lambda: ours().fit(input_fn=ROWS, hooks=[]), "monitors="),
        (lambda: ours().evaluate(lambda: ROWS), "input_fn="),
        (lambda: ours().predict(input_fn=ROWS, predict_keys=["classes"]), "outputs="),
        (lambda: estimator.LinearClassifier(optimizer="Adam").fit(input_fn=ROWS.batch(2)), "optimizers.Adam"),
        (lambda: estimator.Estimator(model_fn=print), "forward"),
        (lambda: estimator.DNNClassifier([2], label_vocabulary=["a", "b"]), "label_keys"),
        (lambda: estimator.RunConfig(log_step_count_steps=1), "save_summary_steps"),
        (lambda: estimator.train_and_evaluate, "Experiment"),
        (lambda: estimator.feature_column.numeric_column("a", normalizer_fn=abs), "Dataset.map"),
        (lambda: estimator.optimizers.AdamOptimizer, "optimizers.Adam"),
        (lambda: estimator.Dataset.from_tensor_slices, "from_arrays"),
        (lambda: ROWS.shuffle(1000), "shuffle()"),
        (lambda: ROWS.shuffle(buffer_size=1000), "shuffle()"),
        (lambda: ROWS.make_one_shot_iterator, "Dataset itself"),
    ],
)
def test_an_error_names_the_replacement_and_a_page_that_exists(attempt, replacement):
    with pytest.raises((ValueError, TypeError, AttributeError), match=re.escape(replacement)) as raised:
        attempt()

    pages = re.findall(r"docs/[\w-]+\.md", str(raised.value))
    assert "docs/migration.md" in pages
    assert all((Path(__file__).parents[2] / page).exists() for page in pages)


def test_missing_names_can_still_be_probed_for_and_defined():
    class Mine(estimator.Estimator):
        def __init__(self, hooks):
            self.train = hooks

        @property
        def broken(self):
            raise estimator.NotFittedError("its own words")

    assert not any([hasattr(tf, "Session"), hasattr(ours(), "train"), hasattr(estimator.Dataset, "take")])
    assert Mine(hooks=1).train == 1
    with pytest.raises(AttributeError, match="its own words"):
        _ = Mine(1).broken
