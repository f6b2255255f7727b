"""Epochs as the model, the monitors and the samplers see them, with and without restarts."""

import functools
import logging

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset, TensorDataset

from estimator import RunConfig
from estimator.data import Dataset
from estimator.errors import ConfigError
from monitors import BaseMonitor, EarlyStopping, ProgressBar, ValidationMonitor
from tests.backends.twins import BACK_ENDS
from tests.helpers import Crash, LeastSquares, crash_at, make_rows, weights_of

X, Y = (part.astype(np.float32) for part in make_rows(20))
ROWS = TensorDataset(torch.tensor(X), torch.tensor(Y))
SEED = RunConfig(tf_random_seed=3)


class Hooks(BaseMonitor):
    """Notes the epoch hooks. The notes are saved, so they hold what the run's surviving steps did."""

    def __init__(self):
        self.calls = []

    def epoch_begin(self, epoch):
        super().epoch_begin(epoch)
        self.calls.append(["begin", epoch, self.session.global_step])

    def epoch_end(self, epoch):
        super().epoch_end(epoch)
        self.calls.append(["end", epoch, self.session.global_step])

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = [list(call) for call in state["calls"]]


class Watching(LeastSquares):
    transient = ("epochs",)

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.epochs = {}

    def forward(self, variables, features, context):
        if context.training:
            self.epochs.setdefault(context.step, context.epoch)
        return super().forward(variables, features, context)


class Evaluations(BaseMonitor):
    transient = ("steps",)

    def __init__(self):
        self.steps = []

    def evaluation_end(self, step, name, metrics):
        self.steps.append(step)


def batches():
    return [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 20, 8)]


def expected_calls(*ends):
    spans = enumerate(zip((0, *ends), ends, strict=False))
    return [call for epoch, (start, end) in spans for call in (["begin", epoch, start], ["end", epoch, end])]


INPUTS = {  # Each has three epochs of three batches.
    "arrays": {"x": X, "y": Y, "batch_size": 8, "num_epochs": 3},
    "dataset": {"input_fn": Dataset.from_arrays(X, Y).batch(6, drop_remainder=True).repeat(3)},
    "list": {"input_fn": batches, "num_epochs": 3},
    "generator": {"input_fn": lambda: iter(batches()), "num_epochs": 3},
}


@pytest.mark.parametrize("stop", [2, 3, 4])
@pytest.mark.parametrize("kind", INPUTS)
def test_each_hook_is_called_once_wherever_a_run_stops(tmp_path, kind, stop):
    first, second, hooks = Watching(tmp_path, SEED), Watching(tmp_path, SEED), Hooks()
    first.fit(**INPUTS[kind], max_steps=stop, monitors=[Hooks()])
    second.fit(**INPUTS[kind], monitors=[hooks])
    assert hooks.calls == expected_calls(3, 6, 9)
    assert list((first.epochs | second.epochs).values()) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("crash", [3, 4, 5])
def test_a_crash_neither_loses_nor_doubles_a_hook(tmp_path, crash):
    config, hooks = RunConfig(tf_random_seed=3, save_checkpoints_steps=1), Hooks()
    with pytest.raises(Crash):
        LeastSquares(tmp_path, config).fit(**INPUTS["generator"], monitors=[Hooks(), crash_at(crash)])
    LeastSquares(tmp_path, config).fit(**INPUTS["generator"], monitors=[hooks])
    assert hooks.calls == expected_calls(3, 6, 9)


@pytest.mark.parametrize("kind", ["arrays", "generator"])
def test_an_accumulated_step_belongs_to_the_epoch_of_its_first_batch(tmp_path, kind):
    model, hooks = Watching(tmp_path, SEED, accumulate_steps=2), Hooks()
    model.fit(**INPUTS[kind], monitors=[hooks])
    assert list(model.epochs.values()) == [0, 0, 1, 2, 2]
    assert hooks.calls == expected_calls(2, 3, 5)


def test_epochs_count_on_when_fit_is_called_again_or_gets_new_data(tmp_path):
    model = Watching(tmp_path, SEED)
    model.fit(input_fn=batches).fit(input_fn=batches).fit(X, Y, batch_size=10, steps=3)
    assert list(model.epochs.values()) == [0, 0, 0, 1, 1, 1, 2, 2, 3]
    later = Watching(tmp_path, SEED).fit(X, Y, batch_size=10, max_steps=11)
    assert later.epochs == {10: 3, 11: 4}


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_model_that_uses_the_epoch_resumes_exactly(tmp_path, back_end):
    base = BACK_ENDS[back_end]()

    class Annealed(base.func):
        def forward(self, variables, features, context):
            context.log("epoch", context.epoch)
            return {"scores": super().forward(variables, features, context)["scores"] * (1 + context.epoch)}

    class Logged(BaseMonitor):
        def step_end(self, step, output):
            super().step_end(step, output)
            seen[step] = int(output["epoch"])

    def train(folder, max_steps):
        model = Annealed(tmp_path / folder, **base.keywords)
        return model.fit(X, Y, batch_size=10, max_steps=max_steps, monitors=[Logged()])

    seen = {}
    train("resumed", 3)
    resumed = train("resumed", 5)
    assert list(seen.values()) == [0, 0, 1, 1, 2]
    assert weights_of(resumed) == weights_of(train("straight", 5))


