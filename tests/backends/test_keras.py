"""A Keras 3 model that a TorchEstimator's `build` returns."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras")

from keras import layers  # noqa: E402

from estimator import RunConfig, WarmStartSettings, load_export  # noqa: E402
from estimator.backends.torch import TorchEstimator  # noqa: E402
from estimator.config import Config  # noqa: E402
from estimator.errors import ConfigError, SetupChanged  # noqa: E402
from monitors import ValidationMonitor  # noqa: E402
from tests.distribute.clusters import results_of, run_cluster  # noqa: E402
from tests.helpers import At, Losses, make_rows, weights_of  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # Keras' own.

X, Y = (each.astype(np.float32) for each in make_rows(20))
CONFIG = RunConfig(tf_random_seed=1)
SGD = partial(torch.optim.SGD, lr=0.05)


def sequential(*, rate=0.3):
    """It has no Input, so it has no weights until it is called."""
    noise = [layers.Dropout(rate, seed=7), layers.GaussianNoise(rate), layers.Dropout(rate)]
    return keras.Sequential(
        [layers.Dense(6, kernel_regularizer="l2"), layers.BatchNormalization(), *noise, layers.Dense(1)]
    )


def functional():
    inputs = keras.Input((3,))
    shared = layers.Dense(3, name="shared")
    hidden = layers.GRU(4, dropout=0.3, recurrent_dropout=0.3)(layers.RepeatVector(2)(shared(shared(inputs))))
    return keras.Model(inputs, sequential()(hidden))


class Subclassed(keras.Model):
    """Its `call` knows nothing of `training`, and draws from Keras' global generator."""

    def __init__(self, **options):
        super().__init__(**options)
        self.blocks = [layers.Dense(4, name=f"{self.name}_first"), layers.BatchNormalization(), layers.Dropout(0.3)]
        self.wrapped = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.head = layers.Dense(1)

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        self.add_loss(keras.ops.mean(x * keras.random.normal((4,))) ** 2)
        return self.head(self.wrapped(x))


def in_torch_module():
    return nn.Sequential(nn.Linear(3, 4), layers.Dense(4), sequential())


class Regressor(TorchEstimator):
    def __init__(self, model_dir=None, config=CONFIG, network=sequential, **options):
        super().__init__(model_dir, config, **{"optimizer": SGD} | options)
        self.network = network

    def build(self, features, context):
        return self.network()

    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def train(model, max_steps=5, **options):
    return model.fit(X, Y, batch_size=8, max_steps=max_steps, **options)


def scores_of(model):
    return np.array([row["scores"] for row in model.predict(X)])


@pytest.mark.parametrize("network", [sequential, functional, Subclassed, in_torch_module])
def test_a_model_resumes_exactly_and_then_predicts_and_exports_without_noise(tmp_path, network, caplog):
    make = partial(Regressor, network=network, ema_decay=0.5)
    straight = train(make(tmp_path / "straight"), monitors=[ValidationMonitor(X, Y, every_n_steps=2)])
    train(make(tmp_path / "resumed"), max_steps=2)
    resumed = train(make(tmp_path / "resumed"))

    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    assert weights_of(resumed) == weights_of(straight)
    module = resumed.get_module()
    np.testing.assert_allclose(scores_of(resumed), module(torch.tensor(X)).detach()[:, 0], atol=1e-6)
    np.testing.assert_array_equal(
        scores_of(load_export(resumed.export(tmp_path / "x"), model=make())), scores_of(resumed)
    )
    means = [name for name in resumed.get_variable_names() if name.endswith("_mean")]
    assert means and all(resumed.get_variable_value(name).any() for name in means)


def test_each_weight_is_saved_once_under_a_name_that_no_earlier_model_changes(tmp_path):
    Subclassed()
    names = train(Regressor(tmp_path, network=Subclassed), max_steps=1).get_variable_names()

    assert [name for name in names if name.endswith(("kernel", "mean"))] == [
        "batch_normalization.moving_mean",
        "head.kernel",
        "subclassed_first.kernel",
        "wrapped.module.0.running_mean",
    ]
    assert len(names) == 14


