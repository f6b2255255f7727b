import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from estimator import NanLossDuringTrainingError, Objective, RunConfig, load_export, optimizers, schedules
from estimator.config import Config
from estimator.errors import ConfigError, DataError
from monitors import BaseMonitor, NanLoss, ValidationMonitor
from tests.helpers import At

jax = pytest.importorskip("jax")

import equinox as eqx  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import optax  # noqa: E402
from flax import linen, nnx  # noqa: E402

from estimator.backends.jax import JaxEstimator  # noqa: E402

X = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)
Y = X @ np.array([1, -2, 3], np.float32)
ROWS = {"x": X, "y": Y, "batch_size": 8}
SEEDED = RunConfig(tf_random_seed=3)

pytestmark = pytest.mark.usefixtures("quick_compilation")
needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="There is no GPU.")


class Line(JaxEstimator):
    def build(self, features, context):
        return {"w": np.ones(features["x"].shape[1]), "b": 0.0}

    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"] + variables["b"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class Mixed(Line):
    """Has a leaf of every kind, and uses all of its context."""

    transient = ("traces",)

    traces = 0

    def build(self, features, context):
        context.state["seen"] = {"rows": 0, "mean": 0.0}
        return {"w": jnp.ones(3, jnp.bfloat16), "b": 0.0, "order": np.arange(3), "key": context.rng, "act": jnp.tanh}

    def forward(self, variables, features, context):
        self.traces += 1
        x = variables["act"](features["x"][:, variables["order"]]) + jax.random.uniform(variables["key"])
        if context.training:
            context.state["seen"]["rows"] += len(x)
            context.state["seen"]["mean"] = x.mean()
            context.log("noise", noise := jax.random.normal(context.rng))
            context.log("step", context.step)
            context.log("weights", variables["w"])
            x += noise
        return super().forward(variables, {"x": x}, context)


class Equinox(Line):
    def build(self, features, context):
        return eqx.nn.Sequential([eqx.nn.Dropout(0.2), eqx.nn.MLP(3, "scalar", 4, 1, key=context.rng).layers[0]])

    def forward(self, variables, features, context):
        network, keys = eqx.nn.inference_mode(variables, not context.training), jax.random.split(context.rng, 8)
        return {"scores": jax.vmap(network)(features["x"], key=keys).sum(1)}


class Linen(Line):
    class Network(linen.Module):
        @linen.compact
        def __call__(self, x, training):
            return linen.Dense(1)(linen.BatchNorm(use_running_average=not training)(x))[:, 0]

    def build(self, features, context):
        variables = self.Network().init(context.rng, features["x"], False)
        context.state["batch_stats"] = variables["batch_stats"]
        return variables["params"]

    def forward(self, variables, features, context):
        everything = {"params": variables, **context.state}
        scores, changed = self.Network().apply(everything, features["x"], context.training, mutable=["batch_stats"])
        context.state.update(changed)
        return {"scores": scores}


class Nnx(Line):
    def build(self, features, context):
        rngs = nnx.Rngs(context.rng)
        return nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), nnx.Linear(3, 1, rngs=rngs))

    def forward(self, variables, features, context):
        variables.train() if context.training else variables.eval()
        return {"scores": variables(features["x"])[:, 0]}


class Outputs(BaseMonitor):
    """Keeps every step's outputs unread."""

    def __init__(self):
        super().__init__()
        self.kept = []

    def step_end(self, step, output):
        super().step_end(step, output)
        self.kept.append(output)

    def values(self, name):
        return [output[name] for output in self.kept]


def values_of(model):
    return {name: model.get_variable_value(name).astype(np.float64) for name in model.get_variable_names()}


def scores_of(model, **options):
    return np.array([row["scores"] for row in model.predict(x=X, batch_size=8, **options)])


@pytest.mark.parametrize(
    ("cls", "moving"),
    [
        (Mixed, ["w", "b", "seen/rows", "seen/mean"]),
        (Equinox, ["layers/1/weight"]),
        (Linen, ["Dense_0/kernel", "batch_stats/BatchNorm_0/mean"]),
        (Nnx, ["layers/2/kernel", "layers/0/mean", "layers/1/rngs/count"]),
    ],
)
def test_any_pytree_has_readable_names_resumes_exactly_and_exports(tmp_path, cls, moving):
    def train(folder, max_steps):
        return cls(tmp_path / folder, SEEDED, optimizer=optax.adamw(0.01)).fit(**ROWS, max_steps=max_steps)

    early = values_of(train("resumed", 3))
    resumed, straight = train("resumed", 7), train("straight", 7)

    np.testing.assert_equal(values_of(resumed), values_of(straight))
    assert [name for name in moving if (early[name] != values_of(resumed)[name]).all()] == moving
    served = load_export(resumed.export(tmp_path / "export"), model=cls(tmp_path / "unused"))
    np.testing.assert_array_equal(scores_of(served), scores_of(resumed))


