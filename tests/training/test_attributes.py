"""What training changes in plain attributes survives a restart, with no code from the user."""

import collections
import copy
import dataclasses
import enum
import io
import logging
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

from estimator import Ensemble, Estimator, RunConfig, StandardInputStep, latest_checkpoint, load_export, read_history
from estimator.errors import ConfigError
from estimator.run.checkpoints import format
from monitors import BaseMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.training.usual_style import MODELS, Hook, MeanTeacher, Regressor, X, Y, network

CONFIG = RunConfig(tf_random_seed=1, save_checkpoints_steps=4)


def losses(folder):
    return [row["value"] for row in read_history(folder).to_pylist() if row["name"] == "loss"]


def train(kind, folder, steps, *monitors, config=CONFIG):
    return kind(folder, config).fit(X, Y, batch_size=16, max_steps=steps, monitors=list(monitors))


def assert_resumes_exactly(folder, kind, *monitors):
    """Each run has new objects, as a new process would. It stops within an epoch, twice."""
    for name, steps in [("unbroken", 24), ("broken", 10), ("broken", 13), ("broken", 24)]:
        train(kind, folder / name, steps, *(make() for make in monitors))
    assert losses(folder / "broken") == losses(folder / "unbroken")
    assert len(losses(folder / "broken")) == 24


def building(make):
    class Model(Regressor):
        def build(self, features, context):
            return make()

    return Model


class Line(Estimator):
    scale = 1.0

    def build(self, features, context):
        return {"w": np.zeros(4)}

    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"] * self.scale}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.updates = 0

    def forward(self, x):
        self.updates += self.training
        return self.net(x) * min(1, self.updates / 30)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.noise = torch.Generator().manual_seed(3)

    def forward(self, x):
        return self.net(x + 0.1 * torch.randn(x.shape, generator=self.noise))


class Cached(nn.Module):
    """Like a rotary embedding, it would break if its length came back without its buffer."""

    def __init__(self):
        super().__init__()
        self.net = network()
        self.length = 0

    def forward(self, x):
        self.length += 1
        before = self.table if self.length > 1 else torch.zeros(0)
        self.register_buffer("table", torch.cat([before, x[0, :1]]), persistent=False)
        return self.net(x) + self.table.mean()


class LateTeacher(Regressor):
    teacher = None

    def forward(self, module, features, context):
        if context.training and context.step % 6 == 1:
            self.teacher = copy.deepcopy(module).requires_grad_(False)
        return {"scores": (module(features["x"]) - 0.5 * self.teacher(features["x"]))[:, 0]}


class WithFrozenLayer(Regressor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.head = nn.Linear(1, 1).requires_grad_(False)

    def forward(self, module, features, context):
        return {"scores": self.head(module(features["x"]))[:, 0]}


class LateOptimizer(StandardInputStep):
    optimizer = None

    def __call__(self, requests=()):
        module = self.graph.variables
        if self.optimizer is None:
            self.gain = torch.ones(1, requires_grad=True)
            self.optimizer = torch.optim.Adam([*module.parameters(), self.gain], 0.01)
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)
        loss = (module(self.graph.place(self.next_batch())[0]["x"]) * self.gain - 1).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return {"loss": loss.item()}


class Late(Regressor):
    def make_step(self, dataset_fn, distribution):
        return LateOptimizer(dataset_fn, distribution)


@pytest.mark.parametrize("kind", [*MODELS.values(), Late, LateTeacher, *map(building, [Annealed, Noisy, Cached])])
def test_code_in_the_usual_style_resumes_exactly(tmp_path, kind, caplog):
    assert_resumes_exactly(tmp_path, kind)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("kind", [MeanTeacher, LateTeacher, WithFrozenLayer, building(Annealed)])
def test_a_new_object_and_an_export_predict_as_the_model_in_training_did(tmp_path, kind):
    seen = []

    class Predicts(BaseMonitor):
        def before_save(self, step):
            seen[:] = [next(self.estimator.predict(X, iterate_batches=True))["scores"]]

    trained = train(kind, tmp_path / "run", 10, Predicts())
    folder = kind(tmp_path / "run", CONFIG).export(tmp_path / "export")
    exported = load_export(folder, model=kind(tmp_path / "new", CONFIG))
    for model in (trained, kind(tmp_path / "run", CONFIG), exported):
        np.testing.assert_array_equal([each["scores"] for each in model.predict(X)], seen[0])


