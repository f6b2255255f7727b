"""TorchEstimator beside a hand-written loop and Lightning, on a 784-256-128-100-10 network with Adam.

All three run on one CPU thread and get the same shuffled batches, sliced from tensors, so that a DataLoader's cost
hides no difference between the loops. The clock starts after a warm-up. The estimator runs with its default monitors,
so it also checks every step's loss. Lightning runs with its defaults, and again bare: with no logger, progress bar or
checkpoints.
"""

import contextlib
import io
import itertools
import logging
import tempfile
import warnings

import lightning
import torch
from common import in_turns, ratio, report
from stopwatch import Stopwatch
from torch.nn.functional import cross_entropy
from torch_network import SIZES, Network, network

from estimator import RunConfig

BATCH, WARM_UP, STEPS = 128, 30, 300

X, Y = torch.rand(200 * BATCH, SIZES[0]), torch.randint(10, [200 * BATCH])


def batches():
    shuffled = (rows for _ in itertools.count() for rows in torch.randperm(len(X)).split(BATCH))
    return ((X[rows], Y[rows]) for rows in itertools.islice(shuffled, WARM_UP + STEPS))


def by_hand():
    module, stopwatch = network(), Stopwatch(WARM_UP, STEPS)
    optimizer = torch.optim.Adam(module.parameters())
    for step, (x, y) in enumerate(batches(), 1):
        optimizer.zero_grad()
        cross_entropy(module(x), y).backward()
        optimizer.step()
        stopwatch.note(step)
    return BATCH * stopwatch.steps_per_second()


def with_estimator():
    stopwatch = Stopwatch(WARM_UP, STEPS)
    with tempfile.TemporaryDirectory() as folder:
        Network(folder, RunConfig(tf_random_seed=0), device="cpu").fit(input_fn=batches, monitors=[stopwatch])
    return BATCH * stopwatch.steps_per_second()


def with_lightning(**options):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.module = network()

        def training_step(self, batch, index):
            return cross_entropy(self.module(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_batch_end(self, outputs, batch, index):
            stopwatch.note(index + 1)

    stopwatch = Stopwatch(WARM_UP, STEPS)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **options)
        trainer.fit(Module(), batches())
    return BATCH * stopwatch.steps_per_second()


def with_bare_lightning():
    return with_lightning(logger=False, enable_progress_bar=False, enable_checkpointing=False)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    contestants = {
        "hand-written torch": by_hand,
        "TorchEstimator": with_estimator,
        "Lightning": with_lightning,
        "bare Lightning": with_bare_lightning,
    }
    results = in_turns(contestants, rounds=9)
    report(f"Training on one CPU thread, {BATCH} examples a batch", "examples/s", results)
    for peer, target in {"hand-written torch": 0.95, "Lightning": 1.8, "bare Lightning": None}.items():
        ratio(f"TorchEstimator / {peer}", results["TorchEstimator"] / results[peer], at_least=target)
