import functools

import torch
from torch import nn

from estimator.backends.torch import TorchEstimator


class Regressor(TorchEstimator):
    def build(self, features, context):
        context.state.update(mean=torch.zeros(3), mask=torch.tensor([0.1, torch.inf]))
        return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, variables, features, context):
        if context.training and not self.weight_column_name:
            context.state["mean"] = 0.9 * context.state["mean"] + 0.1 * features["x"].mean(0)
        return {"scores": variables(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class Layered(Regressor):
    def build(self, features, context):
        return nn.Sequential(nn.BatchNorm1d(3, momentum=None), nn.Dropout(0.5), nn.Linear(3, 1))

    def forward(self, variables, features, context):
        context.log("mask", variables[1](torch.ones(32)))
        return {"scores": variables(features["x"])[:, 0]}


class Unusual(Regressor):
    def __init__(self, model_dir, config):
        super().__init__(model_dir, config, optimizer=functools.partial(torch.optim.SGD, lr=0.1))
        layers = {"late": nn.Linear(3, 1), "unused": nn.Linear(3, 1), "norm": nn.BatchNorm1d(3)}
        self.module = nn.ModuleDict(layers | {"words": nn.Embedding(7, 1, sparse=True)})

    def build(self, features, context):
        return self.module

    def forward(self, variables, features, context):
        variables["norm"](features["x"])  # For its statistics alone: what it returns depends on the worker's rows.
        return {"scores": (variables["late"](features["x"]) + variables["words"](features["word"]))[:, 0]}
