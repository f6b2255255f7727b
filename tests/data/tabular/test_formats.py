"""Parquet folders, JSON Lines and Excel, and the options that all table readers share."""

import datetime
import gzip
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

import estimator as E
from estimator.cli import main
from estimator.data import open_cursor
from estimator.data.origins import origins
from estimator.errors import ConfigError, DataError

READERS = {"csv": E.read_csv, "parquet": E.read_parquet, "jsonl": E.read_jsonl, "excel": E.read_excel}
VISITS = pd.DataFrame(
    {
        "patient": [f"p{number % 60}" for number in range(240)],
        "day": [str(datetime.date(2024, 1, 1) + datetime.timedelta(number * 37 % 80)) for number in range(240)],
        "dose": np.arange(240) / 7,
        "row": np.arange(240),
    }
)


def saved(frame, folder, kind, name="table"):
    path = folder / f"{name}.{'xlsx' if kind == 'excel' else kind}"
    if kind == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in frame.to_dict("records")))
    else:
        getattr(frame, f"to_{kind}")(path, index=False)
    return path


def columns_of(dataset):
    features, labels = next(iter(dataset.batch(10_000)))
    return {name: values.tolist() for name, values in features.items()} | (
        {} if labels is None else {"y": labels.tolist()}
    )


def origins_of(dataset):
    return origins(open_cursor(dataset, seed=0))


def json_lines(folder, text):
    (folder / "rows.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "rows.jsonl"


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"


@pytest.mark.parametrize("kind", READERS)
def test_excluded_columns_are_no_features_and_a_misspelt_one_is_refused(tmp_path, kind):
    path = saved(VISITS, tmp_path, kind)
    found = columns_of(READERS[kind](path, label="row", exclude=["Patient"]))
    assert found == {
        "day": list(VISITS.day),
        "dose": pytest.approx(list(VISITS.dose), rel=1e-14),
        "y": list(VISITS.row),
    }
    with pytest.raises(DataError, match="Did you mean 'patient'"):
        READERS[kind](path, exclude=["patent"])


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("max_memory_mb", [128, 0.001])
def test_splits_keep_groups_together_and_the_past_before_the_future(tmp_path, kind, max_memory_mb):
    path = saved(VISITS, tmp_path, kind)

    def sides(**options):
        options |= {"label": "row", "exclude": ["patient", "day"], "max_memory_mb": max_memory_mb}
        first, second = (columns_of(READERS[kind](path, split=split, **options)) for split in [(0, 0.75), (0.75, 1)])
        assert list(first) == ["dose", "y"] and sorted(first["y"] + second["y"]) == list(range(240))
        return VISITS.iloc[first["y"]], VISITS.iloc[second["y"]]

    train, held_out = sides(split_group="patient")
    assert not set(train.patient) & set(held_out.patient) and 150 < len(train) < 210
    train, held_out = sides(split_time="day")
    assert train.day.max() < held_out.day.min() and len(train) == 180


def test_a_group_is_on_the_same_side_in_any_file_order_or_type(tmp_path):
    def held_out(frame, kind, **options):
        rows = READERS[kind](saved(frame, tmp_path, kind), split=(0.7, 1), split_group="row", **options)
        return set(map(int, columns_of(rows)["row"]))

    early = {row for row in held_out(VISITS, "csv") if row < 100}
    assert early == held_out(VISITS[:100][::-1], "parquet", types={"row": "float64"})
    assert early == held_out(VISITS[:100], "jsonl", types="string")
    assert early == held_out(VISITS[:100].assign(row=[f"{row:03}" for row in range(100)]), "csv")


@pytest.mark.parametrize(
    "times",
    [
        [10.5, 9, -1, 100],
        ["2/1/2024", "1/13/2024", "12/1/2023", "Mar 1, 2024"],
        ["2024/10/1", "2024/9/30", "2023/12/31", "2024/10/2 08:00"],
        ["2024-01-01T09:00:00Z", "2024-01-01T10:00:00+02:00", "2024-01-01", "2024-01-01 05:00:00.123456789-0500"],
        pd.to_datetime([3, 2, 1, 4], unit="D", utc=True).tz_convert("Europe/Oslo"),
    ],
)
def test_times_are_ordered_as_times_and_not_as_text(tmp_path, times):
    path = saved(pd.DataFrame({"at": times, "rank": [2, 1, 0, 3]}), tmp_path, "parquet")
    quarters = [E.read_parquet(path, split=(each / 4, each / 4 + 0.25), split_time="at") for each in range(4)]
    assert [columns_of(each)["rank"] for each in quarters] == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split_group": "shop"}, ConfigError, "no effect without split"),
        ({"split": (0, 1), "split_group": "shop", "split_time": "day"}, ConfigError, "not both"),
        ({"split": (0, 0.5), "split_time": "day"}, DataError, "day or the month comes first"),
        ({"split": (0, 0.5), "split_time": "gap"}, DataError, "'gap'.*1 of 2 rows have no time"),
        ({"split": (0.5, 1), "split_time": "shop"}, DataError, "only 1 different"),
        ({"label": "shop", "exclude": ["shop"]}, ConfigError, "is the label"),
        ({"exclude": "shop"}, ConfigError, "must be a list"),
    ],
)
def test_a_split_or_exclusion_that_cannot_be_made_says_why(tmp_path, options, error, message):
    (tmp_path / "t.csv").write_text("shop,day,gap\n1,01/02/2024,5\n1,03/01/2024,\n")
    with pytest.raises(error, match=message):
        E.read_csv(tmp_path / "t.csv", **options)


