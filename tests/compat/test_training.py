import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import estimator
import estimator.compat as tf
from estimator.run.checkpoints import exports

fc = tf.feature_column
REFERENCE = Path(__file__).parents[1] / "reference" / "tf_checkpoints"
X = {"a": np.linspace(-1, 1, 40, dtype=np.float32), "word": np.array(["red", "green", "blue", "red"] * 10)}
Y = (X["a"] > 0.2).astype(int)
WORD = fc.categorical_column_with_vocabulary_list("word", ["red", "green", "blue"])
COLUMNS = [fc.numeric_column("a"), fc.embedding_column(WORD, 2)]
PARSING = tf.estimator.export.build_parsing_serving_input_receiver_fn(fc.make_parse_example_spec(COLUMNS))
ONCE = tf.estimator.inputs.numpy_input_fn(X, Y, batch_size=8, shuffle=False)


def network(folder, columns=COLUMNS, **options):
    config = tf.estimator.RunConfig(tf_random_seed=2, save_checkpoints_steps=5)
    return tf.estimator.DNNClassifier([4], columns, str(folder), dropout=0.1, config=config, **options)


def shuffled(epochs=None):
    return lambda: tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(16).repeat(epochs).batch(6)


def weights(model):
    return {name: model.get_variable_value(name).tolist() for name in model.get_variable_names()}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Crash(tf.train.SessionRunHook):
    def __init__(self, step):
        self.step = step

    def after_run(self, run_context, run_values):
        if run_context.session.run(tf.train.get_global_step()) == self.step:
            raise MemoryError


@pytest.mark.parametrize(("epochs", "limit"), [(None, {"max_steps": 22}), (None, {"steps": 22}), (3, {})])
def test_a_call_that_was_cut_short_ends_as_an_unbroken_one(tmp_path, epochs, limit):
    with pytest.raises(MemoryError):
        network(tmp_path / "broken").train(shuffled(epochs), [Crash(13)], **limit)

    resumed = network(tmp_path / "broken").train(shuffled(epochs), **limit)

    assert weights(resumed) == weights(network(tmp_path / "straight").train(shuffled(epochs), **limit))


def test_each_finished_call_adds_its_steps_or_another_pass(tmp_path):
    def step_after(model, **limit):
        return model.train(ONCE, **limit).get_variable_value("global_step")

    model = network(tmp_path)

    assert [step_after(model, steps=3), step_after(model, steps=3), step_after(model)] == [3, 6, 11]
    assert [step_after(network(tmp_path)), step_after(network(tmp_path), max_steps=99)] == [16, 16]


def test_other_data_is_read_from_its_start_with_a_warning(tmp_path, caplog):
    network(tmp_path).train(ONCE, max_steps=3)

    model = network(tmp_path).train(tf.estimator.inputs.numpy_input_fn(X, 1 - Y, 8, shuffle=False), max_steps=99)

    assert model.get_variable_value("global_step") == 8
    assert "The input differs" in caplog.text


def column_from(spec):
    if isinstance(spec, list):
        return [column_from(each) for each in spec]
    if not isinstance(spec, dict):
        return spec
    return getattr(fc, spec["fn"])(**{key: column_from(value) for key, value in spec.items() if key != "fn"})


@pytest.fixture
def theirs(tmp_path):
    """A model_dir that TensorFlow trained for 200 steps, with its model's arguments and its data."""
    folder = Path(shutil.copytree(REFERENCE / "wide_deep", tmp_path / "model"))
    case = json.loads((folder / "model.json").read_text())
    return folder, {key: column_from(value) for key, value in case["args"].items()}, case