def test_validation_by_epoch_keeps_its_schedule_across_a_restart(tmp_path):
    seen = Evaluations()
    for max_steps in (7, 19):
        validator = ValidationMonitor(X, Y, every_n_epochs=2)
        LeastSquares(tmp_path, SEED).fit(X, Y, batch_size=8, max_steps=max_steps, monitors=[validator, seen])
    assert seen.steps == [6, 12, 18]
    assert validator.best_step == 19  # The last weights are validated too.


def test_patience_counts_epochs_of_validation(tmp_path):
    monitors = [ValidationMonitor(X, Y, every_n_epochs=1), EarlyStopping(patience=2, min_delta=100)]
    model = LeastSquares(tmp_path, SEED).fit(X, Y, batch_size=8, max_steps=100, monitors=monitors)
    assert model.outcome.step == 9


def test_validation_takes_one_interval():
    with pytest.raises(ValueError, match="every_n_steps=5 and every_n_epochs=1"):
        ValidationMonitor(X, Y, every_n_steps=5, every_n_epochs=1)


@pytest.mark.parametrize("kind", ["arrays", "list"])
def test_the_progress_bar_has_a_total_without_max_steps(tmp_path, kind, capsys, caplog):
    caplog.set_level(logging.INFO)
    LeastSquares(tmp_path, SEED).fit(**INPUTS[kind], max_steps=4)
    LeastSquares(tmp_path, SEED).fit(**INPUTS[kind], monitors=[ProgressBar()])
    assert "step 9/9" in capsys.readouterr().err + caplog.text


def on_torch(folder, **options):
    return BACK_ENDS["torch"]()(folder, dropout=0.2, **options)


@pytest.mark.parametrize("stop", [4, 5])
@pytest.mark.parametrize("argument", ["x", "input_fn"])
def test_a_bare_loader_repeats_and_resumes_exactly(tmp_path, argument, stop):
    def train(folder, max_steps):
        loader = DataLoader(ROWS, 5, shuffle=True, generator=torch.Generator().manual_seed(0))
        validator = ValidationMonitor(**{argument: DataLoader(ROWS, 7)}, every_n_epochs=1)
        return on_torch(tmp_path / folder).fit(**{argument: loader}, max_steps=max_steps, monitors=[validator])

    train("resumed", stop)
    resumed = train("resumed", 11)
    assert resumed.outcome.step == 11
    assert weights_of(resumed) == weights_of(train("straight", 11))


@pytest.mark.parametrize("stop", [2, 4])
def test_a_stateful_loader_with_a_generator_shuffles_later_epochs_as_an_unbroken_run(tmp_path, stop):
    def train(folder, max_steps):
        stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
        loader = stateful(ROWS, 5, shuffle=True, generator=torch.Generator().manual_seed(0))
        return on_torch(tmp_path / folder).fit(loader, max_steps=max_steps, monitors=[Hooks()])

    train("resumed", stop)
    assert weights_of(train("resumed", 10)) == weights_of(train("straight", 10))


def test_a_bare_loader_without_a_limit_is_read_once(tmp_path):
    loader = DataLoader(ROWS, 5)
    model = on_torch(tmp_path).fit(loader)
    assert (model.outcome.step, model.evaluate(loader)["examples"], len(list(model.predict(loader)))) == (4, 20, 20)
    with pytest.raises(ConfigError, match="its own batches"):
        model.fit(loader, batch_size=4)


def test_set_epoch_reaches_nested_samplers_and_datasets_after_a_restart(tmp_path):
    class Noting(TensorDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            read.setdefault(self.epoch, {})[index] = None
            return super().__getitem__(index)

    def train(folder, max_steps):
        rows = Subset(Noting(*ROWS.tensors), range(20))
        sampler = BatchSampler(DistributedSampler(rows, num_replicas=1, rank=0), 10, drop_last=False)
        return on_torch(tmp_path / folder).fit(DataLoader(rows, batch_sampler=sampler), max_steps=max_steps)

    read = {}
    straight = train("straight", 6)
    assert len({tuple(order) for order in read.values()}) == len(read) == 3
    train("resumed", 3)
    assert weights_of(train("resumed", 6)) == weights_of(straight)


@pytest.mark.parametrize("stop", [3, 4])
def test_a_scheduler_by_epoch_resumes_to_the_rates_of_a_hand_written_loop(tmp_path, stop):
    class Rates(BaseMonitor):
        def step_end(self, step, output):
            super().step_end(step, output)
            rates.append(float(output["learning_rate"]) / 0.03)

    rates, halving = [], functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    for max_steps in (stop, 9):
        model = on_torch(tmp_path, scheduler=halving, scheduler_interval="epoch")
        model.fit(DataLoader(ROWS, 8), max_steps=max_steps, monitors=[Rates()])
    assert rates == pytest.approx([1] * 3 + [0.5] * 3 + [0.25] * 3)


@pytest.mark.parametrize(
    ("limits", "warns"),
    [({"max_steps": 10}, True), ({"max_steps": 3}, False), ({}, False), ({"max_steps": 10, "num_epochs": 2}, False)],
)
def test_an_input_fn_that_ends_short_of_max_steps_draws_a_warning(tmp_path, caplog, limits, warns):
    LeastSquares(tmp_path, SEED).fit(input_fn=batches, **limits)
    assert ("used up at step 3, short of max_steps=10" in caplog.text) == warns
