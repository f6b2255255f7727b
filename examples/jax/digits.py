"""A Flax network with batch norm and dropout, for handwritten digits: estimator train examples/jax/digits.yaml"""

import numpy as np
import optax
from flax import nnx

from estimator.backends.jax import JaxEstimator


class Network(nnx.Module):
    """An ordinary Flax module, which knows nothing of the estimator."""

    def __init__(self, channels, dropout, rngs):
        self.first = nnx.Conv(1, channels, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(channels, momentum=0.9, rngs=rngs)
        self.second = nnx.Conv(channels, 2 * channels, (3, 3), strides=2, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 2 * channels, 10, rngs=rngs)

    def __call__(self, images):
        hidden = nnx.relu(self.second(nnx.relu(self.norm(self.first(images)))))
        return self.head(self.dropout(hidden.reshape(len(images), -1)))


class Digits(JaxEstimator):
    def __init__(self, channels: int = 16, dropout: float = 0.3, **options):
        super().__init__(**options)
        self.channels, self.dropout = channels, dropout

    def transform(self, features, labels):
        pixels = np.stack([features[f"pixel_{index}"] for index in range(64)], axis=1, dtype=np.float32)
        return {"images": pixels.reshape(-1, 8, 8, 1) / 16}, labels

    def build(self, features, context):
        return Network(self.channels, self.dropout, nnx.Rngs(context.rng))

    def forward(self, network, features, context):
        if not context.training:
            network.eval()
        logits = network(features["images"])
        return {"logits": logits, "classes": logits.argmax(axis=1)}

    def loss(self, predictions, labels):
        return optax.softmax_cross_entropy_with_integer_labels(predictions["logits"], labels)

    def default_metrics(self):
        return ["accuracy"]