def test_a_held_module_has_its_attributes_after_a_rerun_and_keeps_them_while_older_weights_predict(tmp_path):
    def script():
        torch.manual_seed(0)
        module = Annealed()
        return module, train(building(lambda: module), tmp_path, 12)

    script()
    module, model = script()
    assert module.updates == 12
    early = model.evaluate(X, Y, checkpoint_path=tmp_path / "ckpt-00000004")
    assert module.updates == 12
    assert model.get_module(tmp_path / "ckpt-00000004").updates == 4
    assert early["loss"] == pytest.approx(((module(torch.from_numpy(X))[:, 0].detach().numpy() - Y) ** 2).mean())


@pytest.mark.parametrize(
    "change",
    [
        lambda module, epoch: setattr(module[2], "p", 0.2 * epoch),
        lambda module, epoch: module[2].train(epoch != 1),
        lambda module, epoch: module[0].requires_grad_(epoch != 1),
    ],
)
def test_what_a_monitor_sets_as_an_epoch_begins_holds_after_a_resume_within_that_epoch(tmp_path, change):
    class Sets(BaseMonitor):
        def epoch_begin(self, epoch):
            change(self.estimator.graph.variables, epoch)

    layers = building(lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 1)))
    assert_resumes_exactly(tmp_path, layers, Sets)


def test_a_monitor_remembers_what_begin_resets_and_a_finished_rerun_has_it_too(tmp_path):
    class Averages(BaseMonitor):
        def __init__(self):
            super().__init__()
            self.steps = []

        def begin(self, max_steps=None):
            super().begin(max_steps)
            self.total = 0.0
            self.last = max_steps

        def step_end(self, step, output):
            super().step_end(step, output)
            self.steps.append(step)
            self.total += output["loss"]
            self.estimator.scale = 1 + self.total / 1000

    assert_resumes_exactly(tmp_path, Line, Averages)
    model = train(Line, tmp_path / "broken", 24, finished := Averages())
    assert finished.steps == list(range(1, 25))
    assert model.scale == 1 + finished.total / 1000
    train(Line, tmp_path / "broken", 26, longer := Averages())
    assert longer.last == 26


def test_what_begin_sets_in_the_model_holds_for_predictions_and_follows_todays_settings(tmp_path):
    class Scales(BaseMonitor):
        def begin(self, max_steps=None):
            super().begin(max_steps)
            self.estimator.scale = 1 / max_steps

    train(Line, tmp_path, 4, Scales())
    assert train(Line, tmp_path, 8, Scales()).scale == 1 / 8
    model = Line(tmp_path, CONFIG)
    model.evaluate(X, Y)
    assert model.scale == 1 / 8


class Phase(enum.IntEnum):
    EARLY = 0
    LATE = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    step: int
    phase: Phase


def test_values_come_back_with_their_types_and_what_was_shared_stays_shared(tmp_path):
    Pair = collections.namedtuple("Pair", ["first", "second"])

    class Keeps(Line):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.by_name = collections.defaultdict(lambda: [0])
            self.counts = np.zeros(3)

    def keep(model, step):
        model.by_name[f"step {step}"].append(step)
        model.counts += 1
        model.shared = [1.5]
        model.values = {
            "queue": collections.deque([Pair(np.float32(1), b"a"), Pair(None, 2**70)], maxlen=3),
            "lists": collections.defaultdict(list, {(1, 2): model.shared}),
            "others": ({3}, frozenset("a"), collections.Counter("aab"), 1j, Record(step, Phase.LATE), float("inf")),
            "arrays": [np.array(["a", "bc"]), np.array(2), torch.ones(2, dtype=torch.bfloat16), torch.ones(2, 3).T],
        }
        model.generators = random.Random(step), np.random.default_rng(step), np.random.RandomState(step)

    trained = train(Keeps, tmp_path, 2, Hook(keep))
    model = Keeps(tmp_path, CONFIG)
    counts = model.counts
    model.evaluate(X, Y)

    assert repr(model.values) == repr(trained.values)
    assert model.values["arrays"][-1].stride() == (1, 3)
    assert model.values["lists"][1, 2] is model.shared
    assert [each.random() for each in model.generators] == [each.random() for each in trained.generators]
    assert (dict(model.by_name), model.by_name["new"]) == (trained.by_name, [0])
    assert counts.tolist() == [2, 2, 2]


