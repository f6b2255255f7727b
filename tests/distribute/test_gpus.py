"""Each decision about GPUs, with faked ones. The tests at the end need real ones."""

import contextlib
import functools
import json
import os
import types
from unittest import mock

import numpy as np
import pytest

from estimator import RunConfig
from estimator.errors import ClusterError, ConfigError
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import At, Crash, make_rows, weights_of

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

from estimator.backends.torch import devices  # noqa: E402
from estimator.distribute import connect  # noqa: E402
from tests.distribute.torch_models import Regressor  # noqa: E402

X, Y = make_rows()
HOSTS = {"chief": ["a:1"], "worker": ["b:1", "A:2", "a:3"], "ps": ["a:4"]}
SLURM = {"WORLD_SIZE": "8", "RANK": "6", "MASTER_ADDR": "a", "MASTER_PORT": "1", "SLURM_LOCALID": "2"}


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"It needs {count} GPU(s).")


def task(kind, index=0, cluster=HOSTS):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


@pytest.fixture
def machine(monkeypatch):
    """Fakes `count` GPUs, well enough for a run to get as far as `build`."""
    current = [0]

    def set_device(device):
        current[0] = getattr(device, "index", device)

    @contextlib.contextmanager
    def using(device):
        before = current[0]
        set_device(device)
        try:
            yield
        finally:
            set_device(before)

    def machine(count, variables):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        fakes = {"is_available": lambda: True, "device_count": lambda: count, "init": lambda: None}
        fakes |= {"current_device": lambda: current[0], "set_device": set_device, "device": using}
        fakes["get_device_name"] = lambda device: "A fake"
        for name, fake in (fakes | {"default_generators": [torch.Generator() for _ in range(count)]}).items():
            monkeypatch.setattr(torch.cuda, name, fake)

    return machine


