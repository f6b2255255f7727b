"""The built-in case: shuffling, dropout, Adam and early stopping. Run it with a model_dir as its only argument."""

import sys
from collections.abc import Mapping
from typing import Any

import autograd.numpy as anp
import numpy as np

from estimator import Context, Estimator, RunConfig, optimizers
from estimator.crashtest.killing import VALIDATING
from monitors import SummarySaver, ValidationMonitor


class Network(Estimator):
    def build(self, features: Any, context: Context) -> dict[str, np.ndarray]:
        inputs = features["x"].shape[1]
        return {"hidden": context.rng.normal(0, 0.3, (inputs, 64)), "output": context.rng.normal(0, 0.1, 64)}

    def forward(self, variables: Any, features: Any, context: Context) -> dict[str, Any]:
        hidden = anp.tanh(features["x"] @ variables["hidden"])
        if context.training:
            hidden = hidden * (context.rng.random(hidden.shape) > 0.2) / 0.8
        return {"scores": hidden @ variables["output"]}

    def loss(self, predictions: Any, labels: Any) -> Any:
        return (predictions["scores"] - labels) ** 2


class MarkedValidation(ValidationMonitor):
    def every_n_step_end(self, step: int, output: Mapping[str, Any]) -> bool:
        (mark := self.session.model_dir / VALIDATING).write_bytes(b"")
        try:
            return super().every_n_step_end(step, output)
        finally:
            mark.unlink()


def train(model_dir: str) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1700, 8))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.5 * rng.normal(size=len(x))
    # The intervals share no factor with each other or with the 44 batches of an epoch.
    config = RunConfig(tf_random_seed=1, save_checkpoints_steps=13, keep_checkpoint_max=2, save_summary_steps=3)
    monitors = [
        MarkedValidation(x[700:], y[700:], batch_size=10, every_n_steps=25, early_stopping_rounds=150),
        SummarySaver("output", save_steps=3),
    ]
    model = Network(model_dir, config, optimizer=optimizers.Adam(0.005))
    model.fit(x[:700], y[:700], batch_size=16, max_steps=5000, monitors=monitors)
    model.evaluate(x[700:], y[700:], name="final", checkpoint_path="best")


if __name__ == "__main__":
    train(sys.argv[1])
