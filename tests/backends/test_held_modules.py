"""After any `fit`, a module that the user holds has the trained weights."""

import numpy as np
import pytest

from estimator import RunConfig
from monitors import EarlyStopping, ValidationMonitor
from tests.helpers import files_in

torch = pytest.importorskip("torch")

from estimator.backends.torch import TorchEstimator  # noqa: E402

X = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)
Y = np.abs(X).sum(axis=1)
SEEDED = RunConfig(tf_random_seed=1)


class Squared:
    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def given(module, base=TorchEstimator):
    class Given(Squared, base):
        def build(self, features, context):
            return module

    return Given


def new_module():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1)


@pytest.mark.parametrize("limit", ["max_steps", "num_epochs", "early stopping", "phases"])
def test_a_finished_script_leaves_the_trained_weights_in_its_module_again(tmp_path, limit):
    def script():
        module = new_module()
        kind = given(module)
        if limit == "phases":
            config = SEEDED.replace(on_change="continue")
            kind(tmp_path, config).fit(X, Y, max_steps=5)
            kind(tmp_path, config, gradient_clip_norm=1).fit(X, Y, max_steps=10)
        elif limit == "early stopping":
            monitors = [ValidationMonitor(X, -Y, every_n_steps=5), EarlyStopping(patience=1)]
            kind(tmp_path, SEEDED).fit(X, Y, max_steps=100, monitors=monitors)
        else:
            kind(tmp_path, SEEDED).fit(X, Y, **{limit: 10})
        return module.weight.tolist()

    first = script()
    files = files_in(tmp_path)
    assert script() == first != new_module().weight.tolist()
    assert files_in(tmp_path) == files


def test_a_module_that_build_keeps_is_there_after_a_fit_with_nothing_to_train(tmp_path):
    class Keeping(Squared, TorchEstimator):
        def build(self, features, context):
            self.net = torch.nn.Linear(features["x"].shape[1], 1)
            return self.net

    first, second = (Keeping(tmp_path, SEEDED).fit(X, Y, max_steps=5) for _ in range(2))
    assert second.outcome.steps_run == 0
    assert second.net.weight.tolist() == first.net.weight.tolist()


def test_a_flax_module_gets_the_trained_weights_and_still_starts_another_run_afresh(tmp_path):
    nnx = pytest.importorskip("flax.nnx")
    from estimator.backends.jax import JaxEstimator

    def trained(module, folder):
        model = given(module, JaxEstimator)(tmp_path / folder, SEEDED).fit(X, Y, max_steps=5)
        assert module.kernel[...].tolist() == model.get_variable_value("kernel").tolist()
        return module.kernel[...].tolist()

    used, new, untouched = (nnx.Linear(3, 1, rngs=nnx.Rngs(0)) for _ in range(3))
    first = trained(used, "run")
    assert trained(new, "run") == trained(used, "other") == first != untouched.kernel[...].tolist()
