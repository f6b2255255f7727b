import errno
import platform
import signal
import subprocess
import sys

import filelock
import pytest

from estimator.storage import scratch

KILLED = """
import os, pathlib, signal, sys
from estimator.storage import scratch
with scratch.folder("scores.csv", pathlib.Path(sys.argv[1])) as folder:
    (folder / "draft").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def abandon(parent):
    assert subprocess.run([sys.executable, "-c", KILLED, parent]).returncode == -signal.SIGKILL


@pytest.mark.parametrize("has_locks", [True, False])
def test_only_the_folders_of_dead_processes_are_cleared(tmp_path, monkeypatch, has_locks):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    (own := tmp_path / ".estimator-notes.partial").mkdir()
    abandon(tmp_path)
    if not has_locks:
        monkeypatch.setattr(filelock, "lock_descriptor", refuse)
    with scratch.folder("other.csv", tmp_path) as live:
        (live / "draft").write_text("under way")
        scratch.clear_abandoned(tmp_path)
        assert [path.read_text() for path in tmp_path.rglob("draft")] == ["under way"]
    assert list(tmp_path.iterdir()) == [own]


def test_another_machines_folder_is_cleared_only_by_a_rerun_of_its_job(tmp_path, monkeypatch):
    abandon(tmp_path)
    monkeypatch.setattr(platform, "node", lambda: "another-node")
    for label, left in (("other.csv", 1), ("scores.csv", 0)):
        with scratch.folder(label, tmp_path):
            pass
        assert len(list(tmp_path.iterdir())) == left
