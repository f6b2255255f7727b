"""A step's cost follows the batch, not the table: wide and deep, through `fit`, with tables of two sizes."""

import functools
import tempfile

import numpy as np
from common import in_turns, ratio, report
from stopwatch import Stopwatch

from estimator import DNNLinearCombinedClassifier, RunConfig, feature_column

BATCH, WARM_UP, STEPS, DIMENSION = 128, 200, 2000, 16


def microseconds_a_step(rows):
    rng = np.random.default_rng(0)
    ids = rng.integers(rows, size=BATCH * (WARM_UP + STEPS))  # Uniform ids are the worst case for the cache.
    column, stopwatch = feature_column.categorical_column_with_identity("id", rows), Stopwatch(WARM_UP, STEPS)
    with tempfile.TemporaryDirectory() as folder:
        model = DNNLinearCombinedClassifier(
            folder,
            linear_feature_columns=[column],
            dnn_feature_columns=[feature_column.embedding_column(column, DIMENSION)],
            dnn_hidden_units=[64, 32],
            config=RunConfig(tf_random_seed=0, num_cores=1),
        )
        model.fit({"id": ids}, ids % 2, batch_size=BATCH, max_steps=WARM_UP + STEPS, monitors=[stopwatch])
    return 1e6 / stopwatch.steps_per_second()


if __name__ == "__main__":
    results = in_turns({f"{rows:,} rows": functools.partial(microseconds_a_step, rows) for rows in (10**4, 10**6)})
    report(f"One step: batch {BATCH}, embeddings of {DIMENSION}, layers 64-32", "µs", results)
    ratio("1,000,000 rows / 10,000 rows", results["1,000,000 rows"] / results["10,000 rows"], at_most=1.5)
