"""A GAN, as a Step of your own with two optimizers: `estimator train examples/torch/gan.yaml`.

It learns to draw points on a ring. `predict` turns each row of its input into a new point.
"""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus

from estimator import Dataset, Objective, StandardInputStep
from estimator.backends.torch import Outputs, TorchEstimator, Updater

NOISE = 4


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def critic_loss(critic, real, fake):
    return softplus(-critic(real)).mean() + softplus(critic(fake)).mean()


class TakeTurns(StandardInputStep):
    def __init__(self, dataset_fn, distribution, generate, make_updater):
        super().__init__(dataset_fn, distribution)
        self.generate = generate
        self.updaters = {name: make_updater(module) for name, module in self.graph.variables.items()}

    def __call__(self, requests=()):
        features, _ = self.graph.place(self.next_batch())
        context = self.graph.context(training=True, rank=self.distribution.rank)  # Seeds this step's randomness.
        critic = context.variables["critic"]
        fake = self.generate(context.variables, features, context)["points"]
        caught = self.minimise("critic", critic_loss(critic, features["x"], fake.detach()), len(fake))
        fooled = self.minimise("generator", softplus(-critic(fake)).mean(), len(fake))
        return Outputs({"loss": caught, "generator_loss": fooled})

    def minimise(self, name, loss, rows):
        updater = self.updaters[name]
        updater.clear()
        updater.backward(loss)
        updater.average(self.distribution, rows)  # For a run on several workers.
        updater.apply()
        return loss

    def state_dict(self):
        return {name: updater.state_dict() for name, updater in self.updaters.items()}

    def load_state_dict(self, state):
        for name, updater in self.updaters.items():
            updater.load_state_dict(state[name])


class GAN(TorchEstimator):
    def build(self, features, context):
        width = features["x"].shape[1]
        return nn.ModuleDict({"generator": network(NOISE, width), "critic": network(width, 1)})

    def forward(self, variables, features, context):
        return {"points": variables["generator"](torch.randn(len(features["x"]), NOISE, device=features["x"].device))}

    def objective(self, variables, features, labels, context):
        predictions = self.forward(variables, features, context)
        loss = critic_loss(variables["critic"], features["x"], predictions["points"])
        return Objective(loss, predictions=predictions)

    def make_step(self, dataset_fn, distribution):
        def make_updater(module):
            optimizer = self.make_optimizer(module)
            return Updater(module, optimizer, self.scheduler, gradient_clip_norm=self.gradient_clip_norm)

        return TakeTurns(dataset_fn, distribution, self.forward, make_updater)


def ring(count: int = 4096, batch_size: int = 128, repeat: bool = False):
    rng = np.random.default_rng(0)
    angles, radii = rng.uniform(0, 2 * np.pi, count), rng.normal(2, 0.05, count)
    data = Dataset.from_arrays({"x": np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1)})
    return (data.shuffle().repeat() if repeat else data).batch(batch_size)
