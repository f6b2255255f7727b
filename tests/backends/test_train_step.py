"""Updates that are written by hand: `train_step`, and the options of a Step of your own."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

from estimator import RunConfig, StandardInputStep, read_history
from estimator.backends.torch import Outputs, TorchEstimator, Updater
from estimator.errors import ConfigError
from monitors import CaptureVariable, NanLoss, NanLossDuringTrainingError
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import Crash, crash_at

X = np.random.default_rng(0).normal(size=(49, 4)).astype(np.float32)
Y = np.abs(X).sum(axis=1)
CONFIG = RunConfig(tf_random_seed=1, save_checkpoints_steps=3)
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)


def network(inputs=4, outputs=1, dropout=0.0):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, outputs))


def weights(model):
    return {name: model.get_variable_value(name).tolist() for name in model.get_variable_names()}


def assert_close(first, second, atol=1e-6):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=atol, err_msg=name)


def curve(folder, name="loss"):
    return [row["value"] for row in read_history(folder).to_pylist() if row["name"] == name]


class Regressor(TorchEstimator):
    def build(self, features, context):
        return network()

    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class ByHand(Regressor):
    def train_step(self, module, optimizers, features, labels, context):
        (optimizer,) = optimizers
        optimizer.zero_grad()
        loss = self.loss(self.forward(module, features, context), labels).mean()
        loss.backward()
        optimizer.step()
        return {"loss": loss}


class WithClosure(Regressor):
    def train_step(self, module, optimizers, features, labels, context):
        def closure():
            optimizers[0].zero_grad()
            loss = self.loss(self.forward(module, features, context), labels).mean()
            loss.backward()
            return loss

        return {"loss": optimizers[0].step(closure)}


class WithoutBackward(Regressor):
    def train_step(self, module, optimizers, features, labels, context):
        loss = self.loss(self.forward(module, features, context), labels).mean()
        parameters = list(module.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient
        optimizers[0].step()
        return {"loss": loss}


class EveryOtherStep(Regressor):
    def train_step(self, module, optimizers, features, labels, context):
        loss = self.loss(self.forward(module, features, context), labels).mean()
        torch.autograd.backward([loss])
        if context.step % 2 == 0:
            nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizers[0].step()
            optimizers[0].zero_grad()
        return {"loss": loss}


class Adversaries(TorchEstimator):
    """A third optimizer holds the parameters of both others, as in InfoGAN."""

    def build(self, features, context):
        dropout = self.params.get("dropout", 0.0)
        return nn.ModuleDict({"generator": network(4, 4, dropout), "critic": network(4, 1, dropout)})

    def make_optimizer(self, module):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (module, module.generator, module.critic)]

    def train_step(self, module, optimizers, features, labels, context):
        return play(module, optimizers, features["x"])


def play(module, optimizers, real):
    for_both, for_generator, for_critic = optimizers
    losses = {}
    for name, optimizer, compute in [
        ("loss", for_critic, lambda fake: softplus(-module.critic(real)) + softplus(module.critic(fake.detach()))),
        ("generator_loss", for_generator, lambda fake: softplus(-module.critic(fake))),
        ("drift", for_both, lambda fake: module.critic(fake) ** 2),
    ]:
        optimizer.zero_grad()
        losses[name] = compute(module.generator(real.flip(1))).mean()
        losses[name].backward()
        optimizer.step()
    return losses


def train(model, max_steps=8, **options):
    return model.fit(X, Y, batch_size=16, max_steps=max_steps, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_norm": 0.1},
        {"scheduler": partial(torch.optim.lr_scheduler.StepLR, step_size=1), "scheduler_interval": "epoch"},
        {"scheduler": partial(torch.optim.lr_scheduler.LinearLR, total_iters=6)},
        {"ema_decay": 0.5},
        {"autocast": "bfloat16"},
        {"autocast": "float16", "gradient_clip_norm": 1.0},  # Its first steps overflow.
    ],
    ids=lambda options: "-".join(options),
)
def test_an_option_does_for_train_step_what_it_does_for_the_built_in_step(tmp_path, options):
    models = [train(kind(tmp_path / kind.__name__, CONFIG, optimizer=SGD, **options)) for kind in (ByHand, Regressor)]

    assert weights(models[0]) == weights(models[1])
    assert models[0].evaluate(X, Y) == models[1].evaluate(X, Y)
    assert curve(tmp_path / "ByHand", "learning_rate") == curve(tmp_path / "Regressor", "learning_rate") != []


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_several_updates_in_a_step_equal_a_plain_loop(tmp_path, autocast):
    class Given(Adversaries):
        def build(self, features, context):
            return ours

    ours = nn.ModuleDict({"generator": network(4, 4), "critic": network()})
    theirs = copy.deepcopy(ours)
    model = Given(tmp_path, CONFIG, autocast=autocast)
    optimizers = model.make_optimizer(theirs)
    captured = CaptureVariable("generator_loss", every_n=1)

    model.fit(input_fn=lambda: [(X, Y)] * 3, monitors=[captured])

    with torch.autocast("cpu", torch.bfloat16, enabled=bool(autocast), cache_enabled=False):
        expected = [play(theirs, optimizers, torch.from_numpy(X))["generator_loss"].item() for _ in range(3)]
    assert list(captured.values.values()) == expected
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))


@pytest.mark.parametrize(
    "make",
    [
        partial(Adversaries, params={"dropout": 0.3}, scheduler=torch.optim.lr_scheduler.LinearLR, ema_decay=0.9),
        partial(Adversaries, autocast="float16"),
        EveryOtherStep,  # The checkpoint of step 3 holds gradients that no update has used yet.
    ],
    ids=["adversaries", "float16", "accumulating"],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, make):
    with pytest.raises(Crash):
        train(make(tmp_path / "resumed", CONFIG), monitors=[crash_at(5)])

    assert weights(train(make(tmp_path / "resumed", CONFIG))) == weights(train(make(tmp_path / "unbroken", CONFIG)))


def test_the_nan_guard_also_takes_back_the_updates_that_came_before_the_bad_one(tmp_path):
    class SpoiledLate(Adversaries):
        def train_step(self, module, optimizers, features, labels, context):
            losses = super().train_step(module, optimizers, features, labels, context)
            if context.step == 4:
                (module.critic(features["x"]) * 0).sqrt().sum().backward()
                optimizers[2].step()
            return losses

    guard = NanLoss(max_skips=1)
    guarded = train(SpoiledLate(tmp_path / "guarded", CONFIG), monitors=[guard])

    assert guard.skipped_steps == [4]
    assert weights(guarded) == weights(train(Adversaries(tmp_path / "skipping", CONFIG), skip_steps=[4]))


def test_divergence_is_traced_to_its_row(tmp_path):
    spoiled = X.copy()
    spoiled[7, 2] = np.nan
    with pytest.raises(NanLossDuringTrainingError, match=r"input 'x', column 2, of .*7"):
        ByHand(tmp_path, CONFIG).fit(spoiled, Y, batch_size=16, max_steps=8)


def test_a_replay_shows_what_the_built_in_step_would(tmp_path):
    models = [train(kind(tmp_path / kind.__name__, CONFIG, gradient_clip_norm=0.1)) for kind in (ByHand, Regressor)]
    by_hand, built_in = (model.replay(5, X, Y, batch_size=16) for model in models)

    assert by_hand.loss == built_in.loss
    assert by_hand.gradient_norms == built_in.gradient_norms
    assert by_hand.examples == built_in.examples


@pytest.mark.parametrize("option", [{"accumulate_steps": 2}, {"compile": True}, {"virtual_workers": 2}])
def test_an_option_that_cannot_go_with_train_step_is_refused(tmp_path, option):
    (name,) = option
    is_of_config = name == "virtual_workers"
    with pytest.raises(ConfigError, match=f"written by hand cannot go with {name}"):
        train(ByHand(tmp_path, RunConfig(**option)) if is_of_config else ByHand(tmp_path, **option))


def test_train_step_must_return_its_loss(tmp_path):
    class Silent(ByHand):
        def train_step(self, *arguments):
            super().train_step(*arguments)

    with pytest.raises(ConfigError, match="train_step must return a dict with 'loss', not None"):
        train(Silent(tmp_path))


# A Step of your own.


class Descent(StandardInputStep):
    def __init__(self, dataset_fn, distribution, clip_norm=None):
        super().__init__(dataset_fn, distribution)
        self.updater = Updater(self.graph.variables, SGD, gradient_clip_norm=clip_norm)

    def __call__(self, requests=()):
        features, labels = self.graph.place(self.next_batch())
        module = self.graph.context(training=True).variables
        loss = ((module(features["x"])[:, 0] - labels) ** 2).mean()
        self.updater.clear()
        self.updater.backward(loss)
        self.updater.average(self.distribution, len(labels))
        self.updater.apply()
        return Outputs({"loss": loss})


class OwnStep(Regressor):
    def make_step(self, dataset_fn, distribution):
        return Descent(dataset_fn, distribution)


@pytest.mark.parametrize(
    "option",
    [
        {"autocast": "bfloat16"},
        {"accumulate_steps": 4},
        {"gradient_clip_norm": 1.0},
        {"compile": True},
        {"optimizer": SGD},
        {"scheduler": torch.optim.lr_scheduler.LinearLR},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_a_step_of_your_own_would_ignore_is_refused(tmp_path, option):
    with pytest.raises(ConfigError, match=f"{next(iter(option))} would have no effect: OwnStep.make_step"):
        train(OwnStep(tmp_path, **option))


def clipped_descent(model, dataset_fn, distribution):
    return Descent(dataset_fn, distribution, model.gradient_clip_norm)


def test_an_option_that_a_step_of_your_own_uses_takes_effect(tmp_path):
    class Clipped(Regressor):
        def make_step(self, dataset_fn, distribution):
            return clipped_descent(self, dataset_fn, distribution)

    class Wrapping(Regressor):
        def make_step(self, dataset_fn, distribution):
            return super().make_step(dataset_fn, distribution)

    clipped = train(Clipped(tmp_path / "clipped", CONFIG, gradient_clip_norm=0.1))

    assert weights(clipped) == weights(train(Wrapping(tmp_path / "w", CONFIG, optimizer=SGD, gradient_clip_norm=0.1)))


# Several workers.


class Sparse(ByHand):
    def build(self, features, context):
        return nn.ModuleDict({"table": nn.Embedding(8, 1, sparse=True), "norm": nn.BatchNorm1d(4).eval()})

    def forward(self, module, features, context):
        return {"scores": (module.table(features["x"].abs().long()[:, 0]) + module.norm(features["x"]))[:, 0]}


class Branching(ByHand):
    def train_step(self, *arguments):
        for _ in range(1 + self.config.task_id):
            outputs = super().train_step(*arguments)
        return outputs


def train_each_kind(folder):
    """An epoch's last batch has one row, so the second worker is idle."""
    config = RunConfig(tf_random_seed=1)  # Made in the task, as it reads TF_CONFIG.
    models = [
        Adversaries(folder / "adversaries", config),
        EveryOtherStep(folder / "accumulating", config, optimizer=SGD),
        WithClosure(folder / "closure", config, optimizer=partial(torch.optim.LBFGS, lr=0.01, max_iter=2)),
        WithoutBackward(folder / "grad", config, optimizer=SGD, gradient_clip_norm=1.0),
        Sparse(folder / "sparse", config, optimizer=partial(torch.optim.SGD, lr=0.1)),
        OwnStep(folder / "own", config),
    ]
    return [weights(train(model, max_steps=5)) for model in models]


