import functools
import json
import logging
import os
import subprocess
import sys

import numpy as np
import pytest

import estimator
from estimator import Dataset, DNNRegressor, RunConfig, feature_column, latest_checkpoint, optimizers, schedules
from estimator.errors import SetupChanged
from estimator.model.loading import setup_of
from estimator.run import Change, Run, Setup
from estimator.run.setup import settings
from monitors import EarlyStopping, StopAtStep, SummarySaver, ValidationMonitor
from tests.helpers import LeastSquares, make_rows

X, Y = make_rows()
CONFIG = RunConfig(tf_random_seed=0, on_change="continue")

SOURCE = """
import time
import numpy as np
from estimator import Estimator
SCALE, KEY, STARTED, CALLS, SEEN = 2.0, "hunter2", time.time(), 0, {"rows": 0}
def squash(x, gain=1):
    return np.tanh(x) * SCALE * gain if KEY in {"hunter2", "b", "c"} else x
class Base(Estimator):
    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2
class Model(Base):
    width = 3
    def build(self, features, context):
        self.age = time.time() - STARTED
        return {"w": np.zeros(self.width)}
    def forward(self, variables, features, context):
        global CALLS
        CALLS += 1
        SEEN["rows"] += len(features["x"])
        return {"scores": squash(features["x"]) @ variables["w"]}
"""


@pytest.fixture
def said(caplog):
    """Returns the lines about changes since it was last called."""
    caplog.set_level(logging.INFO)

    def lines():
        found = [line for line in caplog.messages if any(word in line for word in ("hanged", "The monitor", "worker"))]
        caplog.clear()
        return found

    return lines


def fit(model, max_steps, *monitors, batch_size=8):
    return model.fit(X, Y, batch_size=batch_size, max_steps=max_steps, monitors=monitors)


def edits(said):
    return [line for line in said() if "max_steps" not in line]


def info_of(folder):
    return Setup.of(Run(folder).read())


def defined(source):
    exec(source, cell := {"__name__": "__main__"})
    return cell["Model"]


def adam(steps):
    return optimizers.Adam(schedules.Cosine(0.1, steps))


@pytest.mark.parametrize(
    ("before", "after", "line"),
    [
        ({"params": {"a": {"b": 1, "c": 1}}}, {"params": {"a": {"b": 2, "c": 1.0}}}, "params.a.b: 1 -> 2"),
        ({"params": {"a": ["x"]}}, {"params": {"a": ["x", "y"]}}, "params.a: [x] -> [x, y]"),
        ({}, {"params": {"a": {"b": 1}}}, "params.a.b: (not set) -> 1"),
        ({"params": {"a": None}}, {}, "params.a: None -> (not set)"),
        ({"params": {"a": "x"}}, {"params": {"a": "x\n\x1b"}}, r"params.a: x -> 'x\n\x1b'"),
        ({"params": {"f": np.tanh}}, {"params": {"f": np.sin}}, "params.f: tanh -> sin"),
        ({}, {"gradient_clip_norm": 2}, "gradient_clip_norm: None -> 2"),
        ({}, {"optimizer": adam(10)}, "optimizer: None -> Adam"),
        ({"optimizer": adam(10)}, {"optimizer": adam(20)}, "steps: 10 -> 20"),
        ({}, {"config": CONFIG.replace(save_summary_steps=7)}, "save_summary_steps: 100 -> 7"),
        ({}, {"config": CONFIG.replace(save_checkpoints_steps=7)}, "save_checkpoints_steps: None -> 7"),
        ({}, {"config": CONFIG.replace(tf_random_seed=1)}, "tf_random_seed: 0 -> 1"),
    ],
)
@pytest.mark.parametrize("max_steps", [2, 4], ids=["finished", "unfinished"])
def test_a_changed_setting_is_one_line(tmp_path, said, before, after, line, max_steps):
    fit(LeastSquares(tmp_path, **{"config": CONFIG} | before), 2)
    fit(LeastSquares(tmp_path, **{"config": CONFIG} | after), max_steps)

    (only,) = edits(said)
    assert line in only and ("holds from now on" in only) == (max_steps == 4)


@pytest.mark.parametrize(
    ("after", "line"),
    [
        ([SummarySaver(save_steps=6), EarlyStopping(patience=9)], "save_steps: 5 -> 6"),
        ([SummarySaver(save_steps=5), EarlyStopping(patience=9, minimize=False)], "minimize: True -> False"),
        ([SummarySaver(save_steps=5), EarlyStopping(patience=9), StopAtStep(last_step=9)], "StopAtStep was added"),
        ([EarlyStopping(patience=9)], "SummarySaver was removed"),
    ],
)
def test_a_changed_monitor_is_one_line(tmp_path, said, after, line):
    before = [SummarySaver(save_steps=5), EarlyStopping(patience=9)]
    for max_steps, monitors in ((2, before), (4, after)):
        fit(LeastSquares(tmp_path, CONFIG), max_steps, ValidationMonitor(X, Y), *monitors)

    (only,) = edits(said)
    assert line in only