@pytest.fixture
def flats(tmp_path):
    frame = pd.DataFrame({"town": ["A/B é", None, "Oslo"], "zip": ["10", "20", "30"], "year": [2023, 2024, 2024]})
    folder = tmp_path / "lr=0.1" / "flats"
    folder.parent.mkdir()
    frame.assign(size=[1.0, 2, 3]).to_parquet(folder, partition_cols=["year", "zip", "town"])
    (folder / "_SUCCESS").touch()
    (folder / "year=2023" / ".part.crc").write_text("x")
    return folder


@pytest.mark.parametrize(
    "form", [str, lambda folder: folder / "**/*", lambda folder: sorted(folder.rglob("*.parquet"))]
)
def test_a_parquet_folder_has_its_partition_columns(flats, form):
    assert columns_of(E.read_parquet(form(flats), label="year")) == {
        "size": [1, 2, 3],
        "zip": ["10", "20", "30"],
        "town": ["A/B é", "", "Oslo"],
        "y": [2023, 2024, 2024],
    }


def test_a_folder_above_the_path_is_a_column_only_when_named(flats):
    assert list(columns_of(E.read_parquet(flats / "year=2024"))) == ["size", "zip", "town"]
    assert columns_of(E.read_parquet(flats / "year=2024", columns=["year"])) == {"year": [2024, 2024]}


@pytest.mark.parametrize("extra", ["", ', "other": [1, {"a": 2}]'], ids=["by pyarrow", "line by line"])
def test_json_lines_keep_their_types_and_know_their_lines(tmp_path, extra):
    text = f'\ufeff{{"n": 1, "day": "2024-01-01T00:00:00", "tags": ["a", "b"], "y": 0{extra}}}\r\n\r\n'
    text += '{"y": 1, "day": null, "tags": [], "zip": "007"}'
    rows = E.read_jsonl(json_lines(tmp_path, text), label="y", columns=["n", "day", "tags", "zip"])
    features, _ = next(iter(rows))
    np.testing.assert_array_equal(features["n"], [1, np.nan])
    assert features["day"].tolist() == ["2024-01-01T00:00:00", ""] and features["zip"].tolist() == ["", "007"]
    assert features["tags"].values.tolist() == ["a", "b"]
    assert origins_of(rows) == ["rows.jsonl:1", "rows.jsonl:3"]


def test_json_identifiers_keep_their_digits_and_files_may_lack_keys(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"id": 18446744073709551617}\n'))
    (tmp_path / "b.jsonl").write_text('{"id": 18446744073709551619, "town": "Oslo"}\n')
    ids = ["18446744073709551617", "18446744073709551619"]
    assert columns_of(E.read_jsonl(tmp_path / "*")) == {"id": ids, "town": ["", "Oslo"]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"n": 3, "y"', "not valid JSON"),
        ('{"n": 3, "y": 0} {"n": 3, "y": 0}', "not valid JSON"),
        ("null", "not an object"),
        ('{"n": "many", "y": 0}', "column 'n' holds \"many\" among numbers"),
        ('{"n": 3}', "the label 'y' is missing"),
    ],
)
def test_a_bad_json_line_is_named_or_skipped(tmp_path, line, message):
    path = json_lines(tmp_path, f'{{"n": 1, "y": 0}}\n\n{line}\n{{"n": 2, "y": 1}}\n')
    with pytest.raises(DataError, match=rf"rows\.jsonl, line 3: .*{message}"):
        E.read_jsonl(path, label="y")
    rows = E.read_jsonl(path, label="y", skip_bad_rows=True)
    assert columns_of(rows) == {"n": [1, 2], "y": [0, 1]} and origins_of(rows) == ["rows.jsonl:1", "rows.jsonl:4"]


def test_a_sheet_is_read_below_its_title_and_knows_its_rows(tmp_path):
    rows = [[None, "Flats\nfor rent"], [], [None, "Note", "Area", "Since", "Rent"]]
    rows += [[None, "two\nlines", 1.234, datetime.date(2024, 2, 1), 900], [], [None, "007", "NA", None, 750]]
    table = E.read_excel(workbook(tmp_path, Flats=rows), label="rent")
    found = columns_of(table)
    np.testing.assert_array_equal(found.pop("Area"), [1.234, np.nan])
    assert found == {"Note": ["two\nlines", "007"], "Since": ["2024-02-01", ""], "y": [900, 750]}
    assert origins_of(table) == ["book.xlsx:4", "book.xlsx:6"]


