"""Canned models with nothing random in their training. Run under commit c699bc0, this made c699bc0.tar.xz.

That holds each model's folder at step 6, and the logits that it gave then and at step 12. `cut_short` is the linear
one after a crash in `train(steps=12)`.
"""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np

import estimator.compat as tf

SIZES = np.linspace(-2, 2, 12, dtype=np.float32).reshape(-1, 1)
FEATURES = {"size": SIZES, "size_2": np.cos(3 * SIZES), "word": np.array(["a", "b", "c"] * 4).reshape(-1, 1)}
LABELS = (np.sin(2 * SIZES) > 0).astype(np.int64)
NAMES = ["linear", "dnn", "combined", "learn_linear", "learn_dnn", "learn_combined"]


class Crash(tf.train.SessionRunHook):
    runs = 0

    def after_run(self, run_context, run_values):
        self.runs += 1
        if self.runs == 8:
            raise RuntimeError


def input_fn():
    return {key: tf.constant(each) for key, each in FEATURES.items()}, tf.constant(LABELS)


def make(name, folder, config=None):
    if name.startswith("learn"):
        return make_learner(name, folder)
    fc = tf.feature_column
    word = fc.categorical_column_with_vocabulary_list("word", ["a", "b", "c"])
    buckets = fc.bucketized_column(fc.numeric_column("size"), [-1, 0])
    numbers = [fc.numeric_column("size", normalizer_fn=lambda size: size / 2), fc.numeric_column("size_2")]
    wide = [*numbers, word, buckets, fc.crossed_column(["word", buckets], 5)]
    deep = [*numbers, buckets, fc.embedding_column(word, 2), fc.indicator_column(word)]
    if name == "linear":
        return tf.estimator.LinearClassifier(wide, folder, config=config)
    if name == "dnn":
        return tf.estimator.DNNClassifier([4], deep, folder, optimizer=tf.train.AdamOptimizer(0.05))
    centered = tf.train.RMSPropOptimizer(0.01, momentum=0.5, centered=True)
    return tf.estimator.DNNLinearCombinedClassifier(folder, wide, "Ftrl", deep, centered, [4])


def make_learner(name, folder):
    layers = tf.contrib.layers
    word = layers.sparse_column_with_keys("word", ["a", "b", "c"])
    size = layers.real_valued_column("size")
    wide = [size, word, layers.bucketized_column(size, [-1, 0])]
    deep = [size, layers.real_valued_column("size_2"), layers.embedding_column(word, 2), layers.one_hot_column(word)]
    if name == "learn_linear":
        return tf.contrib.learn.LinearClassifier(wide, folder)
    if name == "learn_dnn":
        return tf.contrib.learn.DNNClassifier([4], deep, folder)
    return tf.contrib.learn.DNNLinearCombinedClassifier(
        folder, linear_feature_columns=wide, dnn_feature_columns=deep, dnn_hidden_units=[4]
    )


def train(model, **limit):
    return (model.fit if hasattr(type(model), "fit") else model.train)(input_fn=input_fn, **limit)


def logits(model):
    choice = "outputs" if hasattr(type(model), "fit") else "predict_keys"
    return [each["logits"].item() for each in model.predict(input_fn=input_fn, **{choice: ["logits"]})]


if __name__ == "__main__":
    expected = {}
    for name in NAMES:
        model = make(name, f"later/{name}")
        expected[name] = {"6": logits(train(model, max_steps=6))}
        shutil.copytree(f"later/{name}", name)
        expected[name]["12"] = logits(train(model, max_steps=12))
    shutil.rmtree("later")
    config = tf.estimator.RunConfig(save_checkpoints_steps=6)
    with contextlib.suppress(RuntimeError):
        train(make("linear", "cut_short", config), steps=12, hooks=[Crash()])
    Path("expected.json").write_text(json.dumps(expected))
