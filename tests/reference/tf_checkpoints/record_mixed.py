"""Records `learn_mixed`, a tf.contrib.learn model with every kind of column. It needs TensorFlow 1.15."""

import glob
import json
import os
import shutil
import tempfile

import numpy as np
import tensorflow as tf

layers, rng = tf.contrib.layers, np.random.RandomState(0)
WORDS = ["p", "q", "r"]
x = {key: rng.choice([*WORDS, "other"], (30, 1)).tolist() for key in ("a_file", "b_keys", "c_hash")}
x["d_id"] = rng.randint(0, 4, (30, 1)).tolist()
x.update({key: rng.normal(size=(30, 1)).round(2).tolist() for key in ("a", "a_2", "z")})
y = rng.randint(0, 3, (30, 1)).tolist()


def input_fn():
    return {key: tf.constant(value) for key, value in x.items()}, tf.constant(y)


scratch = tempfile.mkdtemp()
with open(os.path.join(scratch, "words.txt"), "w") as file:
    file.write("\n".join(WORDS))
ids = [
    layers.sparse_column_with_vocabulary_file("a_file", file.name, vocab_size=3),
    layers.sparse_column_with_keys("b_keys", WORDS),
    layers.sparse_column_with_hash_bucket("c_hash", 7),
    layers.sparse_column_with_integerized_feature("d_id", 4),
]
numbers = [layers.real_valued_column(key) for key in ("a", "a_2", "z")]
ranges = layers.bucketized_column(numbers[-1], [-0.5, 0.5])
cross = layers.crossed_column([ids[1], ranges], 11, hash_key=layers.SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY)
dense = [layers.embedding_column(column, 2) for column in [*ids, cross]] + [layers.one_hot_column(c) for c in ids]
model = tf.contrib.learn.DNNLinearCombinedClassifier(
    scratch,
    n_classes=3,
    linear_feature_columns=[*ids, *numbers, ranges, cross],
    dnn_feature_columns=[*dense, *numbers, ranges],
    dnn_hidden_units=[6],
    enable_centered_bias=True,
    fix_global_step_increment_bug=True,
)
model.fit(input_fn=input_fn, steps=20)
probabilities = model.predict_proba(input_fn=input_fn, as_iterable=False)

folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "learn_mixed")
os.makedirs(folder, exist_ok=True)
for path in [*glob.glob(os.path.join(scratch, "model.ckpt-20.[di]*")), file.name]:
    shutil.copy(path, folder)
with open(os.path.join(folder, "model.json"), "w") as out:
    json.dump({"features": x, "labels": y, "probabilities": probabilities.tolist(), "tensorflow": tf.__version__}, out)
