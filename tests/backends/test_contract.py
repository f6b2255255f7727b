"""What holds on every back end. NumPy is the reference."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

from estimator import NanLossDuringTrainingError, latest_checkpoint, load_export
from estimator.config import Config
from estimator.crashtest import crash_test
from estimator.errors import ConfigError
from monitors import NanLoss, ValidationMonitor
from tests.backends.twins import BACK_ENDS, X, Y, on_numpy
from tests.helpers import Losses

ROOT = Path(__file__).parents[2]
FEATURES = {"x": X, "weight": np.arange(len(X), dtype=np.float32)}
ROUNDING = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(params=BACK_ENDS)
def name(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture
def twin(name):
    return BACK_ENDS[name]()


def scores_of(model):
    return [row["scores"] for row in model.predict(X)]


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, err_msg=key, **ROUNDING)


@pytest.mark.parametrize("name", ["torch", "jax"], indirect=True)
@pytest.mark.parametrize(
    "options",
    [{}, {"weight_column_name": "weight", "accumulate_steps": 2, "gradient_clip_norm": 5.0}],
    ids=["plain", "weighted, accumulated and clipped"],
)
def test_the_same_model_gives_the_same_losses_and_weights(tmp_path, twin, options):
    def facts(model):
        losses, validation = Losses(), ValidationMonitor(FEATURES, Y, every_n_steps=5)
        model.fit(FEATURES, Y, batch_size=8, max_steps=20, monitors=[losses, validation])
        return {
            "losses": [losses.by_step[step] for step in range(1, 21)],
            "best": [validation.best_step, validation.best_value],
            **model.evaluate(FEATURES, Y, metrics=["mae"]),
            **{variable: model.get_variable_value(variable) for variable in model.get_variable_names()},
        }

    expected = facts(on_numpy()(tmp_path / "reference", **options))

    assert_alike(facts(twin(tmp_path / "run", **options)), expected)
    assert sum(expected["losses"][-5:]) < sum(expected["losses"][:5])


def test_a_warm_start_from_another_back_end_predicts_the_same_and_so_does_its_export(tmp_path, twin):
    source = on_numpy()(tmp_path / "source").fit(X, Y, batch_size=8, max_steps=5)
    model = twin(tmp_path / "run", dropout=0.5, warm_start_from=source.model_dir)
    scores = scores_of(model)

    np.testing.assert_allclose(scores, scores_of(source), **ROUNDING)
    assert scores_of(load_export(model.export(tmp_path / "export"), model=model)) == scores


def test_a_bad_batch_is_named_and_never_saved_or_else_skipped(tmp_path, twin):
    batches = [(X * np.float32(np.nan if index == 2 else 1), Y) for index in range(5)]
    with pytest.raises(NanLossDuringTrainingError, match=r"At step 3.*input 'x'"):
        twin(tmp_path).fit(input_fn=lambda: batches, max_steps=3)
    assert latest_checkpoint(tmp_path) is None

    skipping = twin(tmp_path).fit(input_fn=lambda: batches, monitors=[NanLoss(max_skips=1)])
    assert skipping.get_variable_value("norm.num_batches_tracked") == 4 and np.isfinite(scores_of(skipping)).all()


def test_a_run_with_dropout_and_batch_norm_passes_the_crash_test(tmp_path, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = [sys.executable, "-m", "tests.backends.twins", name, "{model_dir}"]
    env = {"CUDA_VISIBLE_DEVICES": ""}  # A GPU's kernels need not be deterministic.

    report = crash_test(tmp_path / "runs", command, kills=1, seed=5, env=env)  # Which aims past the middle.

    assert (report.differences, report.kills.total(), report.last_step) == ([], 1, 60)
    assert any("Resuming from step" in log.read_text() for log in (tmp_path / "runs").glob("broken-*.log"))


@pytest.mark.parametrize(("extra", "missing"), [("torch", "torch"), ("jax", "optax")])
def test_without_the_extra_the_error_says_what_to_install(monkeypatch, extra, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, f"estimator.backends.{extra}", raising=False)

    with pytest.raises(ImportError, match=f"needs {missing}. Install the extra `{extra}`"):
        importlib.import_module(f"estimator.backends.{extra}")


def test_without_the_extra_an_example_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)

    with pytest.raises(ConfigError, match="Install the extra `torch`"):
        Config(ROOT / "examples/torch/fashion_cnn.yaml")
