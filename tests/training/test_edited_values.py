"""Whatever kind of value the user's code reads, an edit of it is refused, and what decides no weight is not."""

import sys

import pytest

from estimator.errors import SetupChanged

PRELUDE = """
import argparse, dataclasses, enum, functools, time, types
import numpy as np
from estimator import *
from monitors import *
from tests.helpers import LeastSquares, make_rows
X, Y = (each.astype("float32") for each in make_rows(300))
CONFIG, PARAMS = RunConfig(tf_random_seed=1), None
"""
FIT = "model = Model('run', CONFIG, PARAMS).fit(X, Y, max_steps=2)"
TORCH = """
import torch
from torch import nn
from estimator.backends.torch import TorchEstimator
torch.manual_seed(0)
class Model(TorchEstimator):
    def build(self, features, context):
        return adapt(net)
    def forward(self, net, features, context):
        return {"scores": net(features["x"])[:, 0]}
    def loss(self, predictions, labels):
        return criterion(predictions["scores"], labels)
def adapt(net):
    return net
net = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
criterion = nn.HuberLoss("none", delta=1.0)
"""


def scaled(definitions, factor, ending=FIT):
    """Returns a program whose model multiplies its labels by an expression."""
    return f"""{definitions}
class Model(LeastSquares):
    def transform(self, features, labels):
        features = dict(features)
        features["x"] = features["x"] + 0 * {factor}
        return features, labels * {factor}
{ending}
"""


def looping(definitions, batches):
    return f"""{definitions}
def batches():
    for x, y in {batches}:
        yield np.asarray(x["x"] if isinstance(x, dict) else x), np.asarray(y)
model = LeastSquares("run", CONFIG).fit(input_fn=batches, max_steps=2)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a program, or with `names` a further cell of one, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(source, names=None):
        if names is None:
            exec(PRELUDE, names := {"__name__": "__main__"})
        exec(source, names)
        return names

    return run


PICK = "def pick(options):\n    return options.k\n"
FIELDS = "    k: float = 0.25\n    epochs: int = 7\n"
DATACLASS = f"{PICK}@dataclasses.dataclass\nclass Options:\n{FIELDS}"
PYDANTIC = f"{PICK}import pydantic\nclass Options(pydantic.BaseModel):\n{FIELDS}"
NAMESPACE = PICK + "args = argparse.Namespace(k=0.25, epochs=7)"
SCALER = "class Scaler:\n    def fit(self, k):\n        self.k = k\n        return self\n    def __call__(self):\n"
SCALER += "        return self.k\n"
EDITED = {
    "named like an attribute": scaled("k = 0.25\nclass A:\n    def __init__(self):\n        self.k = k", "A().k"),
    "text with a link": scaled("TEXT = 'See https://example.org/a for 0.25'", "float(TEXT.split()[-1])"),
    "dict in an assignment": scaled("D = {'k': 0.25}", "D['k']"),
    "entry beside state": scaled("D = {'k': 0.25, 'n': 0}\ndef f():\n    D['n'] += 1\n    return D['k']", "f()"),
    "dataclass": scaled(DATACLASS + "options = Options(0.25 * 2)", "pick(options)"),
    "dataclass default": scaled(DATACLASS, "pick(Options())"),
    "slots": scaled(DATACLASS.replace("dataclass\n", "dataclass(slots=True)\n") + "o = Options()", "o.k"),
    "namespace": scaled(NAMESPACE, "pick(args)"),
    "getattr": scaled(NAMESPACE + "\nname = 'k'", "getattr(args, name)"),
    "limit handed on": scaled("D = {'k': 1, 'steps': 0.25}", "D['k'] * sum(dict(**D).values())"),
    "bare object": scaled(PICK + "class O: ...\no = O()\no.k = 0.25\nPARAMS = {'o': o}", "pick(self.params['o'])"),
    "pydantic": scaled(PYDANTIC + "options = Options(k=0.25)", "pick(options)"),
    "partial": scaled("f = functools.partial(np.add, 0.25)", "f(1)"),
    "large array": scaled("A = np.full(999, 0.25)", "A[0]"),
    "width": scaled("A = np.ones((2, int(0.25 * 4)))", "A.shape[1]"),
    "length": scaled("A = np.ones(int(0.25 * 4))", "len(A)"),
    "vocabulary": scaled("V = {str(i): i * 0.25 for i in range(999)}", "V[str(2)]"),
    "enum": scaled("E = enum.Enum('E', {'A': 1, 'B': 2})\nk = E.A if 0.25 < 0.5 else E.B", "k.value"),
    "list default": scaled("def f(sizes=[0.25]):\n    return sizes[0]", "f()"),
    "empty list": scaled("L = [1] * int(0.25 * 2)", "(1 + len(L))"),
    "seeded generator": scaled("rng = np.random.default_rng(int(0.25 * 4))", "rng.random()"),
    "two closures": scaled("def make(k):\n    return lambda: k\nf, g = make(1), make(0.25)", "f() * g()"),
    "own scaler": scaled(SCALER + "scaler = Scaler().fit(0.25)", "scaler()"),
    "fitted scaler": scaled(
        "from sklearn.preprocessing import StandardScaler\nS = StandardScaler().fit(X * 0.25)", "S.transform(X)[0, 0]"
    ),
    "set after construction": scaled(
        "", "getattr(self, 'k', 1)", "m = Model('run', CONFIG)\nif 0.25 > 0.5: m.k = 2\nm.fit(X, Y, max_steps=2)"
    ),
    "dataset": looping("rows = Dataset.from_arrays(X, Y * 0.25).batch(9)", "rows"),
    "sparse": looping("import scipy.sparse\nS = scipy.sparse.csr_matrix(X * 0.25)", "[(S.toarray(), Y)] * 2"),
    "loader": looping(
        "import torch.utils.data as d, torch\nL = d.DataLoader(d.TensorDataset(*map(torch.tensor, (X, Y * 0.25))), 9)",
        "L",
    ),
    "criterion": TORCH + "criterion.delta = 0.25\n" + FIT,
    "freezing": TORCH + "net[0].requires_grad_(0.25 < 0.5)\n" + FIT,
    "layer": TORCH + "net[1] = nn.LeakyReLU(0.25)\n" + FIT,
}


@pytest.mark.parametrize("kind", EDITED)
def test_an_edited_value_is_refused_and_the_same_one_is_not(run, kind):
    for library in {"torch", "sklearn", "scipy", "pydantic"}.intersection(EDITED[kind].replace(".", " ").split()):
        pytest.importorskip(library)
    run(EDITED[kind])
    run(EDITED[kind])
    with pytest.raises(SetupChanged):
        run(EDITED[kind].replace("0.25", "0.75"))


@pytest.mark.parametrize(
    "optimizer",
    [
        "optax.adam(optax.warmup_cosine_decay_schedule(0.0, 0.25, 5, 20))",
        "optax.inject_hyperparams(optax.adam)(learning_rate=0.25)",
        "optax.multi_transform({'a': optax.adam(0.25), 'b': optax.sgd(0.1)}, {'w': 'a'})",
        "optax.MultiSteps(optax.adam(0.25), 2).gradient_transformation()",
    ],
)
def test_an_edit_anywhere_in_an_optax_optimizer_is_refused(run, optimizer):
    pytest.importorskip("optax")
    source = f"""
