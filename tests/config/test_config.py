import textwrap

import pytest

from estimator.config import Config
from estimator.errors import ConfigError
from estimator.optimizers import Adam
from estimator.schedules import Cosine, Warmup

CONFIG = """\
model_dir: run
estimator:
  type: DNNRegressor
  hidden_units: [4]
  optimizer:
    type: Adam
    learning_rate: 1e-3
train:
  input: &rows {type: csv, path: rows.csv, label: y, batch_size: 2}
  max_steps: 1e5
eval:
  input: {<<: *rows, batch_size: 3}
monitors:
  - type: ValidationMonitor
    name: 12e3
    early_stopping_metric_minimize: no
"""
OWN_CODE = """
from __future__ import annotations
from collections.abc import Callable
from pathlib import Path
from typing import Literal
import numpy as np
from monitors import BaseMonitor
from tests.helpers import LeastSquares

class Ridge(LeastSquares):
    def __init__(self, strength: float, mode: Literal["fast", "exact"] = "fast", link: Callable = abs, **kwargs):
        super().__init__(**kwargs)
        self.strength, self.link = strength, link

class Note(BaseMonitor):
    def __init__(self, to: Path, size: tuple[int, int] = (1, 1), loud=True):
        self.to, self.size, self.loud = to, size, loud

def batches(count: int):
    for _ in range(count):
        yield {"x": np.ones((2, 3))}, np.ones(2)
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "rows.csv").write_text("a,y\n1,2\n2,4\n3,6\n")
    (tmp_path / "own.py").write_text(OWN_CODE)

    def load(*overrides, text=CONFIG):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return Config(tmp_path / "c.yaml", overrides)

    return load


def own_config():
    return """\
    model_dir: run
    estimator: {type: own.py:Ridge, strength: 1e-2, link: own.py:batches, optimizer: SGD, params: {a: 1e3, b: "1e3"}}
    train: {input: {type: "own.py:batches", count: 3}}
    monitors: [{type: "own.py:Note", to: notes.txt, size: [2, 3], loud: no}, Profiler]
    """


def test_the_annotation_decides_between_number_text_and_truth(load):
    experiment = load().experiment()
    validator = experiment.train_monitors[0]

    assert experiment.estimator.optimizer == Adam(0.001)
    assert (experiment.train_steps, type(experiment.train_steps)) == (100_000, int)
    assert (validator.name, validator.early_stopping_metric_minimize) == ("12e3", False)


def test_overrides_are_read_like_the_file(load):
    schedule = "{type: Warmup, steps: 1e1, then: {type: Cosine, initial: 2e-3, steps: 90}}"
    overrides = "train.max_steps=2e3", "monitors.0.name=1e3", "run_config.tf_random_seed=5"
    experiment = load(*overrides, f"estimator.optimizer.learning_rate={schedule}").experiment()

    assert (experiment.train_steps, experiment.train_monitors[0].name) == (2000, "1e3")
    assert experiment.estimator.config.tf_random_seed == 5
    assert experiment.estimator.optimizer == Adam(Warmup(10, Cosine(0.002, 90)))


def test_an_override_reaches_into_a_block_that_is_only_a_name(load):
    model = load("estimator.optimizer=Adam", "estimator.optimizer.learning_rate=0.5").estimator()

    assert model.optimizer == Adam(0.5)


def test_paths_are_relative_to_the_file_but_to_the_shell_in_overrides(load, tmp_path, monkeypatch):
    (shell := tmp_path / "shell").mkdir()
    monkeypatch.chdir(shell)

    assert load().model_dir == tmp_path / "run"
    assert load("model_dir=other #1").model_dir == shell / "other #1"
    assert load("model_dir=s3://bucket/../run").model_dir == "s3://bucket/../run"


def test_a_merged_block_keeps_its_own_options_and_serves_validation(load):
    experiment = load("train.input.batch_size=1").experiment()

    assert experiment.train_input_fn.batches == 3
    assert [labels.tolist() for _, labels in experiment.eval_input_fn] == [[2, 4, 6]]
    assert experiment.train_monitors[0].input_fn is experiment.eval_input_fn


def test_own_classes_and_generators_need_no_schema(load, tmp_path):
    experiment = load(text=own_config()).experiment()
    model, note = experiment.estimator, experiment.train_monitors[0]

    assert (model.strength, model.link.__name__, model.params) == (0.01, "batches", {"a": 1000.0, "b": "1e3"})
    assert (note.to, note.size, note.loud) == (tmp_path / "notes.txt", (2, 3), False)
    assert [len(list(experiment.train_input_fn())) for _ in range(2)] == [3, 3]
    assert experiment.train().outcome.step == 3


@pytest.mark.parametrize("text", [CONFIG, own_config()], ids=["built-in", "own"])
def test_the_resolved_config_reloads_equal(load, tmp_path, text):
    config = load("run_config.evaluation_master=no", text=text)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/resolved.yaml").write_text(config.to_yaml())
    again = Config(tmp_path / "run/resolved.yaml")

    assert again.to_yaml() == config.to_yaml()
    assert (again.estimator().config, again.estimator().params) == (
        config.estimator().config,
        config.estimator().params,
    )
    assert str(tmp_path) not in config.to_yaml()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("monitors:", "monitor:", r"c.yaml:13: monitor: Unknown key .* Did you mean 'monitors'"),
        ("    name:", "    nam:", r"c.yaml:15: monitors.0.nam: .* Did you mean 'name'"),
        ("Adam", "Adamm", r"c.yaml:6: estimator.optimizer.type: .* Did you mean 'Adam'"),
        ("1e-3", "fast", r"c.yaml:7: estimator.optimizer.learning_rate: Expected a number.*'fast'"),
        ("1e-3", "-1", r"c.yaml:7: estimator.optimizer.learning_rate: .* 0 or more"),
        ("1e-3", "1e-3\n    learning_rate: 1", r"c.yaml:8: estimator.optimizer.learning_rate: .* lines 7 and 8"),
        ("1e5", "1.5", r"c.yaml:10: train.max_steps: Expected a whole number"),
        ("1e5", "true", r"c.yaml:10: train.max_steps: Expected a whole number"),
        ("1e5", "-1", r"c.yaml:10: train.max_steps: .*greater than or equal to 0"),
        ("[4]", "[4, x]", r"c.yaml:4: estimator.hidden_units.1: Expected a whole number"),
        ("  hidden_units: [4]\n", "", r"c.yaml:2: estimator: The key 'hidden_units' is missing"),
        ("[4]", "[4]\n  model_dir: x", r"c.yaml:5: estimator.model_dir: .* top level"),
        ("[4]", "[4", r"c.yaml:5: This is not valid YAML.*line 4"),
        ("  hidden", "\thidden", r"c.yaml:4: .*not tabs"),
        ("model_dir: ", "model_dir:\xa0", r"Line 1 has a no-break space"),
        ("model_dir", "```yaml\nmodel_dir", r"c.yaml:1: .*Remove the ``` lines"),
        ("[4]", "!!python/tuple [4]", r"c.yaml:4: The tag .* is not supported"),
        ("rows.csv", "nothing.csv", r"c.yaml:9: train.input.*nothing.csv"),
        ("batch_size: 3", "num_epochs: null", r"c.yaml:12: eval.input: .*never ends"),
        ("eval:\n", "eval:\n  metrics: [acuracy]\n", r"c.yaml:11: eval.* 'acuracy' .*accuracy"),
        ("eval:\n  input: {<<: *rows, batch_size: 3}\n", "", r"c.yaml:12: monitors.0: .* add eval.input"),
        ("monitors:\n", "monitors:\n  - {type: EarlyStopping, patience: 2}\n", r"c.yaml:14: .*no ValidationMonitor"),
        ("DNNRegressor", "own.py:Rigde", r"c.yaml:3: estimator.type: .* Did you mean 'Ridge'"),
        ("DNNRegressor", "gone.py:Ridge", r"c.yaml:3: estimator.type: There is no file"),
    ],
)
def test_a_mistake_is_placed_by_file_line_and_key(load, tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        load(text=CONFIG.replace(old, new)).experiment()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_step=5", r"override 'train.max_step=5': train.max_step: .* Did you mean 'max_steps'"),
        ("trian.max_steps=5", r"override .*: trian: .* Did you mean 'train'"),
        ("monitors.7.loud=no", r"monitors is a list of 2"),
        ("train.max_steps", r"dotted.key=value"),
        ("estimator.mode=exakt", r"Did you mean 'exact'"),
        ("estimator.optimiser=SGD", r"Did you mean 'optimizer'"),
        ("estimator.params.bias=no", r"text or a truth value"),
        ("monitors.0.size=[1]", r"list of 2 values"),
    ],
)
def test_a_mistaken_override_is_named(load, override, message):
    with pytest.raises(ConfigError, match=message):
        load(override, text=own_config())


def test_a_fault_in_the_users_file_gives_its_line(load, tmp_path):
    (tmp_path / "own.py").write_text("x = 1\ny = z\n")

    with pytest.raises(ConfigError, match=r"c.yaml:2: .*NameError.*own.py, line 2"):
        load(text=own_config())


@pytest.mark.parametrize(
    ("error", "place"),
    [
        ("ConfigError('Too strong.', argument='strength')", "c.yaml:4: estimator.strength: Too strong"),
        ("ConfigError('The strength is fine, the rest is not.')", "c.yaml:2: estimator: The strength"),
    ],
)
def test_an_error_points_to_the_key_that_it_says_it_is_about(load, tmp_path, error, place):
    (tmp_path / "fussy.py").write_text(
        f"from estimator.errors import ConfigError\ndef Fussy(strength, **options):\n    raise {error}\n"
    )

    with pytest.raises(ConfigError, match=place):
        load(text="model_dir: run\nestimator:\n  type: fussy.py:Fussy\n  strength: 9\n").estimator()


@pytest.mark.parametrize(
    ("section", "place"),
    [
        ("run_config:\n  num_cores: 1\n  keep_checkpoint_max: -1", "c.yaml:6: run_config.keep_checkpoint_max:"),
        ("monitors:\n- type: EarlyStopping\n  patience: 0", "c.yaml:6: monitors.0.patience:"),
        ("monitors:\n- type: LoggingTrainable\n  scope: (", "c.yaml:6: monitors.0.scope:"),
    ],
)
def test_an_error_of_the_run_config_or_a_monitor_points_to_its_key(load, section, place):
    start = "model_dir: run\nestimator: LinearRegressor\ntrain: {input: {type: csv, path: rows.csv, label: y}}\n"

    with pytest.raises(ConfigError, match=place):
        load(text=start + section).experiment()


def test_a_file_named_like_a_package_does_not_hide_it(load, tmp_path):
    (tmp_path / "monitors.py").write_text("from monitors import BaseMonitor\nclass Mine(BaseMonitor): pass\n")

    experiment = load(text=CONFIG + "  - monitors.py:Mine\n").experiment()

    assert type(experiment.train_monitors[1]).__name__ == "Mine"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(text=CONFIG.replace("\n", "\r\n").encode(encoding)).to_yaml() == load().to_yaml()


DOUBLING = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (2**20 + 1), "larger than"),
        ("a: " + "[" * 5000, "deeper than 50"),
        ("a: &a [*a]", "refers to itself"),
        ("a: &a {<<: *a}", "refers to itself"),
        (DOUBLING, "once aliases are expanded"),
        ("", "is empty"),
        ("- 1", "block of keys"),
        ("a: caf\xe9".encode("latin-1"), "Save it as UTF-8"),
    ],
    ids=["size", "depth", "cycle", "merge cycle", "aliases", "empty", "list", "latin-1"],
)
def test_a_file_that_cannot_be_a_config_is_refused(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text=text)


def test_evaluation_does_not_need_the_training_data(load):
    experiment = load("train.input.path=gone.csv").experiment(training=False)

    assert experiment.eval_input_fn.batches == 1
