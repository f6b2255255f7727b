"""How the columns of a CSV file get their names and types."""

import numpy as np
import pandas as pd
import pytest

from estimator import read_csv
from estimator.config import Config
from estimator.errors import DataError


@pytest.fixture
def read(tmp_path):
    """Returns the features of a file, given as text or as the cells of its column "v"."""

    def read(content, **options):
        if not isinstance(content, str):
            content = "row,v\n" + "".join(f'{row},"{cell}"\n' for row, cell in enumerate(content))
        (tmp_path / "rows.csv").write_text(content, encoding="utf-8")
        [(features, _)] = read_csv(tmp_path / "rows.csv", batch_size=10**6, **options)
        return features

    return read


@pytest.mark.parametrize(
    "cells",
    [
        ["40211", "K/2 7731", "58120", "90417", "MX 5502", "31877"],
        ["1.50", "2", "3+"] * 5,
        ["1935-", "1940-"],
        ["$5", "€6"] * 2,
        ["5%", "0.05"] * 2,
        ["1,234", "5", "6", "1,2,3", "4,5,6"],
    ],
)
def test_a_column_in_which_words_are_common_is_text_with_a_notice(read, caplog, cells):
    assert read(cells)["v"].tolist() == cells
    assert "column 'v' are not numbers" in caplog.text and "read as text" in caplog.text


def test_words_are_stray_up_to_one_in_a_hundred(read):
    with pytest.raises(DataError, match="line 299: column 'v' holds 'x'"):
        read([*range(297), "x", "y", "z"])
    assert read([*range(296), "w", "x", "y", "z"])["v"].dtype == object


def test_a_header_that_recurs_does_not_make_numbers_text(read):
    with pytest.raises(DataError, match="line 5: column 'a' holds 'a'"):
        read("a,b\n1,2\n3,4\n5,6\n" * 3)


def test_only_a_given_type_keeps_a_column_with_common_words_numeric(read):
    cells = [1, "x", 2, "y", 3]
    with pytest.raises(DataError, match="line 3: column 'v' holds 'x'"):
        read(cells, types={"v": "float64"})
    assert read(cells, types={"v": "int64"}, skip_bad_rows=True)["v"].tolist() == [1, 2, 3]
    assert read(cells, skip_bad_rows=True)["v"].tolist() == list(map(str, cells))


@pytest.mark.parametrize(
    ("cells", "types"),
    [
        (["1200.5"] * 298, None),
        (["1.200,5"] * 3, None),
        (["1\u00a0200.5"] * 3, None),
        (["$1200.50"] * 3, None),
        (["1200.5"] * 3, {"v": "float64"}),
    ],
)
def test_a_word_that_recurs_among_numbers_is_a_missing_value(read, cells, types):
    found = read([*cells, "k.A.", "k.A."], types=types)["v"]
    np.testing.assert_array_equal(found, [1200.5] * len(cells) + [np.nan] * 2)


def test_a_rare_code_that_recurs_keeps_its_column_text(read):
    assert read([*range(298), "2A", "2A"], skip_bad_rows=True)["v"].tolist()[-3:] == ["297", "2A", "2A"]


@pytest.mark.parametrize("types", [None, {"v": "float64"}])
@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["12.5%", "-40 %", "", "+0.7%", "1e1%"], [0.125, -0.4, np.nan, 0.007, 0.1]),
        (["12,5\u00a0%", "40%"], [0.125, 0.4]),
        (["$1,200", "$7", "NA"], [1200, 7, np.nan]),
        (["$1,200.50", "-$3", "$-4", "($5.25)", "$ 6"], [1200.5, -3, -4, -5.25, 6]),
        (["1.200,50 €", "-3 €"], [1200.5, -3]),
    ],
)
def test_percentages_and_money_in_every_cell_are_numbers(read, cells, numbers, types):
    np.testing.assert_array_equal(read(cells, types=types)["v"], numbers)


def test_repeated_headings_get_the_names_that_pandas_gives(read, tmp_path):
    text = "a,a,b,a.1,a\n1,2,3,4,5\n"
    columns = {name: cells.tolist() for name, cells in read(text).items()}
    assert columns == pd.read_csv(tmp_path / "rows.csv").to_dict("list")
    assert read("Title\n" + text, columns=["a.2"], types={"a.2": "string"})["a.2"].tolist() == ["2"]


def test_the_suffix_leaves_features_that_equal_a_label_alone(tmp_path):
    (tmp_path / "rows.csv").write_text("v,y\nno.,no.\nyes.,yes\n")
    [(features, labels)] = read_csv(tmp_path / "rows.csv", label="y", label_suffix=".")
    assert (features["v"].tolist(), labels.tolist()) == (["no.", "yes."], ["no", "yes"])


@pytest.mark.parametrize("max_memory_mb", [128, 1])
def test_a_large_table_of_distinct_numbers_reads_exactly(read, max_memory_mb):
    numbers = np.random.default_rng(0).normal(size=(900, 300))
    text = "\n".join(",".join(map(str, row)) for row in [[f"x{n}" for n in range(300)], *numbers.tolist()])
    np.testing.assert_array_equal(np.stack(list(read(text, max_memory_mb=max_memory_mb).values()), axis=1), numbers)


def test_codes_stay_text_in_an_evaluation_file_that_has_one_word(tmp_path):
    (tmp_path / "train.csv").write_text("code,y\n" + "1,0\n2,1\n3+,0\n" * 20)
    (tmp_path / "test.csv").write_text("code,y\n1,0\n2,1\n2,1\n3+,0\n")
    (tmp_path / "run.yaml").write_text(
        "model_dir: run\nestimator: {type: LinearClassifier}\n"
        "train: {input: {type: csv, path: train.csv, label: y}, max_steps: 50}\n"
        "eval: {input: {type: csv, path: test.csv, label: y}}\n"
    )
    metrics, _ = Config(tmp_path / "run.yaml").experiment().train_and_evaluate()
    assert metrics["accuracy"] == 1
