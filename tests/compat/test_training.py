"""train_and_evaluate, early stopping, hooks and the input functions, on a small model_fn."""

import os
import signal

import numpy as np
import pandas as pd
import pytest

import estimator.compat as tf
import monitors
from estimator.errors import ConfigError

X = np.linspace(-1, 1, 40, dtype=np.float32)
SHUFFLED = tf.estimator.inputs.numpy_input_fn({"x": X}, 2 * X, batch_size=6, num_epochs=None, shuffle=True)
OPPOSITE = tf.estimator.inputs.numpy_input_fn({"x": X}, -2 * X, shuffle=False)
experimental = tf.estimator.experimental


def line(folder, rate=0.05, make_hooks=list):
    def model_fn(features, labels, mode):
        predictions = tf.get_variable("w", initializer=0.0) * features["x"]
        loss = tf.reduce_mean((predictions - labels) ** 2)
        train_op = tf.train.GradientDescentOptimizer(rate).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, predictions, loss, train_op, training_chief_hooks=make_hooks())

    return tf.estimator.Estimator(model_fn, folder, tf.estimator.RunConfig(tf_random_seed=2, save_checkpoints_steps=5))


class At(monitors.BaseMonitor):
    def __init__(self, step, action):
        self.step = step
        self.action = action

    def post_step(self, step, session):
        if step == self.step:
            self.action()


def crash():
    raise MemoryError


class Offers:
    """An exporter that lists what it is offered."""

    name = "offers"

    def __init__(self, crash_at=None):
        self.seen = []
        self.crash_at = crash_at

    def export(self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export):
        step = tf.train.load_variable(checkpoint_path, "global_step")
        assert step == eval_result["global_step"]
        if step == self.crash_at:
            self.crash_at = None
            crash()
        self.seen.append((step, is_the_final_export))
        return export_path


class Saves(tf.estimator.CheckpointSaverListener):
    def __init__(self):
        self.steps = []

    def after_save(self, session, global_step_value):
        self.steps.append(global_step_value)


def stopping_early(folder, exporter, *hooks, patience=10):
    model = line(folder)
    stop = experimental.stop_if_no_decrease_hook(model, "loss", patience)
    evaluation = tf.estimator.EvalSpec(OPPOSITE, exporters=exporter, throttle_secs=0)
    return tf.estimator.train_and_evaluate(model, tf.estimator.TrainSpec(SHUFFLED, 99, [stop, *hooks]), evaluation)[0]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return stopping_early(tmp_path_factory.mktemp("unbroken"), Offers())


@pytest.mark.parametrize(
    ("crash_at", "hooks"),
    [(15, []), (16, []), (None, [At(12, crash)]), (None, [At(7, lambda: os.kill(os.getpid(), signal.SIGINT))])],
    ids=["in an export", "in the final export", "in a step", "by a signal"],
)
def test_a_run_that_was_cut_short_stops_and_exports_as_an_unbroken_one(tmp_path, unbroken, crash_at, hooks):
    offers = Offers(crash_at)
    with pytest.raises((MemoryError, KeyboardInterrupt)):
        stopping_early(tmp_path, offers, *hooks)

    assert stopping_early(tmp_path, offers) == unbroken
    assert offers.seen == [(5, False), (10, False), (15, False), (16, True)]


def test_a_stopped_run_stays_stopped_until_its_patience_is_raised(tmp_path):
    steps = [stopping_early(tmp_path, None, patience=each)["global_step"] for each in (5, 5, 15)]

    assert steps == [11, 11, 21]


def test_a_rerun_keeps_to_the_throttle(tmp_path):
    def run(*hooks):
        specs = tf.estimator.TrainSpec(SHUFFLED, 20, hooks), tf.estimator.EvalSpec(OPPOSITE, exporters=[offers])
        return tf.estimator.train_and_evaluate(line(tmp_path), *specs)

    offers = Offers()
    with pytest.raises(MemoryError):
        run(At(12, crash))

    assert run()[1] == [str(tmp_path / "export" / "offers")]
    assert offers.seen == [(5, False), (20, True)]


