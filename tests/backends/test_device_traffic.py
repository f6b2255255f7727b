"""What would cost memory or time on a GPU, counted on the CPU."""

import collections
import contextlib
import functools
import gc
import weakref
from unittest import mock

import numpy as np
import pytest

from estimator import Objective, RunConfig
from estimator.errors import ConfigError
from monitors import BaseMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import At, make_rows, weights_of

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from estimator.backends.torch import TorchEstimator, Updater, transfers  # noqa: E402

X, Y = make_rows()
ROWS = {"x": X[:40], "y": Y[:40], "batch_size": 10}
SEEDED = RunConfig(tf_random_seed=1)
WIDTH = 101  # No other tensor has a multiple of it as its size.
WEIGHTS = 4  # Of that size.


class Net(TorchEstimator):
    def build(self, features, context):
        return nn.Sequential(nn.Linear(3, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))

    def forward(self, module, features, context):
        return {"wide": module(features["x"])}

    def loss(self, predictions, labels):
        return (predictions["wide"].mean(1) - labels) ** 2


class ByHand(Net):
    def train_step(self, module, optimizers, features, labels, context):
        optimizers[0].zero_grad()
        loss = self.objective(module, features, labels, context).loss
        loss.backward()
        optimizers[0].step()
        return {"loss": loss}


class KeepsItsModule(Net):
    def build(self, features, context):
        self.net = super().build(features, context)
        return self.net


class CountsItsCalls(Net):
    def forward(self, module, features, context):
        module.calls = getattr(module, "calls", 0) + 1
        return super().forward(module, features, context)


@contextlib.contextmanager
def counting():
    """Counts the calls for which the host would wait, by whether they fetch a wide tensor or another."""
    counts = collections.Counter()

    def counted(method):
        def call(tensor, *args):
            counts["wide" if tensor.numel() % WIDTH == 0 else "small"] += 1
            return method(tensor, *args)

        return call

    names = ("cpu", "item", "tolist", "__bool__", "__float__", "__int__")
    with mock.patch.multiple(torch.Tensor, **{name: counted(getattr(torch.Tensor, name)) for name in names}):
        yield counts


def traffic_of_step(model, action=lambda session: None):
    """Returns the counts of an ordinary step, and what `action` adds to those of the next."""
    marks = {}

    class Marks(BaseMonitor):
        def step_begin(self, step):
            marks[step] = counts.copy()
            return super().step_begin(step)

        def post_step(self, step, session):
            if step == 3:
                action(session)

    with counting() as counts:
        model.fit(**ROWS, max_steps=5, monitors=[Marks()])
    ordinary = marks[3] - marks[2]
    return ordinary, marks[4] - marks[3] - ordinary


# Transfers and waits.

SGD = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)  # Adam reads step counts, which are always on the host.


@pytest.mark.parametrize("kind", [Net, ByHand])
@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.9, "gradient_clip_norm": 1}])
def test_a_step_fetches_only_its_loss(tmp_path, kind, options):
    ordinary, _ = traffic_of_step(kind(tmp_path, SEEDED, optimizer=SGD, **options))

    # For the step's own check, the record and NanLoss. CUDA omits the first, and the others read a copy, a step late.
    assert ordinary == {"small": 3}


@pytest.mark.parametrize(("metrics", "fetched"), [(None, {"small": 4}), (["mean"], {"small": 4, "wide": 4})])
@pytest.mark.parametrize("ema_decay", [None, 0.9])
def test_a_validation_fetches_each_batchs_loss_and_predictions_only_for_a_metric(tmp_path, metrics, fetched, ema_decay):
    metrics = metrics and {"mean": lambda predictions, labels: predictions["wide"].mean(1)}
    model = Net(tmp_path, SEEDED, optimizer=SGD, ema_decay=ema_decay)

    assert traffic_of_step(model, lambda session: session.evaluate(**ROWS, metrics=metrics))[1] == fetched


@pytest.mark.parametrize(("ema_decay", "sets"), [(None, 2), (0.9, 3)])
def test_a_save_fetches_each_weight_slot_and_average_once(tmp_path, ema_decay, sets):
    model = Net(tmp_path, SEEDED, optimizer=SGD, ema_decay=ema_decay)

    assert traffic_of_step(model, lambda session: session.request_checkpoint())[1] == {"wide": sets * WEIGHTS}


def test_a_monitor_that_reads_one_variable_fetches_one(tmp_path):
    model = Net(tmp_path, SEEDED, optimizer=SGD)

    assert traffic_of_step(model, lambda session: model.get_variable_value("0.bias"))[1] == {"wide": 1}


def test_a_replay_fetches_each_weight_once(tmp_path):
    model = Net(tmp_path, SEEDED.replace(save_checkpoints_steps=1), optimizer=SGD).fit(**ROWS, max_steps=2)
    with counting() as counts:
        assert model.replay(2, **ROWS).faithful

    assert counts["wide"] == WEIGHTS
    assert counts["small"] < 20  # Losses, norms, and a few values that stand for each weight.


