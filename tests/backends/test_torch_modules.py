"""Any module whose state_dict torch can load is trained, resumed, evaluated, exported and warm-started from."""

from functools import partial

import numpy as np
import pytest

from estimator import load_export
from estimator.errors import ConfigError
from monitors import NanLoss, ValidationMonitor
from tests.backends.test_torch import ROWS, Net, X, Y, assert_resumes_exactly, nn, torch
from tests.helpers import CONTINUE, weights_of


class Mixing(nn.Linear):
    def __init__(self, layout=torch.sparse_coo):
        super().__init__(3, 1)
        self.register_buffer("links", torch.rand(3, 3).triu().to_sparse(layout=layout))

    def forward(self, x):
        return super().forward((self.links @ x.T).T)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.seen = {"sums": [], "kinds": set()}

    def forward(self, x):
        if self.training:
            self.seen["sums"].append(x.sum())
            self.seen["kinds"].add(x.dtype)
        return super().forward(x) + len(self.seen["sums"]) / 10

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Growing(nn.Linear):
    def __init__(self, size=1):
        super().__init__(3, 1)
        self.register_buffer("bank", torch.zeros(size))

    def forward(self, x):
        if self.training:
            self.bank = torch.cat([self.bank, x[0, :1]])
        return super().forward(x) + self.bank.mean()


class GrowingWithHook(Growing):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.bank = torch.empty_like(state[prefix + "bank"])
        super()._load_from_state_dict(state, prefix, *rest)


class OddTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 1, dtype=torch.cfloat))
        self.register_buffer("codes", torch.rand(3).to(torch.float8_e4m3fn))

    def forward(self, x):
        return ((x * self.codes.float()).cfloat() @ self.weight).abs()


def quantization_aware():
    observer = torch.ao.quantization.MovingAveragePerChannelMinMaxObserver
    return nn.Sequential(nn.Linear(3, 4), torch.ao.quantization.FakeQuantize(observer, ch_axis=1), nn.Linear(4, 1))


MODULES = {
    "coo": Mixing,
    "csr": partial(Mixing, torch.sparse_csr),
    "extra state": Counting,
    "growing": Growing,
    "load hook": GrowingWithHook,
    "complex and float8": OddTypes,
    "observers": quantization_aware,
}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:Sparse invariant")


def scores(model):
    return [row["scores"] for row in model.predict(X)]


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_a_modules_whole_state_reaches_every_use(tmp_path, make):
    assert_resumes_exactly(tmp_path, partial(Net, make=make), stops=(3,))
    torch.manual_seed(0)
    kept = make()
    model = Net(tmp_path / "kept", lambda: kept).fit(**ROWS, max_steps=2)
    model.fit(**ROWS, max_steps=5)
    fresh = Net(tmp_path / "kept", make)
    export = load_export(fresh.export(tmp_path / "export"), model=fresh)
    warm = Net(tmp_path / "warm", make, warm_start_from=tmp_path / "kept")

    assert scores(model) == scores(fresh) == scores(export) == scores(warm)
    kept.eval().apply(torch.ao.quantization.disable_observer)
    assert scores(fresh) == kept(torch.tensor(X).float())[:, 0].tolist()


def test_validation_does_not_move_the_ranges_of_quantization(tmp_path):
    monitors = [ValidationMonitor(10 * X, Y, every_n_steps=1)]
    validated = Net(tmp_path / "a", quantization_aware).fit(**ROWS, max_steps=4, monitors=monitors)

    assert weights_of(validated) == weights_of(Net(tmp_path / "b", quantization_aware).fit(**ROWS, max_steps=4))


@pytest.mark.parametrize(("make", "name"), [(Mixing, "links"), (Growing, "bank"), (OddTypes, "weight")])
def test_a_variable_is_read_as_an_ordinary_array(tmp_path, make, name):
    module = make()
    model = Net(tmp_path, lambda: module).fit(**ROWS, max_steps=3)

    np.testing.assert_array_equal(model.get_variable_value(name), module.state_dict()[name].to_dense())


def test_a_skipped_update_leaves_extra_state_and_shapes_alone(tmp_path):
    module = nn.Sequential(Growing(), nn.Linear(1, 3), Counting())
    batches = [(X, Y), (X, Y * np.nan), (X, Y)]
    Net(tmp_path, lambda: module).fit(input_fn=lambda: batches, monitors=[NanLoss(max_skips=1)])

    assert (len(module[0].bank), len(module[2].seen["sums"])) == (3, 2)


def test_a_buffer_that_the_user_has_resized_is_refused(tmp_path):
    def make(size):
        (module := nn.Linear(3, 1)).register_buffer("table", torch.zeros(size))
        return module

    Net(tmp_path, partial(make, 2)).fit(**ROWS, max_steps=1)
    with pytest.raises(ConfigError, match="'table' was saved with shape"):
        Net(tmp_path, partial(make, 3), CONTINUE).fit(**ROWS, max_steps=2)


def test_state_that_needs_pickle_is_refused_before_training(tmp_path):
    (module := Counting()).seen["clock"] = object()
    with pytest.raises(ConfigError, match="'_extra_state' cannot be saved without pickle"):
        Net(tmp_path, lambda: module).fit(**ROWS, max_steps=1)
    assert not module.seen["sums"]
