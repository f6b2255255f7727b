"""A NumPy model with dropout, state that is not trained, and a schedule."""

import numpy as np
import pandas as pd

from estimator import Estimator, RunConfig, optimizers, schedules
from monitors import ValidationMonitor


class LeastSquares(Estimator):
    def build(self, features, context):
        context.state["mean"] = np.zeros(2)
        return {"w": context.rng.normal(size=2), "b": np.zeros(1)}

    def forward(self, variables, features, context):
        x = features["x"] - context.state["mean"]
        if context.training:
            context.state["mean"] = 0.9 * context.state["mean"] + 0.1 * features["x"].mean(axis=0)
            x = x * (context.rng.random(x.shape) > 0.1)
        return {"scores": x @ variables["w"] + variables["b"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def read(path):
    table = pd.read_csv(path)
    return table[["a", "b"]].to_numpy("float32", copy=True), table["amount"].to_numpy("float32", copy=True)


x, y = read("train.csv")
x_test, y_test = read("test.csv")

config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=10)
model = LeastSquares("run", config, optimizer=optimizers.Adam(schedules.Cosine(0.1, 40)))

if __name__ == "__main__":
    model.fit(x, y, batch_size=16, max_steps=30, monitors=[ValidationMonitor(x_test, y_test, every_n_steps=10)])
    model.export("export", checkpoint_path="best")