def test_a_large_replay_buffer_is_a_few_arrays_and_is_no_part_of_an_export(tmp_path):
    class Fills(BaseMonitor):
        def __init__(self):
            super().__init__()
            self.buffer = collections.deque(maxlen=5000)

        def step_begin(self, step):
            self.buffer.extend((np.full(4, i), i % 3, i / 7, i % 2 == 0, None) for i in range(5000))

    model = train(Line, tmp_path / "run", 1, filled := Fills())
    train(Line, tmp_path / "run", 1, restored := Fills())

    assert repr(restored.buffer[-1]) == repr(filled.buffer[-1])
    assert len(restored.buffer) == 5000
    assert len(format.read(latest_checkpoint(tmp_path / "run")).parts["rank-0"].arrays) < 10
    assert "attributes" not in format.read(model.export(tmp_path / "export")).parts


def test_only_what_bears_on_training_and_cannot_be_stored_is_named(tmp_path, caplog):
    class Base(Line):
        transient = ("cache",)

    class Model(Base):
        transient = ("other",)
        started = None

        def transform(self, features, labels):
            self.started = time.monotonic()
            return features, labels

    def keep(model, step):
        vars(model).update(cache=step, other=lambda: step, count=step, activation=lambda: step)
        vars(model).update(file=io.StringIO(), log=logging.getLogger(str(step)), lock=threading.Lock())

    train(Model, tmp_path, 9, Hook(keep))
    assert [message.split(",")[0] for message in caplog.messages if "transient" in message] == [
        "Training changes model.activation"
    ]
    now = time.monotonic()
    model = train(Model, tmp_path, 9, Hook(keep))
    assert model.count == 9
    assert model.started > now
    assert not {"cache", "other", "file"} & vars(model).keys()


def test_what_the_input_changes_is_not_restored_as_the_input_is_read_again(tmp_path):
    class Reads(Line):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.rng = np.random.default_rng(0)

        def batches(self):
            while True:
                rows = self.rng.integers(len(X), size=8)
                yield X[rows], Y[rows]

    for name, steps in [("unbroken", 12), ("broken", 6), ("broken", 12)]:
        model = Reads(tmp_path / name, CONFIG)
        model.fit(input_fn=model.batches, max_steps=steps)
    assert losses(tmp_path / "broken") == losses(tmp_path / "unbroken")


def test_what_prepare_finds_needs_no_state_dict(tmp_path):
    class Centred(Line):
        def prepare(self, input_fn):
            self.mean = X.mean(axis=0)
            self.scale = 2.0

        def transform(self, features, labels):
            return {"x": features["x"] - self.mean}, labels

    def anneal():
        return Hook(lambda model, step: setattr(model, "scale", model.scale * 0.99))

    assert_resumes_exactly(
        tmp_path, lambda folder, config: Centred(folder, config.replace(on_change="restart")), anneal
    )
    trained = Centred(tmp_path / "broken", CONFIG)
    exported = load_export(trained.export(tmp_path / "export"), model=Centred())
    assert next(exported.predict(X)) == next(trained.predict(X))


def test_building_another_module_during_fit_does_not_reset_the_teacher(tmp_path):
    train(MeanTeacher, tmp_path / "watched", 8, Hook(lambda model, step: model.get_module()))
    train(MeanTeacher, tmp_path / "plain", 8)
    assert losses(tmp_path / "watched") == losses(tmp_path / "plain")


class Cooling(Line):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scale = 1.0
        self.seen = np.zeros(1)

    def forward(self, variables, features, context):
        self.scale *= 0.9
        self.seen += 1
        return {"scores": super().forward(variables, features, context)["scores"] + self.seen}


def test_the_same_object_restarts_from_its_first_attributes_and_evaluation_does_not_disturb_it(tmp_path):
    model = Cooling(tmp_path / "run", CONFIG.replace(on_change="restart"))
    model.fit(X, Y, batch_size=8, max_steps=6)
    model.fit(X, Y, batch_size=16, max_steps=6).evaluate(X, Y)
    model.fit(X, Y, batch_size=16, max_steps=12)

    train(Cooling, tmp_path / "fresh", 12)
    assert losses(tmp_path / "run") == losses(tmp_path / "fresh")


def test_an_assignment_after_training_wins_over_the_checkpoint(tmp_path):
    model = train(Line, tmp_path, 4, Hook(lambda model, step: setattr(model, "scale", step)))
    model.scale = 0
    assert not any(each["scores"] for each in model.predict(X))
    assert model.fit(X, Y, batch_size=16, max_steps=5).scale == 0
    assert train(Line, tmp_path, 5).scale == 0


