import jax
import jax.numpy as jnp
from flax import nnx

from estimator.backends.jax import JaxEstimator

jax.config.update("jax_disable_most_optimizations", True)  # Compiling is nearly all of these tests' time.


class Regressor(JaxEstimator):
    def build(self, features, context):
        context.state.update(mean=jnp.zeros(3), mask=jnp.array([0.1, jnp.inf]))
        return {"w": jax.random.normal(context.rng, [3])}

    def forward(self, variables, features, context):
        x = features["x"]
        if context.training and not self.weight_column_name:
            context.state["mean"] = 0.9 * context.state["mean"] + 0.1 * x.mean(0)
        return {"scores": x @ variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class Layered(Regressor):
    def build(self, features, context):
        rngs = nnx.Rngs(context.rng)
        return nnx.Dict(norm=nnx.BatchNorm(3, rngs=rngs), dropout=nnx.Dropout(0.5, rngs=rngs))

    def forward(self, variables, features, context):
        context.log("mask", mask := variables.dropout(jnp.ones(33)))
        return {"scores": variables.norm(features["x"]) @ mask.reshape(3, -1).mean(1)}
