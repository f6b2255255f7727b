"""Records a second from a TFRecord file to NumPy batches of 512, checksums on, beside tf.data.

Each measurement is one whole pass, from opening the file, so ours includes making the offset index. tf.data batches
and then parses, in parallel. It runs in a child process, under the interpreter that TF_PYTHON names.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import in_turns, ratio, report

BATCH = 512
WORDS = ["Private", "Self-emp-not-inc", "Bachelors", "Never-married", "Adm-clerical", "Husband", "White", "Male", "?"]
SCALARS = {f"count_{i}": "int64" for i in range(3)} | {f"measure_{i}": "float32" for i in range(3)}
SCALARS |= {f"category_{i}": "string" for i in range(8)}
DEFAULTS = {"int64": -1, "float32": 0.0, "string": ""}
LISTS = {dtype: (dtype, None, None) for dtype in DEFAULTS} | {"label": ("int64", [], None)}


def values(rng, dtype, count):
    if dtype == "string":
        return rng.choice(WORDS, count).tolist()
    return rng.integers(100_000, size=count) if dtype == "int64" else rng.random(count, np.float32)


def scalars(rng):
    return {name: values(rng, dtype, 1) for name, dtype in SCALARS.items()}


def image(rng):
    return {"pixels": values(rng, "float32", 784), "label": rng.integers(10)}


def ragged(rng):
    lists = {dtype: values(rng, dtype, rng.integers(20)) for dtype in DEFAULTS}
    return lists | {"label": rng.integers(2)}


def ragged_distinct(rng):
    return ragged(rng) | {"string": [rng.bytes(5).hex() for _ in range(rng.integers(20))]}


def missing(rng):
    return {name: value for name, value in scalars(rng).items() if rng.random() > 0.2}


# title: (maker of one example, records, target, {name: (dtype, shape or None if ragged, default)})
CASES = {
    "14 scalars": (scalars, 200_000, 1.5, {name: (dtype, [], None) for name, dtype in SCALARS.items()}),
    "784 floats": (image, 50_000, 1.2, {"pixels": ("float32", [784], None), "label": ("int64", [], None)}),
    "3 ragged lists": (ragged, 100_000, 1.2, LISTS),
    "3 ragged lists, of strings that seldom repeat": (ragged_distinct, 100_000, None, LISTS),
    "14 scalars, a fifth missing": (missing, 200_000, None, {n: (d, [], DEFAULTS[d]) for n, d in SCALARS.items()}),
}


def describe(library, spec):
    return {
        name: library.VarLenFeature(dtype) if shape is None else library.FixedLenFeature(shape, dtype, default)
        for name, (dtype, shape, default) in spec.items()
    }


def write(path, make, count):
    from estimator import TFRecordWriter, encode_example

    rng = np.random.default_rng(0)
    examples = [encode_example(make(rng)) for _ in range(5000)]
    with TFRecordWriter(path) as writer:
        for number in rng.integers(len(examples), size=count):
            writer.write(examples[number])


def ours(path, spec, count, shuffle=False):
    import estimator

    start = time.perf_counter()
    dataset = estimator.read_batch_record_features(path, BATCH, describe(estimator, spec), shuffle, num_epochs=1)
    assert sum(1 for _ in dataset) == -(-count // BATCH)
    return count / (time.perf_counter() - start)


def theirs(child, path, spec, count):
    print(json.dumps([str(path), spec]), file=child.stdin, flush=True)
    answer = child.stdout.readline()
    if not answer:
        sys.exit("tf.data did not answer. Set TF_PYTHON to an interpreter that has tensorflow-cpu.")
    batches, seconds = json.loads(answer)
    assert batches == -(-count // BATCH)
    return count / seconds


def serve_tf_data():
    import tensorflow as tf

    def parse(records, spec):  # as_numpy_iterator would make a SparseTensor dense, so it gets the three arrays.
        return tf.nest.flatten(tf.io.parse_example(records, describe(tf.io, spec)), expand_composites=True)

    for line in sys.stdin:
        path, spec = json.loads(line)
        dataset = tf.data.TFRecordDataset(path).batch(BATCH)
        dataset = dataset.map(functools.partial(parse, spec=spec), num_parallel_calls=tf.data.AUTOTUNE)
        dataset = dataset.prefetch(tf.data.AUTOTUNE)
        start = time.perf_counter()  # Tracing the parser is left out.
        batches = sum(1 for _ in dataset.as_numpy_iterator())
        print(json.dumps([batches, time.perf_counter() - start]), flush=True)


def main():
    command = [os.environ.get("TF_PYTHON", sys.executable), __file__, "--tf-data"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2"}
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, env=environment, **pipes) as child:
        path = Path(folder, "data.tfrecord")
        for title, (make, count, target, spec) in CASES.items():
            write(path, make, count)
            results = in_turns(
                {
                    "tf.data": functools.partial(theirs, child, path, spec, count),
                    "estimator": functools.partial(ours, path, spec, count),
                    "estimator, shuffling the whole file": functools.partial(ours, path, spec, count, shuffle=True),
                }
            )
            report(f"{title}, {count:,} records", "records/s", results)
            ratio("estimator / tf.data", results["estimator"] / results["tf.data"], at_least=target)


if __name__ == "__main__":
    serve_tf_data() if "--tf-data" in sys.argv else main()
