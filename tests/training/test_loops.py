"""A program that calls `fit` more than once is as safe to run again as a single call, and so is one that is retried."""

import logging
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from estimator import DNNRegressor, Ensemble, LinearRegressor, RunConfig
from estimator.backends.torch import TorchEstimator
from estimator.errors import ConfigError, SetupChanged
from tests.helpers import Crash, LeastSquares, crash_at, make_rows, weights_of

X, Y = (part.astype(np.float32) for part in make_rows(8))
SEEDED = RunConfig(tf_random_seed=3, save_checkpoints_steps=3)


def loader(labels=Y):
    rows = TensorDataset(torch.tensor(X), torch.tensor(labels))
    return DataLoader(rows, 2, shuffle=True, generator=torch.Generator().manual_seed(0))


def batches():
    yield from zip(X.reshape(4, 2, 3), Y.reshape(4, 2), strict=True)


INPUTS = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 2},
    "generator": lambda: {"input_fn": batches},
    "loader": lambda: {"x": loader()},
}


class Regressor(TorchEstimator):
    def build(self, features, context):
        return self.params.get("module") or nn.Linear(3, 1)

    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize(("epochs", "last_step"), [([1, 1, 1], 12), ([1, 2, 3], 12), ([2, 1, 1], 16)])
def test_a_loop_over_fit_that_is_killed_and_run_again_ends_as_an_unbroken_one(tmp_path, kind, epochs, last_step):
    def program(folder, *monitors):
        model = Regressor(tmp_path / folder, SEEDED)
        data = INPUTS[kind]()
        for num_epochs in epochs:
            model.fit(**data, num_epochs=num_epochs, monitors=monitors)
        return model.outcome.step, weights_of(model)

    unbroken = program("unbroken")
    for step in (5, 11):
        with pytest.raises(Crash):
            program("killed", crash_at(step))

    assert unbroken[0] == last_step
    assert program("killed") == unbroken
    assert program("killed") == unbroken


def test_a_call_that_is_done_does_not_take_up_the_pass_that_a_later_one_left(tmp_path):
    def program(*monitors):
        model = LeastSquares(tmp_path, SEEDED)
        limits = (None, 7)
        return [model.fit(input_fn=batches, max_steps=each, monitors=monitors).outcome.steps_run for each in limits]

    with pytest.raises(Crash):
        program(crash_at(7))

    assert program() == [0, 1]
    assert program() == [0, 0]


def test_the_next_generator_gets_all_its_epochs(tmp_path):
    def same_rows_backwards():
        yield from reversed(list(batches()))

    model = LeastSquares(tmp_path, RunConfig(on_change="continue")).fit(input_fn=batches)

    assert model.fit(input_fn=same_rows_backwards, num_epochs=2).outcome.steps_run == 8


def test_a_call_starts_an_input_again_that_steps_have_used_up(tmp_path):
    model = LeastSquares(tmp_path).fit(input_fn=batches, steps=4)

    assert model.fit(input_fn=batches).outcome.steps_run == 4


def test_a_longer_loop_adds_only_its_new_passes(tmp_path):
    def program(passes):
        model = LeastSquares(tmp_path)
        return [model.fit(input_fn=batches).outcome.steps_run for _ in range(passes)]

    assert program(2) == [4, 4]
    assert program(3) == [0, 0, 4]


def test_the_next_loader_gets_all_its_epochs(tmp_path):
    model = Regressor(tmp_path, RunConfig(on_change="continue")).fit(loader(), num_epochs=1)

    assert model.fit(loader(-Y), num_epochs=2).outcome.steps_run == 8


def test_an_ensemble_of_a_trained_model_trains_nothing_the_second_time(tmp_path):
    member = LinearRegressor(model_dir=tmp_path / "alone").fit(X, Y, num_epochs=1)
    ensemble = Ensemble([member], folds=2, model_dir=tmp_path / "ensemble").fit(X, Y, num_epochs=1)

    assert ensemble.fit(X, Y, num_epochs=1).outcome.steps_run == 0


def test_a_loaders_generator_shuffles_every_new_run_alike(tmp_path):
    kept = loader()
    first, second = (weights_of(Regressor(tmp_path / name, SEEDED).fit(kept, num_epochs=2)) for name in "ab")

    assert first == second


@pytest.mark.parametrize("loss", ["crash", "deletion"])
def test_a_run_that_begins_again_refuses_the_module_that_it_has_trained(tmp_path, loss):
    module = nn.Linear(3, 1)
    model = Regressor(tmp_path / "run", SEEDED, {"module": module})
    if loss == "crash":
        with pytest.raises(Crash):
            model.fit(X, Y, max_steps=5, monitors=[crash_at(2)])
    else:
        shutil.rmtree(model.fit(X, Y, max_steps=5).model_dir)

    with pytest.raises(ConfigError, match="cannot start afresh"):
        model.fit(X, Y, max_steps=5)
    module.reset_parameters()
    assert model.fit(X, Y, max_steps=5).outcome.steps_run == 5


def test_a_run_says_which_other_has_trained_its_module(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    module = nn.Linear(3, 1)
    for name in ("first", "second"):
        Regressor(tmp_path / name, SEEDED, {"module": module}).fit(X, Y, max_steps=2)

    (notice,) = [message for message in caplog.messages if "starts from the weights" in message]
    assert str(tmp_path / "first") in notice


def test_a_list_that_is_changed_after_the_model_is_made_belongs_to_the_next_model(tmp_path):
    hidden_units = [4]
    model = DNNRegressor(hidden_units, model_dir=tmp_path).fit(X, Y, max_steps=2)
    hidden_units.append(2)

    assert model.evaluate(X, Y)["global_step"] == 2
    with pytest.raises(SetupChanged, match="hidden_units"):
        DNNRegressor(hidden_units, model_dir=tmp_path).fit(X, Y, max_steps=2)
