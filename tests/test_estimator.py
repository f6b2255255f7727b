import logging
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import threadpoolctl

from estimator import (
    Dataset,
    LinearRegressor,
    NotFittedError,
    Objective,
    RunConfig,
    get_global_step,
    list_checkpoints,
    load_export,
    optimizers,
)
from monitors import CaptureVariable, ValidationMonitor
from tests.helpers import At, LeastSquares, Losses, Noisy, make_rows, weights_of

X, Y = make_rows(101)
SEEDED = RunConfig(tf_random_seed=3)


@pytest.fixture
def model(tmp_path):
    return LeastSquares(tmp_path / "run", SEEDED, optimizer=optimizers.SGD(0.1))


def test_fit_finds_the_least_squares_solution(model):
    model.fit(X, Y, max_steps=200)

    np.testing.assert_allclose(model.get_variable_value("w"), np.linalg.lstsq(X, Y, rcond=None)[0], atol=1e-8)
    assert model.get_variable_names() == ["global_step", "w"]
    assert (model.outcome.step, model.outcome.steps_run, model.outcome.reason) == (200, 200, "reached step 200")


def test_the_global_step_is_the_counter_that_the_loop_advances(model):
    counter, seen = get_global_step(model.graph), []
    model.fit(X, Y, steps=5, monitors=[At(3, lambda: seen.append((int(counter), get_global_step() is counter)))])

    assert seen == [(3, True)]
    assert counter == 5


def test_steps_add_and_max_steps_is_a_total(model):
    assert model.fit(X, Y, steps=3).fit(X, Y, steps=3).fit(X, Y, max_steps=8).partial_fit(X, Y).outcome.step == 9
    assert model.fit(X, Y, steps=0).outcome.steps_run == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 1, "max_steps": 2}, "only one"),
        ({"steps": -1}, "steps must be a whole number"),
        ({"max_steps": 1e3}, "max_steps must be a whole number"),
        ({"steps": 1, "input_fn": list}, "input_fn"),
        ({"steps": 1, "monitors": [Losses]}, "instances of monitors.BaseMonitor"),
    ],
)
def test_bad_arguments_are_refused(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y, **arguments)


def test_an_unfitted_model_says_so_at_the_call(model):
    for call in (lambda: model.evaluate(X, Y), lambda: model.predict(X), model.get_variable_names):
        with pytest.raises(NotFittedError, match="no checkpoint"):
            call()


def test_dicts_data_frames_and_input_functions_give_the_same_model(tmp_path):
    class Columns(LeastSquares):
        def transform(self, features, labels):
            return {"x": np.stack([features[name] for name in "abc"], axis=1)}, labels

    columns = dict(zip("abc", X.T, strict=True))
    dataset = Dataset.from_arrays(columns, Y).shuffle().batch(8).repeat()
    inputs = [
        {"x": columns, "y": Y, "batch_size": 8},
        {"x": pd.DataFrame(columns), "y": pd.Series(Y), "batch_size": 8},
        {"input_fn": dataset},
    ]
    results = [weights_of(Columns(tmp_path / str(i), SEEDED).fit(**given, steps=20)) for i, given in enumerate(inputs)]

    assert results[0] == results[1] == results[2]


def test_a_one_shot_input_loses_no_batch(model):
    batches = iter([(X[:50], Y[:50]), (X[50:], Y[50:])])

    assert model.fit(input_fn=lambda: batches).outcome.step == 2


@pytest.mark.parametrize("batch_size", [1, 32, 100, 101])
@pytest.mark.parametrize("weighted", [False, True])
def test_evaluation_does_not_depend_on_the_batch_size(tmp_path, batch_size, weighted):
    weights = np.arange(101) % 3 if weighted else np.ones(101)
    features = {"x": X, "weight": weights}
    model = LeastSquares(tmp_path, weight_column_name="weight" if weighted else None).fit(features, Y, steps=1)
    errors = X @ model.get_variable_value("w") - Y

    assert model.evaluate(features, Y, batch_size=batch_size, metrics=["mae"]) == pytest.approx(
        {
            "loss": np.average(errors**2, weights=weights),
            "mae": np.average(abs(errors), weights=weights),
            "global_step": 1,
            "examples": 101,
        }
    )


def test_an_endless_evaluation_is_refused_unless_it_has_steps(model):
    endless = Dataset.from_arrays(X, Y).repeat().batch(10)
    model.fit(input_fn=endless, steps=1)

    with pytest.raises(ValueError, match="repeats for ever"):
        model.evaluate(input_fn=endless)
    assert model.evaluate(input_fn=endless, steps=3)["examples"] == 30


