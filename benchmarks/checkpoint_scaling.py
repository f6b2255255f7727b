"""What a save and an export cost as more of them are kept, and a run with a vocabulary of 2.5 million ids.

Each step of a tiny model saves and exports, so nothing hides the bookkeeping. In an object store, the cost is requests.
"""

import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from common import in_turns, ratio, report

from estimator import LinearRegressor, RunConfig, feature_column, load_export
from estimator.storage import store
from monitors import BaseMonitor, ExportMonitor

FEW, MANY = 60, 600
IDS = int(sys.argv[1]) if len(sys.argv) > 1 else 2_500_000
MEASURED = 30  # The last steps of each run.
X = np.random.default_rng(0).normal(size=8)


class Meter(BaseMonitor):
    def __init__(self, read):
        super().__init__()
        self._read, self._readings = read, []

    def step_begin(self, step):
        self._readings.append(self._read())

    def cost_of_a_step(self):
        return statistics.median(np.diff(self._readings)[-MEASURED:])


def cost(root, kept, read, *, rotating):
    """Returns what `read` counts in one step, with `kept` checkpoints and as many exports there."""
    keep, meter = kept if rotating else None, Meter(read)
    config = RunConfig(save_checkpoints_steps=1, keep_checkpoint_max=keep, save_summary_steps=None)
    monitors = [ExportMonitor(1, f"{root}/export", exports_to_keep=keep), meter]
    model = LinearRegressor(
        feature_columns=[feature_column.numeric_column("x")], model_dir=f"{root}/run", config=config
    )
    model.fit({"x": X}, X, steps=kept + MEASURED, monitors=monitors)
    return meter.cost_of_a_step()


def on_disk(scratch, kept, rotating):
    return lambda: 1000 * cost(tempfile.mkdtemp(dir=scratch), kept, time.perf_counter, rotating=rotating)


def in_a_store(kept, rotating):
    with mock.patch.object(store, "request", wraps=store.request) as request:
        return cost(f"memory://scaling/{kept}-{rotating}", kept, lambda: request.call_count, rotating=rotating)


def large_vocabulary(scratch):
    ids = [f"customer-{number:032x}" for number in range(IDS)]
    x, y, times = {"id": np.array(ids[-8:])}, X, {}

    def model():
        column = feature_column.categorical_column_with_vocabulary_list("id", ids)
        return LinearRegressor(feature_columns=[column], model_dir=scratch / "ids")

    for name, action in {
        "train and save": lambda: model().fit(x, y, max_steps=1),
        "resume and save": lambda: model().fit(x, y, max_steps=2),
        "export": lambda: model().export(scratch / "ids-export"),
        "load and predict": lambda: next(load_export(scratch / "ids-export").predict(x)),
    }.items():
        start = time.perf_counter()
        action()
        times[name] = time.perf_counter() - start
    report(f"A vocabulary of {IDS:,} ids", "s", times)


def main(scratch):
    for rotating, title in [(False, "all are kept"), (True, "the oldest is rotated away")]:
        times = in_turns({f"{kept} kept": on_disk(scratch, kept, rotating) for kept in (FEW, MANY)}, rounds=3)
        requests = {f"{kept} kept": in_a_store(kept, rotating) for kept in (FEW, MANY)}
        for unit, costs in [("ms", times), ("requests", requests)]:
            report(f"A save and an export, when {title}", unit, costs)
            ratio(f"{MANY} / {FEW}", costs[f"{MANY} kept"] / costs[f"{FEW} kept"], at_most=1.3)
    large_vocabulary(scratch)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory, where fsync is free.
        main(Path(folder).absolute())
