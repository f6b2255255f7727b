"""Whatever is edited or killed, a command refuses and touches no file, or ends as a fresh run of what it was given."""

import functools
import itertools
import random
import shutil
import string
import threading
from pathlib import Path

import numpy as np
import pytest

from estimator import load_experiment
from estimator.crashtest.comparing import differences, result_of
from estimator.errors import SetupChanged
from estimator.run import Run
from estimator.run.checkpoints import exports
from tests.helpers import Crash, crash_at, files_in, make_rows, weights_of
from tests.run.test_faults import OPERATIONS
from tests.storage.conftest import flaky  # noqa: F401

X, Y = make_rows(120)
OWN = """
import numpy as np
from estimator import Estimator

class Line(Estimator):
    def build(self, features, context):
        return {{"w": context.rng.normal(size=2)}}
    def forward(self, variables, features, context):
        return {{"scores": {gain} * (features["a"] * variables["w"][0] + features["b"] * variables["w"][1])}}
    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2

def on_torch(**options):
    import torch
    from estimator.backends.torch import TorchEstimator

    class Net(TorchEstimator):
        def build(self, features, context):
            return torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(2, 1))
        def forward(self, net, features, context):
            return {{"scores": {gain} * net(torch.stack([features["a"], features["b"]], 1))[:, 0]}}
        loss = Line.loss

    return Net(optimizer=lambda parameters: torch.optim.Adam(parameters, {rate}), device="cpu", **options)
"""
CONFIG = """
model_dir: {folder}
run_config: {{tf_random_seed: {seed}, save_checkpoints_steps: 3, on_change: {on_change}}}
estimator: {{{model}}}
train:
  input: {{type: csv, path: rows.csv, label: y, split: [0, 0.8], batch_size: {batch_size}}}
  max_steps: {max_steps}
eval: {{input: {{type: csv, path: rows.csv, label: y, split: [0.8, 1]}}, metrics: [{metric}]}}
monitors: {monitors}
export: {{}}
"""
ADAM = "optimizer: {type: Adam, learning_rate: $rate}"
LINE = "type: '$own:Line'"
MODELS = {
    "canned": f"type: DNNRegressor, hidden_units: [$gain], dropout: 0.1, {ADAM}",
    "numpy": f"{LINE}, {ADAM}",
    "torch": "type: '$own:on_torch'",
    "trees": "type: BoostedTreesRegressor, learning_rate: $rate, subsample: 0.$gain",
    "ensemble": f"type: Ensemble, folds: 2, members: [{{type: LinearRegressor, {ADAM}}}, {{{LINE}}}]",
}
CHOICES = {"seed": [1, 2], "rate": [0.1, 0.2], "gain": [7, 8], "batch_size": [16, 24], "first_row": [0, 1]}


def experiment(folder, today, on_change="refuse"):
    """Writes a user's files as they are today, and loads them."""
    own = f"own_{today['gain']}_{today['rate'] * 10:.0f}.py"  # A process imports each file once.
    Path(own).write_text(OWN.format(**today))
    rows = np.column_stack([X[:, :2], Y])[today["first_row"] :]
    np.savetxt("rows.csv", rows, "%.4f", ",", header="a,b,y", comments="")
    monitors = "[]" if today["kind"] == "ensemble" else "[{type: ValidationMonitor, every_n_steps: 4}]"
    model = string.Template(MODELS[today["kind"]]).substitute(today, own=own)
    Path("job.yaml").write_text(
        CONFIG.format(folder=folder, on_change=on_change, model=model, monitors=monitors, **today)
    )
    return load_experiment("job.yaml")


def result(job):
    """Returns the weights, the scores and the newest export."""
    scores, (export,) = job.train_and_evaluate()
    parts = exports.read(job.export_dir).parts
    exported = {(name, key): array.tobytes() for name in parts for key, array in parts[name].arrays.items()}
    assert exports.read(job.export_dir).path == export
    return weights_of(job.estimator), dict(scores), exported


def first_day(kind):
    return {key: values[0] for key, values in CHOICES.items()} | {"kind": kind, "max_steps": 7, "metric": "mae"}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", MODELS)
