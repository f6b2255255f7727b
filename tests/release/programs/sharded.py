"""The model of sharded.yaml. Its layers have odd sizes, so the two workers' slices are unequal."""

import torch
from torch import nn

from estimator.backends.torch import TorchEstimator


class Network(TorchEstimator):
    def build(self, features, context):
        return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, module, features, context):
        return {"scores": module(torch.stack([features["a"], features["b"]], dim=1))[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2
