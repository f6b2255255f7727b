"""With `save_frozen=False`, a save takes time in proportion to the trained weights, whatever the frozen ones weigh.

A save is timed from its start in the loop to its commit. The first and the last of a `fit` read all the frozen weights
for their checksums, and are shown apart.
"""

import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import in_turns, ratio, report
from torch import nn

from estimator import RunConfig
from estimator.backends.torch import TorchEstimator
from monitors import BaseMonitor

LAYERS, SAVES = 48, 9
X = np.ones((4, 1), np.float32)


def layers(megabytes):
    return nn.ParameterList(torch.ones(megabytes * 250_000 // LAYERS) for _ in range(LAYERS))


class Adapted(TorchEstimator):
    def build(self, features, context):
        frozen = layers(self.params["frozen"]).requires_grad_(False)
        return nn.ModuleDict({"frozen": frozen, "trained": layers(self.params["trained"])})

    def forward(self, module, features, context):
        return {"scores": features["x"][:, 0] * sum(each.mean() for each in module["trained"])}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class SaveTimer(BaseMonitor):
    def __init__(self):
        super().__init__()
        self.times, self._start = [], None

    def before_save(self, step):
        self._start = time.perf_counter()

    def step_begin(self, step):
        super().step_begin(step)
        self._stop()

    def end(self, session=None):
        super().end(session)
        self._stop()

    def _stop(self):
        if self._start:
            self.session.wait_for_saves()
            self.times.append(1000 * (time.perf_counter() - self._start))


def save_times(frozen, trained, save_frozen):
    config, timer = RunConfig(save_checkpoints_steps=1, keep_checkpoint_max=1, save_summary_steps=None), SaveTimer()
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory, where fsync is free.
        model = Adapted(Path(folder), config, {"frozen": frozen, "trained": trained}, save_frozen=save_frozen)
        model.fit(X, X[:, 0], max_steps=SAVES, monitors=[timer])
    return timer.times


def main():
    cases = {
        "40 MB frozen, 4 MB trained": (40, 4, False),
        "400 MB frozen, 4 MB trained": (400, 4, False),
        "400 MB frozen, 40 MB trained": (400, 40, False),
        "400 MB frozen, 4 MB trained, saved whole": (400, 4, True),
    }
    ends = {name: [] for name in cases}

    def median_save(name):
        first, *between, last = save_times(*cases[name])
        ends[name].append(max(first, last))
        return statistics.median(between)

    times = in_turns({name: lambda name=name: median_save(name) for name in cases}, rounds=3)
    report("A save", "ms", times)
    small, large, more_trained, whole = times.values()
    ratio("10 times the frozen weights", large / small, at_most=1.3)
    ratio("10 times the trained weights", more_trained / large)
    ratio("whole / save_frozen=False", whole / large)
    report("The slower of the first and the last save", "ms", {k: statistics.median(v) for k, v in ends.items()})


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
