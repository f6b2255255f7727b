"""A 784-256-128-100-10 network with Adam and batches of 128, through the public `fit`, beside its peers.

Each contestant runs in a process of its own, with its default threads, on random data of Fashion-MNIST's size. Speed is
measured over the epochs after the first, which pays for compiling; the whole process is timed over two epochs.
"""

import itertools
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np
from common import in_turns, ratio, report

WIDTHS, BATCH, STEPS = [784, 256, 128, 100, 10], 128, 468
LAYERS = list(itertools.pairwise(WIDTHS))
ROWS = BATCH * STEPS
RNG = np.random.default_rng(0)


def shuffled_batches():
    return RNG.permutation(ROWS).reshape(STEPS, BATCH)


def ours(x, y, epochs, tick):
    from estimator import DNNClassifier, feature_column, optimizers
    from monitors import EveryN

    class Tick(EveryN):
        def every_n_step_end(self, step, output):
            tick()

    with tempfile.TemporaryDirectory() as folder:
        columns = [feature_column.numeric_column("x", shape=[784], standardize=False)]
        model = DNNClassifier(WIDTHS[1:-1], columns, folder, n_classes=10, optimizer=optimizers.Adam())
        model.fit(x, y, batch_size=BATCH, num_epochs=epochs, monitors=[Tick(STEPS, first_n_steps=0)])


def with_jax(x, y, epochs, tick):
    import jax
    import optax

    def loss(layers, x, y):
        for weights, biases in layers[:-1]:
            x = jax.nn.relu(x @ weights + biases)
        return optax.softmax_cross_entropy_with_integer_labels(x @ layers[-1][0] + layers[-1][1], y).mean()

    def update(layers, state, x, y):
        updates, state = optimizer.update(jax.grad(loss)(layers, x, y), state)
        return optax.apply_updates(layers, updates), state

    layers = [(np.float32(RNG.normal(0, n**-0.5, (n, m))), np.zeros(m, np.float32)) for n, m in LAYERS]
    optimizer, step = optax.adam(1e-3), jax.jit(update, donate_argnums=(0, 1))
    layers = jax.device_put(layers)
    state = optimizer.init(layers)
    for _ in range(epochs):
        for rows in shuffled_batches():
            layers, state = step(layers, state, x[rows], y[rows])
        jax.block_until_ready(layers)
        tick()


def with_keras(x, y, epochs, tick):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    model = keras.Sequential([keras.layers.Dense(m, None if m == 10 else "relu") for _, m in LAYERS])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: tick())
    model.fit(x, y, batch_size=BATCH, epochs=epochs, verbose=0, callbacks=[callback])


def with_lightning(x, y, epochs, tick):
    import lightning
    import torch

    class Network(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = [part for shape in LAYERS for part in (torch.nn.Linear(*shape), torch.nn.ReLU())]
            self.layers = torch.nn.Sequential(*layers[:-1])

        def training_step(self, batch, index):
            return torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_epoch_end(self):
            tick()

    class Batches:  # Whole batches at once, which is faster than a DataLoader's row by row.
        def __iter__(self):
            return ((torch.from_numpy(x[rows]), torch.from_numpy(y[rows])) for rows in shuffled_batches())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(max_epochs=epochs, **quiet).fit(Network(), Batches())


def with_sklearn(x, y, epochs, tick):
    from sklearn.neural_network import MLPClassifier

    model = MLPClassifier(WIDTHS[1:-1], batch_size=BATCH, alpha=0)
    for _ in range(epochs):
        model.partial_fit(x, y, classes=range(10))
        tick()


def products(x, y, epochs, tick):
    """The three matrix products of each layer, and nothing else."""
    layers = [[RNG.random(shape, np.float32) for shape in [(BATCH, n), (n, m), (BATCH, m)] * 2] for n, m in LAYERS]
    for _ in range(epochs):
        for _ in range(STEPS):
            for index, (inputs, weights, delta, delta_below, gradient, output) in enumerate(layers):
                np.matmul(inputs, weights, out=output)
                np.matmul(inputs.T, delta, out=gradient)
                if index:
                    np.matmul(delta, weights.T, out=delta_below)
        tick()


CONTESTANTS = {
    "estimator": ours,
    "JAX with optax": with_jax,
    "Keras on JAX": with_keras,
    "Lightning": with_lightning,
    "scikit-learn": with_sklearn,
    "matrix products alone": products,
}


def train(name, epochs):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    x = RNG.random((ROWS, 784), np.float32)
    y = ((x - 0.5) @ RNG.standard_normal((784, 10), np.float32)).argmax(axis=1)
    ticks = []
    CONTESTANTS[name](x, y, epochs, lambda: ticks.append(time.perf_counter()))
    print(ROWS * (epochs - 1) / (ticks[-1] - ticks[0]))


def in_child(name, epochs):
    start = time.perf_counter()
    speed = float(subprocess.check_output([sys.executable, __file__, name, str(epochs)]))
    return speed, time.perf_counter() - start


if __name__ == "__main__" and sys.argv[1:]:
    train(sys.argv[1], int(sys.argv[2]))
elif __name__ == "__main__":
    speed = in_turns({name: lambda name=name: in_child(name, 3)[0] for name in CONTESTANTS}, rounds=3)
    report("Training speed", "examples a second", speed)
    ratio("estimator / JAX", speed["estimator"] / speed["JAX with optax"])
    ratio("estimator / Lightning", speed["estimator"] / speed["Lightning"], at_least=2.5)
    whole = in_turns({name: lambda name=name: in_child(name, 2)[1] for name in ("estimator", "JAX with optax")}, 3)
    report("Two epochs, whole process", "s", whole)
    ratio("estimator / JAX", whole["estimator"] / whole["JAX with optax"])