def test_with_nothing_random_the_weights_are_those_of_keras_own_fit(tmp_path):
    def network():
        keras.utils.set_random_seed(0)
        return keras.Sequential(
            [
                keras.Input((3,)),
                layers.Dense(5, "tanh", kernel_regularizer=keras.regularizers.L2(0.1), activity_regularizer="l1"),
                layers.BatchNormalization(momentum=0.8),
                layers.Dense(4, kernel_regularizer="l2", kernel_constraint="non_neg", trainable=False),
                layers.BatchNormalization(trainable=False),
                layers.Dense(1, kernel_constraint=keras.constraints.MaxNorm(0.5)),
            ]
        )

    theirs = network()
    theirs.compile(keras.optimizers.SGD(0.05), "mse")
    theirs.fit(X, Y, batch_size=8, epochs=3, shuffle=False, verbose=0)
    batches = [(X[start : start + 8], Y[start : start + 8]) for start in (0, 8, 16)] * 3
    ours = Regressor(tmp_path, network=network).fit(input_fn=lambda: batches).get_module()

    for own, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-6)


def test_get_module_gives_a_model_that_keras_saves_and_loads(tmp_path):
    model = train(Regressor(tmp_path / "run", network=functional))
    model.get_module().save(tmp_path / "model.keras")

    loaded = keras.saving.load_model(tmp_path / "model.keras")

    np.testing.assert_allclose(loaded.predict(X, verbose=0)[:, 0], scores_of(model), atol=1e-6)


def test_a_model_that_is_held_is_trained_and_then_behaves_as_keras_made_it(tmp_path):
    held = sequential()
    model = Regressor(tmp_path / "held", network=lambda: held)
    train(model, max_steps=2)
    train(model)

    np.testing.assert_allclose(held(X).detach()[:, 0], scores_of(model), atol=1e-6)
    assert (held(X, training=True) != held(X)).any()


def joined(join=keras.ops.add, shift=1, activation="tanh"):
    inputs = keras.Input((3,))
    return keras.Model(inputs, layers.Dense(1)(join(inputs + shift, layers.Dense(3, activation)(inputs))))


def holding(folder, module):
    return Regressor(folder, network=lambda: module)


@pytest.mark.parametrize("network", [sequential, functional, Subclassed])
def test_a_held_model_is_no_edit_when_it_is_trained_or_made_again_under_other_names(tmp_path, network):
    held = network()
    first = weights_of(train(holding(tmp_path, held)))

    assert weights_of(train(holding(tmp_path, held))) == first
    assert weights_of(train(holding(tmp_path, network()))) == first


def test_an_edit_of_a_held_models_layers_or_of_how_they_are_joined_is_refused(tmp_path):
    train(holding(tmp_path, joined()), max_steps=1)

    for edited in (joined(join=keras.ops.multiply), joined(shift=2), joined(activation="relu")):
        with pytest.raises(SetupChanged):
            train(holding(tmp_path, edited))


def test_a_dropout_that_nothing_passes_training_to_acts_in_training_alone(tmp_path):
    class Bare(Masked):
        def build(self, features, context):
            return nn.Sequential(layers.Dropout(0.5), layers.Dense(1, None, False, "zeros"))

    model = Bare(tmp_path, optimizer=partial(SGD, lr=1)).fit(X[:1], Y[:1], max_steps=1)
    kernel = model.get_variable_value("1.kernel")

    assert set(kernel.ravel()) == {0, 2}
    assert set(scores_of(model)) == {kernel.sum()}


def test_a_part_in_eval_mode_stays_so_and_a_training_that_is_passed_holds(tmp_path):
    class Noisy(Regressor):
        def build(self, features, context):
            parts = [layers.BatchNormalization().eval(), layers.BatchNormalization(), layers.Dense(1)]
            return nn.ModuleDict({"body": keras.Sequential(parts), "noise": layers.Dropout(0.5)})

        def forward(self, module, features, context):
            return {"scores": module.noise(module.body(features["x"]), training=True)[:, 0]}

    model = train(Noisy(tmp_path))

    assert not model.get_variable_value("body.batch_normalization.moving_mean").any()
    assert model.get_variable_value("body.batch_normalization_1.moving_mean").all()
    assert 0 < np.count_nonzero(scores_of(model)) < len(X)


