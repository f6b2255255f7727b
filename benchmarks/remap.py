"""Remaps a 2,000,000 x 64 matrix under a random permutation, beside loading it whole and indexing it in NumPy.

Each measurement has a process of its own. Peak memory is what the call adds to it, mapped pages included (Linux).
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import in_turns, ratio, report

import estimator
from estimator.run.checkpoints import format

ROWS, COLUMNS, AT_ONCE = 2_000_000, 64, 50_000
OURS, WHOLE = "load_and_remap_matrix", "numpy.load, then index"


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(contestant, folder):
    rows = np.random.default_rng(0).permutation(ROWS)
    before, started = mebibytes("VmRSS"), time.perf_counter()
    if contestant == OURS:
        matrix = estimator.load_and_remap_matrix(folder, "table", rows, [], [], ROWS, COLUMNS, AT_ONCE)
    else:
        matrix = np.load(Path(folder, "table.npy"))[rows]
    seconds, peak = time.perf_counter() - started, mebibytes("VmHWM") - before
    assert (matrix[:, 0] == rows).all()
    print(json.dumps([seconds, peak]))


def main():
    peaks = {OURS: [], WHOLE: []}

    def run(contestant, folder):
        seconds, peak = json.loads(subprocess.check_output([sys.executable, __file__, contestant, folder]))
        peaks[contestant].append(peak)
        return seconds

    with tempfile.TemporaryDirectory() as folder:
        table = np.random.default_rng(1).random((ROWS, COLUMNS), np.float32)
        table[:, 0] = np.arange(ROWS)
        np.save(Path(folder, "table.npy"), table)
        parts = {format.VARIABLES: format.CheckpointFile({"table": table})}
        format.write(Path(folder, format.folder_name(1)), format.Checkpoint(format.Manifest(1), parts))
        del table, parts
        seconds = in_turns({name: functools.partial(run, name, folder) for name in peaks})

    report(f"Remapping {ROWS:,} x {COLUMNS} float32 with max_rows_in_memory={AT_ONCE}", "s", seconds)
    ratio("time, ours / NumPy", seconds[OURS] / seconds[WHOLE], at_most=3)
    beyond = {name: max(values) - ROWS * COLUMNS * 4 / 2**20 for name, values in peaks.items()}
    report("Peak memory beyond the output", "MiB", beyond)
    ratio("ours / 100 MiB", beyond[OURS] / 100, at_most=1)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
