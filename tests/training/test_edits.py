"""After an edit, a rerun refuses and touches no file, or gives the result that was asked for.

Most tests run a notebook's cell: its source is executed anew each time, so no class or function is the same object.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import estimator
from estimator import (
    BoostedTreesClassifier,
    Dataset,
    Ensemble,
    Experiment,
    LinearRegressor,
    RunConfig,
    load_export,
    optimizers,
)
from estimator.errors import ConfigError, SetupChanged
from monitors import BaseMonitor, ValidationMonitor
from tests.helpers import CONTINUE, LeastSquares, files_in, make_rows, weights_of

X, Y = make_rows()
SEEDED = RunConfig(tf_random_seed=1)
RESTART = SEEDED.replace(on_change="restart")

IMPORTS = """
import functools, pathlib
import numpy as np
from estimator import *
from monitors import *
from tests.helpers import LeastSquares, make_rows
X, Y = (each.astype("float32") for each in make_rows(300))
"""
NUMPY = """
class Model(LeastSquares):
    def __init__(self, *arguments, table, words, **options):
        super().__init__(*arguments, **options)
        self.shift = table.mean() + len(pathlib.Path(words).read_text())
    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"] + self.shift}
def scale(features, labels, by):
    return features, by * labels
model = Model(folder, config, table=np.full(999, 0.5), words=here / "a.txt", optimizer=optimizers.Adam(0.1))
rows = Dataset.from_arrays(X, Y).shuffle(seed=4).repeat().batch(8).map(functools.partial(scale, by=2))
model.fit(input_fn=rows, max_steps=3)
"""
GENERATOR = """
class Batches:
    def __init__(self, y):
        self.y, self.calls = y, 0
    def read(self, size):
        self.calls += 1
        shift = len((PATH).read_text())
        for start in range(0, 300, size):
            yield X[start : start + size], self.y[start : start + size] + shift
PATH = here / "a.txt"
model = LeastSquares(folder, config).fit(input_fn=functools.partial(Batches(+Y).read, size=10), max_steps=3)
"""
RECORDS = """
def parse(line):
    return {"x": np.float32([len(line)])}, np.float32(1)
rows = read_batch_examples(str(here / "a.txt"), 1, TextLineReader, parse_fn=parse)
model = LeastSquares(folder, config).fit(input_fn=rows, max_steps=3)
"""
EXAMPLES = """
with TFRecordWriter(here / "r.tfrecord") as writer:
    for a, b, c in X[:9].tolist():
        writer.write({"a": a, "b": b, "c": c})
features = {name: FixedLenFeature([], "float32") for name in "ab"}
rows = read_batch_features(str(here / "r.tfrecord"), 4, features, TFRecordReader, label="a", parse_fn=lambda r: r)
model = LinearRegressor(model_dir=folder, config=config).fit(input_fn=rows, max_steps=3)
"""
TORCH = """
import torch
from estimator.backends.torch import TorchEstimator
class Rows(torch.utils.data.Dataset):
    def __init__(self, y):
        self.x, self.y = torch.tensor(X), torch.tensor(y)
    def __len__(self):
        return len(self.y)
    def __getitem__(self, index):
        return self.x[index], self.y[index]
def collate(rows):
    x, y = map(torch.stack, zip(*rows))
    return x, y + 1
class Model(TorchEstimator):
    def build(self, features, context):
        return self.params["net"]
    def forward(self, net, features, context):
        return {"scores": net(features["x"])[:, 0]}
    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
adam = torch.optim.Adam([{"params": net[0].parameters(), "lr": 0.02}, {"params": net[2].parameters()}], lr=0.1)
rows = torch.utils.data.Subset(Rows(+Y), range(200))
loader = torch.utils.data.DataLoader(rows, 8, True, collate_fn=collate, generator=torch.Generator().manual_seed(5))
model = Model(folder, config, {"net": net}, optimizer=adam, device="cpu").fit(loader, max_steps=3)
"""
JAX = """
import optax
from estimator.backends.jax import JaxEstimator
class Model(JaxEstimator):
    def build(self, features, context):
        return {"w": np.ones(3, "float32")}
    def forward(self, variables, features, context):
        return {"scores": features["x"] @ variables["w"]}
    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2