def test_any_sequence_of_edits_and_kills_keeps_the_promise(tmp_path, kind, seed):
    rng = random.Random(f"{kind} {seed}")
    today = first_day(kind)
    finished = None  # What decided the weights of the last command, if it ran to its end.
    for day in range(8):
        edit = rng.choice([*CHOICES, "kind", "max_steps", "metric", None, None]) if day else None
        if edit == "max_steps":
            today[edit] += 2
        elif edit:
            values = (CHOICES | {"kind": list(MODELS), "metric": ["mae", "rmse"]})[edit]
            today[edit] = rng.choice([each for each in values if each != today[edit]])
        deciding = [today[key] for key in (*CHOICES, "kind")]
        on_change = rng.choice(["refuse", "restart", "restart"])
        job = experiment("run", today, on_change)
        if rng.random() < 0.4:
            job.train_monitors.append(crash_at(rng.randint(1, today["max_steps"])))
        before = files_in(tmp_path / "run")

        try:
            found = result(job)
        except SetupChanged:
            assert on_change == "refuse" and deciding != finished
            assert files_in(tmp_path / "run") == before
        except Crash:
            finished = None
        else:
            assert found == result(experiment(f"fresh-{day}", today)), (day, today)
            finished = deciding


def assert_either_command_ends_well(folder, copy, old, new, expected):
    """`folder` is as a kill left a restart from `old` to `new`. `copy` makes a copy of it."""
    try:
        assert result(experiment(copy(), old)) == expected["old"]
    except SetupChanged:  # The new run has begun, and the old one is safe.
        assert Run(folder).previous_runs()
    assert result(experiment(folder, new, "restart")) == expected["new"]
    (previous,) = Run(folder).previous_runs()
    for run, original in zip(previous.with_children(), Run("old").with_children(), strict=True):
        assert differences(*(result_of(each.path, {"global_step/sec"}) for each in (run, original))) == []


def old_and_new(kind):
    old = first_day(kind) | {"max_steps": 4}
    new = old | {"first_row": 1, "max_steps": 1}
    return old, new, {"old": result(experiment("old", old)), "new": result(experiment("new", new))}


def listing(folder):
    return sorted((str(path.relative_to(folder)), path.stat().st_size) for path in folder.rglob("*"))


@pytest.mark.parametrize("kind", ["canned", "ensemble"])
def test_a_restart_can_be_killed_at_each_of_its_file_operations(tmp_path, kind):
    old, new, expected = old_and_new(kind)
    shutil.copytree("old", "run")
    job = experiment("run", new, "restart")
    killed = []
    inside = threading.RLock()
    depth = []

    def watched(operation):
        def wrapped(*args, **kwargs):
            with inside:  # A kill leaves the folder just as it is, and so does a copy.
                depth.append(1)
                try:
                    if len(depth) == 1 and not (killed and listing(killed[-1]) == listing(tmp_path / "run")):
                        killed.append(shutil.copytree(tmp_path / "run", tmp_path / f"killed-{len(killed)}"))
                    return operation(*args, **kwargs)
                finally:
                    depth.pop()

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in OPERATIONS:
            patch.setattr(owner, name, watched(getattr(owner, name)))
        job.train_and_evaluate()

    if kind == "ensemble":  # Its runs are killed like any other, so the move and what follows it are enough.
        killed = list(itertools.takewhile(lambda each: not list(each.glob("0-*/*/ckpt-*01/*.json")), killed))
        killed = [each for number, each in enumerate(killed) if Run(each).unfinished_move() or not number % 6]
    assert sum(bool(Run(each).unfinished_move()) for each in killed) > 5
    for folder in killed:
        copy = lambda: shutil.copytree(folder, f"{folder}-copy")  # noqa: E731, B023
        assert_either_command_ends_well(folder, copy, old, new, expected)


def test_a_restart_in_an_object_store_can_be_killed_at_each_change(flaky):  # noqa: F811
    old, new, expected = old_and_new("numpy")
    result(experiment("flaky://bucket/run", old))
    states = []

    def keep(verb, key):
        state = {key: file.getvalue() for key, file in list(flaky.store.items()) if ".lock" not in key}
        if verb not in ("cat_file", "ls", "info") and state not in states:
            states.append(state)

    flaky.fault = keep
    result(experiment("flaky://bucket/run", new, "restart"))
    flaky.fault = lambda verb, key: None

    def put(state, name):
        for key, content in state.items():
            flaky().pipe_file(key.replace("/run/", f"/{name}/"), content)
        return f"flaky://bucket/{name}"

    assert len(states) > 30
    for number, state in enumerate(states):
        flaky.store.clear()
        folder = put(state, "run")
        if Run(folder).unfinished_move() or not number % 5:  # After the move, it is a run like any other.
            assert_either_command_ends_well(folder, functools.partial(put, state, "copy"), old, new, expected)
