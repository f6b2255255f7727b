"""tf.contrib. Numbers that are called TensorFlow's were printed by 1.15."""

import numpy as np
import pytest

import estimator.compat as tf
from estimator.errors import ConfigError

layers, tpu = tf.contrib.layers, tf.contrib.tpu
X = np.random.RandomState(0).normal(size=(24, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64)


def run(build):
    with tf.Graph().as_default(), tf.Session() as session:
        result = build()
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        return session.run(result)


def noisy_input(params):
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).repeat()
    return rows.apply(tf.contrib.data.map_and_batch(lambda x, y: (x + tf.random_normal([3]), y), params["batch_size"]))


def tpu_model_fn(features, labels, mode, params):
    logits = layers.fully_connected(layers.layer_norm(features), 2, None)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    train_op = layers.optimize_loss(loss, None, 0.1, "Adam", clip_gradients=1.0)
    metrics = lambda rows: {"rows": tf.metrics.mean(rows)}, [tf.shape(features)[0]]
    return tpu.TPUEstimatorSpec(mode, logits, loss, train_op, eval_metrics=metrics)


def tpu_model(folder):
    tpu_config = tpu.TPUConfig(100, per_host_input_for_training=tpu.InputPipelineConfig.PER_HOST_V2)
    config = tpu.RunConfig(cluster=None, master=None, model_dir=folder, tf_random_seed=1, tpu_config=tpu_config)
    return tf.estimator.tpu.TPUEstimator(tpu_model_fn, None, config, None, False, train_batch_size=4, eval_batch_size=6)


def test_a_tpu_script_runs_on_the_cpu_and_resumes_exactly_with_noise_in_map_and_batch(tmp_path):
    tpu_model(tmp_path / "resumed").train(noisy_input, max_steps=3)
    resumed = tpu_model(tmp_path / "resumed").train(noisy_input, max_steps=8)
    straight = tpu_model(tmp_path / "straight").train(noisy_input, max_steps=8)

    for name in ("LayerNorm/gamma", "LayerNorm/beta", "fully_connected/weights", "fully_connected/biases"):
        np.testing.assert_array_equal(resumed.get_variable_value(name), straight.get_variable_value(name))
    assert resumed.evaluate(noisy_input, steps=1)["rows"] == 6


def test_added_metrics_join_the_models_own(tmp_path):
    model = tpu_model(tmp_path).train(noisy_input, steps=1)

    extended = tf.contrib.estimator.add_metrics(model, lambda labels: {"positive": tf.metrics.mean(labels)})

    results = extended.evaluate(lambda: (tf.constant(X), tf.constant(Y)))
    assert (results["rows"], results["positive"]) == (24, pytest.approx(Y.mean()))


def test_layer_norm_and_the_regularizers_compute_what_contrib_did():
    normalized = run(lambda: layers.layer_norm(tf.constant(X.reshape(4, 6, 3)), begin_norm_axis=-1))
    penalties = run(
        lambda: [make(0.1)(tf.constant([3.0, -4])) for make in (layers.l1_regularizer, layers.l2_regularizer)]
    )

    np.testing.assert_allclose(normalized.reshape(24, 3).T, (X.T - X.mean(1)) / X.std(1), atol=1e-5)
    assert penalties == pytest.approx([0.7, 1.25])


def test_lookup_tables_map_words_to_ids_and_back(tmp_path):
    (tmp_path / "words").write_text("low\nhigh\n")
    lookup, words = tf.contrib.lookup, ["high", "low", "other"]

    assert run(lambda: lookup.index_table_from_tensor(["low", "high"]).lookup(tf.constant(words))).tolist() == [
        1,
        0,
        -1,
    ]
    assert run(lambda: lookup.index_table_from_file(str(tmp_path / "words"), 1).lookup(tf.constant(words)))[2] == 2
    assert run(lambda: lookup.index_to_string_table_from_tensor(words).lookup(tf.constant(1, tf.int64))) == b"low"


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: tpu.TPUEstimator(tpu_model_fn), "use_tpu=False"),
        (lambda: tpu.RunConfig(master="a worker"), "master"),
        (lambda: tpu.TPUEstimatorSpec("train", host_call=(print, [])), "host_call"),
        (lambda: tf.contrib.predictor, "tf.contrib.predictor"),
        (lambda: tf.contrib.rnn.LSTMBlockCell, "tf.contrib.rnn.LSTMBlockCell"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(use, message):
    with pytest.raises(ConfigError, match=message):
        use()