model = Model(folder, config, optimizer=optax.adam(0.1)).fit(X, Y, max_steps=3)
"""
TREES = "model = BoostedTreesRegressor(subsample=0.8, model_dir=folder, config=config).fit(X, Y, max_steps=3)"
ENSEMBLE = """
members = [LinearRegressor(optimizer=optimizers.SGD(1e-9)), LinearRegressor(optimizer=optimizers.SGD(0.1))]
members += [DNNRegressor([2], config=RunConfig(tf_random_seed=7))]
model = Ensemble(members[:], folds=2, model_dir=folder, config=config).fit(X, Y, batch_size=50, max_steps=3)
"""
WARM = """
for seed in (1, 2):
    LeastSquares(here / f"source-{seed}", RunConfig(tf_random_seed=seed)).fit(X, Y, max_steps=1)
model = LeastSquares(folder, config, warm_start_from=here / "source-1").fit(X, Y, max_steps=3)
"""
CELLS = {"numpy": NUMPY, "generator": GENERATOR, "records": RECORDS, "examples": EXAMPLES, "torch": TORCH, "jax": JAX}
CELLS |= {"trees": TREES, "ensemble": ENSEMBLE, "warm": WARM}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a cell, and returns its `model`. Its folder `here` has two files."""
    monkeypatch.chdir(tmp_path)
    Path("here").mkdir()
    Path("here/a.txt").write_text("one\ntwo\n")
    Path("here/b.txt").write_text("one\nthree\n")

    def run(cell, folder="run", config=SEEDED, here="here"):
        names = {"__name__": "__main__", "folder": folder, "config": config, "here": tmp_path / here}
        exec(IMPORTS + cell, names)
        return names["model"]

    return run


def results(model):
    """An Ensemble's own variables are only its members' shares."""
    return weights_of(model), getattr(model, "cross_validation", None)


