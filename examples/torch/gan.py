"""A GAN, whose update is written by hand: `estimator train examples/torch/gan.yaml`.

It learns to draw points on a ring. `predict` turns each row of its input into a new point.
"""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus

from estimator import Dataset, Objective
from estimator.backends.torch import TorchEstimator

NOISE = 4


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def critic_loss(critic, real, fake):
    return softplus(-critic(real)).mean() + softplus(critic(fake)).mean()


class GAN(TorchEstimator):
    def build(self, features, context):
        width = features["x"].shape[1]
        return nn.ModuleDict({"generator": network(NOISE, width), "critic": network(width, 1)})

    def make_optimizer(self, module):
        make = super().make_optimizer(module)
        return [make(module.generator.parameters()), make(module.critic.parameters())]

    def forward(self, module, features, context):
        return {"points": module.generator(torch.randn(len(features["x"]), NOISE, device=features["x"].device))}

    def train_step(self, module, optimizers, features, labels, context):
        for_generator, for_critic = optimizers
        fake = self.forward(module, features, context)["points"]

        caught = critic_loss(module.critic, features["x"], fake.detach())
        for_critic.zero_grad()
        caught.backward()
        for_critic.step()

        fooled = softplus(-module.critic(fake)).mean()
        for_generator.zero_grad()
        fooled.backward()
        for_generator.step()
        return {"loss": caught, "generator_loss": fooled}

    def objective(self, module, features, labels, context):
        """What `evaluate` reports."""
        predictions = self.forward(module, features, context)
        return Objective(critic_loss(module.critic, features["x"], predictions["points"]), predictions=predictions)


def ring(count: int = 4096, batch_size: int = 128, repeat: bool = False):
    rng = np.random.default_rng(0)
    angles, radii = rng.uniform(0, 2 * np.pi, count), rng.normal(2, 0.05, count)
    data = Dataset.from_arrays({"x": np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1)})
    return (data.shuffle().repeat() if repeat else data).batch(batch_size)
