"""Runs the programs under a release, and stores what it leaves. It never remakes a sample that exists.

    python tests/release/make_samples.py CHECKOUT RELEASE [NAME ...]

CHECKOUT is a folder with that release's source, and RELEASE names the folder in `stored/`. The default is every
program in `programs/`. samples.py describes the archives.
"""

import argparse
import decimal
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from samples import STORED, assert_agrees, commands

HERE = Path(__file__).resolve().parent
LACKING = {"db62045": {"compat", "ema", "ensemble", "frozen", "sharded", "trees"}}
WORKERS = {"sharded": ["--workers", "2"]}

# The run that is preempted, and the step, which is inside an epoch and between two checkpoints.
PREEMPTED = {"sweep": ("trial-001", 17), "ensemble": ("2-DNNClassifier/fold-0", 25)}
USUALLY_PREEMPTED = ("run", 17)

# As sitecustomize.py it reaches every process of a job, and the program needs no monitor for it. It signals the
# process group, as a scheduler would. `python` below gives each job a group of its own.
PREEMPTION = """
import os, signal
from monitors import NanLoss

def post_step(self, step, session):
    if step == {step} and str(self.estimator.model_dir).endswith({run!r}) and os.environ.get("RANK", "0") == "0":
        os.killpg(0, signal.SIGTERM)

NanLoss.post_step = post_step
"""


def make_table(rows, seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=rows).round(3)
    b = rng.normal(2, 3, size=rows).round(3)
    town = rng.choice(["Oslo", "Lima", "Pune"], rows)
    score = a - 0.3 * b + (town == "Lima") + rng.normal(0, 0.5, rows)
    words = ["late", "paid", "card", "cash", "online", "refund", "twice", "abroad"]
    columns = {
        "a": a,
        "b": b,
        "town": town,
        "member": rng.choice(["TRUE", "FALSE"], rows),
        "day": rng.choice(np.arange("2024-01-25", "2024-02-06", dtype="datetime64[D]"), rows).astype(str),
        "note": rng.choice(["paid late by card", "asked for a refund", "came to the shop", "ordered it online"], rows),
        "story": [" ".join(rng.choice(words, 6)) for _ in range(rows)],
        "amount": (5 + 2 * score).round(2),
        "verdict": np.where(score > 0.5, "fraud", "ok"),
    }
    return pd.DataFrame(columns)


def make_typed_table():
    columns = {
        "member": ["TRUE", "FALSE"] * 20,
        "shop": np.arange(40) % 4,
        "price": [decimal.Decimal(1_000_001 + 1001 * n).scaleb(-3) for n in range(40)],
        "day": pd.to_datetime(["2020-01-31", "2020-02-01"] * 20),
        "amount": np.arange(40) % 3.0,
    }
    return pd.DataFrame(columns)


def write_inputs(name, folder):
    folder.mkdir(parents=True)
    programs = [Path(shutil.copy(path, folder)) for path in (HERE / "programs").glob(f"{name}.*")]
    if "typed.parquet" in programs[0].read_text():
        make_typed_table().to_parquet(folder / "typed.parquet")
    else:
        make_table(96, seed=0).to_csv(folder / "train.csv", index=False)
        make_table(16, seed=1).to_csv(folder / "test.csv", index=False)


def python(arguments, folder, path, status=0):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONDONTWRITEBYTECODE": "1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, start_new_session=True)
    assert done.returncode == status, f"{command} ended with {done.returncode}:\n{done.stderr}"
    return done.stdout


def without_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def make(name, checkout, target, scratch):
    sample = scratch / "sample"
    write_inputs(name, sample / "inputs")
    os.chdir(sample / "inputs")
    program = commands(name)
    first = [*program[0], *WORKERS.get(name, [])]

    finished = shutil.copytree(sample / "inputs", scratch / "finished")
    for command in [first, *program[1:]]:
        python(command, finished, [checkout])

    half = shutil.copytree(sample / "inputs", scratch / "half")
    run, step = PREEMPTED.get(name, USUALLY_PREEMPTED)
    (scratch / "sitecustomize.py").write_text(PREEMPTION.format(run=run, step=step))
    python(first, half, [checkout, scratch], status=128 + signal.SIGTERM)

    resumed = shutil.copytree(half, scratch / "resumed")
    for command in program:
        python(command, resumed, [checkout])

    inputs = shutil.ignore_patterns(*os.listdir(sample / "inputs"))
    for folder in (half, finished):  # Before they are observed, as an evaluation adds to the curves.
        shutil.copytree(folder, sample / folder.name, ignore=inputs)
    expected = {}
    for folder in (half, finished, resumed):
        python([HERE / "samples.py", name, scratch / "observed.json"], folder, [checkout])
        expected[folder.name] = json.loads((scratch / "observed.json").read_text())
    assert_agrees(expected["resumed"], expected["finished"])
    (sample / "expected.json").write_text(json.dumps(expected, indent=1))

    with tarfile.open(scratch / "sample.tar.xz", "w:xz", format=tarfile.GNU_FORMAT) as archive:
        for part in sorted(sample.iterdir()):
            archive.add(part, part.name, filter=without_owner)
    os.chdir(HERE)
    target.parent.mkdir(exist_ok=True)
    shutil.move(scratch / "sample.tar.xz", target)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("release")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    checkout = arguments.checkout.resolve()
    imported = python(["-c", "import estimator; print(estimator.__file__)"], HERE, [checkout])
    assert Path(imported.strip()).is_relative_to(checkout), f"{checkout} has no package `estimator`."

    programs = {path.stem for path in (HERE / "programs").glob("*.*")} - LACKING.get(arguments.release, set())
    for name in arguments.names or sorted(programs):
        target = STORED.resolve() / arguments.release / f"{name}.tar.xz"
        if not target.exists():
            with tempfile.TemporaryDirectory() as scratch:
                make(name, checkout, target, Path(scratch))
            print(f"Stored {target.name}", flush=True)


if __name__ == "__main__":
    main()