@pytest.mark.parametrize(
    ("kind", "old", "new", "line"),
    [
        ("numpy", "Adam(0.1)", "Adam(0.2)", "optimizer.learning_rate: 0.1 -> 0.2"),
        ("numpy", "+ self.shift", "- self.shift", "The model's code changed in Model.forward"),
        ("numpy", "999, 0.5", "999, 0.6", r"table: an array \(#\w+\) -> an array \(#\w+\)"),
        ("numpy", "a.txt", "b.txt", "words: a file of 8 bytes .* -> a file of 10 bytes"),
        ("numpy", "by * labels", "-by * labels", "The input's code changed in map.0"),
        ("numpy", "by=2", "by=3", "map.0.by: 2 -> 3"),
        ("numpy", "seed=4", "seed=5", "seed: 4 -> 5"),
        ("numpy", "(X, Y)", "(X[1:], Y[1:])", "The training data changed: arrays, 300 rows .* -> arrays, 299 rows"),
        ("generator", "+Y", "-Y", "The input's code changed in .*y"),
        ("generator", "+Y", "Y[::-1]", "The input's code changed in .*y"),
        ("generator", "size=10", "size=20", "size: 10 -> 20"),
        ("generator", "+ shift", "- shift", "The input's code changed in"),
        ("generator", "a.txt", "b.txt", "PATH: a file of 8 bytes"),
        ("records", "float32(1)", "float32(2)", "The input's code changed in parse_fn"),
        ("examples", 'label="a"', 'label="b"', "label: a -> b"),
        ("examples", 'in "ab"', 'in "abc"', r"features.c: \(not set\) -> FixedLenFeature"),
        ("examples", "r: r)", "r: bytes(r))", "The input's code changed in parse_fn"),
        ("torch", "y + 1", "y + 2", "The input's code changed in collate_fn"),
        ("torch", "+Y", "-Y", "The input's code changed in dataset.*y"),
        ("torch", "self.x[index],", "-self.x[index],", "The input's code changed in Rows.__getitem__"),
        ("torch", "manual_seed(5)", "manual_seed(6)", "generator: 5 -> 6"),
        (
            "torch",
            "True, collate",
            "True, num_workers=1, persistent_workers=True, drop_last=True, collate",
            "drop_last",
        ),
        ("torch", "ReLU", "Tanh", "The model's code changed in the layers of params.net"),
        ("torch", "0.02", "0.03", "optimizer.param_groups.0.lr: 0.02 -> 0.03"),
        ("jax", "adam(0.1)", "adam(0.2)", "optimizer.learning_rate: 0.1 -> 0.2"),
        ("jax", "** 2", "** 4", "The model's code changed in Model.loss"),
        ("trees", "0.8", "0.5", "subsample: 0.8 -> 0.5"),
        ("trees", "BoostedTreesRegressor(subsample=0.8", "Ensemble([LinearRegressor()], folds=2", "type: Boo.* -> Ens"),
        ("ensemble", "members[:]", "members[1:]", r"members: \[.*\] -> \[LinearRegressor, DNNRegressor\]"),
        ("ensemble", "members[:]", "[members[1], members[0], members[2]]", "members.0.optimizer.learning_rate: 1e-09"),
        ("ensemble", "members[:]", "[*members, LinearRegressor()]", r"DNNRegressor, LinearRegressor\]"),
        ("ensemble", "seed=7", "seed=8", "members.2.tf_random_seed: 7 -> 8"),
        ("ensemble", "X, Y", "X, -Y", "The training data changed"),
        ("ensemble", "folds=2", "folds=3", "folds: 2 -> 3"),
        ("ensemble", "Ensemble(members[:], folds=2,", "LinearRegressor(", "type: Ensemble -> LinearRegressor"),
        ("warm", "source-1", "source-2", r"warm_start_from: weights #\w+ -> weights #\w+"),
        ("warm", "max_steps=1", "max_steps=2", r"warm_start_from: weights #\w+ -> weights #\w+"),
    ],
    ids=lambda value: value[:24],
)
def test_an_edit_is_refused_and_a_restart_equals_a_fresh_run(run, tmp_path, kind, old, new, line):
    edited = CELLS[kind].replace(old, new)
    run(CELLS[kind])
    before = files_in(tmp_path / "run")

    with pytest.raises(SetupChanged, match=line):
        run(edited)
    assert files_in(tmp_path / "run") == before

    assert results(run(edited, config=RESTART)) == results(run(edited, "fresh"))
    moved = {
        path.relative_to(tmp_path / "run/previous/1"): file
        for path, file in files_in(tmp_path / "run/previous").items()
    }
    assert moved == {path.relative_to(tmp_path / "run"): file for path, file in before.items()}


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("config", [SEEDED, RESTART], ids=["refuse", "restart"])
def test_a_cell_run_again_with_comments_and_moved_files_goes_on(run, tmp_path, kind, config):
    run(CELLS[kind])
    before = files_in(tmp_path / "run")
    assert run(CELLS[kind], config=config).outcome.steps_run == 0
    assert files_in(tmp_path / "run") == before

    shutil.move("run", "moved")
    shutil.move("here", "there")
    longer = "# A note.\n" + CELLS[kind].replace(":\n", ":  # Another.\n\n").replace("max_steps=3", "max_steps=5")
    resumed = run(longer, "moved", config, "there")

    assert resumed.outcome.steps_run == resumed.outcome.step * 2 / 5
    assert results(resumed) == results(run(longer, "fresh", here="there"))


