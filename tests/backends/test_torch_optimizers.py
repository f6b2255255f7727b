"""Any optimizer that follows torch's conventions trains, resumes exactly, and is evaluated and exported rightly."""

from functools import partial

import numpy as np
import pytest

from estimator import load_export
from estimator.errors import ConfigError
from monitors import ValidationMonitor
from tests.backends.test_torch import ROWS, Net, Seen, X, Y, assert_resumes_exactly, line, nn, torch
from tests.helpers import CONTINUE, At, weights_of

schedulefree = pytest.importorskip("schedulefree")

from torch.optim import SGD, Adam, AdamW, Muon, SparseAdam, lr_scheduler  # noqa: E402

HALVING = partial(lr_scheduler.ExponentialLR, gamma=0.5)


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def by_hand(module, optimizers, steps, clip=None):
    def closure():
        module.zero_grad()
        loss = ((module(torch.tensor(X).float())[:, 0] - torch.tensor(Y).float()) ** 2).mean()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        return loss

    for _ in range(steps):
        closure()
        for optimizer in optimizers:
            optimizer.step(closure if isinstance(optimizer, Sharpness) else None)


def assert_same_weights(model, module):
    for name, tensor in module.state_dict().items():
        np.testing.assert_allclose(model.get_variable_value(name), tensor, atol=1e-5)


