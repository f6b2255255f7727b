import contextlib
import math

import pytest

from monitors import EarlyStopping, EveryN, ValidationMonitor
from tests.monitors.scripted import ROW, Crash, Scripted, charted_steps, saved_steps


def validator(model, score_at=lambda step: 1, every=10, **options):
    return ValidationMonitor(input_fn=model.scoring(score_at), every_n_steps=every, **options)


def updates_in(model_dir, checkpoint_path):
    (prediction,) = Scripted(model_dir).predict(x=ROW, checkpoint_path=checkpoint_path)
    return prediction["updates"]


def test_validation_sees_the_live_weights_however_rare_checkpoints_are(tmp_path):
    model = Scripted(tmp_path, save_checkpoints_secs=600)
    model.train(validator(model, every=50), max_steps=170)

    assert model.evaluated == charted_steps(tmp_path / "eval") == [50, 100, 150, 170]


def test_the_best_weights_are_kept_between_saves_even_if_patience_never_runs_out(tmp_path):
    model = Scripted(tmp_path, save_checkpoints_steps=100, keep_checkpoint_max=1)
    model.train(monitor := validator(model, lambda step: abs(step - 250), every=50), max_steps=300)

    assert (monitor.best_step, monitor.best_value, monitor.early_stopped) == (250, 0, False)
    assert saved_steps(tmp_path) == [250, 300]
    assert updates_in(tmp_path, "best") == 250
    assert model.evaluate(input_fn=monitor.input_fn, checkpoint_path="best")["global_step"] == 250


def test_each_named_validator_has_its_own_curve_and_best(tmp_path):
    model = Scripted(tmp_path, keep_checkpoint_max=1)
    high = validator(model, lambda step: -abs(step - 30), name="high", early_stopping_metric_minimize=False)
    model.train(validator(model, lambda step: abs(step - 20)), high, max_steps=40)

    assert (updates_in(tmp_path, "best"), updates_in(tmp_path, "best_high")) == (20, 30)
    assert charted_steps(tmp_path / "eval_high") == [10, 20, 30, 40]
    with pytest.raises(ValueError, match="its own name"):
        model.train(validator(model), validator(model), steps=1)


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_score_that_is_not_finite_is_never_the_best(tmp_path, bad):
    model = Scripted(tmp_path)
    model.train(validator(model, lambda step: bad if step == 10 else step), max_steps=30)

    assert updates_in(tmp_path, "best") == 20


def test_patience_runs_out_even_if_no_score_was_ever_finite(tmp_path):
    model = Scripted(tmp_path)
    model.train(validator(model, lambda step: math.nan, early_stopping_rounds=20), max_steps=100)

    assert model.outcome.step == 30


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("options", "stop"), [({}, 70), ({"min_delta": 0.5}, 40), ({"minimize": False}, 30), ({"patience": 1}, 60)]
)
def test_early_stopping_counts_evaluations_in_either_order(tmp_path, options, stop, order):
    model, scores = Scripted(tmp_path), {10: 5, 20: 4, 30: 3.9, 40: 3.8, 50: 3.7}
    pair = [validator(model, lambda step: scores.get(step, 3.7)), EarlyStopping(**{"patience": 2} | options)]
    model.train(*pair[::order], max_steps=100)

    assert model.outcome.step == stop
    assert "stopped early" in model.outcome.reason


@pytest.mark.parametrize("order", [1, -1])
def test_restarts_do_not_refill_patience(tmp_path, order):
    for crash_at in [25, 45, None]:
        model = Scripted(tmp_path, save_checkpoints_steps=10)
        with contextlib.suppress(ZeroDivisionError):
            model.train(*[validator(model), EarlyStopping(patience=5)][::order], Crash(crash_at), max_steps=200)

    assert model.outcome.step == 60
    assert charted_steps(tmp_path / "eval") == [10, 20, 30, 40, 50, 60]


@pytest.mark.parametrize("unit", ["steps", "evaluations"])
def test_a_stopped_run_goes_on_only_with_more_patience(tmp_path, unit):
    def steps_run(patience):
        model = Scripted(tmp_path)
        if unit == "steps":
            return model.train(validator(model, early_stopping_rounds=10 * patience), max_steps=200).steps_run
        return model.train(validator(model), EarlyStopping(patience=patience), max_steps=200).steps_run

    assert [steps_run(patience) for patience in (2, 2, 1, 3)] == [30, 0, 0, 10]


@pytest.mark.parametrize("unit", ["steps", "evaluations"])
def test_a_stop_at_max_steps_still_stands_when_max_steps_is_raised(tmp_path, unit):
    for max_steps in 30, 100:
        model = Scripted(tmp_path)
        rounds, others = (20, []) if unit == "steps" else (None, [EarlyStopping(patience=2)])
        model.train(validator(model, early_stopping_rounds=rounds), *others, max_steps=max_steps)

    assert (model.outcome.step, model.steps_run) == (30, 0)


def test_a_misspelt_metric_lists_the_real_ones(tmp_path):
    model, metrics = Scripted(tmp_path), {"accuracy": lambda predictions, labels: labels}

    with pytest.raises(ValueError, match=r"'acuracy'.*loss, accuracy"):
        model.train(validator(model, metrics=metrics, early_stopping_metric="acuracy"), max_steps=10)
    with pytest.raises(ValueError, match=r"'acuracy'.*loss, accuracy"):
        model.train(validator(model, metrics=metrics), EarlyStopping("acuracy", patience=1), max_steps=10)


def test_early_stopping_that_no_evaluation_can_reach_is_refused_before_the_first_step(tmp_path):
    model = Scripted(tmp_path)

    with pytest.raises(ValueError, match="no ValidationMonitor"):
        model.train(EarlyStopping(patience=1), max_steps=10)
    with pytest.raises(ValueError, match=r"name='tset'.*\['test'\]"):
        model.train(validator(model, name="test"), EarlyStopping(patience=1, name="tset"), max_steps=10)
    assert model.steps_run == 0


def test_early_stopping_hears_a_monitor_of_ones_own(tmp_path):
    class Evaluator(EveryN):
        def every_n_post_step(self, step, session):
            session.evaluate(input_fn=self.estimator.scoring(lambda step: 1))

    assert Scripted(tmp_path).train(EarlyStopping(patience=2), Evaluator(10, 0), max_steps=99).outcome.step == 30


def test_patience_shorter_than_the_interval_is_pointed_out(caplog):
    ValidationMonitor(x=ROW, early_stopping_rounds=5)

    assert "counts steps" in caplog.text
