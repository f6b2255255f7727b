"""The PyTorch and JAX cases of all_cases.py: `python -m tests.crashtest.networks CASE MODEL_DIR` trains one."""

import logging
import os
import random
import sys

from estimator import RunConfig
from monitors import ValidationMonitor
from tests.backends.twins import BACK_ENDS, X, Y
from tests.training import usual_style

CONFIG = RunConfig(tf_random_seed=3, num_cores=1, save_checkpoints_steps=13, keep_checkpoint_max=2)


def twin(back_end, model_dir, steps, **settings):
    """Shuffling, dropout, batch norm, Adam and a moving average."""
    saving = {"save_checkpoints_steps": 13, "keep_checkpoint_max": 2, "save_summary_steps": 3}
    config = RunConfig(tf_random_seed=3, num_cores=1, **saving, **settings)
    model = BACK_ENDS[back_end]()(model_dir, dropout=0.3, ema_decay=0.9, config=config)
    model.fit(X, Y, batch_size=16, max_steps=steps, monitors=[ValidationMonitor(X, Y, every_n_steps=25)])


def usual(kind, model_dir):
    kind(model_dir, CONFIG).fit(usual_style.X, usual_style.Y, batch_size=16, max_steps=600)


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
    BACK_ENDS["torch"]()(model_dir, config=CONFIG).fit(loader, max_steps=600)


def by_hand(model_dir):
    from tests.backends.test_train_step import Adversaries, X, Y

    Adversaries(model_dir, CONFIG, {"dropout": 0.2}, ema_decay=0.9).fit(X, Y, batch_size=16, max_steps=600)


def from_lightning(model_dir):
    from estimator.integrations.lightning import LightningEstimator
    from tests.integrations.lightning_modules import Blobs, Classifier

    LightningEstimator(Classifier, model_dir, CONFIG, accumulate_steps=2, ema_decay=0.9).fit(Blobs(), num_epochs=60)


def from_transformers(model_dir):
    import peft

    from estimator.integrations.transformers import TransformersEstimator
    from tests.integrations.test_transformers import TOKENIZER, noisy_bert, seeded, text_dataset

    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.2)
    module = seeded(lambda: peft.get_peft_model(noisy_bert(), adapters))
    model = TransformersEstimator(module, model_dir, CONFIG, tokenizer=TOKENIZER, batch_size=4, accumulate_steps=2)
    model.fit(text_dataset(), num_epochs=100, monitors=[ValidationMonitor(text_dataset(), every_n_steps=25)])


def from_keras(model_dir):
    from tests.backends.test_keras import Regressor, X, Y, functional

    model = Regressor(model_dir, CONFIG, functional, ema_decay=0.9)
    model.fit(X, Y, batch_size=8, max_steps=300, monitors=[ValidationMonitor(X, Y, every_n_steps=25)])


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


PROGRAMS = {
    "augmentation": augmentation_in_persistent_workers,
    "train_step": by_hand,
    "lightning": from_lightning,
    "transformers": from_transformers,
    "keras": from_keras,
}

if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("estimator").setLevel(logging.INFO)
    case, folder = sys.argv[1:]
    if case == "fsdp":
        in_processes(2, lambda: sharded(folder))
    elif case == "virtual":
        in_processes(random.choice([1, 2, 4]), lambda: twin("torch", folder, 300, virtual_workers=4))
    elif case in PROGRAMS:
        PROGRAMS[case](folder)
    elif case in usual_style.MODELS:
        usual(usual_style.MODELS[case], folder)
    else:
        twin(case, folder, 1500)
