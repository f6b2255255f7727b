"""A model_fn with dropout, batch norm and a shuffled, augmented input. `python images.py MODEL_DIR STEPS` trains it."""

import logging
import sys

import numpy as np

import estimator.compat as tf

RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 6, 6, 1)).astype(np.float32)
Y = RNG.integers(3, size=50)


def augment(image, label):
    image = tf.image.random_flip_left_right(image)
    if label > 0:
        image += 0.1 * tf.random_normal([])
    return {"image": image}, label


def augmented():
    examples = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(30).map(augment, num_parallel_calls=2)
    return examples.repeat().batch(8).prefetch(2)


def model_fn(features, labels, mode, params):
    training = mode == tf.estimator.ModeKeys.TRAIN
    x = tf.layers.conv2d(features["image"], 4, 3)
    x = tf.layers.batch_normalization(x, training=training)
    x = tf.layers.dropout(x, 0.3, training=training)
    x = tf.reshape(x, [-1, 4, 16])
    if params.get("recurrent"):
        cell = tf.nn.rnn_cell.DropoutWrapper(tf.nn.rnn_cell.GRUCell(16), 0.7 if training else 1.0)
        x, _ = tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)
    with tf.variable_scope("head", partitioner=tf.fixed_size_partitioner(2)):
        logits = tf.matmul(x[:, -1], tf.get_variable("kernel", [x.shape[-1].value, 3]))
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"logits": logits})
    tf.summary.scalar("mean_logit", tf.reduce_mean(logits))
    tf.summary.histogram("logits", logits)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        train_op = tf.train.AdamOptimizer(0.01).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def make(model_dir, save_checkpoints_steps=4, **params):
    config = tf.estimator.RunConfig(
        tf_random_seed=1, save_checkpoints_steps=save_checkpoints_steps, save_summary_steps=3, keep_checkpoint_max=2
    )
    return tf.estimator.Estimator(model_fn, model_dir, config, params)


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("estimator").setLevel(logging.INFO)
    make(sys.argv[1], save_checkpoints_steps=13).train(augmented, max_steps=int(sys.argv[2]))
