"""What a JAX model is scored with: layers in inference mode, and the weights that its optimizer means for that."""

import numpy as np
import pytest

from estimator import RunConfig, load_export
from estimator.errors import ConfigError
from monitors import ValidationMonitor

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")

from estimator.backends.jax import JaxEstimator  # noqa: E402

SEEDED = RunConfig(tf_random_seed=1)
X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
Y = np.abs(X).sum(axis=1)
SCHEDULE_FREE = optax.contrib.schedule_free_sgd(0.1)


class Line(JaxEstimator):
    def build(self, features, context):
        return {"w": np.ones(4, np.float32)}

    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def weights_of(model):
    return [float(row["scores"]) for row in model.predict(np.eye(4, dtype=np.float32))]


def mean_loss(weights):
    return ((X @ weights["w"] - Y) ** 2).mean()


def by_hand(optimizer, steps, **extras):
    update = jax.jit(lambda weights, state: optimizer.update(jax.grad(mean_loss)(weights), state, weights, **extras))
    weights = {"w": jax.numpy.ones(4)}
    state = optimizer.init(weights)
    for _ in range(steps):
        updates, state = update(weights, state)
        weights = optax.apply_updates(weights, updates)
    return state, weights


def test_equinox_layers_are_in_inference_mode_outside_training(tmp_path):
    eqx = pytest.importorskip("equinox")

    class Dropping(Line):
        def build(self, features, context):
            layers = [
                eqx.nn.BatchNorm(4, "rows", mode="batch"),
                eqx.nn.Dropout(0.5),
                eqx.nn.Linear(4, 1, key=context.rng),
            ]
            module, context.state["norm"] = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
            return {"network": module}

        def forward(self, variables, features, context):
            assert variables["network"][1].inference is not context.training
            call = jax.vmap(
                lambda row, key: variables["network"](row, context.state["norm"], key=key),
                axis_name="rows",
                out_axes=(0, None),
            )
            scores, context.state["norm"] = call(features["x"], jax.random.split(context.rng, len(features["x"])))
            return {"scores": scores[:, 0]}

    model = Dropping(tmp_path, SEEDED).fit(X, Y, max_steps=2)
    alone, together = (next(model.predict(rows))["scores"] for rows in (X[:1], X))
    assert alone == pytest.approx(together)


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: optax.chain(optax.masked(inner, {"w": True}))])
def test_a_schedule_free_optimizer_is_scored_on_its_evaluation_weights(tmp_path, wrap):
    def train(folder, steps, *monitors):
        return Line(tmp_path / folder, SEEDED, optimizer=wrap(SCHEDULE_FREE)).fit(
            X, Y, max_steps=steps, monitors=monitors
        )

    expected = optax.contrib.schedule_free_eval_params(*by_hand(SCHEDULE_FREE, 6))
    validation = ValidationMonitor(X, Y, every_n_steps=6)
    model = train("straight", 6, validation)
    np.testing.assert_allclose(weights_of(model), expected["w"], rtol=1e-4)
    assert validation.best_value == pytest.approx(float(mean_loss(expected)), rel=1e-4)
    train("resumed", 3)
    assert weights_of(train("resumed", 6)) == weights_of(load_export(model.export(tmp_path / "exports"), model=Line()))


def test_a_module_that_is_held_gets_the_evaluation_weights_also_from_a_finished_run(tmp_path):
    nnx = pytest.importorskip("flax.nnx")

    class Holding(Line):
        def build(self, features, context):
            return layer

        def forward(self, variables, features, context):
            return {"scores": variables(features["x"])[:, 0]}

    for _ in range(2):
        layer = nnx.Linear(4, 1, use_bias=False, rngs=nnx.Rngs(0))
        model = Holding(tmp_path, SEEDED, optimizer=SCHEDULE_FREE).fit(X, Y, max_steps=4)
        np.testing.assert_allclose(layer.kernel[:, 0], weights_of(model), rtol=1e-6)


def sam(**options):
    return optax.contrib.sam(optax.sgd(0.1), optax.chain(optax.contrib.normalize(), optax.sgd(0.05)), **options)


@pytest.mark.parametrize(
    ("optimizer", "steps", "extras"),
    [
        (sam(), 2, {}),  # The third step only climbs to the next adversarial point.
        (sam(opaque_mode=True), 3, {"grad_fn": lambda weights, _: jax.grad(mean_loss)(weights)}),
        (optax.contrib.sophia(0.1), 3, {"obj_fn": mean_loss}),
    ],
    ids=["SAM", "opaque SAM", "Sophia"],
)
def test_an_optimizer_gets_the_arguments_that_it_needs(tmp_path, optimizer, steps, extras):
    model = Line(tmp_path, SEEDED, optimizer=optimizer).fit(X, Y, max_steps=3)
    np.testing.assert_allclose(weights_of(model), by_hand(optimizer, steps, **extras)[1]["w"], rtol=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "Lookahead"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "dpsgd"),
        (optax.GradientTransformationExtraArgs(lambda _: (), lambda *_, hessian, **others: None), "hessian"),
    ],
)
def test_an_optimizer_that_cannot_be_driven_is_refused_by_name(tmp_path, optimizer, name):
    with pytest.raises(ConfigError, match=name):
        Line(tmp_path, SEEDED, optimizer=optimizer).fit(X, Y, max_steps=1)
