"""Time and peak memory of one shuffled pass over a file, and over one ten times its size.

Each pass has a process of its own. Memory is the peak resident size, imports included. Both CSV files are larger than
the `max_memory_mb` they are given, so both stream. A TFRecord adds 16 bytes a record: its offset, and its place in the
shuffle.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import in_turns, ratio, report

import estimator
from estimator import encode_example
from estimator.storage import framing

ROWS, BLOCK_ROWS, COLUMNS = 200_000, 5000, 20
NAMES = [f"x{number}" for number in range(COLUMNS)]


def write(kind, path, rows):
    block = np.random.default_rng(0).random((BLOCK_ROWS, COLUMNS)).round(6).tolist()
    if kind == "CSV":
        header, records = ",".join(NAMES) + "\n", [(",".join(map(str, row)) + "\n").encode() for row in block]
    else:
        header, records = "", [framing.frame(encode_example(dict(zip(NAMES, row, strict=True)))) for row in block]
    with path.open("wb") as file:
        file.writelines([header.encode(), *[b"".join(records)] * (rows // BLOCK_ROWS)])


def read(kind, path):
    if kind == "CSV":
        import pyarrow.compute  # noqa: F401  Loading it is no part of reading.
    start = time.perf_counter()
    if kind == "CSV":
        dataset = estimator.read_csv(path, label="x0", batch_size=512, shuffle=True, max_memory_mb=16)
    else:
        features = dict.fromkeys(NAMES, estimator.FixedLenFeature([], "float32"))
        dataset = estimator.read_batch_record_features(path, 512, features, randomize_input=True, label="x0")
    rows = sum(len(labels) for _, labels in dataset)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps([rows, time.perf_counter() - start, peak]))


def compare(kind, folder):
    files = {f"{rows:,} rows": (folder / f"{rows}", rows) for rows in (ROWS, 10 * ROWS)}
    peaks = dict.fromkeys(files, 0)

    def measure(name):
        path, expected = files[name]
        rows, seconds, peak = json.loads(subprocess.check_output([sys.executable, __file__, kind, path]))
        assert rows == expected
        peaks[name] = max(peaks[name], peak)
        return seconds

    for path, rows in files.values():
        write(kind, path, rows)
    times = in_turns({name: lambda name=name: measure(name) for name in files}, rounds=3)
    for title, unit, results, target in ("time", "s", times, 12), ("peak memory", "MiB", peaks, None):
        small, large = results.values()
        report(f"{kind}, {title}", unit, results)
        ratio("ten times the file", large / small, at_most=target)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        read(*sys.argv[1:])
    else:
        for kind in "TFRecord", "CSV":
            with tempfile.TemporaryDirectory() as folder:
                compare(kind, Path(folder))
