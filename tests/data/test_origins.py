"""Each file here holds, in every row, the label that the row should get."""

import csv
import gzip
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from estimator.data import Dataset, TFRecordWriter, as_input_fn, open_cursor, read_csv, read_parquet
from estimator.data.cursor import peek_or_none
from estimator.data.origins import origins
from estimator.data.tfrecord import inputs
from estimator.distribute import Distribution
from estimator.distribute.input_sharding import ShardedCursor


def assert_traced(cursor, expected):
    """Checks all batches against `expected(features)`, and returns their labels."""
    seen = []
    while peek_or_none(cursor):
        state, labels = cursor.state_dict(), origins(cursor)
        assert cursor.state_dict() == state
        assert labels == expected(cursor.take()[0])
        seen += labels
    assert seen
    return seen


def written(features):
    return [each.decode() if isinstance(each, bytes) else each for each in features["x"]]


def indices(features):
    return [f"index {int(each)}" for each in features["x"]]


def write_csv(path, name=None, rows=60, ending="\n", encoding="utf-8"):
    lines = ["Quarterly report", "", "x,note,y"]
    clutter = [[], [""], [",,"], ["too,few"], ["unlabelled,a,"], ["   "], []]
    for row in range(rows):
        lines += clutter[row % 7]
        note = ["plain", '"two\n\nlines, ""quoted"""', 'a 5" nail'][row % 3]
        lines += f"{name or path.name}:{len(lines) + 1},{note},1".split("\n")
    data = ending.join(lines).encode(encoding)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_csv_row_is_traced_to_the_line_it_starts_on(tmp_path, name, ending, encoding):
    path = write_csv(tmp_path / name, ending=ending, encoding=encoding)
    dataset = read_csv(path, label="y", skip_bad_rows=True, encoding=encoding.removesuffix("-sig"), shuffle=True)
    assert len(assert_traced(open_cursor(dataset, seed=1), written)) == 60


@pytest.mark.parametrize("max_memory_mb", [128, 0.001])
@pytest.mark.parametrize("drop_remainder", [False, True])
def test_rows_are_traced_through_files_splits_shards_and_epochs(tmp_path, max_memory_mb, drop_remainder):
    for place, name in {"p/a/t.csv": "a/t.csv", "p/b/t.csv": "b/t.csv", "p/b/u.csv": "u.csv"}.items():
        write_csv(tmp_path / place, name)
    options = {"skip_bad_rows": True, "split": (0.2, 0.9), "max_memory_mb": max_memory_mb}
    dataset = read_csv(tmp_path / "p/*/*.csv", label="y", **options).shard(2, 1).shuffle().batch(11, drop_remainder)
    seen = assert_traced(open_cursor(dataset.prefetch(2), seed=5, num_epochs=3), written)
    assert {label.partition(":")[0] for label in seen} == {"a/t.csv", "b/t.csv", "u.csv"}


def test_long_cells_and_several_chunks(tmp_path):
    path, limit = tmp_path / "t.csv", csv.field_size_limit()
    path.write_text("".join(f"t.csv:{n},{'a' * 200_000},{n % 4 or ''}\n" for n in range(1, 31)))
    dataset = read_csv(path, names=["x", "note", "y"], label="y", skip_bad_rows=True)
    assert len(assert_traced(open_cursor(dataset, seed=0), written)) == 23
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("change", [lambda path: path.write_text("x,y\n\na,1\n"), lambda path: path.unlink()])
def test_no_line_is_given_for_a_file_that_has_changed_since(tmp_path, change):
    (path := tmp_path / "t.csv").write_text("x,y\na,1\n")
    cursor = open_cursor(read_csv(path, label="y"), seed=0)
    change(path)
    assert origins(cursor) is None


def test_parquet_rows(tmp_path):
    for name, rows in {"a.parquet": 9000, "b.parquet": 10}.items():
        table = {"x": [f"{name} row {n}" for n in range(rows)], "y": [n % 5 or None for n in range(rows)]}
        pq.write_table(pa.table(table), tmp_path / name)
    dataset = read_parquet(tmp_path / "*", label="y", skip_bad_rows=True, shuffle=True, split=(0, 0.3))
    assert_traced(open_cursor(dataset, seed=0), written)


def test_tfrecords_in_batches_that_span_epochs(tmp_path):
    for name in ("a.tfrecord", "b.tfrecord"):
        with TFRecordWriter(tmp_path / name) as writer:
            for n in range(7):
                writer.write({"x": f"{name} record {n}"} if n != 2 else {"other": 1})
    options = {"shuffle": True, "num_epochs": 5, "batch_size": 29, "skip_bad_records": True}
    dataset = inputs.tfrecord(tmp_path / "*", features={"x": "string"}, **options)
    assert len(assert_traced(open_cursor(dataset, seed=0), written)) == 60


