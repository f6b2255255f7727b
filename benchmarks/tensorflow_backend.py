"""A step of a model_fn under `estimator.compat`, beside a plain `session.run` of the same graph.

The network has three layers of width 512 with dropout, and trains with Adam on batches of 128 from a shuffled tf.data
input. The plain session has TensorFlow's default settings and its stateful dropout. Ours has its defaults too: the
resumable dropout, operations in a fixed order, the hooks and the NaN check. The clock starts after a warm-up.
"""

import os
import sys
import tempfile

if (python := os.environ.pop("TF_PYTHON", None)) and python != sys.executable:
    os.execv(python, [python, *sys.argv])

import numpy as np
from common import in_turns, ratio, report
from stopwatch import Stopwatch

import estimator.compat as tf

WIDTH, BATCH, WARM_UP, STEPS = 512, 128, 30, 200

X = np.random.default_rng(0).random((20 * BATCH, WIDTH), np.float32)
Y = np.random.default_rng(1).integers(10, size=len(X))


def input_fn():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(1000).repeat().batch(BATCH).prefetch(1)


def model_fn(features, labels, mode):
    for _ in range(3):
        features = tf.nn.dropout(tf.layers.dense(features, WIDTH, tf.nn.relu), rate=0.1)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.layers.dense(features, 10))
    train_op = tf.train.AdamOptimizer().minimize(loss, tf.train.get_or_create_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def plain():
    stopwatch = Stopwatch(WARM_UP, STEPS)
    with tf.Graph().as_default(), tf.Session() as session:
        spec = model_fn(*tf.data.make_one_shot_iterator(input_fn()).get_next(), tf.estimator.ModeKeys.TRAIN)
        session.run(tf.global_variables_initializer())
        for step in range(1, WARM_UP + STEPS + 1):
            session.run([spec.train_op, spec.loss])
            stopwatch.note(step)
    return 1000 / stopwatch.steps_per_second()


def ours():
    stopwatch = Stopwatch(WARM_UP, STEPS)
    with tempfile.TemporaryDirectory() as folder:
        tf.estimator.Estimator(model_fn, folder).train(input_fn, [stopwatch], max_steps=WARM_UP + STEPS)
    return 1000 / stopwatch.steps_per_second()


if __name__ == "__main__":
    tf.logging.set_verbosity(tf.logging.ERROR)
    results = in_turns({"session.run": plain, "estimator.compat": ours}, rounds=7)
    report(f"A step of a network of width {WIDTH}", "ms", results)
    ratio("estimator.compat / session.run", results["estimator.compat"] / results["session.run"], at_most=1.1)
