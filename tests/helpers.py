"""Models and checks that many tests share."""

import signal

import numpy as np

from estimator import Estimator, RunConfig
from monitors import BaseMonitor

CONTINUE = RunConfig(on_change="continue")  # An edit takes effect.


class LeastSquares(Estimator):
    def build(self, features, context):
        return {"w": context.rng.normal(size=features["x"].shape[1])}

    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class Noisy(LeastSquares):
    """Has all that makes resuming hard: dropout, and state that is not trained."""

    def build(self, features, context):
        context.state["mean"] = np.zeros(features["x"].shape[1])
        return super().build(features, context)

    def forward(self, variables, features, context):
        x = features["x"] - context.state["mean"]
        if context.training:
            context.state["mean"] = 0.9 * context.state["mean"] + 0.1 * features["x"].mean(axis=0)
            x = x * (context.rng.random(x.shape) > 0.2) / 0.8
        return {"scores": x @ variables["w"]}


class Losses(BaseMonitor):
    """Notes each step's loss."""

    transient = ("by_step",)

    def __init__(self):
        self.by_step = {}

    def step_end(self, step, output):
        super().step_end(step, output)
        self.by_step[step] = float(output["loss"])


class At(BaseMonitor):
    """Calls `action` at the end of one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def step_end(self, step, output):
        super().step_end(step, output)
        if step == self.step:
            self.action()


class Crash(Exception):
    pass


def crash_at(step):
    def crash():
        raise Crash

    return At(step, crash)


def kill_at(step):
    return At(step, lambda: signal.raise_signal(signal.SIGKILL))


def make_rows(count=40, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3))
    return x, x @ [1.0, -2.0, 0.5] + 0.1 * rng.normal(size=count)


def weights_of(model):
    """Returns a model's variables in a form that == compares bit for bit."""
    return {name: model.get_variable_value(name).tobytes() for name in model.get_variable_names()}


def files_in(folder):
    """Returns each file's content and time of change. Some releases of filelock touch the lock, so it is left out."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
