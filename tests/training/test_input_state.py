"""Inputs that carry state, or share it with a monitor, resume exactly and without a warning."""

import logging
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from estimator import LinearRegressor
from monitors import BaseMonitor
from tests.training.test_attributes import CONFIG, Line, losses
from tests.training.usual_style import Regressor, X, Y

ROWS = TensorDataset(torch.tensor(X[:32]), torch.tensor(Y[:32]))


class Changes(BaseMonitor):
    def __init__(self, held, change):
        super().__init__()
        self.held = held
        self.change = change

    def post_step(self, step, session):
        self.change(self.held, step)


class Order:
    epoch = 0

    def __init__(self):
        self.indices = list(range(32))

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.indices)
        return iter(self.indices)


class Stream(Order, IterableDataset):
    def __iter__(self):
        return (ROWS[index] for index in super().__iter__())


def sampler():
    return {"input_fn": DataLoader(ROWS, 8, sampler=Order())}


def stream():
    return {"input_fn": DataLoader(Stream(), 8)}


def hard_examples():
    weighted = WeightedRandomSampler(torch.ones(32), 32)
    mining = Changes(weighted, lambda held, step: held.weights[step].add_(9))
    return {"input_fn": DataLoader(ROWS, 8, sampler=weighted), "monitors": [mining]}


class Fills(BaseMonitor):
    def __init__(self):
        super().__init__()
        self.buffer = [0, 1]

    def post_step(self, step, session):
        self.buffer.append(step)


def replay_buffer():
    filling = Fills()

    def batches():
        for _ in range(4):
            rows = np.random.choice(filling.buffer, 8)
            yield X[rows], Y[rows]

    return {"input_fn": batches, "num_epochs": 9, "monitors": [filling]}


@pytest.mark.parametrize("make", [sampler, stream, hard_examples, replay_buffer])
def test_an_input_with_state_resumes_exactly(tmp_path, make, caplog):
    kind = Line if make is replay_buffer else Regressor
    for name, steps in [("unbroken", 14), ("broken", 2), ("broken", 6), ("broken", 8), ("broken", 14)]:
        kind(tmp_path / name, CONFIG).fit(**make(), max_steps=steps)
    assert losses(tmp_path / "broken") == losses(tmp_path / "unbroken")
    assert not [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_monitor_draws_alike_after_batches_that_a_canned_model_has_studied(tmp_path):
    def batches():
        for _ in range(9):
            rows = np.random.choice(len(X), 8)
            yield X[rows], Y[rows]

    draws = {}
    for name, steps in [("unbroken", 6), ("broken", 3), ("broken", 6)]:
        drawing = Changes(draws.setdefault((name, steps), []), lambda held, step: held.append(np.random.rand()))
        model = LinearRegressor(model_dir=tmp_path / name, config=CONFIG)
        model.fit(input_fn=batches, max_steps=steps, monitors=[drawing])
    assert draws["broken", 6] == draws["unbroken", 6]
