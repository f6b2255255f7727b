"""PyTorch and JAX on several workers. One cluster trains every case in turn, as starting it is what takes time."""

import contextlib
import functools
import importlib
import re
import sys

import numpy as np
import pytest

from estimator import RunConfig
from estimator.errors import ClusterError
from monitors import BaseMonitor, NanLoss, NanLossDuringTrainingError, ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.distribute.test_data_parallel import FEATURES, X, Y, assert_close, config, values_of
from tests.distribute.test_faults import FAULTS
from tests.helpers import Crash

BACK_ENDS = ["torch", "jax"]


class Masks(BaseMonitor):
    run_on_all_workers = True

    def step_end(self, step, output):
        super().step_end(step, output)
        self.last = output["mask"].tolist()


def cases(back_end, folder):
    models = importlib.import_module(f"tests.distribute.{back_end}_models")
    make, results = models.Regressor, {}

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

    # The last batch of an epoch reaches the chief alone, and so the others count one batch fewer.
    layered = functools.partial(models.Layered, config=config(), accumulate_steps=3)
    rows, masks = {"x": X[:27], "y": Y[:27], "batch_size": 12}, Masks()
    unbroken = values_of(layered(folder / "layers").fit(**rows, max_steps=3, monitors=[masks]))
    layered(folder / "again").fit(**rows, max_steps=1)
    assert values_of(layered(folder / "again").fit(**rows, max_steps=3)) == unbroken

    bad = X[:6].copy()
    bad[5, 0] = np.nan
    guard = NanLoss(max_skips=1)
    with pytest.raises(NanLossDuringTrainingError) as raised:
        batches = [(X[:6], Y[:6]), (bad, Y[:6])] * 2
        make(folder / "poisoned", config()).fit(input_fn=lambda: batches, monitors=[guard])
    results["poisoned"] = [guard.skipped_steps, str(raised.value)]
    return results, masks.last


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_three_workers_match_one_process_and_resume_exactly(tmp_path, back_end):
    alone, _ = cases(back_end, tmp_path / "alone")
    endings = run_cluster(tmp_path, cases, back_end, tmp_path / "run", worker=3)
    (first, *others), masks = zip(*results_of(endings), strict=True)

    assert all(other == first for other in others)
    assert len(set(map(tuple, masks))) == 3
    assert "find_unused_parameters" not in endings["worker0"].log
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


def fail_in_backward(folder):
    """The first failure's traceback keeps DistributedDataParallel alive, and with it the old process group."""
    from tests.distribute.torch_models import Unusual

    model, features = Unusual(folder, config()), {"x": X, "word": np.arange(101) % 7}
    for fault in ["raise", "kill"]:
        with contextlib.ExitStack() as stack, pytest.raises((Crash, ClusterError)) as raised:
            if not model.config.is_chief:
                hook = model.module["late"].weight.register_hook(lambda gradient, act=FAULTS[fault]: act())
                stack.callback(hook.remove)
            model.fit(features, Y, batch_size=25, max_steps=4)
        print(raised.value, file=sys.stderr)


def test_a_worker_that_fails_in_backward_is_named_and_the_script_may_fit_again(tmp_path):
    chief = run_cluster(tmp_path, fail_in_backward, tmp_path / "run", worker=2)["worker0"]

    assert re.search(r"worker 1 \S+ failed: Crash: out of biscuits(.|\n)*worker 1 \S+ has died", chief.log)
