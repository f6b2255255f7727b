"""Epochs on several workers, with one input for all and with a shard each."""

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from estimator import RunConfig
from estimator.data import Dataset
from monitors import ValidationMonitor
from tests.backends.twins import BACK_ENDS
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import weights_of
from tests.training.test_epochs import Evaluations, Hooks, X, Y, expected_calls


def train_in_stages(folder):
    config = RunConfig(tf_random_seed=3)
    rank, rows = config.task_id, TensorDataset(torch.tensor(X), torch.tensor(Y))
    own = slice(0, 12) if rank == 0 else slice(12, 20)
    inputs = {  # An epoch takes the slowest worker three steps.
        "shared": lambda: DataLoader(rows, 8, shuffle=True),
        "sampled": lambda: DataLoader(rows, 4, sampler=DistributedSampler(rows, num_replicas=2, rank=rank)),
        "uneven": lambda: Dataset.from_arrays(X[own], Y[own]).batch(4),
    }
    results = {}
    for kind, make in inputs.items():
        for name, limits in {"straight": [None], "resumed": [3, 5, None]}.items():
            seen = Evaluations()
            for max_steps in limits:
                hooks, model = Hooks(), BACK_ENDS["torch"]()(folder / kind / name, config=config)
                monitors = [hooks, ValidationMonitor(X, Y, every_n_epochs=1), seen]
                model.fit(input_fn=make(), num_epochs=3, max_steps=max_steps, monitors=monitors)
            results[f"{kind}, {name}"] = hooks.calls, seen.steps, repr(weights_of(model))
    return results


def test_workers_agree_on_epochs_and_resume_exactly(tmp_path):
    chief, _ = results_of(run_cluster(tmp_path, train_in_stages, tmp_path / "runs", worker=2))
    for kind in ("shared", "sampled", "uneven"):
        assert chief[f"{kind}, resumed"] == chief[f"{kind}, straight"]
        assert chief[f"{kind}, resumed"][:2] == [expected_calls(3, 6, 9), [3, 6, 9]]