@pytest.mark.parametrize(
    ("make_hook", "last_step"),
    [
        (lambda model: experimental.stop_if_higher_hook(model, "loss", 0, min_steps=3), 5),
        (lambda model: experimental.stop_if_lower_hook(model, "loss", 99, None, 0, None, run_every_steps=3), 3),
        (lambda model: experimental.stop_if_no_increase_hook(model, "loss", 4), 9),
        (lambda model: experimental.make_early_stopping_hook(model, lambda: True, None, 6), 6),
    ],
)
def test_stopping_follows_the_evaluations_of_the_live_weights(tmp_path, make_hook, last_step):
    model = line(tmp_path)
    evaluator = experimental.InMemoryEvaluatorHook(model, OPPOSITE, every_n_iter=4)

    model.train(SHUFFLED, [evaluator, make_hook(model)], max_steps=9)

    assert model.get_variable_value("global_step") == last_step


def test_stopping_on_a_metric_that_the_model_lacks_is_refused(tmp_path):
    model = line(tmp_path)
    hooks = [experimental.stop_if_lower_hook(model, "los", 1), experimental.InMemoryEvaluatorHook(model, OPPOSITE)]

    with pytest.raises(ValueError, match="'los', but the metrics are loss"):
        model.train(SHUFFLED, hooks, max_steps=9)


def test_a_saver_hook_sets_when_the_run_saves_and_its_listeners_hear(tmp_path):
    saves = Saves()
    model = line(tmp_path)

    model.train(SHUFFLED, [tf.train.CheckpointSaverHook(str(tmp_path), save_steps=3, listeners=[saves])], max_steps=7)

    listed = tf.train.get_checkpoint_state(tmp_path).all_model_checkpoint_paths
    assert saves.steps == [tf.train.load_variable(each, "global_step") for each in listed] == [3, 6, 7]


def test_a_model_fn_may_return_saver_hooks_for_model_dir_and_for_another_folder(tmp_path):
    def make_hooks():
        return [
            tf.estimator.CheckpointSaverHook(str(tmp_path / "run"), save_steps=3, listeners=[saves]),
            tf.estimator.CheckpointSaverHook(str(tmp_path / "other"), save_steps=4, saver=tf.train.Saver()),
        ]

    saves = Saves()
    model = line(tmp_path / "run", make_hooks=make_hooks).train(SHUFFLED, max_steps=7)

    assert saves.steps == [3, 5, 6, 7]
    assert tf.train.load_variable(tmp_path / "other", "w") == model.get_variable_value("w")


def test_a_saver_hook_that_would_rename_the_runs_checkpoints_is_refused(tmp_path):
    hook = tf.train.CheckpointSaverHook(str(tmp_path), save_steps=3, checkpoint_basename="mine")

    with pytest.raises(ValueError, match="checkpoint_basename"):
        line(tmp_path).train(SHUFFLED, [hook], max_steps=7)


@pytest.mark.parametrize("make_hooks", [list, lambda: [tf.estimator.NanTensorHook(tf.constant(np.nan))]])
def test_divergence_is_caught_under_any_of_its_names(tmp_path, make_hooks):
    with pytest.raises(tf.estimator.NanLossDuringTrainingError) as caught:
        line(tmp_path, 1e9, make_hooks).train(SHUFFLED, max_steps=50)

    assert isinstance(caught.value, tf.train.NanLossDuringTrainingError)
    assert isinstance(caught.value, monitors.NanLossDuringTrainingError)


def test_added_metrics_belong_to_the_new_estimator_and_are_no_edit(tmp_path):
    plain = line(tmp_path).train(SHUFFLED, max_steps=3)

    more = tf.estimator.add_metrics(line(tmp_path), lambda labels: {"size": tf.metrics.mean(abs(labels))})

    results = more.train(SHUFFLED, max_steps=3).evaluate(OPPOSITE)
    assert results == plain.evaluate(OPPOSITE) | {"size": pytest.approx(np.mean(abs(2 * X)))}


def batches_of(input_fn):
    with tf.Graph().as_default():
        tensors = input_fn()
        with tf.train.MonitoredSession() as session:
            while True:
                yield session.run(tensors)


