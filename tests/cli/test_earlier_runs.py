"""What the commands make of the runs that restarts have moved to `previous`."""

import json
import shutil
import uuid
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

from estimator import load_variable
from estimator.cli import main
from tests.helpers import files_in

CONFIG = """\
model_dir: run
run_config: {tf_random_seed: 1, on_change: restart}
estimator: {type: LinearRegressor, optimizer: {type: SGD, learning_rate: 0.1}}
train: {input: {type: csv, path: data/rows.csv, label: y}, max_steps: 4}
eval: {input: {type: csv, path: data/rows.csv, label: y}}
"""
RATE = "estimator.optimizer.learning_rate"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command beside a run that has been restarted twice: for another rate, and then for another seed."""

    def command(words, status=0):
        capsys.readouterr()
        assert main(words.split()) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else out + err

    (tmp_path / "project/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    Path("data/rows.csv").write_text("x,y\n" + "".join(f"{x / 200},{x / 100}\n" for x in range(200)))
    Path("job.yaml").write_text(CONFIG)
    for edits in ("", f"{RATE}=0.2", f"{RATE}=0.2 run_config.tf_random_seed=2"):
        command.trained = command(f"train job.yaml {edits}")
    return command


def size_of(folder):
    return sum(len(content) for content, _ in files_in(Path(folder)).values())


def test_inspect_lists_them_with_their_sizes_and_what_changed(command):
    first, second = command("inspect run --json")["previous"]

    assert (first["step"], first["bytes"]) == (4, size_of("run/previous/1"))
    assert first["changes"] == ["Changed in the model: optimizer.learning_rate: 0.1 -> 0.2"]
    assert second["changes"] == ["Changed in RunConfig: tf_random_seed: 1 -> 2"]
    total = f"{size_of('run/previous') / 1000:.1f} kB on disk"
    assert f"Earlier runs ({total})" in command("inspect run")
    assert f"2 runs in run/previous, {total}" in command.trained
    assert command("inspect run/previous/1 --json")["evaluations"] == first["evaluations"] != {}


def test_compare_takes_a_run_alone_to_mean_it_and_its_earlier_ones(command):
    result = command("compare run --json")
    folders = ["run/previous/1", "run/previous/2", "run"]

    assert [run["model_dir"] for run in result["runs"]] == [str(Path(each).absolute()) for each in folders]
    assert sum(run["bytes"] for run in result["runs"]) == size_of("run")
    assert "of run/previous/2 and run first differ at step 1. Likely causes:\n  seed: 1 against 2" in command(
        "compare run"
    )
    causes = command("compare run/previous/1 run/previous/2 --json")["first_difference"]["causes"]
    assert causes == ["setting: model.optimizer.learning_rate: 0.1 against 0.2"]
    assert "two or more" in command("compare run/previous/1", status=2)


def test_tensorboard_shows_them_beside_the_new_one(command):
    assert {".", "previous/1", "previous/2"} <= EventMultiplexer().AddRunsFromDirectory("run").Runs().keys()


def test_a_moved_config_finds_its_data_and_its_own_weights(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.move(tmp_path / "project", tmp_path / "moved"))
    config = "run/previous/1/resolved.yaml"
    command("train job.yaml model_dir=fresh")

    assert command(f"evaluate {config} --json") == command("evaluate fresh/resolved.yaml --json")
    assert command("replay run/previous/1 --step 2 --json")["faithful"]
    command(f"train {config} train.max_steps=6")
    assert command(f"evaluate {config} --json")["global_step"] == 6
    assert command("inspect run --json")["ended"]["step"] == 4


def test_a_folder_that_only_has_such_a_name_is_taken_as_it_is(command):
    command("train job.yaml model_dir=mine/previous/3")

    assert "path: ../../../data/rows.csv" in Path("mine/previous/3/resolved.yaml").read_text()


def test_a_store_has_them_too(command):
    pytest.importorskip("fsspec")
    url = f"memory://{uuid.uuid4().hex}/run"
    command(f"train job.yaml model_dir={url}")
    command(f"train job.yaml model_dir={url} estimator.warm_start_from=run")
    command(f"train job.yaml model_dir={url} estimator.warm_start_from=run")

    (earlier,) = command(f"inspect {url} --json")["previous"]
    assert earlier["bytes"] > 5000 and len(command(f"compare {url} --json")["runs"]) == 2


def test_each_is_a_warm_start_of_its_own(command):
    for number in (1, 2):
        source = f"run/previous/{number}"
        command(f"train job.yaml estimator.warm_start_from={source} {RATE}=1e-30")

        for variable in command("inspect run --json")["variables"]:
            assert load_variable("run", variable["name"]) == pytest.approx(load_variable(source, variable["name"]))
