"""What a TorchEstimator does unasked with schedulers, modes, wrappers and optimizers that it cannot drive."""

from functools import partial

import numpy as np
import pytest

from estimator import optimizers
from estimator.errors import ConfigError
from monitors import ValidationMonitor
from tests.backends.test_torch import ROWS, Net, X, Y, assert_resumes_exactly, network, nn, torch
from tests.helpers import CONTINUE, At, weights_of

from safetensors.torch import save_file  # isort: skip
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper  # isort: skip
from torch.optim import SGD, lr_scheduler  # isort: skip


def warmed_up(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [3])]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


@pytest.mark.parametrize(
    ("scheduler", "name"),
    [
        (partial(lr_scheduler.StepLR, step_size=2), "StepLR"),
        (warmed_up, "MultiStepLR"),
        (partial(lr_scheduler.CosineAnnealingLR, T_max=2), "CosineAnnealingLR"),
    ],
)
def test_a_scheduler_that_is_usually_counted_in_epochs_needs_an_interval(tmp_path, scheduler, name):
    with pytest.raises(ConfigError, match=f"{name} is usually counted in epochs"):
        Net(tmp_path, scheduler=scheduler, scheduler_interval=None).fit(**ROWS, max_steps=8)
    assert Net(tmp_path, scheduler=scheduler, scheduler_interval="step").fit(**ROWS, max_steps=8).outcome.step == 8


def test_spelling_out_the_interval_that_a_run_has_is_no_edit(tmp_path):
    cosine = partial(lr_scheduler.CosineAnnealingLR, T_max=2)
    Net(tmp_path, scheduler=cosine, scheduler_interval=None).fit(**ROWS, max_steps=2)
    assert Net(tmp_path, scheduler=cosine, scheduler_interval="step").fit(**ROWS, max_steps=8).outcome.steps_run == 6


@pytest.mark.parametrize("monitors", [[], [ValidationMonitor(X, Y, name="other")]])
def test_a_plateau_scheduler_needs_a_validator(tmp_path, monitors):
    with pytest.raises(ConfigError, match="ReduceLROnPlateau follows"):
        Net(tmp_path, scheduler=lr_scheduler.ReduceLROnPlateau).fit(**ROWS, max_steps=2, monitors=monitors)


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()


def body():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


def with_head(part):
    return nn.Sequential(part, nn.BatchNorm1d(3), nn.Linear(3, 1))


def batches_seen(model):
    return [int(model.get_variable_value(f"{layer}.num_batches_tracked")) for layer in ("0.1", "1")]


@pytest.mark.parametrize(
    ("make", "stays"),
    [
        (lambda: with_head(body().eval()), True),
        (lambda: with_head(body().requires_grad_(False)), False),
        (lambda: with_head(body()).eval(), False),
        (lambda: with_head(body().requires_grad_(False)).eval(), True),
        (lambda: with_head(Pretrained.from_pretrained()), False),
        (lambda: with_head(Pretrained.from_pretrained().requires_grad_(False)), True),
    ],
)
def test_a_part_stays_in_eval_mode_unless_it_only_came_so_whatever_is_done_between_fits(tmp_path, make, stays):
    module = make()
    model = Net(tmp_path, lambda: module)
    for steps, between in enumerate([partial(model.evaluate, X, Y), model.get_module, module.eval, list], 1):
        model.fit(**ROWS, max_steps=2 * steps, monitors=[ValidationMonitor(X, Y, every_n_steps=1)])
        between()
    assert batches_seen(Net(tmp_path, lambda: module).fit(**ROWS, max_steps=10)) == [0 if stays else 10, 10]


def test_a_part_that_a_monitor_puts_in_train_mode_resumes_so(tmp_path):
    def train(max_steps):
        model = Net(tmp_path, lambda: with_head(body().eval()))
        return model.fit(**ROWS, max_steps=max_steps, monitors=[At(2, lambda *_: model.graph.variables[0].train())])

    train(4)
    assert batches_seen(train(6)) == [4, 6]


def in_part(wrap):
    module = network()
    module[1] = wrap(module[1])
    return module


COMPILE = partial(torch.compile, backend="eager")


