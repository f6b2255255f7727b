import csv
import json

import pytest

from estimator import TFRecordWriter, load_experiment
from estimator.cli import main
from estimator.errors import ConfigError

CONFIG = """
model_dir: run
run_config: {tf_random_seed: 1}
estimator: {type: DNNClassifier, hidden_units: [8]}
train:
  input: &input
    type: tfrecord
    path: train.gz
    compression: gzip
    batch_size: 16
    label: side
    features: {side: string, x: {dtype: float32, shape: [2]}, n: {dtype: int64, default_value: 0}}
  max_steps: 100
eval: {input: *input}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(CONFIG)
    with TFRecordWriter("train.gz", "gzip") as train, TFRecordWriter("new.gz", "gzip") as new:
        for n in range(-20, 20):
            train.write({"x": [n + 0.5, 1], "side": "left" if n < 0 else "right", "tags": ["t"] * (n % 3)})
        for x in 15.0, -15.0, 12.0:
            new.write({"x": [x, 1]})


def test_a_model_is_trained_evaluated_and_asked_from_tfrecords(tmp_path, capsys):
    assert main(["train", "c.yaml"]) == 0
    capsys.readouterr()
    assert main(["evaluate", "run/resolved.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] > 0.9
    assert main(["predict", "c.yaml", "--input", "new.gz", "--output", "out.csv"]) == 0
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [row["classes"] for row in rows] == ["right", "left", "right"]


def test_an_export_reads_tfrecords_and_keeps_their_features(tmp_path, capsys):
    gaps = "train.input.features.gap={dtype: float32, default_value: .nan}"
    training = ["train", "c.yaml", "export.export_dir=served", "eval=null", gaps]
    assert main(training) == main(training) == 0
    assert [path.name for path in (tmp_path / "served").glob("v*")] == ["v000001"]
    with TFRecordWriter("plain") as plain:
        plain.write({"x": [-15.0, 1], "n": 7})

    def predicted(*arguments):
        assert main(["predict", *arguments, "--output", "out.csv"]) == 0
        return [row[:2] for row in csv.reader((tmp_path / "out.csv").read_text().splitlines())][1:]

    assert predicted("served", "--input", "new.gz", "--keep", "n") == [["0", "right"], ["0", "left"], ["0", "right"]]
    assert predicted("served", "compression=null", "--input", "plain", "--keep", "n") == [["7", "left"]]
    assert predicted("c.yaml", "eval=null", gaps, "--input", "train.gz", "--keep", "side")[0] == ["left", "left"]
    assert main(["predict", "served", "--input", "new.gz", "--output", "out.csv", "--keep", "x"]) == 2
    assert "not 'x'" in capsys.readouterr().err
    overruled = ["served", "compression=null", "--model", "c.yaml"]
    assert main(["predict", *overruled, "--input", "plain", "--output", "out.csv"]) == 2
    assert "set compression=null there" in capsys.readouterr().err


def test_a_model_that_knows_only_tables_refuses_tfrecords(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("x,side\n-1,left\n1,right\n")
    (tmp_path / "new.gz").rename("new.tfrecord.gz")
    table = ["train.input={type: csv, path: t.csv, label: side}", "eval=null"]
    assert main(["train", "c.yaml", *table]) == 0

    assert main(["predict", "c.yaml", *table, "--input", "new.tfrecord.gz", "--output", "out.csv"]) == 2
    assert "`tfrecord` input" in capsys.readouterr().err


def test_training_shuffles_and_repeats_and_evaluation_does_not():
    experiment = load_experiment("c.yaml", ["eval.input.features.tags={dtype: string, ragged: true}"])
    evaluation = experiment.eval_input_fn()
    model = experiment.train()

    assert model.outcome.step == experiment.train_steps
    assert len(set(model.replay(1, input_fn=experiment.train_input_fn).batch[1])) == 2
    features, labels = next(iter(evaluation))
    assert evaluation.batches == 3 and set(labels) == {b"left"} and features["tags"].dense_shape.tolist() == [16, 2]


def test_lines_are_parsed_by_the_users_function(tmp_path):
    (tmp_path / "lines.py").write_text("def parse(line):\n    return {'n': len(line)}, 1\n")
    (tmp_path / "t.txt").write_text("title\na\nbcd\n")
    text = "eval.input={type: text, path: t.txt, parse_fn: lines.py:parse, skip_header_lines: 1, keyed: true}"

    [(features, _)] = load_experiment("c.yaml", [text]).eval_input_fn()

    assert features["n"].tolist() == [1, 3] and features["__key__"][0].endswith(b"t.txt:2")


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("float", "Did you mean 'float32'"),
        ("{dtype: int64, shap: [2]}", "Did you mean 'shape'"),
        ("{dtype: int64, shape: [2], default_value: 0}", "holds 2 values"),
        ("{dtype: int64, shape: [2], ragged: true}", "no shape"),
    ],
)
def test_a_bad_feature_is_named(feature, message):
    with pytest.raises(ConfigError, match=f"features.n.*{message}"):
        load_experiment("c.yaml", [f"train.input.features.n={feature}"])
