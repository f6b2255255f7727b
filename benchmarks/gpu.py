"""TorchEstimator beside a hand-written loop on the GPU, on a stack of transformer layers with AdamW.

Both get the same batches of arrays, and send them through pinned memory. The estimator has its default monitors, and
runs once with its default, deterministic kernels, and once with the kernels that the hand-written loop has. The clock
starts after a warm-up, and waits for the device. `gpu.py cpu` tries the script itself, on a tiny model.
"""

import itertools
import sys
import tempfile

import numpy as np
import torch
from common import in_turns, ratio, report
from stopwatch import Stopwatch
from torch import nn

from estimator import RunConfig
from estimator.backends.torch import TorchEstimator

DEVICE = sys.argv[1] if sys.argv[1:] else "cuda"
WIDTH, BATCH, STEPS = (16, 2, 5) if DEVICE == "cpu" else (512, 32, 100)
LAYERS, LENGTH, WARM_UP = 6, 128, 10


def network():
    return nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)))


class Model(TorchEstimator):
    def build(self, features, context):
        return network()

    def forward(self, module, features, context):
        return {"scores": module(features["x"]).mean((1, 2))}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


def batches():
    rng = np.random.default_rng(0)
    some = [(rng.random((BATCH, LENGTH, WIDTH), np.float32), rng.random(BATCH, np.float32)) for _ in range(8)]
    return itertools.islice(itertools.cycle(some), WARM_UP + STEPS)


def to_device(array):
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(DEVICE, non_blocking=True) if DEVICE == "cuda" else tensor.to(DEVICE)


def by_hand():
    module = network().to(DEVICE)
    optimizer = torch.optim.AdamW(module.parameters())
    stopwatch = Stopwatch(WARM_UP, STEPS)
    for step, batch in enumerate(batches(), 1):
        x, y = map(to_device, batch)
        optimizer.zero_grad()
        loss = ((module(x).mean((1, 2)) - y) ** 2).mean()
        loss.backward()
        optimizer.step()
        if step in stopwatch.marks:
            loss.item()  # Waits for the device.
            stopwatch.note(step)
    return stopwatch.steps_per_second()


def with_estimator(**settings):
    stopwatch = Stopwatch(WARM_UP, STEPS)
    with tempfile.TemporaryDirectory() as folder:
        model = Model(folder, RunConfig(progress=False, **settings), optimizer=torch.optim.AdamW, device=DEVICE)
        model.fit(input_fn=batches, monitors=[stopwatch])
    return stopwatch.steps_per_second()


def main():
    contestants = {
        "hand-written torch": by_hand,
        "TorchEstimator": with_estimator,
        "with deterministic=False": lambda: with_estimator(deterministic=False),
    }
    speed = in_turns(contestants, rounds=3)
    report(f"Training on {torch.cuda.get_device_name() if DEVICE == 'cuda' else DEVICE}", "steps/s", speed)
    for name, target in {"TorchEstimator": None, "with deterministic=False": 0.95}.items():
        ratio(f"{name} / hand-written", speed[name] / speed["hand-written torch"], at_least=target)


if __name__ == "__main__":
    if DEVICE == "cuda" and not torch.cuda.is_available():
        sys.exit(f"There is no GPU: torch {torch.__version__} finds no CUDA device. Nothing was tested or measured.")
    main()
