"""Training that changes nothing is named, on every back end."""

import logging
from functools import partial

import numpy as np
import pytest

from estimator import Estimator, optimizers, schedules
from tests.helpers import make_rows

X, Y = make_rows()


class Line:
    """Has a variable that the loss never depends on, and one that it depends on only once another has moved."""

    def build(self, features, context):
        return {"w": np.zeros(3, np.float32), "scale": np.ones((), np.float32), "spare": np.ones(2, np.float32)}

    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"] * variables["scale"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def on_numpy(folder):
    class Model(Line, Estimator):
        pass

    return Model(folder, optimizer=optimizers.SGD(schedules.Cosine(0.01, steps=5)))


def on_jax(folder):
    optax = pytest.importorskip("optax")
    from estimator.backends.jax import JaxEstimator

    class Model(Line, JaxEstimator):
        pass

    return Model(folder, optimizer=optax.sgd(optax.cosine_decay_schedule(0.01, 5)))


def on_torch(folder):
    torch = pytest.importorskip("torch")
    from estimator.backends.torch import TorchEstimator

    class Model(Line, TorchEstimator):
        def build(self, features, context):
            return torch.nn.ParameterDict({k: torch.tensor(v) for k, v in super().build(features, context).items()})

    return Model(folder, scheduler=partial(torch.optim.lr_scheduler.PolynomialLR, total_iters=5))


def warnings_of(caplog, model, max_steps, phrase):
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        model.fit(X, Y, batch_size=8, max_steps=max_steps)
    return [message for message in caplog.messages if phrase in message]


@pytest.mark.parametrize("make", [on_numpy, on_jax, on_torch])
def test_steps_at_a_rate_of_zero_are_named(tmp_path, caplog, make):
    assert not warnings_of(caplog, make(tmp_path / "raised"), 6, "rate is 0")
    assert len(warnings_of(caplog, make(tmp_path / "raised"), 20, "rate is 0 at step 8")) == 1
    assert len(warnings_of(caplog, make(tmp_path / "long"), 20, "rate is 0 at step 20")) == 1


@pytest.mark.parametrize("make", [on_numpy, on_jax, on_torch])
@pytest.mark.parametrize(("max_steps", "last"), [(4, 4), (110, 100)])
def test_a_variable_that_gets_no_gradient_is_named(tmp_path, caplog, make, max_steps, last):
    [message] = warnings_of(caplog, make(tmp_path), max_steps, "no gradient")
    assert f"Steps 1 to {last} gave no gradient to 'spare', so" in message