@pytest.mark.parametrize("max_steps", [2, 4], ids=["finished", "unfinished"])
def test_the_inputs_options_are_one_line_each(tmp_path, said, max_steps):
    rows = Dataset.from_arrays({"x": X}, Y)
    LeastSquares(tmp_path, CONFIG).fit(input_fn=lambda: rows.batch(8), max_steps=2)
    LeastSquares(tmp_path, CONFIG).fit(input_fn=lambda: rows.shuffle().batch(4), max_steps=max_steps)

    size, shuffle = edits(said)
    assert "batch_size: 8 -> 4" in size and "shuffle: False -> True" in shuffle


def test_a_loop_of_fits_is_quiet_but_a_rerun_names_its_new_end(tmp_path, said):
    model = LeastSquares(tmp_path, CONFIG)
    for max_steps in (1, 2, 3):
        fit(model, max_steps).evaluate(X, Y)
    assert said() == []

    fit(LeastSquares(tmp_path, CONFIG), 5)
    assert said() == ["Changed in fit: max_steps: 3 -> 5."]


def test_evaluate_predict_and_export_refuse_only_what_bears_on_predictions(tmp_path, said):
    def make(**options):
        return DNNRegressor([2], [feature_column.numeric_column("x", shape=3)], tmp_path / "run", **options)

    fit(make(), 2)
    for use in (lambda m: m.evaluate(X, Y), lambda m: list(m.predict(X)), lambda m: m.export(tmp_path / "out")):
        with pytest.raises(SetupChanged, match="activation_fn: relu -> tanh"):
            use(make(activation_fn="tanh"))
        use(make(dropout=0.5, optimizer=optimizers.SGD()))
    assert said() == []


def test_an_argument_that_the_model_drops_counts_and_state_does_not(tmp_path, said):
    class Annealed(LeastSquares):
        def __init__(self, model_dir, heat, gain):
            super().__init__(model_dir, CONFIG)
            self.heat, self._twice = heat, 2 * gain

        def transform(self, features, labels):
            self.heat *= 0.9
            self.params["rows"] = len(labels)
            return features, labels

    fit(Annealed(tmp_path, 1.0, 1), 2).evaluate(X, Y)
    assert said() == []
    with pytest.raises(SetupChanged, match="model:\n  Changed in the model: gain: 1 -> 3\nSet"):
        Annealed(tmp_path, 1.0, gain=3).evaluate(X, Y)


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ("** 2", "** 4", "Base.loss"),
        ("np.tanh", "np.sin", "squash"),
        ("gain=1", "gain=2", "squash"),
        ("2.0", "3.0", "SCALE: 2.0 -> 3.0"),
        ("    width = 3\n", "    width = 3\n    def penalty(self, variables): return 0\n", "class Model"),
    ],
)
def test_edited_code_is_named(tmp_path, said, old, new, place):
    fit(defined(SOURCE)(tmp_path, CONFIG), 2)
    edited = defined(SOURCE.replace(old, new))

    edited(tmp_path, CONFIG).evaluate(X, Y)
    fit(edited(tmp_path, CONFIG), 4)

    evaluating, training = edits(said)
    assert f"code changed in {place}" in evaluating and f"code changed in {place}" in training
    assert [(step, change.kind) for step, change in info_of(tmp_path).history] == [(2, "code")]


def test_code_is_the_same_whatever_its_comments_layout_file_and_hash_seed(tmp_path):
    ending = (
        "import json; from estimator.model.loading import setup_of\n"
        "model = Model().fit(np.ones((4, 3)), np.ones(4), max_steps={})\n"
        "print(json.dumps(setup_of(model, 0).to_json()))"
    )
    tidied = SOURCE.replace("gain=1):", 'gain=1):\n    """Squashes."""\n\n    # Gently.').replace("(x) *", "(\nx\n) *")
    (tmp_path / "train.py").write_text(tidied + ending.format(3))

    def key(seed, *words):
        env = os.environ | {"PYTHONHASHSEED": seed, "TMPDIR": str(tmp_path)}
        return json.loads(subprocess.run([sys.executable, *words], env=env, capture_output=True, check=True).stdout)

    first = key("1", "-c", SOURCE + ending.format(1))
    assert first == key("2", tmp_path / "train.py") and "squash" in first["code"]["model code"]


