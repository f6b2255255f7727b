"""A torch run is the same each time, whichever kernels it needs."""

import os
import shutil

import numpy as np
import pytest

from estimator import RunConfig
from tests.helpers import make_rows, weights_of

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from estimator.backends.torch import TorchEstimator, determinism  # noqa: E402

X, Y = make_rows(250)
SEEDED = RunConfig(tf_random_seed=1)


class Net(TorchEstimator):
    def build(self, features, context):
        return nn.Sequential(nn.Linear(3, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def flags():
    mode = torch.get_deterministic_debug_mode()
    fills = torch.utils.deterministic.fill_uninitialized_memory
    return mode, fills, torch.backends.cudnn.benchmark, os.environ.get("CUBLAS_WORKSPACE_CONFIG")


def test_a_model_that_indexes_a_parameter_gives_the_same_weights_twice():
    class Lookup(Net):
        def build(self, features, context):
            return nn.ParameterDict({"table": nn.Parameter(torch.randn(5, 32))})

        def forward(self, module, features, context):
            return {"scores": module["table"][features["x"]].tanh().mean((1, 2))}

    ids = np.random.default_rng(0).integers(0, 5, (250, 128))
    one, other = (Lookup(config=SEEDED.replace(num_cores=2)).fit(ids, Y, max_steps=20) for _ in range(2))

    assert weights_of(one) == weights_of(other)


@pytest.mark.parametrize(("deterministic", "during"), [(None, (1, False, False, ":4096:8")), (False, None)])
def test_the_flags_are_on_only_while_the_model_runs(monkeypatch, deterministic, during):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    before = flags()
    seen = set()

    class Probe(Net):
        def forward(self, module, features, context):
            seen.add(flags())
            return super().forward(module, features, context)

    model = Probe(config=RunConfig(deterministic=deterministic)).fit(X, Y, max_steps=1)
    model.evaluate(X, Y)
    next(model.predict(X))

    assert seen == {during or before} and flags() == before


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_operation_with_no_deterministic_form_is_named_once_and_the_run_goes_on(caplog):
    class Putting(Net):
        def forward(self, module, features, context):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            return super().forward(module, features, context)

    assert Putting().fit(X, Y, max_steps=3).outcome.step == 3
    assert caplog.text.count("Torch does not compute put_ deterministically") == 1


def test_fused_attention_alone_is_strict_in_the_backward_pass():
    modes = []
    x = torch.randn(1, 1, 4, 8, requires_grad=True)
    attended = nn.functional.scaled_dot_product_attention(x, x, x)
    loss = attended.sum()

    with determinism.kernels:
        determinism.make_attention_strict(loss)
        attended.grad_fn.register_prehook(lambda _: modes.append(torch.get_deterministic_debug_mode()))
        x.register_hook(lambda _: modes.append(torch.get_deterministic_debug_mode()))
        loss.backward()

    assert modes == [2, 1]


def test_other_kernels_on_a_resume_draw_a_notice(tmp_path, caplog):
    Net(tmp_path).fit(X, Y, max_steps=1)
    torch.set_float32_matmul_precision("high")
    try:
        Net(tmp_path, RunConfig(deterministic=False)).fit(X, Y, max_steps=2)
    finally:
        torch.set_float32_matmul_precision("highest")

    assert "The kernels changed, with deterministic: True -> False. Training goes on" in caplog.text
    assert "The kernels changed, with tf32 in matmul: False -> True" in caplog.text


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler.")
def test_a_compiled_model_resumes_exactly_when_an_epoch_ends_in_a_short_batch(tmp_path):
    def fit(folder, max_steps):
        torch.compiler.reset()  # As in a new process.
        return Net(tmp_path / folder, SEEDED, compile=True).fit(X, Y, batch_size=48, max_steps=max_steps)

    fit("broken", 8)

    assert weights_of(fit("broken", 14)) == weights_of(fit("unbroken", 14))
