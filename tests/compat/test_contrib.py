"""tf.contrib. Numbers that are called TensorFlow's were printed by 1.15."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import estimator.compat as tf
from estimator.errors import ConfigError, SetupChanged

layers, learn, tpu = tf.contrib.layers, tf.contrib.learn, tf.contrib.tpu
OLD = Path(__file__).parents[1] / "reference" / "tf_checkpoints"
X = np.random.RandomState(0).normal(size=(24, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64)
BARE = learn.infer_real_valued_columns_from_input(X)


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


def constants(recorded):
    return lambda: ({key: tf.constant(each) for key, each in recorded["features"].items()}, recorded["labels"])


def test_an_old_model_dir_of_learn_goes_on_with_its_slots(tmp_path):
    folder = shutil.copytree(OLD / "learn_dnn", tmp_path / "old")
    recorded = json.loads((folder / "model.json").read_text())
    columns = [layers.real_valued_column("z", 3), layers.real_valued_column("a")]
    model = learn.DNNClassifier([8, 5], columns, folder, n_classes=3)
    slot = "dnn/logits/weights/nn/logits/weights/part_0/Adagrad"
    squares = model.get_variable_value(slot)

    assert model.evaluate(input_fn=constants(recorded)) == pytest.approx(recorded["expected"]["metrics"])
    assert model.partial_fit(input_fn=constants(recorded)).get_variable_value("global_step") == 41
    assert (model.get_variable_value(slot) >= squares).all()


def test_every_kind_of_column_is_read_in_contribs_order_and_under_its_names(tmp_path):
    folder = shutil.copytree(OLD / "learn_mixed", tmp_path / "old")
    tf.train.update_checkpoint_state(str(folder), "model.ckpt-20")
    recorded = json.loads((folder / "model.json").read_text())
    ids = [
        layers.sparse_column_with_vocabulary_file("a_file", folder / "words.txt", vocab_size=3),
        layers.sparse_column_with_keys("b_keys", ["p", "q", "r"]),
        layers.sparse_column_with_hash_bucket("c_hash", 7),
        layers.sparse_column_with_integerized_feature("d_id", 4),
    ]
    numbers = [layers.real_valued_column(key) for key in ("a", "a_2", "z")]
    numbers.append(layers.bucketized_column(numbers[-1], [-0.5, 0.5]))
    cross = layers.crossed_column([ids[1], numbers[-1]], 11, hash_key=layers.SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY)
    dense = [*(layers.embedding_column(each, 2) for each in [*ids, cross]), *map(layers.one_hot_column, ids), *numbers]
    model = learn.DNNLinearCombinedClassifier(
        folder, 3, linear_feature_columns=[*ids, *numbers, cross], dnn_feature_columns=dense, dnn_hidden_units=[6]
    )
    recorded["features"]["d_id"] = np.add(recorded["features"]["d_id"], 8)  # Which wrap around.

    logits = model.predict(input_fn=constants(recorded), outputs=["logits"], as_iterable=False)["logits"]

    odds = np.exp(logits + model.get_variable_value("multi_class_head/centered_bias_weight"))
    np.testing.assert_allclose(odds / odds.sum(1, keepdims=True), recorded["probabilities"], atol=1e-5)


def test_a_cross_without_a_hash_key_has_contribs_buckets_and_a_binary_model_its_metrics():
    words = layers.sparse_column_with_hash_bucket("words", 5)
    cross = layers.crossed_column([words, layers.bucketized_column(layers.real_valued_column("a"), [0])], 1000)

    def input_fn():
        sparse = tf.SparseTensor([[0, 0], [0, 1], [2, 0]], ["p", "q", "p"], [3, 2])
        return {"words": sparse, "a": tf.constant([-1.0, 1, 1]), "w": tf.constant([1.0, 2, 5])}, tf.constant([1, 0, 0])

    model = learn.LinearClassifier([cross], weight_column_name="w").fit(input_fn=input_fn, steps=2)

    assert np.flatnonzero(model.get_variable_value("linear/a_bucketized_X_words/weights")).tolist() == [272, 406, 700]
    results = model.evaluate(input_fn=input_fn)
    assert (results["loss"], results["labels/actual_label_mean"]) == pytest.approx((0.48996094, 0.125))


def test_fit_on_arrays_resumes_exactly_with_its_validation_and_refuses_other_arrays_once_finished(tmp_path):
    def fit(folder, max_steps, x=X):
        monitor = learn.monitors.ValidationMonitor(X, Y, every_n_steps=2)
        model = learn.DNNClassifier([4], BARE, tmp_path / folder, dropout=0.5, config=learn.RunConfig(tf_random_seed=1))
        model.fit(x, Y, batch_size=5, monitors=[monitor], max_steps=max_steps)
        return model.get_variable_value("dnn/logits/weights").tolist(), monitor.best_step, monitor.best_value

    fit("resumed", 4)

    assert fit("resumed", 6) == fit("straight", 6)
    with pytest.raises(SetupChanged):
        fit("resumed", 6, X + 1)


def test_an_experiment_validates_evaluates_and_exports(tmp_path):
    columns = [layers.real_valued_column("x", 3)]
    serving = learn.build_parsing_serving_input_fn(layers.create_feature_spec_for_parsing(columns))
    inputs = learn.io.numpy_input_fn({"x": X}, Y, 8, None), learn.io.numpy_input_fn({"x": X}, Y)
    options = {"train_steps": 4, "min_eval_frequency": 2, "export_strategies": learn.make_export_strategy(serving)}

    metrics, (path,) = learn.learn_runner.run(
        lambda folder: learn.Experiment(learn.LinearRegressor(columns, folder), *inputs, **options), str(tmp_path)
    )

    assert metrics["global_step"] == 4
    with tf.Graph().as_default(), tf.Session() as session:
        signatures = tf.saved_model.load(session, ["serve"], path).signature_def
    assert signatures["serving_default"].method_name == "tensorflow/serving/regress"


def test_learns_estimator_runs_a_model_fn_over_arrays():
    def model_fn(rows, targets, mode, params):
        scores = layers.fully_connected(rows, 1, None)[:, 0]
        if mode == learn.ModeKeys.INFER:
            return learn.ModelFnOps(mode, {"score": scores})
        loss = tf.losses.mean_squared_error(targets, scores)
        return {"score": scores}, loss, layers.optimize_loss(loss, tf.train.get_global_step(), params["rate"], "SGD")

    model = learn.SKCompat(learn.Estimator(model_fn, params={"rate": 0.2})).fit(X, X[:, 0], 8, steps=60)

    np.testing.assert_allclose(model.predict(X, 10)["score"], X[:, 0], atol=1e-3)
    errors = {"error": learn.MetricSpec(tf.contrib.metrics.streaming_mean_absolute_error)}
    assert model.score(X, X[:, 0] + 2, metrics=errors)["error"] == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: tpu.TPUEstimator(tpu_model_fn), "use_tpu=False"),
        (lambda: tpu.RunConfig(master="a worker"), "master"),
        (lambda: tpu.TPUEstimatorSpec("train", host_call=(print, [])), "host_call"),
        (lambda: learn.LinearClassifier(BARE, enable_centered_bias=True), "enable_centered_bias"),
        (lambda: learn.LinearClassifier(BARE).fit(X, Y, input_fn=noisy_input), "either x"),
        (lambda: learn.KMeansClustering, "tf.contrib.learn.KMeansClustering"),
        (lambda: tf.contrib.predictor, "tf.contrib.predictor"),
        (lambda: tf.contrib.rnn.LSTMBlockCell, "tf.contrib.rnn.LSTMBlockCell"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(use, message):
    with pytest.raises(ConfigError, match=message):
        use()


def test_a_vocabulary_numbers_words_as_they_appear_or_by_frequency():
    texts = ["to be, or not to be", "HTTPServer isn't NewYork to"]
    plain = learn.preprocessing.VocabularyProcessor(4)
    trimmed = learn.preprocessing.VocabularyProcessor(4, min_frequency=1).fit(reversed(texts))

    assert np.array(list(plain.fit_transform(texts))).tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert list(plain.vocabulary_)[5:] == ["HTTP", "Server", "isn't", "New", "York"]
    assert next(plain.transform(["York unheard be"])).tolist() == [9, 0, 2, 0]
    assert trimmed.vocabulary_ == {"<UNK>": 0, "to": 1, "be": 2}


def test_the_global_step_is_found_through_the_framework():
    assert run(tf.contrib.framework.get_or_create_global_step) == 0


def test_a_cross_of_contrib_has_the_same_buckets_in_the_models_of_tf_estimator(tmp_path):
    keys = [tf.contrib.layers.sparse_column_with_hash_bucket(name, 10) for name in "ab"]
    cross = tf.contrib.layers.crossed_column(keys, 1000)

    def input_fn():
        return {"a": tf.constant([["x"], ["y"]]), "b": tf.constant([["u"], ["v"]])}, tf.constant([[1.0], [2.0]])

    old = tf.contrib.learn.LinearRegressor([cross], str(tmp_path / "old")).fit(input_fn=input_fn, steps=1)
    new = tf.estimator.LinearRegressor([cross], tmp_path / "new").train(input_fn, steps=1)

    buckets = np.flatnonzero(old.get_variable_value("linear/a_X_b/weights")).tolist()
    assert len(buckets) == 2
    assert np.flatnonzero(new.get_variable_value("linear/linear_model/a_X_b/weights")).tolist() == buckets
