"""A tiny project to sweep over. The folder format_1 was made from it, so CONFIG must stay as it is."""

import json
import subprocess
import sys
from pathlib import Path

from tests.helpers import files_in

ROOT = Path(__file__).parents[3]
RATE = "estimator.optimizer.learning_rate"
# A shell that runs the tests in the background has them ignore Ctrl-C.
MAIN = "import signal, estimator.cli; signal.signal(2, signal.default_int_handler); exit(estimator.cli.main())"
CONFIG = """\
model_dir: run
run_config: {tf_random_seed: 3, save_checkpoints_steps: 10, keep_checkpoint_max: 1}
estimator:
  type: own:Line
  optimizer: {type: SGD, learning_rate: 0.1}
train: {input: own:rows, max_steps: 30}
eval: {input: {type: own:rows, repeat: false}}
monitors:
  - {type: ValidationMonitor, every_n_steps: 10}
  - {type: own:Trouble}
sweep:
"""
OWN_CODE = '''
import os, signal, time
import numpy as np
from estimator import Dataset, Estimator
from monitors import BaseMonitor

def rows(repeat: bool = True):
    x = np.random.default_rng(0).normal(size=(40, 2))
    data = Dataset.from_arrays(x, x @ [1.0, -2.0])
    return (data.shuffle().repeat() if repeat else data).batch(8)

class Line(Estimator):
    def build(self, features, context):
        return {"w": context.rng.normal(size=2)}

    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2

class Trouble(BaseMonitor):
    """Runs the code in the file `trial-NNN@STEP` at that step, once."""

    def step_end(self, step, output):
        super().step_end(step, output)
        if (order := self.session.model_dir.parents[2] / f"{self.session.model_dir.name}@{step}").exists():
            code = order.read_text()
            order.unlink()
            exec(code)
'''


def write(folder, parameters, **options):
    block = {"parameters": parameters, **options}
    (folder / "own.py").write_text(OWN_CODE)
    (folder / "sweep.yaml").write_text(CONFIG + "".join(f"  {key}: {json.dumps(block[key])}\n" for key in block))
    return folder


def run_apart(folder, command="sweep", config="sweep.yaml"):
    """Runs a command in a process group of its own, as a shell would."""
    return subprocess.run(
        [sys.executable, "-c", MAIN, command, folder / config],
        cwd=ROOT,
        capture_output=True,
        text=True,
        start_new_session=True,
    )


def trials_in(folder):
    return json.loads((folder / "run/sweep/sweep.json").read_text())["trials"]


def states_in(folder):
    return [trial["state"] for trial in trials_in(folder)]


def stored_in(folder):
    return files_in(folder / "run")
