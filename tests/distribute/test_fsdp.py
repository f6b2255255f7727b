"""`fsdp=True` on real workers. Starting them is slow, so each launch makes several checks."""

import functools
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import estimator
from estimator import RunConfig
from estimator.backends.torch import TorchEstimator
from estimator.errors import ClusterError, ConfigError
from estimator.run.checkpoints import format
from estimator.run.inspection import describe
from monitors import BaseMonitor, ExportMonitor, NanLoss, SummarySaver, ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import Crash, crash_at

_RNG = np.random.default_rng(0)
X, WEIGHTS = _RNG.normal(size=(25, 3)).astype(np.float32), _RNG.random(25).astype(np.float32)
Y, FEATURES = np.abs(X).sum(1), {"x": X, "weight": WEIGHTS}
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5)


class Network(nn.Module):
    """It has uneven and empty slices, and tied, frozen, unused and scalar parameters."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.head, self.unused = nn.Linear(3, 5), nn.Linear(5, 1), nn.Linear(2, 2)
        blocks = [nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Dropout(dropout)) for _ in range(4)]
        self.blocks, self.gain = nn.ModuleList(blocks), nn.Parameter(torch.tensor(1.5, device="cpu"))
        self.blocks[3][0].weight = self.blocks[2][0].weight
        self.first.bias.requires_grad_(False)

    def encode(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return x * self.gain


class Model(TorchEstimator):
    def __init__(self, model_dir, *, saves=2, optimizer=ADAMW, fsdp=True, **options):
        saving = {"save_checkpoints_steps": saves, "save_checkpoints_secs": None, "keep_checkpoint_max": 2}
        config = RunConfig(tf_random_seed=1, cluster_timeout_secs=30, **saving)
        super().__init__(model_dir, config, optimizer=optimizer, fsdp=fsdp, device="cpu", **options)

    def build(self, features, context):
        return Network(**self.params)

    def forward(self, module, features, context):  # It never calls the module itself.
        return {"scores": module.head(module.encode(features["x"]))[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2

    def train(self, steps, *monitors, **options):
        """An epoch ends with a batch of one row, for which the other workers are idle."""
        return self.fit(FEATURES, Y, batch_size=8, max_steps=steps, monitors=monitors, **options)

    def values(self):
        return {name: self.get_variable_value(name).tolist() for name in self.get_variable_names()}


class Penalised(Model):
    def penalty(self, module):
        return 0.1 * sum(each.square().sum() for each in module.parameters())


class OnMeta(Model):
    def build(self, features, context):
        with torch.device("meta"):
            return Network()


class ShardedByBuild(OnMeta):
    def build(self, features, context):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        module, mesh = super().build(features, context), init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        fully_shard(module.blocks[0], mesh=mesh)
        return module


class Reused(Model):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        torch.manual_seed(0)
        self.module = Network()

    def build(self, features, context):
        return self.module


class Reader(BaseMonitor):
    """It runs on the chief alone."""

    transient = ("seen",)

    def __init__(self):
        super().__init__()
        self.seen = []

    def step_begin(self, step):
        super().step_begin(step)
        self.seen.append(self.session.variable("blocks.0.0.weight").sum().item())
        return ["grad_norm", "head.weight"]

    def step_end(self, step, output):
        super().step_end(step, output)
        self.seen += [output["grad_norm"], output["head.weight"].sum().item()]

    def end(self, session=None):
        super().end(session)
        self.seen.append(self.estimator.get_variable_value("first.weight").sum().item())


def contents(path):
    parts = format.read(estimator.latest_checkpoint(path)).parts
    arrays = {f"{name}/{key}": each for name, part in parts.items() for key, each in part.arrays.items()}
    return {name: np.asarray(each).tobytes() for name, each in arrays.items() if not name.startswith("rank")}


def variants(folder):
    results = {}
    for name, (kind, options) in {
        "clipped": (Model, {"gradient_clip_norm": 0.5, "ema_decay": 0.5, "weight_column_name": "weight"}),
        "accumulated": (Model, {"accumulate_steps": 2, "weight_column_name": "weight"}),
        "penalised": (Penalised, {}),
        "sharded": (ShardedByBuild, {}),
        "reused": (Reused, {}),
        "unsaved": (Model, {"saves": None}),
    }.items():
        reader, validator = Reader(), ValidationMonitor(FEATURES, Y, batch_size=12, every_n_steps=2)
        model = kind(folder / name, **options)
        model.train(4, reader, *[validator] * (name == "clipped"), skip_steps=[3])
        scores = {"best": validator.best_value or 0, "loss": model.evaluate(FEATURES, Y)["loss"], "seen": reader.seen}
        if name in ("reused", "unsaved"):
            model.train(5, skip_steps=[3])
        results[name] = model.values() | scores

    replay = Model(folder / "accumulated", accumulate_steps=2, weight_column_name="weight").replay(
        2, FEATURES, Y, batch_size=8
    )
    assert replay.faithful
    results["replay"] = replay.gradient_norms | {each["source"]: each["loss"] > 0 for each in replay.examples}

    guard, bad = NanLoss(max_skips=1), np.where(np.arange(8)[:, None] == 7, np.nan, X[:8]).astype(np.float32)
    model = Model(folder / "poisoned").fit(input_fn=lambda: [(bad, Y[:8]), (X[:8], Y[:8])], monitors=[guard])
    results["poisoned"] = model.values() | {"skipped": guard.skipped_steps}
    return results


def test_sharded_training_gives_what_one_process_does(tmp_path):
    found = results_of(run_cluster(tmp_path / "logs", variants, tmp_path / "two", worker=2))[0]
    for case, expected in variants(tmp_path / "one").items():
        assert found[case].keys() == expected.keys()
        for name, value in expected.items():
            np.testing.assert_allclose(found[case][name], value, rtol=2e-4, atol=1e-5, err_msg=f"{case}: {name}")


def resumable(folder, **options):
    return Model(folder, params={"dropout": 0.2}, ema_decay=0.5, **options)


def train_and_crash(folder):
    slices = []

    class Look(BaseMonitor):
        def begin(self, max_steps=None):
            super().begin(max_steps)
            module = self.estimator.graph.variables
            slices.extend([type(each).__name__ for each in module.blocks] + [*module.first.weight.to_local().shape])

    monitors = Look(), SummarySaver(save_steps=2, histograms=True), ExportMonitor(4, folder / "exports")
    resumable(folder / "straight").train(7, *monitors)
    half = functools.partial(resumable, autocast="float16", gradient_clip_norm=1)
    half(folder / "half").train(3)
    resumable(folder / "broken").train(3)
    resumable(folder / "broken").train(7)
    with pytest.raises((Crash, ClusterError)):
        resumable(folder / "crashed").train(7, crash_at(3))
    return slices


def resume_without_change(folder):
    """A skipped step changes nothing, so its checkpoint shows what was restored."""
    step = int(estimator.load_variable(folder, "global_step")) + 1
    resumable(folder).train(step, skip_steps=[step])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    chief, _ = results_of(run_cluster(folder / "logs", train_and_crash, folder, worker=2))
    assert chief == ["FSDPSequential", "FSDPSequential", "Sequential", "Sequential", 3, 3]
    return folder


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(runs):
    assert contents(runs / "broken") == contents(runs / "straight")
    assert estimator.latest_checkpoint(runs / "crashed").name == "ckpt-00000002"


def test_float16_overflows_leave_out_the_update_on_every_worker(runs):
    state = format.read(estimator.latest_checkpoint(runs / "half")).parts["optimizer"].state()
    assert state["scaler"]["scale"] == 2**13  # It has halved at each step.
    assert not state["slots"]


def test_each_worker_writes_only_its_slices(runs):
    folder = estimator.latest_checkpoint(runs / "straight")
    slices = [safetensors.numpy.load_file(folder / f"variables-shard-{rank}.safetensors") for rank in range(2)]
    assert [each["first.weight"].shape for each in slices] == [(3, 3), (2, 3)]
    assert list(safetensors.numpy.load_file(folder / "variables.safetensors")) == ["gain"]
    whole = np.concatenate([each["first.weight"] for each in slices])
    np.testing.assert_array_equal(estimator.load_variable(folder, "first.weight"), whole)
    assert len(estimator.list_checkpoints(runs / "broken")) == 2


def test_one_process_reads_a_sharded_checkpoint(runs, tmp_path):
    model = resumable(runs / "straight", fsdp=False)
    assert {"name": "first.weight", "shape": [5, 3], "dtype": "float32"} in describe(model.model_dir, True)["variables"]
    module = model.get_module()
    with torch.no_grad():
        loss = model.loss(model.forward(module, {"x": torch.tensor(X)}, None), torch.tensor(Y)).mean().item()
    assert model.evaluate(FEATURES, Y)["loss"] == pytest.approx(loss)
    assert Model(tmp_path / "warm", warm_start_from=model.model_dir).evaluate(FEATURES, Y)["loss"] == pytest.approx(
        loss
    )
    export = model.export(tmp_path / "export")
    assert model.export(tmp_path / "export") == export
    assert not list(export.glob("*-shard-*"))
    for name, array in safetensors.numpy.load_file(export / "variables.safetensors").items():
        np.testing.assert_array_equal(array, module.state_dict()[name])


def resume_and_warm_start(folder, source):
    resume_without_change(folder / "run")
    model = OnMeta(folder / f"warm{torch.distributed.get_world_size()}", warm_start_from=source)
    return model.train(1, skip_steps=[1]).values()


def test_any_number_of_workers_restores_every_tensor_exactly(runs, tmp_path):
    shutil.copytree(runs / "broken", tmp_path / "run")
    expected, average = contents(tmp_path / "run"), resumable(runs / "broken").get_module().state_dict()
    for workers in (3, 1, 2):
        if workers == 1:
            resume_without_change(tmp_path / "run")
            assert not list(estimator.latest_checkpoint(tmp_path / "run").glob("*shard*"))
        else:
            endings = run_cluster(tmp_path / "logs", resume_and_warm_start, tmp_path, runs / "broken", worker=workers)
            assert results_of(endings)[0] == {name: each.tolist() for name, each in average.items()} | {
                "global_step": 1
            }
        assert contents(tmp_path / "run") == expected


def test_a_damaged_slice_falls_back_to_the_checkpoint_before(runs, tmp_path):
    shutil.copytree(runs / "broken", tmp_path / "run")
    path = estimator.latest_checkpoint(tmp_path / "run") / "variables-shard-1.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))
    assert estimator.load_variable(tmp_path / "run", "global_step") == 6


class Routed(Model):
    def forward(self, module, features, context):
        return {"scores": module.blocks[torch.distributed.get_rank()](module.first(features["x"]))[:, 0]}


class Predicts(BaseMonitor):
    def post_step(self, step, session):
        next(self.estimator.predict(FEATURES))


class Spoils(BaseMonitor):
    run_on_all_workers = True

    def post_step(self, step, session):
        if step == 4 and not session.is_chief:
            self.estimator.graph.variables.unused.weight.detach().to_local().fill_(torch.nan)


def misuse(folder, case):
    from estimator.run.checkpoints import shard_writer

    shard_writer._PROBE_SECS = 0.2
    if case == "unshared":
        Model(folder / str(os.getpid())).train(2)
    elif case == "routed":
        Routed(folder / "run").train(2)
    else:
        Model(folder / "run").train(6, Predicts() if case == "alone" else Spoils())


@pytest.mark.parametrize(
    ("case", "message", "saved"),
    [
        ("unshared", "model_dir must be on shared storage", []),
        ("routed", "the chief is at the block 'blocks.0' and the worker of rank 1 at the block 'blocks.1'", []),
        ("alone", "no worker can run the model in training by itself", []),
        ("spoiled", "variable 'unused.weight' is not finite, so no checkpoint was written", ["ckpt-00000002"]),
    ],
)
def test_what_cannot_work_stops_all_workers_with_its_cause(tmp_path, case, message, saved):
    for ending in run_cluster(tmp_path / "logs", misuse, tmp_path, case, worker=2).values():
        assert ending.status == 1
        assert message in ending.log
    assert [path.name for path in tmp_path.glob("*/ckpt-*")] == saved


def test_options_that_cannot_go_with_fsdp_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="fsdp cannot go with save_frozen=False"):
        Model(tmp_path, save_frozen=False)
    with pytest.raises(ConfigError, match="fsdp cannot go with virtual_workers"):
        TorchEstimator(tmp_path, RunConfig(virtual_workers=2), fsdp=True)


def test_a_torch_that_is_too_old_to_shard_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.delattr("torch.distributed.fsdp.FSDPModule.set_reduce_scatter_unused_params")  # As up to 2.12.

    with pytest.raises(ConfigError, match=r"fsdp needs torch 2\.13 or later"):
        Model(tmp_path)


def test_a_meta_tensor_that_nothing_fills_is_refused(tmp_path):
    class Unfilled(Model):
        def build(self, features, context):
            module = Network()
            module.extra = nn.Parameter(torch.empty(2, device="meta"))
            return module

    with pytest.raises(ConfigError, match=r"extra.* on the meta device"):
        Unfilled(tmp_path).train(1)