def branch(folder):
    train(Branching(folder))


def test_two_workers_make_the_updates_of_one_process(tmp_path):
    first, second = results_of(run_cluster(tmp_path, train_each_kind, tmp_path / "run", worker=2))

    assert first == second
    for together, alone in zip(first, train_each_kind(tmp_path / "alone"), strict=True):
        assert_close(together, alone, atol=1e-4)


def test_workers_that_take_different_branches_are_stopped(tmp_path):
    endings = run_cluster(tmp_path, branch, tmp_path / "run", worker=2)

    assert all(each.status and "different calls of backward() and step()" in each.log for each in endings.values())


class StepsItsScheduler(ByHand):
    def make_optimizer(self, module):
        optimizer = SGD(module.parameters())
        self.decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        return optimizer

    def train_step(self, *arguments):
        outputs = super().train_step(*arguments)
        self.decay.step()
        return outputs


class StepsOurScheduler(StepsItsScheduler):
    def make_optimizer(self, module):
        optimizer = super().make_optimizer(module)
        self.scheduler = self.decay
        return optimizer


class LateScheduler(ByHand):
    def train_step(self, module, optimizers, *arguments):
        if not hasattr(self, "decay"):
            self.decay = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0])
        return super().train_step(module, optimizers, *arguments)


