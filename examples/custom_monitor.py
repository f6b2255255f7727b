"""A monitor of your own that remembers across restarts. Run it twice: the second run finds nothing left to do."""

import numpy as np

from estimator import Estimator, RunConfig, optimizers
from monitors import BaseMonitor


class StopWhenGoodEnough(BaseMonitor):
    """Charts a moving average of the loss, and stops training once it is below `target`."""

    def __init__(self, target, *, smoothing=0.9):
        super().__init__()
        self.target, self.smoothing = target, smoothing
        self.average = None

    def step_end(self, step, output):
        super().step_end(step, output)
        loss = float(output["loss"])
        self.average = loss if self.average is None else self.smoothing * self.average + (1 - self.smoothing) * loss
        self.session.write_scalars(step, {"loss/average": self.average})
        self.stop_reason = f"the average loss fell below {self.target}"
        return self.would_stop(step)

    def would_stop(self, step):
        """A rerun asks this too, so lowering the target trains on."""
        return self.average < self.target

    # Only what was learned is saved. The target is a setting, and comes from today's code.
    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class LeastSquares(Estimator):
    def build(self, features, context):
        return {"w": np.zeros(features["x"].shape[1])}

    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(256, 3))
    y = x @ [1.0, -2.0, 0.5]
    model = LeastSquares("runs/custom_monitor", RunConfig(tf_random_seed=0), optimizer=optimizers.SGD(0.05))
    model.fit(x=x, y=y, batch_size=32, max_steps=10_000, monitors=[StopWhenGoodEnough(target=1e-3)])
    print(model.evaluate(x=x, y=y))