def test_lines_of_text(tmp_path):
    text = "\ufeff" + "".join(f"t.gz:{n}\r\n" for n in range(1, 20))
    (tmp_path / "t.gz").write_bytes(gzip.compress(text.encode()))
    dataset = inputs.text(tmp_path / "t.gz", skip_header_lines=2, compression="gzip", shuffle=True, batch_size=4)
    assert len(assert_traced(open_cursor(dataset, seed=0), written)) == 17


def test_a_data_frame_is_traced_by_position_after_a_resume():
    frame = pytest.importorskip("pandas").DataFrame({"x": range(20)}, index=range(100, 120))
    dataset = Dataset.from_arrays(frame).shuffle(seed=9).repeat(3).batch(7)
    first, resumed = open_cursor(dataset, seed=0), open_cursor(dataset, seed=0)
    first.take()
    resumed.load_state_dict(first.state_dict())
    assert len(assert_traced(resumed, indices)) == 53
    assert origins(resumed) is None


def test_unknown_origins_are_none():
    dataset = Dataset.from_arrays(np.arange(8)).batch(4)
    assert origins(open_cursor(dataset.map(lambda x, y: (x["x"][:3], y)), seed=0)) is None
    assert origins(open_cursor(lambda: list(dataset), seed=0)) is None


class Worker(Distribution):
    """One of three workers, each in a thread."""

    num_replicas = 3

    def __init__(self, rank, values, barrier):
        self.rank, self._values, self._barrier = rank, values, barrier

    def gather(self, value, purpose=""):
        self._values[self.rank] = value
        self._barrier.wait(10)
        return list(self._values)


@pytest.mark.parametrize("kind", ["plain", "mapped", "sharded"])
def test_each_worker_gets_the_labels_of_its_own_rows(kind):
    dataset = Dataset.from_arrays(np.arange(19)).shuffle().batch(6)
    dataset = dataset.map(lambda x, y: (x, y)) if kind == "mapped" else dataset
    values, barrier, cursors = [None] * 3, threading.Barrier(3), {}

    def open_worker(rank):
        worker, own = Worker(rank, values, barrier), dataset.shard(3, rank) if kind == "sharded" else dataset
        cursors[worker] = ShardedCursor(open_cursor(own, seed=0), worker)

    threads = [threading.Thread(target=open_worker, args=[rank]) for rank in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    seen = []
    for worker, cursor in cursors.items():
        for _ in range(4):
            labels, (features, _) = origins(cursor), cursor.take()
            assert labels == ([] if worker.idle else indices(features))
            seen += labels
    assert sorted(seen) == sorted(f"index {n}" for n in range(19))


@pytest.mark.parametrize("kind", ["plain", "generator", "workers", "persistent", "batch_sampler"])
def test_a_data_loader_gives_its_indices(kind):
    torch = pytest.importorskip("torch")
    data = torch.utils.data

    def open_loader():
        torch.manual_seed(0)
        rows, options = data.TensorDataset(torch.arange(23)), {"batch_size": 4, "shuffle": True}
        options |= {
            "generator": {"generator": torch.Generator().manual_seed(1)},
            "workers": {"num_workers": 1},
            "persistent": {"num_workers": 2, "persistent_workers": True},
            "batch_sampler": {
                "batch_size": None,
                "shuffle": None,
                "sampler": data.BatchSampler(data.RandomSampler(rows), 4, drop_last=False),
            },
        }.get(kind, {})
        loader = data.DataLoader(rows, **options)
        return open_cursor(lambda: loader, seed=0, num_epochs=2)

    plain = open_loader()
    expected = [label for _ in range(12) for label in indices(plain.take()[0])]
    plain.close()
    cursor = open_loader()
    assert assert_traced(cursor, indices) == expected
    cursor.close()

    if kind == "generator":
        resumed = open_loader()
        first = open_loader()
        for _ in range(8):
            first.take()
        resumed.load_state_dict(first.state_dict())
        assert assert_traced(resumed, indices) == expected[31:]


def test_a_data_loaders_examples_are_counted_by_their_labels():
    torch = pytest.importorskip("torch")

    def packed(examples):
        rows = torch.tensor(examples)
        return {"tokens": rows.repeat_interleave(3), "x": rows}, rows

    loader = torch.utils.data.DataLoader(range(10), batch_size=4, shuffle=True, collate_fn=packed)
    bare = as_input_fn(loader, None, None, batch_size=None, training=True)
    assert len(assert_traced(open_cursor(bare, seed=0, num_epochs=2), indices)) == 20