class Sharpness(torch.optim.Optimizer):
    """Sharpness-aware minimisation, which wraps another optimizer and only says in `step` that it needs a closure."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = SGD(self.param_groups, lr=0.05, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        shifts = {each: 0.05 * each.grad for each in self.param_groups[0]["params"]}
        for parameter, shift in shifts.items():
            parameter += shift
        torch.enable_grad()(closure)()
        for parameter, shift in shifts.items():
            parameter -= shift
        self.base.step()


def muon_and_adamw(parameters):
    parameters = list(parameters)
    return [
        Muon([p for p in parameters if p.ndim == 2], lr=0.02),
        AdamW([p for p in parameters if p.ndim < 2], lr=0.01),
    ]


class Bag(nn.Module):
    def __init__(self, sparse=True):
        super().__init__()
        self.table, self.out = nn.Embedding(9, 2, sparse=sparse), nn.Linear(2, 1)

    def forward(self, x):
        return self.out(self.table(x.abs().long()).sum(1))


def sparse_and_dense(parameters):
    table, *rest = parameters
    return SparseAdam([table]), Adam(rest)


SCHEDULE_FREE = {
    "AdamW": partial(schedulefree.AdamWScheduleFree, lr=0.1, warmup_steps=3),
    "SGD": partial(schedulefree.SGDScheduleFree, lr=0.05),
    "wrapper": lambda parameters: schedulefree.ScheduleFreeWrapper(SGD(parameters, lr=0.05)),
}
SETUPS = {name: {"optimizer": make} for name, make in SCHEDULE_FREE.items()} | {
    "closure argument": {"optimizer": partial(schedulefree.AdamWScheduleFreeClosure, lr=0.1)},
    "wrapper with a closure": {"optimizer": Sharpness, "gradient_clip_norm": 1.0},
    "list": {"optimizer": muon_and_adamw, "scheduler": [HALVING, None], "gradient_clip_norm": 1.0},
    "list with loss scaling": {"optimizer": muon_and_adamw, "scheduler": HALVING, "autocast": "float16"},
    "sparse and dense": {"make": Bag, "optimizer": sparse_and_dense, "gradient_clip_norm": 0.1, "accumulate_steps": 2},
    "by epoch": {"scheduler": HALVING, "scheduler_interval": "epoch"},
}


@pytest.mark.parametrize("options", SETUPS.values(), ids=SETUPS)
def test_a_run_resumes_exactly(tmp_path, options):
    assert_resumes_exactly(tmp_path, partial(Net, **options), stops=(3, 10))


@pytest.mark.parametrize("make", [muon_and_adamw, lambda parameters: [Sharpness(parameters)]])
def test_training_equals_a_hand_written_loop(tmp_path, make):
    by_hand(module := two_layers(), make(module.parameters()), 5, clip=1.0)

    assert_same_weights(Net(tmp_path, two_layers, optimizer=make, gradient_clip_norm=1.0).fit(X, Y, steps=5), module)


@pytest.mark.parametrize("make", SCHEDULE_FREE.values(), ids=SCHEDULE_FREE)
def test_a_schedule_free_optimizer_is_in_eval_mode_wherever_weights_are_used(tmp_path, make):
    optimizer = make((module := two_layers()).parameters())
    optimizer.train()
    by_hand(module, [optimizer], 6)
    optimizer.eval()
    expected = module(torch.tensor(X).float())[:, 0].detach().numpy()

    kept, losses = two_layers(), []
    model = Net(tmp_path / "run", lambda: kept, optimizer=make(kept.parameters()))
    model.fit(X, Y, max_steps=2, monitors=[ValidationMonitor(X, Y, every_n_steps=1)])
    model.fit(X, Y, max_steps=6, monitors=[At(6, lambda: losses.append(model.evaluate(X, Y)["loss"]))])
    export = load_export(model.export(tmp_path / "export"), model=Net(tmp_path / "other", two_layers))

    assert_same_weights(model, module)
    assert_same_weights(model, kept)
    assert losses == [model.evaluate(X, Y)["loss"]] == [pytest.approx(np.mean((expected - Y) ** 2), rel=1e-4)]
    np.testing.assert_allclose([row["scores"] for row in export.predict(X)], expected, atol=1e-5)
    assert weights_of(model) == weights_of(Net(tmp_path / "plain", two_layers, optimizer=make).fit(X, Y, max_steps=6))


def test_sparse_gradients_are_clipped_like_dense_ones(tmp_path):
    options = {"optimizer": partial(SGD, lr=0.5), "gradient_clip_norm": 0.1}
    dense = Net(tmp_path / "dense", partial(Bag, sparse=False), **options).fit(**ROWS, max_steps=5)

    assert_same_weights(Net(tmp_path / "sparse", Bag, **options).fit(**ROWS, max_steps=5), dense.get_module())


class Staged(Net):
    """Trains the last layer, and does each of `events` once, at its step."""

    def __init__(self, model_dir, events, make=two_layers, **options):
        super().__init__(model_dir, make, **options)
        self.events = events

    def make_optimizer(self, module):
        self.adam = self.optimizer or Adam(module[2].parameters(), lr=0.1)
        return self.adam

    def forward(self, module, features, context):
        if context.training and context.step in self.events:
            self.events[context.step](module, self.adam)
        return super().forward(module, features, context)


def thaw(module, adam):
    adam.add_param_group({"params": module[0].requires_grad_().parameters(), "lr": 0.03})


EVENTS = {
    2: thaw,
    5: lambda module, adam: adam.param_groups[1].update(lr=0.2),
    6: lambda module, adam: module[2].requires_grad_(False),
}


@pytest.mark.parametrize("scheduler", [None, HALVING, partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: 1 / (n + 1))])
def test_groups_that_are_added_edited_and_frozen_in_mid_run_resume_exactly(tmp_path, scheduler):
    def make():
        (module := two_layers())[0].requires_grad_(False)
        return module

    assert_resumes_exactly(tmp_path, partial(Staged, events=EVENTS, make=make, scheduler=scheduler))


def test_objects_that_outlive_a_fit_keep_their_added_groups(tmp_path):
    adam = Adam((module := two_layers())[2].parameters(), lr=0.1)
    model = Staged(tmp_path / "kept", EVENTS, lambda: module, optimizer=adam, scheduler=HALVING(adam))
    for stop in (3, 7, 8):
        model.fit(**ROWS, max_steps=stop)
    resumed = Staged(tmp_path / "kept", EVENTS, config=CONTINUE, scheduler=HALVING).fit(**ROWS, max_steps=10)

    assert weights_of(resumed) == weights_of(Staged(tmp_path / "a", EVENTS, scheduler=HALVING).fit(**ROWS, steps=10))


def test_an_added_group_brings_no_gradients_from_earlier_steps(tmp_path):
    adam = Adam((module := two_layers())[2].parameters(), lr=0.1)
    by_hand(module, [adam], 3)
    thaw(module, adam)
    by_hand(module, [adam], 3)

    assert_same_weights(Staged(tmp_path, {4: thaw}).fit(X, Y, max_steps=6), module)


def test_a_list_in_another_order_keeps_each_optimizers_state(tmp_path):
    def adams(parameters, order=1):
        return [Adam([each], lr=0.1) for each in parameters][::order]

    Net(tmp_path / "a", line, optimizer=adams).fit(**ROWS, max_steps=3)
    resumed = Net(tmp_path / "a", line, CONTINUE, optimizer=partial(adams, order=-1)).fit(**ROWS, max_steps=6)

    assert weights_of(resumed) == weights_of(Net(tmp_path / "b", line, optimizer=adams).fit(**ROWS, max_steps=6))


def test_a_plateau_scheduler_by_epoch_takes_one_step_an_epoch(tmp_path):
    never_better = partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=1e9, threshold_mode="abs")
    rates = Seen("learning_rate")
    for stop in (3, 4, 8):
        model = Net(tmp_path, optimizer=partial(SGD, lr=0.01), scheduler=never_better, scheduler_interval="epoch")
        monitors = [rates, ValidationMonitor(X, Y, every_n_steps=1)]
        model.fit(X[:16], Y[:16], batch_size=8, max_steps=stop, monitors=monitors)

    assert rates.values == [0.01] * 4 + [0.005] * 2 + [0.0025] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": [Adam, SGD]}, "is in two optimizers"),
        ({"optimizer": []}, "must be a torch Optimizer"),
        ({"optimizer": muon_and_adamw, "scheduler": [HALVING]}, "lists 1 for 2 optimizers"),
        ({"scheduler_interval": "epoch"}, "there is no scheduler"),
        ({"scheduler": HALVING, "scheduler_interval": "epochs"}, "must be 'step' or 'epoch'"),
    ],
)
def test_a_wrong_set_up_is_explained(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        Net(tmp_path, **options).fit(**ROWS, max_steps=2)


def test_taking_parameters_out_of_an_optimizer_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Freeze them with requires_grad_"):
        Staged(tmp_path, {2: lambda module, adam: adam.param_groups[0]["params"].pop()}).fit(**ROWS, max_steps=3)


def test_a_run_that_outlasts_its_one_cycle_schedule_is_told_how_to_go_on(tmp_path):
    def train(total_steps, max_steps):
        scheduler = partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=total_steps)
        return Net(tmp_path, config=CONTINUE, scheduler=scheduler).fit(X, Y, max_steps=max_steps)

    train(total_steps=4, max_steps=4)
    with pytest.raises(ConfigError, match="OneCycleLR has total_steps=4, and the run is longer"):
        train(total_steps=4, max_steps=8)
    assert train(total_steps=8, max_steps=8).outcome.steps_run == 4


def test_a_loss_without_gradients_is_explained(tmp_path):
    class Frozen(Net):
        def build(self, features, context):
            return super().build(features, context).requires_grad_(False)

    with pytest.raises(ConfigError, match="depends on no trainable parameter"):
        Frozen(tmp_path).fit(X, Y, max_steps=1)
