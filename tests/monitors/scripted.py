"""A model whose losses and scores are dictated, so that tests of monitors know every number in advance."""

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from estimator import Estimator, RunConfig, StandardInputStep, list_checkpoints
from monitors import BaseMonitor

ROW = {"x": np.zeros((1, 1))}


class Scripted(Estimator):
    """Its variable `updates` counts steps. The outputs `loss` and `probe` are 1 unless `script(step)` says otherwise.

    An evaluation's loss is the label, and `evaluated` lists how many updates each evaluated model had had.
    """

    transient = ("steps_run", "evaluated")

    def __init__(self, model_dir, script=lambda step: {}, **config):
        super().__init__(model_dir, RunConfig(**config))
        self._script, self.steps_run, self.evaluated = script, 0, []

    def build(self, features, context):
        return {"updates": np.zeros(()), "layer/weights": np.arange(3.0)}

    def forward(self, variables, features, context):
        self.evaluated.append(int(variables["updates"]))
        return {"updates": np.full(1, variables["updates"])}

    def loss(self, predictions, labels):
        return labels

    def make_step(self, dataset_fn, distribution):
        model = self

        class ScriptedStep(StandardInputStep):
            def __call__(self, requests=()):
                self.next_batch()
                model.steps_run += 1
                self.graph.variables["updates"] += 1
                return {"loss": 1.0, "probe": 1.0} | (model._script(self.graph.steps_done + 1) or {})

        return ScriptedStep(dataset_fn, distribution)

    def train(self, *monitors, **limits):
        return self.fit(x=ROW, y=np.zeros(1), monitors=monitors, **limits)

    def scoring(self, score_at):
        """Returns a validation input on which the loss is `score_at(step)`."""
        return lambda: [(ROW, np.array([float(score_at(self.graph.steps_done))]))]


class Crash(BaseMonitor):
    def __init__(self, step):
        super().__init__()
        self._step = step

    def post_step(self, step, session):
        if step == self._step:
            raise ZeroDivisionError


def saved_steps(model_dir):
    return [int(path.name.removeprefix("ckpt-")) for path in list_checkpoints(model_dir)]


def events(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def charted_steps(folder, tag="loss"):
    return [point.step for point in events(folder).Scalars(tag)]