def test_training_goes_on_from_tensorflows_weights_and_step_and_leaves_its_files(theirs, caplog):
    folder, arguments, case = theirs
    before, model = files_in(folder), tf.estimator.DNNLinearCombinedClassifier(str(folder), **arguments)
    caplog.set_level("INFO")

    def logits(**options):
        return [each["logits"] for each in model.predict(lambda: case["predict_features"], **options)]

    def input_fn():
        return case["features"], case["labels"]

    np.testing.assert_allclose(logits(), case["expected"]["predictions"]["logits"], atol=1e-5)
    first = model.train(input_fn, max_steps=200).evaluate(input_fn, steps=1)
    later = model.train(input_fn, steps=5).evaluate(input_fn, steps=1)
    again = tf.estimator.DNNLinearCombinedClassifier(str(folder), **arguments).train(input_fn, max_steps=210)

    assert (first["global_step"], later["global_step"], again.get_variable_value("global_step")) == (200, 205, 210)
    assert first["loss"] * 0.95 < later["loss"] < first["loss"]
    assert caplog.text.count("at step 200. The optimizer starts afresh") == 1
    assert {path: path.read_bytes() for path in before} == before
    assert estimator.read_history(folder).to_pandas().query("name == 'loss'").step.tolist() == list(range(201, 211))
    old = logits(checkpoint_path=str(folder / "model.ckpt-200"))
    np.testing.assert_allclose(old, case["expected"]["predictions"]["logits"], atol=1e-5)


def test_a_model_that_tensorflows_checkpoint_does_not_cover_is_refused(theirs):
    folder, arguments, case = theirs
    model = tf.estimator.DNNLinearCombinedClassifier(str(folder), **arguments | {"dnn_hidden_units": [8, 5, 5]})

    with pytest.raises(ValueError, match="hiddenlayer_2"):
        model.train(lambda: (case["features"], case["labels"]), steps=1)


def test_a_warm_start_takes_tensorflows_variable_names(tmp_path):
    old = network(tmp_path / "old").train(ONCE)
    settings = tf.estimator.WarmStartSettings(old.model_dir, vars_to_warm_start=".*input_layer.*")

    new = network(tmp_path / "new", warm_start_from=settings, optimizer=tf.train.GradientDescentOptimizer(0)).train(
        ONCE
    )

    same = [name for name, value in weights(new).items() if value == weights(old)[name]]
    assert same == ["dnn/input_from_feature_columns/input_layer/word_embedding/embedding_weights", "global_step"]


def test_early_stopping_and_exports_are_the_same_after_a_crash_and_on_a_rerun(tmp_path):
    def run(folder, *hooks):
        model = network(folder)
        stop = tf.estimator.experimental.stop_if_no_decrease_hook(model, "loss", 10)
        opposite = tf.estimator.inputs.numpy_input_fn(X, 1 - Y, shuffle=False)
        exporters = [tf.estimator.BestExporter("best", PARSING), tf.estimator.FinalExporter("final", PARSING)]
        metrics, _ = tf.estimator.train_and_evaluate(
            model,
            tf.estimator.TrainSpec(shuffled(), 500, [stop, *hooks]),
            tf.estimator.EvalSpec(opposite, exporters=exporters, throttle_secs=0),
        )
        return metrics, {
            path.relative_to(folder): estimator.load_export(path).global_step for path in folder.glob("export/*/v*")
        }

    with pytest.raises(MemoryError):
        run(tmp_path / "broken", Crash(12))
    straight = run(tmp_path / "straight")

    assert straight[0]["global_step"] < 100
    assert run(tmp_path / "broken") == run(tmp_path / "broken") == straight