import optax
from estimator.backends.jax import JaxEstimator
class Model(JaxEstimator):
    def build(self, features, context):
        return {{"w": np.ones(3, "float32")}}
    def forward(self, variables, features, context):
        return {{"scores": features["x"] @ variables["w"]}}
    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2
Model("run", CONFIG, optimizer={optimizer}).fit(X, Y, max_steps=1)
"""
    run(source)
    run(source)
    with pytest.raises(SetupChanged, match="optimizer"):
        run(source.replace("0.25", "0.75"))


def test_a_module_that_is_imported_only_in_training_counts(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lazy_scale.py").write_text("from lazy_inner import K\n")
    (tmp_path / "lazy_inner.py").write_text("K = 2\n")
    source = scaled("def k():\n    from lazy_scale import K\n    return K", "k()")
    run(source)
    run(source)

    del sys.modules["lazy_scale"], sys.modules["lazy_inner"]
    (tmp_path / "lazy_inner.py").write_text("K = 3\n")
    with pytest.raises(SetupChanged, match="module lazy_inner"):
        run(source)


KEYWORDS = scaled("def f(a, b):\n    total = a - b\n    return total\nK = 3", "f(a=K, b=1)")
NO_EDITS = {
    "class": (scaled("class CFG:\n    k = 1\n    other = 7", "CFG.k"), "7", "8"),
    "dataclass": (scaled(DATACLASS + "options = Options()", "pick(options)"), "7", "8"),
    "namespace": (scaled(NAMESPACE, "pick(args)"), "7", "8"),
    "params": (scaled(NAMESPACE + "\nPARAMS = vars(args)", "self.params['k']"), "7", "8"),
    "output": (scaled("PARAMS = {'k': 1, 'out_dir': 'first'}", "self.params.get('k')"), "first", "second"),
    "get": (scaled("D = {'k': 1, 'other': 7}", "D.get('k')"), "7", "8"),
    "keywords": (KEYWORDS, "a=K, b=1", "b=1, a=K"),
    "local": (KEYWORDS, "total", "difference"),
    "new method": (scaled("", "1"), "(LeastSquares):", "(LeastSquares):\n    def plot(self): ..."),
    "uncalled method": (scaled("", "1", f"    def plot(self): return 7\n{FIT}"), "7", "8"),
    "width of data": (scaled("D = np.full((7, 3), 7)", "D.shape[1]"), "7", "8"),
    "length of data": (scaled("D = np.full(3, 7)", "len(D)"), "7", "8"),
    "printed": (scaled("NAME = 'first'\ndef f():\n    print(NAME)\n    return 1", "f()"), "first", "second"),
    "clock": (scaled("START = time.time()\ndef age(now):\n    return now - START", "bool(age(1))"), "", ""),
    "unseeded generator": (scaled("rng = np.random.default_rng()", "rng.random()"), "", ""),
}


@pytest.mark.parametrize("kind", NO_EDITS)
def test_what_decides_no_weight_is_no_edit(run, kind):
    source, old, new = NO_EDITS[kind]
    run(source)
    assert run(source.replace(old, new).replace("max_steps=2", "max_steps=3"))["model"].outcome.steps_run == 1


@pytest.mark.parametrize(
    ("old", "new"), [("a=K, b=1", "b=K, a=1"), ("a - b", "b - a"), ("def f(a, b)", "def f(b, a)")], ids=str
)
def test_swapped_names_are_an_edit(run, old, new):
    run(KEYWORDS)
    with pytest.raises(SetupChanged):
        run(KEYWORDS.replace(old, new))


def test_what_training_changes_by_another_name_is_no_edit_but_a_later_change_is(run):
    names = run(scaled("STATS = {'n': 0}\ndef count(stats):\n    stats['n'] += 1\n    return 1", "count(STATS)"))
    for max_steps in (3, 4):
        assert run(FIT.replace("2", str(max_steps)), names)["model"].outcome.steps_run == 1
    with pytest.raises(SetupChanged, match=r"STATS.n: 0 -> -1"):
        run(f"STATS['n'] = -1\n{FIT}", names)


@pytest.mark.parametrize("kind", ["list", "Cell"])
def test_what_training_changed_in_an_object_that_is_gone_says_nothing_of_a_new_one(run, kind):
    definitions = """
