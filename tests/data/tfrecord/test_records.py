import gzip
import os
import shutil
import struct
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import estimator
from estimator import FixedLenFeature, RunConfig, TextLineReader, TFRecordReader, TFRecordWriter, VarLenFeature
from estimator import read_batch_examples as read_examples
from estimator import read_batch_record_features as read_features
from estimator.data import open_cursor
from estimator.errors import ConfigError, DataError
from estimator.storage.framing import masked_crc
from tests.helpers import Crash, LeastSquares, Losses, crash_at, make_rows, weights_of

ID = {"id": FixedLenFeature([], "int64")}
KINDS = ["arrays", "csv", "parquet", "text", "tfrecord", "gzip", "zlib"]


def write(path, records, compression=None):
    with TFRecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return path


def numbered(path, count, start=0):
    return write(path, ({"id": n} for n in range(start, start + count)))


def ids(dataset):
    return [n for features, _ in dataset for n in features["id"].tolist()]


def parse_line(line):
    *x, y = map(float, line.split(b","))
    return np.array(x), y


def dataset_of(kind, path, x, y):
    """Saves the rows in one of the formats, and returns them in endless shuffled batches of 4."""
    if kind == "arrays":
        return estimator.Dataset.from_arrays(x, y).shuffle().repeat().batch(4)
    if kind in ("csv", "text"):
        np.savetxt(path, np.column_stack([x, y]), delimiter=",", header="a,b,c,y", comments="")
    if kind == "text":
        return read_examples(path, 4, TextLineReader(1), True, None, queue_capacity=50, parse_fn=parse_line)
    if kind == "parquet":
        pq.write_table(pa.table([*x.T, y], names=list("abcy")), path)
    if kind in ("csv", "parquet"):
        table = getattr(estimator, f"read_{kind}")(path, label="y", batch_size=4, shuffle=True, num_epochs=None)
        return table.map(lambda columns, labels: (np.column_stack(list(columns.values())), labels))
    compression = None if kind == "tfrecord" else kind
    write(path, ({"x": row, "y": label} for row, label in zip(x, y, strict=True)), compression)
    features = {"x": FixedLenFeature([3], "float32"), "y": FixedLenFeature([], "float32")}
    return estimator.read_batch_features(path, 4, features, TFRecordReader(compression), True, None, 50, label="y")


@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_inside_an_epoch_gives_the_same_bits_even_if_the_file_has_moved(tmp_path, kind):
    def train(folder, file, *monitors):
        model = LeastSquares(tmp_path / folder, RunConfig(tf_random_seed=1, save_checkpoints_steps=100))
        return model.fit(input_fn=dataset_of(kind, tmp_path / file, *make_rows(176)), max_steps=300, monitors=monitors)

    with pytest.raises(Crash):
        train("resumed", "here", crash_at(130))
    resumed, straight = train("resumed", "there", after := Losses()), train("straight", "here", whole := Losses())

    assert after.by_step == {step: whole.by_step[step] for step in range(101, 301)}
    assert weights_of(resumed) == weights_of(straight)


@pytest.mark.parametrize("kind", KINDS)
def test_resuming_at_step_100_000_is_a_seek_and_each_evaluation_starts_afresh(tmp_path, kind):
    seen = []
    dataset = dataset_of(kind, tmp_path / "data", *make_rows(400))
    cursor = open_cursor(dataset.map(lambda *batch: seen.append(1) or batch), seed=0)
    cursor.load_state_dict(cursor.state_dict() | {"epoch": 1000, "offset": 40})
    cursor.take()
    cursor.close()
    model = LeastSquares(tmp_path / "run").fit(input_fn=dataset, max_steps=1)

    assert len(seen) < 15
    assert model.evaluate(input_fn=dataset, steps=3) == model.evaluate(input_fn=dataset, steps=3)


@pytest.mark.parametrize("capacity", [11, 80, 300])
def test_no_more_than_the_capacity_is_read_after_a_seek(tmp_path, capacity):
    parsed, path = [], numbered(tmp_path / "f", 1000)
    dataset = read_examples(
        path, 10, TFRecordReader, True, None, parse_fn=lambda record: parsed.append(1) or 0, queue_capacity=capacity
    )
    cursor = open_cursor(dataset, seed=0)
    cursor.load_state_dict(cursor.state_dict() | {"epoch": 1000, "offset": 500})
    cursor.take()
    cursor.close()

    assert 10 <= len(parsed) <= capacity


