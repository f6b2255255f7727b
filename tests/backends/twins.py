"""One network with batch norm and dropout, written for each back end with the same names and initial values.

`python -m tests.backends.twins BACK_END MODEL_DIR` trains one, and imports that back end alone.
"""

import functools
import logging
import sys
import time

import numpy as np

from estimator import Estimator, RunConfig, optimizers
from monitors import BaseMonitor, ValidationMonitor
from tests.helpers import make_rows

X, Y = (part.astype(np.float32) for part in make_rows())
WIDTH, RATE = 6, 0.03


def initial():
    rng = np.random.default_rng(1)
    shapes = {"hidden.weight": (WIDTH, 3), "norm.weight": WIDTH, "norm.bias": WIDTH, "output.weight": (1, WIDTH)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


class Twin:
    """The mathematics for NumPy and JAX, whose arrays are alike."""

    def __init__(self, model_dir, *, dropout=0.0, config=None, **options):
        super().__init__(model_dir, config or RunConfig(tf_random_seed=3), **options)
        self.dropout = dropout

    def build(self, features, context):
        context.state["norm.running_mean"] = np.zeros(WIDTH, np.float32)
        context.state["norm.running_var"] = np.ones(WIDTH, np.float32)
        context.state["norm.num_batches_tracked"] = 0
        return initial()

    def forward(self, variables, features, context):
        hidden, state = features["x"] @ variables["hidden.weight"].T, context.state
        mean, variance, rows = state["norm.running_mean"], state["norm.running_var"], len(hidden)
        if context.training:
            mean, variance = hidden.mean(axis=0), hidden.var(axis=0)
            state["norm.running_mean"] = 0.9 * state["norm.running_mean"] + 0.1 * mean
            state["norm.running_var"] = 0.9 * state["norm.running_var"] + 0.1 * variance * rows / (rows - 1)
            state["norm.num_batches_tracked"] = state["norm.num_batches_tracked"] + 1
        hidden = (hidden - mean) / (variance + 1e-5) ** 0.5 * variables["norm.weight"] + variables["norm.bias"]
        hidden = hidden * (hidden > 0)
        if context.training and self.dropout:
            hidden = hidden * (self.uniform(context.rng, hidden.shape) >= self.dropout) / (1 - self.dropout)
        return {"scores": hidden @ variables["output.weight"][0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def on_numpy():
    class OnNumpy(Twin, Estimator):
        uniform = staticmethod(np.random.Generator.random)

    return functools.partial(OnNumpy, optimizer=optimizers.Adam(RATE))


def on_jax():
    import jax
    import optax

    from estimator.backends.jax import JaxEstimator

    class OnJax(Twin, JaxEstimator):
        uniform = staticmethod(jax.random.uniform)

    return functools.partial(OnJax, optimizer=optax.adam(RATE))


def on_torch():
    import torch
    from torch import nn

    from estimator.backends.torch import TorchEstimator

    class OnTorch(Twin, TorchEstimator):
        def build(self, features, context):
            network = nn.Sequential()
            network.hidden, network.norm = nn.Linear(3, WIDTH, bias=False), nn.BatchNorm1d(WIDTH)
            network.relu, network.dropout = nn.ReLU(), nn.Dropout(self.dropout)
            network.output = nn.Linear(WIDTH, 1, bias=False)
            network.load_state_dict({name: torch.tensor(value) for name, value in initial().items()}, strict=False)
            return network

        def forward(self, network, features, context):
            return {"scores": network(features["x"])[:, 0]}

    return functools.partial(OnTorch, optimizer=functools.partial(torch.optim.Adam, lr=RATE))


BACK_ENDS = {"numpy": on_numpy, "torch": on_torch, "jax": on_jax}


class Dawdle(BaseMonitor):
    """Makes the steps outlast start-up and compilation, so that kills land among them."""

    def post_step(self, step, session):
        time.sleep(0.02)


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("estimator").setLevel(logging.INFO)
    config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=3, save_summary_steps=2)
    model = BACK_ENDS[sys.argv[1]]()(sys.argv[2], dropout=0.3, config=config)
    model.fit(X, Y, batch_size=8, max_steps=60, monitors=[ValidationMonitor(X, Y, every_n_steps=7), Dawdle()])
