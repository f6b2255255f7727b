import contextlib
import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from estimator.data import open_cursor
from estimator.errors import ConfigError, EndOfInput
from estimator.run.checkpoints import tree


def drain(cursor):
    batches = []
    with contextlib.suppress(EndOfInput):
        while True:
            batches.append(cursor.take()[0]["x"].tolist())
    return batches


def interrupted(input_fn, stop, **options):
    """Returns the batches of a run that restarts after `stop` of them, having peeked on both sides of the break."""
    first = open_cursor(input_fn, seed=0, **options)
    before = [first.take()[0]["x"].tolist() for _ in range(stop)]
    with contextlib.suppress(EndOfInput):
        first.peek()
    state = tree.copy(first.state_dict())
    second = open_cursor(input_fn, seed=0, **options)
    second.peek()
    second.load_state_dict(state)
    return before + drain(second)


def generator():
    yield from np.arange(6).reshape(3, 2)


class WithStateDict:
    """Like torchdata's loader: the iterable has the state, and a load applies to its next iterator."""

    def __init__(self):
        self.start = self.count = 0

    def __iter__(self):
        self.count, self.start = self.start, 0
        while self.count < 3:
            self.count += 1
            yield np.array([self.count])

    def state_dict(self):
        return {"count": torch.tensor(self.count)}

    def load_state_dict(self, state):
        assert isinstance(state["count"], torch.Tensor)
        self.start = int(state["count"])


class WithGetState:
    """Like Grain's iterator."""

    count = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.count == 3:
            raise StopIteration
        self.count += 1
        return np.array([self.count])

    def get_state(self):
        return bytes([self.count])

    def set_state(self, state):
        [self.count] = state


@pytest.mark.parametrize("input_fn", [generator, WithStateDict, WithGetState])
def test_a_restart_at_any_batch_repeats_and_skips_nothing(input_fn, caplog):
    straight = drain(open_cursor(input_fn, seed=0, num_epochs=2))
    assert len(straight) == 6
    for stop in range(7):
        assert interrupted(input_fn, stop, num_epochs=2) == straight
    assert not caplog.records


@pytest.mark.parametrize("input_fn", [WithStateDict, WithGetState])
def test_an_input_with_its_own_state_is_not_replayed(input_fn):
    fetches = []
    first = open_cursor(input_fn, seed=0)
    second = open_cursor(input_fn, seed=0, before_fetch=lambda _, index: fetches.append(index))
    first.take(), first.take()
    second.load_state_dict(first.state_dict())
    second.take()
    assert [index for index in fetches if 0 <= index < 100] == [2]


def test_a_shuffled_data_loader_resumes_exactly_when_before_fetch_seeds_it(caplog):
    loader = torch.utils.data.DataLoader(torch.arange(12), batch_size=4, shuffle=True)
    options = {"num_epochs": 2, "before_fetch": lambda epoch, index: torch.manual_seed(100 * epoch + index + 1)}
    with torch.random.fork_rng():
        assert interrupted(lambda: loader, 4, **options) == drain(open_cursor(lambda: loader, seed=0, **options))
    assert not caplog.records


def test_an_input_that_does_not_repeat_itself_gets_one_warning(caplog):
    counter = itertools.count()
    assert len(interrupted(lambda: [np.array([next(counter)]) for _ in range(4)], 2)) == 4
    assert ["does not repeat" in record.message for record in caplog.records] == [True]


def test_an_iterator_made_outside_input_fn_resumes_but_has_no_second_pass():
    first, batches = open_cursor(generator, seed=0), generator()
    first.take()
    second = open_cursor(lambda: batches, seed=0, num_epochs=2)
    second.peek()
    second.load_state_dict(first.state_dict())
    assert second.take()[0]["x"].tolist() == [2, 3]
    with pytest.raises(ConfigError, match="already used up"):
        drain(second)


def test_a_failure_never_looks_like_the_end():
    cursor = open_cursor(lambda: (np.array([1 // n]) for n in [0]), seed=0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            cursor.take()


def test_every_form_of_batch_becomes_a_dict_and_labels():
    tensor = torch.ones(2)
    cursor = open_cursor(lambda: [[tensor, tensor], {"a": tensor}, (pd.DataFrame({"b": [1]}), pd.Series([2]))], seed=0)
    assert (cursor.remaining, cursor.identity) == (3, None)
    features, labels = cursor.take()
    assert features["x"] is labels is tensor
    assert cursor.take() == ({"a": tensor}, None)
    features, labels = cursor.take()
    assert (features["b"].tolist(), labels.tolist()) == ([1], [2])


def test_one_batch_in_place_of_an_iterable_is_refused():
    with pytest.raises(ConfigError, match="For a single batch"):
        open_cursor(lambda: ({"x": np.ones(2)}, np.ones(2)), seed=0)
