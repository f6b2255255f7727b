"""PyTorch and JAX on several workers. Even the reference runs in a task, where the imports are already made."""

import contextlib
import functools
import importlib
import re

import numpy as np
import pytest

from estimator import RunConfig
from estimator.errors import ClusterError
from monitors import BaseMonitor, NanLoss, NanLossDuringTrainingError, ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.distribute.test_data_parallel import FEATURES, X, Y, assert_close, config, values_of
from tests.distribute.test_faults import FAULTS
from tests.helpers import Crash

# With three, the order of additions matters. JAX's go the way of NumPy's, and each of its workers compiles anew.
WORKERS = {"torch": 3, "jax": 2}


class Masks(BaseMonitor):
    run_on_all_workers = True

    def step_end(self, step, output):
        super().step_end(step, output)
        if step == 1:
            self.first = output["mask"].tolist()


def models_of(back_end):
    return importlib.import_module(f"tests.distribute.{back_end}_models")


def cases(back_end, folder):
    make, results = models_of(back_end).Regressor, {}

    # A batch of 50 leaves one row, which weighs nothing, for all the workers at the end of each epoch.
    for name, options in {"plain": {}, "weighted": {"weight_column_name": "weight", "gradient_clip_norm": 1}}.items():
        validator = ValidationMonitor(FEATURES, Y, batch_size=101, every_n_steps=6)
        model = make(folder / name, config(), **options)
        model.fit(FEATURES, Y, batch_size=50, max_steps=6, monitors=[validator])
        results[name] = values_of(model) | dict(validator.best_metrics)
    model = make(folder / "accumulated", config(), weight_column_name="weight", accumulate_steps=2)
    results["accumulated"] = values_of(model.fit(FEATURES, Y, batch_size=50, max_steps=3))

    bad = X[:6].copy()
    bad[5, 0] = np.nan
    guard = NanLoss(max_skips=1)
    with pytest.raises(NanLossDuringTrainingError) as raised:
        batches = [(X[:6], Y[:6]), (bad, Y[:6])] * 2
        make(folder / "poisoned", config()).fit(input_fn=lambda: batches, monitors=[guard])
    results["poisoned"] = [guard.skipped_steps, str(raised.value)]
    return results


def layers(back_end, folder):
    """Batch norm and dropout. An epoch's last batch reaches the chief alone, so the others count one fewer."""
    make = functools.partial(models_of(back_end).Layered, config=config(), accumulate_steps=2)
    rows, masks = {"x": X[:27], "y": Y[:27], "batch_size": 12}, Masks()
    unbroken = make(folder / "unbroken").fit(**rows, max_steps=3, monitors=[masks])
    make(folder / "resumed").fit(**rows, max_steps=2)
    resumed = make(folder / "resumed").fit(**rows, max_steps=3)
    return values_of(unbroken), values_of(resumed), masks.first


@pytest.mark.parametrize("back_end", WORKERS)
def test_workers_match_one_process(tmp_path, back_end):
    (alone,) = results_of(run_cluster(tmp_path, cases, back_end, tmp_path / "alone", chief=1))
    first, *others = results_of(run_cluster(tmp_path, cases, back_end, tmp_path / "run", worker=WORKERS[back_end]))

    assert all(other == first for other in others)
    for name in ["plain", "weighted", "accumulated"]:
        assert_close(first[name], alone[name], rtol=1e-5)
    assert first["poisoned"][0] == alone["poisoned"][0] == [2]
    assert first["poisoned"][1].splitlines()[0] == alone["poisoned"][1].splitlines()[0]  # The diagnosis follows.
    assert "At step 4, the loss is nan, and the first value that is not finite is in input 'x'" in first["poisoned"][1]


@pytest.mark.parametrize("back_end", WORKERS)
def test_workers_draw_their_own_masks_and_resume_exactly(tmp_path, back_end):
    endings = run_cluster(tmp_path, layers, back_end, tmp_path / "run", worker=WORKERS[back_end])
    unbroken, resumed, masks = zip(*results_of(endings), strict=True)

    assert resumed == unbroken
    assert len(set(map(str, masks))) == len(masks)
    assert "find_unused_parameters" not in endings["worker0"].log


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
    ((alone, _),) = results_of(run_cluster(tmp_path, unusual_modules, tmp_path / "alone", chief=1))
    first, second = results_of(run_cluster(tmp_path, unusual_modules, tmp_path / "run", worker=2))

    assert first == second
    for values in (first[0], alone):
        del values["norm.running_var"]  # Each worker measures the spread about its own mean.
    assert_close(first[0], alone, rtol=1e-5)


def fail_in_backward(folder):
    """The first failure's traceback keeps DistributedDataParallel alive, and with it the old process group."""
    from tests.distribute.torch_models import Unusual

    model, features = Unusual(folder, config()), {"x": X, "word": np.arange(101) % 7}
    errors = []
    for fault in ["raise", "kill"]:
        with contextlib.ExitStack() as stack, pytest.raises((Crash, ClusterError)) as raised:
            if not model.config.is_chief:
                hook = model.module["late"].weight.register_hook(lambda gradient, act=FAULTS[fault]: act())
                stack.callback(hook.remove)
            model.fit(features, Y, batch_size=25, max_steps=4)
        errors.append(raised.value)
    return list(map(str, errors))


def test_a_worker_that_fails_in_backward_is_named_and_the_script_may_fit_again(tmp_path):
    first, second = run_cluster(tmp_path, fail_in_backward, tmp_path / "run", worker=2)["worker0"].result

    assert re.match(r"worker 1 \S+ failed: Crash: out of biscuits", first)
    assert re.match(r"worker 1 \S+ has died", second)