def test_a_layer_that_is_unfrozen_in_mid_run_resumes_exactly(tmp_path):
    def network():
        return keras.Sequential(
            [layers.Dense(4, trainable=False), layers.BatchNormalization(trainable=False), layers.Dense(1)]
        )

    def run(folder, max_steps):
        model = Regressor(tmp_path / folder, network=network)
        unfreeze = At(2, lambda: setattr(model.graph.variables, "trainable", True))
        return weights_of(train(model, max_steps, monitors=[unfreeze]))

    frozen = run("resumed", 2)
    thawed = run("thawed", 3)

    assert frozen["dense.kernel"] != thawed["dense.kernel"]
    assert run("thawed", 5) == run("straight", 5)


def test_a_normalization_keeps_the_statistics_to_which_the_run_adapted_it(tmp_path):
    class Adapted(Regressor):
        def build(self, features, context):
            normalization = layers.Normalization()
            normalization.adapt(features["x"].numpy())
            return keras.Sequential([normalization, layers.Dense(1)])

    straight = Adapted(tmp_path).fit(X, Y, max_steps=2)
    first_rows = [row["scores"] for row in Adapted(tmp_path).predict(X[:3])]

    np.testing.assert_allclose(first_rows, scores_of(straight)[:3], atol=1e-6)


def test_a_step_is_replayed_with_its_own_masks_and_penalties(tmp_path):
    losses = Losses()
    model = train(Regressor(tmp_path), monitors=[losses])

    replay = model.replay(4, X, Y, batch_size=8)

    assert (replay.loss, replay.notes, len(replay.losses)) == (losses.by_step[4], [], 8)


def test_a_warm_start_takes_the_layers_that_it_names(tmp_path):
    first = train(Regressor(tmp_path / "first"))
    start = WarmStartSettings(tmp_path / "first", vars_to_warm_start=r"dense\..*")
    second = train(Regressor(tmp_path / "second", optimizer=partial(SGD, lr=0), warm_start_from=start), max_steps=1)

    assert weights_of(second)["dense.kernel"] == weights_of(first)["dense.kernel"]
    assert weights_of(second)["dense_1.kernel"] != weights_of(first)["dense_1.kernel"]