import gc
class Cell(list):
    pass
def mark(cells):
    for cell in cells:
        cell[0] = 1
    return 1
"""
    cells = f"CELLS = [{kind}([1]) for _ in range(40)]"
    names = run(scaled(definitions + cells.replace("[1]", "[0]"), "mark(CELLS)"))
    fit = FIT.replace("'run'", "'other'")
    run(f"del CELLS, model\ngc.collect()\n{cells}\n{fit}", names)  # Some of them get the addresses of the old ones.

    assert run(f"{cells}\n{fit}", names)["model"].outcome.steps_run == 0


def test_a_module_may_be_adapted_by_build_but_not_in_a_later_cell(run):
    pytest.importorskip("torch")
    source = TORCH.replace("    return net\nnet", "    net[1] = nn.Tanh()\n    return net\nnet")
    run(source + FIT)
    names = run(source + "Model('run', CONFIG).evaluate(X, Y)")
    for max_steps in (3, 4):
        assert run(FIT.replace("2", str(max_steps)), names)["model"].outcome.steps_run == 1
    with pytest.raises(SetupChanged, match="the layers of net"):
        run(f"net.append(nn.ReLU())\n{FIT}", names)


def test_the_dataset_of_an_earlier_epoch_is_not_kept(run):
    pytest.importorskip("torch")
    source = """
import gc, weakref, torch.utils.data
made, alive = weakref.WeakSet(), []
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return X[:4], Y[:4]
def loader():
    made.add(rows := Rows())
    return torch.utils.data.DataLoader(rows, None, collate_fn=tuple)
class Count(BaseMonitor):
    def end(self, session=None):
        super().end(session)
        gc.collect()
        alive.append(len(made))
LeastSquares("run", CONFIG).fit(input_fn=loader, num_epochs=4, monitors=[Count()])
"""
    assert run(source)["alive"][0] <= 1
