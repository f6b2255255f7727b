"""A JAX model with a nested pytree, dropout, state that is not trained, and an optax schedule."""

import jax
import jax.numpy as jnp
import optax
import pandas as pd

from estimator import RunConfig
from estimator.backends.jax import JaxEstimator


class Regressor(JaxEstimator):
    def build(self, features, context):
        context.state["mean"] = jnp.zeros(2)
        return {"out": {"w": jax.random.normal(context.rng, (2,)), "b": jnp.zeros(1)}}

    def forward(self, variables, features, context):
        x = features["x"] - context.state["mean"]
        if context.training:
            context.state["mean"] = 0.9 * context.state["mean"] + 0.1 * features["x"].mean(axis=0)
            x = x * jax.random.bernoulli(context.rng, 0.9, x.shape)
        return {"scores": x @ variables["out"]["w"] + variables["out"]["b"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def read(path):
    table = pd.read_csv(path)
    return table[["a", "b"]].to_numpy("float32", copy=True), table["amount"].to_numpy("float32", copy=True)


x, y = read("train.csv")
x_test, y_test = read("test.csv")

config = RunConfig(tf_random_seed=3, save_checkpoints_steps=10)
model = Regressor("run", config, optimizer=optax.adam(optax.cosine_decay_schedule(0.1, 40)))

if __name__ == "__main__":
    model.fit(x, y, batch_size=16, max_steps=30)
    model.export("export")
