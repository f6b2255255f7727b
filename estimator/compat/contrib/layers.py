"""tf.contrib.layers: its columns, and its commonest functions with their variables' names."""

import functools
from typing import Any

from estimator.backends.tensorflow import tf
from estimator.compat.contrib.columns import (
    SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY,
    bucketized_column,
    crossed_column,
    embedding_column,
    one_hot_column,
    real_valued_column,
    sparse_column_with_hash_bucket,
    sparse_column_with_integerized_feature,
    sparse_column_with_keys,
    sparse_column_with_vocabulary_file,
)
from estimator.compat.unsupported import missing_from
from estimator.errors import ConfigError, listed

OPTIMIZER_CLS_NAMES = {
    "Adagrad": tf.train.AdagradOptimizer,
    "Adam": tf.train.AdamOptimizer,
    "Ftrl": tf.train.FtrlOptimizer,
    "Momentum": functools.partial(tf.train.MomentumOptimizer, momentum=0.9),
    "RMSProp": tf.train.RMSPropOptimizer,
    "SGD": tf.train.GradientDescentOptimizer,
}
_TRUNCATED_SCALE = 1.3 * 0.87962566**2  # contrib made up for truncation by 1.3, where TensorFlow is exact.

create_feature_spec_for_parsing = tf.feature_column.make_parse_example_spec


def variance_scaling_initializer(
    factor: float = 2.0, mode: str = "FAN_IN", uniform: bool = False, seed: Any = None, dtype: Any = tf.float32
) -> Any:
    if uniform:
        return tf.variance_scaling_initializer(factor, mode.lower(), "uniform", seed, dtype)
    return tf.variance_scaling_initializer(factor * _TRUNCATED_SCALE, mode.lower(), "truncated_normal", seed, dtype)


def xavier_initializer(uniform: bool = True, seed: Any = None, dtype: Any = tf.float32) -> Any:
    return variance_scaling_initializer(1.0, "FAN_AVG", uniform, seed, dtype)


xavier_initializer_conv2d = xavier_initializer


def l1_regularizer(scale: Any) -> Any:
    return lambda weights: scale * tf.reduce_sum(tf.abs(weights))


def l2_regularizer(scale: Any) -> Any:
    """Unlike Keras', it halves the sum of squares."""
    return lambda weights: scale * tf.nn.l2_loss(weights)


def flatten(inputs: Any, *, scope: Any = None) -> Any:
    return tf.layers.flatten(inputs, scope)


def fully_connected(
    inputs: Any,
    num_outputs: int,
    activation_fn: Any = tf.nn.relu,
    *,
    weights_initializer: Any = tf.glorot_uniform_initializer,
    weights_regularizer: Any = None,
    biases_initializer: Any = tf.zeros_initializer,
    reuse: Any = None,
    trainable: bool = True,
    scope: Any = None,
) -> Any:
    inputs = tf.convert_to_tensor(inputs)
    variable = functools.partial(tf.get_variable, dtype=inputs.dtype.base_dtype, trainable=trainable)
    with tf.variable_scope(scope, "fully_connected", reuse=reuse):
        shape = [inputs.shape[-1], num_outputs]
        weights = variable("weights", shape, initializer=weights_initializer, regularizer=weights_regularizer)
        outputs = tf.matmul(inputs, weights)
        if biases_initializer is not None:
            outputs += variable("biases", [num_outputs], initializer=biases_initializer)
        return activation_fn(outputs) if activation_fn else outputs


def layer_norm(
    inputs: Any, *, reuse: Any = None, begin_norm_axis: int = 1, begin_params_axis: int = -1, scope: Any = None
) -> Any:
    dtype = inputs.dtype.base_dtype
    with tf.variable_scope(scope, "LayerNorm", reuse=reuse):
        beta = tf.get_variable("beta", inputs.shape[begin_params_axis:], dtype, tf.zeros_initializer())
        gamma = tf.get_variable("gamma", inputs.shape[begin_params_axis:], dtype, tf.ones_initializer())
        mean, variance = tf.nn.moments(inputs, list(range(inputs.shape.rank))[begin_norm_axis:], keepdims=True)
        return tf.nn.batch_normalization(inputs, mean, variance, beta, gamma, 1e-3 if dtype == tf.float16 else 1e-12)


def embed_sequence(
    ids: Any, vocab_size: int, embed_dim: int, *, scope: Any = None, reuse: Any = None, **options: Any
) -> Any:
    """`options` are the table's `initializer`, `regularizer` and `trainable`."""
    with tf.variable_scope(scope, "EmbedSequence", reuse=reuse):
        return tf.nn.embedding_lookup(tf.get_variable("embeddings", [vocab_size, embed_dim], **options), ids)


def optimize_loss(
    loss: Any,
    global_step: Any,
    learning_rate: Any,
    optimizer: Any,
    *,
    clip_gradients: float | None = None,
    learning_rate_decay_fn: Any = None,
    variables: Any = None,
    name: str | None = None,
    increment_global_step: bool = True,
) -> Any:
    """Returns the loss, once the graph's update operations and the optimizer have run."""
    step = tf.train.get_global_step() if global_step is None else global_step
    if learning_rate_decay_fn:
        learning_rate = learning_rate_decay_fn(learning_rate, step)
    if isinstance(optimizer, str) and optimizer not in OPTIMIZER_CLS_NAMES:
        raise ConfigError(f"There is no optimizer {optimizer!r}. Choose from {listed(OPTIMIZER_CLS_NAMES, 6)}.")
    optimizer = OPTIMIZER_CLS_NAMES.get(optimizer, optimizer)
    if callable(optimizer):
        optimizer = optimizer() if learning_rate is None else optimizer(learning_rate)
    with tf.variable_scope(name, "OptimizeLoss"):
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            loss = tf.identity(loss)
        pairs = clipped(optimizer.compute_gradients(loss, variables), clip_gradients)
        with tf.control_dependencies([optimizer.apply_gradients(pairs, step if increment_global_step else None)]):
            return tf.identity(loss)


def clipped(pairs: Any, norm: float | None) -> Any:
    """Returns these pairs of a gradient and its variable, with a global norm of at most `norm`."""
    gradients, variables = zip(*pairs, strict=True)
    return zip(tf.clip_by_global_norm(gradients, norm)[0], variables, strict=True) if norm else pairs


__getattr__ = missing_from("tf.contrib.layers")