def test_a_shuffle_mixes_all_files_and_threads_do_not_change_it(tmp_path):
    for shard in range(4):
        numbered(tmp_path / f"part-{shard}", 500, start=500 * shard)
    order = ids(read_features(tmp_path / "part-*", 50, ID, True, 2))
    threaded = read_features(tmp_path / "part-*", 50, ID, True, 2, 300, reader_num_threads=3, parser_num_threads=2)
    blocks = ids(read_features(tmp_path / "part-*", 50, ID, True, 1, 300, read_batch_size=20))

    assert sorted(order[:2000]) == sorted(order[2000:]) == sorted(blocks) == list(range(2000))
    assert order[:2000] != order[2000:] and {n // 500 for n in order[:50]} == {0, 1, 2, 3}
    assert ids(threaded) == order
    assert len({n // 20 for n in blocks[:100]}) < 15


def test_parse_fn_runs_in_as_many_threads_as_asked(tmp_path):
    together, path = threading.Barrier(3, timeout=30), numbered(tmp_path / "f", 3)

    def meet(record):
        together.wait()
        return record

    dataset = estimator.read_batch_features(path, 3, ID, TFRecordReader, False, 1, parser_num_threads=3, parse_fn=meet)

    assert ids(dataset) == [0, 1, 2]


def test_keys_and_labels_follow_their_records_and_a_moved_file_is_recognised(tmp_path):
    path = write(tmp_path / "f", ({"id": n, "a": n, "b": -n, "tags": ["t"] * (n % 3)} for n in range(40)))
    spec = dict.fromkeys(["id", "a", "b"], ID["id"]) | {"tags": VarLenFeature("string")}
    here, there = (
        estimator.read_keyed_batch_features(file, 1, spec, TFRecordReader, num_epochs=1, label=["a", "b"])
        for file in (path, shutil.copy(path, tmp_path / "copy"))
    )

    offsets = {}
    for features, labels in here:
        n = features["id"][0]
        offsets[n] = int(features["__key__"][0].removeprefix(b"%b:" % bytes(path)))
        assert labels.tolist() == [[n, -n]] and features["tags"].dense_shape.tolist() == [1, n % 3]
    assert sorted(offsets, key=offsets.get) == list(range(40))
    assert open_cursor(here, seed=0).identity == open_cursor(there, seed=0).identity


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_records_of_any_size_come_back(tmp_path, compression):
    records = [bytes(size) for size in (2**20 - 21, 0, 3 * 2**20, 5)] + [os.urandom(200_000), b"end"]
    path = write(tmp_path / "f", records, compression)
    path.write_bytes(path.read_bytes() * 2)  # As `cat` joins shards.

    dataset = read_examples([path, path], 5, TFRecordReader(compression), False, 1)

    assert [record for features, _ in dataset for record in features["x"]] == records * 4


@pytest.mark.parametrize(
    ("damage", "message", "lost", "logged"),
    [
        (lambda data: data[:80] + b"?" + data[81:], "record 3 at byte 62: the data", [72], "Skipped 1 bad record"),
        (lambda data: data[:-3], "record 10 at byte 279: the file ends", [79], "Skipped the rest of"),
        (lambda data: data[:248] + b"?" + data[249:], "record 9 at byte 248: the length", [78, 79], "from record 9"),
    ],
)
def test_one_damaged_shard_of_ten_is_named_or_skipped_on_request(tmp_path, caplog, damage, message, lost, logged):
    shards = [numbered(tmp_path / f"part-{shard}", 10, start=10 * shard) for shard in range(10)]
    shards[7].write_bytes(damage(shards[7].read_bytes()))

    with pytest.raises(DataError, match=f"clicks: .*part-7, {message}.*skip_bad_records"):
        ids(read_features(shards, 8, ID, num_epochs=1, name="clicks"))
    kept = ids(read_features(shards, 8, ID, False, 1, skip_bad_records=True))

    assert kept == [n for n in range(100) if n not in lost] and logged in caplog.text


def test_bad_examples_name_the_feature_and_are_counted(tmp_path, caplog):
    bad = {20: {"other": 1}, 21: {"id": 0.5}, 22: {"id": [1, 2]}, 23: b"\xff"}
    path = write(tmp_path / "f", (bad.get(n, {"id": n}) for n in range(50)))

    with pytest.raises(DataError, match=r"record 2 at byte 31: the feature 'id' is missing"):
        ids(read_features(write(tmp_path / "g", [{"id": 1}, {}]), 8, ID))
    assert ids(read_features(path, 8, ID, False, 1, skip_bad_records=True)) == [n for n in range(50) if n not in bad]
    assert "Skipped 4 bad records" in caplog.text


def test_lines_as_people_save_them_and_a_bad_one_by_its_number(tmp_path):
    path = tmp_path / "lines.gz"
    path.write_bytes(gzip.compress(b"\xef\xbb\xbf1\r\n2\r\nthree\r\n4"))

    def read(header, **options):
        dataset = read_examples(path, 9, TextLineReader(header, compression="gzip"), False, 1, parse_fn=int, **options)
        return next(iter(dataset))[0]["x"].tolist()

    assert read(0, skip_bad_records=True) == [1, 2, 4]
    with pytest.raises(DataError, match=r"lines\.gz, line 3: parse_fn raised ValueError"):
        read(1)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(("written", "read"), [("gzip", None), ("zlib", None), (None, "gzip"), ("gzip", "zlib")])
def test_the_wrong_compression_is_named_and_never_skipped(tmp_path, written, read, skip):
    path = write(tmp_path / "f", [b"record"], written)

    with pytest.raises(DataError, match=f"{read or written}.*`compression`"):
        read_examples(path, 1, TFRecordReader(read), skip_bad_records=skip)


def test_a_huge_length_is_refused_and_a_shrunken_file_is_no_end_of_input(tmp_path):
    length = struct.pack("<Q", 2**64 - 1)
    (tmp_path / "huge").write_bytes(length + struct.pack("<I", masked_crc(length)))
    dataset = read_features(numbered(tmp_path / "f", 10), 2, ID)
    numbered(tmp_path / "f", 5)

    with pytest.raises(DataError, match="at most 1 GiB"):
        read_features(tmp_path / "huge", 2, ID)
    with pytest.raises(DataError, match="shorter"):
        ids(dataset)


def test_a_failed_writer_leaves_the_old_file(tmp_path):
    path = numbered(tmp_path / "f", 3)

    with pytest.raises(DataError, match="not str"):
        write(path, [{"id": 9}, "text"])
    assert ids(read_features(path, 9, ID, False, 1)) == [0, 1, 2] and os.listdir(tmp_path) == ["f"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "y"}, "'y' must be described"),
        ({"label": "id"}, "nothing besides the label"),
        ({"parser_num_threads": 0}, "parser_num_threads"),
        ({"queue_capacity": 2}, "must exceed batch_size"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        read_features(numbered(tmp_path / "f", 3), 2, ID, **options)
