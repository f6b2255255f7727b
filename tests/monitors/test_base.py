import pytest

import monitors
from monitors import BaseMonitor, CheckpointSaver, EveryN
from tests.monitors.scripted import Crash, Scripted, saved_steps


class Active(EveryN):
    def __init__(self, *args):
        super().__init__(*args)
        self.steps = []

    def every_n_step_end(self, step, output):
        self.steps.append(step)

    def state_dict(self):  # As a user might write it, without EveryN's own state.
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize(("every", "first", "active"), [(4, 1, [1, 5, 9]), (4, 0, [4, 8]), (4, 3, [1, 2, 3, 7])])
def test_restarts_do_not_move_the_active_steps(tmp_path, every, first, active):
    for max_steps in 2, 5, 6, 10:
        Scripted(tmp_path).train(monitor := Active(every, first), max_steps=max_steps)

    assert monitor.steps == active


def test_a_monitor_can_be_used_again_after_a_crash_and_for_another_model(tmp_path):
    monitor = Active(2, 0)
    with pytest.raises(ZeroDivisionError):
        Scripted(tmp_path / "a", save_checkpoints_steps=3).train(monitor, Crash(5), max_steps=6)

    for folder in "ab":
        Scripted(tmp_path / folder).train(monitor, max_steps=6)
        assert monitor.steps == [2, 4, 6]


def test_a_checkpoint_saver_replaces_the_configured_interval(tmp_path):
    Scripted(tmp_path, save_checkpoints_steps=2).train(CheckpointSaver(save_steps=3), max_steps=7)

    assert saved_steps(tmp_path) == [3, 6, 7]


@pytest.mark.parametrize(
    "calls",
    [
        [("set_estimator", None)],
        [("begin",), ("begin",)],
        [("end",)],
        [("begin",), ("step_begin", -1)],
        [("begin", 5), ("step_begin", 6)],
        [("begin",), ("step_begin", 1), ("step_begin", 1)],
        [("begin",), ("step_begin", 1), ("step_end", 2, {})],
        [("epoch_begin", 1), ("epoch_begin", 2)],
        [("epoch_end", 1)],
    ],
)
def test_hooks_out_of_order_are_refused(calls):
    monitor, (*valid, (hook, *args)) = BaseMonitor(), calls
    for name, *arguments in valid:
        getattr(monitor, name)(*arguments)

    with pytest.raises(ValueError, match=r"\w"):
        getattr(monitor, hook)(*args)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("EveryN", {"every_n_steps": 1.5}, "every_n_steps must be a whole number"),
        ("CheckpointSaver", {}, "exactly one"),
        ("CheckpointSaver", {"save_secs": 0}, "above 0"),
        ("StopAtStep", {"num_steps": 0}, "num_steps"),
        ("EarlyStopping", {"patience": 0}, "patience"),
        ("EarlyStopping", {"patience": 1, "min_delta": -1}, "min_delta"),
        ("NanLoss", {"every_n_steps": 2, "max_skips": 1}, "every_n_steps=1"),
        ("ValidationMonitor", {}, "x or input_fn"),
    ],
)
def test_bad_settings_fail_at_construction(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(monitors, name)(**arguments)


@pytest.mark.parametrize("hook", ["begin", "step_end"])
def test_a_hook_that_forgets_super_is_told_so(tmp_path, hook):
    forgetful = type("Forgetful", (BaseMonitor,), {hook: lambda self, *args: None})

    with pytest.raises(ValueError, match=rf"Forgetful.*must call super\(\)\.{hook}"):
        Scripted(tmp_path).train(forgetful(), max_steps=2)