def test_the_message_lists_every_change_and_both_ways_out(tmp_path):
    LeastSquares(tmp_path, SEEDED, optimizer=optimizers.SGD(0.1)).fit(X, Y, batch_size=8, max_steps=2)
    with pytest.raises(SetupChanged) as refusal:
        LeastSquares(tmp_path, RunConfig(tf_random_seed=2), optimizer=optimizers.SGD(0.2)).fit(X, Y, max_steps=2)

    assert str(refusal.value).splitlines() == [
        f"This is not the run that is in {tmp_path}:",
        "  Changed in RunConfig: tf_random_seed: 1 -> 2",
        "  Changed in the model: optimizer.learning_rate: 0.1 -> 0.2",
        "  Changed in the input: batch_size: 8 -> 40",
        'To train from the start, give RunConfig(on_change="restart"), or --on-change restart to the command. '
        "The old run then moves to the subfolder `previous`.",
        'To go on from its weights, if they still fit, give RunConfig(on_change="continue"), '
        "or --on-change continue to the command.",
    ]


# What is no edit.


def test_what_training_changes_is_no_edit_for_the_same_object_or_a_new_one(run):
    cell = """
LEVELS, ORDER = {"noise": 0.0}, np.arange(300)
class Model(LeastSquares):
    def __init__(self, *arguments, heat, gain):
        super().__init__(*arguments)
        self.heat, self.gain = heat, gain
    def transform(self, features, labels):
        self.heat *= 0.9
        return features, labels * self.gain
class Curriculum(BaseMonitor):
    def step_end(self, step, output):
        super().step_end(step, output)
        self.estimator.gain = self.estimator.params["last"] = step
        LEVELS["noise"] += 1
def batches():
    np.random.shuffle(ORDER)
    for row in ORDER:
        yield X[row : row + 1], Y[row : row + 1] + LEVELS["noise"]
model = Model(folder, config, heat=1.0, gain=1)
for max_steps in (2, 4):
    model.fit(input_fn=batches, max_steps=max_steps, monitors=[Curriculum()]).evaluate(X, Y)
"""
    run(cell)
    assert run(cell.replace("(2, 4)", "(6, 8)")).outcome.step == 8


@pytest.mark.parametrize(
    "kind", ["dict", "types.SimpleNamespace", "dataclasses.make_dataclass('Options', ['size', 'steps'])"]
)
def test_of_a_programs_options_only_those_count_that_its_input_reads(run, kind):
    cell = f"""
import dataclasses, types
OPTIONS = {kind}(size=4, steps=2)
def cut(options):
    return ((X[start : start + options.size], Y[start : start + options.size]) for start in range(99))
def batches():
    return cut({'types.SimpleNamespace(size=OPTIONS["size"])' if kind == "dict" else "OPTIONS"})
model = LeastSquares(folder, config).fit(input_fn=batches, max_steps=2)
"""
    run(cell)
    assert run(cell.replace("steps=2", "steps=5")).outcome.steps_run == 3
    with pytest.raises(SetupChanged, match=r"OPTIONS.size.?: 4 -> 8"):
        run(cell.replace("size=4", "size=8"))


def test_an_edit_that_continues_keeps_the_best_score(tmp_path):
    class Scored(LeastSquares):
        def __init__(self, lr):
            super().__init__(tmp_path, CONTINUE.replace(tf_random_seed=0), optimizer=optimizers.SGD(lr))
            self.lr = lr

        def default_metrics(self):
            return ["mae"] if self.lr else []

    for rate, max_steps in ((0.1, 4), (1.5, 8)):
        validator = ValidationMonitor(X, Y, every_n_steps=2, early_stopping_metric="mae")
        Scored(rate).fit(X, Y, max_steps=max_steps, monitors=[validator])

    assert validator.best_step == 4


def test_an_argument_that_only_says_where_or_how_to_run_is_no_edit(tmp_path, monkeypatch):
    class Model(LeastSquares):
        def __init__(self, folder, **settings):
            super().__init__(folder, RunConfig(**settings))

    monkeypatch.chdir(tmp_path)
    Model("run", keep_checkpoint_max=2).fit(X, Y, max_steps=2)
    shutil.move("run", "moved")

    assert Model("moved", save_checkpoints_steps=1).fit(X, Y, max_steps=4).outcome.steps_run == 2