@pytest.mark.parametrize(
    ("count", "variables", "index"),
    [
        (4, {}, 0),
        (4, {"LOCAL_RANK": "1"}, 1),
        (1, {"LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "3"}, 0),
        (1, {"LOCAL_RANK": "3"}, 0),
        (2, {"LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "6,7"}, 1),
        (4, SLURM, 2),
        (4, task("chief"), 0),
        (4, task("worker", 0), 0),
        (4, task("worker", 1), 1),
        (4, task("worker", 2), 2),
        (4, task("worker", 1, {"worker": ["localhost:1", "127.0.0.1:2"]}), 1),
    ],
)
def test_a_worker_takes_its_own_gpu(tmp_path, machine, count, variables, index):
    machine(count, variables)

    assert Regressor(tmp_path).graph.device == torch.device("cuda", index)
    assert torch.cuda.current_device() == index


@pytest.mark.parametrize(("rank", "message"), [("2", "this machine has 2 GPUs"), ("x", "LOCAL_RANK must be a whole")])
def test_a_local_rank_without_a_gpu_is_refused(tmp_path, machine, rank, message):
    machine(2, {"LOCAL_RANK": rank})

    with pytest.raises(ConfigError, match=message):
        Regressor(tmp_path)


def test_build_works_on_the_cpu_while_the_chosen_gpu_is_current(tmp_path, machine):
    class Probe(Regressor):
        def build(self, features, context):
            raise Crash(context.rng.device.type, features["x"].device.type, torch.cuda.current_device())

    machine(4, {"LOCAL_RANK": "1"})
    with pytest.raises(Crash) as raised:
        Probe(tmp_path, device="cuda:3").fit(X, Y, max_steps=1)

    assert raised.value.args == ("cpu", "cpu", 3)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    ("gpus", "message"), [(["A", "B", "B"], "ranks 1 and 2 are on the same"), (["A", None], "CPU")]
)
def test_devices_that_nccl_cannot_join_are_refused(gpus, message):
    def check(gpus):
        workers = types.SimpleNamespace(num_replicas=len(gpus), gather=lambda own, purpose: [own, *gpus[1:]])
        with mock.patch("torch.cuda.get_device_properties", return_value=types.SimpleNamespace(uuid=gpus[0])):
            devices.check_devices(torch.device("cuda:0"), workers)

    check(["A", "B"])
    with pytest.raises(ConfigError, match=message):
        check(gpus)


def gpu_shown_to_jax(folder, variables):
    import jax

    from tests.distribute.jax_models import Regressor

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(variables)
    with mock.patch("glob.glob", return_value=["/dev/nvidia0", "/dev/nvidia1"]):
        Regressor(folder)
    return jax.config.read("jax_cuda_visible_devices")


@pytest.mark.parametrize(
    ("variables", "shown"),
    [({}, "all"), (task("worker", 1), "1"), ({"LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "3"}, "0")],
)
def test_jax_is_shown_the_workers_own_gpu(tmp_path, variables, shown):
    assert results_of(run_cluster(tmp_path, gpu_shown_to_jax, tmp_path, variables, chief=1)) == [shown]


def ways_of_leaving():
    """Really aborts or destroys a gloo group, which passes for one with NCCL."""
    aborted = []
    for error in (Crash, KeyboardInterrupt, None):
        workers = connect(RunConfig().cluster)
        workers.group._has_nccl = True
        workers.gather(None)
        abort = dist.distributed_c10d._abort_process_group
        with mock.patch.object(dist.distributed_c10d, "_abort_process_group", wraps=abort) as spy:
            with contextlib.suppress(Crash, KeyboardInterrupt), workers.together():
                if error:
                    raise error
            workers.group.close()
        aborted.append(spy.called)
        assert not dist.is_initialized()
    return aborted


def test_nccl_is_aborted_unless_the_run_ended_well(tmp_path):
    assert results_of(run_cluster(tmp_path, ways_of_leaving, worker=2)) == [[True, True, False]] * 2


class Words(Regressor):
    def build(self, features, context):
        tables = {name: nn.Embedding(7, 1, sparse=True) for name in ("words", "unused")}
        return nn.ModuleDict(tables | ({"dense": nn.Linear(3, 1)} if self.params["dense"] else {}))

    def forward(self, variables, features, context):
        scores = variables["words"](features["word"])
        return {"scores": (scores + variables["dense"](features["x"]) if self.params["dense"] else scores)[:, 0]}


def train_words(folder, device):
    """The last batch has one row, so that one of two workers is idle."""
    features, results = {"x": X[:33], "word": np.arange(33) % 7}, []
    for dense, accumulate_steps in [(True, 1), (True, 2), (False, 1)]:
        options = {"optimizer": functools.partial(torch.optim.SGD, lr=0.1), "accumulate_steps": accumulate_steps}
        model = Words(
            folder / str(len(results)), RunConfig(tf_random_seed=1), {"dense": dense}, device=device, **options
        )
        names = model.fit(features, Y[:33], batch_size=8, num_epochs=1).get_variable_names()
        results += [np.concatenate([np.ravel(model.get_variable_value(name)) for name in names]).tolist()]
    return results


def train_words_as_over_nccl(folder):
    from torch.nn.parallel import DistributedDataParallel

    def dense_only(state, bucket):
        assert not bucket.buffer().is_sparse
        return dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future().then(lambda done: done.value()[0])

    def reducer(*arguments, **options):
        (made := DistributedDataParallel(*arguments, **options)).register_comm_hook(None, dense_only)
        return made

    with (
        mock.patch.object(devices, "uses_nccl", return_value=True),
        mock.patch("estimator.backends.torch.parallel.DistributedDataParallel", reducer),
    ):
        return train_words(folder, "cpu")


def assert_match_one_process(folder, endings):
    first, second = results_of(endings)
    assert first == second
    for ours, alone in zip(first, train_words(folder / "alone", "cpu"), strict=True):
        np.testing.assert_allclose(ours, alone, atol=1e-5)


def test_sparse_gradients_go_around_nccl(tmp_path):
    assert_match_one_process(tmp_path, run_cluster(tmp_path, train_words_as_over_nccl, tmp_path, worker=2))


@needs_gpus(1)
def test_build_and_forward_can_draw_from_their_generators_on_a_gpu(tmp_path):
    class Noisy(Regressor):
        def build(self, features, context):
            nn.init.normal_((module := nn.Linear(3, 1)).weight, generator=context.rng)
            module(features["x"])
            return module

        def forward(self, variables, features, context):
            noise = torch.randn(3, generator=context.rng, device=features["x"].device)
            return {"scores": variables(features["x"] + noise)[:, 0]}

    assert Noisy(tmp_path).fit(X, Y, max_steps=2).graph.device.type == "cuda"


@needs_gpus(1)
def test_convolution_indexing_and_attention_resume_exactly_on_a_gpu(tmp_path, caplog):
    class Mixed(Regressor):
        def build(self, features, context):
            return nn.ModuleList([nn.Embedding(5, 64), nn.Conv1d(64, 64, 3), nn.MultiheadAttention(64, 2)])

        def forward(self, variables, features, context):
            table, convolution, attention = variables
            hidden = convolution(table.weight[features["x"]].mT).permute(2, 0, 1)
            return {"scores": attention(hidden, hidden, hidden, need_weights=False)[0].mean((0, 2))}

    def fit(folder, max_steps):
        ids = np.random.default_rng(0).integers(0, 5, (len(Y), 1024))
        return Mixed(tmp_path / folder, RunConfig(tf_random_seed=1)).fit(ids, Y, batch_size=8, max_steps=max_steps)

    fit("broken", 7)

    assert weights_of(fit("broken", 20)) == weights_of(fit("unbroken", 20))
    assert "deterministically" not in caplog.text


@needs_gpus(1)
def test_a_jax_model_that_indexes_a_weight_gives_the_same_weights_twice_on_a_gpu():
    if pytest.importorskip("jax").default_backend() != "gpu":
        pytest.skip("JAX has no GPU.")
    from estimator.backends.jax import JaxEstimator

    class Lookup(JaxEstimator):
        def build(self, features, context):
            return {"table": np.ones((5, 32), np.float32)}

        def objective(self, variables, features, labels, context):
            return ((variables["table"][features["x"]].mean((1, 2)) - labels) ** 2).mean()

    ids = np.random.default_rng(0).integers(0, 5, (len(Y), 1024))
    one, other = (Lookup(config=RunConfig(tf_random_seed=1)).fit(ids, Y, max_steps=20) for _ in range(2))

    assert weights_of(one) == weights_of(other)


@needs_gpus(2)
def test_workers_on_two_gpus_match_one_process(tmp_path):
    assert_match_one_process(tmp_path, run_cluster(tmp_path, train_words, tmp_path, "cuda", worker=2))


@needs_gpus(1)
def test_workers_on_one_gpu_are_refused(tmp_path):
    endings = run_cluster(tmp_path, train_words, tmp_path, "cuda:0", worker=2)

    assert all("are on the same GPU" in ending.log for ending in endings.values())


def fail_on_the_chief(folder):
    def fail():
        raise Crash

    with pytest.raises((Crash, ClusterError)):
        Regressor(folder).fit(X, Y, batch_size=8, max_steps=9, monitors=[At(3, fail)])
    return torch.cuda.current_device()


@needs_gpus(2)
def test_a_failure_on_one_gpu_ends_every_worker(tmp_path):
    assert results_of(run_cluster(tmp_path, fail_on_the_chief, tmp_path / "run", worker=2)) == [0, 1]