def test_predict_yields_every_row_with_the_weights_of_the_call(model):
    w = model.fit(X, Y, steps=1).get_variable_value("w")
    predictions = model.predict(X, batch_size=32)
    model.fit(X, Y, steps=5)

    np.testing.assert_allclose([row["scores"] for row in predictions], X @ w)
    assert [len(batch["scores"]) for batch in model.predict(X, batch_size=64, iterate_batches=True)] == [64, 37]
    with pytest.raises(ValueError, match="predicts: scores"):
        next(model.predict(X, outputs=["score"]))


def test_repeated_predictions_build_the_model_once(tmp_path):
    class Counting(LeastSquares):
        builds = 0

        def build(self, features, context):
            self.builds += 1
            return super().build(features, context)

    LeastSquares(tmp_path).fit(X, Y, steps=1)
    model = Counting(tmp_path)
    first = [next(model.predict(X))["scores"] for _ in range(3)]
    assert model.builds == 1

    LeastSquares(tmp_path).fit(X, Y, steps=1)
    assert next(model.predict(X))["scores"] != first[0]


def test_the_best_weights_are_there_whatever_ended_the_run(tmp_path):
    validator = ValidationMonitor(X, np.zeros(101), every_n_steps=5)
    model = LeastSquares(tmp_path, SEEDED, optimizer=optimizers.SGD(0.01)).fit(X, Y, steps=300, monitors=[validator])

    assert validator.best_step < 300
    assert model.evaluate(X, np.zeros(101), checkpoint_path="best") == validator.best_metrics
    assert model.evaluate(X, Y, checkpoint_path=list_checkpoints(tmp_path)[0])["global_step"] < 300


def test_penalty_is_for_training_only(tmp_path):
    class Ridge(LeastSquares):
        def penalty(self, variables):
            return (variables["w"] ** 2).sum()

    model = Ridge(tmp_path, optimizer=optimizers.SGD(0.1)).fit(X, Y, steps=200)
    w = np.linalg.solve(X.T @ X / 101 + np.eye(3), X.T @ Y / 101)

    np.testing.assert_allclose(model.get_variable_value("w"), w)
    assert model.evaluate(X, Y)["loss"] == pytest.approx(np.mean((X @ w - Y) ** 2))


def test_logged_values_and_state_reach_monitors(tmp_path):
    class Logging(Noisy):
        def forward(self, variables, features, context):
            context.log("first", variables["w"][0])
            return super().forward(variables, features, context)

    first, mean, w = (CaptureVariable(name, every_n=1) for name in ("first", "mean", "w"))
    Logging(tmp_path).fit(X, Y, steps=2, monitors=[first, mean, w])

    assert first.values[2] == w.values[1][0]
    np.testing.assert_allclose(mean.values[1], 0.1 * X.mean(axis=0))


def test_own_gradients_are_dropped_when_a_subclass_changes_the_mathematics(tmp_path):
    class Frozen(LeastSquares):
        def gradients(self, variables, features, labels, context):
            return Objective(1.0), {"w": np.zeros(3)}

    class Absolute(Frozen):
        def loss(self, predictions, labels):
            return abs(predictions["scores"] - labels)

    def moves(cls):
        w = CaptureVariable("w", every_n=1)
        cls(tmp_path / cls.__name__).fit(X, Y, steps=2, monitors=[w])
        return (w.values[1] != w.values[2]).any()

    assert (moves(Frozen), moves(Absolute)) == (False, True)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x, w: {"scores": np.dot(x, w)}, "autograd.numpy"),
        (lambda x, w: {"scores": np.dot(x, w * 2)}, "autograd.numpy"),
        (lambda x, w: {"scores": (x @ w)[:, None]}, r"broadcast to \[n, n\]"),
        (lambda x, w: x @ w, "must return a dict"),
        (lambda x, w: {"scores": x[:, 0]}, "nothing to train"),
    ],
)
def test_common_slips_in_a_model_are_explained(tmp_path, forward, message):
    class Slip(LeastSquares):
        def forward(self, variables, features, context):
            return forward(features["x"], variables["w"])

    with pytest.raises(ValueError, match=message):
        Slip(tmp_path).fit(X, Y, steps=1)


def test_with_saving_off_the_weights_live_in_memory(tmp_path):
    model = LeastSquares(tmp_path / "off", SEEDED.replace(save_checkpoints_secs=None))
    model.fit(X, Y, batch_size=8, steps=4).fit(X, Y, batch_size=8, steps=4)

    assert list_checkpoints(model.model_dir) == []
    assert weights_of(model) == weights_of(LeastSquares(tmp_path / "on", SEEDED).fit(X, Y, batch_size=8, steps=8))
    assert model.evaluate(X, Y)["global_step"] == 8


