import signal

import numpy as np
import pytest

from monitors import CaptureVariable, SummarySaver, ValidationMonitor
from tests.monitors.scripted import Crash, Scripted, charted_steps, events


def test_curves_do_not_double_back_after_a_crash(tmp_path):
    def train(*monitors):
        model = Scripted(tmp_path, save_summary_steps=10, save_checkpoints_steps=100)
        model.train(ValidationMonitor(input_fn=model.scoring(float), every_n_steps=10), *monitors, max_steps=200)

    with pytest.raises(ZeroDivisionError):
        train(Crash(150))
    train()

    assert charted_steps(tmp_path) == list(range(1, 200, 10))
    assert charted_steps(tmp_path, "global_step/sec") == list(range(11, 200, 10))
    assert charted_steps(tmp_path / "eval") == list(range(10, 201, 10))


def test_the_last_points_are_written_however_a_run_ends(tmp_path):
    def terminate(step):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)

    Scripted(tmp_path / "finished", save_summary_steps=1).train(max_steps=3)
    with pytest.raises(ZeroDivisionError):
        Scripted(tmp_path / "crashed", save_summary_steps=1).train(Crash(3), max_steps=9)
    with pytest.raises(SystemExit):
        Scripted(tmp_path / "terminated", terminate, save_summary_steps=1).train(max_steps=9)

    assert [charted_steps(folder) for folder in tmp_path.iterdir()] == [[1, 2, 3]] * 3


def test_numbers_become_curves_and_only_the_chosen_arrays_histograms(tmp_path):
    model = Scripted(tmp_path, lambda step: {"note": "text", "chosen": np.ones(2), "other": np.ones(2), "none": None})
    model.train(SummarySaver("chosen", save_steps=2), CaptureVariable("updates"), max_steps=3)

    tags = events(tmp_path).Tags()
    assert (sorted(tags["scalars"]), tags["histograms"]) == (["loss", "loss_max", "probe"], ["chosen"])
    assert charted_steps(tmp_path) == [1, 3]


def test_histograms_cover_the_trainable_variables(tmp_path):
    Scripted(tmp_path).train(SummarySaver(histograms=True), max_steps=1)

    (point,) = events(tmp_path).Histograms("layer/weights")
    assert (point.histogram_value.min, point.histogram_value.max, point.histogram_value.num) == (0, 2, 3)


def test_summaries_can_be_turned_off(tmp_path):
    Scripted(tmp_path, save_summary_steps=None).train(max_steps=3)

    assert list(tmp_path.glob("*tfevents*")) == []
