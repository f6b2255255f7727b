"""Records `rarer`: small models with options that change names, order or arithmetic. It needs TensorFlow 1.15."""

import json
import shutil
import tempfile
from pathlib import Path

import tensorflow as tf

HERE = Path(__file__).resolve().parent
fc, layers, learn = tf.feature_column, tf.contrib.layers, tf.contrib.learn
rows = json.loads((HERE / "learn_mixed" / "model.json").read_text())
rows["features"][""] = rows["features"]["a"]


def input_fn():
    return {key: tf.constant(value) for key, value in rows["features"].items()}, tf.constant(rows["labels"])


words = fc.categorical_column_with_vocabulary_list("b_keys", ["p", "q", "r"])
dense = [fc.numeric_column("a"), fc.indicator_column(words)]
ranges = layers.bucketized_column(layers.real_valued_column("z"), [-0.5, 0.5])
cross = layers.crossed_column([layers.sparse_column_with_hash_bucket("c_hash", 7), ranges], 11)
models = {
    "batch_norm": tf.estimator.DNNClassifier([4, 4], dense, tempfile.mkdtemp(), 3, batch_norm=True),
    "core_columns": learn.DNNClassifier([4, 4], dense, tempfile.mkdtemp(), 3),
    "legacy_cross": learn.LinearClassifier([cross], tempfile.mkdtemp(), 3),
    "bare_array": learn.LinearClassifier([layers.real_valued_column("")], tempfile.mkdtemp(), 3),
}
for name, model in models.items():
    if name == "batch_norm":
        predictions = next(model.train(input_fn, steps=200).predict(input_fn, yield_single_examples=False))
        probabilities = predictions["probabilities"]
    else:
        probabilities = model.fit(input_fn=input_fn, steps=200).predict_proba(input_fn=input_fn, as_iterable=False)
    trained, folder = Path(model.model_dir), HERE / "rarer" / name
    folder.mkdir(parents=True, exist_ok=True)
    for path in trained.glob("model.ckpt-200.[di]*"):
        shutil.copy(path, folder)
    (folder / "probabilities.json").write_text(json.dumps(probabilities.tolist()))
    if name == "core_columns":  # The whole graph is large, so only its last node in the input layer is kept.
        lines = (trained / "graph.pbtxt").read_text().splitlines()
        last = [line for line in lines if line.startswith('  name: "dnn/input_from_feature_columns/')][-1]
        (folder / "graph.pbtxt").write_text("node {\n" + last + "\n}\n")
