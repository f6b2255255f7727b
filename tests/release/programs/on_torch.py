"""A torch model with batch norm and dropout, a StepLR that moves with every step, and a shuffled DataLoader."""

from functools import partial

import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from estimator import RunConfig
from estimator.backends.torch import TorchEstimator
from monitors import ValidationMonitor


class Regressor(TorchEstimator):
    def build(self, features, context):
        # A bias before batch norm has rounding errors for a gradient, which Adam would blow up.
        return nn.Sequential(nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, module, features, context):
        x = features["x"]
        if context.training:
            x = x * (torch.rand(x.shape) > 0.1)  # nn.Dropout draws other masks on other CPUs.
        return {"scores": module(x)[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def read(path):
    table = pd.read_csv(path)
    return table[["a", "b"]].to_numpy("float32", copy=True), table["amount"].to_numpy("float32", copy=True)


x, y = read("train.csv")
x_test, y_test = read("test.csv")

config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = Regressor(
    "run",
    config,
    optimizer=partial(torch.optim.AdamW, lr=0.05),
    scheduler=partial(torch.optim.lr_scheduler.StepLR, step_size=7, gamma=0.5),
)

if __name__ == "__main__":
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=16, shuffle=True)
    model.fit(input_fn=lambda: loader, num_epochs=5, monitors=[ValidationMonitor(x_test, y_test, every_n_steps=10)])
    model.export("export", checkpoint_path="best")