def test_an_export_predicts_like_the_model_and_has_tensorflows_signatures(tmp_path):
    model = network(tmp_path / "model").train(ONCE)
    raw = {"a": tf.placeholder(tf.float32, [None]), "word": tf.placeholder(tf.string, [None])}

    def receiver():
        inputs = {"number": raw["a"], "word": raw["word"]}
        return tf.estimator.export.ServingInputReceiver({k: tf.expand_dims(v, -1) for k, v in raw.items()}, inputs)

    paths = [model.export_saved_model(str(tmp_path / "served"), each) for each in (PARSING, receiver)]

    parsing, plain = (exports.read(path).manifest.sections["export"]["signatures"] for path in paths)
    assert {name: (each["method"], *each["inputs"]) for name, each in parsing.items()} == {
        "predict": ("predict", "examples"),
        "regression": ("regress", "inputs"),
        "classification": ("classify", "inputs"),
        "serving_default": ("classify", "inputs"),
    }
    assert plain["predict"]["inputs"]["number"] == {"dtype": "float32", "shape": [-1], "feature": "a"}
    assert plain["predict"]["outputs"].keys() == next(model.predict(ONCE)).keys()
    served = [each["logits"] for each in estimator.load_export(paths[0].decode()).predict(X, batch_size=8)]
    np.testing.assert_array_equal(served, [each["logits"] for each in model.predict(ONCE)])


def test_an_export_that_would_need_a_function_says_so(tmp_path):
    def doubling():
        inputs = {"a": tf.placeholder(tf.float32, [None]), "word": tf.placeholder(tf.string, [None])}
        return tf.estimator.export.ServingInputReceiver(inputs | {"a": inputs["a"] * 2}, inputs)

    normalized = network(tmp_path / "one", [fc.numeric_column("a", normalizer_fn=lambda a: a * 2)]).train(ONCE)

    with pytest.raises(ValueError, match="normalizer_fn of 'a'"):
        normalized.export_saved_model(str(tmp_path / "served"), PARSING)
    with pytest.raises(ValueError, match="computes the feature 'a'"):
        network(tmp_path / "two").train(ONCE).export_saved_model(str(tmp_path / "served"), doubling)
    assert not (tmp_path / "served").exists()


def test_the_standard_hooks_log_save_evaluate_and_stop(tmp_path, caplog):
    class Saves(tf.train.CheckpointSaverListener):
        def after_save(self, session, global_step_value):
            saved.append(global_step_value)

    caplog.set_level("INFO", "tensorflow")
    model, saved = network(tmp_path), []
    hooks = [
        tf.train.LoggingTensorHook({"sum": "dnn/head/weighted_loss/Sum:0", "bias": "dnn/logits/bias"}, every_n_iter=4),
        tf.train.CheckpointSaverHook(str(tmp_path), save_steps=3, listeners=[Saves()]),
        tf.estimator.experimental.InMemoryEvaluatorHook(model, ONCE, every_n_iter=4),
        *(tf.train.StepCounterHook(2), tf.train.NanTensorHook("loss"), tf.train.SummarySaverHook(2)),
        tf.train.StopAtStepHook(last_step=7),
    ]

    model.train(shuffled(), hooks)

    assert saved == [3, 6, 7]
    assert (caplog.text.count("sum = "), caplog.text.count("Saving dict")) == (2, 3)


def test_an_experiment_of_contrib_learn_trains_evaluates_and_exports(tmp_path):
    learn, columns = tf.contrib.learn, [tf.contrib.layers.real_valued_column("a")]
    serving = learn.build_parsing_serving_input_fn(tf.contrib.layers.create_feature_spec_for_parsing(columns))

    def experiment(folder):
        options = {
            "train_steps": 20,
            "min_eval_frequency": 10,
            "export_strategies": learn.make_export_strategy(serving),
        }
        return learn.Experiment(learn.LinearClassifier(columns, folder), shuffled(), ONCE, **options)

    metrics, (path,) = learn.learn_runner.run(experiment, str(tmp_path))

    assert metrics["global_step"] == estimator.load_export(path).global_step == 20


def test_divergence_is_reported():
    model = tf.estimator.LinearRegressor([COLUMNS[0]], optimizer=tf.train.GradientDescentOptimizer(1e6))

    with pytest.raises(tf.train.NanLossDuringTrainingError):
        model.train(shuffled(), steps=50)