def test_evaluating_and_exporting_a_checkpoint_fetch_no_weight(tmp_path):
    model = Net(tmp_path / "run", SEEDED).fit(**ROWS, max_steps=1)
    with counting() as counts:
        model.evaluate(**ROWS)
        model.export(tmp_path / "exports")

    assert not counts["wide"]


def test_without_labels_or_metrics_the_predictions_still_tell_the_number_of_examples(tmp_path):
    class Unlabelled(Net):
        def forward(self, module, features, context):
            return {"wide": module(features["x"].transpose(0, 1)).mean(1)}

        def objective(self, module, features, labels, context):
            predictions = self.forward(module, features, context)
            return Objective(predictions["wide"].square().mean(), predictions=predictions)

    def batches():
        return [{"x": np.ones((7, 2, 3), np.float32), "id": np.arange(2)}]

    model = Unlabelled(tmp_path).fit(input_fn=batches)
    with counting() as counts:
        assert model.evaluate(input_fn=batches)["examples"] == 2
    assert not counts["wide"]


def traffic_of_a_save(folder):
    model = Net(folder / "run", RunConfig(), optimizer=SGD, ema_decay=0.9, device="cpu")
    with counting() as counts:
        model.fit(**ROWS, max_steps=2)
    return counts["wide"]


def test_only_the_chief_fetches_a_replicated_model(tmp_path):
    chief, other = results_of(run_cluster(tmp_path, traffic_of_a_save, tmp_path, worker=2))

    assert chief >= 3 * WEIGHTS
    assert other == 0


# Pinned memory.


@pytest.fixture
def pinned(monkeypatch):
    """Treats the CPU as a device that is reached through pinned memory, and lists the tensors that ask for that."""
    tensors = []

    def pinning(make):
        def call(*args, pin_memory=False, **options):
            tensor = make(*args, **options)
            if pin_memory:
                tensors.append(tensor)
            return tensor

        return call

    monkeypatch.setattr(torch, "empty", pinning(torch.empty))
    monkeypatch.setattr(torch, "empty_like", pinning(torch.empty_like))
    monkeypatch.setattr(transfers, "can_pin", lambda device: True)
    monkeypatch.setattr(transfers, "is_accelerator", lambda device: True)
    monkeypatch.setattr(transfers, "download", copying(transfers.download))
    return tensors


def copying(download):
    return lambda tensor: download(tensor.clone())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_save_from_a_device_is_copied_once_into_pinned_memory_and_resumes_exactly(tmp_path, request, dtype):
    class Typed(Net):
        def build(self, features, context):
            return super().build(features, context).to(dtype)

    def train(folder, max_steps):
        return Typed(tmp_path / folder, SEEDED, optimizer=SGD, ema_decay=0.9).fit(**ROWS, max_steps=max_steps)

    plain = train("plain", 5)
    pinned = request.getfixturevalue("pinned")
    with mock.patch.object(np, "copyto", wraps=np.copyto) as copied:
        train("pinned", 3)

    assert sum(tensor.numel() % WIDTH == 0 for tensor in pinned) == 3 * WEIGHTS
    assert not [call for call in copied.call_args_list if call.args[0].size % WIDTH == 0]
    np.testing.assert_equal(weights_of(train("pinned", 5)), weights_of(plain))


def test_array_batches_are_pinned_in_the_type_that_the_module_takes(tmp_path, pinned):
    features, labels = Net(tmp_path).graph.place(({"x": np.ones((2, 3)), "id": np.int32([1, 2])}, np.zeros(2)))

    assert list(map(id, pinned)) == [id(features["x"]), id(features["id"]), id(labels)]
    assert [each.dtype for each in pinned] == [torch.float32, torch.int64, torch.float32]
    assert features["id"].tolist() == [1, 2]


# What stays on the device.