@pytest.mark.parametrize("is_there", [False, True], ids=["new", "existing"])
@pytest.mark.parametrize("name", ["notes", "log_file"])
def test_a_file_that_the_run_writes_is_no_input(tmp_path, name, is_there):
    class Noting(LeastSquares):
        def transform(self, features, labels):
            with open(self.params[name], "a") as file:
                file.write("a batch\n")
            return features, labels

    if is_there:
        (tmp_path / "n.txt").write_text("from another day\n")
    for max_steps in (2, 4, 6):
        model = Noting(tmp_path / "run", params={name: tmp_path / "n.txt"}).fit(X, Y, max_steps=max_steps)
        assert model.outcome.steps_run == 2
        load_export(model.export(tmp_path / "export"), model=model).predict(X)


@pytest.mark.parametrize("spell", [Path.resolve, str], ids=["absolute", "relative"])
def test_a_file_among_the_arguments_may_move_but_not_change(tmp_path, monkeypatch, spell):
    def make(name):
        return LeastSquares("run", params={"vocabulary": spell(Path(name))})

    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("cat\ndog\n")
    export = make("a.txt").fit(X, Y, max_steps=2).export("export")
    Path("a.txt").rename("b.txt")
    assert make("b.txt").fit(X, Y, max_steps=4).outcome.steps_run == 2

    Path("b.txt").write_text("dog\ncat\n")
    for use in (lambda m: m.fit(X, Y, max_steps=4), lambda m: m.evaluate(X, Y), lambda m: load_export(export, model=m)):
        with pytest.raises(SetupChanged, match=r"params.vocabulary: a file of 8 bytes"):
            use(make("b.txt"))