def test_each_epoch_is_shuffled_whole_and_anew():
    batches = list(batches_of(tf.estimator.inputs.numpy_input_fn(X, {"y": -X}, 30, num_epochs=2, shuffle=True)))

    first, second = np.concatenate([x for x, _ in batches]).reshape(2, -1).tolist()
    assert [len(x) for x, _ in batches] == [30, 30, 20]
    assert sorted(first) == sorted(second) == X.tolist() != first != second
    assert all((x == -labels["y"]).all() for x, labels in batches)


def test_a_data_frame_keeps_its_text_and_types():
    frame = pd.DataFrame({"word": ["é", "b"], "count": [1, 2], "y": [0.5, 1.5]})

    ((x, y),) = batches_of(tf.estimator.inputs.pandas_input_fn(frame[["word", "count"]], frame.y, shuffle=False))

    assert x["word"].tolist() == ["é".encode(), b"b"]
    assert (x["count"].dtype, y.dtype) == (np.int64, np.float64)


def test_an_array_may_be_larger_than_a_graph():
    large = np.zeros((2**15 + 1, 2**16), np.uint8)

    assert next(batches_of(tf.estimator.inputs.numpy_input_fn(large, batch_size=2, shuffle=True))).shape == (2, 2**16)


def test_other_arrays_do_not_get_a_finished_runs_result(tmp_path):
    line(tmp_path).train(SHUFFLED, max_steps=3)
    other = tf.estimator.inputs.numpy_input_fn({"x": X}, 3 * X, batch_size=6, num_epochs=None, shuffle=True)

    with pytest.raises(ValueError, match="not the run"):
        line(tmp_path).train(other, max_steps=3)


@pytest.mark.parametrize(
    ("input_fn", "message"),
    [
        (SHUFFLED, "repeats for ever"),
        (tf.estimator.inputs.numpy_input_fn({"x": X}, X[1:], shuffle=False), "40.*39"),
        (tf.estimator.inputs.pandas_input_fn(pd.DataFrame({"x": ["a", None]}), shuffle=False), r"x\['x'\].*missing"),
    ],
)
def test_a_bad_evaluation_input_is_refused(tmp_path, input_fn, message):
    with pytest.raises(ValueError, match=message):
        line(tmp_path).train(SHUFFLED, max_steps=1).evaluate(input_fn, steps=None)


def test_hooks_fetch_a_canned_models_losses_by_name(tmp_path):
    seen = []
    hook = tf.train.LoggingTensorHook(["loss", "average_loss"], every_n_iter=1, formatter=seen.append)
    model = tf.estimator.LinearRegressor([tf.feature_column.numeric_column("x")], tmp_path)

    model.train(OPPOSITE, [hook, tf.train.NanTensorHook("loss:0")])

    assert seen == [pytest.approx({"loss": np.sum(4 * X**2), "average_loss": np.mean(4 * X**2)})]


class Fetches(tf.train.SessionRunHook):
    def __init__(self, fetches):
        self.fetches = fetches

    def before_run(self, run_context):
        return tf.train.SessionRunArgs(self.fetches)


@pytest.mark.parametrize("name", ["loss", "global_step", "linear/linear_model/bias_weights"])
def test_a_hook_that_fetches_a_value_by_its_operations_name_is_told_the_tensors(tmp_path, name):
    model = tf.estimator.LinearRegressor([tf.feature_column.numeric_column("x")], tmp_path)

    with pytest.raises(ConfigError, match=f"Fetch '{name}:0' instead"):
        model.train(SHUFFLED, [Fetches({"value": name})], max_steps=1)
    model.train(SHUFFLED, [Fetches({"value": f"{name}:0"})], max_steps=1)


@pytest.mark.parametrize("function", [np.abs, lambda x: x.astype("float32")])
def test_numpy_on_a_tensor_is_refused_with_the_way_out(tmp_path, function):
    def input_fn():
        return tf.data.Dataset.from_tensors(X).map(lambda x: ({"x": function(x)}, x))

    with pytest.raises(ConfigError, match=r"through tf\.numpy_function"):
        line(tmp_path).train(input_fn, max_steps=1)
