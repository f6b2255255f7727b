"""A model of your own: a small network with dropout that learns a curve. Gradients come from autograd."""

import numpy as np

from estimator import Estimator, RunConfig, optimizers, schedules
from monitors import ValidationMonitor


class CurveFitter(Estimator):
    def build(self, features, context):
        inputs, hidden = features["x"].shape[1], self.params["hidden"]
        return {
            "hidden/weights": context.rng.normal(size=(inputs, hidden)),
            "hidden/biases": context.rng.normal(size=hidden),
            "output/weights": np.zeros(hidden),
        }

    def forward(self, variables, features, context):
        hidden = np.tanh(features["x"] @ variables["hidden/weights"] + variables["hidden/biases"])
        if context.training:
            hidden = hidden * (context.rng.random(hidden.shape) < 0.99) / 0.99
        return {"scores": hidden @ variables["output/weights"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


if __name__ == "__main__":
    x = np.random.default_rng(0).uniform(-3, 3, size=(1200, 1))
    y = np.sin(x[:, 0])
    model = CurveFitter(
        "runs/curve",
        RunConfig(tf_random_seed=1, save_checkpoints_steps=200),
        params={"hidden": 32},
        optimizer=optimizers.Adam(schedules.Cosine(0.03, steps=600)),
    )
    model.fit(x[:1000], y[:1000], batch_size=50, max_steps=600, monitors=[ValidationMonitor(x[1000:], y[1000:])])
    print(model.evaluate(x[1000:], y[1000:], metrics=["mae"]))
