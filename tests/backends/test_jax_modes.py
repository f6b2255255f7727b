import numpy as np
import pytest

nnx = pytest.importorskip("flax.nnx")

from estimator.backends.jax import JaxEstimator  # noqa: E402


def test_an_nnx_part_that_build_left_in_eval_mode_keeps_its_statistics(tmp_path):
    class Normalized(JaxEstimator):
        def build(self, features, context):
            rngs = nnx.Rngs(context.rng)
            module = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
            module.layers[0].eval()
            return module

        def forward(self, module, features, context):
            return {"scores": module(features["x"])[:, 0]}

        def loss(self, predictions, labels):
            return (predictions["scores"] - labels) ** 2

    x = np.random.default_rng(0).normal(5, size=(16, 3)).astype(np.float32)
    model = Normalized(tmp_path).fit(x, x[:, 0], max_steps=3)
    assert not model.get_variable_value("layers/0/mean").any()
    assert model.get_variable_value("layers/1/mean").min() > 0.1
