import errno
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import safetensors.numpy

from estimator import load_variable
from estimator.errors import CheckpointError
from estimator.run import Run
from estimator.run.inspection import describe
from tests.helpers import Losses, weights_of
from tests.monitors.scripted import charted_steps
from tests.run.runs import contents, names_in, train

OPERATIONS = [
    *((Path, name) for name in ("mkdir", "write_bytes", "chmod", "open", "iterdir", "replace", "unlink", "rmdir")),
    *((os, name) for name in ("open", "fsync", "replace")),
    (safetensors.numpy, "save_file"),
]


def before_each_operation(patch, action):
    """Calls `action` with the number of each file operation that a background save is about to make."""
    count, inside = itertools.count(), threading.Lock()

    def wrap(operation):
        def wrapped(*args, **kwargs):
            if threading.current_thread().name != "checkpoint" or inside.locked():
                return operation(*args, **kwargs)
            with inside:
                action(next(count))
                return operation(*args, **kwargs)

        return wrapped

    for owner, name in OPERATIONS:
        patch.setattr(owner, name, wrap(getattr(owner, name)))


def disk_full(*args):
    raise OSError(errno.ENOSPC, "No space left on device")


def run_script(script, *arguments):
    words = [sys.executable, "-c", "import os, sys; from tests.run.runs import train\n" + script, *arguments]
    return subprocess.run(words, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight"), 4, keep=1)


def assert_a_rerun_ends_well(folder, straight):
    assert weights_of(train(folder, 4, keep=1)) == weights_of(straight)
    assert charted_steps(folder) == [1, 3]
    assert [path.name for path in folder.glob("*ckpt*")] == ["ckpt-00000004"]
    assert contents(folder / "ckpt-00000004").keys() == contents(straight.model_dir / "ckpt-00000004").keys()
    assert Run(folder).record().ended == {"step": 4, "reason": "reached step 4", "kind": "last_step"}


def test_a_kill_before_any_file_operation_of_a_save_or_rotation_loses_nothing(tmp_path, straight, caplog):
    train(tmp_path / "run", 2, keep=1)
    with pytest.MonkeyPatch.context() as patch:  # A kill leaves the folder just as it is, and so does a copy.
        before_each_operation(patch, lambda number: shutil.copytree(tmp_path / "run", tmp_path / f"killed-{number}"))
        train(tmp_path / "run", 4, keep=1)

    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) > 30
    for folder in killed:
        assert_a_rerun_ends_well(folder, straight)
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from then on"])
def test_a_failure_of_any_file_operation_of_a_save_is_reported_and_loses_nothing(tmp_path, straight, lasting):
    train(tmp_path / "start", 2, keep=1)
    operations = []
    with pytest.MonkeyPatch.context() as patch:
        before_each_operation(patch, operations.append)
        train(shutil.copytree(tmp_path / "start", tmp_path / "counted"), 4, keep=1)

    assert len(operations) > 30
    for doomed in operations:
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(doomed))
        with pytest.MonkeyPatch.context() as patch:
            before_each_operation(patch, lambda n, at=doomed: (n == at or (lasting and n > at)) and disk_full())
            with pytest.raises(CheckpointError, match="No space left on device"):
                train(folder, 4, keep=1)
        assert load_variable(folder, "global_step") in (2, 4)
        assert not any(entry["problem"] for entry in describe(folder, verify=True)["checkpoints"])
        assert_a_rerun_ends_well(folder, straight)


def test_a_failed_background_save_stops_training_and_is_not_the_latest(tmp_path, monkeypatch):
    train(tmp_path, 10)
    monkeypatch.setattr(safetensors.numpy, "save_file", disk_full)
    losses = Losses()

    with pytest.raises(CheckpointError, match=r"Saving step 20 .* failed"):
        train(tmp_path, 1000, losses)
    assert max(losses.by_step) <= 30
    assert names_in(tmp_path) == ["ckpt-00000010"]
    assert Run(tmp_path).record().ended["reason"].startswith("failed: Saving step 20")


@pytest.mark.parametrize("room", [0, 400], ids=["for nothing", "for summaries"])
def test_a_system_that_really_has_no_room_never_gives_status_0(tmp_path, straight, room):
    train(tmp_path, 2, keep=1)
    before = contents(tmp_path / "ckpt-00000002")
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    result = run_script(f"{limit}; train(sys.argv[1], 4, keep=1)", tmp_path)

    assert result.returncode == 1
    assert "CheckpointError" in result.stderr and "File too large" in result.stderr
    assert contents(tmp_path / "ckpt-00000002") == before
    assert_a_rerun_ends_well(tmp_path, straight)


def test_an_unwritable_folder_fails_before_the_first_step(tmp_path):
    script = """
from tests.helpers import At
train(sys.argv[1], 1)  # Imports all that is needed, while that is still allowed.
if os.getuid() == 0:  # Permissions do not bind root.
    os.setuid(65534)
train(sys.argv[2], 4, At(1, lambda: print("a step ran")))
"""
    with tempfile.TemporaryDirectory() as folder:  # Another user cannot reach tmp_path.
        os.chmod(folder, 0o555)
        result = run_script(script, tmp_path, folder)

    assert (result.returncode, result.stdout) == (1, "")
    assert f"Cannot write to the model_dir {folder}" in result.stderr


def test_a_killed_trainer_frees_the_folder_even_if_a_forked_loader_outlives_it(tmp_path):
    script = """
from tests.helpers import At
def fork_and_die():
    if os.fork():
        os.kill(os.getpid(), 9)
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
train(sys.argv[1], 4, At(2, fork_and_die))
"""
    words = [sys.executable, "-c", "import os, sys; from tests.run.runs import train" + script, tmp_path]
    with subprocess.Popen(words, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert child.wait() == -9
        assert train(tmp_path, 4).outcome.step == 4
