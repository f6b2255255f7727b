"""A DataLoader's batches follow from the seed alone, and resuming one loads nothing again."""

import contextlib
import random

import numpy as np
import pytest

from estimator.data import iterables, open_cursor
from estimator.errors import EndOfInput
from estimator.model.feed import EpochSetter
from estimator.run.checkpoints import tree

torch = pytest.importorskip("torch")

from torch.utils.data import (  # noqa: E402
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)

pytestmark = pytest.mark.filterwarnings("ignore")
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = {**WORKERS, "persistent_workers": True}


def stateful(*arguments, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*arguments, **options)


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


def generator():
    return torch.Generator().manual_seed(0)


class Augmented:
    """Draws from the global generators and from its own, and depends on its epoch."""

    def __init__(self, seed=0):
        self.transforms = [np.random.default_rng(seed), random.Random(seed)]
        self.epoch = 0
        self.loaded = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded += 1
        return np.array([np.sum(index), self.epoch, noise(), sum(each.random() for each in self.transforms)])


class Buckets:
    """A batch sampler whose generator carries on from epoch to epoch."""

    def __init__(self):
        self.rng = np.random.RandomState(0)

    def __iter__(self):
        return iter(self.rng.permutation(9).reshape(3, 3).tolist())


class Stream(IterableDataset):
    """Draws as a pass begins and for each example. The second worker has fewer of them."""

    def __init__(self):
        self.rng = random.Random(0)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        start = np.array([self.epoch, noise(), self.rng.random()])
        return (np.append(start, noise()) for _ in range(2 if getattr(get_worker_info(), "id", 0) else 8))


class Counted(IterableDataset):
    """Has a state, and goes back to its start when it runs out."""

    place = 0

    def __iter__(self):
        while self.place < (2 if getattr(get_worker_info(), "id", 0) else 11):
            self.place += 1
            yield np.array([self.place, noise()])
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Iterated(IterableDataset):
    def __iter__(self):
        return Countdown()


class Countdown:
    left = 7

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return np.array([self.left, noise()])

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class Tally(Augmented):
    def __getitem__(self, index):
        return np.append(super().__getitem__(index), self.loaded)

    def state_dict(self):
        return {"loaded": self.loaded}

    def load_state_dict(self, state):
        self.loaded = state["loaded"]


def seed(epoch, index):
    number = 1000 * epoch + index + 1
    torch.default_generator.manual_seed(number)
    np.random.seed(number + 1)
    random.seed(number)


def opened(batches):
    return open_cursor(lambda: batches, seed=0, num_epochs=3, before_fetch=seed, on_open=EpochSetter())


def read(cursor, count=1000):
    batches = []
    with contextlib.suppress(EndOfInput):
        while len(batches) < count:
            batches.append(cursor.take()[0]["x"].tolist())
    return batches


def resumed(batches, position):
    cursor = opened(batches)
    cursor.peek()  # As for `build`.
    cursor.load_state_dict(tree.copy(position))
    return cursor


def unbroken(batches):
    return read(opened(batches))


def broken(makers, stops):
    """Reads each number of batches from a new input, which resumes from the one before."""
    batches = []
    cursor = opened(makers[0]())
    for turn, count in enumerate(stops, 1):
        batches += read(cursor, count)
        cursor.epochs_done()
        cursor.close()
        cursor = resumed(makers[turn % len(makers)](), cursor.state_dict())
    return batches + read(cursor)


INDEXED = {
    "shuffled": lambda rows, **options: DataLoader(rows, 3, shuffle=True, **options),
    "generator": lambda rows, **options: DataLoader(rows, 3, shuffle=True, generator=generator(), **options),
    "weighted": lambda rows, **options: DataLoader(rows, 3, sampler=WeightedRandomSampler([1] * 10, 11), **options),
    "distributed": lambda rows, **options: DataLoader(rows, 2, sampler=DistributedSampler(rows, 2, 1), **options),
    "batch_sampler": lambda rows, **options: DataLoader(Subset(rows, range(9)), batch_sampler=Buckets(), **options),
    "whole batches": lambda rows, **options: DataLoader(
        rows, None, sampler=BatchSampler(RandomSampler(rows), 3, drop_last=False), **options
    ),
    "stateful": lambda rows, **options: stateful(rows, 3, shuffle=True, generator=generator(), **options),
    "stateful, torch's sampler": lambda rows, **options: stateful(rows, 3, sampler=RandomSampler(rows), **options),
}


@pytest.mark.parametrize("kind", INDEXED)
def test_an_indexed_loader_gives_the_same_batches_with_any_workers_and_restarts(kind, caplog):
    makers = [lambda options=options: INDEXED[kind](Augmented(), **options) for options in ({}, PERSISTENT, WORKERS)]
    expected = unbroken(makers[0]())

    assert len({repr(batch) for batch in expected}) == len(expected)
    assert unbroken(makers[1]()) == expected
    assert broken(makers[:1], [1] * len(expected)) == expected
    assert broken(makers[1:2], [2, 2, 3]) == expected
    assert broken(makers, [2, 3, 2]) == expected
    assert not caplog.records


