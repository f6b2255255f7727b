import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from estimator.cli import main


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys):
    """Runs `estimator sweep` in tmp_path, and gives the table's rows as lists of words."""

    def sweep(*overrides):
        status = main(["sweep", "sweep.yaml", *overrides])
        out, err = capsys.readouterr()
        rows = [line.split() for line in out.splitlines() if line.startswith("trial-")]
        return SimpleNamespace(status=status, out=out, err=err, rows=rows)

    monkeypatch.chdir(tmp_path)
    # Other tests have an own.py too, and leave it imported.
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if not Path(folder, "own.py").exists()])
    sys.modules.pop("own", None)
    yield sweep
    sys.modules.pop("own", None)
