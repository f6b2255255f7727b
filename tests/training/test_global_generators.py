"""Draws from the global generators follow the run's seed, and leave the caller's own draws alone."""

import random

import numpy as np
import pytest

from estimator import Dataset, LinearRegressor, RunConfig, StandardInputStep
from estimator.errors import ConfigError
from monitors import BaseMonitor, ValidationMonitor
from tests.helpers import Crash, LeastSquares, crash_at, make_rows, weights_of

X, Y = make_rows()
CONFIG = RunConfig(tf_random_seed=1, save_checkpoints_steps=1)


def noise():
    return 0.1 * (np.random.randn() + random.gauss(0, 1))


def batches():
    return [({"x": X[start : start + 8]}, Y[start : start + 8]) for start in range(0, 40, 8)]


def noisy_batches():
    return (({"x": features["x"] + noise()}, labels) for features, labels in batches())


class InBuildAndForward(LeastSquares):
    def build(self, features, context):
        return {"w": np.random.randn(features["x"].shape[1])}

    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"] + noise()}


class InTransform(LeastSquares):
    def transform(self, features, labels):
        return {"x": features["x"] + noise()}, labels


class Wandering(StandardInputStep):
    def __call__(self, requests=()):
        self.next_batch()
        self.graph.variables["w"] += noise()
        return {"loss": 0.0}


class InStep(LeastSquares):
    def make_step(self, dataset_fn, distribution):
        return Wandering(dataset_fn, distribution)


class Shaking(BaseMonitor):
    def set_estimator(self, estimator):
        super().set_estimator(estimator)
        self._variables = lambda: estimator.graph.variables

    def step_begin(self, step):
        super().step_begin(step)
        for array in self._variables().values():
            array += noise()


INPUTS = {
    "arrays": {"x": X, "y": Y, "batch_size": 8},
    "list": {"input_fn": batches, "num_epochs": 3},
    "generator": {"input_fn": noisy_batches, "num_epochs": 3},
}


@pytest.mark.parametrize("data", INPUTS)
@pytest.mark.parametrize("model", [InBuildAndForward, InTransform, InStep, LinearRegressor])
def test_draws_resume_exactly_wherever_they_are_made(tmp_path, model, data):
    def fit(folder, *monitors):
        noise()  # The caller's generators are never the same twice.
        made = model(model_dir=tmp_path / folder, config=CONFIG)
        shaking = [] if data == "generator" else [Shaking()]
        return made.fit(**INPUTS[data], max_steps=9, monitors=[*shaking, *monitors])

    for step in (3, 6):  # After the second, it resumes at the end of an epoch.
        with pytest.raises(Crash):
            fit("broken", crash_at(step))

    assert weights_of(fit("broken")) == weights_of(fit("unbroken"))


def test_validation_does_not_disturb_the_draws_of_training(tmp_path):
    validation = ValidationMonitor(X, Y, every_n_steps=2)

    watched = InStep(tmp_path / "watched", CONFIG).fit(X, Y, max_steps=5, monitors=[validation])

    assert weights_of(watched) == weights_of(InStep(tmp_path / "alone", CONFIG).fit(X, Y, max_steps=5))


@pytest.mark.parametrize("model", [InBuildAndForward, LinearRegressor])
def test_the_caller_gets_the_generators_back(tmp_path, model):
    def draw_after(action):
        random.seed(5)
        np.random.seed(5)
        action()
        return noise()

    made = model(model_dir=tmp_path, config=CONFIG)
    untouched = draw_after(lambda: None)

    assert draw_after(lambda: made.fit(input_fn=noisy_batches)) == untouched
    assert draw_after(lambda: made.evaluate(input_fn=noisy_batches)) == untouched
    assert draw_after(lambda: list(made.predict(X))) == untouched


def test_drawn_validation_data_is_not_the_training_data_and_is_the_same_after_a_resume(tmp_path, caplog):
    drawn = {"training": set(), "validation": set()}

    def simulate(purpose):
        x = np.random.randn(8, 3)
        drawn[purpose].add(x[0, 0])
        return Dataset.from_arrays(x, x.sum(axis=1)).batch(1)

    for max_steps in (3, 6):
        validation = ValidationMonitor(input_fn=lambda: simulate("validation"), every_n_steps=1)
        LeastSquares(tmp_path).fit(input_fn=lambda: simulate("training"), max_steps=max_steps, monitors=[validation])
    LeastSquares(tmp_path).evaluate(input_fn=lambda: simulate("validation"))

    assert len(drawn["training"]) == len(drawn["validation"]) == 1 and drawn["training"] != drawn["validation"]
    assert "validation data changed" not in caplog.text


@pytest.mark.parametrize("kind", [list, iter, lambda batches: Dataset.from_arrays(*batches[0]).batch(8)])
def test_each_partial_fit_draws_new_data(kind):
    seen = set()

    class Noting(LeastSquares):
        def transform(self, features, labels):
            seen.add(labels[0])
            return features, labels

    model = Noting()
    for _ in range(4):
        model.partial_fit(input_fn=lambda: kind([({"x": X[:8]}, np.random.randn(8))]))

    assert len(seen) == 4


def test_without_determinism_the_generators_are_the_callers(tmp_path):
    np.random.seed(5)
    model = InBuildAndForward(tmp_path, CONFIG.replace(deterministic=False))
    model.graph.build(model.build, {"x": X})

    np.testing.assert_array_equal(model.graph.variables["w"], np.random.RandomState(5).randn(X.shape[1]))


def test_deterministic_must_be_true_or_false():
    with pytest.raises(ConfigError, match="deterministic must be True, False or None, not 'no'"):
        RunConfig(deterministic="no")
