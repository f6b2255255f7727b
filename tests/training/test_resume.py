import dataclasses
import logging
import shutil

import numpy as np
import pytest

from estimator import Dataset, RunConfig, latest_checkpoint, optimizers
from estimator.data.sources import ArraySource
from estimator.errors import CheckpointError
from estimator.run.checkpoints import directory, format
from monitors import BaseMonitor, EarlyStopping, ValidationMonitor
from tests.helpers import CONTINUE, Crash, LeastSquares, Losses, Noisy, crash_at, files_in, make_rows, weights_of

X, Y = make_rows()
OTHER_X, OTHER_Y = make_rows(seed=1)
CONFIG = RunConfig(tf_random_seed=3, save_checkpoints_steps=10)


@pytest.fixture(autouse=True)
def _see_notices(caplog):
    caplog.set_level(logging.INFO)


def train(folder, *monitors, config=CONFIG, rate=0.01, x=X, y=Y, batch_size=8, **limits):
    model = Noisy(folder, config, optimizer=optimizers.Adam(rate))
    return model.fit(x, y, batch_size=batch_size, monitors=monitors, **limits)


@pytest.mark.parametrize("first", [7, 10], ids=["inside an epoch", "between epochs"])
def test_a_resumed_run_has_the_losses_and_weights_of_an_unbroken_one(tmp_path, first):
    resumed, straight = Losses(), Losses()
    train(tmp_path / "resumed", resumed, max_steps=first)
    model = train(tmp_path / "resumed", resumed, ValidationMonitor(X, Y, every_n_steps=3), max_steps=20)

    assert weights_of(model) == weights_of(train(tmp_path / "straight", straight, max_steps=20))
    assert resumed.by_step == straight.by_step


def test_a_drawn_seed_survives_a_crash_before_the_first_checkpoint(tmp_path):
    first, second, config = Losses(), Losses(), CONFIG.replace(tf_random_seed=None)
    with pytest.raises(Crash):
        train(tmp_path, first, crash_at(5), config=config, max_steps=9)
    assert latest_checkpoint(tmp_path) is None
    train(tmp_path, second, config=config, max_steps=5)

    assert first.by_step == second.by_step


@pytest.mark.parametrize("order", [1, -1])
def test_patience_survives_a_crash_after_every_second_validation(tmp_path, order):
    def run(folder, *more):
        monitors = [
            ValidationMonitor(
                X * 0, Y, every_n_steps=10, early_stopping_metric="examples", early_stopping_metric_minimize=True
            )
        ]
        monitors.append(EarlyStopping("examples", patience=5))
        return train(tmp_path / folder, *monitors[::order], *more, max_steps=500).outcome

    for step in (21, 41):
        with pytest.raises(Crash):
            run("broken", crash_at(step))

    assert run("broken").step == run("straight").step == 60


@pytest.mark.parametrize(
    ("limits", "rounds", "reason"),
    [
        ({"max_steps": 15}, None, "reached step 15"),
        ({"num_epochs": 2}, None, "the input is used up"),
        ({"max_steps": 500}, 10, "stopped early"),
    ],
)
def test_rerunning_a_finished_run_changes_no_file(tmp_path, caplog, limits, rounds, reason):
    def run():
        validator = ValidationMonitor(
            X, Y, early_stopping_metric="examples", early_stopping_metric_minimize=True, every_n_steps=5
        )
        validator.early_stopping_rounds = rounds
        return train(tmp_path, validator, **limits).outcome, validator.best_step

    first, _ = run()
    before = files_in(tmp_path)
    second, best_step = run()

    assert (second.step, second.steps_run, second.reason, best_step) == (first.step, 0, first.reason, 5)
    assert files_in(tmp_path) == before
    assert f"Nothing to train at step {first.step} ({reason}" in caplog.text


def test_more_patience_continues_a_run_that_stopped_early(tmp_path, caplog):
    def run(rounds):
        validator = ValidationMonitor(
            X,
            Y,
            every_n_steps=5,
            early_stopping_metric="examples",
            early_stopping_metric_minimize=True,
            early_stopping_rounds=rounds,
        )
        return train(tmp_path, validator, max_steps=500).outcome.step

    assert [run(10), run(5), run(30)] == [15, 15, 35]
    assert "early_stopping_rounds: 10 -> 30" in caplog.text


def test_a_custom_stop_stands_until_its_settings_change(tmp_path):
    class Budget(BaseMonitor):
        def __init__(self, limit):
            self.limit = limit

        def step_end(self, step, output):
            super().step_end(step, output)
            return step >= self.limit

    assert [train(tmp_path, Budget(limit), max_steps=50).outcome.step for limit in (3, 3, 6)] == [3, 3, 6]


