"""With one import changed, the scripts print what record.py saw them print under TensorFlow 1.15.5."""

import json
import logging
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.release.samples import assert_agrees

HERE = Path(__file__).parent
EXACT = ("linear_crosses", "variants")  # Zero weights and no shuffling leave nothing to chance.
AT_LEAST = {"accuracy": 0.03, "auc": 0.02, "precision": 0.15, "recall": 0.15}  # How far below TensorFlow's they may be.


def flattened(lines):
    def leaves(path, value):
        if not isinstance(value, dict):
            return {path: value}
        return {key: leaf for name, each in value.items() for key, leaf in leaves((*path, name), each).items()}

    lines = re.sub(r"bool_?(?= )", "bool", lines)  # NumPy has renamed its type since.
    return {key: leaf for line in lines.splitlines() for key, leaf in leaves((), json.loads(line)).items()}


@pytest.fixture
def printed_by(tmp_path, monkeypatch, capsys, caplog):
    def run(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(HERE / "scripts")
        monkeypatch.setattr(sys, "argv", [name])
        caplog.set_level(logging.WARNING, "tensorflow")  # Which puts back a level that the script sets.
        source = (HERE / "scripts" / f"{name}.py").read_text()
        source = re.sub(r"import tensorflow(\.compat\.v1)? as tf", "import estimator.compat as tf", source)
        try:
            exec(source, {"__name__": "__main__"})
        except SystemExit as ending:
            assert not ending.code
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", sorted(path.stem for path in HERE.glob("printed/*.json")))
def test_a_script_with_a_model_fn_prints_tensorflows_results(name, printed_by):
    assert_agrees(json.loads(printed_by(name)), json.loads((HERE / "printed" / f"{name}.json").read_text()))


@pytest.mark.parametrize("name", sorted(path.stem for path in HERE.glob("printed/*.jsonl")))
def test_a_script_prints_the_same_keys_types_and_shapes_and_scores_as_well(name, printed_by):
    ours = flattened(printed_by(name))
    theirs = flattened((HERE / "printed" / f"{name}.jsonl").read_text())

    assert {key: kind for key, (kind, _) in ours.items()} == {key: kind for key, (kind, _) in theirs.items()}
    for key, (kind, expected) in theirs.items():
        found = ours[key][1]
        if "float" not in kind:
            assert found == expected, key
        elif name in EXACT:
            np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1e-5, err_msg=str(key))
        elif key[-1] in AT_LEAST:
            assert found[0] >= expected[0] - AT_LEAST[key[-1]], key
        elif key[-1] in ("loss", "average_loss"):
            assert found[0] <= expected[0] * 1.2 + 0.05, key
