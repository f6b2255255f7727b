"""The CSV reader's shortcuts change its speed, and nothing else."""

import random

import pyarrow as pa
import pytest

from estimator import read_csv
from estimator.data.tabular import csv_chunks
from estimator.errors import DataError

ODD = [
    *("", "NA", "-", "unknown", "inf", "nan", "1e5", "1e999", "+5", "-0", "007", "0.500", "1.234", "-12.000", ".5"),
    *("5.", "+-1", "0x1F", "1,5", "$5", " 3 ", "9007199254740993", "9223372036854775808", "\u22123", "TRUE"),
]


def random_column(draw, rows):
    usual = draw.choice(
        [
            lambda: draw.randrange(5),
            lambda: draw.randrange(-(10**7), 10**7),
            lambda: draw.gauss(0, 1),
            lambda: f"{draw.uniform(-999, 999):.3f}",
            lambda: draw.choice(["red", "green"]),
        ]
    )
    odd = draw.sample(ODD, 2)
    share = draw.choice([0, 0.005, 0.1])
    return [draw.choice(odd) if draw.random() < share else str(usual()) for _ in range(rows)]


def outcome(path, caplog, **options):
    caplog.clear()
    try:
        features, _ = next(iter(read_csv(path, batch_size=1000, **options)))
    except DataError as error:
        return str(error)
    return {name: repr(column.tolist()) for name, column in features.items()}, caplog.messages


@pytest.mark.parametrize("seed", range(40))
def test_a_file_reads_the_same_without_the_shortcuts(tmp_path, caplog, monkeypatch, seed):
    draw = random.Random(seed)
    rows = zip(*(random_column(draw, 300) for _ in "abc"), strict=True)
    path = tmp_path / "table.csv"
    path.write_text("\n".join(["a;b;c", *map(";".join, rows)]), encoding="utf-8")
    options = {"skip_bad_rows": draw.random() < 0.7, "types": draw.choice([None, {"a": "int64"}, {"a": "float32"}])}
    quick = outcome(path, caplog, max_memory_mb=draw.choice([0, 128]), **options)

    monkeypatch.setattr(csv_chunks, "as_floats", lambda text: None)
    monkeypatch.setattr(csv_chunks, "_MOSTLY_DISTINCT", 2)

    assert outcome(path, caplog, **options) == quick


def test_repeated_text_counts_in_full_towards_the_memory_limit(tmp_path):
    towns = ["Oslo", "Llanfairpwllgwyngyll", None] * 1000
    table = pa.table({"row": range(3000), "town": towns})
    table.to_pandas().to_csv(tmp_path / "table.csv", index=False)

    def is_on_disk(max_bytes):
        return read_csv(tmp_path / "table.csv", max_memory_mb=max_bytes / 2**20).spec.source.block_rows is not None

    assert not is_on_disk(table.nbytes)
    assert is_on_disk(table.nbytes - 1)


@pytest.mark.parametrize("columns", [None, ["a"]])
def test_bytes_that_are_not_utf8_are_refused_deep_in_a_file(tmp_path, columns):
    path = tmp_path / "table.csv"
    path.write_bytes(b"a,b\n" + b"1,tea\n" * 50_000 + b"2,caf\xe9\n")

    with pytest.raises(DataError, match="is not utf-8 text"):
        read_csv(path, columns=columns)
