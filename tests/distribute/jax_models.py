import jax
import jax.numpy as jnp
from flax import nnx

from estimator.backends.jax import JaxEstimator


class Regressor(JaxEstimator):
    def build(self, features, context):
        context.state.update(mean=jnp.zeros(3), mask=jnp.array([0.1, jnp.inf]))
        return {"w": jax.random.normal(context.rng, [3])}

    def forward(self, variables, features, context):
        x = features["x"]
        if context.training and not self.weight_column_name:
            context.state["mean"] = 0.9 * context.state["mean"] + 0.1 * x.mean(0)
        if context.training and "dropout" in self.params:
            x = x * jax.random.bernoulli(context.rng, 1 - self.params["dropout"], x.shape)
        return {"scores": x @ variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class Layered(Regressor):
    def build(self, features, context):
        rngs = nnx.Rngs(context.rng)
        return nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(3, 1, rngs=rngs))

    def forward(self, variables, features, context):
        context.log("mask", variables.layers[1](jnp.ones(32)))
        return {"scores": variables(features["x"])[:, 0]}
