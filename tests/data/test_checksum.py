import gzip
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pandas as pd
import pytest

from estimator import Dataset, SparseTensor, read_csv, read_parquet
from estimator.data import open_cursor
from estimator.data.checksum import checksum_of, checksum_of_many
from estimator.data.tfrecord.inputs import text, tfrecord
from estimator.data.tfrecord.record_formats import TFRecordWriter
from estimator.distribute import Distribution
from estimator.distribute.input_sharding import ShardedCursor

ROWS = 3000


def cursor_over(batches):
    return open_cursor(lambda: batches, seed=0)


def checksum(batches):
    return cursor_over(batches.batch(8) if isinstance(batches, Dataset) else batches).checksum


def table(row=None, column=None):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"size": rng.random(ROWS).round(3), "town": [f"t{i % 7}" for i in range(ROWS)], "y": np.arange(ROWS) % 3}
    )
    if column:
        frame.loc[row, column] += "x" if column == "town" else 1
    return frame


def saved(frame, path, **options):
    frame.to_parquet(path, **options) if path.suffix == ".parquet" else frame.to_csv(path, index=False, **options)
    return path


def records(frame, path, compression=None):
    with TFRecordWriter(path, compression) as writer:
        for line in frame.to_csv(index=False, header=False).splitlines():
            writer.write(line.encode())
    return path


def sparse(frame):
    indices = np.stack([np.arange(ROWS), frame.y], axis=1)
    return Dataset.from_arrays({"towns": SparseTensor(indices, frame.town, [ROWS, 4]), "size": frame["size"]})


SOURCES = {
    "frame": lambda frame, folder: Dataset.from_arrays(frame[["size", "town"]], frame.y),
    "objects": lambda frame, folder: Dataset.from_arrays(frame.to_numpy()),
    "records": lambda frame, folder: Dataset.from_arrays(frame.to_records()),
    "sparse": lambda frame, folder: sparse(frame),
    "csv": lambda frame, folder: read_csv(saved(frame, folder / "a.csv"), label="y"),
    "spooled": lambda frame, folder: read_csv(saved(frame, folder / "a.csv"), label="y", max_memory_mb=0.001),
    "parquet": lambda frame, folder: read_parquet(saved(frame, folder / "a.parquet"), label="y"),
    "tfrecord": lambda frame, folder: tfrecord(records(frame, folder / "a")),
    "text": lambda frame, folder: text(saved(frame, folder / "a.csv")),
    "list": lambda frame, folder: [
        (frame[["size", "town"]][i : i + 500], frame.y[i : i + 500]) for i in range(0, ROWS, 500)
    ],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_one_edited_cell_changes_the_checksum(kind, tmp_path):
    edits = [(None, None), (0, "town"), (1234, "size"), (1501, "town"), (2047, "y"), (ROWS - 1, "size")]
    checksums = [checksum(SOURCES[kind](table(*edit), tmp_path)) for edit in edits]

    assert len(set(checksums)) == len(edits)
    assert checksum(SOURCES[kind](table(), tmp_path)) == checksums[0]


def test_a_table_has_one_checksum_however_it_is_saved_and_read(tmp_path):
    frame = table()
    halves = [saved(frame[:999], tmp_path / "1.csv"), saved(frame[999:], tmp_path / "2.csv")]
    inputs = [
        SOURCES["frame"](frame.astype({"y": "int32", "town": "category"}), tmp_path).map(lambda x, y: (x, y + 1)),
        read_csv(saved(frame, tmp_path / "a.csv.gz"), label="y", shuffle=True, num_epochs=None),
        read_csv(
            saved(frame, tmp_path / "b.csv", lineterminator="\r\n", sep=";", encoding="utf-8-sig"),
            label="y",
            decimal=".",
        ),
        read_csv(saved(frame[["y", "town", "size"]], tmp_path / "c.csv"), label="y", max_memory_mb=0.001),
        read_csv(halves, label="y"),
        read_parquet(saved(frame, tmp_path / "a.parquet", compression="zstd", row_group_size=77), label="y"),
        SOURCES["list"](frame, tmp_path),
    ]

    assert len({checksum(each) for each in inputs}) == 1
    assert [cursor_over(each).description for each in (inputs[1], inputs[4], inputs[6])] == [
        "a.csv.gz, 3,000 rows",
        "1.csv and 1 other file, 3,000 rows",
        "a list, 6 batches",
    ]


def test_records_have_one_checksum_however_they_are_saved(tmp_path):
    lines = [random.Random(size).randbytes(size).hex().encode() for size in (3, 0, 700_000, 5, 400_000, 1)]
    (tmp_path / "unix").write_bytes(b"\n".join(lines) + b"\n")
    (tmp_path / "windows").write_bytes(gzip.compress(b"\xef\xbb\xbfheader\r\n" + b"\r\n".join(lines), 1))
    for name, compression, part in [("all", None, lines), ("part1", "gzip", lines[:3]), ("part2", "gzip", lines[3:])]:
        with TFRecordWriter(tmp_path / name, compression) as writer:
            for line in part:
                writer.write(line)

    assert checksum(text(tmp_path / "unix")) == checksum(
        text(tmp_path / "windows", compression="gzip", skip_header_lines=1)
    )
    assert checksum(tfrecord(tmp_path / "all")) == checksum(
        tfrecord(tmp_path / "part*", compression="gzip", keyed=True)
    )


@pytest.mark.parametrize("kind", ["frame", "sparse", "spooled", "tfrecord"])
def test_a_shard_is_known_by_its_own_rows(kind, tmp_path):
    before, after = (
        [checksum(SOURCES[kind](frame, tmp_path).shard(2, i)) for i in (0, 1)]
        for frame in (table(), table(1501, "town"))
    )

    assert before[0] == after[0] and before[1] != after[1]


def test_a_split_is_known_by_its_own_rows(tmp_path):
    def splits(frame):
        return {checksum(read_csv(saved(frame, tmp_path / "a.csv"), split=each)) for each in [(0, 0.8), (0.8, 1)]}

    assert len(splits(table()) | splits(table(1501, "size"))) == 3


def test_arrays_that_are_edited_in_place_get_a_new_checksum():
    x = np.zeros((ROWS, 200))
    dataset = Dataset.from_arrays(x)
    before = checksum(dataset)
    x[1501, 77] = 1e-300

    assert checksum(dataset) != before


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (np.array(["ab", "c"]), np.array(["a", "bc"]), False),
        (np.array(["1", 2], object), np.array([1, "2"], object), False),
        (np.zeros((2, 2, 3)), np.zeros((2, 3, 2)), False),
        ({"a": [1], "b": [2]}, {"a": [2], "b": [1]}, False),
        (np.array([1, 2], "M8[ns]"), np.array([1, 3], "M8[ns]"), False),
        (pd.Series([[1], [2, 3]]), pd.Series([[1, 2], [3]]), False),
        (np.array(["ab", "é"]), np.array(["ab", "é"], object), True),
        (np.array(["2020-01-01", "NaT"], "M8[ns]"), np.array(["2020-01-01", "NaT"], "M8[s]"), True),
        (np.array([np.nan, 1]), np.array([-np.nan, 1], ">f8"), True),
        (np.eye(3, k=1), np.asfortranarray(np.eye(3, k=1)), True),
    ],
)
def test_values_count_and_their_storage_does_not(first, second, is_same):
    assert (checksum(Dataset.from_arrays(first)) == checksum(Dataset.from_arrays(second))) == is_same