def test_a_parameter_that_nnx_layers_share_stays_one_variable(tmp_path):
    class Tied(Nnx):
        def build(self, features, context):
            layer = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
            return nnx.Sequential(layer, layer)

    assert Tied(tmp_path).fit(**ROWS, max_steps=2).get_variable_names() == ["global_step", "layers/0/kernel"]


@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_nothing_is_traced_again_and_outputs_can_be_read_late(tmp_path, accumulate_steps):
    model, outputs, counts = Mixed(tmp_path, SEEDED, accumulate_steps=accumulate_steps), Outputs(), []
    validation = ValidationMonitor(x=X, y=Y, batch_size=8, every_n_steps=2)
    model.fit(**ROWS, max_steps=8, monitors=[validation, outputs, At(3, lambda: counts.append(model.traces))])

    assert counts == [model.traces] == [accumulate_steps + 1]
    assert outputs.kept[0].is_on_device and not isinstance(outputs.kept[0], dict)
    assert outputs.values("step") == list(range(1, 9))
    assert len(set(outputs.values("noise"))) == 8
    assert outputs.values("weights")[0].tolist() == [1, 1, 1]
    assert model.get_variable_value("seen/rows") == 64 * accumulate_steps


def test_donation_spares_every_array_that_someone_else_holds(tmp_path):
    initial, held = jnp.ones(3), {}

    class Given(Line):
        def build(self, features, context):
            return {"w": initial, "again": initial, "b": 0.0}

    def hold():
        held["arrays"] = model.graph.arrays()
        held["copy"] = model.get_variable_value("w")
        held["view"], held["rows"] = model.graph.view(), model.predict(x=X, batch_size=8)
        next(held["rows"])

    model = Given(tmp_path, optimizer=optax.contrib.schedule_free_sgd(0.1))
    model.fit(**ROWS, max_steps=6, monitors=[At(2, hold)])

    assert initial.tolist() == [1, 1, 1]
    assert len(list(held["rows"])) == 31
    np.testing.assert_array_equal(held["arrays"]["w"], held["copy"])
    np.testing.assert_array_equal(held["view"].read("w"), model.get_variable_value("w"))


def test_a_step_donates_its_weights(tmp_path):
    model, held = Line(tmp_path), []
    model.fit(**ROWS, max_steps=4, monitors=[At(2, lambda: held.append(model.graph.variables["w"]))])
    assert held[0].is_deleted()


def test_accumulation_weighs_unequal_pieces_as_one_batch(tmp_path):
    features = {"x": X, "weight": np.arange(32, dtype=np.float32)}

    def train(folder, cuts):
        pieces = [({name: column[cut] for name, column in features.items()}, Y[cut]) for cut in cuts]
        options = {"optimizer": optax.sgd(0.1), "weight_column_name": "weight", "accumulate_steps": len(cuts)}
        return values_of(Line(tmp_path / folder, **options).fit(input_fn=lambda: pieces, num_epochs=2))

    whole, pieces = train("whole", [slice(32)]), train("pieces", [slice(5), slice(5, 32)])
    np.testing.assert_allclose(pieces["w"], whole["w"], rtol=1e-5)


def test_clipping_bounds_the_global_norm(tmp_path):
    after = values_of(Line(tmp_path, optimizer=optax.sgd(1.0), gradient_clip_norm=0.5).fit(**ROWS, max_steps=1))
    assert np.linalg.norm([*(after["w"] - 1), after["b"]]) == pytest.approx(0.5)


def spoilt():
    return [({"x": X * np.float32(np.nan if index == 1 else 1)}, Y) for index in range(4)]


def test_divergence_names_its_step_and_its_cause(tmp_path):
    class Kinked(Line):
        def penalty(self, variables):
            return jnp.sqrt(variables["b"])

    with pytest.raises(NanLossDuringTrainingError, match=r"step 2.*input 'x'"):
        Line(tmp_path / "input").fit(input_fn=spoilt)
    with pytest.raises(NanLossDuringTrainingError, match=r"step 1.*gradient of 'b'"):
        Kinked(tmp_path / "gradient").fit(**ROWS, max_steps=1)
    assert not list(tmp_path.glob("*/ckpt-*"))


