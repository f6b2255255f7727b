"""A regressor on TFRecords that the script writes itself."""

import tensorflow as tf
from common import MEASURES, SPECIES, penguins, show

fc = tf.feature_column


def write(frame, path):
    with tf.python_io.TFRecordWriter(path) as writer:
        for _, row in frame.iterrows():
            feature = {name: tf.train.Feature(float_list=tf.train.FloatList(value=[row[name]])) for name in MEASURES}
            tags = [tf.compat.as_bytes(row[name]) for name in ("species", "sex")]
            feature["tags"] = tf.train.Feature(bytes_list=tf.train.BytesList(value=tags))
            writer.write(tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString())


train, test = penguins()
write(train[:120], "train-0.tfrecord")
write(train[120:], "train-1.tfrecord")
write(test, "test.tfrecord")

tags = fc.categorical_column_with_vocabulary_list("tags", [*SPECIES, "male", "female"])
columns = [fc.numeric_column(name) for name in MEASURES[:3]] + [fc.embedding_column(tags, 3)]
spec = dict(fc.make_parse_example_spec(columns), body_mass_g=tf.io.FixedLenFeature([], tf.float32))


def parse(record):
    features = tf.io.parse_single_example(record, spec)
    return features, features.pop("body_mass_g")


def train_input_fn():
    files = tf.data.Dataset.list_files("train-*.tfrecord")
    return files.interleave(tf.data.TFRecordDataset, cycle_length=2).map(parse).shuffle(500).repeat(40).batch(32)


def test_input_fn():
    records = tf.data.TFRecordDataset(["test.tfrecord"]).batch(40).make_one_shot_iterator().get_next()
    features = tf.parse_example(records, spec)
    return features, tf.expand_dims(features.pop("body_mass_g"), -1)


class Steps(tf.train.SessionRunHook):
    def begin(self):
        self.step, self.seen = tf.train.get_global_step(), []

    def before_run(self, run_context):
        return tf.train.SessionRunArgs({"step": self.step})

    def after_run(self, run_context, run_values):
        self.seen.append(run_values.results["step"])


optimizer = tf.train.ProximalAdagradOptimizer(learning_rate=0.1, l1_regularization_strength=0.001)
model = tf.estimator.DNNRegressor([16], columns, "model", optimizer=optimizer, config=tf.estimator.RunConfig(None, 1))
hook = Steps()
model.train(train_input_fn, hooks=[hook])
show("evaluation", model.evaluate(test_input_fn, name="test"))
show("prediction", next(model.predict(test_input_fn)))
show("hook", {"calls": len(hook.seen), "last": hook.seen[-1] >= 299})
