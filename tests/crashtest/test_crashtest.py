import shutil
import sys
from pathlib import Path

import pytest

from estimator import cli
from estimator.crashtest import crash_test
from estimator.crashtest.__main__ import main
from estimator.crashtest.comparing import differences, result_of
from tests.crashtest.all_cases import write_table
from tests.monitors.scripted import events

ROOT = str(Path(__file__).parents[2])

UNSEEDED = """
import random, sys, time
from estimator import RunConfig
from tests.helpers import LeastSquares, make_rows

class Unseeded(LeastSquares):
    def penalty(self, variables):
        time.sleep(0.002)
        return (variables["w"] ** 2).sum() * random.SystemRandom().random()

Unseeded(sys.argv[1], RunConfig(save_checkpoints_steps=1, save_summary_steps=5)).fit(*make_rows(), max_steps=40)
"""


def curves(folder):
    """Returns what TensorBoard itself shows."""
    reader = events(folder)
    tags = set(reader.Tags()["scalars"]) - {"global_step/sec"}
    return {tag: [(point.step, point.value) for point in reader.Scalars(tag)] for tag in tags}


def test_a_run_that_is_killed_again_and_again_ends_like_an_unbroken_one(tmp_path):
    report = crash_test(tmp_path, kills=3)

    assert (report.differences, report.kills.total()) == ([], 3)
    assert report.pins["best"] < report.last_step < 5000
    for run in ("", "eval", "eval_final"):
        assert curves(tmp_path / "broken-1" / run) == curves(tmp_path / "unbroken" / run) != {}


def test_randomness_that_no_seed_governs_is_found_out(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)

    assert main(["--kills", "1", "--folder", str(tmp_path), "--", sys.executable, "-c", UNSEEDED, "{model_dir}"]) == 1
    output = capsys.readouterr().out
    assert "differs in variables/w in the latest checkpoint" in output and "differs in the curve loss" in output


def test_a_config_with_a_csv_input_and_no_seed_passes(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{i / 50},{i % 7}\n" for i in range(350)))
    (tmp_path / "line.py").write_text(
        "from estimator import Estimator\n"
        "class Line(Estimator):\n"
        "    def build(self, features, context): return {'w': context.rng.normal(size=1)}\n"
        "    def forward(self, variables, features, context): return {'y': features['x'] * variables['w']}\n"
        "    def loss(self, predictions, labels): return (predictions['y'] - labels) ** 2\n"
    )
    (config := tmp_path / "run.yaml").write_text(
        "model_dir: mine\n"
        "run_config: {save_checkpoints_steps: 13}\n"
        "estimator: {type: 'line.py:Line'}\n"
        "train: {input: {type: csv, path: rows.csv, label: y, batch_size: 8}}\n"
    )

    assert main(["--kills", "1", "--folder", str(tmp_path / "runs"), str(config), "train.max_steps=500"]) == 0
    assert "as the unbroken one did: last step 500" in capsys.readouterr().out
    assert not (tmp_path / "mine").exists()


def test_the_ensemble_that_init_writes_passes_and_each_of_its_runs_is_compared(tmp_path, capsys):
    assert cli.main(["init", str(tmp_path), "--data", str(write_table(tmp_path, 200)), "--label", "label"]) == 0
    runs, config = tmp_path / "runs", [str(tmp_path / "experiment.yaml"), "estimator.folds=2", "train.max_steps=40"]

    assert main(["--kills", "1", "--folder", str(runs), *config]) == 0
    assert "Kills: 1 (restore" not in capsys.readouterr().out

    member = next((runs / "broken-1").glob("*-DNNClassifier"))
    shutil.rmtree(member / "fold-0")
    shutil.copytree(member / "fold-1", member / "fold-0")
    found = differences(*(result_of(runs / run, {"global_step/sec"}) for run in ("unbroken", "broken-1")))
    assert any(name.endswith(f"in the best checkpoint of {member.name}/fold-0") for name in found)


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        (["pass"], 2, "must say {model_dir}"),
        (["pass", "{model_dir}"], 2, "left no checkpoint"),
        (["raise SystemExit('no data')", "{model_dir}"], 1, "no data"),
    ],
)
def test_a_command_that_cannot_be_tested_is_told_why(tmp_path, capsys, script, status, message):
    assert main(["--folder", str(tmp_path), sys.executable, "-c", *script]) == status
    assert message in capsys.readouterr().err
