"""A model_fn that is killed and run again ends as an unbroken one does."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import estimator.compat as tf
from estimator import read_history
from estimator.crashtest import crash_test
from estimator.errors import SetupChanged
from tests.compat import images
from tests.compat.images import X, Y, augmented, make
from tests.helpers import Crash, crash_at, files_in, weights_of


def one_shot():
    return augmented().make_one_shot_iterator().get_next()


def generated():
    def batches():
        while True:
            rows = np.random.randint(50, size=8)
            yield {"image": X[rows]}, Y[rows]

    shapes = {"image": [None, 6, 6, 1]}, [None]
    return tf.data.Dataset.from_generator(batches, ({"image": tf.float32}, tf.int64), shapes).prefetch(1)


def one_epoch():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(50).map(images.augment).batch(8)


def recording(seen):
    """Returns a model_fn that learns nothing, and appends each batch of features to `seen`."""

    def model_fn(features, mode):
        note = tf.py_func(seen.append, [features], [])
        with tf.control_dependencies([note]):
            return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0) + 0, train_op=tf.no_op())

    return model_fn


@pytest.mark.parametrize(("input_fn", "recurrent"), [(augmented, True), (one_shot, False), (generated, False)])
def test_a_resumed_run_has_the_weights_and_curves_of_an_unbroken_one(tmp_path, caplog, input_fn, recurrent):
    unbroken = make(tmp_path / "unbroken", recurrent=recurrent).train(input_fn, max_steps=20)
    with pytest.raises(Crash):
        make(tmp_path / "resumed", recurrent=recurrent).train(input_fn, [crash_at(11)], max_steps=20)

    resumed = make(tmp_path / "resumed", recurrent=recurrent).train(input_fn, max_steps=20)

    assert weights_of(resumed) == weights_of(unbroken)
    curves = [
        [(row["step"], row["value"]) for row in read_history(each.model_dir).to_pylist() if row["name"] == "mean_logit"]
        for each in (resumed, unbroken)
    ]
    assert curves[0] == curves[1]
    assert [step for step, _ in curves[0]] == [1, 3, 6, 9, 12, 15, 18]
    assert "will not equal" not in caplog.text


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_resume_at_any_place_in_an_epoch_keeps_the_later_epochs_shuffles(tmp_path, prefetch):
    def input_fn():
        rows = tf.data.Dataset.range(10).shuffle(10).map(lambda row: tf.cast(row, tf.float32) + tf.random_uniform([]))
        return rows.batch(4).repeat().prefetch(prefetch)

    def batches_of(folder, limits):
        seen = []
        for max_steps in limits:
            config = tf.estimator.RunConfig(tf_random_seed=1)
            tf.estimator.Estimator(recording(seen), tmp_path / folder, config).train(input_fn, max_steps=max_steps)
        return [batch.tolist() for batch in seen]

    assert batches_of("resumed", range(1, 11)) == batches_of("unbroken", [10])


def test_the_crash_test_passes(tmp_path):
    command = [sys.executable, images.__file__, "{model_dir}", "300"]
    report = crash_test(tmp_path, command, kills=1, seed=5)  # Which aims past the middle.

    assert not report.differences


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    return weights_of(make(tmp_path_factory.mktemp("unbroken")).train(one_epoch).train(one_epoch))


@pytest.mark.parametrize("crash_step", [8, 13], ids=["before its first save", "after it"])
def test_a_call_that_adds_an_epoch_is_finished_by_its_rerun(tmp_path, two_epochs, crash_step):
    with pytest.raises(Crash):
        make(tmp_path / "resumed").train(one_epoch).train(one_epoch, [crash_at(crash_step)])

    resumed = make(tmp_path / "resumed").train(one_epoch)

    assert resumed.get_variable_value("global_step") == 14
    assert weights_of(resumed) == two_epochs


def test_each_epoch_and_each_call_is_shuffled_and_augmented_in_another_way(tmp_path):
    def noisy():
        rows = tf.data.Dataset.range(20).shuffle(20)
        rows = rows.map(lambda row: [tf.cast(row, tf.float32), tf.random_uniform([])])
        return rows.map(lambda row, noise: tf.stack([row, noise, tf.random_uniform([])])).batch(20).repeat(2)

    seen = []
    tf.estimator.Estimator(recording(seen), tmp_path).train(noisy).train(noisy)

    assert len({tuple(batch[:, 0]) for batch in seen}) == 4
    assert len(np.unique(np.stack(seen)[..., 1:])) == 4 * 20 * 2


def test_operations_that_share_a_seed_draw_alike(tmp_path):
    def pairs():
        rows = tf.data.Dataset.range(20)
        return rows.map(lambda _: tf.stack([tf.random_uniform([], seed=7), tf.random_uniform([], seed=7)])).batch(20)

    seen = []
    tf.estimator.Estimator(recording(seen), tmp_path).train(pairs)

    np.testing.assert_array_equal(seen[0][:, 0], seen[0][:, 1])
    assert len(set(seen[0][:, 0])) == 20


def test_a_further_call_goes_on_in_an_endless_input_and_starts_another_from_its_beginning(tmp_path):
    seen = []
    model = tf.estimator.Estimator(recording(seen), tmp_path)
    for start in (0, 0, 100):
        model.train(lambda start=start: tf.data.Dataset.range(start, start + 50).repeat(), steps=2)

    assert seen == [0, 1, 2, 3, 100, 101]


def test_what_a_hook_has_learned_is_restored(tmp_path):
    class Decay(tf.train.SessionRunHook):
        def begin(self):
            self.rate = 1.0

        def before_run(self, run_context):
            self.rate *= 0.9
            return tf.train.SessionRunArgs([], {"rate:0": self.rate})

    def model_fn(features, mode):
        total = tf.get_variable("total", initializer=0.0)
        update = total.assign_add(tf.placeholder(tf.float32, [], "rate"))
        return tf.estimator.EstimatorSpec(mode, loss=update, train_op=update, training_hooks=[Decay()])

    model = tf.estimator.Estimator(model_fn, tmp_path, tf.estimator.RunConfig(save_checkpoints_steps=2))
    with pytest.raises(Crash):
        model.train(augmented, [crash_at(3)], max_steps=5)

    assert model.train(augmented, max_steps=5).get_variable_value("total") == pytest.approx(3.68559)


def test_what_cannot_resume_exactly_is_named_before_the_first_step(tmp_path, caplog):
    def model_fn(features, mode):
        return tf.estimator.EstimatorSpec(mode, loss=tf.random_gamma([], 1.0, name="noise"), train_op=tf.no_op())

    with pytest.raises(Crash):
        tf.estimator.Estimator(model_fn, tmp_path).train(augmented, [crash_at(1)], max_steps=5)

    assert "will not equal an unbroken one" in caplog.text
    assert "RandomGamma" in caplog.text


def test_a_finished_run_is_left_as_it_is_and_an_edit_to_it_is_refused(tmp_path):
    table = tmp_path / "rows.txt"
    table.write_text("1\n2\n")

    def train(folder="run", batch_size=1, **config):
        def lines():
            return tf.data.TextLineDataset(str(table)).repeat().batch(batch_size)

        def model_fn(features, mode):
            total = tf.get_variable("total", initializer=0.0).assign_add(tf.reduce_sum(tf.string_to_number(features)))
            return tf.estimator.EstimatorSpec(mode, loss=total, train_op=total)

        model = tf.estimator.Estimator(model_fn, tmp_path / folder, tf.estimator.RunConfig(**config))
        return model.train(lines, max_steps=4).get_variable_value("total")

    assert train() == 6
    before = files_in(tmp_path / "run")
    assert train() == 6
    with pytest.raises(SetupChanged, match="pipeline"):
        train(batch_size=2)
    table.write_text("1\n5\n")
    with pytest.raises(SetupChanged, match="data"):
        train()
    assert files_in(tmp_path / "run") == before
    assert train(on_change="restart") == 12
    assert tf.train.load_variable(str(tmp_path / "run"), "total") == 12


def test_examples_that_are_written_again_with_their_features_in_another_order_are_the_same_data(tmp_path):
    path = str(tmp_path / "train.tfrecord")

    def serialized(name, value):
        feature = tf.train.Feature(int64_list=tf.train.Int64List(value=[value]))
        return tf.train.Features(feature={name: feature}).SerializeToString()

    def train(names, last):
        with tf.io.TFRecordWriter(path) as writer:
            for value in (1, 2, last):
                features = b"".join(serialized(name, value) for name in names)
                writer.write(b"\n" + bytes([len(features)]) + features)
        model = tf.estimator.Estimator(recording([]), tmp_path / "run")
        model.train(lambda: tf.data.TFRecordDataset(path).map(tf.strings.length), max_steps=2)

    train("ab", last=3)
    train("ba", last=3)
    with pytest.raises(SetupChanged, match="training data changed"):
        train("ba", last=4)


def test_tensorflows_tools_read_the_checkpoints_and_a_lost_copy_is_made_again(tmp_path):
    model = make(tmp_path).train(augmented, max_steps=10)
    for file in tmp_path.glob("model.ckpt-10.[di]*"):
        file.unlink()

    make(tmp_path).train(augmented, max_steps=10)

    assert tf.train.latest_checkpoint(tmp_path) == model.latest_checkpoint() == str(tmp_path / "model.ckpt-10")
    reader = tf.train.load_checkpoint(model.latest_checkpoint())
    assert {name: reader.get_tensor(name).tobytes() for name in reader.get_variable_to_shape_map()} == weights_of(model)
    assert sorted(each.stem for each in tmp_path.glob("*.index")) == ["model.ckpt-10", "model.ckpt-8"]
    assert model.evaluate(augmented, steps=1, checkpoint_path=tmp_path / "model.ckpt-8")["global_step"] == 8


def test_a_folder_that_tensorflow_trained_goes_on_with_its_slots_and_keeps_its_files(tmp_path):
    def model_fn(features, mode):
        loss = tf.reduce_sum((tf.get_variable("w", initializer=[1.0, -2.0]) - 5) ** 2)
        train_op = tf.train.AdamOptimizer(0.1).minimize(loss, tf.train.get_or_create_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    with tf.Graph().as_default(), tf.Session() as session:
        train_op = model_fn(None, "train").train_op
        session.run(tf.global_variables_initializer())
        for step in range(1, 9):
            session.run(train_op)
            if step == 5:
                tf.train.Saver().save(session, str(tmp_path / "old" / "model.ckpt"), 5)
        expected = session.run("w/Read/ReadVariableOp:0")
    moved = shutil.move(tmp_path / "old", tmp_path / "moved")
    model = tf.estimator.Estimator(model_fn, moved, tf.estimator.RunConfig(keep_checkpoint_max=1))

    assert model.evaluate(augmented, steps=1)["global_step"] == 5
    np.testing.assert_array_equal(model.train(augmented, max_steps=8).get_variable_value("w"), expected)
    assert sorted(each.stem for each in Path(moved).glob("*.index")) == ["model.ckpt-5", "model.ckpt-8"]
