"""What a release stored goes on under today's code, with the user's program unchanged. See samples.py."""

import logging
import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

import estimator
from estimator.run import Run
from tests.helpers import files_in
from tests.release import samples
from tests.release.samples import assert_agrees, observe

SAMPLES = sorted(f"{path.parent.name}/{path.name.partition('.')[0]}" for path in samples.STORED.glob("*/*.tar.xz"))
each_sample = pytest.mark.parametrize("sample", [each for each in SAMPLES if not each.endswith("/compat")])
each_release = pytest.mark.parametrize("release", sorted({each.partition("/")[0] for each in SAMPLES}))


def run_program(name, monkeypatch):
    """Runs the user's commands in this process."""
    for command in samples.commands(name):
        if command[0] == "-m":
            monkeypatch.setattr(sys, "argv", command[1:])
            with pytest.raises(SystemExit) as ending:
                runpy.run_module(command[1], run_name="__main__")
            assert not ending.value.code
        else:
            runpy.run_path(command[0], run_name="__main__")


def weights_on_disk():
    """Returns the files of every checkpoint and export."""
    files = files_in(Path())
    return {path: content for path, content in files.items() if re.fullmatch(r"ckpt-\d+|v\d+", path.parent.name)}


def edits_reported(caplog):
    """Versions, threads and workers may really differ from the release's."""
    changes = [line for line in caplog.messages if re.search("changed|differs", line, re.IGNORECASE)]
    return [line for line in changes if not re.search("version|thread|worker", line)]


@pytest.fixture(autouse=True)
def notices(caplog):
    for name in ("estimator", "monitors"):
        caplog.set_level(logging.INFO, name)


@each_sample
@pytest.mark.parametrize("state", ["half", "finished"])
def test_every_checkpoint_and_export_predicts_and_scores_as_it_did(unpack, sample, state):
    expected = unpack(sample, state)

    assert_agrees(observe(Path(sample).name), expected[state])


@each_sample
def test_running_a_finished_program_again_trains_and_exports_nothing(unpack, sample, monkeypatch, caplog):
    unpack(sample, "finished")
    before = weights_on_disk()

    run_program(Path(sample).name, monkeypatch)

    assert before and weights_on_disk() == before
    assert not edits_reported(caplog)


@each_sample
def test_a_preempted_program_ends_as_it_did_under_its_release(unpack, sample, monkeypatch, caplog):
    expected = unpack(sample, "half")
    before = weights_on_disk()

    run_program(Path(sample).name, monkeypatch)

    after = weights_on_disk()
    kept = before.keys() & after.keys()  # A fresh start would end alike, but would have written these again.
    assert kept and all(after[path] == before[path] for path in kept)
    assert not edits_reported(caplog)
    assert_agrees(observe(Path(sample).name), expected["resumed"])


@each_release
def test_a_finished_run_is_scored_anew_on_other_evaluation_data(unpack, release):
    unpack(f"{release}/sweep", "finished")
    before, _ = estimator.load_experiment("run/sweep/best.yaml").train_and_evaluate()
    table = pd.read_csv("test.csv")
    table["verdict"] = table["verdict"].map({"fraud": "ok", "ok": "fraud"})
    table.to_csv("test.csv", index=False)

    after, _ = estimator.load_experiment("run/sweep/best.yaml").train_and_evaluate()

    assert after["accuracy"] == pytest.approx(1 - before["accuracy"])
    assert before["accuracy"] > 0.5


@each_release
def test_a_warm_start_from_a_stored_run_keeps_its_predictions(unpack, release):
    """The first release read TRUE and FALSE as categories, where a new run reads them as numbers."""
    expected = unpack(f"{release}/reader", "finished")["finished"]["export/v000001"]["predictions"]
    _, x_test, _ = samples.load("reader")
    train = pd.read_csv("train.csv", dtype={"member": str})
    still = estimator.optimizers.SGD(1e-12)

    tuned = estimator.LinearRegressor(model_dir="tuned", optimizer=still, warm_start_from="run")
    tuned.fit(train[x_test.columns], train["amount"], max_steps=1)

    assert_agrees(samples.by_output(tuned.predict(x_test)), expected)


def test_a_run_from_before_determinism_was_the_default_goes_on_without_it(unpack, monkeypatch):
    unpack("c699bc0/on_numpy", "half")

    run_program("on_numpy", monkeypatch)

    assert '"kernels.deterministic": "False"' in Path("run/run.json").read_text()


@pytest.mark.parametrize("sample", [each for each in SAMPLES if each.endswith(("/sweep", "/ensemble"))])
def test_trials_and_folds_that_begin_after_the_upgrade_take_the_defaults_of_the_first(unpack, sample, monkeypatch):
    def runs():
        return {each.parent for each in Path("run").glob("*/*/ckpt-*")}

    unpack(sample, "half")
    begun = runs()

    run_program(Path(sample).name, monkeypatch)

    assert runs() > begun
    assert not any(Run(each).setup().defaults["choose_positive"] for each in runs())
