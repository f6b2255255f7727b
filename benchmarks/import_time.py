"""`import estimator` beside importing the least that a trainer needs, each in a new process."""

import compileall
import subprocess
import sys
from pathlib import Path

from common import in_turns, ratio, report

# tensorboardX, which other trainers write their curves with, imports these if it finds them. That would flatter us.
HIDE = "import sys, time; sys.modules.update(dict.fromkeys(['torch', 'boto3', 'google.cloud', 'matplotlib']))"


def importing(modules):
    code = f"{HIDE}; start = time.perf_counter(); import {modules}; print(time.perf_counter() - start)"
    return lambda: float(subprocess.check_output([sys.executable, "-c", code])) * 1e3


if __name__ == "__main__":
    for package in ("estimator", "monitors"):  # As pip has done for the others.
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    base = "numpy, yaml, tensorboardX, safetensors"
    results = in_turns({"estimator": importing("estimator"), base: importing(base)}, rounds=15)
    report("Import time", "ms", results)
    ratio("estimator / those libraries", results["estimator"] / results[base], at_most=1.5)
