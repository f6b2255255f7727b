"""A script goes on from what it stored before `estimator.compat` ran on TensorFlow."""

import json
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pytest

import estimator
import estimator.compat as tf
from estimator import storage
from estimator.errors import VariablesChanged
from tests.compat.stored import models
from tests.release import samples
from tests.release.samples import assert_agrees


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(state):
        expected = samples.unpack("c699bc0/compat", state, tmp_path / "user")
        monkeypatch.chdir(tmp_path / "user")
        return expected

    return unpack


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Makes the folder of stored/models.py the current one."""
    with tarfile.open(Path(models.__file__).with_name("c699bc0.tar.xz")) as packed:
        packed.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_script_leaves_its_finished_run_as_it_is(unpack):
    expected = unpack("finished")["finished"]
    before = files_in("run")

    runpy.run_path("compat.py", run_name="__main__")

    assert files_in("run") == before
    assert_agrees(samples.observe("compat"), expected)
    (export,) = Path("export").glob("[0-9]*")
    kernel = estimator.load_variable(export, "dnn/logits/kernel")
    assert_agrees(kernel, expected["script"]["variables"]["dnn/logits/kernel"])


def test_the_script_finishes_its_preempted_run(unpack):
    """Its shuffles are TensorFlow's now, so the later weights are other than the release's."""
    expected = unpack("half")

    program = runpy.run_path("compat.py", run_name="__main__")

    scores = program["model"].evaluate(program["test_input"])
    assert scores["global_step"] == 30
    assert scores["loss"] == pytest.approx(expected["resumed"]["script"]["scores"]["loss"], rel=0.05)
    assert estimator.read_history("run").to_pandas().query("name == 'loss'").step.tolist() == list(range(18, 31))
    assert_agrees(samples.stored_variables("run/previous/1"), expected["half"]["variables"])


@pytest.mark.parametrize("name", models.NAMES)
def test_it_goes_on_with_its_optimizers_slots_as_the_release_did(expected, name):
    model = models.make(name, name)

    assert_agrees(models.logits(model), expected[name]["6"])
    assert_agrees(models.logits(models.train(model, max_steps=12)), expected[name]["12"])


def test_a_call_with_steps_that_was_cut_short_takes_only_the_rest(expected):
    model = models.train(models.make("linear", "cut_short"), steps=12)

    assert_agrees(models.logits(model), expected["linear"]["12"])
    assert models.train(model, steps=12).get_variable_value("global_step") == 24


def test_a_crash_while_the_old_run_is_moved_loses_nothing(expected, monkeypatch):
    move = storage.move

    def move_one(source, target):
        move(source, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "move", move_one)
        models.train(models.make("linear", "linear"), max_steps=12)
    model = models.make("linear", "linear")

    assert_agrees(models.logits(model), expected["linear"]["6"])
    assert_agrees(models.logits(models.train(model, max_steps=12)), expected["linear"]["12"])


@pytest.mark.parametrize("max_steps", [6, 12])
def test_another_model_is_refused_and_touches_nothing(expected, max_steps):
    before = files_in("combined")

    with pytest.raises(VariablesChanged, match="dnn/hiddenlayer_0"):
        models.train(models.make("linear", "combined"), max_steps=max_steps)

    assert files_in("combined") == before


def test_it_can_be_a_warm_start(unpack):
    expected = unpack("half")["half"]["script"]["predictions"]["logits"]
    program = runpy.run_path("compat.py")
    deep = [program["a"], program["b"], tf.feature_column.embedding_column(program["town"], 2)]
    model = tf.estimator.DNNLinearCombinedClassifier(
        "new", [program["town"]], dnn_feature_columns=deep, dnn_hidden_units=[4], warm_start_from="run"
    )

    assert_agrees(np.array([each["logits"] for each in model.predict(program["test_input"])]), expected)
