"""What a user is told who has not installed an extra."""

import configparser
import importlib
import importlib.metadata
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from estimator import BoostedTreesClassifier, Ensemble
from estimator.cli import main


@pytest.fixture
def without_lightgbm(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)


def test_the_command_in_the_error_installs_what_the_extra_requires_without_a_checkout(without_lightgbm):
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")

    with pytest.raises(ImportError, match="the extra `trees`") as raised:
        BoostedTreesClassifier()

    command = shlex.split(str(raised.value).rpartition(": ")[2])
    assert command == ["pip", "install", *setup["options.extras_require"]["trees"].split()]


def test_a_checkout_that_was_never_installed_is_told_to_install_itself(without_lightgbm, monkeypatch):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter([]))

    with pytest.raises(ImportError, match=r"pip install '\.\[trees\]'"):
        BoostedTreesClassifier()


def test_lightning_names_its_own_extra_when_torch_is_missing_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    for name in ("estimator.backends.torch", "estimator.integrations.lightning"):
        monkeypatch.delitem(sys.modules, name, raising=False)

    with pytest.raises(ImportError, match="the extra `lightning`"):
        importlib.import_module("estimator.integrations.lightning")


def test_a_config_that_needs_an_extra_is_bad_input_and_its_error_ends_in_the_command(
    without_lightgbm, tmp_path, capsys
):
    main(["init", str(tmp_path)])

    assert main(["train", str(tmp_path / "experiment.yaml"), "estimator={type: BoostedTreesClassifier}"]) == 2
    assert capsys.readouterr().err.splitlines()[-1].rpartition(": ")[2].startswith('pip install "lightgbm')


def test_an_automatic_ensemble_says_that_it_goes_without_trees(without_lightgbm, tmp_path, caplog):
    caplog.set_level("INFO")
    x = np.random.default_rng(0).normal(size=40)

    Ensemble(model_dir=tmp_path).fit({"x": x}, 2 * x, max_steps=1)

    assert "It has no boosted trees" in caplog.text


def test_a_cluster_on_a_torch_that_is_too_old_is_refused_before_workers_start(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("torch.__version__", "2.7.1+cpu")
    main(["init", str(tmp_path)])

    assert main(["train", str(tmp_path / "experiment.yaml"), "--workers=2"]) == 2
    assert "needs torch 2.8 or later, but this is 2.7.1+cpu" in capsys.readouterr().err
