"""No work or file is lost to a deleted folder, a link, a hangup, a lost log, a time limit or a wrong output."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from estimator import (
    Ensemble,
    LinearRegressor,
    RunConfig,
    latest_checkpoint,
    list_checkpoints,
    load_experiment,
    read_history,
)
from estimator.cli import main
from estimator.errors import CheckpointError, Interrupted
from monitors import ValidationMonitor
from tests.helpers import At, LeastSquares, files_in, make_rows

X, Y = make_rows()
CONFIG = """\
model_dir: run
estimator: {type: LinearRegressor}
train: {input: {type: csv, path: table.csv, label: y}, max_steps: 5}
eval: {input: {type: csv, path: held-*.csv, label: y}}
export: {}
"""


def train(folder, max_steps, *monitors, **settings):
    config = RunConfig(tf_random_seed=1, save_checkpoints_steps=10, **settings)
    return LeastSquares(folder, config).fit(X, Y, max_steps=max_steps, monitors=monitors)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(CONFIG)
    for offset, name in enumerate(["table", "held-1", "new-1", "new-2"]):
        (tmp_path / f"{name}.csv").write_text("a,y\n" + "".join(f"{n / 7 + offset},{n % 5}\n" for n in range(20)))
    return tmp_path


@pytest.mark.parametrize("every", [7, 100], ids=["a validation", "a save"])
def test_a_trainer_does_not_write_into_the_run_that_has_replaced_its_own(tmp_path, every):
    train(tmp_path / "other", 4)
    other = files_in(tmp_path / "other")

    def replace():
        shutil.rmtree(tmp_path / "run")
        (tmp_path / "other").rename(tmp_path / "run")

    with pytest.raises(CheckpointError, match="deleted or moved"):
        train(tmp_path / "run", 20, At(5, replace), ValidationMonitor(X, Y, every_n_steps=every))
    assert files_in((tmp_path / "run").rename(tmp_path / "other")) == other


def test_a_run_that_is_replaced_during_its_final_evaluation_is_neither_scored_nor_exported(job):
    train(job / "other", 4)
    other = files_in(job / "other")

    def replace(predictions, labels):
        if (job / "other").exists() and not (job / "run/.lock").exists():
            shutil.rmtree(job / "run")
            (job / "other").rename(job / "run")
        return labels

    experiment = load_experiment("job.yaml", ["export.export_dir=served"])
    experiment.eval_metrics = {"replace": replace}
    with pytest.raises(CheckpointError, match="deleted or moved"):
        experiment.train_and_evaluate()
    assert files_in((job / "run").rename(job / "other")) == other
    assert not (job / "served").exists()


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", [".run.json.partial", "losses/000000000001.f64"])
def test_nothing_is_written_through_a_link(tmp_path, name, link):
    train(tmp_path / "run", 10)
    (outside := tmp_path / "notes").write_bytes(b"keep me\n" * 100)
    (tmp_path / "run" / name).unlink(missing_ok=True)
    link(outside, tmp_path / "run" / name)
    assert train(tmp_path / "run", 12).outcome.step == 12
    assert outside.read_bytes() == b"keep me\n" * 100


def test_training_a_hard_linked_copy_leaves_the_original_alone(tmp_path):
    train(tmp_path / "run", 20)
    before = read_history(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=os.link)
    shutil.rmtree(tmp_path / "copy" / "ckpt-00000020")
    train(tmp_path / "copy", 15)
    assert read_history(tmp_path / "run").equals(before)


def test_a_damaged_best_checkpoint_gives_way_for_good(tmp_path):
    def run(max_steps):
        return train(tmp_path, max_steps, ValidationMonitor(X, -Y, every_n_steps=10))

    assert run(30).evaluate(X, Y)["global_step"] == 10
    os.truncate(tmp_path / "ckpt-00000010" / "variables.safetensors", 10)
    assert run(30).evaluate(X, Y)["global_step"] == 30
    assert run(60).evaluate(X, Y)["global_step"] == 40
    assert (tmp_path / "damaged-ckpt-00000010").is_dir()


def test_a_hangup_saves(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(Interrupted) as raised:
            train(tmp_path, 20, At(3, lambda: signal.raise_signal(signal.SIGHUP)))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (raised.value.code, latest_checkpoint(tmp_path).name) == (128 + signal.SIGHUP, "ckpt-00000003")


def test_a_time_limit_saves_and_stops_and_is_no_edit(tmp_path):
    with pytest.raises(Interrupted) as raised:
        train(tmp_path, 10**6, At(2, lambda: time.sleep(0.1)), time_limit_secs=0.05)
    assert raised.value.signum == signal.SIGUSR1
    assert list_checkpoints(tmp_path)
    saved = int(latest_checkpoint(tmp_path).name.removeprefix("ckpt-"))
    assert train(tmp_path, saved + 2, time_limit_secs=600).outcome.steps_run == 2


def test_a_time_limit_counts_from_when_it_is_set(monkeypatch):
    base = RunConfig(time_limit_secs=600)
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 1000)
    assert base.replace(num_cores=1).seconds_left < 0
    assert base.replace(time_limit_secs=600).seconds_left > 500


def test_an_ensembles_time_limit_holds_for_a_member_with_a_config_of_its_own(tmp_path):
    members = [LinearRegressor(config=RunConfig(tf_random_seed=3))]
    model = Ensemble(members, folds=2, model_dir=tmp_path, config=RunConfig(time_limit_secs=1e-6))
    with pytest.raises(Interrupted):
        model.fit(X, Y, max_steps=500)
    assert not list(tmp_path.glob("*/fold-1"))


def test_no_export_goes_through_a_link_in_the_model_dir(job, capsys):
    for name in ("run", "served"):
        os.mkdir(name)
    os.symlink(job / "served", "run/export")
    assert main(["train", "job.yaml"]) == 2
    assert (os.listdir("served"), list_checkpoints("run")) == ([], [])
    assert "is a link in the model_dir" in capsys.readouterr().err
    assert main(["train", "job.yaml", "export.export_dir=served"]) == 0


def test_a_command_whose_output_nobody_reads_does_its_work(job):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "estimator", "train", "job.yaml"]
    status = subprocess.call(command, stdout=writer, stderr=writer, timeout=100)
    os.close(writer)
    assert (status, os.listdir("run/export")) == (0, ["v000001"])


def test_a_full_disk_is_explained_wherever_it_strikes(job, monkeypatch, capsys):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("estimator.cli.common.load_config", fail)
    assert main(["train", "job.yaml"]) == 1
    assert "A disk is full" in capsys.readouterr().err


def test_predict_replaces_no_file_that_it_or_its_config_reads(job, capsys):
    assert main(["train", "job.yaml"]) == 0
    before = files_in(job)
    for model in ("job.yaml", "run/export", "run/export/v000001"):
        for output in ("table.csv", "held-1.csv", "held-2.csv", "new-2.csv"):
            assert main(["predict", model, "--input", "new-*.csv", "--output", output]) == 2
            assert "Choose another name" in capsys.readouterr().err
    assert files_in(job) == before

    (job / "out.csv").touch(0o600)
    assert main(["predict", "job.yaml", "--input", "new-*.csv", "--output", "out.csv"]) == 0
    assert ((job / "out.csv").stat().st_mode & 0o777, len((job / "out.csv").read_text().split())) == (0o600, 41)