def test_a_skipped_update_changes_neither_weights_nor_state(tmp_path):
    model = Mixed(tmp_path, SEEDED).fit(input_fn=spoilt, monitors=[guard := NanLoss(max_skips=1)])

    assert guard.skipped_steps == [2]
    assert model.get_variable_value("seen/rows") == 3 * 32
    assert all(np.isfinite(value).all() for value in values_of(model).values())


@pytest.mark.parametrize(
    ("optimizer", "rates"),
    [
        (optax.adam(0.5), [0.5, 0.5]),
        (optax.chain(optax.clip(1), optax.sgd(optax.linear_schedule(0.5, 0, 2))), [0.5, 0.25]),
        (optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.5, 0, 2)), [0.5, 0.25]),
        (optax.multi_transform({0: optax.sgd(0.1), 1: optax.sgd(0.2)}, {"w": 0, "b": 1}), [None, None]),
    ],
)
def test_the_learning_rate_is_reported_where_there_is_one(tmp_path, optimizer, rates):
    Line(tmp_path, optimizer=optimizer).fit(**ROWS, max_steps=2, monitors=[outputs := Outputs()])
    assert [output.get("learning_rate") for output in outputs.kept] == rates


def test_an_optimizer_with_a_line_search_gets_the_loss(tmp_path):
    model = Line(tmp_path, optimizer=optax.lbfgs()).fit(x=X, y=Y, batch_size=32, max_steps=8)
    np.testing.assert_allclose(model.get_variable_value("w"), [1, -2, 3], atol=0.01)


def test_a_changed_optimizer_keeps_the_state_that_still_applies(tmp_path, caplog):
    config = SEEDED.replace(on_change="continue")

    def train(folder, optimizer, max_steps):
        return values_of(Line(tmp_path / folder, config, optimizer=optimizer).fit(**ROWS, max_steps=max_steps))["w"]

    train("edited", optax.adam(0.1), 3)
    longer_chain = optax.chain(optax.clip(1e9), optax.adam(0.1))
    np.testing.assert_allclose(train("edited", longer_chain, 6), train("same", optax.adam(0.1), 6), rtol=1e-6)
    assert "differs" not in caplog.text

    with caplog.at_level(logging.WARNING):
        before = train("edited", optax.inject_hyperparams(optax.sgd)(0.1), 7)
    assert "Slots dropped: ScaleByAdamState/count, ScaleByAdamState/mu, ScaleByAdamState/nu" in caplog.text
    np.testing.assert_array_equal(train("edited", optax.inject_hyperparams(optax.sgd)(0.0), 8), before)


def test_text_stays_outside_jit_and_columns_keep_their_order(tmp_path):
    class Ordered(Line):
        def forward(self, variables, features, context):
            assert list(features) == ["z", "x"]
            return super().forward(variables, features, context) | {"a": features[self.params.get("echo", "z")]}

    features = {"z": Y, "id": np.array([f"row {index}" for index in range(32)]), "x": X}
    model = Ordered(tmp_path).fit(x=features, y=Y, max_steps=1)

    assert list(next(model.predict(x=features))) == ["scores", "a"]
    with pytest.raises(DataError, match=r"reads 'id'.*`transform`"):
        Ordered(tmp_path / "echo", params={"echo": "id"}).fit(x=features, y=Y, max_steps=1)
    with pytest.raises(DataError, match=r"labels.*`transform`"):
        model.evaluate(x=features, y=features["id"])


def test_a_model_may_compute_its_own_loss(tmp_path):
    class Own(Line):
        def objective(self, variables, features, labels, context):
            return Objective(jnp.mean((features["x"] - variables["w"]) ** 2))

    model = Own(tmp_path, optimizer=optax.sgd(1.5)).fit(x=X, batch_size=32, max_steps=1)
    assert model.evaluate(x=X)["loss"] == pytest.approx(X.var(0).mean())


