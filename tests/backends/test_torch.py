import gc
import logging
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from sklearn.base import clone

from estimator import (
    NanLossDuringTrainingError,
    Objective,
    RunConfig,
    SKCompat,
    latest_checkpoint,
    list_checkpoints,
    load_export,
    load_variable,
)
from estimator.errors import ConfigError, DataError
from estimator.run import Run
from monitors import BaseMonitor, NanLoss, ValidationMonitor
from tests.helpers import CONTINUE, At, Crash, Losses, crash_at, make_rows, weights_of

torch = pytest.importorskip("torch")

from safetensors.torch import load_file  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils import prune  # noqa: E402
from torch.optim import LBFGS, SGD, Adam, AdamW, NAdam, lr_scheduler  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler  # noqa: E402

from estimator.backends.torch import TorchEstimator  # noqa: E402

X, Y = make_rows()
ROWS = {"x": X, "y": Y, "batch_size": 8}
SEEDED = RunConfig(tf_random_seed=3, num_cores=1)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))


class Net(TorchEstimator):
    def __init__(self, model_dir, make=network, config=SEEDED, device="cpu", scheduler_interval="step", **options):
        super().__init__(model_dir, config, device=device, scheduler_interval=scheduler_interval, **options)
        self.make = make

    def build(self, features, context):
        return self.make()

    def forward(self, variables, features, context):
        return {"scores": variables(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class Seen(BaseMonitor):
    transient = ("values",)

    def __init__(self, name):
        super().__init__()
        self.name, self.values = name, []

    def step_end(self, step, output):
        super().step_end(step, output)
        self.values.append(output[self.name])


class Odd(nn.Module):
    """Has tied, frozen, transposed and channels_last weights."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.frozen = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)
        self.second.weight = self.first.weight
        self.transposed = nn.Parameter(torch.randn(8, 3).t())
        self.conv = nn.Conv2d(2, 1, 2).to(memory_format=torch.channels_last)

    def forward(self, x):
        x = self.frozen(self.second(self.first(x))) @ self.transposed
        return self.conv(x.reshape(-1, 2, 2, 2)).flatten(1)


def line():
    return nn.Linear(3, 1)


class Sparse(nn.Embedding):
    def forward(self, x):
        return super().forward(x.abs().long()).sum(1)


def assert_resumes_exactly(tmp_path, make_model, stops=(3, 7, 10), **data):
    for stop in (*stops, 14):
        resumed = make_model(tmp_path / "resumed").fit(**data or ROWS, max_steps=stop)
    straight = make_model(tmp_path / "straight").fit(**data or ROWS, max_steps=14)
    assert weights_of(resumed) == weights_of(straight) and resumed.outcome.step == 14


def chained(optimizer):
    warm_up, decay = lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.StepLR(optimizer, 2)
    return lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [4])


SETUPS = {
    "default": {},
    "one cycle": {"optimizer": AdamW, "scheduler": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20)},
    "chained": {"optimizer": partial(SGD, lr=0.05, momentum=0.9), "scheduler": chained},
    "odd weights": {"make": Odd, "optimizer": partial(AdamW, fused=True)},
    "bfloat16": {"make": lambda: network().bfloat16()},
    "float64": {"make": lambda: network().double(), "optimizer": NAdam},  # Which keeps some state in float32.
    "sparse": {"make": lambda: Sparse(9, 1, sparse=True), "optimizer": partial(SGD, momentum=0.9)},
    "line search": {"optimizer": partial(LBFGS, max_iter=2, line_search_fn="strong_wolfe")},
    "autocast": {"autocast": "bfloat16", "accumulate_steps": 2},
    "loss scaling": {"autocast": "float16", "gradient_clip_norm": 1.0},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", SETUPS.values(), ids=SETUPS)
def test_a_run_resumes_exactly(tmp_path, options):
    assert_resumes_exactly(tmp_path, partial(Net, **options))


def test_lbfgs_solves_least_squares_in_one_step(tmp_path):
    model = Net(tmp_path, line, optimizer=LBFGS).fit(X, Y, max_steps=1)

    np.testing.assert_allclose(model.get_variable_value("weight")[0], [1, -2, 0.5], atol=0.05)


def test_augmentation_in_transform_resumes_exactly(tmp_path):
    class Augmenting(Net):
        def transform(self, features, labels):
            return {"x": torch.tensor(features["x"]) + torch.rand(3)}, labels

    assert_resumes_exactly(tmp_path, Augmenting)


def test_training_equals_a_hand_written_loop(tmp_path):
    def parts():
        torch.manual_seed(0)
        module = line()
        optimizer = AdamW(module.parameters(), lr=0.1)
        return module, optimizer, lr_scheduler.StepLR(optimizer, 2)

    batches = list(DataLoader(TensorDataset(torch.tensor(X).float(), torch.tensor(Y).float()), 8))
    expected, optimizer, scheduler = parts()
    for x, y in batches:
        optimizer.zero_grad()
        ((expected(x)[:, 0] - y) ** 2).mean().backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        optimizer.step()
        scheduler.step()

    module, optimizer, scheduler = parts()
    Net(tmp_path, lambda: module, optimizer=optimizer, scheduler=scheduler, gradient_clip_norm=0.5).fit(
        input_fn=lambda: batches
    )
    assert torch.equal(module.weight, expected.weight)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        return X[index] + 0.1 * (torch.rand(()).item() + np.random.rand() + random.random()), Y[index]

    def __len__(self):
        return len(X)


def stateful(rows):
    torch.manual_seed(0)  # It draws its sampler's seed when it is made.
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(rows, 8, shuffle=True)


def generator():
    return torch.Generator().manual_seed(0)


PAIRS = list(zip(X, Y, strict=True))
LOADERS = {
    "plain": lambda: DataLoader(Jittered(), 8, shuffle=True),
    "own generator": lambda: DataLoader(Jittered(), 8, shuffle=True, generator=generator()),
    "own sampler": lambda: DataLoader(PAIRS, 8, sampler=WeightedRandomSampler(Y**2, 40, generator=generator())),
    "stateful": lambda: stateful(Jittered()),
    "persistent workers": lambda: DataLoader(Jittered(), 8, shuffle=True, num_workers=2, persistent_workers=True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "made"), [*((kind, "once") for kind in LOADERS), ("plain", "each epoch"), ("stateful", "each epoch")]
)
def test_a_shuffled_loader_resumes_exactly(tmp_path, caplog, kind, made):
    def train(folder, max_steps):
        torch.manual_seed(max_steps)
        loader = LOADERS[kind]()
        input_fn = (lambda: loader) if made == "once" else LOADERS[kind]
        return Net(tmp_path / folder).fit(input_fn=input_fn, num_epochs=9, max_steps=max_steps)

    for stop in (3, 5, 7):  # An epoch is 5 batches.
        train("resumed", stop)
    assert weights_of(train("resumed", 12)) == weights_of(train("straight", 12))
    assert "differ" not in caplog.text


def test_the_number_of_a_loaders_workers_changes_nothing(tmp_path, caplog):
    def train(folder, max_steps, workers):
        loader = DataLoader(Jittered(), 8, shuffle=True, num_workers=workers)
        return Net(tmp_path / folder).fit(loader, max_steps=max_steps)

    train("changed", 3, workers=2)
    assert weights_of(train("changed", 7, workers=1)) == weights_of(train("straight", 7, workers=0))
    assert "num_workers" not in caplog.text


def test_fit_lets_go_of_its_loader_at_once(tmp_path):
    """A loader's workers end with it, and hang for seconds if that is left to the garbage collector."""
    loaders = [DataLoader(PAIRS, 8)]
    alive, model = weakref.ref(loaders[0]), Net(tmp_path, config=CONTINUE).fit(**ROWS, max_steps=1)
    gc.disable()
    try:
        model.fit(input_fn=partial(iter, loaders.pop()))
        assert alive() is None
    finally:
        gc.enable()


def test_evaluating_and_predicting_do_not_disturb_training(tmp_path):
    def loader():
        return DataLoader(Jittered(), 8, shuffle=True)

    def meddle():
        model.evaluate(input_fn=loader, checkpoint_path="best")
        list(model.predict(input_fn=loader))

    torch.manual_seed(0)
    module = network()
    model = Net(tmp_path / "watched", lambda: module)
    monitors = [ValidationMonitor(input_fn=loader, every_n_steps=3), At(8, meddle)]
    model.fit(input_fn=loader, num_epochs=3, monitors=monitors)
    torch.manual_seed(0)
    module = network()

    assert weights_of(model) == weights_of(Net(tmp_path / "alone", lambda: module).fit(input_fn=loader, num_epochs=3))


def test_dropout_differs_by_step_and_is_off_in_evaluation(tmp_path):
    model, losses = Net(tmp_path, optimizer=partial(SGD, lr=0.0)), Losses()
    model.fit(input_fn=lambda: [(X, Y)] * 4, monitors=[losses])

    assert len(set(losses.by_step.values())) == 4
    assert model.evaluate(X, Y, batch_size=7)["loss"] == pytest.approx(model.evaluate(X, Y)["loss"])


def test_the_callers_generators_and_threads_are_left_as_they_were(tmp_path):
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before, threads, inside = state(), torch.get_num_threads(), []
    model = Net(tmp_path).fit(**ROWS, max_steps=2, monitors=[At(1, lambda: inside.append(torch.get_num_threads()))])
    list(model.predict(X))
    model.evaluate(X, Y)

    assert (state(), torch.get_num_threads(), inside) == (before, threads, [1])


@pytest.mark.parametrize("scheduler_is", ["an object", "a factory"])
def test_existing_objects_can_be_fitted_again_even_after_a_failure(tmp_path, scheduler_is):
    def make(folder):
        torch.manual_seed(0)
        module = network()
        optimizer, scheduler = Adam(module.parameters(), 0.1), partial(lr_scheduler.ExponentialLR, gamma=0.8)
        scheduler = scheduler(optimizer) if scheduler_is == "an object" else scheduler
        return Net(tmp_path / folder, lambda: module, optimizer=optimizer, scheduler=scheduler), module

    model, module = make("again")
    model.fit(**ROWS, max_steps=3)
    with pytest.raises(Crash):
        model.fit(**ROWS, max_steps=9, monitors=[crash_at(6)])
    model.fit(**ROWS, max_steps=7).fit(**ROWS, max_steps=9)
    model.evaluate(X, Y, checkpoint_path=list_checkpoints(model.model_dir)[0])

    assert weights_of(model) == weights_of(make("straight")[0].fit(**ROWS, max_steps=9))
    assert module[0].weight.detach().numpy().tobytes() == weights_of(model)["0.weight"]


class Gain(nn.Module):
    """Reads its parameter through a closure, a hook and a view. In a copy, all three would read the original's."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        view = self.gain.detach()
        self.half = lambda: (self.gain + view) / 4
        self.register_forward_hook(lambda module, inputs, output: output + inputs[0] * self.gain / 2)

    def forward(self, x):
        return x * self.half()


class BuildsAnew(Net):
    def __init__(self, model_dir, config=SEEDED):
        super().__init__(model_dir, Gain, config, optimizer=partial(SGD, lr=0.2))


class CallsItsAttribute(BuildsAnew):
    def forward(self, variables, features, context):
        return super().forward(self.net, features, context)


class KeepsWhatItBuilds(CallsItsAttribute):
    def build(self, features, context):
        self.net = Gain()
        return self.net


class HoldsOneModule(CallsItsAttribute):
    def __init__(self, model_dir, config=SEEDED):
        super().__init__(model_dir, config)
        self.net = Gain()

    def build(self, features, context):
        return self.net


ONES = np.ones((2, 3), np.float32)
WAYS_TO_BUILD = [BuildsAnew, KeepsWhatItBuilds, HoldsOneModule]


def gain_of(source, **options):
    return next(source.predict(ONES, **options))["scores"]


@pytest.mark.parametrize("make", WAYS_TO_BUILD)
def test_closures_and_hooks_see_the_weights_that_are_evaluated(tmp_path, make):
    model = make(tmp_path / "run")
    model.fit(X, 3 * X[:, 0], max_steps=60, monitors=[ValidationMonitor(X, 2 * X[:, 0], every_n_steps=1)])
    best = float(load_variable(Run(model.model_dir).pins()["best"], "gain"))
    assert 1.5 < best < 2.5

    for source in (model, make(tmp_path / "run")):
        assert gain_of(source, checkpoint_path="latest") == pytest.approx(3)
        assert gain_of(source) == pytest.approx(best)
        export = load_export(source.export(tmp_path / "export", checkpoint_path="best"), model=source)
        streams = [source.predict(ONES, batch_size=1, checkpoint_path=name) for name in ("best", "latest")]
        rows = zip(*streams, export.predict(ONES, batch_size=1), strict=True)
        assert [[each["scores"] for each in row] for row in rows] == [pytest.approx([best, 3, best])] * 2


@pytest.mark.parametrize("make", WAYS_TO_BUILD)
@pytest.mark.parametrize("in_thread", [False, True])
def test_predicting_from_a_checkpoint_in_mid_run_leaves_training_alone(tmp_path, make, in_thread):
    config = SEEDED.replace(save_checkpoints_steps=2)
    model, seen = make(tmp_path / "run", config), []

    def look():
        next(model.predict(ONES, checkpoint_path=tmp_path / "run"))  # Which waits for the save in flight.
        with ThreadPoolExecutor() as pool:
            call = partial(gain_of, model, checkpoint_path=tmp_path / "run/ckpt-00000002")
            seen.append(pool.submit(call).result() if in_thread else call())

    model.fit(X, 3 * X[:, 0], max_steps=6, monitors=[At(3, look)])

    assert seen == [pytest.approx(load_variable(tmp_path / "run/ckpt-00000002", "gain"))]
    assert weights_of(model) == weights_of(make(tmp_path / "straight").fit(X, 3 * X[:, 0], max_steps=6))


def test_scikit_learn_trains_a_given_module_from_its_first_weights_each_time(tmp_path):
    class Given(Net):
        def __init__(self, module, config=None):
            super().__init__(None, lambda: module, config, optimizer=partial(SGD, lr=0.2))

    wrapped = SKCompat(
        Given(module := Gain(), RunConfig(tf_random_seed=1)), batch_size=None, max_steps=2, task="regression"
    )
    first, second = (clone(wrapped).fit(X, 3 * X[:, 0]).predict(ONES)[0] for _ in range(2))

    assert 1.5 < first == second < 3 and module.gain.item() == 1


@pytest.mark.parametrize(("scheduler", "factor"), [(None, 1), (partial(lr_scheduler.ExponentialLR, gamma=0.5), 1 / 8)])
def test_an_edited_rate_takes_effect(tmp_path, caplog, scheduler, factor):
    caplog.set_level(logging.INFO)
    Net(tmp_path, optimizer=partial(Adam, lr=0.1), scheduler=scheduler).fit(**ROWS, max_steps=3)
    rates = Seen("learning_rate")
    edited = Net(tmp_path, config=CONTINUE, optimizer=partial(Adam, lr=0.4), scheduler=scheduler)
    edited.fit(**ROWS, max_steps=4, monitors=[rates])

    assert rates.values == [0.4 * factor] and "lr: 0.1 -> 0.4" in caplog.text


def test_another_optimizer_starts_afresh_and_says_so(tmp_path, caplog):
    Net(tmp_path, optimizer=partial(SGD, momentum=0.9)).fit(**ROWS, max_steps=2)

    assert Net(tmp_path, config=CONTINUE).fit(**ROWS, max_steps=4).outcome.step == 4
    assert "was SGD and is now Adam" in caplog.text


def test_state_that_an_optimizer_keeps_in_its_groups_survives(tmp_path):
    class Decaying(SGD):
        def step(self):
            super().step()
            self.param_groups[0]["lr"] *= 0.9

    assert_resumes_exactly(tmp_path, partial(Net, optimizer=Decaying))


def test_a_plateau_scheduler_follows_validation_across_restarts(tmp_path):
    rates, scheduler = Seen("learning_rate"), partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=1)
    for stop in (3, 8):
        model = Net(tmp_path, line, optimizer=partial(SGD, lr=0.01, maximize=True), scheduler=scheduler)
        model.fit(**ROWS, max_steps=stop, monitors=[rates, ValidationMonitor(X, Y, every_n_steps=1)])

    assert rates.values == [0.01] * 3 + [0.005] * 2 + [0.0025] * 2 + [0.00125]


@pytest.mark.parametrize("make", [network, Odd, lambda: Odd().bfloat16()])
def test_weights_load_into_the_bare_module_and_from_an_export(tmp_path, make):
    model = Net(tmp_path / "run", make).fit(**ROWS, max_steps=5)
    bare = make().eval()
    bare.load_state_dict(load_file(latest_checkpoint(model.model_dir) / "variables.safetensors"))
    expected = bare(torch.tensor(X).to(next(bare.parameters()).dtype))[:, 0].tolist()

    for source in (model, load_export(model.export(tmp_path / "export"), model=model)):
        assert [row["scores"] for row in source.predict(X)] == expected


def test_a_pruned_layer_can_be_evaluated(tmp_path):
    model = Net(tmp_path, lambda: prune.l1_unstructured(line(), "weight", 1))
    model.fit(**ROWS, max_steps=4, monitors=[validation := ValidationMonitor(X, Y, every_n_steps=4)])

    assert model.evaluate(X, Y)["loss"] == validation.best_value


def test_an_export_predicts_under_the_models_autocast(tmp_path):
    model = Net(tmp_path / "run", autocast="bfloat16").fit(**ROWS, max_steps=2)

    assert list(load_export(model.export(tmp_path / "export"), model=model).predict(X)) == list(model.predict(X))


def test_frozen_weights_stay_and_tied_ones_move_together(tmp_path):
    first = weights_of(Net(tmp_path, Odd, optimizer=AdamW).fit(**ROWS, max_steps=1))
    last = weights_of(Net(tmp_path, Odd, optimizer=AdamW).fit(**ROWS, max_steps=5))

    assert last["frozen.weight"] == first["frozen.weight"]
    assert last["first.weight"] == last["second.weight"] != first["first.weight"]


def test_accumulated_batches_count_by_their_weights(tmp_path):
    def train(folder, cuts):
        batches = [({"x": X[rows], "w": np.arange(40)[rows]}, Y[rows]) for rows in cuts]
        model = Net(tmp_path / folder, line, optimizer=SGD, weight_column_name="w", accumulate_steps=len(cuts))
        model.fit(input_fn=lambda: batches, monitors=[losses := Losses()])
        return [losses.by_step[1], *model.get_variable_value("weight")[0]]

    assert train("parts", [slice(1), slice(1, 9), slice(9, 40)]) == pytest.approx(train("whole", [slice(40)]))


def test_a_models_own_loss_state_and_logged_values_are_used(tmp_path):
    class Own(Net):
        def build(self, features, context):
            context.state["rows"] = 0
            return line()

        def objective(self, variables, features, labels, context):
            context.state["rows"] = context.state["rows"] + len(labels)
            context.log("noise", noise := torch.rand(2, generator=context.rng))
            return Objective(nn.functional.mse_loss(variables(features["x"])[:, 0], labels + noise.sum()))

    assert_resumes_exactly(tmp_path, Own)
    model = Own(tmp_path / "resumed").fit(**ROWS, steps=1, monitors=[noise := Seen("noise")])
    assert model.get_variable_value("rows") == 15 * 8 and type(noise.values[0]) is np.ndarray


def test_an_in_place_layer_leaves_the_callers_arrays_alone(tmp_path):
    x = X.astype(np.float32)
    Net(tmp_path, lambda: nn.Sequential(nn.ReLU(inplace=True), line())).fit(x, Y, max_steps=1).evaluate(x, Y)

    assert x.min() < 0


@pytest.mark.parametrize("optimizer", [partial(SGD, lr=0.1), partial(LBFGS, max_iter=3)], ids=["SGD", "LBFGS"])
def test_a_batch_that_is_used_twice_is_changed_in_place_only_once(tmp_path, optimizer):
    class Halving(Net):
        def build(self, features, context):
            self.forward(module := nn.Linear(3, 1), features, context)
            return module

        def forward(self, variables, features, context):
            return super().forward(variables, {"x": self.params["halve"](features["x"], 2)}, context)

    def train(halve):
        model = Halving(tmp_path / halve.__name__, params={"halve": halve}, optimizer=optimizer)
        return model.fit(X.astype(np.float32), Y, max_steps=1).get_variable_value("weight")

    np.testing.assert_array_equal(train(torch.Tensor.div_), train(torch.Tensor.div))


def poisoned():
    return [(X * (np.nan if index == 2 else 1), Y) for index in range(5)]


def test_divergence_names_its_cause(tmp_path):
    with pytest.raises(NanLossDuringTrainingError, match=r"At step 3.*input 'x'"):
        Net(tmp_path).fit(input_fn=poisoned)


def test_a_skipped_update_leaves_weights_and_statistics_alone(tmp_path):
    def train(stop):
        model = Net(tmp_path).fit(input_fn=poisoned, max_steps=stop, monitors=[NanLoss(max_skips=1)])
        return weights_of(model) | {"global_step": None}

    assert train(2) == train(3) != train(5)


@pytest.mark.parametrize("max_skips", [0, 1])
def test_an_overflow_under_loss_scaling_is_not_divergence(tmp_path, max_skips):
    model, watch = Net(tmp_path, line, autocast="float16", optimizer=partial(SGD, lr=0.1)), NanLoss(max_skips=max_skips)
    model.fit(X, Y, max_steps=40, monitors=[watch, losses := Losses()])

    assert losses.by_step[2] == pytest.approx(losses.by_step[1], rel=1e-3)  # The first update overflowed.
    assert losses.by_step[40] < 0.1 and not watch.skipped_steps


def test_a_compiled_model_is_compiled_once_and_keeps_its_names(tmp_path):
    graphs = []

    @torch._dynamo.register_backend
    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled = Net(tmp_path / "compiled", compile="counting").fit(**ROWS, max_steps=6)

    assert weights_of(compiled) == weights_of(Net(tmp_path / "eager").fit(**ROWS, max_steps=6)) and len(graphs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make": dict}, "must return an nn.Module, not dict"),
        ({"make": lambda: nn.LazyLinear(1)}, "call it once"),
        ({"optimizer": LBFGS, "gradient_clip_norm": 1}, "needs the true gradients"),
        ({"optimizer": "Adam"}, "must be a torch Optimizer"),
        ({"optimizer": SGD(line().parameters())}, "not in the module"),
        ({"scheduler": lr_scheduler.StepLR(SGD(line().parameters()), 1)}, "another optimizer"),
        ({"scheduler": 0.1}, "must be a torch LRScheduler"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"autocast": "half"}, "autocast must be"),
    ],
)
def test_a_wrong_set_up_is_explained(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        Net(tmp_path, **options).fit(**ROWS, max_steps=1)


def test_an_input_of_another_width_is_explained(tmp_path):
    with pytest.raises(DataError, match=r"'x' has shape \(2,\)"):
        Net(tmp_path).fit(**ROWS, max_steps=1).evaluate(X[:, :2], Y)


@needs_gpu
@pytest.mark.parametrize("autocast", [None, "float16"])
def test_a_run_on_a_gpu_resumes_exactly(tmp_path, autocast):
    assert_resumes_exactly(tmp_path, partial(Net, device=None, autocast=autocast))


@needs_gpu
def test_an_ordinary_step_does_not_wait_for_the_gpu(tmp_path):
    strict = [At(3, lambda: torch.cuda.set_sync_debug_mode("error")), At(8, lambda: torch.cuda.set_sync_debug_mode(0))]
    try:
        assert Net(tmp_path, device=None).fit(**ROWS, max_steps=9, monitors=strict).graph.device.type == "cuda"
    finally:
        torch.cuda.set_sync_debug_mode(0)


@needs_gpu
def test_divergence_on_a_gpu_is_caught_before_a_save(tmp_path):
    with pytest.raises(NanLossDuringTrainingError, match="At step 3"):
        Net(tmp_path, device=None).fit(input_fn=poisoned, max_steps=3)
    assert latest_checkpoint(tmp_path) is None


@needs_gpu
def test_the_share_of_gpu_memory_holds_during_fit_only(tmp_path):
    shares = []
    note = At(1, lambda: shares.append(torch.cuda.get_per_process_memory_fraction()))
    Net(tmp_path, config=RunConfig(gpu_memory_fraction=0.5), device=None).fit(**ROWS, max_steps=1, monitors=[note])

    assert [*shares, torch.cuda.get_per_process_memory_fraction()] == pytest.approx([0.5, 1], abs=0.01)


def test_an_input_with_randomness_is_evaluated_alike_by_a_new_object(tmp_path):
    def noisy():
        return ((torch.tensor(X) + torch.randn(X.shape), Y) for _ in range(2))

    trained = Net(tmp_path, config=RunConfig(tf_random_seed=7)).fit(X, Y, max_steps=2)

    assert Net(tmp_path).evaluate(input_fn=noisy) == trained.evaluate(input_fn=noisy)
