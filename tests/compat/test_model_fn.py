"""tf.estimator.Estimator: steps, hooks, scaffolds, warm starts and errors."""

import json

import numpy as np
import pytest

import estimator.compat as tf
from estimator import NotFittedError
from estimator.errors import ConfigError, DataError
from monitors import CaptureVariable, NanLossDuringTrainingError, ValidationMonitor

ModeKeys = tf.estimator.ModeKeys
X = np.linspace(-1, 1, 12, dtype=np.float32)


def rows():
    return tf.data.Dataset.from_tensor_slices(({"x": X}, 3 * X)).batch(4)


def endless():
    return rows().repeat()


def line(features, labels, mode, params):
    """`params["train_op"]` takes the optimizer's update and the global step."""
    slope = tf.get_variable("slope", initializer=0.0)
    scores = tf.identity(slope * features["x"], "scores")
    if mode == ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"scores": scores, "slope": slope + 0})
    loss = tf.losses.mean_squared_error(labels, scores)
    step = tf.train.get_global_step()
    update = tf.train.GradientDescentOptimizer(params.get("rate", 0.1)).minimize(loss)
    with tf.control_dependencies([update]):
        runs = tf.get_variable("runs", initializer=0, trainable=False).assign_add(1)
    train_op = params.get("train_op", lambda runs, step: tf.group(runs, step.assign_add(1)))(runs, step)
    metrics = {"error": tf.metrics.mean_absolute_error(labels, scores), "each": tf.metrics.mean_tensor([loss, slope])}
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, eval_metric_ops=metrics)


@pytest.mark.parametrize(
    ("train_op", "runs"),
    [
        (lambda runs, step: runs, 6),
        (lambda runs, step: tf.group(runs, step.assign_add(2)), 3),
        (lambda runs, step: step.assign_add(tf.cast(tf.equal(runs % 3, 0), tf.int64)), 18),
    ],
    ids=["not at all", "by two", "every third run"],
)
def test_limits_follow_the_global_step_however_the_train_op_moves_it(tmp_path, train_op, runs):
    for max_steps in (3, 6):
        model = tf.estimator.Estimator(line, tmp_path, params={"train_op": train_op})
        model.train(endless, max_steps=max_steps)

    assert model.get_variable_value("global_step") == 6
    assert model.get_variable_value("runs") == runs


def test_evaluate_and_predict_give_tensorflows_types_and_shapes(tmp_path):
    model = tf.estimator.Estimator(line, tmp_path).train(endless, steps=30)
    slope = model.get_variable_value("slope:0")

    results = model.evaluate(rows)

    assert list(results) == ["each", "error", "loss", "global_step"]
    assert results["loss"] == pytest.approx(np.mean((3 * X - slope * X) ** 2), rel=1e-4)
    assert results["loss"].dtype == np.float32
    assert results["each"].shape == (2,)
    np.testing.assert_allclose([each["scores"] for each in model.predict(rows, ["scores"])], slope * X)
    assert len(list(model.predict(rows, yield_single_examples=False))) == 3
    assert len(list(model.predict(lambda: {"x": tf.constant(X)}, ["scores"]))) == 12
    with pytest.raises(ConfigError, match="a row for each example"):
        next(model.predict(rows))
    with pytest.raises(ConfigError, match="repeats for ever"):
        model.evaluate(endless)
    with pytest.raises(DataError, match="no batches"):
        model.evaluate(lambda: rows().take(0))


def test_an_untrained_model_is_not_evaluated_unless_it_has_a_warm_start(tmp_path):
    source = tf.estimator.Estimator(line, tmp_path / "source").train(endless, steps=5)
    with pytest.raises(NotFittedError):
        tf.estimator.Estimator(line, tmp_path / "cold").evaluate(rows)

    warm = tf.estimator.Estimator(line, tmp_path / "warm", warm_start_from=source.model_dir)

    assert warm.evaluate(rows)["loss"] == source.evaluate(rows)["loss"]
    assert warm.train(endless, steps=1).get_variable_value("slope") > source.get_variable_value("slope")
    (tmp_path / "source").rename(tmp_path / "gone")
    assert warm.train(endless, steps=1).get_variable_value("runs") == 2


def test_a_scaffold_initialises_a_new_run_only_and_its_saver_chooses_what_is_evaluated(tmp_path):
    def model_fn(features, mode):
        value = tf.get_variable("value", initializer=0.0)
        average = tf.train.ExponentialMovingAverage(0.5)
        if mode == ModeKeys.EVAL:
            scaffold = tf.train.Scaffold(saver=tf.train.Saver(average.variables_to_restore()))
            return tf.estimator.EstimatorSpec(mode, loss=value + 0, scaffold=scaffold)
        with tf.control_dependencies([value.assign_add(1.0)]):
            train_op = average.apply([value])
        scaffold = tf.train.Scaffold(init_fn=lambda _, session: value.load(7.0, session))
        return tf.estimator.EstimatorSpec(mode, loss=0.0, train_op=train_op, scaffold=scaffold)

    model = tf.estimator.Estimator(model_fn, tmp_path).train(endless, steps=1).train(endless, steps=1)

    assert model.get_variable_value("value") == 9
    assert model.evaluate(rows)["loss"] == 6.5