def test_spawned_workers_give_the_same_batches():
    spawned = DataLoader(Augmented(), 3, True, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    assert unbroken(spawned) == unbroken(DataLoader(Augmented(), 3, True))


@pytest.mark.parametrize("kind", INDEXED)
def test_resuming_an_indexed_loader_loads_nothing_again(kind):
    first = opened(INDEXED[kind](Augmented()))
    read(first, 6)
    rows = Augmented()
    cursor = resumed(INDEXED[kind](rows), first.state_dict())
    rows.loaded = 0
    cursor.take()
    assert 1 <= rows.loaded <= 3


def test_batches_that_nothing_seeds_draw_different_numbers_in_workers():
    batches = read(open_cursor(lambda: DataLoader(Augmented(), 1, **PERSISTENT), seed=0, num_epochs=2))
    assert len({batch[0][2] for batch in batches}) == 20


def test_a_datasets_own_seed_still_counts():
    assert unbroken(DataLoader(Augmented(0), 3)) != unbroken(DataLoader(Augmented(1), 3))


def test_the_users_loader_is_left_as_it_was():
    def note_worker(worker):
        get_worker_info().dataset.epoch = 7

    loader = DataLoader(Augmented(), 5, worker_init_fn=note_worker, **PERSISTENT)
    before = dict(vars(loader))
    assert unbroken(loader)[0][0][1] == 7
    assert vars(loader) == before
    assert [batch[:, 0].tolist() for batch in loader] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


OTHERS = {
    "stream": lambda: DataLoader(Stream(), 3),
    "stream in workers": lambda: DataLoader(Stream(), 2, **WORKERS),
    "stream in persistent workers": lambda: DataLoader(Stream(), 2, **PERSISTENT),
    "stream in stateful workers": lambda: stateful(Stream(), 2, **PERSISTENT),
    "state": lambda: DataLoader(Counted(), 3),
    "state in workers": lambda: DataLoader(Counted(), 3, **WORKERS),
    "state in persistent workers": lambda: DataLoader(Counted(), None, **PERSISTENT),
    "state of the iterator": lambda: stateful(Iterated(), 3),
    "state of the iterator in workers": lambda: stateful(Iterated(), 3, **WORKERS),
    "state in a stateful loader": lambda: stateful(Counted(), 3),
    "state in stateful workers": lambda: stateful(Counted(), 3, snapshot_every_n_steps=2, **PERSISTENT),
    "indexed with a state": lambda: DataLoader(Subset(Tally(), range(10)), 3, shuffle=True),
    "indexed with a state in stateful workers": lambda: stateful(Tally(), 3, **PERSISTENT),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_streams_and_datasets_with_a_state_resume_exactly(kind, caplog):
    expected = unbroken(OTHERS[kind]())
    assert len({repr(batch) for batch in expected}) == len(expected)
    assert broken([OTHERS[kind]], [1, 3, 1, 3, 1]) == expected
    assert not caplog.records


def test_set_epoch_reaches_a_stream_in_persistent_workers():
    assert {row[0] for batch in unbroken(DataLoader(Stream(), 2, **PERSISTENT)) for row in batch} == {0, 1, 2}


@pytest.mark.parametrize(("options", "count"), [({}, 2), (WORKERS, 3)])
def test_a_dataset_with_a_state_is_not_read_again(options, count):
    first = opened(DataLoader(Counted(), 3, **options))
    read(first, count)
    rows = Counted()
    cursor = resumed(DataLoader(rows, 3, **options), first.state_dict())
    rows.place = 99  # Reading again would find nothing.
    assert [row[0] for row in read(cursor, 1)[0]] == [7, 8, 9]


@pytest.mark.parametrize(
    "wrap", [lambda rows: rows.batch(3), lambda rows: DataLoader(rows, 3), lambda rows: stateful(rows, 3, **PERSISTENT)]
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_loses_no_examples(wrap, shuffled):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": range(14)})
    made = []

    def make():
        stream = rows.to_iterable_dataset(2).map(dict, batched=True, batch_size=4)
        made.append((stream.shuffle(seed=1, buffer_size=6) if shuffled else stream).with_format("torch"))
        return wrap(made[-1])

    expected = unbroken(make())
    assert broken([make], [1, 1, 1, 3, 1]) == expected
    assert [len(list(stream)) for stream in made] == [14] * len(made)


class Opaque(Counted):
    def state_dict(self):
        return {"file": object()}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: DataLoader(Augmented(), 3, in_order=False, **WORKERS), "in_order=True"),
        (lambda: DataLoader(Opaque(), 3, **WORKERS), "of type object"),
        (lambda: DataLoader(Opaque(), 3), "of type object"),
        (lambda: (lambda loader: (yield from loader))(DataLoader(Augmented(), 3, **PERSISTENT)), "persistent workers"),
    ],
)
def test_an_input_that_may_not_resume_exactly_is_named_at_the_first_save(make, cause, caplog):
    cursor = opened(make())
    for _ in range(2):
        cursor.take()
        cursor.state_dict()
        assert [cause in record.message for record in caplog.records] == [True]
    cursor.close()


def test_a_sampler_that_does_not_repeat_itself_gets_a_warning(caplog):
    first = opened(DataLoader(Augmented(), 3, sampler=range(10)))
    first.take()
    resumed(DataLoader(Augmented(), 3, sampler=range(9, -1, -1)), first.state_dict()).take()
    assert "does not repeat" in caplog.text


def test_a_run_that_began_with_unseeded_workers_keeps_its_batches():
    class Unseeded(DataLoader):
        def __iter__(self):
            return super().__iter__()

    first = opened(Unseeded(Augmented(), 3, shuffle=True, **WORKERS))
    read(first, 2)
    position = {key: first.state_dict()[key] for key in ("epoch", "index", "first_batch", "own", "generators")}
    second = resumed(DataLoader(Augmented(), 3, shuffle=True, **WORKERS), position)
    batches = read(second, 3)
    third = resumed(DataLoader(Augmented(), 3, shuffle=True, **WORKERS), second.state_dict())
    assert batches + read(third) == read(first)


def test_reading_again_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(iterables, "_QUIET_SECONDS", -1)
    first = opened(DataLoader(Stream(), 1))
    read(first, 5)
    resumed(DataLoader(Stream(), 1), first.state_dict()).take()
    assert "batch 2 of 5" in capsys.readouterr().err
