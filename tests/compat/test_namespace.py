import importlib
import operator
import os
import subprocess
import sys

import keras
import pytest
import tensorflow

import estimator.compat as tf
import estimator.compat.v2 as tf2


def test_each_version_leads_to_the_other_and_to_tensorflow():
    assert tf.compat.v1 is tf2.compat.v1 is tf.compat.v2.compat.v1 is tf
    assert tf.compat.v2 is tf2
    assert tf.config is tensorflow.compat.v1.config
    assert tf2.data is tensorflow.data
    assert tf.compat.as_bytes("a") == b"a"


@pytest.mark.parametrize(
    "name", ["feature_column", "v1.train", "v2.keras.layers", "v1.estimator.inputs", "v2.estimator"]
)
def test_an_import_gives_the_module_that_the_attribute_is(name):
    assert importlib.import_module(f"estimator.compat.{name}") is operator.attrgetter(name)(tf)


@pytest.mark.parametrize(("version", "dimension"), [(tf, tf.Dimension), (tf2, int)])
def test_a_model_fn_has_the_shapes_of_its_version(version, dimension):
    def model_fn(features, mode):
        assert type(features.shape[0]) is dimension
        return version.estimator.EstimatorSpec(mode, features)

    assert list(version.estimator.Estimator(model_fn).predict(lambda: tf.constant([1, 2]))) == [1, 2]


def test_a_missing_name_is_refused_with_the_way_out():
    with pytest.raises(AttributeError, match=r"tf\.estimator\.BoostedTreesClassifier.*docs/trees\.md"):
        _ = tf2.estimator.BoostedTreesClassifier
    with pytest.raises(AttributeError, match=r"tf\.keras\.estimator\.model_to_estimator.*model_fn"):
        _ = tf2.keras.estimator.model_to_estimator
    assert not hasattr(tf.estimator.experimental, "KMeans")


def test_a_placeholder_needs_no_graph_though_execution_is_eager():
    assert tf.placeholder(tf.float32, [None, 3]).shape.as_list() == [None, 3]
    assert tf.executing_eagerly()


def test_keras_3_is_refused_in_a_model_fn():
    def model_fn(features, mode):
        return tf.estimator.EstimatorSpec(mode, keras.layers.BatchNormalization()(features))

    with pytest.raises(ValueError, match="Keras 3 does not work"):
        next(tf.estimator.Estimator(model_fn).predict(lambda: tf.ones([2, 2])))


AFTER_TENSORFLOW = """
import tensorflow
assert tensorflow.keras.layers.Dense.__module__.startswith("keras.")
import estimator.compat as tf
for made in (tf.keras.layers.Dense, tf.layers.Dense, tf.nn.rnn_cell.GRUCell, tf.compat.v2.losses.Huber):
    assert made.__module__.startswith("tf_keras."), made
tf.install()
from tensorflow import estimator
from tensorflow.compat.v1.estimator.inputs import numpy_input_fn
from tensorflow.contrib.layers import layer_norm
from tensorflow.python.estimator.canned.optimizers import get_optimizer_instance
assert isinstance(get_optimizer_instance("Ftrl", 0.1), tf.train.FtrlOptimizer)
assert estimator is tf.compat.v2.estimator
assert tensorflow.compat.v1.estimator is tf.estimator
assert layer_norm is tf.contrib.layers.layer_norm
"""


def test_keras_is_tf_keras_and_install_works_after_tensorflow_was_imported():
    environment = {name: value for name, value in os.environ.items() if name != "TF_USE_LEGACY_KERAS"}

    subprocess.run([sys.executable, "-c", AFTER_TENSORFLOW], env=environment, check=True)
