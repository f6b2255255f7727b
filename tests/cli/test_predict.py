import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from estimator.cli import main
from tests.helpers import files_in

CONFIG = """
model_dir: run
run_config: {tf_random_seed: 1}
estimator: {type: DNNClassifier, hidden_units: [8], optimizer: {type: Adam, learning_rate: 0.05}}
train: {input: {type: csv, path: train.csv, label: kind, na_values: ["-999"]}, max_steps: 60}
eval: {input: {type: csv, path: train.csv, label: kind, na_values: ["-999"]}}
export: {export_dir: served}
"""
KINDS = {"1.50": "=odd", "12": "7", "A": "plain", "B": "plain", "C": "plain"}  # The code alone decides.


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs commands in a folder in which a model has been trained and exported."""

    def run(*words):
        status = main(words)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    monkeypatch.chdir(tmp_path)
    lines = [f"{code},{size / 2},{kind}\n" for size in range(20) for code, kind in KINDS.items()]
    Path("train.csv").write_text("code,size,kind\n" + "".join(lines))
    Path("c.yaml").write_text(CONFIG)
    run.first = run("train", "c.yaml")
    assert run.first.status == 0, run.first.err
    return run


def test_training_shows_the_export_and_the_confusion_matrix_and_a_rerun_repeats_them(run):
    before = files_in(Path("served"))

    assert run("train", "c.yaml").out == run.first.out
    assert run("export", "c.yaml").out == "served/v000001\n"
    assert "served/v000001" in run.first.out
    assert files_in(Path("served")) == before
    for out in (run.first.out, run("evaluate", "c.yaml").out):
        assert out.startswith(
            "actual \\ predicted   7  =odd  plain\n"
            "7                   20     0      0\n"
            "=odd                 0    20      0\n"
            "plain                0     0     60\n"
        )


def test_an_export_alone_reads_a_changed_file_as_in_training_and_keeps_columns_verbatim(run):
    shutil.rmtree("run")
    Path("train.csv").unlink()
    Path("c.yaml").unlink()
    Path("new.csv").write_text("Id,SIZE,extra,Code\n007,1,x,1.50\n=1+1,-999,y,12\n-5,,z,12\n NA ,2,,12\n")

    result = run("predict", "served", "--input", "new.csv", "--output", "out.csv", "--keep", "Id", "--keep", "Code")

    rows = rows_of("out.csv")
    assert result.status == 0, result.err
    assert [(row["Id"], row["Code"], row["classes"]) for row in rows] == [
        ("007", "1.50", "'=odd"),
        ("'=1+1", "12", "7"),
        ("-5", "12", "7"),
        (" NA ", "12", "7"),
    ]
    assert float(rows[0]["probabilities_=odd"]) > 0.9
    assert rows[1]["probabilities_7"] == rows[2]["probabilities_7"]


@pytest.mark.parametrize("command", [["evaluate", "c.yaml"], ["train", "c.yaml", "model_dir=other"]])
def test_an_evaluation_file_is_read_as_the_training_file_was(run, command):
    Path("numbers.csv").write_text("Kind,Size,CODE\n7,1,12\n7,2,12\n7,2,1.50\n")

    result = run(*command, "eval.input.path=numbers.csv")

    assert result.status == 0, result.err
    assert result.out.splitlines()[1].split() == ["7", "2", "1", "0"]


def test_parquet_goes_in_and_out_over_many_batches_with_kept_columns_in_their_own_types(run):
    count = 10_000
    ids = pa.array([None, *range(1, count)], pa.int32())
    pq.write_table(pa.table({"id": ids, "size": [1.0] * count, "code": list(KINDS) * (count // 5)}), "new.parquet")

    run("predict", "c.yaml", "--input", "new.parquet", "--output", "out.parquet", "--keep", "id")
    run("predict", "served", "--input", "new.parquet", "--output", "out.jsonl")

    table = pq.read_table("out.parquet")
    assert table["id"].combine_chunks() == ids
    assert table["classes"].to_pylist() == list(KINDS.values()) * (count // 5)
    assert [json.loads(line)["classes"] for line in Path("out.jsonl").read_text().splitlines()[:5]] == [*KINDS.values()]


def test_an_export_takes_options_for_a_file_that_was_saved_differently(run):
    Path("new.csv").write_bytes("name;code;size\nZoë;12;1,5\n".encode("cp1252"))

    run("predict", "served", "encoding=cp1252", "--input", "new.csv", "--output", "out.csv", "--keep", "name")

    assert [(row["name"], row["classes"]) for row in rows_of("out.csv")] == [("Zoë", "7")]


def test_an_export_of_ones_own_class_predicts_with_the_config_that_names_it(run):
    Path("own.py").write_text("from estimator import DNNClassifier\nclass Mine(DNNClassifier): pass\n")
    Path("own.yaml").write_text(CONFIG.replace("DNNClassifier", "own.py:Mine"))
    run("export", "own.yaml", "--output", "mine")
    predict = ["predict", "mine", "--input", "train.csv", "--output", "out.csv"]

    refused = run(*predict)

    assert (refused.status, "--model CONFIG" in refused.err) == (2, True)
    assert (run(*predict, "--model", "own.yaml").status, len(rows_of("out.csv"))) == (0, 100)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["served", "--input", "short.csv"], "no column 'code'"),
        (["served", "--input", "train.csv", "--keep", "cod"], "Did you mean 'code'"),
        (["served", "columns=[code]", "--input", "train.csv"], "only options for reading its input"),
        (["served", "train.max_steps=1", "--input", "train.csv"], "only options for reading its input"),
        (["run", "--input", "train.csv"], "It is a model_dir"),
    ],
)
def test_a_slip_is_named_and_writes_nothing(run, words, message):
    Path("short.csv").write_text("size\n1\n")

    result = run("predict", *words, "--output", "out.csv")

    assert (result.status, list(Path().glob("*out.csv*"))) == (2, [])
    assert message in result.err


def test_a_bad_row_draws_no_advice_to_skip_it_as_each_row_needs_its_prediction(run):
    Path("stray.csv").write_text("code,size\nA,1\nB,large\nC,2\n")
    predict = ("--input", "stray.csv", "--output", "out.csv")

    refused = run("predict", "served", *predict)

    assert (refused.status, "na_values" in refused.err, "skip_bad_rows" in refused.err) == (2, True, False)
    assert run("predict", "served", "na_values=[large]", *predict).status == 0


def test_output_columns_are_chosen_and_renamed(run):
    predict = "predict", "served", "--input=train.csv", "--output=out.csv", "--keep=code", "--keep=size"
    run(*predict)
    whole = rows_of("out.csv")
    assert run(*predict, "--column=Kind=classes", "--column=probabilities_=odd", "--column=Size=size").status == 0
    chosen = rows_of("out.csv")
    assert list(chosen[0]) == ["code", "Kind", "probabilities_=odd", "Size"]
    names = "code", "classes", "probabilities_=odd", "size"
    assert [list(row.values()) for row in chosen] == [[row[name] for name in names] for row in whole]

    for choice, message in [("clases", "Did you mean 'classes'"), ("code=classes", "a name of its own")]:
        assert message in run(*predict, "--column", choice).err
    assert rows_of("out.csv") == chosen


def test_train_prints_the_metrics_of_evaluate_as_json(run):
    found = json.loads(run("train", "c.yaml", "--json").out)
    assert (found["step"], found["is_validation"]) == (60, False)
    assert found["metrics"] == json.loads(run("evaluate", "c.yaml", "--json").out)