def test_the_checksum_is_the_same_in_every_process_and_release():
    code = (
        "import numpy as np; from estimator import Dataset; from estimator.data import open_cursor;"
        "x = {'a': [0.5, np.nan], 'b': ['é', ''], 'c': np.array([{'p', 'q', 'r'}, object()])};"
        "print(open_cursor(Dataset.from_arrays(x, [1, 2]).batch(1), seed=0).checksum)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "0f10039bd6bed1fd"


@pytest.mark.parametrize("kind", ["tensors", "list", "array", "subset"])
def test_a_data_loader_is_known_by_its_dataset_without_drawing_a_random_number(kind):
    torch = pytest.importorskip("torch")
    data = torch.utils.data

    def loader_checksum(x, **options):
        tensors = data.TensorDataset(x.bfloat16(), torch.arange(len(x)))
        datasets = {
            "tensors": tensors,
            "list": list(tensors),
            "array": x.numpy(),
            "subset": data.Subset(tensors, range(40)),
        }
        cursor = cursor_over(data.DataLoader(datasets[kind], **options))
        state = torch.get_rng_state()
        assert cursor.checksum and torch.equal(state, torch.get_rng_state())
        return cursor.checksum

    x = torch.zeros(50, 3)
    before = loader_checksum(x, batch_size=4)
    assert loader_checksum(x, batch_size=7, shuffle=True) == before
    x[33, 1] = 1
    assert loader_checksum(x, batch_size=4) != before


def test_a_dataset_that_loads_its_examples_is_known_by_its_length():
    data = pytest.importorskip("torch").utils.data

    class Noise(data.Dataset):
        def __init__(self, length):
            self.length = length

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            raise AssertionError("No example may be loaded.")

    first, same, longer = (checksum(data.DataLoader(Noise(length))) for length in (5, 5, 6))
    assert first == same != longer


def test_a_generator_has_no_checksum_and_loses_no_batch():
    cursor = cursor_over((np.full(2, i), None) for i in range(3))

    assert (cursor.checksum, cursor.description) == (None, "a generator")
    assert cursor.take()[0]["x"].tolist() == [0, 0]


def sharded(inputs):
    """Opens each input as one worker of a job whose workers are threads."""
    barrier, gathered = Barrier(len(inputs)), [None] * len(inputs)

    class Worker(Distribution):
        def gather(self, value, purpose):
            gathered[self.rank] = value
            barrier.wait(10)
            return gathered

    def open_as(rank):
        worker = Worker()
        worker.rank, worker.num_replicas = rank, len(inputs)
        return ShardedCursor(cursor_over(inputs[rank]), worker)

    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(open_as, range(len(inputs))))


def test_workers_share_an_input_only_if_every_cell_agrees(caplog):
    same, edited = (Dataset.from_arrays(frame).batch(8) for frame in (table(), table(1501, "size")))
    alone = cursor_over(same)
    assert alone.identity == cursor_over(edited).identity

    for cursor in sharded([same, same]):
        assert (cursor.checksum, len(cursor.take()[0]["y"])) == (alone.checksum, 4)
    assert not caplog.text

    first, second = sharded([same, edited])
    assert first.checksum == second.checksum != alone.checksum
    assert (first.identity, len(first.take()[0]["y"])) == (alone.identity, 8)
    assert "alike but not equal" in caplog.text


def test_many_small_items_have_one_checksum_whether_taken_by_column_or_one_by_one():
    rng = random.Random(0)
    cells = [1, 2.5, None, "é", b"x", True, [1, 2], np.arange(2), (1, "a"), {"k": 1}]
    alike = [({"a": row, "b": str(row), "c": rng.choice(cells)}, row % 2) for row in range(600)]
    for items in (alike, [*alike, ({"b": 1, "a": 2}, None), (1, 2, 3)], [rng.choice(cells) for _ in range(600)], [()]):
        assert checksum_of_many(items) == checksum_of(items) != checksum_of_many([*items, 0])