class OwnOptimizer(ByHand):
    def train_step(self, module, optimizers, *arguments):
        return super().train_step(module, [SGD(module.parameters())], *arguments)


class IdleScheduler(Adversaries):
    def make_optimizer(self, module):
        optimizers = super().make_optimizer(module)
        torch.optim.lr_scheduler.LinearLR(optimizers[1])
        return optimizers


class NamedOptimizers(ByHand):
    def make_optimizer(self, module):
        return {"only": SGD(module.parameters())}


def test_a_scheduler_that_is_stepped_by_hand_resumes_exactly(tmp_path):
    def train(folder, max_steps):
        return StepsItsScheduler(tmp_path / folder, CONFIG).fit(X, Y, batch_size=8, max_steps=max_steps)

    train("resumed", 2)
    resumed = train("resumed", 5)

    assert resumed.decay.get_last_lr() == pytest.approx([0.05 * 0.9**5])
    assert weights(resumed) == weights(train("straight", 5))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (StepsOurScheduler, "and so does the Estimator"),
        (LateScheduler, "train_step makes a scheduler"),
        (IdleScheduler, "nothing would step"),
        (partial(OwnOptimizer, gradient_clip_norm=1), "gradient_clip_norm would have no effect"),
        (partial(Adversaries, optimizer=SGD), "never reads self.optimizer"),
        (NamedOptimizers, r"as \[first, second\]"),
    ],
)
def test_an_optimizer_or_scheduler_that_would_not_act_as_written_is_refused(tmp_path, make, message):
    with pytest.raises(ConfigError, match=message):
        make(tmp_path, CONFIG).fit(X, Y, batch_size=8, max_steps=2)
