"""What the first release trained and exported, made here by that release's own code, goes on under today's."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from estimator.cli import main
from tests.helpers import files_in

RELEASE = "db62045"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", "--output", folder / "code.zip", RELEASE, "estimator", "monitors"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the git history")
    shutil.unpack_archive(folder / "code.zip", folder)
    return folder


def run(code, kind, folder, *actions):
    command = [sys.executable, Path(__file__).with_name("runs.py"), kind, folder, *actions]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(code)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert Path(results["package"]).is_relative_to(code)
    return results


@pytest.mark.parametrize("kind", ["canned", "numpy", "torch", "jax"])
def test_a_released_run_evaluates_finishes_and_serves_alike(tmp_path, release, kind):
    then = run(release, kind, tmp_path, "start", "evaluate", "export", "serve")
    assert then["start"] == "interrupted" and then["evaluate"][0]["global_step"] == 30
    copy = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-copy"))

    now = run(ROOT, kind, tmp_path, "evaluate", "serve", "finish")

    for old, new in zip(then["evaluate"], now["evaluate"], strict=True):
        assert {name: new[name] for name in old} == old
    assert now["serve"] == then["serve"]
    assert now["finish"] == run(release, kind, copy, "finish")["finish"] and now["finish"]["steps_run"] == 30
    assert not re.search("chang|differ|WARNING", now["log"], re.IGNORECASE), now["log"]


def test_a_finished_released_run_stays_as_it_is_until_its_data_changes(tmp_path, release, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("train.csv", "held.csv"):
        Path(name).write_text("a,y\n1,no\n2,no\n3,yes\n")
    Path("job.yaml").write_text(
        "model_dir: run\nestimator: LinearClassifier\nexport: {export_dir: exports}\n"
        "train: {input: {type: csv, path: train.csv, label: y}, max_steps: 3}\n"
        "eval: {input: {type: csv, path: held.csv, label: y}}\n"
    )
    command = [sys.executable, "-m", "estimator", "train", "job.yaml"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(release)}, capture_output=True, check=True)
    before = files_in(tmp_path)
    assert main(["train", "job.yaml"]) == 0
    assert files_in(tmp_path) == before
    assert not re.search("chang|differ", capsys.readouterr().err, re.IGNORECASE)

    Path("held.csv").write_text("a,y\n1,yes\n2,no\n3,yes\n")
    assert main(["train", "job.yaml"]) == 0
    assert "evaluation data has changed" in capsys.readouterr().err
