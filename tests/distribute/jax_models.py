import jax
import jax.numpy as jnp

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
