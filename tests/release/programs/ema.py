"""A moving average that starts from the initial weights, and meets the live statistics of batch norm."""

from functools import partial

import pandas as pd
import torch
from torch import nn

from estimator import RunConfig
from estimator.backends.torch import TorchEstimator


class Regressor(TorchEstimator):
    def build(self, features, context):
        return nn.Sequential(nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def read(path):
    table = pd.read_csv(path)
    return table[["a", "b"]].to_numpy("float32", copy=True), table["amount"].to_numpy("float32", copy=True)


x, y = read("train.csv")
x_test, y_test = read("test.csv")

config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = Regressor("run", config, optimizer=partial(torch.optim.Adam, lr=0.05), ema_decay=0.9)

if __name__ == "__main__":
    model.fit(x, y, batch_size=16, max_steps=30)
    model.export("export")