def test_edited_settings_take_effect_and_are_listed(tmp_path, caplog):
    before = train(tmp_path, max_steps=3).get_variable_value("w")
    after = train(tmp_path, config=CONTINUE, rate=0, batch_size=4, max_steps=6).get_variable_value("w")

    np.testing.assert_array_equal(before, after)
    assert "optimizer.learning_rate: 0.01 -> 0.0" in caplog.text
    assert "batch_size: 8 -> 4" in caplog.text


def test_more_epochs_continue_and_a_later_call_starts_a_new_pass(tmp_path):
    train(tmp_path / "resumed", num_epochs=1)
    model = train(tmp_path / "resumed", num_epochs=3)
    assert weights_of(model) == weights_of(train(tmp_path / "straight", num_epochs=3))

    assert model.fit(X, Y, batch_size=8, num_epochs=3).outcome.step == 30


def test_a_foreign_input_is_used_up_for_a_new_object_and_repeated_for_the_same(tmp_path):
    def batches():
        return ((X[i : i + 8], Y[i : i + 8]) for i in range(0, 40, 8))

    model = LeastSquares(tmp_path).fit(input_fn=batches)

    assert LeastSquares(tmp_path).fit(input_fn=batches).outcome.steps_run == 0
    assert model.fit(input_fn=batches).outcome.step == 10


def test_partial_fit_skips_nothing_of_a_new_chunk(tmp_path):
    losses, model = Losses(), LeastSquares(tmp_path, optimizer=optimizers.SGD(0))
    for x, y in [(X, Y), (OTHER_X, OTHER_Y)]:
        model.partial_fit(input_fn=lambda x=x, y=y: [(x, y), (x * 0, y * 0)], monitors=[losses])

    assert losses.by_step[2] == pytest.approx(model.evaluate(OTHER_X, OTHER_Y)["loss"])


def test_a_different_input_keeps_the_weights_and_restarts_the_monitors(tmp_path, caplog):
    validator = ValidationMonitor(
        X,
        Y,
        every_n_steps=5,
        early_stopping_metric="examples",
        early_stopping_metric_minimize=True,
        early_stopping_rounds=10,
    )
    train(tmp_path, validator, max_steps=500)
    model = train(tmp_path, validator, config=CONTINUE, x=OTHER_X, y=OTHER_Y, max_steps=500)

    assert (validator.best_step, model.outcome.step) == (20, 30)
    assert "The training data changed" in caplog.text


def test_a_model_that_no_longer_fits_is_an_error(tmp_path):
    train(tmp_path, max_steps=3)
    before = files_in(tmp_path)

    with pytest.raises(ValueError, match=r"'w' was saved with shape \(3,\), but is built as \(2,\)"):
        train(tmp_path, config=CONTINUE, x=X[:, :2], max_steps=6)
    assert files_in(tmp_path) == before


def test_steps_after_a_rollback_are_saved(tmp_path):
    train(tmp_path, max_steps=30)
    for step in (20, 30):
        shutil.rmtree(tmp_path / f"ckpt-{step:08d}")

    assert train(tmp_path, max_steps=20).outcome.steps_run == 10
    assert latest_checkpoint(tmp_path).name == "ckpt-00000020"


def test_state_that_cannot_be_saved_is_named_before_the_first_step(tmp_path):
    class Keeper(Losses):
        def state_dict(self):
            return {"seen": {1, 2}}

    keeper = Keeper()
    with pytest.raises(CheckpointError, match=r"Keeper.*'seen' is a set"):
        train(tmp_path, keeper, max_steps=5)
    assert keeper.by_step == {}


def test_resuming_at_step_a_million_reads_no_more_than_at_step_ten(tmp_path):
    class Counted(ArraySource):
        rows_read = 0

        def read(self, rows):
            self.rows_read += len(rows)
            return super().read(rows)

    def fit(folder, max_steps):
        source = Counted(X, Y)
        model = LeastSquares(folder, CONFIG).fit(
            input_fn=Dataset(source).shuffle().batch(8).repeat(), max_steps=max_steps
        )
        return model.outcome.steps_run, source.rows_read

    fit(tmp_path / "early", 10)
    early = directory.read_path(tmp_path / "early")
    state = early.parts["rank-0"].state()
    state["input"]["epoch"] += (1_000_000 - 10) // 5
    manifest, parts = (
        dataclasses.replace(early.manifest, step=1_000_000),
        {"rank-0": format.CheckpointFile.of(state, "")},
    )
    format.write(tmp_path / "late/ckpt-01000000", format.Checkpoint(manifest, early.parts | parts))

    assert fit(tmp_path / "late", 1_000_005) == fit(tmp_path / "early", 15)
