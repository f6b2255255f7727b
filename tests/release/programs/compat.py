"""A canned tf.estimator script, with a shuffled tf.data input and an export that parses Examples."""

import pandas as pd

import estimator.compat as tf


def read(path):
    table = pd.read_csv(path)
    features = {"a": table["a"].to_numpy("float32"), "b": table["b"].to_numpy("float32"), "town": list(table["town"])}
    return features, (table["verdict"] == "fraud").to_numpy("int64")


def train_input():
    return tf.data.Dataset.from_tensor_slices(read("train.csv")).shuffle(100).repeat().batch(16)


def test_input():
    return tf.data.Dataset.from_tensor_slices(read("test.csv")).batch(100)


a = tf.feature_column.numeric_column("a")
b = tf.feature_column.numeric_column("b")
town = tf.feature_column.categorical_column_with_vocabulary_list("town", ["Oslo", "Lima", "Pune"])
model = tf.estimator.DNNLinearCombinedClassifier(
    model_dir="run",
    linear_feature_columns=[town],
    dnn_feature_columns=[a, b, tf.feature_column.embedding_column(town, 2)],
    dnn_hidden_units=[4],
    dnn_optimizer=tf.train.AdagradOptimizer(0.05),
    config=tf.estimator.RunConfig(tf_random_seed=3, save_checkpoints_steps=10),
)

if __name__ == "__main__":
    model.train(train_input, max_steps=30)
    spec = tf.feature_column.make_parse_example_spec([a, b, town])
    model.export_saved_model("export", tf.estimator.export.build_parsing_serving_input_receiver_fn(spec))
