"""`get_module` gives a JAX model's pytree, with the weights and the mode that `evaluate` would use."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")
eqx = pytest.importorskip("equinox")
nnx = pytest.importorskip("flax.nnx")

from estimator import RunConfig  # noqa: E402
from estimator.backends.jax import JaxEstimator  # noqa: E402
from estimator.errors import NotFittedError  # noqa: E402
from monitors import ValidationMonitor  # noqa: E402
from tests.helpers import At, make_rows  # noqa: E402

X, Y = (each.astype(np.float32) for each in make_rows(8))
CONFIG = RunConfig(tf_random_seed=1)


class Plain(JaxEstimator):
    def build(self, features, context):
        return {"w": jax.random.normal(context.rng, features["x"].shape[1:])}

    def scores(self, module, x, key=None):
        return x @ module["w"]

    def forward(self, module, features, context):
        return {"scores": self.scores(module, features["x"], context.rng)}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class OnEquinox(Plain):
    def build(self, features, context):
        return eqx.nn.Sequential([eqx.nn.Dropout(0.5), eqx.nn.Linear(3, "scalar", key=context.rng)])

    def scores(self, module, x, key=None):
        return jax.vmap(lambda row: module(row, key=key))(x)


class OnNnx(Plain):
    def build(self, features, context):
        rngs = nnx.Rngs(context.rng)
        return nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(3, 1, rngs=rngs))

    def scores(self, module, x, key=None):
        return module(x)[:, 0]


def predicted(model, **options):
    return [row["scores"] for row in model.predict(X, **options)]


@pytest.mark.parametrize("kind", [Plain, OnEquinox, OnNnx])
def test_the_module_predicts_as_the_estimator_does_with_the_average_and_no_dropout(tmp_path, kind):
    kind(tmp_path, CONFIG, ema_decay=0.9).fit(X, Y, max_steps=4)
    model = kind(tmp_path, CONFIG, ema_decay=0.9)

    np.testing.assert_allclose(model.scores(model.get_module(), X), predicted(model), atol=1e-5)


def test_the_module_has_the_best_weights_unless_others_are_asked_for(tmp_path):
    validation = ValidationMonitor(X, -Y, every_n_steps=1, early_stopping_rounds=100)
    model = Plain(tmp_path, CONFIG).fit(X, Y, max_steps=4, monitors=[validation])
    best, latest = (model.get_module(which)["w"] for which in (None, "latest"))

    assert (best != latest).all()
    np.testing.assert_allclose(X @ best, predicted(model), atol=1e-5)
    np.testing.assert_allclose(X @ latest, predicted(model, checkpoint_path="latest"), atol=1e-5)


def test_a_module_that_is_taken_during_fit_keeps_that_steps_weights(tmp_path):
    taken = []
    model = Plain(tmp_path / "long", CONFIG, ema_decay=0.9)
    with pytest.raises(NotFittedError):
        model.get_module()
    model.fit(X, Y, max_steps=4, monitors=[At(2, lambda: taken.append(model.get_module()))])
    short = Plain(tmp_path / "short", CONFIG, ema_decay=0.9).fit(X, Y, max_steps=2)

    np.testing.assert_array_equal(taken[0]["w"], short.get_module()["w"])
