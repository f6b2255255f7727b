"""The 784-256-128-100-10 network in torch: as a module, and as a TorchEstimator."""

import itertools

from torch import nn
from torch.nn.functional import cross_entropy

from estimator.backends.torch import TorchEstimator

SIZES = (784, 256, 128, 100, 10)


def network():
    layers = [layer for shape in itertools.pairwise(SIZES) for layer in (nn.Linear(*shape), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Network(TorchEstimator):
    def build(self, features, context):
        return network()

    def forward(self, module, features, context):
        return {"logits": module(features["x"])}

    def loss(self, predictions, labels):
        return cross_entropy(predictions["logits"], labels, reduction="none")