def test_quoted_numbers_get_a_notice(tmp_path, caplog):
    path = json_lines(tmp_path, '{"n": "1.5", "town": "Oslo"}\n')
    assert columns_of(E.read_jsonl(path, types={"n": "float64"}))["n"] == [1.5] and not caplog.text
    assert columns_of(E.read_jsonl(path))["n"] == ["1.5"] and "numbers in 'n' are in quotes" in caplog.text


SALES = pd.DataFrame({"shop": ["north", "south"] * 4, "units": range(1, 9), "sales": np.arange(8) * 100.5})


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize(
    "last", [["Total", 36, 2814], ["GRAND TOTAL:", None, 2814], [None, 36, 2814], ["Summe", 36, 2814]]
)
def test_a_row_of_totals_is_not_read_as_data(tmp_path, caplog, kind, last):
    path = saved(pd.concat([SALES, pd.DataFrame([last], columns=SALES.columns)]).infer_objects(), tmp_path, kind)
    assert columns_of(READERS[kind](path, label="sales"))["units"] == list(range(1, 9))
    assert caplog.text.count("holds totals") == 1


@pytest.mark.parametrize(
    "last",
    [
        [["Subtotal", 36, 2814], ["Total", 36, 2814]],
        [["Total", 36, 2814], ["Total", 36, 2814]],
        [["Total", 36, 2814], ["Average", 4, 352]],
    ],
)
def test_the_totals_and_means_below_a_total_go_with_it(tmp_path, last):
    sales = SALES.assign(shop=[*"abcdefg", "Average"])
    path = saved(pd.concat([sales, pd.DataFrame(last, columns=SALES.columns)]), tmp_path, "csv")
    assert columns_of(E.read_csv(path, label="sales"))["units"] == list(range(1, 9))


def test_totals_are_found_above_a_footnote_and_in_numbers_as_people_write_them(tmp_path):
    (tmp_path / "t.csv").write_text("day;sales\n1;1.200,50 €\n2;900,25 €\nTotal;2.100,75 €\n;\nSource: tills;\n")
    assert columns_of(E.read_csv(tmp_path / "t.csv", label="sales", skip_bad_rows=True))["day"] == [1, 2]


@pytest.mark.parametrize("kind", READERS)
def test_a_total_that_is_no_sum_is_refused_unless_the_word_is_data(tmp_path, kind):
    def read(shops):
        return columns_of(READERS[kind](saved(SALES.assign(shop=shops), tmp_path, kind), label="sales"))["shop"]

    for shops in ["Partial", "Total"] * 4, [*"abcdefg", "Total Recall"]:
        assert read(shops) == shops
    with pytest.raises(DataError, match=r"(row|line) [89] looks like a total, but is not the sum"):
        read([*"abcdefg", "Total"])


def test_a_workbook_names_the_sheet_and_row_at_fault_and_no_sheet_is_guessed(tmp_path):
    path = workbook(tmp_path, Old=[["n", "y"], [1, 0]], New=[["n", "y"], [1, 0], [2, 1], ["many", 0]])
    assert columns_of(E.read_excel(path, sheet="Old")) == {"n": [1], "y": [0]}
    for sheet, message in [(None, "Choose one with sheet"), ("Nw", "no sheet 'Nw'"), ("New", "sheet 'New', row 4: ")]:
        with pytest.raises(DataError, match=message):
            E.read_excel(path, sheet=sheet)
    path.write_text("n,y\n")
    with pytest.raises(DataError, match="as an Excel workbook"):
        E.read_excel(path)


@pytest.mark.parametrize("kind", ["jsonl", "excel"])
def test_a_config_trains_on_one_format_and_its_export_predicts_on_all(tmp_path, kind):
    source = {"type": kind, "path": str(saved(VISITS, tmp_path, kind)), "label": "dose", "exclude": ["day", "patient"]}
    config = {
        "model_dir": str(tmp_path / "run"),
        "estimator": {"type": "LinearRegressor"},
        "train": {"input": source | {"split": [0, 0.8], "split_time": "day"}, "max_steps": 2},
    }
    (path := tmp_path / "experiment.yaml").write_text(json.dumps(config))
    assert main(["train", str(path)]) == 0
    new = VISITS[["patient", "row"]][:3]
    new.to_parquet(tmp_path / "folder", partition_cols=["row"])
    outputs = set()
    for file in [tmp_path / "folder", *(saved(new, tmp_path, each, "new") for each in READERS)]:
        arguments = ["--input", str(file), "--output", str(tmp_path / "out.csv"), "--keep", "patient"]
        assert main(["predict", str(path), *arguments]) == 0
        outputs.add((tmp_path / "out.csv").read_text())
    assert len(outputs) == 1 and outputs.pop().splitlines()[3].startswith("p2,")
