"""Sharded JAX models. JAX fixes its number of devices once in a process, so this file runs itself in a new one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")


def test_sharding_lasts_through_resume_evaluation_and_warm_start(tmp_path):
    devices = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    command, root = [sys.executable, "-m", __name__, str(tmp_path)], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | devices, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def check(folder, axis_type, **options):
    from jax.sharding import NamedSharding, PartitionSpec

    from estimator import RunConfig
    from estimator.backends.jax import JaxEstimator

    mesh = jax.make_mesh((2,), ("model",), (axis_type,))
    x = np.random.default_rng(0).normal(size=(16, 6)).astype(np.float32)
    shards = {"w": (6, 4), "bias": (8,), "out": (8,)}  # Left to itself, XLA would shard the last two like the first.
    inferred_with = []

    class Sharded(JaxEstimator):
        def build(self, features, context):
            context.state["key"] = context.rng
            w = jax.device_put(
                jax.random.normal(context.rng, (6, 8)), NamedSharding(mesh, PartitionSpec(None, "model"))
            )
            out = jax.device_put(np.ones(8, np.float32), NamedSharding(mesh, PartitionSpec()))
            return {"w": w, "bias": np.zeros(8, np.float32), "out": out}

        def forward(self, variables, features, context):
            if not context.training:
                jax.debug.inspect_array_sharding(variables["w"], callback=inferred_with.append)
            hidden = jax.nn.tanh(features["x"] @ variables["w"] + variables["bias"])
            return {"scores": (hidden * variables["out"]).sum(axis=1)}

        def loss(self, predictions, labels):
            return (predictions["scores"] - labels) ** 2

        def make_step(self, dataset_fn, distribution):
            self.step = super().make_step(dataset_fn, distribution)
            return self.step

    def shards_of(arrays):
        return {name: array.addressable_shards[0].data.shape for name, array in arrays.items()}

    def fit(name, steps, **more):
        model = Sharded(folder / name, RunConfig(tf_random_seed=0), ema_decay=0.5, **options, **more)
        model.fit(x, x.sum(axis=1), batch_size=8, max_steps=steps)
        assert shards_of(model.graph.variables) == shards_of(model.step.gradient_update.averages.values) == shards
        slots = shards_of(dict(enumerate(model.step.gradient_update._optimizer.slots)))
        assert sorted(slots.values()) == sorted([(), *shards.values(), *shards.values()])
        return model

    fit("resumed", 3)
    resumed, straight = fit("resumed", 8), fit("straight", 8)
    for name in shards:
        np.testing.assert_array_equal(resumed.get_variable_value(name), straight.get_variable_value(name))
    assert resumed.evaluate(x, x.sum(axis=1)) == straight.evaluate(x, x.sum(axis=1))
    assert {each.shard_shape((6, 8)) for each in inferred_with} == {shards["w"]}
    fit("warm", 1, warm_start_from=folder / "straight")


if __name__ == "__main__":
    check(Path(sys.argv[1], "auto"), jax.sharding.AxisType.Auto, accumulate_steps=2)
    check(Path(sys.argv[1], "explicit"), jax.sharding.AxisType.Explicit, gradient_clip_norm=1.0)
