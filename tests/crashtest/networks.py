"""The PyTorch and JAX cases of all_cases.py: `python -m tests.crashtest.networks CASE MODEL_DIR` trains one."""

import logging
import os
import random
import sys

from estimator import RunConfig
from monitors import ValidationMonitor
from tests.backends.twins import BACK_ENDS, X, Y
from tests.training import usual_style


def twin(back_end, model_dir, steps, **settings):
    """Shuffling, dropout, batch norm, Adam and a moving average."""
    saving = {"save_checkpoints_steps": 13, "keep_checkpoint_max": 2, "save_summary_steps": 3}
    config = RunConfig(tf_random_seed=3, num_cores=1, **saving, **settings)
    model = BACK_ENDS[back_end]()(model_dir, dropout=0.3, ema_decay=0.9, config=config)
    model.fit(X, Y, batch_size=16, max_steps=steps, monitors=[ValidationMonitor(X, Y, every_n_steps=25)])


def usual(kind, model_dir):
    config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=13, keep_checkpoint_max=2)
    kind(model_dir, config).fit(usual_style.X, usual_style.Y, batch_size=16, max_steps=600)


def augmentation_in_persistent_workers(model_dir):
    import numpy as np
    import torch

    class Augmented(torch.utils.data.Dataset):
        rng = None

        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            noise = torch.randn(()).item() + np.random.randn() + random.random() + self.rng.random()
            return X[index] + np.float32(0.1 * noise), Y[index]

    def seed_worker(worker):
        info = torch.utils.data.get_worker_info()
        info.dataset.rng = np.random.default_rng(info.seed)

    workers = {"num_workers": random.choice([1, 2]), "multiprocessing_context": "fork", "worker_init_fn": seed_worker}
    loader = torch.utils.data.DataLoader(Augmented(), 16, shuffle=True, persistent_workers=True, **workers)
    config = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=13, keep_checkpoint_max=2)
    BACK_ENDS["torch"]()(model_dir, config=config).fit(loader, max_steps=600)


def sharded(model_dir):
    from tests.distribute.test_fsdp import FEATURES, Model, Y

    model = Model(model_dir, saves=3, params={"dropout": 0.3}, ema_decay=0.9)
    model.train(100, ValidationMonitor(FEATURES, Y, every_n_steps=7))


def in_processes(count, train):
    """They are forked, so that torch is imported once. Rank 0 fails if any other does."""
    import torch._dynamo  # noqa: F401

    from tests.distribute.clusters import free_addresses

    print(f"Processes: {count}", flush=True)
    host, port = free_addresses(1)[0].split(":")
    rank = next((rank for rank in range(1, count) if not os.fork()), 0)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), MASTER_ADDR=host, MASTER_PORT=port)
    train()
    if rank == 0 and any(os.wait()[1] for _ in range(1, count)):
        sys.exit("A worker failed.")


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("estimator").setLevel(logging.INFO)
    case, folder = sys.argv[1:]
    if case == "fsdp":
        in_processes(2, lambda: sharded(folder))
    elif case == "virtual":
        in_processes(random.choice([1, 2, 4]), lambda: twin("torch", folder, 300, virtual_workers=4))
    elif case == "augmentation":
        augmentation_in_persistent_workers(folder)
    elif case in usual_style.MODELS:
        usual(usual_style.MODELS[case], folder)
    else:
        twin(case, folder, 1500)