def test_a_mutable_table_is_saved(tmp_path):
    def model_fn(features, mode):
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0, name="seen")
        word = tf.as_string(features)
        train_op = table.insert(word, table.lookup(word) + 1)
        return tf.estimator.EstimatorSpec(mode, loss=table.lookup(word), train_op=train_op)

    model = tf.estimator.Estimator(model_fn, tmp_path)
    model.train(lambda: tf.data.Dataset.range(2)).train(lambda: tf.data.Dataset.range(3))

    assert model.evaluate(lambda: tf.data.Dataset.range(1))["loss"] == 2
    assert sorted(tf.train.load_variable(model.latest_checkpoint(), "seen-keys")) == [b"0", b"1", b"2"]


def test_a_stop_by_a_hook_holds_for_a_rerun_with_max_steps_only(tmp_path):
    def train(**limit):
        model = tf.estimator.Estimator(line, tmp_path)
        return model.train(endless, [tf.train.StopAtStepHook(num_steps=3)], **limit).get_variable_value("runs")

    assert [train(max_steps=100), train(max_steps=100), train()] == [3, 3, 6]


def test_listeners_hear_of_each_checkpoint_once_it_can_be_read_and_may_stop_training(tmp_path):
    heard = []

    class Listener(tf.train.CheckpointSaverListener):
        def after_save(self, session, global_step_value):
            heard.append(tf.train.load_variable(str(tmp_path), "global_step"))
            return global_step_value >= 4

    for _ in range(2):
        model = tf.estimator.Estimator(line, tmp_path, tf.estimator.RunConfig(save_checkpoints_steps=2))
        model.train(endless, max_steps=100, saving_listeners=[Listener()])

    assert model.get_variable_value("runs") == 4
    assert heard == [2, 4, 4]  # A rerun asks again.


def test_our_monitors_see_tensors_and_validate_the_live_weights(tmp_path):
    captured = CaptureVariable("scores", every_n=1)
    validation = ValidationMonitor(input_fn=rows, every_n_steps=2, early_stopping_rounds=4)
    model = tf.estimator.Estimator(line, tmp_path, params={"rate": -0.1})

    model.train(endless, [captured, validation], max_steps=50)

    assert captured.values[1].tolist() == [0, 0, 0, 0]
    assert model.get_variable_value("global_step") < 50
    assert model.evaluate(rows, checkpoint_path="best")["loss"] == validation.best_value


def test_divergence_is_an_error_and_leaves_no_checkpoint(tmp_path):
    model = tf.estimator.Estimator(line, tmp_path, params={"rate": 1e30})
    with pytest.raises(NanLossDuringTrainingError):
        model.train(endless, steps=20)

    assert model.latest_checkpoint() is None


def test_a_dataset_may_be_made_outside_the_input_fn(tmp_path):
    outside = tf.data.Dataset.from_tensor_slices(({"x": X}, 3 * X))
    model = tf.estimator.Estimator(line, tmp_path).train(lambda: outside.batch(4))

    assert model.evaluate(lambda: outside.batch(6))["global_step"] == 3


@pytest.mark.parametrize("read", [lambda rows: rows, lambda rows: rows.make_one_shot_iterator().get_next()])
def test_a_dataset_from_outside_follows_the_seed_and_resumes_exactly(tmp_path, read):
    def loss_after(folder, max_steps):
        pairs = tf.data.Dataset.from_tensor_slices((X, ["text"] * len(X))).map(lambda x, _: ({"x": x}, 3 * x))
        outside = pairs.cache().shuffle(12).batch(4).repeat()
        model = tf.estimator.Estimator(line, tmp_path / folder, tf.estimator.RunConfig(tf_random_seed=1))
        return model.train(lambda: read(outside), max_steps=max_steps).evaluate(rows)["loss"]

    loss_after("resumed", 4)

    assert loss_after("resumed", 8) == loss_after("straight", 8) == loss_after("straight", 8)


def test_a_cluster_is_refused(tmp_path, monkeypatch):
    cluster = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}}))
    with pytest.raises(ConfigError, match="cannot go with several workers"):
        tf.estimator.Estimator(line, tmp_path).train(endless, steps=1)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (lambda mode: None, "must return a tf.estimator.EstimatorSpec"),
        (lambda mode: tf.estimator.EstimatorSpec(mode, loss=0.0), "must have train_op"),
        (lambda mode: tf.estimator.EstimatorSpec(mode, loss=[0.0, 1.0], train_op=tf.no_op()), "must be a scalar"),
    ],
)
def test_a_faulty_model_fn_is_refused(tmp_path, spec, message):
    with pytest.raises(ConfigError, match=message):
        tf.estimator.Estimator(lambda features, mode: spec(mode), tmp_path).train(endless, steps=1)
