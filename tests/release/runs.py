"""A user's program, written against the first release and run by both that release and today's code.

`python runs.py KIND FOLDER ACTION...` does the actions in order, and prints their results as JSON.
"""

import contextlib
import functools
import io
import json
import logging
import signal
import sys
from pathlib import Path

import numpy as np

import estimator
from estimator import RunConfig, optimizers
from estimator.errors import Interrupted
from monitors import BaseMonitor, ValidationMonitor

X = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
Y = X @ np.float32([1, -2, 0.5])
CONFIG = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)

YAML = """\
model_dir: run
run_config: {tf_random_seed: 3, num_cores: 1, save_checkpoints_steps: 10}
estimator: {type: DNNLinearCombinedClassifier, dnn_hidden_units: [8], dnn_dropout: 0.1}
train: {input: {type: csv, path: table.csv, label: sign, batch_size: 16}, max_steps: 60}
eval: {input: {type: csv, path: table.csv, label: sign}}
monitors: [{type: ValidationMonitor, every_n_steps: 10}]
"""
TABLE = {
    "a": X[:, 0].round(3).astype(str).astype(float),
    "town": np.array(["Oslo", "Rome", "Lima"], object)[X.argmax(axis=1)],
    "member": np.where(X[:, 1] > 0, "TRUE", "FALSE").astype(object),
}


class Preemption(BaseMonitor):
    def post_step(self, step, session):
        if step == 30:
            signal.raise_signal(signal.SIGTERM)


class SquaredError:
    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def on_numpy():
    class OnNumpy(SquaredError, estimator.Estimator):
        def build(self, features, context):
            return {"w": context.rng.normal(size=3)}

        def forward(self, variables, features, context):
            keep = context.rng.random(3) > 0.1 if context.training else 1
            return {"scores": (features["x"] * keep) @ variables["w"]}

    return functools.partial(OnNumpy, optimizer=optimizers.Adam(0.05))


def on_torch():
    import torch
    from torch import nn

    from estimator.backends.torch import TorchEstimator

    class OnTorch(SquaredError, TorchEstimator):
        def build(self, features, context):
            return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))

        def forward(self, module, features, context):
            return {"scores": module(features["x"])[:, 0]}

    scheduler = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=20)
    return functools.partial(OnTorch, optimizer=functools.partial(torch.optim.AdamW, lr=0.05), scheduler=scheduler)


def on_jax():
    import jax
    import optax

    from estimator.backends.jax import JaxEstimator

    class OnJax(SquaredError, JaxEstimator):
        def build(self, features, context):
            return {"w": jax.random.normal(context.rng, (3,))}

        def forward(self, variables, features, context):
            keep = jax.random.bernoulli(context.rng, 0.9, (3,)) if context.training else 1
            return {"scores": (features["x"] * keep) @ variables["w"]}

    return functools.partial(OnJax, optimizer=optax.adam(0.05))


class InPython:
    def __init__(self, folder, back_end):
        self.folder, self.make = folder, functools.partial(back_end(), folder / "run", CONFIG)

    def train(self):
        monitors = [ValidationMonitor(X, Y, every_n_steps=10), Preemption()]
        return self.make().fit(X, Y, batch_size=16, max_steps=60, monitors=monitors)

    def evaluate(self, checkpoint):
        return self.make().evaluate(X, Y, checkpoint_path=checkpoint)

    def serve(self):
        export = estimator.load_export(self.folder / "export", model=self.make())
        return [float(row["scores"]) for row in export.predict(X)]


class InYaml:
    def __init__(self, folder):
        self.folder = folder
        rows = [(*TABLE, "sign"), *zip(*TABLE.values(), np.where(Y > 0, "plus", "minus"), strict=True)]
        (folder / "table.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        (folder / "job.yaml").write_text(YAML)

    def make(self):
        return estimator.load_experiment(self.folder / "job.yaml").estimator

    def train(self):
        experiment = estimator.load_experiment(self.folder / "job.yaml")
        experiment.train_monitors.append(Preemption())
        return experiment.train()

    def evaluate(self, checkpoint):
        return estimator.load_experiment(self.folder / "job.yaml").evaluate(checkpoint_path=checkpoint)

    def serve(self):
        return [row["probabilities"].tolist() for row in estimator.load_export(self.folder / "export").predict(TABLE)]


def act(run, action):
    if action == "evaluate":
        return [run.evaluate(checkpoint) for checkpoint in ("latest", "best")]
    if action == "export":
        return run.make().export(run.folder / "export").name
    if action == "serve":
        return run.serve()
    try:
        model = run.train()
    except Interrupted:
        return "interrupted"
    weights = {name: model.get_variable_value(name).tolist() for name in model.get_variable_names()}
    return {"steps_run": model.outcome.steps_run, "weights": weights}


if __name__ == "__main__":
    kind, folder, actions = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
    logging.basicConfig(stream=(log := io.StringIO()), format="%(levelname)s %(message)s")
    for name in ("estimator", "monitors"):
        logging.getLogger(name).setLevel(logging.INFO)
    run = InYaml(folder) if kind == "canned" else InPython(folder, globals()[f"on_{kind}"])
    results = {}
    with contextlib.redirect_stdout(sys.stderr):
        for action in actions:
            results[action] = act(run, action)
    print(json.dumps(results | {"log": log.getvalue(), "package": estimator.__file__}))
