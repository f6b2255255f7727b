import csv
import json

import pytest

from estimator import TFRecordWriter
from estimator.cli import main
from estimator.errors import ConfigError
from estimator.experiment.config import Config

CONFIG = """
model_dir: run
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


def test_training_shuffles_and_repeats_and_evaluation_does_not():
    experiment = Config("c.yaml", ["eval.input.features.tags={dtype: string, ragged: true}"]).experiment()
    train, evaluation = experiment.train_input_fn(), experiment.eval_input_fn()

    assert train.endless and len(set(next(iter(train))[1])) == 2
    features, labels = next(iter(evaluation))
    assert evaluation.batches == 3 and set(labels) == {b"left"} and features["tags"].dense_shape.tolist() == [16, 2]


def test_lines_are_parsed_by_the_users_function(tmp_path):
    (tmp_path / "lines.py").write_text("def parse(line):\n    return {'n': len(line)}, 1\n")
    (tmp_path / "t.txt").write_text("title\na\nbcd\n")
    text = "eval.input={type: text, path: t.txt, parse_fn: lines.py:parse, skip_header_lines: 1, keyed: true}"

    [(features, _)] = Config("c.yaml", [text]).experiment().eval_input_fn()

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
        Config("c.yaml", [f"train.input.features.n={feature}"]).experiment()
