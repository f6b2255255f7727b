"""`import estimator` beside importing its base dependencies, each in a new process."""

import subprocess
import sys

from common import in_turns, ratio, report

# tensorboardX imports these whenever they are installed, which would flatter us. Hiding them gives a base install.
HIDE = "import sys, time; sys.modules.update(dict.fromkeys(['torch', 'boto3', 'google.cloud', 'matplotlib']))"


def importing(modules):
    code = f"{HIDE}; start = time.perf_counter(); import {modules}; print(time.perf_counter() - start)"
    return lambda: float(subprocess.check_output([sys.executable, "-c", code])) * 1e3


if __name__ == "__main__":
    base = "numpy, yaml, tensorboardX, safetensors"
    results = in_turns({"estimator": importing("estimator"), base: importing(base)}, rounds=15)
    report("Import time", "ms", results)
    ratio("estimator / its dependencies", results["estimator"] / results[base], at_most=1.5)