def tensors_alive():
    """Returns how many separate WIDTH by WIDTH tensors there are: weights, gradients, slots and averages."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    return len({each.data_ptr() for each in tensors if each.shape == (WIDTH, WIDTH)})


@pytest.mark.parametrize(
    ("kind", "options"), [(Net, {"ema_decay": 0.9}), (ByHand, {}), (KeepsItsModule, {}), (CountsItsCalls, {})]
)
def test_the_device_holds_one_module_and_nothing_else_when_another_is_loaded(tmp_path, monkeypatch, kind, options):
    others = tensors_alive()
    model = kind(tmp_path, SEEDED, **options).fit(**ROWS, max_steps=2)
    alive = []
    move = nn.Module.to
    monkeypatch.setattr(nn.Module, "to", lambda *args: alive.append(tensors_alive() - others) or move(*args))

    model.evaluate(**ROWS)
    model.get_module()
    next(model.predict(X))
    assert alive == [1, 1, 1]

    model.fit(**ROWS, max_steps=3, monitors=[At(3, lambda: alive.append(tensors_alive() - others))])
    assert alive[-1] == (5 if options else 4)  # The weight, its gradient, Adam's two moments, and any average.


def test_the_trained_module_comes_back_if_it_is_asked_for_after_it_has_made_way(tmp_path):
    model = Net(tmp_path, SEEDED, ema_decay=0.9).fit(**ROWS, max_steps=3)
    trained = model.graph.variables[0].weight.tolist()
    first = weakref.ref(model.graph.variables)
    scores = model.evaluate(**ROWS)

    assert first() is None
    assert model.graph.variables[0].weight.tolist() == trained
    assert model.evaluate(**ROWS) == scores


def test_a_lightning_module_is_left_without_gradients_or_slots(tmp_path):
    lightning = pytest.importorskip("lightning")
    from estimator.integrations.lightning import LightningEstimator

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(WIDTH, WIDTH)

        def training_step(self, batch, index):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    others = tensors_alive()
    model = LightningEstimator(Module(), tmp_path)
    model.fit(torch.utils.data.DataLoader(torch.ones(4, WIDTH), batch_size=2), max_steps=2)

    assert tensors_alive() - others == 1


def test_jax_keeps_one_set_of_weights_on_the_device_and_brings_the_trained_ones_back(tmp_path):
    jax = pytest.importorskip("jax")
    optax = pytest.importorskip("optax")
    from estimator.backends.jax import JaxEstimator

    class Wide(JaxEstimator):
        def build(self, features, context):
            return {"w": jax.random.normal(context.rng, (3, WIDTH))}

        def forward(self, variables, features, context):
            return {"wide": features["x"] @ variables["w"]}

        loss = Net.loss

    def arrays_alive():
        gc.collect()
        return sum(each.shape == (3, WIDTH) for each in jax.live_arrays())

    model = Wide(tmp_path, SEEDED, optimizer=optax.contrib.schedule_free_adamw(), ema_decay=0.9)
    trained = model.fit(**ROWS, max_steps=2).graph.variables["w"].tolist()
    model.evaluate(**ROWS)
    assert arrays_alive() == 1
    weights = model.get_module()
    assert arrays_alive() == len(weights)
    assert model.graph.variables["w"].tolist() == trained


def test_slots_that_were_made_before_the_module_moved_follow_it():
    module = nn.Linear(3, 1)
    optimizer = torch.optim.Adagrad(module.parameters())
    for parameter in module.parameters():  # As `to` moves them to a GPU: the objects stay.
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to("meta")))
    Updater(module, optimizer)

    slots = optimizer.state[module.bias]
    assert {key: slot.device.type for key, slot in slots.items()} == {
        "sum": "meta",
        "step": "cpu",
    }


# A real GPU.

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


@needs_gpu
def test_on_a_gpu_evaluate_after_fit_has_room_for_only_one_module(tmp_path):
    class Ballasted(Net):
        def build(self, features, context):
            module = super().build(features, context)
            module.ballast = nn.Parameter(torch.zeros(2**26), requires_grad=False)
            return module

    model = Ballasted(tmp_path, save_frozen=True).fit(**ROWS, max_steps=2)
    after_fit = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model.evaluate(**ROWS)

    assert torch.cuda.max_memory_allocated() < after_fit + 2**27  # Half the ballast.


@needs_gpu
def test_on_a_gpu_an_optimizer_that_was_made_on_the_cpu_trains(tmp_path):
    module = nn.Linear(3, WIDTH)

    class Given(Net):
        def build(self, features, context):
            return module

    optimizer = torch.optim.Adagrad(module.parameters())
    Given(tmp_path, optimizer=optimizer).fit(**ROWS, max_steps=2)

    assert optimizer.state[module.bias]["sum"].is_cuda


# Apple's GPU.


def test_mps_is_accepted_only_where_there_is_one_and_its_generator_follows_the_seed(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="There is no device 'mps'"):
        Net(tmp_path, device="mps")

    generator = torch.Generator().manual_seed(7)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch._C, "_has_mps", True)
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator)
    graph = Net(tmp_path, device="mps").graph
    with graph.own_generators():
        graph.reseed("step")
        assert generator.initial_seed() == torch.initial_seed()

    assert graph.device == torch.device("mps:0")
    assert generator.initial_seed() == 7


def test_jax_counts_examples_without_labels_alike_with_and_without_a_metric(tmp_path):
    jnp = pytest.importorskip("jax.numpy")
    from estimator.backends.jax import JaxEstimator

    class Graphs(JaxEstimator):
        def build(self, features, context):
            return {"w": jnp.ones(2)}

        def objective(self, variables, features, labels, context):
            scores = {name: features[name] @ variables["w"] for name in ("nodes", "graphs")}
            return Objective(scores["graphs"].mean(), predictions=scores)

    def batches():
        return [{"nodes": np.ones((nodes, 2)), "graphs": np.full((3, 2), float(nodes))} for nodes in (9, 5)]

    model = Graphs(tmp_path).fit(input_fn=batches, max_steps=1)
    plain = model.evaluate(input_fn=batches)
    measured = model.evaluate(input_fn=batches, metrics={"score": lambda predictions, labels: predictions["graphs"]})

    assert plain["examples"] == measured["examples"] == 6
    assert plain["loss"] == measured["loss"]
