"""`make crash-test`: lands over 1,000 kills, most of them on the cases that restart fastest."""

import argparse
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from estimator import cli
from estimator.crashtest import crash_test
from estimator.errors import EstimatorError

KILLS = {"numpy": 800, "trees": 50, "ensemble": 40, "torch": 25, "jax": 25, "workers": 20, "fsdp": 20, "virtual": 20}
KILLS |= dict.fromkeys(["bptt", "teacher", "gan", "dqn"], 10)  # Code that keeps its state in plain attributes.
KILLS["augmentation"] = 10  # In a DataLoader's persistent workers.
KILLS |= dict.fromkeys(["train_step", "lightning", "transformers", "keras", "tensorflow"], 10)

TRAINING = """
run_config: {tf_random_seed: 1, save_checkpoints_steps: 13, keep_checkpoint_max: 2, save_summary_steps: 3}
train: {max_steps: 300, input: {type: csv, path: rows.csv, label: label, batch_size: 64}}
monitors: [{type: ValidationMonitor, input: {type: csv, path: held_out.csv, label: label}, every_n_steps: 25}]
"""
MODELS = {
    "trees": "{type: BoostedTreesClassifier, learning_rate: 0.03, subsample: 0.7, colsample_bynode: 0.5}",
    "workers": "{type: DNNClassifier, hidden_units: [32, 32], dropout: 0.2}",
}


def write_table(folder, rows, name="rows.csv"):
    """Three numbers and a category, which give a noisy label."""
    rng = np.random.default_rng(rows)
    x, kinds = rng.normal(size=(rows, 3)), rng.integers(7, size=rows)
    labels = np.where(np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + kinds % 2 + rng.normal(0, 0.5, rows) > 0.5, "yes", "no")
    lines = map("{:.4f},{:.4f},{:.4f},kind-{},{}\n".format, *x.T, kinds, labels)
    (folder / name).write_text("a,b,c,kind,label\n" + "".join(lines))
    return folder / name


def prepare(case, folder):
    """Writes what a case needs into `folder`, and returns its command."""
    if case == "numpy":
        return None
    if case == "tensorflow":
        return [os.environ.get("TF_PYTHON", sys.executable), "-m", "tests.compat.images", "{model_dir}", "600"]
    if case not in ("ensemble", *MODELS):
        return [sys.executable, "-m", "tests.crashtest.networks", case, "{model_dir}"]
    table, config = write_table(folder, 1000), folder / "experiment.yaml"
    if case == "ensemble":
        assert cli.main(["init", str(folder), "--data", str(table), "--label", "label"]) == 0
    else:
        write_table(folder, 300, "held_out.csv")
        config.write_text(f"estimator: {MODELS[case]}{TRAINING}")
    workers = ["--workers", "2"] if case == "workers" else []
    return [sys.executable, "-m", "estimator", "train", config, "model_dir={model_dir}", *workers]


def passes(case):
    folder = Path(tempfile.mkdtemp(prefix=f"estimator-crashtest-{case}-"))
    env = {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "TMPDIR": str(folder),
        "OMP_NUM_THREADS": "1",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    try:
        report = crash_test(folder / "runs", prepare(case, folder), kills=KILLS[case], env=env)
    except EstimatorError as error:
        print(f"{case}: {error}", flush=True)
        return False
    print(f"{case}: {report}", flush=True)
    if report.differences:
        print(f"The runs are in {folder}.", flush=True)
    else:
        shutil.rmtree(folder)
    return not report.differences


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(KILLS)} (default: all)")
    cases = parser.parse_args().cases or list(KILLS)
    if unknown := [case for case in cases if case not in KILLS]:
        parser.error(f"there is no case {unknown[0]!r}. The cases are {', '.join(KILLS)}.")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    failed = [case for case in cases if not passes(case)]
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)
