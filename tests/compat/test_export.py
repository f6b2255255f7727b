"""SavedModels: what they hold, how reruns and kills treat them, and how they are served."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import estimator
import estimator.compat as tf
from estimator.errors import ConfigError, DataError, NotFittedError
from estimator.serving.versions import Versions

export = tf.estimator.export
X = {"size": np.array([1, 2, 3], np.float32), "town": np.array(["Oslo", "Lima", "Pune"])}
ROWS = [{"size": 1, "town": "Oslo"}, {"size": 2, "town": "Lima"}, {"size": 3.0, "town": "Pune"}]
SPEC = {"size": tf.FixedLenFeature([], tf.float32), "town": tf.FixedLenFeature([], tf.string)}
PARSING = export.build_parsing_serving_input_receiver_fn(SPEC)


def raw(scale=1.0):
    inputs = {"size": tf.placeholder(tf.float32, [None]), "town": tf.placeholder(tf.string, [None])}
    return export.ServingInputReceiver(inputs | {"size": inputs["size"] * scale}, inputs)


def model_fn(features, mode, params):
    """Its value is the size times the step, plus the town's place in the vocabulary."""
    weight = tf.get_variable("weight", initializer=0.0)
    towns = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(params["towns"], tf.string, -2, tf.int64, -1), -1)
    value = features["size"] * weight + tf.cast(towns.lookup(features["town"]), tf.float32)
    scores = tf.stack([-value, value], 1)
    classes = tf.tile([["no", "yes"]], [tf.size(value), 1])
    outputs = {
        "serving_default": export.ClassificationOutput(scores, classes),
        "regression": export.RegressionOutput(value),
        "predict": export.PredictOutput({"value": value, "town": features["town"]}),
    }
    return tf.estimator.EstimatorSpec(mode, value, tf.abs(weight - 2), weight.assign_add(1), export_outputs=outputs)


def batches():
    return tf.data.Dataset.from_tensors(X).repeat()


