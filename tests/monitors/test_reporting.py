"""The monitors that only tell the user something."""

import logging
import sys
import time

import pytest

from monitors import (
    BaseMonitor,
    CaptureVariable,
    LoggingTrainable,
    PrintTensor,
    Profiler,
    ProgressBar,
    StepCounter,
    ValidationMonitor,
)
from tests.helpers import LeastSquares, make_rows
from tests.monitors.scripted import Scripted, events


@pytest.fixture(autouse=True)
def info_level(caplog):
    caplog.set_level(logging.INFO, "monitors")


@pytest.fixture
def spend(monkeypatch):
    """Stops the clock, and returns the function that moves it on."""
    spent = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent))
    return spent.append


def test_print_tensor_logs_outputs_and_variables_under_their_labels(tmp_path, caplog):
    Scripted(tmp_path).train(PrintTensor({"L": "loss", "n": "updates"}, every_n=2), max_steps=4)

    assert caplog.messages == ["Step 1: L = 1.0, n = 1.0", "Step 3: L = 1.0, n = 3.0"]


def test_logging_trainable_keeps_to_its_scope(tmp_path, caplog):
    Scripted(tmp_path).train(LoggingTrainable("layer/"), max_steps=2)

    assert caplog.messages == ["Step 1: layer/weights = [0. 1. 2.]"]


@pytest.mark.parametrize("monitor_class", [PrintTensor, LoggingTrainable, CaptureVariable])
def test_an_unknown_name_lists_the_known_ones(tmp_path, monitor_class):
    with pytest.raises(ValueError, match=r"'wieghts'.*layer/weights"):
        Scripted(tmp_path).train(monitor_class("wieghts"), max_steps=1)


def test_captured_values_are_copies_and_survive_a_restart(tmp_path):
    for max_steps in 4, 6:
        Scripted(tmp_path).train(capture := CaptureVariable("updates", every_n=2), max_steps=max_steps)

    assert capture.values == {1: 1, 3: 3, 5: 5}


def test_step_counter_charts_steps_a_second(tmp_path, spend):
    Scripted(tmp_path, lambda step: spend(0.25)).train(StepCounter(2), max_steps=5)

    assert [(point.step, point.value) for point in events(tmp_path).Scalars("global_step/sec")] == [(3, 4), (5, 4)]


def test_profiler_says_where_the_time_went(tmp_path, spend, caplog):
    class Slow(BaseMonitor):
        def post_step(self, step, session):
            spend(3)

    Scripted(tmp_path, lambda step: spend(1)).train(Slow(), profiler := Profiler(), max_steps=2)

    assert {"Slow": 6, "compute": 2, "input": 0, "saving": 0}.items() <= profiler.seconds.items()
    assert caplog.messages[-1].splitlines()[1].split() == ["Slow", "3,000,000.0", "µs", "75.0%"]


def test_progress_is_a_few_plain_lines_in_a_log(tmp_path, capsys):
    model = Scripted(tmp_path)
    validation = ValidationMonitor(input_fn=model.scoring(lambda step: 1 / step), every_n_steps=25)
    model.train(ProgressBar(log_secs=3600), validation, max_steps=50)

    out, err = capsys.readouterr()
    first, last = err.splitlines()
    assert (out, first) == ("", "step 1/50  loss 1")
    assert last.startswith("step 50/50  loss 1  validation: loss 0.02")


def test_progress_shows_the_last_step_of_a_run_that_stops_early(tmp_path, capsys):
    model = Scripted(tmp_path, lambda step: {"loss": step})
    validation = ValidationMonitor(input_fn=model.scoring(float), every_n_steps=5, early_stopping_rounds=5)
    model.train(ProgressBar(log_secs=3600), validation, max_steps=50)

    assert capsys.readouterr().err.splitlines()[-1].startswith("step 10/50  loss 10  validation: loss 10")


def test_progress_does_not_show_a_skipped_step_as_a_nan_loss(tmp_path, capsys):
    LeastSquares(tmp_path).fit(*make_rows(), max_steps=2, skip_steps=[1], monitors=[ProgressBar()])

    assert capsys.readouterr().err.splitlines()[0] == "step 1/2  skipped"


def test_the_bar_keeps_its_width_beside_validation_in_80_columns(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    model = Scripted(tmp_path)
    validation = ValidationMonitor(input_fn=model.scoring(float), every_n_steps=3, name="held_out_before_training")
    model.train(ProgressBar(), validation, max_steps=3)

    last_frame = capsys.readouterr().err.rpartition("\x1b[2K")[2]
    assert "━" * 20 in last_frame
    assert "held_out_before_training: loss 3" in last_frame


def test_a_scope_that_is_no_regular_expression_is_refused_at_once():
    with pytest.raises(ValueError, match="not a regular expression"):
        LoggingTrainable("*weights")


def test_progress_is_a_bar_on_a_terminal_and_gives_the_cursor_back(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    Scripted(tmp_path).train(ProgressBar(), max_steps=3)

    err = capsys.readouterr().err
    assert "step 3/3" in err
    assert err.endswith("\x1b[?25h")
