"""Input past a reader's limit is refused by name, and input just within it is read."""

import gzip
import json
import os
import resource
import subprocess
import sys
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from estimator import (
    Dataset,
    Ensemble,
    LinearClassifier,
    TextLineReader,
    read_batch_examples,
    read_csv,
    read_excel,
    read_jsonl,
    read_parquet,
)
from estimator.data.tabular import json_lines, limits
from estimator.errors import DataError


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def labels_of(dataset):
    return [label for _, labels in dataset for label in labels.tolist()]


def workbook(*cells):
    book = openpyxl.Workbook()
    book.active.append(["a", "y"])
    book.active.append([1, 0])
    for cell in cells:
        book.active[cell] = "x"
    return book


READ_EACH = """
import sys, estimator.errors
for name in sys.argv[1:]:
    try:
        getattr(estimator, "read_" + name.split(".")[1].replace("xlsx", "excel"))(name, label="y")
    except estimator.errors.DataError as error:
        print(error)
"""


def test_small_files_that_would_take_gigabytes_are_refused_under_caps(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    endless = gzip.compress(b"a" * (1 << 20)) * 1200
    (tmp_path / "line.jsonl.gz").write_bytes(endless)
    (tmp_path / "line.csv.gz").write_bytes(endless)
    (tmp_path / "wide.csv.gz").write_bytes(gzip.compress(b"y" + b"," * 1_000_000 + b"\n") * 100)
    (tmp_path / "deep.jsonl").write_text('{"a": 1, "y": 1}\n{"y": 1, "a": ' + "[" * 200_000 + "]" * 200_000 + "}")
    write_lines(tmp_path / "keys.jsonl", ({f"id{n}": 1, "y": 1} for n in range(20_000)))
    workbook("XFD1048576").save(tmp_path / "corner.xlsx")
    causes = {
        "line.jsonl.gz": "line 1 is longer than the limit of 64 MiB",
        "line.csv.gz": "line 1: a row is longer than the limit of 4 MiB",
        "wide.csv.gz": "1,000,001 columns, and the limit is 100,000",
        "deep.jsonl": "line 2: this is not valid JSON (nested too deeply)",
        "keys.jsonl": "20,001 different keys",
        "corner.xlsx": "column XFD and row 1,048,576",
    }
    command = [sys.executable, "-c", READ_EACH, *causes]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, preexec_fn=cap, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    for (name, cause), message in zip(causes.items(), done.stdout.splitlines(), strict=True):
        assert name in message
        assert cause in message


@pytest.mark.parametrize("read", [read_csv, read_jsonl, read_parquet, read_excel])
def test_columns_are_read_up_to_the_limit(tmp_path, monkeypatch, read):
    path = tmp_path / "table"
    writers = {
        read_csv: lambda: path.write_text("a,y\n1,0\n"),
        read_jsonl: lambda: write_lines(path, [{"a": 1, "y": 0}]),
        read_parquet: lambda: pq.write_table(pa.table({"a": [1], "y": [0]}), path),
        read_excel: lambda: workbook().save(path),
    }
    writers[read]()
    monkeypatch.setattr(limits, "MAX_COLUMNS", 2)
    assert labels_of(read(path, label="y")) == [0]
    monkeypatch.setattr(limits, "MAX_COLUMNS", 1)
    with pytest.raises(DataError, match="2 columns, and the limit is 1"):
        read(path, label="y")


def test_keys_that_are_ids_do_no_harm_if_others_are_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_CELLS", 1000)
    path = write_lines(tmp_path / "rows.jsonl", ({f"id{n}": 1, "a": 1, "y": n} for n in range(4000)))
    assert labels_of(read_jsonl(path, label="y", columns=["a"])) == list(range(4000))


def test_long_parquet_rows_are_refused_unless_their_column_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 1000)
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"a": [1, 2], "text": ["x" * 2000, "z" * 2000], "y": [0, 1]}), path)
    with pytest.raises(DataError, match="longer than the limit"):
        read_parquet(path, label="y")
    assert labels_of(read_parquet(path, label="y", exclude=["text"])) == [0, 1]


@pytest.mark.parametrize("group_rows", [300, 3000])
def test_a_long_parquet_cell_is_refused_if_many_rows_repeat_it(tmp_path, monkeypatch, group_rows):
    monkeypatch.setattr(limits, "MAX_REPEATED_BYTES", 100)
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"text": [None, *["x" * 2000] * 999], "a": [1] * 1000, "y": [0] * 1000}), path, group_rows)
    with pytest.raises(DataError, match="repeats long cells"):
        read_parquet(path, label="y")
    assert len(labels_of(read_parquet(path, label="y", exclude=["text"]))) == 1000
    pq.write_table(pa.table({"text": ["short"] * 990 + ["x" * 2000] * 10, "y": [0] * 1000}), path, group_rows)
    assert len(labels_of(read_parquet(path, label="y"))) == 1000


def test_formatted_cells_and_other_sheets_do_not_count_towards_a_sheets_extent(tmp_path):
    book = workbook()
    book.active["XFD1048576"].number_format = "0.00"
    book.create_sheet("Notes")["Z1048576"] = "x"
    book.save(path := tmp_path / "book.xlsx")
    assert labels_of(read_excel(path, label="y", sheet="Sheet")) == [0]
    with pytest.raises(DataError, match="sheet 'Notes' reaches to column Z and row 1,048,576"):
        read_excel(path, label="y", sheet="Notes")


@pytest.mark.parametrize("model", [LinearClassifier, Ensemble])
def test_class_past_the_limit_is_refused(tmp_path, model):
    rows = "".join(f"{n},{'yes' if n % 2 else 'no'}\n" for n in range(200))
    (path := tmp_path / "rows.csv").write_text(f"a,y\n0,{'x' * 1001}\n{rows}")
    with pytest.raises(DataError, match="1,001 characters long, and the limit for a class is 1,000"):
        model(model_dir=tmp_path / "run").fit(input_fn=read_csv(path, label="y"), max_steps=1)


def test_one_long_cell_does_not_widen_the_others():
    cells = ["short"] * 5000 + ["x" * 5000]
    ((features, _),) = Dataset.from_arrays({"text": cells}).batch(len(cells))
    assert features["text"].tolist() == cells
    assert features["text"].nbytes < 100_000


def test_large_table_is_read_in_order_a_few_rows_at_a_time(tmp_path):
    pq.write_table(pa.table({"id": pa.array(range(400_000)).cast("string")}), path := tmp_path / "ids.parquet")
    rows = read_parquet(path, max_memory_mb=3)
    tracemalloc.start()
    try:
        next(iter(rows))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20


def test_line_of_text_past_the_limit_is_refused(tmp_path):
    (path := tmp_path / "lines.gz").write_bytes(gzip.compress(b"short\n") + gzip.compress(b"a" * (1 << 20)) * 65)
    with pytest.raises(DataError, match="line 2: a line is at most 64 MiB long"):
        read_batch_examples(path, 8, TextLineReader(compression="gzip"))
