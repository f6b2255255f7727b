"""Local folders: their lock, and systems that lack parts of POSIX."""

import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from estimator import latest_checkpoint, storage
from estimator.crashtest import crash_test
from estimator.errors import CheckpointError, ConfigError
from estimator.storage import lease
from tests.helpers import At, weights_of
from tests.run.runs import names_in, train

KILLED_WITHOUT_FLOCK = """
import errno, fcntl, os, signal, sys

def refuse(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock = refuse
from tests.run.runs import train
from tests.helpers import At

train(sys.argv[1], 20, At(5, lambda: os.kill(os.getpid(), signal.SIGKILL)))
"""

WITHOUT_POSIX = """
import mmap, os, signal, sys
import asyncio, subprocess  # The standard library goes by sys.platform.

for name in ("fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[name] = None
for module, names in {
    os: "pread preadv pwrite fchmod fchown getuid geteuid killpg fork sched_getaffinity O_DIRECTORY O_NOFOLLOW",
    signal: "SIGKILL SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGPIPE pthread_sigmask setitimer alarm",
    mmap: "MADV_DONTNEED PROT_READ MAP_SHARED",
}.items():
    for name in names.split():
        vars(module).pop(name, None)

import estimator
from estimator.cli import main

with estimator.TFRecordWriter("rows.gz", "GZIP") as writer:
    for number in range(50):
        writer.write(b"%d" % number)
reader = estimator.TFRecordReader("GZIP")
batches = estimator.read_batch_examples("rows.gz", 5, reader, num_epochs=1, num_threads=3)
assert sorted(int(record) for features, _ in batches for record in features["x"]) == list(range(50))

for command in ("train run.yaml", "train run.yaml train.max_steps=6", "evaluate run.yaml", "inspect run"):
    assert main(command.split()) == 0, command
assert main("predict run/export --input rows.csv --output scores.csv".split()) == 0
"""


def run_script(script, *arguments, folder):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": str(folder)}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def refusing(number):
    def refuse(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.fixture
def no_flock(monkeypatch):
    monkeypatch.setattr("fcntl.flock", refusing(errno.ENOLCK))
    monkeypatch.setattr(lease, "RENEW_SECS", 0.02)
    monkeypatch.setattr(lease, "EXPIRY_SECS", 0.1)


@pytest.fixture(params=["flock", "lease"])
def either_lock(request, monkeypatch):
    if request.param == "lease":
        request.getfixturevalue("no_flock")
        monkeypatch.setattr(lease, "EXPIRY_SECS", 60)


def test_the_lock_leaves_no_file_and_no_folder_of_its_own(tmp_path, either_lock):
    with storage.exclusive(tmp_path):
        pass
    with pytest.raises(KeyError), storage.exclusive(tmp_path / "runs" / "first"):
        raise KeyError
    assert list(tmp_path.iterdir()) == []

    with storage.exclusive(tmp_path / "runs" / "first"):
        (tmp_path / "runs" / "first" / "work").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["first", "runs", "work"]


def test_a_lock_file_left_by_a_kill_is_untouched_until_there_is_work_to_do(tmp_path):
    (lock := tmp_path / ".lock").write_text("123")
    for path in (lock, tmp_path):
        os.utime(path, (1, 1))

    with storage.exclusive(tmp_path):
        pass
    assert (lock.read_text(), lock.stat().st_mtime) == ("123", 1)

    train(tmp_path, 1)
    assert not lock.exists()


def test_rivals_never_hold_a_folder_together(tmp_path, either_lock):
    holders, counts, faults = [], [], []

    def compete():
        for _ in range(40):
            try:
                with storage.exclusive(tmp_path / "run"):
                    holders.append(None)
                    time.sleep(0.001)
                    counts.append(len(holders))
                    holders.pop()
            except CheckpointError as error:
                faults.append(str(error))

    threads = [threading.Thread(target=compete) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert set(counts) == {1}
    assert [fault for fault in faults if "Another trainer" not in fault] == []


def test_without_flock_a_second_trainer_is_refused(tmp_path, no_flock, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECS", 60)

    def intrude():
        with pytest.raises(CheckpointError, match="Another trainer"):
            train(tmp_path, 10)

    assert train(tmp_path, 10, At(5, intrude)).outcome.step == 10


def test_without_flock_the_lock_of_a_killed_run_expires(tmp_path, no_flock, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert run_script(KILLED_WITHOUT_FLOCK, "run", folder=tmp_path).returncode == -signal.SIGKILL
    assert (tmp_path / "run" / ".lease").is_dir()

    assert weights_of(train(tmp_path / "run", 20)) == weights_of(train(tmp_path / "straight", 20))
    assert not [*tmp_path.glob("run/.l*"), *tmp_path.glob("estimator-*")]


def test_without_flock_a_displaced_trainer_saves_nothing(tmp_path, no_flock):
    def stall():
        (tmp_path / ".lease" / "2").write_bytes(b"0" * 32 + b" 1")
        time.sleep(lease.EXPIRY_SECS)

    with pytest.raises(CheckpointError, match="another trainer has taken it over"):
        train(tmp_path, 10, At(5, stall))
    assert latest_checkpoint(tmp_path) is None


def test_a_run_copied_from_a_store_with_its_lease_goes_on(tmp_path):
    (tmp_path / ".lock").mkdir()
    (tmp_path / ".lock" / "1").touch()

    assert train(tmp_path, 3).outcome.step == 3


@pytest.mark.parametrize(
    ("operation", "number"),
    [("os.fsync", errno.EINVAL), ("os.fsync", errno.ENOTSUP), ("pathlib.Path.chmod", errno.EPERM)],
)
def test_a_mount_may_lack_fsync_or_chmod(tmp_path, monkeypatch, operation, number):
    monkeypatch.setattr(operation, refusing(number))
    train(tmp_path, 20, keep=1).export(tmp_path / "export")

    assert names_in(tmp_path) == ["ckpt-00000020"]


def test_a_folder_need_not_be_openable(tmp_path, monkeypatch):
    os_open, refuse = os.open, refusing(errno.EACCES)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", lambda path, *rest: (refuse if os.path.isdir(path) else os_open)(path, *rest))
        train(tmp_path, 3)

    assert names_in(tmp_path) == ["ckpt-00000003"]


def test_a_folder_whose_sync_fails_is_still_an_error(tmp_path, monkeypatch):
    fail = refusing(errno.EIO)
    monkeypatch.setattr(os, "fsync", lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode) and fail())

    with pytest.raises(CheckpointError, match="Input/output error"):
        train(tmp_path, 3)


def test_one_process_needs_nothing_that_only_posix_has(tmp_path):
    (tmp_path / "rows.csv").write_text("a,y\n1,2\n2,3\n3,5\n")
    (tmp_path / "run.yaml").write_text(
        "model_dir: run\nestimator: {type: LinearRegressor}\nexport: {}\n"
        "train: {input: {type: csv, path: rows.csv, label: y, batch_size: 2}, max_steps: 3}\n"
        "eval: {input: {type: csv, path: rows.csv, label: y}}\n"
    )
    done = run_script(WITHOUT_POSIX, folder=tmp_path)

    assert done.returncode == 0, done.stderr
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 4


def test_the_crash_test_says_that_it_cannot_run_on_windows(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "killpg")

    with pytest.raises(ConfigError, match="Windows"):
        crash_test(tmp_path)
