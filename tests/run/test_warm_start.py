"""Any model starts from saved weights, says what it took, and stays safe to run again."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

from estimator import Estimator, RunConfig, VocabInfo, WarmStartSettings, latest_checkpoint, load_variable
from estimator.cli import main
from estimator.errors import ConfigError, DataError, NotFittedError
from tests.helpers import Crash, LeastSquares, Noisy, crash_at, make_rows, weights_of

RECORDED = Path(__file__).parents[1] / "reference" / "tf_checkpoints"
X, Y = make_rows()


class Holder(Estimator):
    """Has variables of the shapes in `params`."""

    def build(self, features, context):
        return {name: context.rng.normal(size=shape) for name, shape in self.params.items()}

    def forward(self, variables, features, context):
        return {"scores": features["x"][:, 0] * sum(value.sum() for value in variables.values())}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def started(folder, shapes, settings):
    model = Holder(folder / "new", params=shapes, warm_start_from=settings)
    model.evaluate(X, Y)
    return model


@pytest.fixture(autouse=True)
def _reports(caplog):
    caplog.set_level(logging.INFO)


@pytest.mark.parametrize("kind", ["model_dir", "checkpoint", "export", "export_dir", "file"])
def test_state_comes_along_from_every_kind_of_source(kind, tmp_path):
    old = Noisy(tmp_path / "old").fit(X, Y, max_steps=5)
    checkpoint, export = latest_checkpoint(old.model_dir), old.export(tmp_path / "export")
    paths = {"model_dir": old.model_dir, "checkpoint": checkpoint, "export": export, "export_dir": export.parent}
    new = Noisy(tmp_path / "new", warm_start_from=paths.get(kind, checkpoint / "variables.safetensors"))

    assert new.evaluate(X, Y) == old.evaluate(X, Y) | {"global_step": 0}
    assert list(new.predict(X)) == list(old.predict(X))
    assert latest_checkpoint(new.model_dir) is None


def test_the_report_accounts_for_every_variable(tmp_path, caplog):
    old = Holder(tmp_path / "old", params={"a": 2, "b": 3, "c": 1}).fit(X, Y, max_steps=1)
    new = started(tmp_path, {"a": 2, "renamed": 3, "c": 1}, WarmStartSettings(old.model_dir, "a", {}, {"renamed": "b"}))

    np.testing.assert_array_equal(new.get_variable_value("renamed"), old.get_variable_value("b"))
    assert new.get_variable_value("c") != old.get_variable_value("c")
    assert (
        "at step 0 with fresh optimizer slots.\n  Loaded: 2\n    a\n    renamed (from b)\n  Remapped: 0\n"
        "  Freshly initialised: 1\n    c\n  Unused: 1\n    c\n"
    ) in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vars_to_warm_start": ["a", "z"]}, "'z' in vars_to_warm_start matches the start of no variable"),
        ({"vars_to_warm_start": ["a", "extra"]}, "matches 'extra', but .* has only"),
        ({"vars_to_warm_start": "("}, "regular expressions"),
        ({"vars_to_warm_start": None}, "would load nothing"),
        ({"var_name_to_prev_var_name": {"a": "typo"}}, "no variable 'typo'"),
        ({"var_name_to_prev_var_name": {"typo": "a"}}, "no variable 'typo'"),
        ({}, r"'b' is built with shape \(4,\), but .* has shape \(3,\)"),
    ],
)
def test_settings_that_do_not_fit_are_errors(options, message, tmp_path):
    old = Holder(tmp_path / "old", params={"a": 2, "b": 3}).fit(X, Y, max_steps=1)
    with pytest.raises(ConfigError, match=message):
        started(tmp_path, {"a": 2, "b": 4, "extra": 1}, WarmStartSettings(old.model_dir, **options))


def test_a_missing_source_is_never_a_cold_start(tmp_path):
    with pytest.raises(NotFittedError, match=r"no checkpoint at .*gone"):
        LeastSquares(tmp_path / "new", warm_start_from=tmp_path / "gone").fit(X, Y, max_steps=1)


def test_a_kill_repeats_the_warm_start_until_there_is_a_checkpoint(tmp_path):
    old = Noisy(tmp_path / "old").fit(X, Y, max_steps=5).model_dir

    def train(folder, *monitors):
        model = Noisy(tmp_path / folder, RunConfig(tf_random_seed=1, save_checkpoints_steps=4), warm_start_from=old)
        return model.fit(X, Y, batch_size=8, max_steps=10, monitors=monitors)

    straight = train("straight")
    for step in (2, 6):
        with pytest.raises(Crash):
            train("broken", crash_at(step))
    shutil.rmtree(old)

    assert weights_of(train("broken")) == weights_of(straight)


@pytest.fixture
def words(tmp_path):
    shapes = {"embedding": (4, 2), "output": (2, 4), "bias": (4,)}  # Three words and one bucket.
    (tmp_path / "old.txt").write_bytes(b"a\r\nb\r\nc\r\n")
    return Holder(tmp_path / "old", params=shapes).fit(X, Y, max_steps=3)


@pytest.mark.parametrize(("text", "places"), [("c\nx\na\ny\n", [2, -1, 0, -1, -1]), ("b\nc\na\n", [1, 2, 0, -1])])
def test_rows_columns_and_biases_follow_their_tokens(text, places, words, tmp_path, caplog):
    (tmp_path / "new.txt").write_text(text)
    size, axes = len(places), {"embedding": 0, "output": 1, "bias": 0}
    infos = {
        name: VocabInfo(tmp_path / "new.txt", size - 1, 1, tmp_path / "old.txt", backup_initializer=9, axis=axis)
        for name, axis in axes.items()
    }
    shapes = {"embedding": (size, 2), "output": (2, size), "bias": (size,)}
    new = started(tmp_path, shapes, WarmStartSettings(words.model_dir, var_name_to_vocab_info=infos))

    for name, axis in axes.items():
        padded = np.insert(words.get_variable_value(name), 4, 9, axis)
        np.testing.assert_array_equal(new.get_variable_value(name), padded.take(places, axis))
    kept = sum(place >= 0 for place in places)
    assert f"output: {kept} columns kept, {size - kept} new, {4 - kept} dropped" in caplog.text
    assert new.fit(X, Y, max_steps=1).outcome.step == 1  # Adam's slots have the new shapes.


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [("a\nb\na\n", 3, "'a' more than once"), ("a\nb\n", 3, "3 lines are needed"), ("a\nb\n", 2, "add up to the 4")],
)
def test_repeated_tokens_and_wrong_sizes_are_refused(text, size, message, words, tmp_path):
    (tmp_path / "new.txt").write_text(text)
    info = VocabInfo(tmp_path / "new.txt", size, 1, tmp_path / "old.txt")
    with pytest.raises((ConfigError, DataError), match=message):
        started(tmp_path, {"bias": 4}, WarmStartSettings(words.model_dir, None, {"bias": info}))


def test_a_tensorflow_2_layer_is_taken_by_its_path(tmp_path):
    folder, kernel = RECORDED / "tf2_object", "model/layers/0/kernel"
    new = started(tmp_path, {"w": (3, 4)}, WarmStartSettings(folder, var_name_to_prev_var_name={"w": kernel}))

    np.testing.assert_array_equal(new.get_variable_value("w"), load_variable(folder, kernel))


@pytest.mark.parametrize(
    "setting",
    [
        "old",
        "{ckpt_to_initialize_from: old, vars_to_warm_start: [linear/], var_name_to_vocab_info: {linear/town/weights: "
        "{new_vocab: new.txt, new_vocab_size: 2, num_oov_buckets: 0, old_vocab: old.txt, backup_initializer: 0}}}",
    ],
)
def test_paths_in_yaml_are_relative_to_the_file(setting, tmp_path):
    (tmp_path / "rows.csv").write_text("town,y\nLima,1\nOslo,5\n")
    for name, text, extra in [("old", "Lima\nOslo", "null"), ("new", "Oslo\nLima", setting)]:
        (tmp_path / f"{name}.txt").write_text(text)
        (tmp_path / f"{name}.yaml").write_text(f"""
model_dir: {name}
estimator:
  type: LinearRegressor
  feature_columns: [{{type: categorical_column_with_vocabulary_file, key: town, vocabulary_file: {name}.txt}}]
  warm_start_from: {extra}
train: {{input: {{type: csv, path: rows.csv, label: y}}, max_steps: 20}}
eval: {{input: {{type: csv, path: rows.csv, label: y}}}}
""")

    def run(command, name, *options):
        assert main([command, str(tmp_path / f"{name}.yaml"), *map(str, options)]) == 0

    run("train", "old")
    for name in ("old", "new"):
        run("evaluate", name)
        run("predict", name, "--input", tmp_path / "rows.csv", "--output", tmp_path / f"{name}.csv")
    run("train", "new")

    assert (tmp_path / "new.csv").read_text() == (tmp_path / "old.csv").read_text()
