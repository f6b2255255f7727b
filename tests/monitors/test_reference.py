"""Replays what tf.contrib.learn was recorded doing, through `fit`."""

import functools
import itertools
import time

import numpy as np
import pytest

import monitors
from tests.monitors.scripted import ROW, Scripted, saved_steps
from tests.reference import differences

HOOKS = ["set_estimator", "begin", "step_begin", "step_end", "post_step", "end"]
HOOKS += ["every_n_step_begin", "every_n_step_end", "every_n_post_step"]


def build_monitor(spec, trace, scores):
    """Returns the monitor that `spec` describes, noting its hooks in `trace` and stopping where it is told to."""
    base, arguments = getattr(monitors, spec["class"]), dict(spec["args"])
    if base is monitors.ValidationMonitor:
        del arguments["check_interval_secs"]  # There is no timer to set.
        arguments.setdefault("early_stopping_metric_minimize", True)
        arguments["input_fn"] = lambda: [(ROW, np.array([next(scores.values)], float))]
        arguments["metrics"] = {} if scores.name == "loss" else {scores.name: lambda predictions, labels: labels}
    stopping_hook = "every_n_step_end" if issubclass(base, monitors.EveryN) else "step_end"

    def call(self, hook, *args):
        trace.append([spec["name"], hook, *(args[:1] if hook not in ("set_estimator", "end") else ())])
        result = getattr(base, hook)(self, *args)
        return True if hook == stopping_hook and args[0] == spec.get("stop_at") else result

    hooks = {hook: functools.partialmethod(call, hook) for hook in HOOKS if hasattr(base, hook)}
    return type(base.__name__, (base,), hooks if spec.get("trace", True) else {})(**arguments)


class Scores:
    """What each evaluation in turn gives for one metric."""

    def __init__(self, given):
        ((self.name, values),) = given.get("metrics", {"loss": []}).items()
        self.values = iter(values)


class Witness(monitors.BaseMonitor):
    transient = ("saved", "evaluated")

    def __init__(self):
        super().__init__()
        self.saved, self.evaluated = [], []

    def before_save(self, step):
        self.saved.append(step)

    def evaluation_end(self, step, name, metrics):
        self.evaluated.append({"step": step, "checkpoint_step": self.estimator.evaluated[-1]})


def run_fit(given, fit, model_dir, watching):
    def script(step):
        model.graph.global_step += given.get("increment", 1) - 1
        return {name: float(given.get(f"{name}_at", {}).get(str(step), 1)) for name in ("loss", "probe")}

    model = Scripted(model_dir, script, on_change="continue", **given.get("config", {}))  # As TensorFlow did.
    witness, result = Witness(), {}
    try:
        model.fit(
            input_fn=lambda: itertools.repeat((ROW, np.zeros(1)), fit.get("batches", 1000)),
            steps=fit.get("steps"),
            max_steps=fit.get("max_steps"),
            monitors=[*watching, witness],
        )
    except (ValueError, monitors.NanLossDuringTrainingError) as error:
        result["error"] = "ValueError" if isinstance(error, ValueError) else type(error).__name__
    for monitor in watching:
        if isinstance(monitor, monitors.CaptureVariable):
            result["captured"] = {str(step): value for step, value in monitor.values.items()}
        if isinstance(monitor, monitors.ValidationMonitor):
            result["evaluations"] = witness.evaluated
            result |= {name: getattr(monitor, name) for name in ("early_stopped", "best_step", "best_value")}
    replayed = model.outcome and model.outcome.diverged  # Its diagnosis takes some steps again.
    steps_run = model.outcome.steps_run if replayed else model.steps_run
    return result | {"steps_run": steps_run, "last_checkpoint": max(saved_steps(model_dir), default=None)}


@pytest.mark.parametrize(("given", "recorded", "ours"), differences.cases("monitor_traces.json"))
def test_monitors_are_called_as_in_tensorflow(given, recorded, ours, tmp_path):
    trace, scores, watching, first_step = [], Scores(given), [], 0
    if "error" in recorded:
        with pytest.raises(ValueError, match="exactly one"):
            build_monitor(given["monitors"][0], trace, scores)
        return

    for index, fit in enumerate(given["fits"]):
        trace.clear()
        if not (watching and given.get("reuse_monitors")):
            watching = [build_monitor(spec, trace, scores) for spec in given["monitors"]]
        result = run_fit(given, fit, tmp_path, watching)

        expected = differences.without_opening_save(recorded["fits"][index], first_step)
        expected = differences.overlay(expected, ours.get(index, {}))
        last_step = first_step + fit["steps"] if "steps" in fit else fit.get("max_steps")
        assert trace == differences.with_last_step(expected.pop("trace"), last_step)
        assert result == expected
        first_step = result["last_checkpoint"]


@pytest.mark.parametrize(("given", "recorded", "ours"), differences.cases("checkpoint_rotation.json"))
def test_checkpoints_rotate_as_in_tensorflow(given, recorded, ours, tmp_path, monkeypatch):
    now, first_step = 0, 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    if "error" in recorded | ours:
        with pytest.raises(ValueError, match="RunConfig"):
            Scripted(tmp_path, **given["fits"][0]["config"])
        return

    def tick(step):
        nonlocal now
        now += given.get("secs_per_step", 1)

    for index, fit in enumerate(given["fits"]):
        Scripted(tmp_path, tick, **fit["config"]).train(witness := Witness(), steps=fit["steps"])

        expected = differences.without_opening_save(recorded["fits"][index], first_step)
        expected = differences.overlay(expected, ours.get(index, {}))
        # There is no `checkpoint` file whose list could disagree with the disk, so "listed" has no counterpart.
        assert (witness.saved, saved_steps(tmp_path)) == (expected["saved"], expected["on_disk"])
        first_step += fit["steps"]


def test_every_listed_difference_is_a_recorded_case_and_is_listed_once():
    files = ["run_config.json", "monitor_traces.json", "checkpoint_rotation.json"]
    files += ["canned.json", "hashing.json", "remap.json", "tfrecord/expected.json"]
    used = [case.id for name in files for case in differences.cases(name) if case.values[2]]

    assert sorted(used) == sorted(case for results in differences.DIFFERENCES.values() for case in results)
