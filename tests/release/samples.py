"""A stored sample: a user's folder as a release left it, and what that release read from it.

`stored/RELEASE/NAME.tar.xz` holds:

    inputs/         the program, which is NAME.yaml or else NAME.py, and its data
    half/           `run`, after a SIGTERM in the middle of an epoch
    finished/       `run` and `export`, after an unbroken run
    expected.json   what `observe` gave for `half`, for `finished`, and for `resumed`: half, finished by the release

Tests run the program in the archive, so nothing can edit it. This module runs under the releases too, and so uses
only what their manuals document. Its functions work in the current folder, as a user does.
"""

import json
import runpy
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

import estimator

STORED = Path(__file__).with_name("stored")


def unpack(sample, state, folder):
    """Fills `folder` with the inputs and one state of a sample such as "c699bc0/trees", and returns expected.json."""
    archive = folder.with_name(f"{folder.name}-archive")
    with tarfile.open(STORED / f"{sample}.tar.xz") as packed:
        packed.extractall(archive, filter="data")
    for part in ("inputs", state):
        shutil.copytree(archive / part, folder, dirs_exist_ok=True)
    return json.loads((archive / "expected.json").read_text())


def commands(name):
    """Returns what the user types after `python` to run a program."""
    if name == "sweep":
        return [["-m", "estimator", "sweep", "sweep.yaml"], ["-m", "estimator", "train", "run/sweep/best.yaml"]]
    if Path(f"{name}.yaml").exists():
        return [["-m", "estimator", "train", f"{name}.yaml"]]
    return [[f"{name}.py"]]


def observe(name):
    """Returns the weights, predictions and scores of everything in the folder, as JSON data."""
    if name == "compat":
        return _observe_compat()
    model, x, y = load(name)
    if name == "sweep":
        configs = [*sorted(Path("run/sweep").glob("trial-*/resolved.yaml")), Path("run/sweep/best.yaml")]
        runs = {path.as_posix(): estimator.load_experiment(path).estimator for path in configs}
    else:
        runs = {"run": model}
    has_best = any("ValidationMonitor" in path.read_text() for path in Path().glob(f"{name}.*"))
    found = {key: _observe_run(run, x, y, has_best) for key, run in runs.items()}
    if name == "ensemble":
        found["members"] = {path.as_posix(): stored_variables(path) for path in Path("run").glob("*/fold-*")}
    is_canned = type(model).__module__.startswith("estimator.")
    for path in Path().glob("**/export/v*"):
        found[path.as_posix()] = observe_export(path, x, None if is_canned else load(name)[0])
    return found


def load(name):
    """Returns a program's model, untrained by this call, and the features and labels to try it on."""
    config = Path(f"{name}.yaml")
    if not config.exists():
        program = runpy.run_path(f"{name}.py", run_name=name)
        return program["model"], program["x_test"], program["y_test"]
    options = yaml.safe_load(config.read_text())["train"]["input"]
    x, y = next(iter(estimator.read_csv("test.csv", label=options["label"], columns=options["columns"])))
    return estimator.load_experiment(config).estimator, x, y


def observe_export(path, x, model=None):
    export = estimator.load_export(path, model=model)
    return {"global_step": export.global_step, "predictions": by_output(export.predict(x))}


def stored_variables(model_dir):
    names = [name for name, _ in estimator.list_variables(model_dir)]
    return _numbers({name: estimator.load_variable(model_dir, name) for name in names})


def by_output(rows):
    rows = list(rows)
    return {key: np.array([row[key] for row in rows]).tolist() for key in rows[0]}


def _observe_run(model, x, y, has_best):
    checkpoints = {path.name: path for path in estimator.list_checkpoints(model.model_dir)}
    if not checkpoints:  # An Ensemble has none until its members have finished.
        return {}
    if has_best:
        checkpoints["best"] = "best"
    found = {"variables": _numbers({name: model.get_variable_value(name) for name in model.get_variable_names()})}
    for key, path in checkpoints.items():
        scores = model.evaluate(x, y, checkpoint_path=path)
        found[key] = {"predictions": by_output(model.predict(x, checkpoint_path=path)), "scores": _numbers(scores)}
    return found


def _observe_compat():
    """Beside what our own API reads, it has TensorFlow's names and results, as the script got them."""
    program = runpy.run_path("compat.py", run_name="compat")
    model, test_input = program["model"], program["test_input"]
    predictions = list(model.predict(test_input, predict_keys=["logits", "probabilities", "class_ids"]))
    found = {
        "variables": stored_variables("run"),
        "script": {
            "variables": _numbers({name: model.get_variable_value(name) for name in model.get_variable_names()}),
            "predictions": by_output(predictions),
            "scores": _numbers(model.evaluate(test_input)),
        },
    }
    for path in Path("export").glob("v*"):
        found[path.as_posix()] = observe_export(path, pd.read_csv("test.csv")[["a", "b", "town"]])
    return found


def _numbers(values):
    """Leaves out the bytes of a LightGBM model file, which are no numbers to round. Predictions stand for them."""
    arrays = {name: np.asarray(value) for name, value in values.items()}
    return {name: array.tolist() for name, array in arrays.items() if array.dtype != np.uint8}


def assert_agrees(found, expected, where="the sample"):
    """Numbers may differ as they do between CPUs, and `found` may have more keys, such as a newer metric."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where} lacks {key}"
            assert_agrees(found[key], value, f"{where} > {key}")
    elif np.asarray(expected).dtype.kind == "f":
        assert np.shape(found) == np.shape(expected), where
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=where)
    else:
        assert found == expected, where


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(observe(sys.argv[1])))