def new_model(folder, **options):
    towns = folder / "towns.txt"
    towns.write_text("Oslo\nLima\nPune\n")
    return tf.estimator.Estimator(model_fn, folder / "run", params={"towns": str(towns)}, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has checkpoints of the steps 1 to 3."""
    config = tf.estimator.RunConfig(save_checkpoints_steps=1)
    return new_model(tmp_path_factory.mktemp("model"), config=config).train(batches, max_steps=3)


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    return {
        name: Versions(Path(os.fsdecode(model.export_saved_model(folder / name, receiver))), None).current[1]
        for name, receiver in {"raw": raw, "parsing": PARSING}.items()
    }


def at(model, step):
    return f"{model.model_dir}/model.ckpt-{step}"


def run(path, inputs, signature="serving_default"):
    with tf.Session(graph=tf.Graph()) as session:
        found = tf.saved_model.loader.load(session, ["serve"], path).signature_def[signature]
        feeds = {found.inputs[key].name: value for key, value in inputs.items()}
        return {key: session.run(tensor.name, feeds).tolist() for key, tensor in found.outputs.items()}


def steps_in(folder):
    return [tf.train.load_variable(f"{each}/variables/variables", "global_step") for each in sorted(folder.iterdir())]


def ask(servable, method, **request):
    return json.loads(json.dumps(servable.answer(method, json.dumps(request).encode())))


def test_a_saved_model_needs_nothing_outside_its_folder(tmp_path):
    model = new_model(tmp_path).train(batches, max_steps=2)
    path = model.export_saved_model(tmp_path / "out", raw, {"docs/towns": tmp_path / "towns.txt"})
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "towns.txt").unlink()

    modern = tf.saved_model.load_v2(path.decode())
    inputs = {name: tf.constant(column) for name, column in X.items()}

    assert re.fullmatch(rb"\d{10}", os.path.basename(path))
    assert run(path, X)["value"] == [2, 5, 8]
    assert modern.signatures["serving_default"](**inputs)["value"].numpy().tolist() == [2, 5, 8]
    assert Path(path.decode(), "assets.extra/docs/towns").read_text() == "Oslo\nLima\nPune\n"


@pytest.mark.skipif(version("protobuf").startswith("5."), reason="protobuf 5 cannot read the text that it writes")
def test_an_earlier_checkpoint_is_exported_as_text(model, tmp_path):
    path = model.export_savedmodel(tmp_path, raw, as_text=True, checkpoint_path=at(model, 1))

    assert Path(path.decode(), "saved_model.pbtxt").is_file()
    assert run(path, X)["value"] == [1, 3, 5]


def test_a_scaffold_chooses_the_weights_and_the_initialisation(tmp_path):
    def averaged(features, mode):
        live = tf.get_variable("live", initializer=0.0)
        if mode == tf.estimator.ModeKeys.TRAIN:
            average = tf.get_variable("average", initializer=0.0, trainable=False)
            return tf.estimator.EstimatorSpec(mode, loss=live * 1, train_op=average.assign(live.assign_add(8) / 2))
        offset = tf.get_variable("offset", initializer=0.0, collections=[tf.GraphKeys.LOCAL_VARIABLES])
        scaffold = tf.train.Scaffold(saver=tf.train.Saver({"average": live}), local_init_op=offset.assign(100).op)
        return tf.estimator.EstimatorSpec(mode, features * live + offset, scaffold=scaffold)

    def receiver():
        size = tf.placeholder(tf.float32, [None])
        return export.TensorServingInputReceiver(size, size, {"doubled": size})

    path = (
        tf.estimator.Estimator(averaged, tmp_path / "run")
        .train(batches, steps=1)
        .export_saved_model(tmp_path, receiver)
    )

    assert run(path, {"input": [1]}) == run(path, {"input": [1]}, "doubled:serving_default") == {"output": [104]}


def test_a_raw_receiver_takes_any_number_of_rows_like_its_tensors(model, tmp_path):
    like = {"size": tf.constant([0.0]), "town": tf.constant([""])}

    path = model.export_saved_model(tmp_path, export.build_raw_serving_input_receiver_fn(like))

    assert run(path, X)["value"] == [3, 7, 11]


def test_only_a_changed_export_gets_a_new_folder(tmp_path):
    model = new_model(tmp_path).train(batches, max_steps=1)
    out = tmp_path / "out"
    paths = [model.export_saved_model(out, raw)]
    assert new_model(tmp_path).export_saved_model(out, raw) == paths[0]

    (tmp_path / "towns.txt").write_text("Lima\nOslo\nPune\n")
    paths.append(model.export_saved_model(out, raw))
    paths.append(model.export_saved_model(out, lambda: raw(scale=2.0)))
    paths.append(model.train(batches, steps=1).export_saved_model(out, lambda: raw(scale=2.0)))
    shutil.rmtree(paths[-1] + b"/variables")
    paths.append(model.export_saved_model(out, lambda: raw(scale=2.0)))

    assert paths == sorted(map(os.fsencode, out.iterdir()))


def test_a_killed_export_leaves_no_version_and_the_rerun_clears_up(model, tmp_path, monkeypatch):
    left = tmp_path / "left"
    with monkeypatch.context() as patch:  # Keeps the folder as it is when all but the extra asset has been written.
        patch.setattr(shutil, "copyfile", lambda *_: shutil.copytree(tmp_path / "out", left, copy_function=os.link))
        model.export_saved_model(tmp_path / "out", raw, {"extra": __file__})
    assert [each.name[0] for each in left.iterdir()] == ["."]

    model.export_saved_model(left, raw)

    assert steps_in(left) == [3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"serving_input_receiver_fn": dict}, "must return a ServingInputReceiver"),
        (
            {"serving_input_receiver_fn": lambda: export.ServingInputReceiver(X, X)},
            "'size' of an export must be a tens",
        ),
        ({"assets_extra": {"vocabulary": "nowhere.txt"}}, "nowhere.txt"),
        ({"assets_extra": {"../outside": __file__}}, "inside the export"),
        ({"experimental_mode": "train"}, "experimental_mode"),
    ],
)
def test_what_cannot_be_exported_is_named_and_nothing_is_written(model, tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        model.export_saved_model(tmp_path, **{"serving_input_receiver_fn": raw} | arguments)

    assert not list(tmp_path.iterdir())


def test_an_untrained_model_is_exported_only_from_a_warm_start(model, tmp_path):
    with pytest.raises(NotFittedError):
        new_model(tmp_path).export_saved_model(tmp_path / "out", raw)

    path = new_model(tmp_path, warm_start_from=at(model, 2)).export_saved_model(tmp_path / "out", raw)

    assert run(path, X)["value"] == [2, 5, 8]


@pytest.mark.parametrize(
    ("make", "losses", "kept"),
    [
        (lambda: tf.estimator.LatestExporter("it", raw, exports_to_keep=2), [1, 0, 1], [2, 3]),
        (lambda: tf.estimator.FinalExporter("it", raw), [1, 0, 1], [3]),
        (lambda: tf.estimator.BestExporter("it", raw), [1, 0, 0.5], [1, 2]),
        (lambda: tf.estimator.BestExporter("it", raw, exports_to_keep=1), [np.nan, 1, np.nan], [2]),
    ],
)
def test_exporters_keep_the_same_if_every_evaluation_is_repeated_by_a_rerun(model, tmp_path, make, losses, kept):
    for step, loss in enumerate(losses, 1):
        for _ in range(2):
            results = {"loss": np.float32(loss), "global_step": np.int64(step), "matrix": np.eye(2)}
            make().export(model, str(tmp_path), at(model, step), results, is_the_final_export=step == 3)

    assert steps_in(tmp_path) == kept


def test_train_and_evaluate_exports_the_best_after_a_crash_and_nothing_on_a_rerun(tmp_path):
    def script(receiver):
        model = new_model(tmp_path, config=tf.estimator.RunConfig(save_checkpoints_steps=1))
        exporters = [tf.estimator.BestExporter("best", receiver), tf.estimator.FinalExporter("final", receiver)]
        evaluation = tf.estimator.EvalSpec(batches, steps=1, exporters=exporters, throttle_secs=0)
        return tf.estimator.train_and_evaluate(model, tf.estimator.TrainSpec(batches, 3), evaluation)[1]

    with pytest.raises(ZeroDivisionError):  # At the second step, whose loss is the lowest.
        script(lambda: 1 / 0 if (tmp_path / "run/export/best").exists() else raw())

    assert script(raw) == script(raw)
    assert steps_in(tmp_path / "run/export/best") == [1, 2]
    assert steps_in(tmp_path / "run/export/final") == [3]


def test_the_best_of_tensorflows_own_exports_is_found_in_its_event_files(model, tmp_path):
    theirs = model.export_saved_model(tmp_path, raw, checkpoint_path=at(model, 1))
    os.remove(theirs + b"/estimator.json")
    with tf.Graph().as_default(), tf.summary.FileWriter(model.eval_dir()) as writer:
        writer.add_summary(tf.Summary(value=[tf.Summary.Value(tag="loss", simple_value=0.5)]), 1)

    for step, loss in [(2, 0.7), (3, 0.2)]:
        results = {"loss": loss, "global_step": step}
        tf.estimator.BestExporter("best", raw).export(model, str(tmp_path), at(model, step), results, False)

    assert steps_in(tmp_path) == [1, 3]


def test_signatures_that_do_not_suit_the_inputs_are_left_out(served):
    methods = {name: each["method_name"].rpartition("/")[2] for name, each in served["parsing"].metadata.items()}
    size = served["raw"].metadata["predict"]["inputs"]["size"]

    assert methods == {"serving_default": "classify", "regression": "regress", "predict": "predict"}
    assert sorted(served["raw"].metadata) == ["predict", "serving_default"]
    assert size["dtype"] == "DT_FLOAT"
    assert size["tensor_shape"] == {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}


def test_predict_takes_rows_columns_and_serialized_examples(served):
    example = tf.train.Example()
    example.features.feature["size"].float_list.value.append(2)
    example.features.feature["town"].bytes_list.value.append(b"Lima")
    encoded = {"b64": base64.b64encode(example.SerializeToString()).decode()}
    expected = {"predictions": [{"town": "Lima", "value": 7}]}

    assert ask(served["raw"], "predict", instances=ROWS[1:2]) == expected
    assert ask(served["parsing"], "predict", signature_name="predict", instances=[encoded]) == expected
    assert ask(served["raw"], "predict", inputs={"size": [[2]], "town": ["Lima"]})["outputs"]["value"] == [7]


def test_classify_and_regress_take_examples_as_json(served):
    classified = ask(served["parsing"], "classify", examples=[{"size": [2], "more": []}], context={"town": "Lima"})

    assert classified == {"results": [[["no", -7], ["yes", 7]]]}
    assert ask(served["parsing"], "regress", signature_name="regression", examples=ROWS) == {"results": [3, 7, 11]}


@pytest.mark.parametrize(
    ("name", "method", "body", "message"),
    [
        ("raw", "classify", {"examples": ROWS}, "is for predict"),
        ("raw", "predict", {"inputs": {"size": [1]}}, "Missing named input: 'town'"),
        ("raw", "predict", {"inputs": {"size": [[1, 2]], "town": ["Oslo"]}}, r"'size' has the shape \(1, 2\)"),
        ("raw", "predict", {"inputs": {"size": [1, 2], "town": ["a", "b", "c"]}}, "Incompatible shapes"),
        ("parsing", "classify", {"examples": [{"town": "Oslo"}]}, "size .* is required"),
        ("parsing", "classify", {"examples": [{"size": "big"}]}, "'size' takes numbers"),
        ("parsing", "predict", {"instances": ["no example"]}, "Could not parse"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(served, name, method, body, message):
    with pytest.raises(DataError, match=message) as error:
        ask(served[name], method, **body)

    assert ".py" not in str(error.value)


def test_the_server_follows_new_versions_and_passes_over_a_damaged_one(model, tmp_path):
    model.export_saved_model(tmp_path, raw, checkpoint_path=at(model, 1))
    versions = Versions(tmp_path, None)
    second = Path(model.export_saved_model(tmp_path, raw, checkpoint_path=at(model, 2)).decode())
    third = Path(model.export_saved_model(tmp_path, raw).decode())
    (third / "variables/variables.index").write_text("damaged")

    versions.refresh()

    assert versions.current[0] == int(second.name)
    assert "cannot load" in versions.ended[int(third.name)]
    assert ask(versions.current[1], "predict", instances=ROWS[:1])["predictions"][0]["value"] == 2


def test_the_command_serves_a_saved_model(model, tmp_path):
    model.export_saved_model(tmp_path, PARSING)
    command = [sys.executable, "-m", "estimator", "serve", tmp_path, "--port", "0"]
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        )
        stack.callback(server.kill)
        url = next(filter(None, (re.search(r"http://127\.0\.0\.1:\S+", line) for line in server.stdout)))[0]
        reply = stack.enter_context(client.open(f"{url}:classify", json.dumps({"examples": ROWS[:1]}).encode(), 30))

        assert json.load(reply) == {"results": [[["no", -3], ["yes", 3]]]}


def test_load_export_names_what_loads_a_saved_model(model, tmp_path):
    for path in (tmp_path, model.export_saved_model(tmp_path, raw)):
        with pytest.raises(ConfigError, match=r"tf\.compat\.v2\.saved_model\.load"):
            estimator.load_export(path)
