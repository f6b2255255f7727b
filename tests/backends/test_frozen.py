"""`save_frozen=False` and `get_module`."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from estimator import RunConfig, latest_checkpoint, list_variables, load_variable
from estimator.backends.torch import TorchEstimator
from estimator.errors import ConfigError, NotFittedError
from monitors import BaseMonitor, ValidationMonitor

X = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)
Y = X.sum(1)
FROZEN = {"0.weight", "0.bias"}


def network(width=8):
    return nn.Sequential(nn.Linear(3, width).requires_grad_(False), nn.BatchNorm1d(width), nn.Linear(width, 1))


class Tuned(TorchEstimator):
    def build(self, features, context):
        assert features["x"].shape[1] == 3
        return self.make()

    def make(self):
        return network()

    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class Keeping(Tuned):
    def make(self):
        self.net = network()
        return self.net

    def forward(self, module, features, context):
        return super().forward(self.net, features, context)


class Reusing(Tuned):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        torch.manual_seed(0)
        self.net = network()

    def make(self):
        return self.net


class At(BaseMonitor):
    def __init__(self, step, action):
        super().__init__()
        self._step, self._do = step, action

    def set_estimator(self, estimator):
        self._model = estimator

    def step_end(self, step, output):
        super().step_end(step, output)
        if step == self._step:
            self._do(self._model)


def tuned(folder, kind=Tuned, seed=1, on_change="refuse", **options):
    config = RunConfig(on_change=on_change, tf_random_seed=seed, save_checkpoints_steps=2, keep_checkpoint_max=None)
    return kind(folder, config, **{"save_frozen": False, **options})


def fit(model, steps, *monitors):
    return model.fit(X, Y, batch_size=8, max_steps=steps, monitors=monitors)


def stored(folder):
    return load_file((latest_checkpoint(folder) or folder) / "variables.safetensors")


def values(model):
    return {name: model.get_variable_value(name) for name in model.get_variable_names()}


def scores(model, **options):
    return np.array([row["scores"] for row in model.predict(X, **options)])


def outputs(module):
    return module(torch.from_numpy(X))[:, 0].detach().numpy()


@pytest.mark.parametrize("kind, ema_decay", [(Tuned, None), (Tuned, 0.5), (Reusing, 0.5)])
def test_a_run_without_its_frozen_weights_gives_what_a_whole_one_does(tmp_path, kind, ema_decay):
    whole = fit(tuned(tmp_path / "whole", kind, save_frozen=True, ema_decay=ema_decay), 7)
    fit(tuned(tmp_path / "lean", kind, ema_decay=ema_decay), 3)
    fit(tuned(tmp_path / "lean", kind, ema_decay=ema_decay), 7)
    lean = tuned(tmp_path / "lean", kind, ema_decay=ema_decay)

    assert stored(whole.model_dir).keys() - stored(lean.model_dir).keys() == FROZEN
    assert list_variables(lean.model_dir) == list_variables(whole.model_dir)
    np.testing.assert_equal(values(lean), values(whole))
    np.testing.assert_equal(scores(lean), scores(whole))
    np.testing.assert_equal(outputs(lean.get_module()), scores(whole))
    np.testing.assert_equal(stored(lean.export(tmp_path / "a")), stored(whole.export(tmp_path / "b")))


@pytest.mark.parametrize(
    "call", [lambda m: fit(m, 4), lambda m: m.evaluate(X, Y), Tuned.get_module, lambda m: m.export(m.model_dir / "e")]
)
def test_another_frozen_value_is_refused_and_nothing_is_lost(tmp_path, call):
    class Other(Tuned):
        def make(self):
            module = network()
            module[0].weight[1, 1] += 1e-3
            return module

    fit(tuned(tmp_path), 2)
    with pytest.raises(ConfigError, match=r"save_frozen=False.*other values for '0.weight'\."):
        call(tuned(tmp_path, Other, on_change="continue"))
    assert fit(tuned(tmp_path), 4).outcome.steps_run == 2


def test_frozen_weights_come_from_the_warm_start_again(tmp_path):
    base = fit(tuned(tmp_path / "base", seed=5, save_frozen=True), 2).model_dir
    whole = fit(tuned(tmp_path / "whole", warm_start_from=base, save_frozen=True), 6)
    for steps in (3, 6):
        lean = fit(tuned(tmp_path / "lean", warm_start_from=base), steps)

    assert not FROZEN & stored(lean.model_dir).keys()
    np.testing.assert_equal(values(lean), values(whole))
    shutil.rmtree(base)
    with pytest.raises(ConfigError, match="needs its warm start"):
        tuned(lean.model_dir, warm_start_from=base).evaluate(X, Y)


def test_a_warm_start_from_a_lean_checkpoint_needs_the_same_frozen_weights(tmp_path):
    source = fit(tuned(tmp_path / "source"), 2)
    np.testing.assert_equal(scores(tuned(tmp_path / "same", warm_start_from=source.model_dir)), scores(source))
    with pytest.raises(ConfigError, match=r"only a checksum of '0\.weight'"):
        fit(tuned(tmp_path / "other", seed=2, warm_start_from=source.model_dir), 1)
    with pytest.raises(ConfigError, match="Export"):
        load_variable(source.model_dir, "0.weight")


@pytest.mark.parametrize("kind", [Tuned, Reusing])
def test_a_layer_that_was_trained_for_a_while_is_saved_and_earlier_checkpoints_still_open(tmp_path, kind):
    def train(model):
        thaw, freeze = (At(s, lambda m, s=s: m.graph.variables[0].requires_grad_(s == 4)) for s in (4, 5))
        return fit(model, 6, thaw, freeze)

    lean, whole = train(tuned(tmp_path / "lean", kind)), train(tuned(tmp_path / "whole", kind, save_frozen=True))
    np.testing.assert_equal(stored(lean.model_dir), stored(whole.model_dir))
    early = [scores(model, checkpoint_path=model.model_dir / "ckpt-00000002") for model in (lean, whole)]
    np.testing.assert_equal(*early)


@pytest.mark.parametrize("width, step", [(64, 4), (700_000, 6)], ids=["small", "large"])
def test_a_frozen_weight_that_is_written_behind_torchs_back_is_saved(tmp_path, width, step):
    class Wide(Tuned):
        def make(self):
            module = network()
            module.table = nn.Parameter(torch.zeros(width, 3), requires_grad=False)
            return module

    fit(tuned(tmp_path, Wide), 6, At(3, lambda model: model.graph.variables.table.data[1, 1].add_(1)))
    assert "table" not in stored(tmp_path / "ckpt-00000002")
    assert stored(tmp_path / f"ckpt-{step:08d}")["table"][1, 1] == 1


def test_save_frozen_can_be_switched_in_mid_run(tmp_path):
    for steps, save_frozen in [(2, True), (4, False), (6, True)]:
        model = fit(tuned(tmp_path / "switched", save_frozen=save_frozen), steps)
        assert FROZEN.issubset(stored(model.model_dir)) == save_frozen
    np.testing.assert_equal(values(model), values(fit(tuned(tmp_path / "straight"), 6)))


@pytest.mark.parametrize("rows, save_frozen, times", [(13_000, None, 1), (13_000, True, 0), (10, None, 0)])
def test_it_is_suggested_once_when_most_of_a_large_model_is_frozen(tmp_path, caplog, rows, save_frozen, times):
    class Large(Tuned):
        def make(self):
            module = network()
            module.table = nn.Parameter(torch.zeros(rows, 1000), requires_grad=False)
            return module

    fit(tuned(tmp_path, Large, save_frozen=save_frozen), 3)
    assert caplog.text.count("save_frozen=False") == times


@pytest.mark.parametrize("kind", [Tuned, Keeping])
def test_get_module_gives_the_named_weights_in_a_module_that_later_calls_leave_alone(tmp_path, kind):
    with pytest.raises(NotFittedError):
        tuned(tmp_path, kind).get_module()
    worsening = ValidationMonitor(
        X, Y, every_n_steps=2, early_stopping_metric="loss", early_stopping_metric_minimize=False
    )
    model = fit(tuned(tmp_path, kind), 8, worsening)
    expected = {which: scores(model, checkpoint_path=which) for which in ("best", "latest")}
    pending = model.predict(X, checkpoint_path="latest")
    modules = {which: model.get_module(which) for which in ("latest", "best")}

    np.testing.assert_equal([row["scores"] for row in pending], expected["latest"])
    fit(model, 10)
    assert not np.array_equal(*expected.values())
    assert not any(layer.training for module in modules.values() for layer in module.modules())
    np.testing.assert_equal({which: outputs(module) for which, module in modules.items()}, expected)


@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_get_module_and_export_in_a_monitor_do_not_disturb_training(tmp_path, ema_decay):
    got = []

    def take(model):
        got.extend([model.get_module(), model.get_module(model.model_dir / "ckpt-00000002")])
        got.append(model.export(tmp_path / "export"))

    watched, plain = tuned(tmp_path / "watched", ema_decay=ema_decay), tuned(tmp_path / "plain", ema_decay=ema_decay)
    fit(watched, 6, At(3, take))
    np.testing.assert_equal(outputs(got[1]), scores(fit(plain, 2)))
    np.testing.assert_equal(stored(got[2]), stored(plain.export(tmp_path / "plain-export")))
    np.testing.assert_equal(outputs(got[0]), scores(fit(plain, 3)))
    np.testing.assert_equal(values(watched), values(fit(plain, 6)))


@pytest.mark.parametrize("kind", [Keeping, Reusing])
def test_get_module_never_fills_the_module_in_training(tmp_path, kind):
    with pytest.raises(ConfigError, match="Call get_module after fit"):
        fit(tuned(tmp_path, kind), 4, At(3, Tuned.get_module))