def test_a_saved_models_folder_is_known_by_its_weights(tmp_path):
    def fit(name):
        return LeastSquares(tmp_path / "run", params={"base": tmp_path / name}).fit(X, Y, max_steps=2)

    for name, weights in {"a": "1", "copy": "1", "other": "2"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(weights)
        (tmp_path / name / "README.md").write_text(name)
    fit("a")
    fit("copy")
    with pytest.raises(SetupChanged, match=r"params.base.model.safetensors"):
        fit("other")


def test_a_warm_starts_source_may_move_or_go_but_another_cannot_take_effect(tmp_path):
    def fit(source, max_steps, config=SEEDED):
        return LeastSquares(tmp_path / "run", config, warm_start_from=tmp_path / source).fit(X, Y, max_steps=max_steps)

    for name in ("a", "other"):
        LeastSquares(tmp_path / name).fit(X, Y, max_steps=1)
    fit("a", 2)
    (tmp_path / "a").rename(tmp_path / "b")
    assert fit("b", 4).outcome.steps_run == 2
    shutil.rmtree(tmp_path / "b")
    assert fit("b", 6).outcome.steps_run == 2
    for config in (SEEDED, CONTINUE):
        with pytest.raises(SetupChanged, match=r"cannot go on.*\n.*warm_start_from.*\n.*restart.*\nOr undo"):
            fit("other", 8, config)


def test_an_upgrade_that_brings_new_arguments_is_only_a_notice(tmp_path, monkeypatch, caplog):
    class Rule(optimizers.SGD):
        pass

    def fit(max_steps, **params):
        return LeastSquares(tmp_path, params=params, optimizer=Rule(0.1)).fit(X, Y, max_steps=max_steps)

    fit(2)
    monkeypatch.setattr(estimator, "__version__", "99")
    fields = {name: field for name, field in Rule.__dataclass_fields__.items() if name != "nesterov"}
    monkeypatch.setattr(Rule, "__dataclass_fields__", fields)

    with pytest.raises(SetupChanged, match=r"params.width"):
        fit(4, width=3)
    assert fit(4).outcome.steps_run == 2
    assert "The version of estimator changed" in caplog.text


def test_the_recorded_number_of_threads_is_adopted_unless_num_cores_is_given(tmp_path, monkeypatch, caplog):
    threadpoolctl = pytest.importorskip("threadpoolctl")
    seen = []

    class Threads(BaseMonitor):
        def step_end(self, step, output):
            super().step_end(step, output)
            seen.append(self.estimator.graph.thread_count())

    def fit(max_steps, **settings):
        LeastSquares(tmp_path, RunConfig(**settings)).fit(X, Y, max_steps=max_steps, monitors=[Threads()])

    fit(1, num_cores=1)
    with threadpoolctl.threadpool_limits(2):
        fit(2)
        assert "threads" not in caplog.text
        fit(3, num_cores=2)
    assert seen == [1, 1, 2]
    assert "The number of threads changed: 1 -> 2" in caplog.text


@pytest.mark.parametrize("on_change", ["refuse", "restart", "continue"])
def test_steps_and_partial_fit_take_new_data_but_no_other_edit(tmp_path, on_change):
    config = SEEDED.replace(on_change=on_change)
    model = LeastSquares(tmp_path, config).fit(X, Y, max_steps=2)
    model.partial_fit(X[:5], -Y[:5])
    LeastSquares(tmp_path, config).fit(input_fn=lambda: iter([(X, Y)] * 2), steps=2)
    assert LeastSquares(tmp_path, config).fit(X[5:], Y[5:], batch_size=3, steps=2).outcome.step == 7

    edited = LeastSquares(tmp_path, config, gradient_clip_norm=1)
    if on_change == "refuse":
        with pytest.raises(SetupChanged, match="gradient_clip_norm"):
            edited.partial_fit(X, Y)
    else:
        assert edited.partial_fit(X, Y).outcome.step == {"restart": 1, "continue": 8}[on_change]


# Restarting.


def test_one_object_in_a_loop_over_folds_is_refused_or_with_restart_scores_honestly():
    x = np.random.default_rng(0).normal(size=(600, 6))
    y = np.random.default_rng(1).integers(2, size=600)

    def scores(model):
        folds = [np.arange(600) % 3 == fold for fold in range(3)]
        return [model().fit(x[~held], y[~held], max_steps=30).evaluate(x[held], y[held])["auc"] for held in folds]

    refusing = BoostedTreesClassifier()
    with pytest.raises(SetupChanged, match="The training data changed"):
        scores(lambda: refusing)
    restarting = BoostedTreesClassifier(config=RESTART)
    assert scores(lambda: restarting) == scores(lambda: BoostedTreesClassifier(config=SEEDED))


def test_a_trained_module_from_outside_build_cannot_restart_or_serve_another_fit(run, tmp_path):
    model = run(TORCH)
    before = files_in(tmp_path / "run")

    with pytest.raises(ConfigError, match=r"made outside it.*cannot start afresh"):
        type(model)("run", RESTART, model.params, device="cpu").fit(X, Y, max_steps=3)
    assert files_in(tmp_path / "run") == before


def test_each_fit_of_skcompat_is_a_fresh_run_whatever_its_folder_holds(tmp_path):
    wrapped = estimator.SKCompat(LinearRegressor(model_dir=tmp_path, config=SEEDED), max_steps=5)
    wrapped.fit(X, Y).set_params(estimator__optimizer=optimizers.SGD(0.3)).fit(X, -Y)

    fresh = estimator.SKCompat(LinearRegressor(config=SEEDED, optimizer=optimizers.SGD(0.3)), max_steps=5)
    np.testing.assert_array_equal(wrapped.predict(X), fresh.fit(X, -Y).predict(X))


def test_a_restart_leaves_the_users_files_whatever_they_are_called(tmp_path):
    for name in ("eval_data/rows.csv", "01-notes/a.md", "resolved.yaml"):
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).write_text("mine")
    mine = files_in(tmp_path / "run" / "eval_data") | files_in(tmp_path / "run" / "01-notes")
    for y in (Y, -Y):
        LeastSquares(tmp_path / "run", RESTART).fit(X, y, max_steps=2).evaluate(X, y, name="v1.2")

    assert mine.items() <= files_in(tmp_path / "run").items()
    assert (tmp_path / "run/resolved.yaml").read_text() == "mine"
    assert (tmp_path / "run/previous/1/eval_v1.2").exists()


