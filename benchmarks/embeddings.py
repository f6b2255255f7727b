"""A step's cost follows the batch, not the table: wide and deep, through `fit`, with tables of two sizes."""

import functools
import tempfile
import time

import numpy as np
from common import in_turns, ratio, report

from estimator import DNNLinearCombinedClassifier, RunConfig, feature_column
from monitors import BaseMonitor

BATCH, WARM_UP, STEPS, DIMENSION = 128, 200, 2000, 16


class Stopwatch(BaseMonitor):
    """Times the steps alone. Building and saving a table do grow with its size."""

    def step_end(self, step, output):
        super().step_end(step, output)
        if step == WARM_UP:
            self.start = time.perf_counter()
        if step == WARM_UP + STEPS:
            self.seconds = time.perf_counter() - self.start


def microseconds_a_step(rows):
    rng = np.random.default_rng(0)
    ids = rng.integers(rows, size=BATCH * (WARM_UP + STEPS))  # Uniform ids are the worst case for the cache.
    column, stopwatch = feature_column.categorical_column_with_identity("id", rows), Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        model = DNNLinearCombinedClassifier(
            folder,
            linear_feature_columns=[column],
            dnn_feature_columns=[feature_column.embedding_column(column, DIMENSION)],
            dnn_hidden_units=[64, 32],
            config=RunConfig(tf_random_seed=0, num_cores=1),
        )
        model.fit({"id": ids}, ids % 2, batch_size=BATCH, max_steps=WARM_UP + STEPS, monitors=[stopwatch])
    return stopwatch.seconds / STEPS * 1e6


if __name__ == "__main__":
    results = in_turns({f"{rows:,} rows": functools.partial(microseconds_a_step, rows) for rows in (10**4, 10**6)})
    report(f"One step: batch {BATCH}, embeddings of {DIMENSION}, layers 64-32", "µs", results)
    ratio("1,000,000 rows / 10,000 rows", results["1,000,000 rows"] / results["10,000 rows"], at_most=1.5)
