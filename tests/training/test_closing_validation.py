"""The last weights are validated, in a way that a longer run never notices."""

import os
import signal

import pytest

from estimator import RunConfig
from estimator.errors import Interrupted
from estimator.loggers.tensorboard import read_curves
from estimator.optimizers import SGD
from estimator.run import Run
from monitors import BaseMonitor, EarlyStopping, ValidationMonitor
from tests.helpers import At, Crash, LeastSquares, files_in, make_rows, weights_of

X, Y = make_rows()


class Listener(BaseMonitor):
    transient = ("steps",)

    def __init__(self):
        self.steps = []

    def evaluation_end(self, step, name, metrics):
        self.steps.append(step)


def model_in(folder, rate=0.01, **config):
    return LeastSquares(folder, RunConfig(tf_random_seed=0, **config), optimizer=SGD(rate))


def train(folder, max_steps, *others, **options):
    validator = ValidationMonitor(X, Y, every_n_steps=10)
    model = model_in(folder, **options).fit(X, Y, batch_size=8, max_steps=max_steps, monitors=[validator, *others])
    return model, validator


def best(folder):
    return int(Run(folder).pins()["best"].name[5:])


def curve(folder):
    return [(step, point.simple_value) for step, point in read_curves(folder / "eval")["loss"]]


@pytest.mark.parametrize("config", [{}, {"save_checkpoints_secs": None}], ids=["saving", "pins_only"])
@pytest.mark.parametrize("last", [7, 19])
def test_last_weights_are_pinned_if_they_are_best_and_no_monitor_hears_of_it(tmp_path, last, config):
    listener = Listener()
    model, validator = train(tmp_path, last, listener, **config)
    assert best(tmp_path) == validator.best_step == curve(tmp_path)[-1][0] == last
    assert validator.best_value == model.evaluate(X, Y, checkpoint_path="best", name="check")["loss"]
    assert listener.steps == list(range(10, last, 10))


def test_worse_last_weights_leave_the_pin(tmp_path):
    model = model_in(tmp_path)
    model.fit(
        X,
        Y,
        batch_size=8,
        max_steps=19,
        monitors=[ValidationMonitor(X, Y, every_n_steps=10, early_stopping_metric_minimize=False)],
    )
    assert best(tmp_path) == 10
    assert [step for step, _ in curve(tmp_path)] == [10, 19]


def test_two_runs_equal_one(tmp_path):
    train(tmp_path / "split", 19, EarlyStopping(patience=2))
    split, _ = train(tmp_path / "split", 40, EarlyStopping(patience=2))
    whole, _ = train(tmp_path / "whole", 40, EarlyStopping(patience=2))
    assert weights_of(split) == weights_of(whole)
    assert curve(tmp_path / "split") == curve(tmp_path / "whole")


def test_pin_is_withdrawn_once_training_goes_on(tmp_path):
    train(tmp_path, 18)
    seen = []
    train(tmp_path, 20, At(19, lambda: seen.append(best(tmp_path))))
    assert seen == [10]


def test_finished_run_is_not_validated_again_but_remembers(tmp_path):
    _, first = train(tmp_path, 19)
    before = files_in(tmp_path)
    _, again = train(tmp_path, 19)
    assert files_in(tmp_path) == before
    assert (again.best_step, again.best_metrics) == (19, first.best_metrics)


def test_rerun_validates_a_run_that_died_after_its_last_save(tmp_path):
    class DiesAtTheEnd(BaseMonitor):
        def end(self, session=None):
            raise Crash

    with pytest.raises(Crash):
        train(tmp_path, 19, DiesAtTheEnd())
    assert best(tmp_path) == 10
    train(tmp_path, 19)
    assert best(tmp_path) == 19
    assert [step for step, _ in curve(tmp_path)] == [10, 19]


@pytest.mark.parametrize("step", [15, 19])
def test_signal_leaves_it_to_the_rerun(tmp_path, step):
    with pytest.raises(Interrupted):
        train(tmp_path, 19, At(step, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    assert best(tmp_path) == 10
    train(tmp_path, 19)
    assert best(tmp_path) == 19


def test_partial_fit_does_not_validate(tmp_path):
    model_in(tmp_path).partial_fit(X, Y, steps=19, monitors=[ValidationMonitor(X, Y, every_n_steps=10)])
    assert best(tmp_path) == 10


def test_a_best_that_was_read_before_the_run_ended_is_read_again(tmp_path):
    x, y = make_rows()
    watcher = LeastSquares(tmp_path)
    validator = ValidationMonitor(x, y, every_n_steps=4)

    class Late(BaseMonitor):
        def end(self, session=None):
            super().end(session)
            watcher.evaluate(x, y, checkpoint_path="best")

    LeastSquares(tmp_path).fit(x, y, max_steps=10, monitors=[validator, Late()])

    assert watcher.evaluate(x, y, checkpoint_path="best")["global_step"] == validator.best_step == 10
