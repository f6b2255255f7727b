"""Remapping equals what TensorFlow was recorded to do, in bounded memory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from estimator import generate_vocab_remapping, latest_checkpoint, load_and_remap_matrix, load_variable
from estimator.errors import CheckpointError, DataError, EstimatorError
from tests.helpers import LeastSquares, make_rows
from tests.reference.differences import cases, overlay

SAVER = Path(__file__).parents[1] / "reference" / "tf_checkpoints" / "saver"


def run(given, folder):
    if given["op"] == "generate_vocab_remapping":
        for name in ("new_vocab", "old_vocab"):
            if given[name] is not None:
                (folder / name).write_bytes(given[name].encode("latin-1"))
        remapping, present = generate_vocab_remapping(folder / "new_vocab", folder / "old_vocab", **given["args"])
        return {"remapping": remapping.tolist(), "num_present": present}
    path = folder / "old.safetensors"
    if given["old"] is not None:
        safetensors.numpy.save_file({"old": np.array(given["old"], given.get("old_dtype", "float32"))}, path)
    return {"matrix": load_and_remap_matrix(path, **{"old_tensor_name": "old"} | given["args"]).tolist()}


def saved(folder, matrix):
    class Holder(LeastSquares):
        def build(self, features, context):
            context.state["table"] = matrix
            return super().build(features, context)

    return Holder(folder).fit(*make_rows(), max_steps=1).model_dir


@pytest.mark.parametrize(("given", "recorded", "ours"), cases("remap.json"))
def test_results_equal_tensorflows(given, recorded, ours, tmp_path):
    expected = overlay(recorded, ours)
    if "error" in expected:
        with pytest.raises(EstimatorError):
            run(given, tmp_path)
    else:
        assert run(given, tmp_path) == expected


def test_vocabularies_saved_on_windows_work_or_name_the_cause(tmp_path):
    new, old = tmp_path / "new.txt", tmp_path / "old.txt"
    new.write_bytes("é\r\r\na\r".encode("utf-8-sig"))
    old.write_bytes("a\r\né\r\n".encode("utf-8-sig"))
    assert generate_vocab_remapping(new, old, 0, 2)[0].tolist() == [1, 0]

    old.write_bytes("a\r\né\r\n".encode("utf-16"))
    with pytest.raises(DataError, match=r"towns: .* is UTF-16"):
        generate_vocab_remapping(new, old, 0, 2, name="towns")


@pytest.mark.parametrize("at_once", [-1, 1, 3])
@pytest.mark.parametrize("writer", ["ours", "tensorflow"])
def test_any_limit_gives_the_same_matrix(writer, at_once, tmp_path):
    old = load_variable(SAVER, "part/rows")
    path, name = (SAVER, "part/rows") if writer == "tensorflow" else (saved(tmp_path, old), "table")
    rows, columns = [9, 0, 4, 4, 4, 4, -1, 3], [3, -1, 0]
    expected = old[np.ix_(rows, columns)]
    expected[6] = expected[:, 1] = 7

    np.testing.assert_array_equal(load_and_remap_matrix(path, name, rows, columns, [7] * 10, 8, 3, at_once), expected)


def test_damage_is_found_even_in_rows_that_are_not_wanted(tmp_path):
    file = latest_checkpoint(saved(tmp_path, np.ones((100, 4), np.float32))) / "variables.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\1")

    with pytest.raises(CheckpointError, match="checksum"):
        load_and_remap_matrix(tmp_path, "table", [0], [], [], 1, 4, max_rows_in_memory=2)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_old_matrix_does_not_become_resident(tmp_path):
    saved(tmp_path, np.ones((250_000, 64), np.float32))  # 61 MiB.
    script = f"""
import re, estimator
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
before = peak()
estimator.load_and_remap_matrix({str(tmp_path)!r}, "table", range(0, 250_000, 250), [], [], 1000, 64, 1000)
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 20 << 10