def test_yaml_trains_a_keras_model_and_an_edit_is_noticed(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(f"model_dir: run\nestimator: {{type: '{__name__}:Wide', params: {{rate: 0.1}}}}")
    train(Config(path).estimator(), max_steps=2)
    assert train(Config(path).estimator()).evaluate(X, Y)["global_step"] == 5

    with pytest.raises(SetupChanged, match="rate"):
        train(Config(path, ["estimator.params.rate=0.2"]).estimator(), max_steps=6)
    with pytest.raises(ConfigError, match=r"torch\.optim:Adam"):
        Config(path, ["estimator.optimizer={type: 'keras.optimizers:Adam', learning_rate: 0.1}"])


class Wide(Regressor):
    def build(self, features, context):
        return sequential(rate=self.params["rate"])


# Several workers.


class Masked(Regressor):
    """After one step, each weight tells on how many workers the dropout has kept it."""

    def build(self, features, context):
        return keras.Sequential([layers.Dropout(0.5, seed=1), layers.Dense(1, None, False, "zeros")])

    def forward(self, module, features, context):
        return {"scores": module(features["x"].new_ones(len(features["x"]), 64))[:, 0]}

    def loss(self, predictions, labels):
        return -predictions["scores"]


def train_on_workers(folder, *virtual_workers):
    found = []
    for count in virtual_workers:
        config = RunConfig(tf_random_seed=1, virtual_workers=count)
        masked = Masked(folder / f"masked{count}", config, optimizer=partial(SGD, lr=1))
        masked.fit(X, Y, batch_size=2, max_steps=1)
        model = train(Regressor(folder / f"model{count}", config))
        weights = {name: value.hex() for name, value in weights_of(model).items()}
        found.append([np.unique(masked.get_variable_value("dense.kernel")).tolist(), weights])
    return found


def test_each_worker_has_its_own_masks_and_virtual_ones_give_the_same_bits_in_any_number_of_processes(tmp_path):
    first, second = results_of(run_cluster(tmp_path, train_on_workers, tmp_path / "two", None, 2, worker=2))

    assert first == second
    assert [kept for kept, _ in first] == [[0, 1, 2], [0, 1, 2]]
    assert first[1:] == train_on_workers(tmp_path / "one", 2)


# What is refused.


class Twice(Regressor):
    def penalty(self, module):
        return sum(module.losses)


class ByHand(Regressor):
    def penalties(self, module):
        return 0

    def train_step(self, module, optimizers, features, labels, context):
        loss = self.loss(self.forward(module, features, context), labels).mean() + self.penalties(module)
        optimizers[0].zero_grad()
        loss.backward()
        optimizers[0].step()
        return {"loss": loss}


class LateLayer(Regressor):
    def build(self, features, context):
        return nn.ModuleList([layers.Dense(1), layers.Dense(3)])

    def forward(self, module, features, context):
        x = module[1](features["x"]) if context.training else features["x"]
        return {"scores": module[0](x)[:, 0]}


class OwnStep(Subclassed):
    def train_step(self, data):
        return {}


class OwnLoss(Subclassed):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return keras.ops.mean(abs(y - y_pred))


def compiled():
    model = sequential()
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Twice, "would count twice"),
        (ByHand, r"Add sum\(module.losses\)"),
        (LateLayer, "neither trained nor saved"),
        (partial(Regressor, optimizer=keras.optimizers.Adam), "torch.optim.Adam"),
        (partial(Regressor, optimizer=keras.optimizers.Adam()), "torch.optim.Adam"),
        (partial(Regressor, network=compiled, optimizer=None), "compiled with SGD"),
        (partial(Regressor, network=lambda: layers.Dense(1, dtype="mixed_float16")), 'autocast="float16"'),
        (partial(Regressor, network=OwnStep), "OwnStep has its own train_step"),
        (partial(Regressor, network=OwnLoss), "OwnLoss has its own compute_loss"),
        (partial(Regressor, fsdp=True), "Remove fsdp"),
    ],
)
def test_what_would_be_passed_over_is_refused(tmp_path, make, message):
    with pytest.raises(ConfigError, match=message):
        train(make(tmp_path))


def test_a_train_step_that_adds_the_losses_makes_the_same_updates(tmp_path):
    class Penalized(ByHand):
        def penalties(self, module):
            return sum(module.losses)

    def network():
        return layers.Dense(1, kernel_regularizer="l2", kernel_constraint="non_neg")

    by_hand = train(Penalized(tmp_path / "by_hand", network=network))

    assert weights_of(by_hand) == weights_of(train(Regressor(tmp_path / "built_in", network=network)))
    assert by_hand.get_variable_value("kernel").min() == 0


OTHER_BACKEND = """
import sys, numpy
from estimator.backends.torch import TorchEstimator

class Model(TorchEstimator):
    def build(self, features, context):
        print("keras" in sys.modules)
        import keras
        return keras.Sequential([keras.layers.Dense(1)])

Model(sys.argv[1]).fit(numpy.ones((2, 2)), numpy.ones(2), max_steps=1)
"""


def test_keras_is_not_imported_for_the_user_and_another_back_end_is_refused(tmp_path):
    command = [sys.executable, "-c", OTHER_BACKEND, tmp_path]

    ended = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax"}, capture_output=True, text=True)

    assert ended.stdout.startswith("False")
    assert "on Keras' jax back end" in ended.stderr and "KERAS_BACKEND=torch" in ended.stderr
