import itertools
import threading

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from estimator.data import Dataset, SparseTensor, as_input_fn, count_rows, open_cursor
from estimator.errors import ConfigError, DataError, EndOfInput
from estimator.run.checkpoints import tree


def numbers(count=10):
    return Dataset.from_arrays(np.arange(count), np.arange(count))


def drain(cursor):
    batches = []
    while cursor.remaining:
        batches.append(cursor.take()[0]["x"].tolist())
    with pytest.raises(EndOfInput):
        cursor.peek()
    return batches


def labels_of(dataset):
    return [labels.tolist() for _, labels in dataset]


class Counted:
    """A source of the numbers below `length` that notes how many rows it was asked for."""

    name = "counted"

    def __init__(self, length, window_rows=8, block_rows=None):
        self.length, self.window_rows, self.block_rows, self.rows_read = length, window_rows, block_rows, 0

    def __len__(self):
        return self.length

    def read(self, rows):
        self.rows_read += len(rows)
        return {"x": rows}, rows


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    length=st.integers(1, 40),
    size=st.integers(1, 12),
    epochs=st.integers(1, 3),
    stop=st.integers(0, 20),
    block_rows=st.sampled_from([None, 1, 3]),
    shards=st.integers(1, 3),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_any_chain_gives_each_example_once_an_epoch_and_resumes(length, size, epochs, stop, block_rows, shards, flags):
    shuffle, span, drop, ahead = flags
    data = Dataset(Counted(length, block_rows=block_rows)).shard(shards, shards - 1)
    data = data.shuffle() if shuffle else data
    data = data.repeat(epochs).batch(size, drop) if span else data.batch(size, drop).repeat(epochs)
    data = data.map(lambda x, y, rng: (x["x"] + rng.random() / 2, y), random=True, num_threads=1 + ahead)
    data = data.prefetch(3) if ahead else data

    straight = drain(open_cursor(data, seed=5))
    assert len(straight) == data.batches
    if drop:
        assert all(len(batch) == size for batch in straight)
    else:
        seen = np.array(list(itertools.chain(*straight)), int).reshape(epochs, -1)
        assert np.sort(seen).tolist() == [list(range(shards - 1, length, shards))] * epochs

    first, second = open_cursor(data, seed=5), open_cursor(data, seed=5)
    before = [first.take()[0]["x"].tolist() for _ in straight[:stop]]
    if first.remaining:
        first.peek()
    second.load_state_dict(tree.copy(first.state_dict()))
    assert before + drain(second) == straight


def test_batches_cross_epochs_only_if_repeat_comes_first():
    assert labels_of(numbers(3).batch(2).repeat(2)) == [[0, 1], [2], [0, 1], [2]]
    assert labels_of(numbers(3).repeat(2).batch(2)) == [[0, 1], [2, 0], [1, 2]]


def test_the_order_depends_on_the_epoch_and_on_the_seed_of_the_run_unless_one_is_given():
    def orders(data, seed):
        return drain(open_cursor(data.batch(50), seed=seed, num_epochs=2))

    first, second = orders(numbers(50).shuffle(), 1)
    assert first != second
    assert orders(numbers(50).shuffle(), 2)[0] != first
    assert orders(numbers(50).shuffle(seed=1), 2) == [first, second]


def test_resuming_far_into_a_run_reads_only_the_next_window():
    source = Counted(1000)
    cursor = open_cursor(Dataset(source).shuffle().batch(4).repeat(), seed=0)
    cursor.load_state_dict({**cursor.state_dict(), "epoch": 10**9, "offset": 500})
    cursor.take()
    assert source.rows_read == 8
    assert cursor.endless and cursor.remaining is None


def test_another_batch_size_and_more_epochs_continue_from_the_same_example():
    first, second = open_cursor(numbers(6).batch(4), seed=0), open_cursor(numbers(6).batch(3), seed=0, num_epochs=2)
    first.take()
    second.load_state_dict(first.state_dict())
    assert first.identity == second.identity != open_cursor(Dataset.from_arrays(np.ones(6)).batch(4), seed=0).identity
    assert drain(second) == [[4, 5], [0, 1, 2], [3, 4, 5]]


def test_a_map_before_batch_sees_single_examples_and_cannot_harm_the_arrays():
    x = np.ones((4, 2))

    def double(features, labels):
        assert features["x"].shape == (2,)
        features["x"] *= 2
        return features, labels

    assert [f["x"].sum() for f, _ in Dataset.from_arrays(x).map(double).batch(4).repeat(2)] == [16, 16]
    assert x.sum() == 8


def test_the_order_holds_when_a_later_thread_finishes_first():
    second_done = threading.Event()

    def overtake(features, labels):
        assert labels[0] != 0 or second_done.wait(10)
        if labels[0] == 1:
            second_done.set()
        return features, labels

    assert labels_of(numbers(4).batch(1).map(overtake, num_threads=2)) == [[0], [1], [2], [3]]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_failing_map_fails_in_its_turn_and_never_looks_like_the_end(threads):
    def fail_at_two(features, labels):
        return features, 1 // (2 - int(labels[0]))

    cursor = open_cursor(numbers().batch(1).map(fail_at_two, num_threads=threads).prefetch(4), seed=0)
    cursor.take(), cursor.take()
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            cursor.take()


def test_data_frames_keep_their_names_and_their_missing_values():
    frame = pd.DataFrame({"n": pd.array([1, None], "Int64"), "t": ["a", None]}, index=[7, 3])
    [(features, labels)] = as_input_fn(frame, pd.Series([0, 1], [7, 3]), None, batch_size=None, training=False)()
    np.testing.assert_array_equal(features["n"], [1, np.nan])
    assert (features["t"].tolist(), labels.tolist()) == (["a", ""], [0, 1])


def test_sparse_rows_can_be_sliced_and_shuffled():
    tags = SparseTensor([[0, 0], [0, 1], [2, 0]], ["a", "b", "c"], [3, 2])
    part = {"tags": tags[1:3]}
    assert (count_rows(part), part["tags"].indices.tolist(), part["tags"].values.tolist()) == (2, [[1, 0]], ["c"])
    for features, [row] in Dataset.from_arrays({"tags": tags}, [0, 1, 2]).shuffle().batch(1):
        assert features["tags"].values.tolist() == [["a", "b"], [], ["c"]][row]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Dataset.from_arrays([1, 2], [1]), DataError, "2 rows, but 'y' has 1"),
        (lambda: Dataset.from_arrays({"a": [1], "b": [1, 2]}), DataError, "'b' has 2"),
        (lambda: Dataset.from_arrays([]), DataError, "no rows"),
        (lambda: Dataset.from_arrays(iter([1])), DataError, "input_fn"),
        (lambda: numbers().batch(0), ConfigError, "batch_size must be a whole number, 1 or more"),
        (lambda: numbers().shard(2, 2), ConfigError, "between 0 and 1"),
        (lambda: open_cursor(numbers(), seed=0), ConfigError, "batch"),
        (lambda: open_cursor(numbers().batch(2).repeat(), seed=0, num_epochs=2), ConfigError, "without end"),
        (lambda: as_input_fn(None, None, list, batch_size=2, training=True), ConfigError, "with batch_size"),
        (lambda: as_input_fn(None, None, None, batch_size=None, training=True), ConfigError, "no input"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
