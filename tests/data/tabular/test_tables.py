import datetime
import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from estimator.data import open_cursor, read_csv, read_parquet
from estimator.errors import DataError

DATA = Path(__file__).parents[3] / "examples" / "data"
CLEAN = "town,size,count,kind\nOslo,1.5,1200,a\n,,3,b\n"


@pytest.fixture
def write(tmp_path):
    def write(content, name="rows.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def contents(dataset):
    [(features, labels)] = dataset
    columns = {name: [None if cell != cell else cell for cell in each.tolist()] for name, each in features.items()}
    return columns, [each.dtype.kind for each in features.values()], None if labels is None else labels.tolist()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("Oslo,1.5", ' "Oslo", "1.5"'),
        CLEAN.replace("town,size,count,kind", "Town,SIZE,count, Kind"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n,,", "\n\n,,,\n  \nNA,n/a,") + "\n,,,\n",
        CLEAN.replace("1200", '"1,200"'),
        "Sizes, by kind\n\nkind,,,\n" + CLEAN,
        "sep=;\ntown;size;count;kind\nOslo;1,5;1.200;a\n?;-;3;b",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, text):
    assert contents(read_csv(write(text), label="kind", columns=["town", "size", "count"])) == (
        {"town": ["Oslo", ""], "size": [1.5, None], "count": [1200, 3]},
        ["O", "f", "i"],
        ["a", "b"],
    )


def test_adult_reads_as_published():
    names = [*"abcdefghijklmn", "income"]
    [(features, labels)] = read_csv(
        DATA / "adult.*.gz", names=names, label="income", label_suffix=".", batch_size=10**5
    )
    assert dict(zip(*np.unique(labels, return_counts=True), strict=True)) == {"<=50K": 37155, ">50K": 11687}
    assert (features["a"][32561], features["a"].dtype, (features["b"] == "").sum()) == (25, np.int64, 2799)


def test_identifiers_keep_their_digits(write):
    text = "big,holes,huge,zip\n9007199254740993,9007199254740993,99999999999999999999,01234\n-1,,1,99501\n"
    assert contents(read_csv(write(text)))[0] == {
        "big": [9007199254740993, -1],
        "holes": ["9007199254740993", ""],
        "huge": ["99999999999999999999", "1"],
        "zip": ["01234", "99501"],
    }


def test_explicit_options_overrule_the_defaults(write):
    path = write("x:y:z\nid:land:v:a:b\n 1.0 :NA:1,234:1:2\n2:é:-9:3:4\n".encode("cp1252"))
    options = {"delimiter": ":", "decimal": ",", "encoding": "cp1252", "skip_rows": 1, "na_values": ["-9"]}
    assert contents(read_csv(path, label=["a", "b"], types={"id": "verbatim"}, **options)) == (
        {"id": [" 1.0 ", "2"], "land": ["NA", "é"], "v": [1.234, None]},
        ["O", "O", "f"],
        [[1, 2], [3, 4]],
    )


def test_files_share_one_type_per_column_whatever_their_layout(write):
    paths = [write("n,y\n1,0\n", "a.csv"), write("n,y\n", "b.csv"), write(gzip.compress(b"Y\tN\n1\t2.5\n"), "c.tsv.gz")]
    assert contents(read_csv(paths, label="y")) == ({"n": [1.0, 2.5]}, ["f"], [0, 1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('t,n,y\n"two\nlines",1,0\n\nb,2,0\nc,many,0\n', "line 6: column 'n' holds 'many'"),
        ("n,y\n$5,0\n6,0\n7,0\n", r"line 2: column 'n' holds '\$5'"),
        ("n,y\n5%,0\n6%,0\n7,0\n", "line 4: column 'n' holds '7'.*'%'"),
        ("n,y\n1,0\n2,0,7\n", "line 3: a row has 3 cells"),
        ("n,y\n1,0\n2,\n", "line 3: .* no label"),
        ('n,y\n1,"a\n2,b\n3,c\n', "line 2: a quote is not closed"),
        ("n;y\n1,234;0\n", "line 2: .* Set decimal"),
        ("n;y\n1.234;0\n", "line 2: .* Set decimal"),
        ("n,yy\n1,0\n", "no column 'y'. Did you mean 'yy'"),
        ("1,0\n2,0\n", "set names"),
        ("n,y,y\n1,2,0\n", "2 columns named 'y'"),
        ("n,y\né,0\n".encode("cp1252"), "Set encoding"),
        ("n,y\n1,0\n".encode("utf-16"), "Set encoding"),
        ("n,y\n", "no usable rows"),
        ("", "is empty"),
        pytest.param("n,y\n" + "1" * 5_000_000, "longer than the limit", id="long"),
    ],
)
def test_a_bad_file_is_named_with_the_line_and_the_cause(write, content, message):
    with pytest.raises(DataError, match=rf"rows\.csv.*{message}"):
        read_csv(write(content), label="y")


def test_a_cut_off_or_absent_file_is_an_error(write, tmp_path):
    with pytest.raises(DataError, match=r"Cannot read .*cut\.csv\.gz"):
        read_csv(write(gzip.compress(CLEAN.encode() * 50)[:-12], "cut.csv.gz"))
    with pytest.raises(DataError, match="No file matches"):
        read_csv(tmp_path / "*.tsv")


def test_bad_rows_are_skipped_on_request_and_counted(write, caplog):
    path = write("n,y\n1,0\nx,0\n2,1,9\n3,\n4,1\n")
    assert contents(read_csv(path, label="y", skip_bad_rows=True)) == ({"n": [1, 4]}, ["i"], [0, 1])
    assert "Skipped 3 bad rows" in caplog.text


@pytest.mark.parametrize("read", [read_csv, read_parquet])
def test_a_large_file_sorted_by_label_is_mixed_and_resumes(write, tmp_path, read):
    count = 40_000
    path = write("n,y\n" + "".join(f"{n},{2 * n // count}\n" for n in range(count)))
    if read is read_parquet:
        pq.write_table(pa.table({"n": np.arange(count), "y": 2 * np.arange(count) // count}), path := tmp_path / "p")
    data = read(path, label="y", batch_size=500, shuffle=True, max_memory_mb=0.1)

    batches = list(data)
    assert sorted(np.concatenate([features["n"] for features, _ in batches])) == list(range(count))
    assert all(0.3 < labels.mean() < 0.7 for _, labels in batches)
    first, second = open_cursor(data, seed=0), open_cursor(data, seed=0)
    for _ in range(50):
        first.take()
    second.load_state_dict(first.state_dict())
    np.testing.assert_array_equal(second.take()[0]["n"], batches[50][0]["n"])


@pytest.mark.parametrize("max_memory_mb", [128, 0])
def test_parquet_columns_come_as_numbers_text_and_sparse_rows(tmp_path, max_memory_mb):
    columns = {
        "n": [1, 2, None],
        "id": [2**60 + 1, None, 3],
        "flag": [True, False, True],
        "town": pa.array(["a", None, "a"]).dictionary_encode(),
        "day": [datetime.date(2020, 1, 2)] * 3,
        "tags": [["x", "y"], None, ["z"]],
        "y": [0, 1, 0],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=2)
    [(features, labels)] = read_parquet(tmp_path / "t.parquet", label="y", max_memory_mb=max_memory_mb)
    tags = features.pop("tags")
    assert (tags.indices.tolist(), tags.values.tolist()) == ([[0, 0], [0, 1], [2, 0]], ["x", "y", "z"])
    assert contents([(features, labels)])[0] == {
        "n": [1, 2, None],
        "id": [str(2**60 + 1), "", "3"],
        "flag": [1, 0, 1],
        "town": ["a", "", "a"],
        "day": ["2020-01-02"] * 3,
    }


def test_bad_parquet_is_named(write, tmp_path):
    pq.write_table(pa.table({"n": [1, 2], "y": [0, None]}), tmp_path / "t.parquet")
    with pytest.raises(DataError, match=r"t\.parquet, row 2: the label 'y' is missing"):
        read_parquet(tmp_path / "t.parquet", label="y")
    with pytest.raises(DataError, match=r"cut\.parquet as Parquet"):
        read_parquet(write((tmp_path / "t.parquet").read_bytes()[:-20], "cut.parquet"))


def test_a_long_row_deep_in_a_large_file_loses_and_repeats_no_other(write):
    notes = ["n" * 100] * 60_000
    notes[50_000] = "long " * 400_000 + "row"
    path = write("id,note\nshort\n" + "".join(f"{number},{note}\n" for number, note in enumerate(notes)))

    [(features, _)] = read_csv(path, batch_size=len(notes) + 1, skip_bad_rows=True)

    assert features["id"].tolist() == list(range(len(notes))) and features["note"].tolist() == notes


@pytest.mark.parametrize("mark", ".,")
def test_odd_cells_are_still_noticed_after_megabytes_of_plain_numbers(write, mark):
    start = "size;note\n" + f"-1{mark}5;{'n' * 100}\n" * 50_000

    [(features, _)] = read_csv(write(start + "-999;n\n;n\n2e3;n\n"), batch_size=60_000, na_values=["-999"])

    np.testing.assert_array_equal(features["size"][-4:], [-1.5, np.nan, np.nan, 2000])
    with pytest.raises(DataError, match="line 50002: column 'size' holds '10-12'"):
        read_csv(write(start + "10-12;n\n"))
