"""What a command leaves behind, and what it lets through to the terminal."""

import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from estimator.cli import main
from estimator.errors import DataError
from estimator.experiment import Experiment
from tests.helpers import files_in

CODES = "\x1b[2J\x07\x9b\u202e"
SHOWN = r"\x1b[2J\x07\x9b\u202e"
CONFIG = """
model_dir: run
estimator: {type: LinearClassifier}
train: {input: {type: csv, path: train.csv, label: y}, max_steps: 4}
eval: {input: {type: csv, path: train.csv, label: y}}
monitors: [{type: ValidationMonitor, every_n_steps: 2, name: held}]
"""
PREDICT = ["predict", "c.yaml", "--input", "train.csv", "--output", "out/scores.csv"]
KILLED = """
import os, signal, sys
from estimator import cli, storage
storage.publish = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
cli.main(sys.argv[1:])
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command, and checks that it prints no control code."""

    def run(*words):
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
        text = "".join(capsys.readouterr())
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", text), text
        return SimpleNamespace(status=status, text=text)

    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    Path("c.yaml").write_text(CONFIG)
    Path("train.csv").write_text(f"a{CODES},y\n" + f"1,no\n2,{CODES}\n" * 10, encoding="utf-8")
    return run


def kill_before_publishing(*words):
    assert subprocess.run([sys.executable, "-c", KILLED, *words]).returncode == -signal.SIGKILL


def test_a_killed_predict_is_cleared_up_by_the_next_and_a_repeat_or_a_refusal_changes_no_file(run, tmp_path):
    run("train", "c.yaml")
    kill_before_publishing(*PREDICT)
    assert files_in(Path("out"))
    assert run(*PREDICT).status == 0
    assert list(Path("out").iterdir()) == [Path("out/scores.csv")]

    before = files_in(tmp_path)
    assert [run(*PREDICT).status, run(*PREDICT, "--keep", "absent").status, run("inspect", "run").status] == [0, 2, 0]
    assert files_in(tmp_path) == before and len(list(Path("out").iterdir())) == 1


def test_a_killed_init_is_cleared_up_by_the_next_and_a_repeat_or_a_refusal_changes_no_file(run, tmp_path):
    kill_before_publishing("init", "new")
    assert run("init", "new").status == 0
    assert not list(Path("new").glob(".*"))

    before = files_in(tmp_path)
    assert [run("init", "new").status, run("init", ".").status] == [0, 2]
    assert files_in(tmp_path) == before


def test_any_command_clears_the_temporary_folder(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path / "out"))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    program = "import os; from estimator.storage import scratch\nwith scratch.folder('upload'): os._exit(0)"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert list(temporary.iterdir())
    run("init", "new")
    assert not list(temporary.iterdir())


def test_control_codes_are_shown_as_escapes_by_every_command(run):
    place = f"model_dir=run{CODES}".replace("\x1b[2J\x07\x9b", "")  # YAML itself refuses the others.
    assert "run\\u202e" in run("train", "c.yaml", place).text
    for words in [
        ("init", f"new{CODES}"),
        ("export", "c.yaml", place, "--output", f"served{CODES}"),
        ("predict", "c.yaml", place, "--input", "train.csv", "--output", f"{CODES}.csv"),
        ("predict", "c.yaml", place, "--input", f"{CODES}x.csv", "--output", "o.csv"),
        ("inspect", f"absent{CODES}"),
        ("train", f"absent{CODES}.yaml"),
        ("train", "c.yaml", f"--{CODES}"),
    ]:
        assert SHOWN in run(*words).text
    assert CODES in Path(f"{CODES}.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "error, words",
    [
        (ValueError, f"ValueError: {SHOWN}"),
        (MemoryError, f"error: There is not enough memory ({SHOWN})"),
    ],
)
def test_a_failure_in_the_users_code_is_printable(run, monkeypatch, error, words):
    def fail(self, **options):
        raise error(CODES)

    monkeypatch.setattr(Experiment, "run", fail)
    result = run("train", "c.yaml")
    assert result.status == 1 and words in result.text
    assert ("Traceback" in result.text) == (error is ValueError)


@pytest.mark.parametrize("setup", ["pass", "logging.basicConfig(format='%(message)s')"])
def test_logs_and_errors_are_printable_in_python_too(setup):
    program = f"import logging, estimator; {setup}; logging.getLogger('estimator.data').warning('%s', {CODES!r})"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == f"{SHOWN}\n"
    assert str(DataError(f"{CODES}\né")) == f"{SHOWN}\né"
