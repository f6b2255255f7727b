"""PyTorch and JAX on several workers. One cluster trains every case in turn, as starting it is what takes time."""

import functools
import importlib

import numpy as np
import pytest

from estimator import RunConfig
from monitors import BaseMonitor, NanLoss, NanLossDuringTrainingError, ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.distribute.test_data_parallel import FEATURES, X, Y, assert_close, config, values_of

BACK_ENDS = ["torch", "jax"]


def cases(back_end, folder):
    make = importlib.import_module(f"tests.distribute.{back_end}_models").Regressor
    results = {}

    # A batch of 50 leaves one row, which weighs nothing, for three workers at the end of each epoch.
    for name, options in {"plain": {}, "weighted": {"weight_column_name": "weight", "gradient_clip_norm": 1}}.items():
        validator = ValidationMonitor(FEATURES, Y, batch_size=101, every_n_steps=6)
        model = make(folder / name, config(), **options)
        model.fit(FEATURES, Y, batch_size=50, max_steps=6, monitors=[validator])
        results[name] = values_of(model) | dict(validator.best_metrics)
    model = make(folder / "accumulated", config(), weight_column_name="weight", accumulate_steps=2)
    results["accumulated"] = values_of(model.fit(FEATURES, Y, batch_size=50, max_steps=3))

    noisy = functools.partial(make, config=config(), params={"dropout": 0.5})
    results["unbroken"] = values_of(noisy(folder / "unbroken").fit(X, Y, batch_size=50, max_steps=5))
    noisy(folder / "resumed").fit(X, Y, batch_size=50, max_steps=2)
    results["resumed"] = values_of(noisy(folder / "resumed").fit(X, Y, batch_size=50, max_steps=5))

    bad = X[:6].copy()
    bad[5, 0] = np.nan
    guard = NanLoss(max_skips=1)
    with pytest.raises(NanLossDuringTrainingError) as raised:
        batches = [(X[:6], Y[:6]), (bad, Y[:6])] * 2
        make(folder / "poisoned", config()).fit(input_fn=lambda: batches, monitors=[guard])
    results["poisoned"] = [guard.skipped_steps, str(raised.value)]
    return results


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_three_workers_match_one_process_and_resume_exactly(tmp_path, back_end):
    alone = cases(back_end, tmp_path / "alone")
    first, *others = results_of(run_cluster(tmp_path, cases, back_end, tmp_path / "run", worker=3))

    assert all(other == first for other in others)
    for name in ["plain", "weighted", "accumulated"]:
        assert_close(first[name], alone[name], rtol=1e-5)
    assert first["resumed"] == first["unbroken"] != first["plain"]
    assert first["poisoned"] == alone["poisoned"]
    assert first["poisoned"][0] == [2]
    assert "At step 4, the loss is nan, and the first value that is not finite is in input 'x'" in first["poisoned"][1]


class Unfreeze(BaseMonitor):
    run_on_all_workers = True

    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)

    def post_step(self, step, session):
        self.layer.requires_grad_(step >= 2)


def unusual_modules(folder):
    import torch

    from examples.torch.gan import GAN, ring
    from tests.distribute.torch_models import Unusual

    torch.manual_seed(0)
    model = Unusual(folder / "unusual", config())
    features = {"x": X, "word": np.arange(101) % 7}
    model.fit(features, Y, batch_size=25, max_steps=4, monitors=[Unfreeze(model.module["late"])])
    gan = GAN(folder / "gan", RunConfig(tf_random_seed=1)).fit(input_fn=ring(64, 16))
    return values_of(model), values_of(gan)


def test_torch_with_sparse_unused_and_unfrozen_layers_and_a_step_of_ones_own(tmp_path):
    alone, _ = unusual_modules(tmp_path / "alone")
    first, second = results_of(run_cluster(tmp_path, unusual_modules, tmp_path / "run", worker=2))

    assert first == second
    for values in (first[0], alone):
        del values["norm.running_var"]  # Each worker measures the spread about its own mean.
    assert_close(first[0], alone, rtol=1e-5)