@pytest.mark.parametrize(
    "make",
    [
        lambda: COMPILE(network()),
        lambda: in_part(COMPILE),
        lambda: COMPILE(nn.DataParallel(network())),
        lambda: in_part(checkpoint_wrapper),
    ],
)
def test_a_wrapped_module_is_saved_under_its_own_names(tmp_path, make):
    model = Net(tmp_path / "wrapped", make, ema_decay=0.1).fit(**ROWS, max_steps=2)
    plain = Net(tmp_path / "plain").fit(**ROWS, max_steps=2)
    assert model.get_variable_names() == plain.get_variable_names()
    np.testing.assert_allclose(model.get_variable_value("1.weight"), plain.get_variable_value("1.weight"))
    assert model.get_module().state_dict().keys() == network().state_dict().keys()


def test_a_module_that_was_compiled_outside_build_still_is_and_resumes(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def make(folder):
        torch.manual_seed(0)
        module = in_part(partial(torch.compile, backend=backend))
        return Net(folder, lambda: module)

    assert_resumes_exactly(tmp_path, make, stops=(3,))
    assert graphs


def test_a_warm_start_finds_weights_that_were_saved_through_a_wrapper(tmp_path):
    source = network()
    save_file(COMPILE(source).state_dict(), tmp_path / "old.safetensors")
    options = {"warm_start_from": tmp_path / "old.safetensors", "optimizer": partial(SGD, lr=0)}
    model = Net(tmp_path / "run", lambda: COMPILE(network()), **options).fit(**ROWS, max_steps=1)
    np.testing.assert_array_equal(model.get_variable_value("0.weight"), source[0].weight.detach())


def test_an_optimizer_keeps_its_state_when_activation_checkpointing_is_switched_on(tmp_path):
    Net(tmp_path / "edited").fit(**ROWS, max_steps=2)
    edited = Net(tmp_path / "edited", lambda: in_part(checkpoint_wrapper), config=CONTINUE).fit(**ROWS, max_steps=4)
    plain = Net(tmp_path / "plain").fit(**ROWS, max_steps=4)
    np.testing.assert_allclose(edited.get_variable_value("1.weight"), plain.get_variable_value("1.weight"))


def test_an_initialisation_that_the_meta_device_would_lose_is_refused(tmp_path):
    def make():
        with torch.device("meta"):
            module = network()
        nn.init.normal_(module[3].weight, std=0.02)
        return module

    with pytest.raises(ConfigError, match=r"build left '3\.weight' on the meta device"):
        Net(tmp_path, make).fit(**ROWS, max_steps=1)


class TwoPasses(SGD):
    def first_step(self):
        pass


class TwoPassesInStep(TwoPasses):
    def step(self, closure):
        self.first_step()
        super().step(closure)


class WantsLoss(SGD):
    def step(self, loss):
        pass


class HasNoStep(SGD):
    def step(self, closure=None):
        raise NotImplementedError


class SecondOrder(SGD):
    def step(self, closure=None):
        weight = self.param_groups[0]["params"][0]
        torch.autograd.grad(weight.grad.sum(), weight)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (TwoPasses, r"TwoPasses needs its first_step\(\)"),
        (WantsLoss, "WantsLoss needs 'loss'"),
        (HasNoStep, r"HasNoStep refuses step\(\)"),
        (SecondOrder, "SecondOrder needs .*create_graph"),
        (optimizers.Adam(), r"estimator\..*Adam, which is not for torch"),
    ],
)
def test_an_optimizer_that_cannot_be_driven_is_refused_by_name(tmp_path, optimizer, message):
    with pytest.raises(ConfigError, match=message):
        Net(tmp_path, optimizer=optimizer).fit(**ROWS, max_steps=1)


def test_an_optimizer_of_optax_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"optax.*not for torch"):
        Net(tmp_path, optimizer=pytest.importorskip("optax").adam(0.1)).fit(**ROWS, max_steps=1)


def test_an_optimizer_that_makes_its_extra_calls_itself_is_driven(tmp_path):
    def weights(optimizer):
        return weights_of(
            Net(tmp_path / optimizer.__name__, lambda: nn.Linear(3, 1), optimizer=optimizer).fit(**ROWS, max_steps=2)
        )

    assert weights(TwoPassesInStep) == weights(SGD)