def test_mistakes_are_explained(tmp_path):
    class Late(Line):
        def forward(self, variables, features, context):
            context.state["mean"] = features["x"].mean()
            return super().forward(variables, features, context)

    with pytest.raises(ConfigError, match="comes from optax"):
        Line(tmp_path, optimizer=optimizers.Adam())
    with pytest.raises(ConfigError, match="schedule from optax"):
        Line(tmp_path, optimizer=optax.sgd(schedules.Cosine(0.1, 10))).fit(**ROWS, max_steps=1)
    with pytest.raises(ConfigError, match="Create every entry in `build`"):
        Late(tmp_path).fit(**ROWS, max_steps=1)


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the names of threads in /proc.")
def test_num_cores_sizes_the_thread_pool(tmp_path):
    code = f"""
import pathlib, jax
from estimator import RunConfig
from estimator.backends.jax import JaxEstimator
JaxEstimator({str(tmp_path)!r}, RunConfig(num_cores=5))
jax.numpy.ones(1).block_until_ready()
print(sum("Eigen" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")), "threads")
"""
    assert "5 threads" in run(code)


def test_a_setting_that_comes_too_late_is_reported_and_placement_is_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        Line(tmp_path, RunConfig(num_cores=7, log_device_placement=True)).fit(**ROWS, max_steps=1)

    assert "num_cores=7 comes too late" in caplog.text and os.environ.get("PJRT_NPROC") != "7"
    assert f"w: float32 (3,) on {jax.devices()[0]}" in caplog.text


def test_the_example_learns_from_its_config(tmp_path):
    config = Path(__file__).parents[2] / "examples/jax/digits.yaml"
    overrides = [f"model_dir={tmp_path}", "train.max_steps=60", "monitors=[]"]
    metrics, _ = Config(config, overrides).experiment().train_and_evaluate()

    assert metrics["accuracy"] > 0.85


@needs_gpu
def test_on_a_gpu_an_ordinary_step_copies_nothing_to_the_host(tmp_path):
    model = Line(tmp_path, RunConfig(save_summary_steps=0))

    def guard(level):
        return lambda: jax.config.update("jax_transfer_guard_device_to_host", level)

    try:
        model.fit(**ROWS, max_steps=9, monitors=[At(3, guard("disallow")), At(8, guard("allow")), NanLoss("loss", 100)])
    finally:
        guard("allow")()
    assert model.graph.device_of("w").startswith(("cuda", "rocm"))


@needs_gpu
def test_on_a_gpu_the_memory_fraction_limits_the_pool(tmp_path):
    def limit(fraction):
        code = f"""
import jax
from estimator import RunConfig
from estimator.backends.jax import JaxEstimator
JaxEstimator({str(tmp_path)!r}, RunConfig(gpu_memory_fraction={fraction}))
print(jax.devices()[0].memory_stats()["bytes_limit"])
"""
        return int(run(code).split()[0])

    assert limit(0.1) / limit(0.05) == pytest.approx(2, rel=0.05)


def test_nnx_modules_are_in_train_mode_only_while_training(tmp_path):
    class Normalized(JaxEstimator):
        def build(self, features, context):
            rngs = nnx.Rngs(context.rng)
            body = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
            body.eval()  # As a pretrained one may come.
            return {"body": body, "head": nnx.Linear(3, 1, rngs=rngs)}

        def forward(self, modules, features, context):
            return {"scores": modules["head"](modules["body"](features["x"]))[:, 0]}

        def loss(self, predictions, labels):
            return (predictions["scores"] - labels) ** 2

    x = np.random.default_rng(0).normal(5, size=(16, 3)).astype(np.float32)
    model = Normalized(tmp_path).fit(x, x[:, 0], max_steps=3)
    assert model.get_variable_value("body/layers/0/mean").min() > 0.1
    whole, in_pairs = (model.evaluate(x, x[:, 0], batch_size=size)["loss"] for size in (16, 2))
    assert in_pairs == pytest.approx(whole, rel=1e-5)


def test_asking_for_the_gradient_norm_changes_no_weight(tmp_path):
    class Asking(BaseMonitor):
        def step_begin(self, step):
            super().step_begin(step)
            return ["grad_norm"] * (step == 2)

        def step_end(self, step, output):
            super().step_end(step, output)
            if step == 2:
                self.norm = output["grad_norm"]

    class Opposed(JaxEstimator):
        def build(self, features, context):
            return {"w": jnp.ones(2)}

        def objective(self, variables, features, labels, context):
            return variables["w"] @ jnp.array([3.0, -4.0])

    monitor, x = Asking(), np.zeros((2, 1))
    asked = Opposed(tmp_path / "asked").fit(x, x, max_steps=3, monitors=[monitor])
    plain = Opposed(tmp_path / "plain").fit(x, x, max_steps=3)
    assert monitor.norm == 5
    np.testing.assert_array_equal(asked.get_variable_value("w"), plain.get_variable_value("w"))
