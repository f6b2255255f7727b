"""A JAX run is the same each time, and jit never goes on with a value that has changed."""

import functools
import os
import types

import numpy as np
import pytest

from estimator import RunConfig, StandardInputStep
from tests.helpers import At, Losses, make_rows, weights_of

jax = pytest.importorskip("jax")

import optax  # noqa: E402

from estimator.backends.jax import JaxEstimator  # noqa: E402

X, Y = make_rows()
SEEDED = RunConfig(tf_random_seed=1)
SCALE = 1.0


class Line(JaxEstimator):
    def build(self, features, context):
        return {"w": np.ones(3, np.float32)}

    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class Scaled(Line):
    scale = 1.0

    def __init__(self):
        super().__init__(params={"scale": 1.0}, optimizer=optax.sgd(0.0))
        self.options = types.SimpleNamespace(scales=np.ones(2))

    @property
    def product(self):
        return self.scale * self.params["scale"] * self.options.scales[1] * SCALE

    @functools.partial(jax.jit, static_argnums=0)
    def scaled(self, value):
        return value * self.product

    def loss(self, predictions, labels):
        return self.scaled(super().loss(predictions, labels))


@pytest.mark.parametrize("place", ["attribute", "params", "array", "global"])
def test_a_value_that_changes_during_training_takes_effect_at_the_next_step(place, monkeypatch):
    model = Scaled()
    losses = Losses()
    changes = {
        "attribute": lambda: setattr(model, "scale", 2.0),
        "params": lambda: model.params.update(scale=2.0),
        "array": lambda: model.options.scales.fill(2),
        "global": lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
    }

    model.fit(X, Y, max_steps=2, monitors=[losses, At(1, changes[place])])

    assert losses.by_step[2] == pytest.approx(2 * losses.by_step[1])


def test_a_value_that_changes_between_predictions_takes_effect():
    class Tempered(Line):
        temperature = 1.0

        def forward(self, variables, features, context):
            return {"scores": features["x"] @ variables["w"] / self.temperature}

    model = Tempered().fit(X, Y, max_steps=1)
    before = next(model.predict(X))["scores"]
    model.temperature = 2.0

    assert next(model.predict(X))["scores"] == before / 2


def test_a_function_that_a_step_has_jitted_sees_the_change_too():
    class OwnStep(StandardInputStep):
        def __init__(self, dataset_fn, distribution):
            super().__init__(dataset_fn, distribution)
            self.compute = jax.jit(lambda: model.scale)

        def __call__(self, requests=()):
            self.next_batch()
            return {"loss": float(self.compute())}

    class Own(Line):
        scale = 1.0

        def make_step(self, dataset_fn, distribution):
            return OwnStep(dataset_fn, distribution)

    model = Own()
    losses = Losses()
    model.fit(X, Y, max_steps=2, monitors=[losses, At(1, lambda: setattr(model, "scale", 2.0))])

    assert losses.by_step == {1: 1, 2: 2}


def test_draws_in_build_in_a_trace_and_in_a_dataloader_resume_exactly(tmp_path):
    data = pytest.importorskip("torch.utils.data")

    class Drawing(Line):
        def build(self, features, context):
            return {"w": np.random.randn(3)}

        def forward(self, variables, features, context):
            return {"scores": features["x"] @ variables["w"] + np.random.randn()}

    def fit(folder, max_steps):
        loader = data.DataLoader(list(zip(X, Y, strict=True)), batch_size=8, shuffle=True)
        return Drawing(tmp_path / folder, SEEDED).fit(loader, max_steps=max_steps)

    fit("broken", 7)

    assert weights_of(fit("broken", 12)) == weights_of(fit("unbroken", 12))


def test_xlas_flag_is_set_while_the_model_runs(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    seen = []

    Line().fit(X, Y, max_steps=1, monitors=[At(1, lambda: seen.append(os.environ["XLA_FLAGS"]))])

    assert seen == ["--xla_cpu_enable_fast_math=false --xla_gpu_deterministic_ops=true"]
    assert os.environ["XLA_FLAGS"] == "--xla_cpu_enable_fast_math=false"
