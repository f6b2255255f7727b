import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from estimator import BoostedTreesRegressor, Ensemble, LinearRegressor, RunConfig, optimizers
from estimator.cli import main
from monitors import NanLoss
from tests.helpers import Crash, Noisy, crash_at, make_rows

X, Y = make_rows()
CONFIG = RunConfig(tf_random_seed=3, save_checkpoints_steps=10)
VERIFIED = "The resume is verified: the losses of steps {} to {} match the recorded ones, bit for bit."
OUTSIDE = {}


class Hidden(Noisy):
    """Counts its steps where no checkpoint can see them."""

    def loss(self, predictions, labels):
        OUTSIDE["steps"] = OUTSIDE.get("steps", 0) + 1
        return (predictions["scores"] - labels) ** 2 * min(OUTSIDE["steps"], 3)


@pytest.fixture(autouse=True)
def _see_notices(caplog):
    caplog.set_level(logging.INFO)


@pytest.fixture
def shown(capsys):
    def shown(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    return shown


@pytest.fixture
def restarts(shown):
    return lambda folder: json.loads(shown("inspect", folder, "--json"))["restarts"]


def train(folder, *monitors, kind=Noisy, config=CONFIG, rate=0.01, y=Y, max_steps=30, **options):
    OUTSIDE.clear()
    model = kind(folder, config, optimizer=optimizers.Adam(rate))
    return model.fit(X, y, batch_size=8, monitors=monitors, max_steps=max_steps, **options)


def crash(folder, step, *monitors, **options):
    with pytest.raises(Crash):
        train(folder, *monitors, crash_at(step), **options)


def test_every_resume_is_recorded_and_a_match_is_said_once(tmp_path, caplog, restarts):
    crash(tmp_path, 4)
    assert restarts(tmp_path) == []
    crash(tmp_path, 17)
    train(tmp_path)
    train(tmp_path)
    train(tmp_path, max_steps=35).fit(X, Y, batch_size=8, steps=2)

    assert [each for each in caplog.messages if "verified" in each] == [VERIFIED.format(1, 4), VERIFIED.format(11, 17)]
    assert restarts(tmp_path) == [
        {"step": 0, "verified": True},
        {"step": 10, "verified": True},
        {"step": 30, "verified": None},
    ]


def test_other_losses_draw_a_warning_and_stay_on_record(tmp_path, caplog, restarts, shown):
    broken = tmp_path / "broken"
    train(tmp_path / "straight", kind=Hidden)
    crash(broken, 17, kind=Hidden)
    crash(broken, 12, kind=Hidden)
    train(broken, kind=Hidden)

    [warning] = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert "from step 10, the loss of step 11 is" in warning and "a global or a closure" in warning
    assert restarts(broken) == [{"step": 10, "verified": False}, {"step": 10, "verified": True}]
    assert "from step 10, with other losses from step 11" in shown("inspect", broken)
    compared = shown("compare", tmp_path / "straight", broken)
    assert "1 with other losses, 1 verified" in compared
    assert "resume: the second was resumed from step 10, with other losses from step 11" in compared


def test_kill_9_leaves_losses_to_compare_and_keeps_the_verdict(tmp_path, restarts):
    program = (
        "import os, sys; from tests.helpers import At; from tests.run.test_resumes import train;"
        "train(sys.argv[1], At(int(sys.argv[2]), lambda: os.kill(os.getpid(), 9)))"
    )
    train(tmp_path, max_steps=10)
    for step in (17, 12):
        command = [sys.executable, "-c", program, tmp_path, str(step)]
        assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == -9

    assert restarts(tmp_path) == [{"step": 10, "verified": None}, {"step": 10, "verified": True}]


def test_steps_are_compared_only_up_to_a_new_skip(tmp_path, caplog):
    crash(tmp_path, 19, skip_steps=[12])
    crash(tmp_path, 18, skip_steps=[12, 16])
    train(tmp_path)

    assert VERIFIED.format(11, 15) in caplog.messages
    assert "the losses of step 11 match" in caplog.text and "Likely causes" not in caplog.text


def test_a_loss_that_is_nan_both_times_matches(tmp_path, restarts):
    y = np.where(np.arange(len(Y)) == 5, np.nan, Y)
    crash(tmp_path, 19, NanLoss(max_skips=100), y=y)
    train(tmp_path, NanLoss(max_skips=100), y=y)

    assert restarts(tmp_path) == [{"step": 10, "verified": True}]


def test_losses_are_compared_only_with_those_of_the_same_setup(tmp_path, caplog, restarts):
    config = CONFIG.replace(on_change="continue")
    crash(tmp_path, 17, config=config)
    crash(tmp_path, 17, config=config, rate=0.5)
    crash(tmp_path, 17, config=config, rate=0.5)
    train(tmp_path, config=config)

    assert [each["verified"] for each in restarts(tmp_path)] == [None, True, None]
    assert "Likely causes" not in caplog.text


@pytest.mark.parametrize("step", [4, 17])
def test_a_run_that_starts_afresh_after_an_edit_has_no_resume(tmp_path, restarts, step):
    crash(tmp_path, step)
    crash(tmp_path, step)
    train(tmp_path, config=CONFIG.replace(on_change="restart"), rate=0.5)

    assert restarts(tmp_path) == []


def test_another_number_of_workers_is_named_as_the_cause(tmp_path, caplog):
    crash(tmp_path, 17, config=CONFIG.replace(virtual_workers=2))
    train(tmp_path, config=CONFIG.replace(virtual_workers=4))

    assert caplog.text.count("Likely causes:\n  Changed in RunConfig: virtual_workers: 2 -> 4\n") == 1


@pytest.mark.parametrize(
    "make",
    [BoostedTreesRegressor, lambda **options: Ensemble([LinearRegressor()], folds=2, **options)],
    ids=["trees", "Ensemble"],
)
def test_trees_and_ensembles_check_themselves(tmp_path, restarts, make):
    with pytest.raises(Crash):
        make(model_dir=tmp_path, config=CONFIG).fit(X, Y, max_steps=15, monitors=[crash_at(13)])
    make(model_dir=tmp_path, config=CONFIG).fit(X, Y, max_steps=15)

    assert restarts(tmp_path) == [{"step": 10, "verified": True}]