def test_a_restart_that_is_itself_refused_leaves_the_old_run(tmp_path):
    LinearRegressor(model_dir=tmp_path).fit(X, Y, max_steps=2)
    before = files_in(tmp_path)

    with pytest.raises(estimator.errors.DataError):
        LinearRegressor(["absent"], model_dir=tmp_path, config=RESTART).fit(X, Y, max_steps=2)
    assert files_in(tmp_path) == before


def test_a_restart_with_the_same_weights_exports_the_edited_model(tmp_path):
    def make(scale):
        return LeastSquares(tmp_path / "run", RESTART, {"scale": scale})

    for scale in (1, 2):
        export = make(scale).fit(X, Y, max_steps=2).export(tmp_path / "export")

    assert load_export(export, model=make(2)).path.name == "v000002"


# Continuing.


@pytest.mark.parametrize("limit", [{"max_steps": 4}, {"num_epochs": 4}], ids=str)
def test_a_new_column_cannot_take_effect_and_is_refused(tmp_path, limit):
    LinearRegressor(model_dir=tmp_path).fit({"a": X[:, 0]}, Y, max_steps=2)
    before = files_in(tmp_path)

    with pytest.raises(SetupChanged, match="a new column, 'b'"):
        LinearRegressor(model_dir=tmp_path, config=CONTINUE).fit({"a": X[:, 0], "b": X[:, 1]}, Y, **limit)
    assert files_in(tmp_path) == before


def test_an_ensemble_continues_only_with_an_added_member_or_more_patience(tmp_path):
    def fit(members, folder="run", y=Y, **options):
        patterns = [LinearRegressor(optimizer=optimizers.SGD(rate)) for rate in members]
        config = SEEDED.replace(on_change="refuse" if options else "continue")
        return Ensemble(patterns, folds=2, model_dir=tmp_path / folder, config=config, **options).fit(X, y, max_steps=4)

    fit([0.1])
    assert results(fit([0.1, 0.2])) == results(fit([0.1, 0.2], "fresh"))
    assert fit([0.1, 0.2], patience=20).outcome.steps_run == 0
    before = files_in(tmp_path)
    for edit in ({"members": [0.2]}, {"members": [0.1, 0.2], "y": -Y}):
        with pytest.raises(SetupChanged, match="cannot go on"):
            fit(**edit)
    with pytest.raises(SetupChanged, match="type: Ensemble -> LinearRegressor"):
        LinearRegressor(model_dir=tmp_path / "run", config=CONTINUE).fit(X, Y, max_steps=2)
    assert files_in(tmp_path) == before


# What only scores the weights.


def test_a_rerun_reports_a_metric_as_its_code_is_now(tmp_path):
    def experiment(metric):
        rows = Dataset.from_arrays(X, Y).batch(20)
        model = LinearRegressor(model_dir=tmp_path, config=SEEDED)
        validator = ValidationMonitor(
            X, Y, metrics={"error": metric}, early_stopping_metric="error", early_stopping_metric_minimize=True
        )
        return Experiment(model, rows.repeat(), rows, {"error": metric}, 5, train_monitors=[validator])

    experiment(lambda predictions, labels: predictions["scores"] - labels).train_and_evaluate()
    rerun = experiment(lambda predictions, labels: abs(predictions["scores"] - labels))
    reported, _ = rerun.train_and_evaluate()

    expected = np.abs(np.array(list(rerun.estimator.predict_scores(X))) - Y).mean()
    assert [reported["error"], rerun.train_monitors[0].best_value] == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    "form", [np.int64, lambda step: {step}, lambda step: np.array([step])], ids=["int", "set", "array"]
)
def test_a_custom_stop_is_lifted_when_its_argument_changes(tmp_path, form):
    class StopAt(BaseMonitor):
        def __init__(self, steps):
            self.steps = steps

        def step_end(self, step, output):
            super().step_end(step, output)
            return step in self.steps if isinstance(self.steps, set) else bool(np.any(step == self.steps))

    def last_step(step):
        return LeastSquares(tmp_path).fit(X, Y, max_steps=50, monitors=[StopAt(form(step))]).outcome.step

    assert [last_step(3), last_step(6)] == [3, 6]
