"""Runs a `model_fn` in a TensorFlow graph, under our loop, checkpoints and monitors. `estimator.compat` is its API."""

import os

from estimator.errors import needs_extra

# `tf.layers` is gone from Keras 3, whose batch normalization also never updates its means in such a graph.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

with needs_extra("tensorflow"):
    import tensorflow.compat.v1 as tf
    import tf_keras