def test_num_cores_and_log_device_placement_take_effect(tmp_path, caplog):
    def threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    before, during = threads(), []
    with caplog.at_level(logging.INFO):
        model = LeastSquares(tmp_path, RunConfig(num_cores=1, log_device_placement=True))
        model.fit(X, Y, steps=1, monitors=[At(1, lambda: during.append(threads()))])

    assert (during, threads()) == ([{1}], before)
    assert "w: float64 (3,) on cpu" in caplog.text


def test_fit_works_off_the_main_thread(model):
    thread = threading.Thread(target=lambda: model.fit(X, Y, steps=3))
    thread.start()
    thread.join()

    assert model.get_variable_value("global_step") == 3


def test_importing_loads_nothing_heavy():
    heavy = {"torch", "jax", "pyarrow", "pydantic", "rich", "pandas", "fsspec", "autograd", "sklearn"}
    code = f"import estimator, sys; print(sorted({heavy} & set(sys.modules)))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_file_that_hides_the_monitors_package_is_named(tmp_path):
    (tmp_path / "monitors.py").write_text("from monitors import EveryN")

    result = subprocess.run([sys.executable, "-c", "import estimator"], cwd=tmp_path, capture_output=True, text=True)

    assert "monitors.py hides the package `monitors`" in result.stderr


def test_a_fit_that_nothing_can_end_says_so(tmp_path, caplog):
    class Impatient(LeastSquares):
        def build(self, features, context):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Impatient(tmp_path).fit(X, Y)

    assert "trains until it is interrupted" in caplog.text


def test_a_model_prints_as_its_class_and_folder(tmp_path):
    assert repr(LeastSquares(tmp_path)) == f"<LeastSquares in {tmp_path}>"


def test_num_cores_does_not_search_the_libraries_for_each_batch(tmp_path, monkeypatch):
    model = LeastSquares(tmp_path, RunConfig(num_cores=1)).fit(X, Y, steps=1)
    searches, search = [], threadpoolctl.ThreadpoolController.__init__
    monkeypatch.setattr(threadpoolctl.ThreadpoolController, "__init__", lambda self: searches.append(search(self)))

    assert len(list(model.predict(X, batch_size=1))) == len(X)
    assert len(searches) <= 2


@pytest.mark.parametrize("arguments", [{"model_dir": SEEDED}, {"config": {"tf_random_seed": 3}}])
def test_a_misplaced_config_is_pointed_out(arguments):
    with pytest.raises(ValueError, match="config=RunConfig"):
        LeastSquares(**arguments)


def test_a_misspelt_metric_is_refused_before_the_first_step(model):
    losses, validator = Losses(), ValidationMonitor(X, Y, metrics=["mae"], early_stopping_metric="mea")

    with pytest.raises(ValueError, match="gives: loss, mae"):
        model.fit(X, Y, steps=200, monitors=[losses, validator])
    assert losses.by_step == {}


def test_a_new_object_knows_the_shapes_that_were_trained_on(tmp_path):
    class Fixed(LeastSquares):
        def build(self, features, context):
            return {"w": np.zeros(3)}

    Fixed(tmp_path).fit(X, Y, steps=1)

    with pytest.raises(ValueError, match=r"'x' has shape \(2,\) for each example, but had \(3,\)"):
        Fixed(tmp_path).evaluate(X[:, :2], Y)


def test_checkpoints_are_named_by_word_or_refused_with_the_pins(model):
    model.fit(X, Y, steps=3, monitors=[ValidationMonitor(X, Y, every_n_steps=2)])

    assert model.evaluate(X, Y, checkpoint_path="latest")["global_step"] == 3
    with pytest.raises(NotFittedError, match="pins: best"):
        model.evaluate(X, Y, checkpoint_path="bst")


@pytest.mark.parametrize("name", ["initial_step", "decision_threshold", "_training", "reader_options", "encode_labels"])
def test_a_subclass_may_have_attributes_with_everyday_names(tmp_path, name):
    class Own(LinearRegressor):
        def __init__(self, *args):
            super().__init__(model_dir=args[0] if args else None)
            setattr(self, name, 3)

    x, y = make_rows()
    model = Own(tmp_path / "run").fit(x, y, max_steps=5)

    assert model.outcome.steps_run == 5
    assert load_export(model.export(tmp_path / "exports"), model=Own()).global_step == 5
