"""JaxEstimator beside a hand-written jitted loop, on a 784-256-128-100-10 network with Adam.

Both shuffle, slice their batches from NumPy arrays and donate their buffers. The clock starts after compilation.
The estimator runs with its default monitors, so it also checks every step's loss and gradients.
"""

import functools
import itertools
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import in_turns, ratio, report
from stopwatch import Stopwatch

from estimator import RunConfig
from estimator.backends.jax import JaxEstimator

SIZES, BATCH, WARM_UP, STEPS = (784, 256, 128, 100, 10), 128, 50, 600

rng = np.random.default_rng(0)
X, Y = rng.random((200 * BATCH, SIZES[0]), np.float32), rng.integers(10, size=200 * BATCH, dtype=np.int32)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def initial(key):
    keys = jax.random.split(key, len(SIZES) - 1)
    return [
        {"w": jax.random.normal(key, shape) * (2 / shape[0]) ** 0.5, "b": jnp.zeros(shape[1])}
        for key, shape in zip(keys, itertools.pairwise(SIZES), strict=True)
    ]


def logits(layers, x):
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def by_hand():
    optimizer, layers = optax.adam(1e-3), initial(jax.random.key(0))
    state = optimizer.init(layers)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(layers, state, x, y):
        loss, gradients = jax.value_and_grad(lambda layers: cross_entropy(logits(layers, x), y).mean())(layers)
        updates, state = optimizer.update(gradients, state, layers)
        return optax.apply_updates(layers, updates), state, loss

    batches = (rows for _ in itertools.count() for rows in rng.permutation(len(X)).reshape(-1, BATCH))
    for count in (WARM_UP, STEPS):
        start = time.perf_counter()
        for rows in itertools.islice(batches, count):
            layers, state, loss = step(layers, state, X[rows], Y[rows])
        loss.block_until_ready()
    return STEPS * BATCH / (time.perf_counter() - start)


class Network(JaxEstimator):
    def build(self, features, context):
        return initial(context.rng)

    def forward(self, layers, features, context):
        return {"logits": logits(layers, features["x"])}

    def loss(self, predictions, labels):
        return cross_entropy(predictions["logits"], labels)


def with_estimator():
    stopwatch = Stopwatch(WARM_UP, STEPS)
    with tempfile.TemporaryDirectory() as folder:
        model = Network(folder, RunConfig(tf_random_seed=0), optimizer=optax.adam(1e-3))
        model.fit(x=X, y=Y, batch_size=BATCH, max_steps=WARM_UP + STEPS, monitors=[stopwatch])
    return BATCH * stopwatch.steps_per_second()


if __name__ == "__main__":
    results = in_turns({"hand-written JAX": by_hand, "JaxEstimator": with_estimator})
    report(f"Training on the {jax.default_backend()}, {BATCH} examples a batch", "examples/s", results)
    ratio("JaxEstimator / hand-written", results["JaxEstimator"] / results["hand-written JAX"], at_least=0.95)
