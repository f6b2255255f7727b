"""A step of LightningEstimator beside one of Lightning's Trainer, on the same module and loader.

The module times its own steps, so reading and logging count, and starting does not. Trainer has no logger, progress bar
or checkpoints here, while LightningEstimator writes its usual curves.
"""

import logging
import tempfile
import time
import warnings

import lightning
import numpy as np
import torch
from common import in_turns, ratio, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from estimator import RunConfig
from estimator.integrations.lightning import LightningEstimator

WARM_UP = 10
BATCH = 32
FEATURES = 16
CLASSES = 4


class Classifier(lightning.LightningModule):
    transient = ("times",)

    def __init__(self, width, layers, logs):
        super().__init__()
        hidden = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())]
        self.net = nn.Sequential(nn.Linear(FEATURES, width), *hidden, nn.Linear(width, CLASSES))
        self.accuracy = MulticlassAccuracy(CLASSES) if logs else None
        self.times = []

    def training_step(self, batch, batch_idx):
        self.times.append(time.perf_counter())
        logits = self.net(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        if self.accuracy:
            self.accuracy(logits, batch[1])
            self.log_dict({"train_loss": loss, "accuracy": self.accuracy}, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def ours(module, loader):
    with tempfile.TemporaryDirectory() as folder:
        LightningEstimator(module, folder, RunConfig(progress=False), device="cpu").fit(loader, num_epochs=1)


def theirs(module, loader):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, **quiet).fit(module, loader)


def compare(title, steps, **sizes):
    rows = TensorDataset(torch.randn(steps * BATCH, FEATURES), torch.randint(CLASSES, (steps * BATCH,)))

    def milliseconds(train):
        module = Classifier(**sizes)
        train(module, DataLoader(rows, BATCH, shuffle=True))
        return 1000 * np.diff(module.times[WARM_UP:]).mean()

    times = in_turns({"LightningEstimator": lambda: milliseconds(ours), "Trainer": lambda: milliseconds(theirs)})
    report(title, "ms a step", times)
    ratio("LightningEstimator / Trainer", times["LightningEstimator"] / times["Trainer"], at_most=1)


def main():
    compare("2 layers of 32", 300, width=32, layers=0, logs=False)
    compare("2 layers of 32, with a metric and self.log", 300, width=32, layers=0, logs=True)
    compare("32 layers of 64", 60, width=64, layers=30, logs=False)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    main()