def test_an_ensemble_keeps_its_members_attributes(tmp_path):
    def ensemble():
        return Ensemble([building(Annealed)()], folds=2, model_dir=tmp_path, config=CONFIG)

    trained = ensemble().fit(X, Y, batch_size=16, max_steps=4)
    assert next(ensemble().predict(X))["scores"] == next(trained.predict(X))["scores"] != 0


def resume_on_a_worker(folder):
    ends = {}
    for name, steps in [("unbroken", 12), ("broken", 6), ("broken", 12)]:
        config = RunConfig(tf_random_seed=1)
        model = train(MODELS["bptt"], folder / name, steps, config=config)
        ends[name] = model.graph.variables.hidden[0].tolist()
    return ends


def test_each_worker_gets_its_own_attributes_back(tmp_path):
    chief, other = results_of(run_cluster(tmp_path, resume_on_a_worker, tmp_path / "runs", worker=2))
    assert chief["broken"] == chief["unbroken"] != other["unbroken"] == other["broken"]


def test_a_replay_restores_the_attributes(tmp_path):
    train(MODELS["bptt"], tmp_path, 12)
    assert MODELS["bptt"](tmp_path, CONFIG).replay(11, X, Y, batch_size=16).faithful


def test_a_jax_step_may_keep_its_optimizer_state_and_its_key(tmp_path):
    jax = pytest.importorskip("jax")
    import optax

    from estimator.backends.jax import JaxEstimator

    class OwnStep(StandardInputStep):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.key = jax.random.key(0)
            self.weights = jax.numpy.zeros(4)
            self.adam = optax.adam(0.1)
            self.slots = self.adam.init(self.weights)

        def __call__(self, requests=()):
            self.next_batch()
            self.key, key = jax.random.split(self.key)
            updates, self.slots = self.adam.update(jax.random.normal(key, 4), self.slots)
            self.weights += updates
            return {"loss": float(self.weights.sum())}

    class Model(JaxEstimator):
        build = Line.build

        def make_step(self, dataset_fn, distribution):
            return OwnStep(dataset_fn, distribution)

    assert_resumes_exactly(tmp_path, Model)


def test_a_step_may_return_its_torch_optimizers_state_dict(tmp_path):
    class SavingStep(StandardInputStep):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.adam = torch.optim.Adam(self.graph.variables.parameters(), lr=0.01)

        def __call__(self, requests=()):
            loss = self.graph.variables(self.graph.place(self.next_batch())[0]["x"]).square().mean()
            self.adam.zero_grad()
            loss.backward()
            self.adam.step()
            return {"loss": loss.item()}

        def state_dict(self):
            return self.adam.state_dict()

        def load_state_dict(self, state):
            self.adam.load_state_dict(state)

    class Model(Regressor):
        def make_step(self, dataset_fn, distribution):
            return SavingStep(dataset_fn, distribution)

    assert_resumes_exactly(tmp_path, Model)
    assert "attributes" not in format.read(latest_checkpoint(tmp_path / "broken")).parts["rank-0"].state()


def test_a_layer_outside_the_module_that_gets_gradients_is_refused(tmp_path):
    model = WithFrozenLayer(tmp_path, CONFIG)
    model.head.requires_grad_(True)
    with pytest.raises(ConfigError, match=r"gradients for .*model\.head\.weight.*requires_grad_\(False\)"):
        model.fit(X, Y, max_steps=2)
    assert latest_checkpoint(tmp_path) is None


def test_a_scheduler_made_in_make_optimizer_is_refused_unless_something_steps_it(tmp_path):
    def keeping_it_as(name):
        class Model(Regressor):
            def make_optimizer(self, module):
                optimizer = torch.optim.SGD(module.parameters(), lr=0.05)
                setattr(self, name, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 20)))
                return optimizer

        return Model

    class Steps(BaseMonitor):
        def post_step(self, step, session):
            self.estimator.stepped_by_monitor.step()

    with pytest.raises(ConfigError, match="makes a scheduler that nothing would step"):
        train(keeping_it_as("forgotten"), tmp_path / "idle", 2)
    assert_resumes_exactly(tmp_path / "monitor", keeping_it_as("stepped_by_monitor"), Steps)
    assert_resumes_exactly(tmp_path / "given", keeping_it_as("scheduler"))