def test_a_torch_models_layers_and_factories_count(tmp_path, said):
    torch = pytest.importorskip("torch")
    source = """
import torch
from estimator.backends.torch import TorchEstimator
class Block(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()
class Model(TorchEstimator):
    def build(self, features, context):
        return torch.nn.Sequential(Block(3, 1))
    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}
    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2
"""

    def make(source, rate, gamma):
        scheduler = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=gamma)
        optimizer = functools.partial(torch.optim.Adam, lr=rate)
        return defined(source)(tmp_path, CONFIG, optimizer=optimizer, scheduler=scheduler, scheduler_interval="step")

    fit(make(source, 0.1, 0.5), 2)
    fit(make(source.replace("relu", "tanh"), 0.2, 0.9), 4)

    rate, gamma, code = [line for line in edits(said) if "model" in line]
    assert "lr: 0.1 -> 0.2" in rate and "scheduler.gamma: 0.5 -> 0.9" in gamma and "Block.forward" in code


def test_writing_out_a_factorys_defaults_is_no_change():
    def make(parameters, lr=0.1, betas=(0.9, 0.99), amsgrad=False, mode="min"): ...

    def spelled(**keywords):
        return settings.describe({"optimizer": functools.partial(make, **keywords)})

    assert spelled() == spelled(lr=0.1, betas=[0.9, 0.99], amsgrad=False, mode="min")
    assert settings.compare(spelled(), spelled(lr=0.2, mode="max")) == [
        ("optimizer.lr", "0.1", "0.2"),
        ("optimizer.mode", settings.UNSET, "max"),
    ]


def test_the_numbers_inside_an_optax_optimizer_count():
    optax = pytest.importorskip("optax")

    def changed(*pair):
        a, b = (setup_of(LeastSquares(optimizer=each), 0).settings["model"] for each in pair)
        return [f"{key}: {a[key]} -> {b[key]}" for key in a if a[key] != b[key]]

    assert changed(optax.adam(0.1), optax.adam(0.4)) == ["optimizer.learning_rate: 0.1 -> 0.4"]
    assert changed(optax.adamw(0.1), optax.adamw(0.1, b1=0.5)) == ["optimizer.scale_by_adam.b1: 0.9 -> 0.5"]
    (line,) = changed(*(optax.sgd(optax.cosine_decay_schedule(0.1, steps)) for steps in (10, 20)))
    assert "decay_steps: 10" in line


def test_threads_and_versions_are_warned_of_and_kept_in_the_history(tmp_path, said, monkeypatch):
    fit(LeastSquares(tmp_path, CONFIG.replace(num_cores=1)), 2)
    before = info_of(tmp_path)
    monkeypatch.setattr(estimator, "__version__", "99")
    fit(LeastSquares(tmp_path, CONFIG.replace(num_cores=2)), 4)

    cores, version, threads = edits(said)
    assert "num_cores: 1 -> 2" in cores
    assert "-> 99" in version and "threads changed: 1 -> 2" in threads
    after = info_of(tmp_path)
    assert [change.kind for _, change in after.history] == ["setting", "versions", "threads"]
    assert [change for change in before.diff(after) if change.key != "max_steps"] == [each for _, each in after.history]


def test_the_history_keeps_the_latest_changes():
    setup = Setup(0).after(Setup(0), [(step, Change("model", "rate", "1", "2")) for step in range(150)])
    assert [step for step, _ in setup.history] == list(range(50, 150))


def test_a_checkpoint_holds_no_path_url_or_text_from_the_code(tmp_path):
    params = {"files": [tmp_path / "a", str(tmp_path)], "by_file": {str(tmp_path): 1}, "url": "https://u:hunter2@host"}
    fit(defined(SOURCE)(tmp_path, CONFIG, params), 1)

    manifest = (latest_checkpoint(tmp_path) / "manifest.json").read_text()
    assert str(tmp_path) not in manifest and "hunter2" not in manifest


def test_a_data_loaders_batch_size_and_order_are_settings(tmp_path, said):
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.tensor(X[:8]), torch.tensor(Y[:8]))

    def train(folder, **options):
        loader = torch.utils.data.DataLoader(rows, collate_fn=as_arrays, **options)
        LeastSquares(tmp_path / folder, CONFIG).fit(loader, max_steps=2)
        return Run(tmp_path / folder).setup()

    def as_arrays(examples):
        return tuple(map(np.array, zip(*examples, strict=True)))

    train("a", batch_size=4)
    [change] = train("a", batch_size=4).diff(train("b", batch_size=4, shuffle=True))
    assert str(change) == "Changed in the input: sampler: SequentialSampler -> RandomSampler"
